"""One request's life: it is admitted, waits, runs, perhaps goes back in line, and is settled."""

import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import replace

import gevent
from msgspec import structs

from llm_server.engines.control import (
    TICK_SECONDS,
    Cancellation,
    ClientGoneError,
    EngineBusyError,
    EngineFaultError,
    Events,
    StoppedError,
)
from llm_server.policy.catalog import Model
from llm_server.policy.plan import Plan
from llm_server.policy.quirks import Quirk, report
from llm_server.protocol.errors import ApiError, engine_error, engine_unavailable
from llm_server.protocol.events import Delta, Usage, join_choices
from llm_server.protocol.job import Job
from llm_server.protocol.receipt import Receipt
from llm_server.scheduling.batches import Batches
from llm_server.scheduling.billing import EngineCall, bill, estimate_left
from llm_server.scheduling.deadline import WaitDeadline
from llm_server.scheduling.host import Host
from llm_server.scheduling.refusals import not_loaded
from llm_server.scheduling.retries import Retries
from llm_server.scheduling.tickets import Ticket
from llm_server.scheduling.timing import Timing
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.queue import (
    Admission,
    Allowance,
    Ending,
    Grant,
    NextBatch,
    Settlement,
    TicketSpec,
)

BULKY_BYTES = 300_000


class QueuedRequest:
    """A request from its admission to its settlement. It knows nothing of HTTP."""

    def __init__(
        self, host: Host, plan: Plan, spec: TicketSpec, cancellation: Cancellation
    ) -> None:
        self._host = host
        self._tickets = host.tickets
        self._model = plan.model
        self._streams = plan.job.stream
        self._bulky = plan.bulk_bytes > BULKY_BYTES
        self._can_stream = plan.job.operation.generates and plan.model.abilities.streams
        self._batches = Batches(plan.job, plan.sizes)
        self._retries = Retries(plan.model.abilities, plan.new_images)
        self._changes = plan.changes
        self._ticket = Ticket(spec, cancellation)
        self._timing = Timing(time.monotonic())
        self._admission = Admission()
        self._deadline: WaitDeadline  # from its admission on
        self._may_swap = True
        self._waited_for: str | None = None
        self._finished: list[EngineCall] = []
        self._running: EngineCall | None = None
        self._fault: EngineFaultError | None = None
        self._unsent: list[Delta] = []  # of a plain reply's finished batches
        self._sent_of_call = False
        self.usage = self._ticket.usage  # the present call's; the whole request's once it is done
        self.receipt: Receipt | None = None
        spec.parts, spec.size = self._batches.parts, self._batches.size

    @property
    def waiting(self) -> bool:
        return self._ticket.grant is None

    @property
    def idle_lane(self) -> bool:
        return self._ticket.spec.lane == "idle"

    @property
    def model(self) -> Model | None:
        """The request's model in the current catalog, or None if it is no longer offered."""
        return self._host.catalog.find(self._model.id, ())

    @property
    def queued_seconds(self) -> float:
        return self._timing.queued(time.monotonic())

    def admit(
        self,
        max_wait: float | None,
        network: str | None,
        strict: bool,
        over_quota: str,
        may_swap: bool = True,
    ) -> Admission:
        ticket, tickets, settings = self._ticket, self._tickets, self._host.config.queue
        self._may_swap = may_swap
        if not may_swap and self._model.needs_swap:
            raise not_loaded()
        self._deadline = WaitDeadline(settings, self._streams, max_wait)
        if not self._streams and "idle" in (ticket.spec.lane, over_quota):
            ticket.spec.stoppable = True
        tickets.live[ticket.spec.id] = ticket
        try:
            options = max_wait, network, strict, over_quota, settings.cached_token_weight
            admission = tickets.queue.admit(ticket.spec, settings.max_size, *options)
            ticket.admitted = not admission.stale and not admission.refused
        finally:
            if not ticket.admitted:
                del tickets.live[ticket.spec.id]
        if ticket.admitted:
            self._admission, job = admission, self._batches.job
            spec = ticket.spec
            spec.lane, spec.prompt, spec.output = admission.lane, admission.prompt, admission.output
            if admission.output < job.max_tokens:
                least = min(job.min_tokens, admission.output)
                self._batches.job = replace(job, max_tokens=admission.output, min_tokens=least)
        return admission

    def place(self) -> tuple[int, float] | None:
        with suppress(StoreUnavailableError):
            return self._tickets.queue.place(self._ticket.spec.id)
        return None

    def events(
        self, check_caller: Callable[[], object], on_piece: Callable[[list[Delta]], object] = bool
    ) -> Events:
        """A stream's pieces as they come; a plain reply's whole choices, once.

        `on_piece` gets each piece of a plain reply before it is put aside.
        """
        while True:
            try:
                yield from self._run_batches(check_caller, on_piece)
                break
            except StoppedError:  # its ticket is back in line already, and the call costs nothing
                self._ticket.cancellation.resume()
                self._running, self._waited_for = None, "turn"
                self._retries.start_over()
                self._timing.end_call(time.monotonic(), next_batch=True)
        if self._unsent:
            yield self._unsent

    def _run_batches(
        self, check_caller: Callable[[], object], on_piece: Callable[[list[Delta]], object]
    ) -> Events:
        ticket, job = self._ticket, None
        while True:
            grant = ticket.grant if job else (yield from self._wait(check_caller))
            assert grant
            job = job or self._job_for(grant)
            pieces, unbegun = self._begin_call(job, grant)
            first_index = self._batches.done * job.n
            try:
                with closing(self._host.run(ticket, job)) as events:
                    for deltas in events:
                        if self._retries.quirks and deltas:
                            self._confirm_quirks()
                        if unbegun and deltas:
                            self._note_first_tokens(unbegun, deltas)
                        for delta in deltas if first_index else ():
                            delta.index += first_index
                        if self._streams or not deltas:
                            self._sent_of_call = self._sent_of_call or bool(deltas)
                            yield deltas
                        else:
                            on_piece(deltas)
                            pieces += deltas
            except (ApiError, EngineFaultError) as error:
                job = self._retry(error, job)
                continue
            self._unsent += join_choices(pieces)
            if self._finish_call(job):
                return
            job = None

    def bill(self, error: Exception | None) -> Settlement:
        """The settlement for this request if it ended now with `error` (None for success)."""
        return self._bill(*self._ending(error))

    def settle(self, error: Exception | None, receipt: Receipt) -> Allowance:
        """Bills the request, and stores its receipt. Returns what is left of the limits."""
        settlement, now = self.bill(error), time.monotonic()
        forecast = self._admission.forecast
        speed = self._timing.tokens_per_second(settlement.completion, now)
        self.receipt = structs.replace(
            receipt,
            queued_ms=round(self._timing.queued(now) * 1000),
            expected_wait_ms=None if forecast is None else round(forecast * 1000),
            waited_for=self._waited_for,
            first_token_ms=self._timing.first_token_ms,
            tokens_per_second=speed,
            prompt_tokens=settlement.prompt,
            completion_tokens=settlement.completion,
            cached_tokens=settlement.cached,
            charged_tokens=settlement.charged,
            idle_lane=self.idle_lane,
            audio_seconds=settlement.audio_seconds or None,
        )
        left = self._tickets.settle(self._ticket, settlement, self.receipt.encode())
        spec, passed = self._ticket.spec, now - self._timing.arrived
        return left or estimate_left(self._admission.left or {}, spec, settlement, passed)

    def settle_quietly(self, settlement: Settlement) -> None:
        """Settles the request without storing a receipt.

        This is for the lines of a batch, and for a request that goes on under another ticket.
        """
        self._tickets.settle(self._ticket, settlement, b"")

    def _wait(self, check_caller: Callable[[], object]) -> Generator[list[Delta], None, Grant]:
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
            remaining = self._deadline.remaining(self._timing.waited_for_batch(now))
            if remaining <= 0 or self._deadline.needs_engine(now):
                self._give_up(timed_out=remaining <= 0)
            if not ticket.granted.wait(min(TICK_SECONDS, remaining)):
                yield []
        ticket.cancellation.interrupt = None
        ticket.cancellation.check()
        if waited or self._admission.forecast is not None:
            if self._waited_for != "loading":
                self._waited_for = ticket.grant.waited_for or self._waited_for
            with suppress(StoreUnavailableError):
                check_caller()  # a ban must also stop a backlog
            ticket.cancellation.check()  # the queue may have stopped it meanwhile
        return ticket.grant

    def _follow_load(self, was_loading: bool, seconds: float) -> bool:
        """Returns whether the request waits for its model to load. Raises if that is in vain."""
        model = self.model
        if not (model and model.coming):
            if was_loading and not (model and (model.serving or model.stopped_engine)):
                raise engine_unavailable(f"The model could not be loaded. {self._cost_so_far()}")
            if model is None and self._host.catalog.complete:
                raise engine_unavailable(f"This model is no longer offered. {self._cost_so_far()}")
            return False
        if model.needs_swap and not self._may_swap:
            raise not_loaded()
        self._deadline.allow_for_loading(seconds)
        self._waited_for = "loading"
        return True

    def _give_up(self, timed_out: bool) -> None:
        model = self.model
        if not (model and model.serving) and self._fault and self._fault.reached:
            raise self._engine_error(self._fault)
        if model and model.coming:
            self._deadline.engine_is_coming()
            if timed_out:
                cause = f"The model is still loading. {self._cost_so_far()}"
                raise ApiError(503, "model_loading", cause, retry_after=10)
        elif not (model and model.serving):
            raise engine_unavailable()
        if timed_out:
            cause = f"The engine had no room for this request within {self._deadline.limit:.4g} s."
            raise ApiError(503, "queue_timeout", f"{cause} {self._cost_so_far()}", retry_after=5)

    def _job_for(self, grant: Grant) -> Job:
        job = self._batches.next(grant.parts)
        # Ask the engine for a stream, even if the client did not, in three cases: the queue wants
        # to hear of the first token; the reply is large and should be read in pieces; or the pacer
        # may pause the request, which must then be billed by the tokens we saw and not by its time.
        # Beside a pacer, a batch's line needs neither the first nor the last: it is billed only
        # when it is whole. Hundreds of streams would keep vLLM's one API process busy for nothing.
        may_rest = grant.paced and bool(grant.priority)
        is_watched = not (grant.paced and self._ticket.spec.in_batch)
        wants_stream = self._bulky or (is_watched and (grant.prompt_lanes > 0 or may_rest))
        stream = job.stream or (self._can_stream and wants_stream)
        if stream == job.stream and grant.priority is None:
            return job
        return replace(job, stream=stream, priority=grant.priority, skips_ram=grant.skips_ram)

    def _begin_call(self, job: Job, grant: Grant) -> tuple[list[Delta], set[int]]:
        """Returns an empty list for the call's pieces, and the choices that are yet to begin."""
        self.usage.become(Usage())
        self._fault, self._sent_of_call = None, False
        self._timing.begin_call(time.monotonic())
        rate, limit = self._admission.token_rate * job.sequences, job.max_tokens * job.sequences
        self._running = EngineCall(
            self.usage, job.prompt_estimate, grant.cached, rate, limit, job.audio_seconds
        )
        return [], set(range(0, job.sequences, job.n)) if job.stream else set()

    def _note_first_tokens(self, unbegun: set[int], deltas: list[Delta]) -> None:
        self._timing.note_token(time.monotonic())
        unbegun.difference_update(delta.index for delta in deltas)
        if not unbegun:
            self._tickets.first_token(self._ticket)

    def _confirm_quirks(self) -> None:
        """Records the quirks that retries worked around, once the engine has accepted the job.

        Each is reported as a change to the request, which raises an error under X-Strict.
        """
        while self._retries.quirks:
            quirk = self._retries.quirks.pop()
            if quirk is not Quirk.OLD_IMAGES:
                with suppress(StoreUnavailableError):
                    self._host.remember(self._model, quirk)
            report(quirk, self._changes)

    def _finish_call(self, job: Job) -> bool:
        """Returns whether the request is complete. If not, it goes back in line."""
        self._confirm_quirks()
        batches, call, self._running = self._batches, self._running, None
        batches.done += job.prompts
        is_complete = batches.done >= batches.job.prompts
        if call and job.operation.uses_model:
            # Where there are several batches, `usage` is used again, so each keeps a copy.
            is_only = is_complete and not self._finished
            self._finished.append(call if is_only else replace(call, usage=replace(self.usage)))
        if is_complete:
            for earlier in self._finished[:-1]:
                self.usage.add(earlier.usage)
            return True
        self._retries.start_over()
        self._timing.end_call(time.monotonic(), next_batch=True)
        counts = self._bill("done", self._finished)
        self._tickets.requeue(self._ticket, NextBatch(counts, batches.parts, batches.size))
        return False

    def _retry(self, error: ApiError | EngineFaultError, job: Job) -> Job | None:
        """The job to run at once, or None if the request went back in line. Or raises."""
        if isinstance(self._ticket.cancellation.reason, StoppedError):
            raise self._ticket.cancellation.reason from None
        fault = self._fault = error if isinstance(error, EngineFaultError) else None
        cancelled = self._ticket.cancellation.reason is not None
        retry = None if self._sent_of_call or cancelled else self._retries.after(error, job)
        if retry is None:
            raise self._engine_error(fault) if fault else error from None
        if retry.job or not fault:
            return retry.job
        self._running = None
        self._retries.start_over()
        self._timing.end_call(time.monotonic(), reached=fault.reached)
        # Pause while the ticket still holds its slots, so that an engine that is full or gone is
        # not asked again at once.
        gevent.sleep(retry.pause_seconds)
        now = time.monotonic()
        if isinstance(fault, EngineBusyError):
            self._waited_for = "engine"
        # A request that has waited for its turn, and never got to the engine, keeps its place.
        if fault.reached or self._admission.forecast is None:
            self._deadline.expect_an_engine(now)
        if self._timing.waited_for_batch(now) > self._deadline.limit and not fault.reached:
            self._give_up(timed_out=isinstance(fault, EngineBusyError))
            raise engine_unavailable()
        self._tickets.requeue(self._ticket)
        return None

    def _delivered(self) -> list[EngineCall]:
        """The batches that the client has in full, whatever happens to the rest."""
        return self._finished if self._streams else []

    def _cost_so_far(self) -> str:
        if self._delivered():
            return "You were charged only for the prompts that were answered."
        return "You were not charged."

    def _engine_error(self, fault: EngineFaultError) -> ApiError:
        return engine_error(str(fault), self._cost_so_far())

    def _ending(self, error: Exception | None) -> tuple[Ending, list[EngineCall]]:
        """How the request ended, and the calls that its user pays for."""
        running = [self._running] if self._running and self._ticket.spec.sequences else []
        if error is None:
            return "done", self._finished
        if isinstance(error, ClientGoneError):
            if running and self.usage.stalled:
                return "aborted" if self._finished else "failed", self._finished
            return "aborted", self._finished + running
        if isinstance(error, ApiError) and error.status < 500:
            paid = self._finished + (running if self.usage.completion else [])
            return "aborted" if paid else "refused", paid
        if self._delivered():
            return "aborted", self._delivered()
        # A request that fails on a healthy engine still pays for its slot time in fair order.
        return "refused" if self._fault and self._fault.engine_is_well else "failed", []

    def _bill(self, end: Ending, calls: list[EngineCall]) -> Settlement:
        spec, weight = self._ticket.spec, self._host.config.queue.cached_token_weight
        return bill(spec.id, end, calls, weight, spec.lane == "idle")
