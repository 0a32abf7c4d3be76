"""An executor for vLLM that runs no model, and takes as long as a GPU would.

vLLM's own API server, tokenizer, scheduler, KV-cache manager and prefix cache all run for real.
Only the forward pass is replaced, by a sleep as long as gpus.py says for the card in $TIMED_GPU.
"""

import os
import random
import time
from concurrent.futures import Future
from typing import Any

import torch
from gpus import GPUS, HOST_SECONDS
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput

GPU = GPUS[os.environ.get("TIMED_GPU", "4090-8b")]
KV_TOKENS = int(os.environ.get("TIMED_GPU_KV_TOKENS", GPU.kv_tokens))
WORD = 260  # " the", in SmolLM2's vocabulary


class _Later(Future[Any]):
    """A result that whoever asks for it gets no sooner than at one moment."""

    def __init__(self, result: Any, moment: float) -> None:
        super().__init__()
        self.set_result(result)
        self._moment = moment

    def result(self, timeout: float | None = None) -> Any:
        time.sleep(max(0.0, self._moment - time.monotonic()))
        return super().result()


class TimedGpu(Executor):  # type: ignore[misc]
    """Answers vLLM's questions as a worker would, and says " the" at each step."""

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def _init_executor(self) -> None:
        block = self.cache_config.block_size
        self._spec = FullAttentionSpec(
            block_size=block, num_kv_heads=1, head_size=8, dtype=torch.float16
        )
        self._prompt_sizes: dict[str, int] = {}
        self._free_at, self._chance = 0.0, random.Random(0)
        self._output: _Later | None = None
        # As on a GPU. The CPU build has switched it off.
        self.scheduler_config.async_scheduling = True

    def collective_rpc(self, method: str, *arguments: Any, **options: Any) -> list[Any]:
        answers = {
            "get_kv_cache_spec": {"layer": self._spec},
            "determine_available_memory": KV_TOKENS
            // self._spec.block_size
            * self._spec.page_size_bytes,
            "get_supported_kv_cache_layouts": ["LBHNC"],
            "get_supported_tasks": ("generate",),
        }
        return [answers.get(method)]

    def compile_or_warm_up_model(self) -> None:
        pass

    def check_health(self) -> None:
        pass

    def execute_model(self, step: Any, non_block: bool = False) -> Any:
        for name in step.finished_req_ids:
            self._prompt_sizes.pop(name, None)
        computed, wanted = {}, {}
        for new in step.scheduled_new_reqs:
            self._prompt_sizes[new.req_id] = len(new.prompt_token_ids)
            computed[new.req_id] = new.num_computed_tokens
            wanted[new.req_id] = len(new.prefill_token_ids or new.prompt_token_ids)
        cached = step.scheduled_cached_reqs
        for name, done, made in zip(
            cached.req_ids, cached.num_computed_tokens, cached.num_output_tokens, strict=True
        ):
            computed[name], wanted[name] = done, self._prompt_sizes[name] + made
        now = step.num_scheduled_tokens
        if now:
            work = [(computed[name], count) for name, count in now.items()]
            start = max(self._free_at, time.monotonic() + HOST_SECONDS)
            self._free_at = start + GPU.step_seconds(work, self._chance)
        output = ModelRunnerOutput(
            req_ids=list(now),
            req_id_to_index={name: index for index, name in enumerate(now)},
            sampled_token_ids=[
                [WORD] if computed[name] + now[name] >= wanted[name] else [] for name in now
            ],
        )
        self._output = _Later(output, self._free_at if now else 0)
        return self.sample_tokens(None, non_block)

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        assert self._output
        return self._output if non_block else self._output.result()
