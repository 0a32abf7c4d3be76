"""KV caches for the simulator: of a model with full attention only, or with other layers too."""

import dataclasses
from typing import Any

import torch
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

from llm_server.engines.base import CacheBlocks

BLOCK, MAMBA_BLOCK, WINDOW, WINDOW_LAYERS = 16, 528, 1024, 5
_IS_OLD = hasattr(kv, "FullAttentionSpec")  # vLLM 0.32


def _group(name: str, manager: Any, spec: Any, **parameters: object) -> Any:
    layer = kv.KVCacheLayerConfig(kv.ManagerConfig(manager, manager.Params(**parameters)), spec)
    return kv.KVCacheGroup.from_layers({name: layer})


def _shape(block: int) -> dict[str, object]:
    return {"block_size": block, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float16}


def attention_cache(blocks: int, block: int = BLOCK) -> Any:
    if _IS_OLD:
        group = kv.KVCacheGroupSpec(["layer"], kv.FullAttentionSpec(**_shape(block)))
        return kv.KVCacheConfig(blocks, [], [group])
    group = _group("layer", managers.FullAttentionManager, kv.AttentionSpec(**_shape(block)))
    return kv.KVCacheConfig(
        blocks, [], [group], hash_block_size=block, cache_hit_alignment_tokens=block
    )


def mamba_cache(blocks: int, block: int = MAMBA_BLOCK, groups: int = 3) -> Any:
    """As Qwen3.5's, with three Mamba layers for each of attention."""
    state = {"block_size": block, "shapes": ((1, 1),), "dtypes": (torch.float32,)}
    more = [
        kv.KVCacheGroupSpec([name], kv.MambaSpec(**state, mamba_cache_mode="align"))
        if _IS_OLD
        else _group(name, managers.MambaManager, kv.MambaSpec(**state), enable_prefix_caching=True)
        for name in map("mamba{}".format, range(groups))
    ]
    return _with(attention_cache(blocks, block), more)


def window_cache(blocks: int, block: int = BLOCK) -> Any:
    """As Gemma 3's, with five sliding-window layers for each that sees all."""
    spec = kv.AttentionSpec(**_shape(block))
    more = [
        _group(f"window{number}", managers.SlidingWindowManager, spec, sliding_window=WINDOW)
        for number in range(WINDOW_LAYERS)
    ]
    return _with(attention_cache(blocks, block), more)


def _with(cache: Any, groups: list[Any]) -> Any:
    return dataclasses.replace(cache, kv_cache_groups=[*cache.kv_cache_groups, *groups])


def cache_for(layers: str, tokens: int, config: Any, block: int = BLOCK) -> tuple[Any, CacheBlocks]:
    """Also what vLLM would tell of it in /metrics. It sets `config` up for that cache."""
    block = {"attention": block, "mamba": MAMBA_BLOCK, "window": BLOCK}[layers]
    build: Any = {"attention": attention_cache, "mamba": mamba_cache, "window": window_cache}
    cache, blocks = build[layers](tokens // block, block), tokens // block
    vars(config.cache_config).update(block_size=block, num_gpu_blocks=blocks)
    if layers == "mamba":
        config.cache_config.mamba_cache_mode = "align"
    requests = get_max_concurrency_for_kv_cache_config(config, cache)
    return cache, CacheBlocks(blocks, block, requests, has_mamba=layers == "mamba")
