"""How much an engine can hold, from its settings and what it tells. No I/O.

We count an engine's cache in tokens of its layers that see the whole context. Other layers cost a
request a fixed amount besides: Mamba layers from its start, and sliding-window layers once it is as
long as their window.
"""

from dataclasses import dataclass

from llm_server.config.engine_settings import MOST_DEFAULT_SLOTS, EngineSettings
from llm_server.engines.base import CacheBlocks
from llm_server.policy.engine_card import CacheLayout
from llm_server.policy.launch_status import LaunchStatus

TOKENS_FOR_A_SLOT = 1024  # a short exchange; memory itself bounds the longer ones
FEWEST_DEFAULT_SLOTS = 8
# vLLM's default --max-num-seqs on most GPUs. If an engine's is lower, the rest waits inside it.
USUAL_SEQUENCES = 256


@dataclass(frozen=True)
class Capacity:
    """An engine's slots, those of them that are kept for newcomers, and its KV cache."""

    slots: int
    reserved: int
    kv_tokens: int | None
    layout: CacheLayout | None = None
    # Beside a pacer, the idle lane may fill this many slots, since it gives them back on demand.
    # Short rows use a GPU well only when there are many of them.
    idle_slots: int | None = None


def capacity(
    settings: EngineSettings,
    told_kv_tokens: int | None,
    blocks: CacheBlocks | None = None,
    launch: LaunchStatus | None = None,
) -> Capacity:
    layout, ranks = None, blocks.ranks if blocks else 1
    if blocks and told_kv_tokens:
        told_kv_tokens, layout = _with_fixed_costs(told_kv_tokens, blocks, launch)
    kv_tokens = told_kv_tokens if settings.kv_tokens is None else settings.kv_tokens
    slots, reserved, idle_slots = settings.slots, settings.reserved, None
    if kv_tokens:
        if settings.slots_follow_cache:
            slots = max(FEWEST_DEFAULT_SLOTS, kv_tokens // TOKENS_FOR_A_SLOT)
            given = settings.launch and settings.launch.number_of("--max-num-seqs")
            most = min((launch and launch.most_sequences) or USUAL_SEQUENCES, USUAL_SEQUENCES)
            slots = min(slots, ranks * (given or min(most, MOST_DEFAULT_SLOTS)))
            idle_slots = ranks * (given or most)
        if settings.reserved_slots is None:
            reserved = slots // 8
    return Capacity(slots, min(reserved, slots - 1), kv_tokens or None, layout, idle_slots)


def _with_fixed_costs(
    told: int, blocks: CacheBlocks, launch: LaunchStatus | None
) -> tuple[int, CacheLayout | None]:
    """Returns the cache's size in tokens, and its layout if each request has a fixed cost.

    `told` is vLLM's figure, which assumes that every request is as long as the context. The gap
    between that and the size of all blocks shows the fixed cost of one request.
    """
    whole = blocks.count * blocks.size
    most_fixed = (whole - told) / (blocks.full_requests * blocks.ranks)  # of one request
    if most_fixed <= blocks.size:
        return told, None
    if blocks.has_mamba:
        # vLLM allows for two blocks of each state, which a request holds only for a step. The last
        # block of its own tokens is counted too, as these blocks are large.
        return whole, CacheLayout(round(most_fixed / 2 + blocks.size), 1, blocks.size)
    if not (launch and launch.window):
        return told, None
    # vLLM's figure includes the chunk of a prompt that is being read, and few are at a time.
    fixed = min(launch.window_layers * (launch.window + blocks.size), most_fixed)
    spare = (most_fixed - fixed) * blocks.ranks / 2
    return round(whole - spare), CacheLayout(round(fixed), launch.window, blocks.size)
