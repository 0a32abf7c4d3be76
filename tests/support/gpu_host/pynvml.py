"""In place of NVIDIA's library. The cards, and who holds what, are files in $GPU_HOST."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

nvmlMemory_v2 = 2


class NVMLError(Exception):
    pass


def folder():
    return Path(os.environ["GPU_HOST"])


def cards():
    return json.loads((folder() / "cards").read_text())


def holders(card):
    """As with the real driver, memory is free again when its process has ended."""
    found = {}
    for path in folder().glob("*.holds"):
        try:
            is_alive = Path(f"/proc/{path.stem}/stat").read_text().split()[2] != "Z"
        except OSError:
            continue
        if is_alive and (size := json.loads(path.read_text()).get(str(card))):
            found[int(path.stem)] = size
    return found


def free(card):
    return cards()[card] - sum(holders(card).values())


def hold(sizes):
    """Sets what this process holds on each card."""
    draft = folder() / f"{os.getpid()}.draft"
    draft.write_text(json.dumps(sizes))
    draft.replace(draft.with_suffix(".holds"))


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return len(cards())


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetMigMode(card):
    raise NVMLError("Not Supported")


def nvmlDeviceGetName(card):
    return "Stand-in"


def nvmlDeviceGetUUID(card):
    return f"GPU-{card}abc"


def nvmlDeviceGetMemoryInfo(card, version):
    return SimpleNamespace(total=cards()[card], reserved=0, free=free(card))


def nvmlDeviceGetComputeRunningProcesses(card):
    return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in holders(card).items()]


def nvmlDeviceGetGraphicsRunningProcesses(card):
    return []
