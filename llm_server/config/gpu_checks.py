"""Checks the settings that say where and when launched engines run, and turns sizes into bytes."""

import re

from llm_server.config.engine_settings import Launch
from llm_server.config.problems import Fail, Place
from llm_server.config.reader import parse_number
from llm_server.config.settings import GIB, MIB, Document


def check_gpus(document: Document, fail: Fail) -> None:
    for index, size in enumerate(document.get("gpus", ())):
        document["gpus"][index] = _gpu_bytes(size, ("gpus", index), fail)


def check_placing(engine: Document, place: Place, fail: Fail) -> None:
    launch = engine.get("launch", {})
    for key in engine.keys() & {"swap_group", "on_demand", "unload_after_seconds"}:
        if not launch:
            fail((*place, key), "only an engine with `launch` can be started and stopped by us")
    if engine.get("on_demand") and "swap_group" in engine:
        fail((*place, "on_demand"), "an engine of a swap group starts on demand anyway; remove one")
    if "min_stay_seconds" in engine and not (engine.get("on_demand") or "swap_group" in engine):
        fail((*place, "min_stay_seconds"), "goes with `on_demand` or `swap_group`")
    flags = Launch("", launch.get("args", ()))
    if "gpu_memory" in launch:
        here = (*place, "launch", "gpu_memory")
        launch["gpu_memory"] = _gpu_bytes(launch["gpu_memory"], here, fail)
        if flags.values_of("--gpu-memory-utilization") is not None:
            fail(here, "`args` has --gpu-memory-utilization too; remove one")
    if "gpus" in launch:
        here, count = (*place, "launch", "gpus"), len(launch["gpus"])
        if "CUDA_VISIBLE_DEVICES" in launch.get("env", {}):
            fail(here, "`env` has CUDA_VISIBLE_DEVICES too; remove one")
        if flags.width not in (None, count):
            fail(here, f"`args` spreads the model over {flags.width} cards, and this lists {count}")


def _gpu_bytes(given: str | int, place: Place, fail: Fail) -> int:
    """Cards are sold in GiB, whatever the box says. So 48, 48G and 48GB all mean 48GiB."""
    text = re.sub(r"(?i)([gm])b?$", r"\1iB", str(given).strip())
    size = parse_number(text) or 0
    size = size * GIB if size <= 1024 else size
    if not 64 * MIB <= size <= 1024 * GIB:
        fail(place, "expected a size with its unit, such as 48GiB")
    return int(size)
