"""When an engine's process may be started or stopped, given the others on its cards."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence

from llm_server.gpus.flags import place_flags, place_variables
from llm_server.gpus.gpu import Place, cards_text, in_gib
from llm_server.launch.engines.engine import LaunchedEngine
from llm_server.launch.engines.engine_state import Shortage
from llm_server.launch.engines.lifecycle import Observed, Trouble
from llm_server.launch.engines.placement import Placement
from llm_server.launch.engines.ram_cache import Claim
from llm_server.telemetry.log import write_text

SETTLE_SECONDS = 6.0  # the driver can show memory as taken for a while after its process has ended

_log = logging.getLogger(__name__)


def is_card_busy(engine: LaunchedEngine, others: Sequence[LaunchedEngine]) -> bool:
    """Whether another engine starts or stops on one of its cards.

    vLLM counts all that is taken or freed on its card while it starts as its own, so it would size
    its cache wrongly.
    """
    place = engine.state.place
    return any(
        place and place.meets(other.state.place)
        for other in others
        if other.state.observed in (Observed.STARTING, Observed.ENDING)
    )


def is_room_taken(
    engine: LaunchedEngine, others: Sequence[LaunchedEngine], placement: Placement
) -> bool:
    """Whether another engine of ours, which is on its way out, still has memory that it needs."""
    state, group, place = engine.state, engine.settings.swap_group, engine.state.place
    running = [other for other in others if other.state.observed is not Observed.ABSENT]
    if any(other.state.name == state.name and other.state.replaced for other in others):
        return True
    if any(group and other.settings.swap_group == group for other in running):
        return True
    if place is None:  # we cannot tell whose memory it needs, so it waits for any that is removed
        return not state.up_since and any(other.state.replaced for other in running)
    places = [place, *filter(None, (other.state.place for other in running))]
    return any(
        sum(one.memory for one in places if index in one.gpus) > placement.sizes[index]
        for index in place.gpus
    )


def start_if_free(
    engine: LaunchedEngine, others: Sequence[LaunchedEngine], placement: Placement
) -> None:
    """Starts it, unless another program holds the memory that it needs."""
    state, place, rivals = engine.state, engine.state.place, _rivals_for_ram(engine, others)
    if place is None:
        engine.start([], {}, rivals)
    elif _has_memory(engine, place, others, placement):
        where = engine.launch, placement.needs[state.name], place, placement.gpus
        flags = place_flags(*where) if engine.launch.is_vllm and not state.on_cpu else []
        write_text(f"{engine.child.name} gets {in_gib(place.memory)} of {cards_text(place.gpus)}")
        engine.start(flags, place_variables(*where), rivals)


def _has_memory(
    engine: LaunchedEngine, place: Place, others: Sequence[LaunchedEngine], placement: Placement
) -> bool:
    state, now = engine.state, time.monotonic()
    state.shortage = None
    if placement.is_short(place):
        state.short_since = state.short_since or now
        if now - state.short_since < SETTLE_SECONDS:
            return False
        words = placement.who_holds(
            place, [one.child.state.pid for one in others if one.child.running]
        )
        if not placement.can_start(state.name, place):
            if state.trouble is not Trouble.NO_MEMORY:
                _log.warning("%s waits for memory. %s", engine.child.name, words)
            state.fail(f"It waits for memory. {words}", Trouble.NO_MEMORY)
            state.restarting, state.has_turn = False, not engine.settings.starts_on_demand
            return False
        state.shortage = Shortage(placement.missing(place), words)
        _log.warning(
            "%s gets less cache, and perhaps a shorter context. %s", engine.child.name, words
        )
    state.short_since = None
    return True


def _rivals_for_ram(engine: LaunchedEngine, others: Sequence[LaunchedEngine]) -> list[Claim]:
    """One claim for each engine, or swap group, that can run beside this engine."""
    groups = defaultdict[str, list[Claim]](list)
    for other in others:
        if not other.state.replaced and (claim := other.ram_claim):
            groups[other.settings.swap_group or other.id].append(claim)
    groups.pop(engine.settings.swap_group or engine.id, None)
    return [max(claims, key=lambda one: (one.held, one.size or 0)) for claims in groups.values()]
