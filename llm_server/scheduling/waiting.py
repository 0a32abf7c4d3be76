"""A request's time in line: when it gives up, and with which cause."""

import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Protocol

from llm_server.engines.control import TICK_SECONDS, EngineBusyError, EngineFaultError
from llm_server.policy.model import Model
from llm_server.protocol.errors import ApiError, engine_error, engine_unavailable
from llm_server.protocol.events import Delta
from llm_server.scheduling.deadline import WaitDeadline
from llm_server.scheduling.host import Host
from llm_server.scheduling.refusals import model_away, not_loaded
from llm_server.scheduling.tickets import Ticket
from llm_server.scheduling.timing import Timing
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.queue import Grant


class Borrower(Protocol):
    """A caller, as far as a wait needs to know them."""

    @property
    def may_borrow(self) -> bool: ...


CheckCaller = Callable[[], Borrower]  # reads them anew, and raises if they have lost their access


class Waiting:
    """One ticket's waits for one model: the first, and those after it went back in line."""

    def __init__(
        self, host: Host, ticket: Ticket, timing: Timing, deadline: WaitDeadline, may_swap: bool
    ) -> None:
        self._host = host
        self._ticket = ticket
        self._timing = timing
        self._deadline = deadline
        self._may_swap = may_swap
        self.was_queued = False  # Redis did not grant it at its admission
        self.cause: str | None = None  # what it has waited for
        self.fault: EngineFaultError | None = None  # of its last call
        self.cost_so_far = "You were not charged."
        self.busy_answers = 0
        self.has_opted_out = False  # of members' computers, as it was at its last grant

    @property
    def model(self) -> Model | None:
        """The ticket's model as it is now, with the engines that can serve this request."""
        spec = self._ticket.spec
        model = self._host.catalog.by_ids.find(spec.model, ())
        if not model or model.id != spec.model:  # it is gone, and its id is another's alias
            return None
        return model.without(spec.avoided or ())

    def for_grant(self, check_caller: CheckCaller) -> Generator[list[Delta], None, Grant]:
        ticket, waited, loads, looked_at = self._ticket, False, False, time.monotonic()
        ticket.cancellation.interrupt = ticket.granted.set
        while ticket.grant is None:
            ticket.cancellation.check()
            now, waited = time.monotonic(), True
            if ticket.account_changed:
                ticket.account_changed = False
                with suppress(StoreUnavailableError):
                    check_caller()
            loads = self._follow_load(loads, now - looked_at)
            looked_at = now
            remaining = self._deadline.remaining(self._timing.waited_for_slice(now))
            if remaining <= 0 or self._deadline.needs_engine(now):
                self._give_up(timed_out=remaining <= 0)
            if not ticket.granted.wait(min(TICK_SECONDS, remaining)):
                yield []
        ticket.cancellation.interrupt = None
        ticket.cancellation.check()
        if waited or self.was_queued:
            if self.cause != "loading":
                self.cause = ticket.grant.waited_for or self.cause
            with suppress(StoreUnavailableError):
                # A ban must also stop a backlog.
                self.has_opted_out = not check_caller().may_borrow
            ticket.cancellation.check()  # the queue may have stopped it meanwhile
        return ticket.grant

    def after_fault(self, fault: EngineFaultError) -> None:
        """The request is about to go back in line. Raises if it has waited long enough."""
        now, is_busy = time.monotonic(), isinstance(fault, EngineBusyError)
        if is_busy:
            self.cause, self.busy_answers = "engine", self.busy_answers + 1
        # A request that has waited for its turn, and never got to the engine, keeps its place.
        if fault.reached or not self.was_queued:
            self.expect_an_engine()
        if self._timing.waited_for_slice(now) > self._deadline.limit and not fault.reached:
            self._give_up(timed_out=is_busy)
            raise engine_unavailable()

    def expect_an_engine(self) -> None:
        self._deadline.expect_an_engine(time.monotonic())

    def error_for(self, fault: EngineFaultError) -> ApiError:
        return engine_error(str(fault), self.cost_so_far)

    def _follow_load(self, was_loading: bool, seconds: float) -> bool:
        """Returns whether the request waits for its model to load. Raises if that is in vain."""
        model = self.model
        if not (model and model.coming):
            if was_loading and not (model and (model.serving or model.absence)):
                raise engine_unavailable(f"The model could not be loaded. {self.cost_so_far}")
            if not (model and model.engines) and self._host.catalog.complete:
                raise engine_unavailable(f"This model is no longer offered. {self.cost_so_far}")
            return False
        if model.needs_swap and not self._may_swap:
            raise not_loaded()
        self._deadline.allow_for_loading(seconds)
        self.cause = "loading"
        return True

    def _give_up(self, timed_out: bool) -> None:
        model = self.model
        if not (model and model.serving) and self.fault and self.fault.reached:
            raise self.error_for(self.fault)
        if model and model.coming:
            self._deadline.engine_is_coming()
            if timed_out:
                cause = f"The model is still loading. {self.cost_so_far}"
                raise ApiError(503, "model_loading", cause, retry_after=10)
        elif not (model and model.serving):
            raise model_away(model)
        if timed_out:
            cause = f"The engine had no room for this request within {self._deadline.limit:.4g} s."
            raise ApiError(503, "queue_timeout", f"{cause} {self.cost_so_far}", retry_after=5)
