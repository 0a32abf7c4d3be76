"""A simulated cache in RAM. vLLM's own connector says what to copy, and we how long it takes."""

import dataclasses
from typing import Any, NamedTuple

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.outputs import KVConnectorOutput

from bench.timed_gpu.gpus import Host


def with_ram(cache: Any, config: Any, host: Host) -> Any:
    """Sets `config` up as --kv-offloading-size does. Returns the cache for its connector."""
    config.kv_transfer_config = KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": host.ram},
    )
    groups = tuple(cache.kv_cache_groups)
    layers = frozenset(name for group in groups for name in group.layer_names)
    stage = kv.KVCacheStage(config.cache_config.block_size * host.bytes_per_token, layers)
    return dataclasses.replace(cache, pipeline_stages=(stage,), global_kv_cache_groups=groups)


class Copy(NamedTuple):
    """Blocks on their way over the bus."""

    ends: float
    job: int
    loads_for: str | None  # the request that waits for them; None if they go to RAM


class Bus:
    """Copies one job at a time in each direction, while the GPU goes on with its steps."""

    def __init__(self, host: Host, block_tokens: int) -> None:
        self._block_seconds = block_tokens * host.bytes_per_token / host.bus
        self._loads_end = self._stores_end = 0.0
        self._copies: list[Copy] = []

    def during_step(self, jobs: Any, begins: float, ends: float) -> Any:
        """Starts a step's jobs, and returns what vLLM's worker would report at its end."""
        for number, job in jobs.load_jobs.items():
            seconds = len(job.dst_spec.block_ids) * self._block_seconds
            self._loads_end = max(self._loads_end, begins) + seconds
            self._copies.append(Copy(self._loads_end, number, job.req_id))
        for number, job in jobs.store_jobs.items():
            seconds = len(job.src_spec.block_ids) * self._block_seconds
            self._stores_end = max(self._stores_end, ends) + seconds
            self._copies.append(Copy(self._stores_end, number, None))
        done = [copy for copy in self._copies if copy.ends <= ends]
        self._copies = [copy for copy in self._copies if copy.ends > ends]
        return KVConnectorOutput(
            finished_recving={copy.loads_for for copy in done if copy.loads_for},
            kv_connector_worker_meta=OffloadingWorkerMetadata({copy.job: 1 for copy in done}),
        )
