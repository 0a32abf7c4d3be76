"""Gives the simulator's vLLM a cache in RAM."""

import dataclasses
from typing import Any

from vllm.config import KVTransferConfig
from vllm.v1 import kv_cache_interface as kv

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
