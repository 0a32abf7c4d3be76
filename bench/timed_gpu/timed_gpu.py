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
from gpus import GPUS, HOST_SECONDS, HOSTS, TOLD_BYTES_PER_TOKEN
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput

NAME = os.environ.get("TIMED_GPU", "4090-8b")
GPU = GPUS[NAME]
KV_TOKENS = int(os.environ.get("TIMED_GPU_KV_TOKENS", GPU.kv_tokens))
WORD = 260  # " the", in SmolLM2's vocabulary
GARBLES = "TIMED_GPU_GARBLES" in os.environ  # what comes back from RAM then gives another word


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
    """Answers vLLM's questions as a GPU would, and says " the" at each step."""

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True

    def _init_executor(self) -> None:
        block = self.cache_config.block_size
        shape = {"num_kv_heads": 1, "head_size": TOLD_BYTES_PER_TOKEN // 4, "dtype": torch.float16}
        if hasattr(kv, "FullAttentionSpec"):  # vLLM 0.32
            self._layer = kv.FullAttentionSpec(block_size=block, **shape)
        else:
            manager = kv.ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
            self._layer = kv.KVCacheLayerConfig(
                manager, kv.AttentionSpec(block_size=block, **shape)
            )
        self._bus, self._loaded = None, set[str]()
        if self.vllm_config.kv_transfer_config:
            from bus import Bus

            self._bus = Bus(HOSTS[NAME].seconds(block))
        self._prompt_sizes: dict[str, int] = {}
        self._free_at, self._chance = 0.0, random.Random(0)
        self._output: _Later | None = None
        # As on a GPU. The CPU build has switched it off.
        self.scheduler_config.async_scheduling = True

    def collective_rpc(self, method: str, *arguments: Any, **options: Any) -> list[Any]:
        answers = {
            "get_kv_cache_spec": {"layer": self._layer},
            "get_kv_cache_layer_configs": {"layer": self._layer},
            "determine_available_memory": KV_TOKENS * TOLD_BYTES_PER_TOKEN,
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
            self._loaded.discard(name)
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
        words = {name: WORD + (GARBLES and name in self._loaded) for name in now}
        fields: dict[str, object] = {"req_ids": list(now)}
        if "req_id_to_index" in ModelRunnerOutput.__annotations__:  # vLLM 0.32
            fields["req_id_to_index"] = {name: index for index, name in enumerate(now)}
        tokens = [
            [words[name]] if computed[name] + now[name] >= wanted[name] else [] for name in now
        ]
        output = ModelRunnerOutput(sampled_token_ids=tokens, **fields)
        if self._bus:
            jobs, begins = step.kv_connector_metadata, time.monotonic()
            output.kv_connector_output = self._bus.during_step(
                jobs, begins, max(self._free_at, begins)
            )
            self._loaded |= output.kv_connector_output.finished_recving
        self._output = _Later(output, self._free_at if now else 0)
        return self.sample_tokens(None, non_block)

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        assert self._output
        return self._output if non_block else self._output.result()
