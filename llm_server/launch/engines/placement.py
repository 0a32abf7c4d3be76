"""Keeps the plan for this host's cards up to date, as engines, sizes and loans change."""

import socket
import time
from collections.abc import Collection, Iterable, Mapping, Sequence

import msgspec

from llm_server.config.engine_settings import EngineSettings
from llm_server.config.settings import GIB, Config
from llm_server.gpus.driver import host_gpus
from llm_server.gpus.gpu import Gpu, Place, in_gib
from llm_server.gpus.loans import DRAIN_SECONDS, Loan, in_force, periods
from llm_server.gpus.needs import CARD_SPARE, Need, need_of
from llm_server.gpus.planner import Plan, plan, plan_without
from llm_server.gpus.report import GpuReport
from llm_server.gpus.sizes import ModelSize
from llm_server.launch.engines.engine_state import EngineState
from llm_server.policy.launch_status import Absence

LOOK_SECONDS = 1.0
NOTICEABLE = GIB  # a desktop takes less, and an engine can do without that much


class Placement:
    """This host's cards, their loans, and where each engine may run."""

    def __init__(self, config: Config) -> None:
        self.gpus: list[Gpu] = host_gpus(config)
        self.loans: Sequence[Loan] = ()
        self.needs: dict[str, Need] = {}
        self.usual = Plan({}, {}, {})  # while no card is lent
        self._looked_at = time.monotonic()
        self._planned_for: object = None
        self._stopped: Collection[str] = ()
        self._plans_without: dict[frozenset[int], Plan] = {}

    def look(self, config: Config, at_once: bool = False) -> None:
        """Asks the driver again. If it has stopped answering, the last that it said still holds."""
        if at_once or time.monotonic() - self._looked_at > LOOK_SECONDS:
            self._looked_at = time.monotonic()
            self.gpus = host_gpus(config) or [gpu for gpu in self.gpus if gpu.uuid]

    @property
    def sizes(self) -> dict[int, int]:
        return {gpu.index: gpu.total for gpu in self.gpus}

    def update(
        self,
        engines: Sequence[tuple[EngineSettings, ModelSize]],
        before: Mapping[str, Place],
        stopped: Collection[str],
    ) -> None:
        """Plans anew, if anything has changed. `stopped` names those that the operator stopped."""
        needs = [need_of(*one, self.gpus, is_alone=len(engines) == 1) for one in engines]
        inputs = self.sizes, needs, set(stopped)
        if inputs != self._planned_for or before != self.usual.places:
            self._planned_for, self._stopped, self._plans_without = inputs, stopped, {}
            self.needs = {need.name: need for need in needs}
            self.usual = plan(self.gpus, needs, before)

    def choices(self, name: str) -> Sequence[Place]:
        """Where this engine may run now. Empty if nowhere."""
        return self._plan_at(time.time()).choices.get(name, ())

    def absence(self, name: str) -> Absence | None:
        """The present or next loan for which this engine has no card."""
        now, away = time.time(), None
        for period in periods(self.loans, now):
            leaves = max(period.start - DRAIN_SECONDS, now)
            place = self.usual.places.get(name)
            if not place or period.gpu not in place.gpus or name in self._plan_at(leaves).places:
                continue
            if away is None:
                away = Absence(period.start - DRAIN_SECONDS, period.end, period.message)
            elif away.end and leaves <= away.end:  # one loan runs into the next
                away = Absence(away.start, period.end and max(away.end, period.end), away.message)
        return away

    def deadline(self, place: Place | None) -> float | None:
        """The time by which this place must be empty, if a loan is near."""
        lent = in_force(self.loans, time.time())
        return min((one.start for one in lent if place and one.gpu in place.gpus), default=None)

    def missing(self, place: Place) -> int:
        """How much of this place's memory is not free, on the card that has the least."""
        free = self.free(place)
        return 0 if free is None else max(place.memory - free, 0)

    def free(self, place: Place) -> int | None:
        known = [gpu.free for gpu in self.gpus if gpu.index in place.gpus and gpu.free is not None]
        return min(known) - CARD_SPARE if known else None

    def is_short(self, place: Place) -> bool:
        return self.missing(place) > NOTICEABLE + CARD_SPARE

    def can_start(self, name: str, place: Place) -> bool:
        """Whether enough of its memory is free, at least for a short context."""
        need = self.needs[name]
        least = need.memory_for(0, len(place.gpus)) if need.size.weights else place.memory // 2
        least = max(least, need.least(len(place.gpus))) if need.memory is None else least
        return not self.is_short(place) or place.memory - self.missing(place) >= least

    def who_holds(self, place: Place, own_groups: Collection[int | None]) -> str:
        """Says who has the memory that this place lacks."""
        cards = [gpu for gpu in self.others_only(own_groups) if gpu.index in place.gpus]
        gpu = min(cards, key=lambda gpu: gpu.free or 0)
        others = ", ".join(map(str, gpu.programs)) or "a program that we cannot see"
        free = f"Card {gpu.index} has {in_gib(gpu.free or 0)} free"
        return f"{free}, where {in_gib(place.memory)} was planned. It is used by {others}."

    def others_only(self, own_groups: Collection[int | None]) -> list[Gpu]:
        """The cards, without our own engines among their programs."""
        return [
            msgspec.structs.replace(
                gpu, programs=[one for one in gpu.programs if one.group not in own_groups]
            )
            for gpu in self.gpus
        ]

    def report(self, states: Iterable[EngineState]) -> GpuReport:
        running = [one for one in states if one.child.pid]
        gpus = self.others_only([one.child.pid for one in running])
        places = {one.name: one.place for one in running if one.place}
        return GpuReport(socket.gethostname(), time.time(), gpus, places)

    def _plan_at(self, moment: float) -> Plan:
        lent = frozenset(period.gpu for period in in_force(self.loans, moment))
        if lent and lent not in self._plans_without:
            needs = [need for need in self.needs.values() if need.name not in self._stopped]
            self._plans_without[lent] = plan_without(lent, self.gpus, needs, self.usual)
        return self._plans_without[lent] if lent else self.usual
