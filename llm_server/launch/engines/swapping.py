"""Decides which engine of a swap group (engines that share a GPU) is loaded. No I/O.

An engine's *stay* is the time for which it may keep the GPU once it is up. The loaded engine gives
way only when requests wait for another, and either its stay is over or it has been idle for half a
stay. The engine that has been wanted longest is next, so steady traffic starves none.
"""

from collections.abc import Sequence
from dataclasses import dataclass

STAY_FOR_EACH_LOAD_SECOND = 2  # so a busy group serves for two thirds of the time, at least
SHORTEST_STAY_SECONDS = 5.0


@dataclass(frozen=True)
class Loaded:
    """The engine that has the GPU."""

    up_seconds: float
    idle_seconds: float
    stay_seconds: float


@dataclass(frozen=True)
class Wanted:
    """An engine that is asleep while requests wait for it."""

    id: str
    seconds: float
    idle_lane_only: bool


def stay_seconds(load_seconds: float) -> float:
    return max(STAY_FOR_EACH_LOAD_SECOND * load_seconds, SHORTEST_STAY_SECONDS)


def next_engine(loaded: Loaded | None, wanted: Sequence[Wanted]) -> str | None:
    """The engine to load now, if any."""
    if loaded and loaded.idle_seconds < loaded.stay_seconds / 2:
        if loaded.up_seconds < loaded.stay_seconds:
            return None
        wanted = [one for one in wanted if not one.idle_lane_only]
    first = max(wanted, key=lambda one: (not one.idle_lane_only, one.seconds), default=None)
    return first.id if first else None
