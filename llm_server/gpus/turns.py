"""Decides when an engine that starts on demand is loaded, and which others give way to it.

An engine's *stay* is the time for which it may keep its cards once it is up. It gives way only when
requests wait for another, and either its stay is over or it has been idle for half a stay. The
engine that has been wanted longest is next, so steady traffic starves none.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llm_server.gpus.gpu import Place

STAY_FOR_EACH_LOAD_SECOND = 2  # so a busy card serves for two thirds of the time, at least
SHORTEST_STAY_SECONDS = 5.0


@dataclass(frozen=True)
class Stay:
    """How long an engine has had its turn."""

    up_seconds: float
    idle_seconds: float
    stay_seconds: float


@dataclass(frozen=True)
class Holder:
    """An engine that runs, or is about to. Its place is None where the cards are not known."""

    name: str
    place: Place | None
    swap_group: str | None = None
    on_demand: bool = False  # others may displace it for its memory
    stay: Stay | None = None  # None until it is up


@dataclass(frozen=True)
class Waiter:
    """An engine that is asleep, while requests wait for it."""

    name: str
    choices: Sequence[Place | None]
    swap_group: str | None = None
    seconds: float = 0
    idle_lane_only: bool = False


@dataclass(frozen=True)
class Turns:
    """The engines that get their turn now, each with its place, and those that are to give way."""

    starts: dict[str, Place | None] = field(default_factory=dict)
    ends: set[str] = field(default_factory=set)


def stay_seconds(load_seconds: float) -> float:
    return max(STAY_FOR_EACH_LOAD_SECOND * load_seconds, SHORTEST_STAY_SECONDS)


def take_turns(
    sizes: Mapping[int, int], holders: Sequence[Holder], waiters: Sequence[Waiter]
) -> Turns:
    """`sizes` has the bytes of each card."""
    turns, holders = Turns(), list(holders)
    for waiter in sorted(waiters, key=lambda one: (one.idle_lane_only, -one.seconds)):
        if not (best := best_place(sizes, holders, waiter)):
            continue
        place, displaced = best
        if not displaced:
            turns.starts[waiter.name] = place
        elif all(_gives_way(one, waiter) for one in displaced):
            turns.ends.update(one.name for one in displaced)
        # Even if it must wait, no engine that was wanted later may take its place.
        holders.append(Holder(waiter.name, place, waiter.swap_group))
    return turns


def best_place(
    sizes: Mapping[int, int], holders: Sequence[Holder], waiter: Waiter
) -> tuple[Place | None, list[Holder]] | None:
    """Its best place, with those whom it would displace there. None if it can have none now."""
    ways = [
        (place, displaced)
        for place in waiter.choices
        if (displaced := _in_the_way(sizes, holders, waiter, place)) is not None
    ]

    def cost(way: tuple[Place | None, list[Holder]]) -> tuple[int, int, float]:
        unwilling = sum(not _gives_way(one, waiter) for one in way[1])
        return unwilling, len(way[1]), -min(map(_idle_seconds, way[1]), default=0)

    return min(ways, key=cost, default=None)


def _in_the_way(
    sizes: Mapping[int, int], holders: Sequence[Holder], waiter: Waiter, place: Place | None
) -> list[Holder] | None:
    """The fewest who must leave. None if it would not fit even without all who can."""
    rivals = [one for one in holders if waiter.swap_group and one.swap_group == waiter.swap_group]
    if place is None:
        return rivals

    def fits(leaving: Sequence[Holder]) -> bool:
        staying = [one.place for one in holders if one not in leaving and one.place]
        return all(
            place.memory + sum(one.memory for one in staying if index in one.gpus) <= sizes[index]
            for index in place.gpus
        )

    movable = [one for one in holders if one.on_demand and place.meets(one.place)]
    leaving = [*rivals, *movable]
    if not fits(leaving):
        return None
    # Whoever need not leave after all may stay. The busiest are asked first.
    for holder in sorted(movable, key=lambda one: (_gives_way(one, waiter), _idle_seconds(one))):
        if fits(fewer := [one for one in leaving if one is not holder]):
            leaving = fewer
    return leaving


def _gives_way(holder: Holder, waiter: Waiter) -> bool:
    if not (stay := holder.stay):
        return False
    is_idle = stay.idle_seconds >= stay.stay_seconds / 2
    return is_idle or (stay.up_seconds >= stay.stay_seconds and not waiter.idle_lane_only)


def _idle_seconds(holder: Holder) -> float:
    return holder.stay.idle_seconds if holder.stay else 0
