"""Gives and ends the turns of engines that sleep while nobody wants them, by gpus/turns.py."""

import logging
import math
import time
from collections.abc import Mapping, Sequence

from llm_server.gpus.turns import Holder, Stay, Waiter, best_place, stay_seconds, take_turns
from llm_server.launch.engines.engine import LaunchedEngine
from llm_server.launch.engines.lifecycle import Observed, Trouble, Wanted
from llm_server.launch.engines.placement import Placement
from llm_server.policy.engine_card import EngineCard
from llm_server.store.registry import Demand

FAILED_SWAP_SECONDS = 60.0  # for each failure, before it may take the GPU from another again

_log = logging.getLogger(__name__)


class TakingTurns:
    """One look at whose turn it is."""

    def __init__(
        self, engines: Sequence[LaunchedEngine], demands: Mapping[str, Demand], placement: Placement
    ) -> None:
        self._engines = engines
        self._demands = demands
        self._placement = placement
        self._now = time.monotonic()
        self._holders = [self._holder(one) for one in engines if _holds(one)]

    def settle(self, cards: Mapping[str, EngineCard]) -> set[str]:
        """Gives turns to those that can have one. Returns the names of those that are to yield."""
        waiting = [one for one in self._engines if self._is_waited_for(one, cards.get(one.id))]
        waiters = [self._waiter(one) for one in waiting]
        turns = take_turns(self._placement.sizes, self._holders, waiters)
        for engine in waiting:
            if engine.state.name in turns.starts:
                engine.state.has_turn, engine.state.place = True, turns.starts[engine.state.name]
                _log.info("loading %s, which requests wait for", engine.child.name)
        unused = {one.state.name for one in self._engines if self._is_unused(one)}
        return turns.ends | unused | self._second_in_their_group()

    def would_displace(self, engine: LaunchedEngine) -> bool:
        """Whether another engine would have to give way, for this one to serve."""
        others = [one for one in self._holders if one.name != engine.state.name]
        best = best_place(self._placement.sizes, others, self._waiter(engine))
        return not best or bool(best[1])

    def _holder(self, engine: LaunchedEngine) -> Holder:
        state, settings, stay = engine.state, engine.settings, None
        if state.observed is Observed.SERVING:
            seconds = settings.min_stay_seconds or stay_seconds(state.load_seconds)
            stay = Stay(self._now - state.up_since, self._idle_seconds(engine), seconds)
        return Holder(state.name, state.place, settings.swap_group, settings.on_demand, stay)

    def _waiter(self, engine: LaunchedEngine) -> Waiter:
        state, demand = engine.state, self._demands.get(engine.id, Demand())
        # Of places that are as good otherwise, the first is taken.
        choices = sorted(self._placement.choices(state.name), key=self._placement.is_short)
        return Waiter(
            state.name,
            choices or [None],
            engine.settings.swap_group,
            self._now - (state.wanted_since or self._now),
            idle_lane_only=demand.waiting == demand.idle_waiting,
        )

    def _is_waited_for(self, engine: LaunchedEngine, card: EngineCard | None) -> bool:
        state, demand = engine.state, self._demands.get(engine.id, Demand())
        is_asleep = state.wanted is Wanted.ASLEEP and not state.has_turn
        pause = FAILED_SWAP_SECONDS * min(engine.child.failures, 10)
        has_failed = state.trouble in (Trouble.START_FAILED, Trouble.HOPELESS)
        if is_asleep and has_failed and self._now > state.child.restart_at + pause:
            state.trouble = Trouble.CRASHED
        may_start = state.trouble in (Trouble.NONE, Trouble.CRASHED) and card and not card.hold
        is_wanted = bool(is_asleep and may_start and demand.waiting)
        state.wanted_since = (state.wanted_since or self._now) if is_wanted else None
        return is_wanted

    def _idle_seconds(self, engine: LaunchedEngine) -> float:
        demand = self._demands.get(engine.id)
        if demand is None or demand.waiting:
            return 0
        return min(self._now - engine.state.busy_at, demand.idle_seconds)

    def _is_unused(self, engine: LaunchedEngine) -> bool:
        patience = engine.settings.unload_after_seconds or math.inf
        return engine.state.observed is Observed.SERVING and self._idle_seconds(engine) >= patience

    def _second_in_their_group(self) -> set[str]:
        """There are such only when an edit has put running engines into one swap group."""
        firsts = {one.swap_group: one.name for one in reversed(self._holders)}
        return {one.name for one in self._holders if one.swap_group} - set(firsts.values())


def _holds(engine: LaunchedEngine) -> bool:
    return engine.state.has_turn and engine.state.wanted is not Wanted.STOPPED
