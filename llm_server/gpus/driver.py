"""Reads the cards from NVIDIA's driver. That takes none of their memory."""

import os
import pwd
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import pynvml

from llm_server.config.settings import Config
from llm_server.gpus.gpu import Gpu, Program
from llm_server.gpus.needs import VISIBLE_DEVICES, named_cards


def host_gpus(config: Config) -> list[Gpu]:
    """The cards that engines may use. Empty if neither the config nor the driver tells of any."""
    found = _from_driver()
    if config.gpus:
        gpus = [Gpu(index, size) for index, size in enumerate(config.gpus)]
        # A card is a little smaller than the size that it is sold as.
        for index, (real, size) in enumerate(zip(found, config.gpus, strict=False)):
            total = min(real.total, size)
            gpus[index] = msgspec.structs.replace(real, total=total, real_total=real.total)
        return gpus
    if VISIBLE_DEVICES in os.environ:
        visible = named_cards(os.environ[VISIBLE_DEVICES], found) or ()
        return [gpu for index in visible for gpu in found if gpu.index == index]
    return found


@cache
def _has_driver() -> bool:
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return True
    return False


def _from_driver() -> list[Gpu]:
    """Empty also where cards share the host's RAM, or are cut into MIG slices."""
    with suppress(pynvml.NVMLError):
        count = pynvml.nvmlDeviceGetCount() if _has_driver() else 0
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(count)]
        if not any(map(_is_sliced, handles)):
            return [_gpu(index, handle) for index, handle in enumerate(handles)]
    return []


def _is_sliced(handle: Any) -> bool:
    with suppress(pynvml.NVMLError):  # most cards have no MIG
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0])
    return False


def _gpu(index: int, handle: Any) -> Gpu:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    processes: dict[int, Any] = {}
    with suppress(pynvml.NVMLError):  # in a container, they may be hidden
        processes |= {one.pid: one for one in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)}
        processes |= {one.pid: one for one in pynvml.nvmlDeviceGetGraphicsRunningProcesses(handle)}
    return Gpu(
        index,
        memory.total - memory.reserved,
        pynvml.nvmlDeviceGetName(handle),
        pynvml.nvmlDeviceGetUUID(handle),
        memory.free,
        [_program(pid, one.usedGpuMemory) for pid, one in processes.items()],
    )


def _program(pid: int, memory: int | None) -> Program:
    try:
        folder = Path(f"/proc/{pid}")
        name = (folder / "comm").read_text(errors="replace").strip()
        group, user = os.getpgid(pid), pwd.getpwuid(folder.stat().st_uid).pw_name
    except (OSError, KeyError):
        return Program(pid, memory=memory)
    return Program(pid, name if name.isprintable() else "", user, memory, group)
