"""How much of this host's RAM an engine's cache could take."""

import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class FreeMemory(NamedTuple):
    """Bytes that are free now."""

    ram: int  # within the limits of our cgroups, too
    shared: int  # in /dev/shm, where vLLM keeps its cache


def free_memory(root: Path = Path("/")) -> FreeMemory:
    """Without Linux's files, nothing counts as free."""
    try:
        ram = 1024 * _number_after("MemAvailable:", root / "proc/meminfo")
        shared = shutil.disk_usage(root / "dev/shm").free
    except OSError:
        return FreeMemory(0, 0)
    return FreeMemory(min([ram, *_left_in_cgroups(root)]), shared)


def has_unified_memory() -> bool:
    """Whether the GPU works in the host's RAM. NVIDIA's driver then gives it no size of its own."""
    with suppress(OSError, subprocess.TimeoutExpired):
        command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader"]
        return "N/A" in subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    return False


def _left_in_cgroups(root: Path) -> list[int]:
    """What each limit leaves, from our own cgroup up. Cached files give way, so they are free."""
    top, left = root / "sys/fs/cgroup", []
    own = re.search(r"(?m)^0::/(.*)", (root / "proc/self/cgroup").read_text())
    path = Path(own[1] if own else "")
    limits = [
        (top / one, limit, "memory.current")
        for one in (path, *path.parents)
        for limit in ("memory.max", "memory.high")
    ]
    limits.append((top / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes"))  # version 1
    for folder, limit, usage in limits:
        with suppress(OSError, ValueError):  # a limit of "max" is none
            files = sum(
                _number_after(kind, folder / "memory.stat")
                for kind in ("active_file", "inactive_file")
            )
            used = int((folder / usage).read_text()) - files
            left.append(max(int((folder / limit).read_text()) - used, 0))
    return left


def _number_after(name: str, path: Path) -> int:
    found = re.search(rf"(?m)^{name} +(\d+)", path.read_text())
    return int(found[1]) if found else 0
