"""vLLM's scheduler and KV cache, driven as its engine drives them, with a timed GPU for a model."""

import copy
import json
import random
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from vllm import SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from bench.simulator.caches import BLOCK, attention_cache
from bench.simulator.clock import Clock
from bench.timed_gpu.gpus import HOST_SECONDS, Gpu

CONTEXT, WORD = 32768, 260
EMPTY_STEP_SECONDS = 0.001  # vLLM sleeps this long after it has scheduled nothing
# The scheduler needs a model's config, but nothing in it.
_MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 2**31}


def _quick_hash(value: object) -> bytes:
    return hash(value).to_bytes(8, signed=True)


@cache
def _base_config(drafts: int, context: int) -> Any:
    current_platform.check_and_update_config = lambda config: None  # no kernel will run
    init_none_hash(_quick_hash)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_MODEL))
        sizes = {"block_size": BLOCK, "max_model_len": context, "max_num_seqs": 256}
        arguments = EngineArgs(folder, enforce_eager=True, skip_tokenizer_init=True, **sizes)
        if drafts:
            arguments.speculative_config = {"method": "ngram", "num_speculative_tokens": drafts}
        return arguments.create_engine_config()


def vllm_config(gpu: Gpu, drafts: int = 0, context: int = CONTEXT, **scheduling: object) -> Any:
    """As on a GPU, where vLLM schedules a step ahead. `scheduling` has its scheduler's settings."""
    config = copy.deepcopy(_base_config(drafts, context))
    budget = scheduling.get("max_num_batched_tokens", gpu.step_tokens)
    usual = {"max_num_batched_tokens": budget, "max_num_scheduled_tokens": budget}
    vars(config.scheduler_config).update(usual, **{"async_scheduling": True, **scheduling})
    config.cache_config.num_gpu_blocks = gpu.kv_tokens // BLOCK
    return config


class SimulatedEngine:
    """One vLLM without its model. `on_output` gets each of its outputs when the step ends."""

    def __init__(
        self,
        clock: Clock,
        gpu: Gpu,
        config: Any,
        on_output: Callable[[Any], object],
        kv_cache: Any = None,
        bus: Any = None,
    ) -> None:
        self.clock, self.gpu, self._on_output, self._bus = clock, gpu, on_output, bus
        block = config.cache_config.block_size
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=kv_cache or attention_cache(config.cache_config.num_gpu_blocks),
            structured_output_manager=StructuredOutputManager(config),
            block_size=block,
        )
        self.scheduler.clock = lambda: clock.now  # the pacer's; vLLM's own scheduler has none
        self.cached: dict[str, int] = {}  # by request, the prompt tokens that the cache had
        self._most_under_way = 2 if config.scheduler_config.async_scheduling else 1
        self._hasher = get_request_block_hasher(block, _quick_hash)
        self._arrived: list[Any] = []
        self._under_way: deque[tuple[float, Any, Any]] = deque()
        self._free_at = 0.0
        self._chance = random.Random(0)
        self.preemptions, self.cache_use = 0, 0.0  # the second is summed over the seconds

    def add(
        self,
        name: str,
        prompt: list[int],
        reply: int,
        priority: int = 0,
        extra_args: dict[str, Any] | None = None,
        **fields: Any,
    ) -> Any:
        """The scheduler sees it between two steps."""
        sampling = SamplingParams(max_tokens=reply, extra_args=extra_args)
        fields = {"sampling_params": sampling, "pooling_params": None, **fields}
        fields |= {"arrival_time": self.clock.now, "block_hasher": self._hasher}
        self._arrived.append(Request(name, prompt, priority=priority, **fields))
        return self._arrived[-1]

    def run_until(self, moment: float) -> None:
        while self.clock.now < moment:
            while self._arrived:
                self.scheduler.add_request(self._arrived.pop(0))
            if self.scheduler.has_requests():
                self._start_step()
                if len(self._under_way) == self._most_under_way:
                    self._end_step()
            elif self._under_way:
                self._end_step()
            else:
                self.clock.advance_to_next(moment)

    def prices(self) -> dict[str, float]:
        """What its pacer, if it has one, would show in /metrics."""
        steering = getattr(self.scheduler, "_steering", None)
        return steering.pacer.prices() if steering else {}

    def step_seconds(self, step: Any) -> float:
        requests, scheduled = self.scheduler.requests, step.num_scheduled_tokens
        work = [(requests[name].num_computed_tokens - new, new) for name, new in scheduled.items()]
        return self.gpu.step_seconds(work, self._chance)

    def model_output(self, step: Any, requests: Sequence[Any]) -> Any:
        names = [request.request_id for request in requests]
        fields: dict[str, object] = {"req_ids": names}
        if "req_id_to_index" in ModelRunnerOutput.__annotations__:  # vLLM 0.32
            fields["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        tokens = [[] if request.is_prefill_chunk else [WORD] for request in requests]
        return ModelRunnerOutput(sampled_token_ids=tokens, **fields)

    def _start_step(self) -> None:
        step = self.scheduler.schedule(False)
        for new in step.scheduled_new_reqs:
            self.cached.setdefault(new.req_id, new.num_computed_tokens)
        requests = [self.scheduler.requests[name] for name in step.num_scheduled_tokens]
        if requests:
            start = max(self._free_at, self.clock.now + HOST_SECONDS)
            self._free_at = start + self.step_seconds(step)
            self.cache_use += self.scheduler.kv_cache_manager.usage * (self._free_at - start)
        self.preemptions += len(step.preempted_req_ids or ())
        ends = self._free_at if requests else self.clock.now
        output = self.model_output(step, requests)
        if self._bus:
            jobs = step.kv_connector_metadata
            output.kv_connector_output = self._bus.during_step(jobs, self.clock.now, ends)
        self._under_way.append((ends, step, output))

    def _end_step(self) -> None:
        scheduled_nothing = not self._under_way[-1][1].num_scheduled_tokens
        ends, step, result = self._under_way.popleft()
        self.clock.advance_to(ends)
        for outputs in self.scheduler.update_from_output(step, result).values():
            for output in outputs.outputs:
                self._on_output(output)
        if scheduled_nothing:
            self.clock.advance_to(self.clock.now + EMPTY_STEP_SECONDS)
