"""What a supervisor says about an engine that it launches."""

from collections.abc import Sequence
from enum import StrEnum

import msgspec


class Phase(StrEnum):
    """Where a launched engine is in its life."""

    LOADING = "loading"  # or about to, once the GPU is free. Requests wait
    UP = "up"
    YIELDING = "yielding"  # it finishes what runs, and gives the GPU to another of its swap group
    ASLEEP = "asleep"  # in a swap group, and not running. A request wakes it
    LEAVING = "leaving"  # replaced or removed. It finishes what it has, and takes no more
    FAILED = "failed"  # its last start did. Requests are refused


class LaunchStatus(msgspec.Struct, frozen=True):
    """A launched engine's phase, and what the operator should know about it."""

    phase: Phase
    models: Sequence[str]  # the names that it should have, before it has said so itself
    load_seconds: float
    swap_group: str | None = None
    needs_swap: bool = False  # to serve, it would have to take the GPU from another
    pending: Sequence[str] = ()  # the changed settings that a restart would apply
    restarting: bool = False
    crashed: bool = False  # it ended by itself, and is not well again yet
    failure: str = ""  # the latest one's cause and remedy
    pacer_failure: str = ""  # why it was started again without the pacer
