"""The launched engines of one supervisor: added, removed, replaced and moved while it serves.

Each `tend` observes the processes, works out what is wanted of each engine, and takes the step that
lifecycle.py names for that pair.

A restart makes a second engine of the same name. The new one takes requests into its line at once,
and starts when the old one has finished its own and left the GPU.
"""

import logging
import socket
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from llm_server.config.settings import Config, Document
from llm_server.gpus.gpu import Place
from llm_server.gpus.needs import AGENT_TOKENS, is_planned
from llm_server.launch.children import Janitor, LaunchError
from llm_server.launch.engines.engine import STOP_SECONDS, LaunchedEngine
from llm_server.launch.engines.engine_state import EngineState
from llm_server.launch.engines.lifecycle import Observed, Step, Trouble, Wanted, next_step
from llm_server.launch.engines.placement import Placement
from llm_server.launch.engines.starts import is_card_busy, is_room_taken, start_if_free
from llm_server.launch.engines.taking_turns import TakingTurns
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.launch_status import LaunchStatus, Phase
from llm_server.store.gpus import GpuStore
from llm_server.store.registry import Demand, Registry

QUIET_SECONDS = 0.5  # with nothing running, before an engine that gets no more work is stopped
FAILURE_SHOWN_SECONDS = 600.0  # once it is well again, and no failed edit is pending
KILL_AHEAD_SECONDS = 2.0  # of a loan, so that the driver has freed the memory by then

_log = logging.getLogger(__name__)


class EngineSet:
    """Keeps the launched engines in line with the config, the cards, and what requests wait for."""

    def __init__(
        self, config: Config, janitor: Janitor, states: Sequence[EngineState] = ()
    ) -> None:
        self._config = config
        self._janitor = janitor
        self._engines = [LaunchedEngine.resume(state, config, janitor) for state in states]
        self._placement = Placement(config)
        self._demands: Mapping[str, Demand] = {}
        # By the operator. None until Redis has said which are, and which cards are lent.
        self._stopped: set[str] | None = None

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
        self._placement.look(config, at_once=True)
        for name, engine in current.items():
            if name not in wanted:
                engine.state.replaced = True
                continue
            engine.configure(config.document["engines"][name])
            if not (engine.settings.starts_on_demand or engine.settings.unload_after_seconds):
                engine.state.has_turn = True
            if pending := engine.pending(config):
                if engine.state.phase is Phase.FAILED:  # there is nothing to lose
                    self._restart(engine)
                else:
                    text = "config: `llm-server engines restart %s` applies %s"
                    _log.warning(text, name, ", ".join(pending))

    def publish(self, registry: Registry, gpus: GpuStore) -> None:
        """Publishes each engine's status and the cards', and reads back what is asked of them."""
        self._demands = {}
        if not self._engines:
            return
        turns = TakingTurns(list(self.current.values()), {}, self._placement)
        statuses = {one.id: (self._status(one, turns), one.state.restart_seen) for one in self}
        self._demands = registry.launches(statuses)
        if self._placement.gpus:
            gpus.publish(self._placement.report(one.state for one in self))
            self._placement.loans = gpus.loans(socket.gethostname())
        self._stopped = registry.stopped()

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
        by_id = {card.id: card for card in cards}
        for engine in list(self._engines):
            self._observe(engine, by_id.get(engine.id))
        if self._stopped is None or not self._plan(self._stopped):
            return
        current = list(self.current.values())
        yielding = TakingTurns(current, self._demands, self._placement).settle(by_id)
        for engine in self._engines:
            wanted = self._wanted(engine, self._stopped, yielding, by_id)
            if wanted is not engine.state.wanted:
                engine.state.wanted, engine.state.wanted_changed_at = wanted, time.monotonic()
        # Small models first, as they are up soonest.
        for engine in sorted(self, key=lambda one: one.state.size.weights if one.state.size else 0):
            self._reconcile(engine)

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
        new.state.load_seconds = old.state.load_seconds
        if old.state.trouble is not Trouble.NONE:
            new.state.trouble = Trouble.CRASHED
        if old.state.has_turn:
            new.state.has_turn, new.state.wanted = True, Wanted.RUNNING
        if old.state.home:  # it stays on its cards, but their memory is divided anew
            new.state.home, new.state.place = Place(old.state.home.gpus, 0), old.state.place
        new.state.restarting = new.state.has_turn
        old.state.replaced = old.state.restarting = True
        self._engines.append(new)

    def _fall_back(self, failed: LaunchedEngine, state: EngineState) -> None:
        if any(one.url == state.document["url"] for one in self._engines):
            return  # it has not left yet
        state.child.pid = state.child.kill_at = None  # a reload may have left us an older copy
        state.wanted, state.has_turn, state.replaced = Wanted.RUNNING, True, False
        state.known_down = state.restarting = True
        state.fail(failed.state.failure, Trouble.CRASHED)
        old = LaunchedEngine.resume(state, self._config, self._janitor)
        old.configure(self._config.document["engines"][state.name])
        _log.warning("%s goes back to %s", old.child.name, old.launch.model)
        # Its requests now wait for the old one, and are not refused.
        failed.state.trouble, failed.state.fallback = Trouble.CRASHED, None
        failed.state.wanted = Wanted.HANDING_OVER
        failed.state.replaced = failed.state.restarting = True
        self._engines.append(old)

    def _observe(self, engine: LaunchedEngine, card: EngineCard | None) -> None:
        state, demand, now = engine.state, self._demands.get(engine.id), time.monotonic()
        if demand is None or demand.running:  # without Redis, nobody can say that it is idle
            state.busy_at = now
        engine.observe(card)
        is_old_news = state.phase is Phase.UP and now - state.failed_at > FAILURE_SHOWN_SECONDS
        if is_old_news and not state.replaced and not engine.pending(self._config):
            state.failure = ""
        if state.phase is Phase.FAILED and state.fallback and not state.replaced:
            self._fall_back(engine, state.fallback)
        waits_for_memory = state.trouble is Trouble.NO_MEMORY
        if waits_for_memory and not self._lacks_memory(state):
            state.trouble, state.failure = Trouble.NONE, ""

    def _lacks_memory(self, state: EngineState) -> bool:
        place = state.place
        if not place or place not in self._placement.choices(state.name):
            return False
        return not self._placement.can_start(state.name, place)

    def _plan(self, stopped: Collection[str]) -> bool:
        """Returns False while there is no plan, because a model's size is still being read."""
        self._placement.look(self._config)
        planned = [one for one in self.current.values() if self._is_planned(one)]
        for engine in planned:
            if not engine.state.size:
                engine.read_size()
        states = [one.state for one in planned]
        if any(not (one.size or one.trouble.is_failure) for one in states):
            # Those that run need looking after meanwhile, by the plan that there is.
            return bool(self._placement.needs)
        # In the config's order, so that the same config always gives the same plan.
        planned.sort(key=lambda one: list(self._config.engines).index(one.state.name))
        sized = [(one.settings, one.state.size) for one in planned if one.state.size]
        self._placement.update(sized, {one.name: one.home for one in states if one.home}, stopped)
        for state in states:
            self._follow_plan(state)
        return True

    def _is_planned(self, engine: LaunchedEngine) -> bool:
        return bool(self._placement.gpus) and is_planned(engine.launch)

    def _follow_plan(self, state: EngineState) -> None:
        state.home = self._placement.usual.places.get(state.name)
        if refusal := self._placement.usual.refused.get(state.name):
            if state.trouble is not Trouble.NO_PLACE:
                _log.error("%s", refusal)
            state.fail(refusal, Trouble.NO_PLACE)
            state.restarting = False
        elif state.trouble is Trouble.NO_PLACE:
            state.trouble, state.failure = Trouble.NONE, ""

    def _wanted(
        self,
        engine: LaunchedEngine,
        stopped: Collection[str],
        yielding: Collection[str],
        cards: Mapping[str, EngineCard],
    ) -> Wanted:
        """The first of these reasons that holds decides."""
        state, choices = engine.state, self._placement.choices(engine.state.name)
        if state.replaced:
            successor = self.current.get(state.name)
            if successor and successor.id not in cards:
                return Wanted.HANDING_OVER
            return Wanted.GONE
        is_lent_away = state.name in self._placement.usual.places and not choices
        if state.name in stopped or is_lent_away:
            return Wanted.STOPPED
        if not state.has_turn or state.name in yielding:
            return Wanted.ASLEEP
        is_misplaced = self._is_planned(engine) and state.place not in choices
        if state.observed is not Observed.ABSENT and (is_misplaced or self._can_regain(state)):
            return Wanted.MOVED
        return Wanted.RUNNING

    def _can_regain(self, state: EngineState) -> bool:
        """Whether the memory that another program held at its start is free now."""
        shortage, place = state.shortage, state.place
        if not (shortage and place and state.observed is Observed.SERVING):
            return False
        if shortage.free_then is None:
            self._placement.look(self._config, at_once=True)
            shortage.free_then = self._placement.free(place) or 0
        return (self._placement.free(place) or 0) - shortage.free_then >= shortage.missing

    def _reconcile(self, engine: LaunchedEngine) -> None:
        state, others = engine.state, [one for one in self._engines if one is not engine]
        deadline = self._placement.deadline(state.place)
        patience = deadline - KILL_AHEAD_SECONDS - time.time() if deadline else STOP_SECONDS + 1
        has_time = patience > STOP_SECONDS
        # Until the web processes have heard that it is to stop, requests may be on their way to it.
        is_busy = time.monotonic() - max(state.busy_at, state.wanted_changed_at) < QUIET_SECONDS
        step = next_step(state.wanted, state.observed, has_work=is_busy and has_time)
        if step is Step.FORGET:
            self._engines.remove(engine)
        elif step is Step.START:
            self._start(engine, others)
        elif step is Step.STOP and not (has_time and is_card_busy(engine, others)):
            engine.child.ask_to_stop(min(patience, STOP_SECONDS))
            state.child.failures = 0
        if state.wanted in (Wanted.ASLEEP, Wanted.STOPPED):
            state.restarting = False
        is_off_its_card = state.observed in (Observed.ABSENT, Observed.ENDING)
        loses_turn = state.wanted is Wanted.ASLEEP or (
            engine.settings.starts_on_demand and state.wanted in (Wanted.STOPPED, Wanted.MOVED)
        )
        if is_off_its_card and loses_turn:
            state.has_turn = False

    def _start(self, engine: LaunchedEngine, others: Sequence[LaunchedEngine]) -> None:
        state, choices = engine.state, self._placement.choices(engine.state.name)
        if not self._is_planned(engine):
            state.place = None
        elif not (choices and state.size):
            return
        elif state.place not in choices:
            state.place = choices[0]
        is_ready = engine.is_ready_to_start() and not is_card_busy(engine, others)
        if is_ready and not is_room_taken(engine, others, self._placement):
            self._placement.look(self._config, at_once=state.short_since is None)
            start_if_free(engine, others, self._placement)

    def _status(self, engine: LaunchedEngine, turns: TakingTurns) -> LaunchStatus:
        state, is_running = engine.state, engine.state.observed is not Observed.ABSENT
        place = state.place if is_running else next(iter(self._placement.choices(state.name)), None)
        edited, size = self._config.engines.get(state.name), state.size
        return LaunchStatus(
            state.phase,
            list(engine.settings.models or engine.launch.names),
            round(state.load_seconds),
            swap_group=engine.settings.swap_group,
            on_demand=engine.settings.starts_on_demand,
            gpus=place.gpus if place else (),
            gpu_memory=place.memory if place else 0,
            token_bytes=size.cache_for(AGENT_TOKENS, 1) // AGENT_TOKENS
            if size and size.weights
            else 0,
            short_of_memory=state.shortage.words if state.shortage and is_running else "",
            wanted_context=engine.longest_context if state.is_reduced else None,
            lent=self._placement.absence(state.name),
            needs_swap=state.wanted is Wanted.ASLEEP and turns.would_displace(engine),
            pending=[] if state.replaced else engine.pending(self._config),
            next_models=edited.launch.names if edited and edited.launch else [],
            restarting=state.restarting,
            crashed=state.trouble is not Trouble.NONE,
            failure=state.failure,
            given_up=state.given_up,
            most_sequences=state.most_sequences,
            ram_unchecked=state.ram.unchecked,
            ram_off_because=state.ram.off_because,
            task=engine.likely_task,
            **engine.published_traits(),
        )
