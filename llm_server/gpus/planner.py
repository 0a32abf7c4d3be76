"""Decides on which cards each engine runs, and with how much memory. A pure function.

The rules, in their order:
1. The cards, memory and shares that the operator has set are kept.
2. An engine stays on the cards that it has, unless another cannot be fitted otherwise.
3. It gets one card if one is large enough, and else as few as will do.
4. Among those, it gets the cards on which the most conversations stay cached.
5. Small models get what they need. Models that generate text share the rest of their card, so that
   each holds about as many conversations.
6. It keeps the memory that it has, unless a newcomer to its card needs some of that.

Engines that never run together share a *room* on their card, which is as large as the largest of
them. Each swap group has one. So have the on-demand engines, if they do not all fit at once.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice

from llm_server.config.settings import GIB
from llm_server.gpus.gpu import Gpu, Place
from llm_server.gpus.needs import AGENT_TOKENS, Need, kept_free
from llm_server.gpus.refusals import why_refused

ROOMY_TOKENS = 32_768  # on-demand engines run side by side only if each has this much cache
MOST_TRIES = 5000  # of one search. Without a bound, a hopeless config could take hours
MOST_CARD_SETS = 70  # that are tried for one engine
_ON_DEMAND_ROOM = "on demand"  # no engine or swap group can have this name

Cards = Mapping[int, Gpu]


@dataclass(frozen=True)
class Plan:
    """Where engines run. Each is in `places`, or else in `refused` with the reason."""

    places: Mapping[str, Place]
    refused: Mapping[str, str]
    # Where an engine may start: in its place, or if it is on demand, wherever else that much fits.
    choices: Mapping[str, Sequence[Place]]


@dataclass(frozen=True)
class _Seat:
    """An engine on certain cards, before their memory is divided."""

    need: Need
    gpus: tuple[int, ...]
    room: str
    least: int
    appetite: int


# One way to treat on-demand engines: which have a room of their own, and the cache that all get.
_WAYS: tuple[tuple[Callable[[Need], bool], int], ...] = (
    (lambda need: True, ROOMY_TOKENS),
    (lambda need: not need.size.generates_text, 0),
    (lambda need: False, 0),
)


def plan(
    gpus: Sequence[Gpu], needs: Sequence[Need], before: Mapping[str, Place] | None = None
) -> Plan:
    """If not all fit, those in `before` come first, and then the others in their order."""
    cards, places_before = {gpu.index: gpu for gpu in gpus}, before or {}
    refused, seats = {}, _seat(cards, needs, places_before)
    if seats is None:
        seats = []
        for need in sorted(needs, key=lambda need: need.name not in places_before):
            seated = [seat.need for seat in seats]
            if more := _seat(cards, [*seated, need], places_before):
                seats = more
            else:
                refused[need.name] = why_refused(need, seated, gpus)
    places = _divide_keeping(cards, seats, places_before)
    choices = {seat.need.name: _choices(cards, seat, seats, places) for seat in seats}
    return Plan(places, refused, choices)


def plan_without(
    lent: Collection[int], gpus: Sequence[Gpu], needs: Sequence[Need], usual: Plan
) -> Plan:
    """The plan while some cards are lent. Their engines move to other cards, if they fit there.

    No engine of those other cards moves. Each engine keeps cache for one conversation of an agent,
    or what it had if that is less. With less, it would refuse requests that it usually serves.
    """
    staying, guests = [], []
    for need in needs:
        if not (place := usual.places.get(need.name)):
            continue
        width = len(place.gpus)
        floor = width * min(place.memory, need.memory_for(AGENT_TOKENS, width))
        if set(place.gpus).isdisjoint(lent):
            staying.append(replace(need, gpus=place.gpus, floor=floor))
        else:
            guests.append(replace(need, floor=floor))
    left = [gpu for gpu in gpus if gpu.index not in lent]
    return plan(left, [*staying, *guests], {one.name: usual.places[one.name] for one in staying})


def _seat(cards: Cards, needs: Sequence[Need], before: Mapping[str, Place]) -> list[_Seat] | None:
    """Cards for all of these engines, or None if none were found."""
    in_order = sorted(needs, key=lambda one: (not one.gpus, one.name not in before, -one.least(1)))
    found: list[list[_Seat]] = []
    for has_own_room, tokens in _WAYS if any(one.on_demand for one in needs) else _WAYS[-1:]:
        options = [list(_options(cards, one, has_own_room(one), tokens)) for one in in_order]
        tries = islice(_search(cards, options, [], before), MOST_TRIES) if all(options) else ()
        found += islice((seats for seats in tries if len(seats) == len(needs)), 1)
    return min(found, key=lambda seats: sum(_moves(one, before) for one in seats), default=None)


def _moves(seat: _Seat, before: Mapping[str, Place]) -> bool:
    return seat.need.name in before and before[seat.need.name].gpus != seat.gpus


def _search(
    cards: Cards, options: list[list[_Seat]], seats: list[_Seat], before: Mapping[str, Place]
) -> Iterator[list[_Seat]]:
    """Yields each partial seating that fits, depth first, trying the best seats first."""
    yield seats
    if len(seats) == len(options):
        return

    def rank(seat: _Seat) -> tuple[object, ...]:
        first_cards = tuple(cards)[: len(seat.gpus)]
        leaves_default = seat.need.takes_defaults and seat.gpus != first_cards
        plenty = min(_plenty(cards[index], [*seats, seat]) for index in seat.gpus)
        joins_others = sum(other.room == seat.room and other.gpus == seat.gpus for other in seats)
        return _moves(seat, before), leaves_default, joins_others, -plenty

    for seat in sorted(options[len(seats)], key=rank):
        if all(_spare(cards[index], [*seats, seat]) >= 0 for index in seat.gpus):
            yield from _search(cards, options, [*seats, seat], before)


def _options(cards: Cards, need: Need, has_own_room: bool, tokens: int) -> Iterator[_Seat]:
    room = _ON_DEMAND_ROOM if need.on_demand and not has_own_room else need.name
    room = f"group {need.swap_group}" if need.swap_group else room
    for indexes in _card_sets(cards, need):
        width, fixed = len(indexes), need.fixed_on(cards[indexes[0]])
        wished = need.memory_for(tokens, width) if tokens else 0
        least = max(need.least(width), wished, need.floor // width) if fixed is None else fixed
        yield _Seat(need, indexes, room, least, need.appetite(width))


def _card_sets(cards: Cards, need: Need) -> list[tuple[int, ...]]:
    """The sets of cards that could hold this engine, if it had them to itself."""

    def can_hold(indexes: tuple[int, ...]) -> bool:
        least, gpus = need.least(len(indexes)), [cards[index] for index in indexes]
        least += kept_free(1) if need.is_estimated else 0
        is_only_named = need.memory == 0  # a `command` of which we know just the cards
        return is_only_named or all(
            least <= (need.fixed_on(gpu) or gpu.total) <= gpu.total for gpu in gpus
        )

    def are_alike(indexes: tuple[int, ...]) -> bool:
        sizes = [cards[index].total for index in indexes]
        return min(sizes) >= 0.95 * max(sizes)  # vLLM takes the same share of each

    if need.gpus:
        return [need.gpus] if cards.keys() >= set(need.gpus) and can_hold(need.gpus) else []
    widths = sorted(range(1, len(cards) + 1), key=lambda one: not need.size.splits_layers(one))
    for width in [need.width] if need.width else widths:
        sets = islice(filter(are_alike, combinations(cards, width)), MOST_CARD_SETS)
        if found := list(filter(can_hold, sets)):
            return found
    return []


def _rooms(gpu: Gpu, seats: Sequence[_Seat]) -> dict[str, tuple[int, int]]:
    """Each room on this card, with its least memory and its appetite."""
    rooms = defaultdict[str, tuple[int, int]](lambda: (0, 0))
    for seat in seats:
        if gpu.index in seat.gpus:
            least, appetite = rooms[seat.room]
            rooms[seat.room] = max(least, seat.least), max(appetite, seat.appetite)
    return rooms


def _spare(gpu: Gpu, seats: Sequence[_Seat]) -> int:
    """Negative if they do not fit. Only the operator may fill a card to its last byte."""
    rooms = _rooms(gpu, seats)
    is_ours_to_fill = any(one.need.is_estimated for one in seats if gpu.index in one.gpus)
    unused = gpu.total - sum(least for least, _ in rooms.values())
    return unused - kept_free(len(rooms)) if is_ours_to_fill else unused


def _plenty(gpu: Gpu, seats: Sequence[_Seat]) -> float:
    """The conversations that each room on this card could hold, beyond its least."""
    appetite = sum(appetite for _, appetite in _rooms(gpu, seats).values())
    return _spare(gpu, seats) / max(appetite, GIB)


def _divide(cards: Cards, seats: Sequence[_Seat]) -> dict[str, Place]:
    sizes = {}
    for index, gpu in cards.items():
        rooms = _rooms(gpu, seats)
        taken = sum(least for least, _ in rooms.values()) + kept_free(len(rooms))
        spare = max(gpu.total - taken, 0)
        appetites = sum(appetite for _, appetite in rooms.values()) or 1
        for room, (least, appetite) in rooms.items():
            sizes[index, room] = least + spare * appetite // appetites
    places = {}
    for seat in seats:
        memory = min(sizes[index, seat.room] for index in seat.gpus)
        if not seat.appetite:
            memory = seat.least
        elif seat.room == _ON_DEMAND_ROOM:  # a half or a third, so that several can be loaded
            roomy = max(seat.least, seat.need.memory_for(ROOMY_TOKENS, len(seat.gpus)))
            memory //= max(memory // roomy, 1)
        places[seat.need.name] = Place(seat.gpus, memory)
    return places


def _divide_keeping(
    cards: Cards, seats: Sequence[_Seat], before: Mapping[str, Place]
) -> dict[str, Place]:
    """As `_divide`, but with rule 6: to change its memory, an engine must be started again."""
    fair = _divide(cards, seats)
    kept = {
        seat.need.name: replace(seat, least=place.memory, appetite=0)
        for seat in seats
        if (place := before.get(seat.need.name))
        and place.gpus == seat.gpus
        and place.memory >= seat.least
        and seat.appetite
    }
    while True:
        trial = [kept.get(seat.need.name, seat) for seat in seats]
        places = _divide(cards, trial)
        crowded = {index for index, gpu in cards.items() if _spare(gpu, trial) < 0}
        for seat in trial:
            name = seat.need.name
            enough = min(fair[name].memory, seat.need.memory_for(AGENT_TOKENS, len(seat.gpus)))
            if name not in kept and places[name].memory < enough:
                crowded.update(seat.gpus)
        staying = {name: seat for name, seat in kept.items() if crowded.isdisjoint(seat.gpus)}
        if len(staying) == len(kept):
            return places
        kept = staying


def _choices(
    cards: Cards, seat: _Seat, seats: Sequence[_Seat], places: Mapping[str, Place]
) -> list[Place]:
    home = places[seat.need.name]
    if seat.room != _ON_DEMAND_ROOM:
        return [home]
    lasting = [
        replace(one, least=places[one.need.name].memory)
        for one in seats
        if one.room != _ON_DEMAND_ROOM
    ]

    def has_room(gpu: Gpu) -> bool:
        is_same_share = math.isclose(seat.need.fixed_on(gpu) or home.memory, home.memory)
        guest = replace(seat, gpus=(gpu.index,), least=home.memory)
        return is_same_share and _spare(gpu, [*lasting, guest]) >= 0

    others = [
        Place(indexes, home.memory)
        for indexes in _card_sets(cards, seat.need)
        if indexes != home.gpus and all(has_room(cards[index]) for index in indexes)
    ]
    return [home, *others]
