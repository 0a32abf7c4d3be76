"""Whether a launched vLLM gets a cache in RAM, and of what size. No I/O.

Each reason for going without is the end of a sentence: "It has no cache in RAM, because ...".
"""

from collections.abc import Sequence
from typing import NamedTuple

from llm_server.config.engine_settings import EngineSettings, Launch
from llm_server.config.settings import GIB
from llm_server.gpus.gpu import in_gib
from llm_server.launch.engines.families import ModelTraits
from llm_server.launch.engines.host_memory import FreeMemory

SMALLEST = GIB  # any card that is worth sharing has more cache than this
SHARED_SPARE = GIB  # of /dev/shm, for vLLM's own messages between its processes

_RULED_OUT_BY = {
    "`launch.args` sets one up itself": ("--kv-offloading-size", "--kv-transfer-config"),
    "our flags would win over those of its --config": ("--config",),
    "vLLM can crash with that and speculative decoding": (
        *("--speculative-config", "-sc", "--spec-method", "--spec-model"),
    ),
    "prefix caching is switched off": ("--no-enable-prefix-caching",),
}


class Claim(NamedTuple):
    """What one of the engines that can run at a time asks of the host's RAM."""

    size: int | None  # as its operator has given it; None for `auto`
    held: int = 0  # what it has taken already


def flags_for(size: float) -> list[str]:
    # By default, a request fails if its copy from RAM does.
    recompute = ["--kv-transfer-config.kv_load_failure_policy", "recompute"]
    return ["--kv-offloading-size", f"{size / GIB:.5g}", *recompute]


def why_unsuited(launch: Launch, model: ModelTraits, on_cpu: bool, has_pacer: bool) -> str:
    """Empty if this engine can use a cache in RAM."""
    given = {word.partition("=")[0].partition(".")[0].replace("_", "-") for word in launch.args}
    for reason, flags in _RULED_OUT_BY.items():
        if not given.isdisjoint(flags):
            return reason
    if on_cpu:
        return "vLLM's CPU build has its cache there anyway"
    if not model.generates_text or launch.values_of("--runner") == ["pooling"]:
        return "its model generates no text"
    if (launch.copies or 1) > 1:
        return "each of its data-parallel copies would need one"
    return "" if has_pacer else "it cannot be checked without the pacer"


def choose_size(
    settings: EngineSettings, free: FreeMemory, others: Sequence[Claim], gpu_cache: int
) -> tuple[int, str]:
    """The bytes for one start; or 0, and the reason. `gpu_cache` is in bytes, or 0 if unknown."""
    shared = max(free.shared - SHARED_SPARE, 0)
    if size := settings.ram_cache_bytes:
        for room, place in ((free.ram, "RAM"), (shared, "/dev/shm")):
            if size > room:
                return 0, f"it asks for {in_gib(size)}, and {place} has {in_gib(room)} to spare"
        source = f"its {in_gib(size)}"
    else:
        held = sum(one.held for one in others)
        half, shared_in_all = (free.ram + held) // 2, shared + held
        budget = min(half, shared_in_all) - sum(one.size or 0 for one in others)
        share = budget // (1 + sum(one.size is None for one in others))
        size = max(min(share, budget - sum(one.held for one in others if one.size is None)), 0)
        place = "half of the free RAM" if half <= shared_in_all else "/dev/shm"
        source = f"its share of {place}, {in_gib(size)},"
    if size < max(gpu_cache, SMALLEST):
        than = f"the GPU's own cache of {in_gib(gpu_cache)}" if gpu_cache else "any GPU's own cache"
        return 0, f"{source} is less than {than}, so it would gain nothing"
    return size, ""
