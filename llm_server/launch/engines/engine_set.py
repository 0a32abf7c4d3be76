"""The launched engines of one supervisor: added, removed, replaced and swapped while it serves.

A restart makes a second engine of the same name. The new one takes requests into its line at once,
and starts when the old one has finished its own and left the GPU.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from llm_server.config.settings import Config, Document
from llm_server.launch.children import Janitor, LaunchError
from llm_server.launch.engines.engine import STOP_SECONDS, EngineState, LaunchedEngine
from llm_server.launch.engines.lifecycle import HAS_GPU, Event
from llm_server.launch.engines.ram_cache import Claim
from llm_server.launch.engines.swapping import Loaded, Wanted, next_engine, stay_seconds
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.launch_status import LaunchStatus, Phase
from llm_server.store.registry import Demand, Registry

QUIET_SECONDS = 0.5  # with nothing running, before an engine that gets no more work is stopped
FAILED_SWAP_SECONDS = 60.0  # for each failure, before it may take the GPU from another again
FAILURE_SHOWN_SECONDS = 600.0  # once it is well again, and no failed edit is pending

_log = logging.getLogger(__name__)


class EngineSet:
    """Keeps the launched engines in line with the config and with what requests wait for."""

    def __init__(
        self, config: Config, janitor: Janitor, states: Sequence[EngineState] = ()
    ) -> None:
        self._config = config
        self._janitor = janitor
        self._engines = [LaunchedEngine.resume(state, config, janitor) for state in states]
        self._demands: Mapping[str, Demand] = {}

    def __iter__(self) -> Iterator[LaunchedEngine]:
        return iter(self._engines)

    @property
    def current(self) -> dict[str, LaunchedEngine]:
        """By name, without those that are on their way out."""
        return {one.state.name: one for one in self._engines if not one.state.replaced}

    def documents(self) -> dict[str, Document]:
        """Their entries for the children's config. One that is replaced is "NAME ID" there."""
        return {
            f"{one.state.name} {one.id}"
            if one.state.replaced
            else one.state.name: one.state.document
            for one in self._engines
        }

    def configure(self, config: Config) -> None:
        """Applies a new config: adds new engines, retires removed ones, and updates the rest.

        Raises LaunchError, and changes nothing, if a new engine cannot be launched at all.
        """
        current = self.current
        wanted = {name: one for name, one in config.engines.items() if one.launch}
        added = [self._new(name, config) for name in wanted if name not in current]
        self._config = config
        self._engines += added
        for name, engine in current.items():
            if name not in wanted:
                engine.state.replaced = True
                continue
            engine.configure(config.document["engines"][name])
            if not (engine.settings.swap_group or engine.settings.unload_after_seconds):
                engine.state.note(Event.WANTED)
                engine.state.note(Event.TURN_RESUMED)
            if pending := engine.pending(config):
                if engine.state.phase is Phase.FAILED:  # there is nothing to lose
                    self._restart(engine)
                else:
                    text = "config: `llm-server engines restart %s` applies %s"
                    _log.warning(text, name, ", ".join(pending))

    def publish(self, registry: Registry) -> None:
        """Publishes each engine's status to Redis, and reads back the demand for each."""
        self._demands = {}
        statuses = {one.id: (self._status(one), one.state.restart_seen) for one in self._engines}
        if statuses:
            self._demands = registry.launches(statuses)

    def asked_to_restart(self) -> list[LaunchedEngine]:
        return [
            one
            for one in self.current.values()
            if (demand := self._demands.get(one.id))
            and demand.restart not in (None, one.state.restart_seen)
        ]

    def restart(self, engine: LaunchedEngine, refusal: str = "") -> None:
        """Carries out the operator's request to restart an engine.

        `refusal` is why the edited config was rejected, if it was. It is then reported as the
        failure, and the engine keeps running unchanged.
        """
        engine.state.restart_seen = self._demands[engine.id].restart
        if refusal:
            engine.state.fail(refusal)
        elif not engine.state.replaced:
            self._restart(engine)

    def tend(self, cards: Sequence[EngineCard]) -> None:
        by_id, now = {card.id: card for card in cards}, time.monotonic()
        for engine in list(self._engines):
            demand = self._demands.get(engine.id)
            if demand is None or demand.running:  # without Redis, nobody can say that it is idle
                engine.state.busy_at = now
            engine.tend(by_id.get(engine.id), self._may_start(engine), self._rivals_for_ram(engine))
            if engine.state.replaced:
                self._see_off(engine, by_id)
            elif (
                engine.state.phase is Phase.UP
                and now - engine.state.failed_at > FAILURE_SHOWN_SECONDS
            ):
                engine.state.failure = engine.state.failure if engine.pending(self._config) else ""
            elif engine.state.phase is Phase.FAILED and engine.state.fallback:
                self._fall_back(engine, engine.state.fallback)
        groups = defaultdict[str, list[LaunchedEngine]](list)
        for engine in self.current.values():
            if engine.settings.swap_group or engine.settings.unload_after_seconds:
                groups[engine.settings.swap_group or engine.id].append(engine)  # or one of its own
        for members in groups.values():
            self._take_turns(members, by_id)

    def stop(self, hurry: Callable[[], bool]) -> None:
        for engine in self._engines:
            engine.child.ask_to_stop(STOP_SECONDS)
        for engine in self._engines:
            engine.child.stop(STOP_SECONDS, hurry)

    def _new(self, name: str, config: Config) -> LaunchedEngine:
        settings = config.engines[name]
        assert settings.launch
        return LaunchedEngine(settings, settings.launch, config, self._janitor)

    def _restart(self, old: LaunchedEngine) -> None:
        try:
            new = self._new(old.state.name, self._config)
        except LaunchError as error:
            old.state.fail(str(error))
            _log.error("%s was not restarted: %s", old.child.name, error)
            return
        _log.info("restarting %s with %s", old.child.name, new.launch.model)
        has_worked = old.state.up_since and old.state.phase is not Phase.FAILED
        new.state.fallback = old.state if has_worked else old.state.fallback
        new.state.load_seconds, new.state.crashed = old.state.load_seconds, old.state.crashed
        if old.state.phase in HAS_GPU:
            new.state.note(Event.WANTED)
        new.state.restarting = new.state.phase is Phase.LOADING
        old.state.replaced = old.state.restarting = True
        self._engines.append(new)

    def _fall_back(self, failed: LaunchedEngine, state: EngineState) -> None:
        if any(one.url == state.document["url"] for one in self._engines):
            return  # it has not left yet
        # A reload may have left us a copy from before it had left.
        state.note(Event.SUCCEEDED)
        state.child.pid = state.child.kill_at = None
        state.note(Event.BROUGHT_BACK)
        state.replaced, state.known_down = False, True
        state.crashed, state.restarting = True, True
        state.fail(failed.state.failure)
        old = LaunchedEngine.resume(state, self._config, self._janitor)
        old.configure(self._config.document["engines"][state.name])
        _log.warning("%s goes back to %s", old.child.name, old.launch.model)
        failed.state.note(Event.EDIT_FAILED)
        failed.state.fallback = None
        failed.state.replaced = failed.state.restarting = True
        self._engines.append(old)

    def _see_off(self, engine: LaunchedEngine, cards: Mapping[str, EngineCard]) -> None:
        state, successor = engine.state, self.current.get(engine.state.name)
        if state.phase is not Phase.LEAVING:
            if successor is None or successor.id in cards:
                state.note(Event.SUCCEEDED)
                state.busy_at = time.monotonic()
        elif not engine.child.state.pid:
            self._engines.remove(engine)
        elif time.monotonic() - state.busy_at >= QUIET_SECONDS:
            engine.child.ask_to_stop(STOP_SECONDS)

    def _may_start(self, engine: LaunchedEngine) -> bool:
        """Whether this engine's process may be started now.

        It must wait while the GPU's memory may still be held by another engine: one of its swap
        group, the one that it replaces, or (on its first start) one that was removed from the
        config.
        """
        group, current = engine.settings.swap_group, self.current
        if engine.state.replaced or (engine.state.phase is Phase.FAILED and group):
            return False
        return not any(
            (group and other.settings.swap_group == group and other.child.state.pid)
            or (other.state.name not in current and not engine.state.up_since)
            or (other.state.name == engine.state.name and other.state.replaced)
            for other in self._engines
            if other is not engine
        )

    def _rivals_for_ram(self, engine: LaunchedEngine) -> list[Claim]:
        """One claim for each engine, or swap group, that can run beside this engine."""
        groups = defaultdict[str, list[Claim]](list)
        for other in self.current.values():
            if claim := other.ram_claim:
                groups[other.settings.swap_group or other.id].append(claim)
        groups.pop(engine.settings.swap_group or engine.id, None)
        return [
            max(claims, key=lambda one: (one.held, one.size or 0)) for claims in groups.values()
        ]

    def _take_turns(self, members: list[LaunchedEngine], cards: Mapping[str, EngineCard]) -> None:
        now = time.monotonic()
        wanted = [one for engine in members if (one := self._wanted(engine, cards, now))]
        holders = [one for one in members if one.state.phase in HAS_GPU]
        if not holders and (chosen := next_engine(None, wanted)):
            engine = next(one for one in members if one.id == chosen)
            engine.state.note(Event.WANTED)
            _log.info("loading %s, which requests wait for", engine.child.name)
        # There are several only when an edit has put running engines into one group.
        for position, holder in enumerate(holders):
            state = holder.state
            if state.phase is Phase.LOADING:
                if position and not holder.child.running:
                    state.note(Event.EMPTIED)
            elif not position and self._may_stay(holder, wanted, now):
                state.note(Event.TURN_RESUMED)
            elif state.phase is Phase.UP:
                state.note(Event.TURN_ENDED)
            elif now - state.busy_at >= QUIET_SECONDS:
                state.note(Event.EMPTIED)
                state.child.failures = 0
                holder.child.ask_to_stop(STOP_SECONDS)

    def _wanted(
        self, engine: LaunchedEngine, cards: Mapping[str, EngineCard], now: float
    ) -> Wanted | None:
        state, demand, card = engine.state, self._demands.get(engine.id), cards.get(engine.id)
        pause = FAILED_SWAP_SECONDS * min(engine.child.failures, 10)
        if now > state.child.restart_at + pause:
            state.note(Event.PAUSE_ENDED)
        if state.phase is not Phase.ASLEEP or not (demand and demand.waiting and card) or card.hold:
            state.wanted_since = None
            return None
        state.wanted_since = state.wanted_since or now
        return Wanted(engine.id, now - state.wanted_since, demand.waiting == demand.idle_waiting)

    def _may_stay(self, engine: LaunchedEngine, wanted: list[Wanted], now: float) -> bool:
        state, demand = engine.state, self._demands.get(engine.id)
        idle = min(now - state.busy_at, demand.idle_seconds) if demand and not demand.waiting else 0
        stay = engine.settings.min_stay_seconds or stay_seconds(state.load_seconds)
        is_unused = idle >= (engine.settings.unload_after_seconds or math.inf)
        return not is_unused and not next_engine(Loaded(now - state.up_since, idle, stay), wanted)

    def _status(self, engine: LaunchedEngine) -> LaunchStatus:
        state, group = engine.state, engine.settings.swap_group
        rivals = [one for one in self._engines if group and one.settings.swap_group == group]
        return LaunchStatus(
            state.phase,
            list(engine.settings.models or engine.launch.names),
            round(state.load_seconds),
            swap_group=group,
            needs_swap=state.phase in (Phase.ASLEEP, Phase.YIELDING)
            and any(one.state.phase in HAS_GPU for one in rivals),
            pending=[] if state.replaced else engine.pending(self._config),
            restarting=state.restarting,
            crashed=state.crashed,
            failure=state.failure,
            given_up=state.given_up,
            most_sequences=state.most_sequences,
            ram_unchecked=state.ram.unchecked,
            ram_off_because=state.ram.off_because,
            **engine.published_traits(),
        )
