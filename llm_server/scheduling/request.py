"""One request's life: it is admitted, waits, runs, perhaps goes back in line, and is settled."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

import gevent
from msgspec import structs

from llm_server.engines.control import (
    Cancellation,
    EngineFaultError,
    Events,
    StoppedError,
)
from llm_server.policy.costs import FIXED_PRICES
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.field_quirks import FieldQuirk
from llm_server.policy.history import Circumstances, counts_of
from llm_server.policy.model import Model
from llm_server.policy.plan import Plan
from llm_server.policy.quirks import Quirk, report
from llm_server.policy.truncation import TRUNCATED
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Delta, Usage, join_choices
from llm_server.protocol.job import Job
from llm_server.protocol.receipt import Receipt, free_receipt
from llm_server.scheduling.billing import EngineCall, bill, estimate_left
from llm_server.scheduling.calls import Calls
from llm_server.scheduling.deadline import WaitDeadline, wait_limit
from llm_server.scheduling.granted_job import granted_job
from llm_server.scheduling.host import Host
from llm_server.scheduling.receipts import with_bill, with_times
from llm_server.scheduling.refusals import not_loaded
from llm_server.scheduling.retries import Retries, engines_to_avoid, lacking
from llm_server.scheduling.slices import Slices
from llm_server.scheduling.tickets import Ticket
from llm_server.scheduling.timing import Timing
from llm_server.scheduling.waiting import CheckCaller, Waiting
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.queue import (
    Admission,
    Allowance,
    Ending,
    Grant,
    NextSlice,
    Place,
    Settlement,
    TicketSpec,
)

OnPiece = Callable[[list[Delta]], object]


class Terms(NamedTuple):
    """What a caller and their client allow, whichever model the request is for."""

    max_wait: float | None = None  # seconds
    network: str | None = None
    strict: bool = False  # its output limit may not be lowered to fit a quota
    over_quota: str = "reject"
    may_swap: bool = True


class QueuedRequest:
    """A request from its admission to its settlement, on one ticket. It knows nothing of HTTP."""

    def __init__(
        self, host: Host, plan: Plan, spec: TicketSpec, cancellation: Cancellation, terms: Terms
    ) -> None:
        self._host = host
        self._tickets = host.tickets
        self._terms = terms
        self._ticket = Ticket(spec, cancellation)
        self._timing = Timing(time.monotonic())
        self._admission = Admission()
        self._wait_before_move: tuple[str | None, float] = None, 0  # its cause, and its seconds
        self.usage = self._ticket.usage  # the present call's; the whole request's once it is done
        self.receipt: Receipt | None = None
        self._begin_with(plan, _slices_for(plan, spec))

    def _begin_with(self, plan: Plan, slices: Slices) -> None:
        """Sets all that starts anew when the request moves to another model."""
        host, terms = self._host, self._terms
        self.plan, self._slices = plan, slices
        deadline = WaitDeadline(host.config.queue, plan.job.stream, terms.max_wait)
        self._waiting = Waiting(host, self._ticket, self._timing, deadline, terms.may_swap)
        self._retries = Retries(plan.model.abilities, plan.new_images)
        self._lacks: list[tuple[str, Quirk]] = []  # of the engines that have handed it on
        self._calls = Calls(plan.job.stream)
        self._unsent: list[Delta] = []  # of a plain reply's finished slices
        self._sent_of_call = False
        self._last_grant = Grant()
        self._engine: EngineCard | None = None  # of that grant

    @property
    def waiting(self) -> bool:
        return self._ticket.grant is None

    @property
    def is_in_a_call(self) -> bool:
        return self._calls.running is not None

    @property
    def busy_answers(self) -> int:
        """How often an engine has said that it has no room for it."""
        return self._waiting.busy_answers

    @property
    def idle_lane(self) -> bool:
        return self._ticket.spec.lane == "idle"

    @property
    def model(self) -> Model | None:
        return self._waiting.model

    @property
    def queued_seconds(self) -> float:
        return self._timing.queued(time.monotonic())

    @property
    def _is_borrowed(self) -> bool:
        return bool(self._engine and self._engine.run_by)

    def admit(self) -> Admission:
        ticket, tickets, terms = self._ticket, self._tickets, self._terms
        settings = self._host.config.queue
        if not terms.may_swap and self.plan.model.needs_swap:
            raise not_loaded()
        if not self.plan.job.stream and "idle" in (ticket.spec.lane, terms.over_quota):
            ticket.spec.stoppable = True
        ticket.spec.wait_limit = wait_limit(settings, self.plan.job.stream)
        tickets.live[ticket.spec.id] = ticket
        try:
            options = terms.max_wait, terms.network, terms.strict, terms.over_quota
            admission = tickets.queue.admit(
                ticket.spec, settings.max_size, *options, settings.cached_token_weight
            )
            ticket.admitted = not admission.stale and not admission.refused
        finally:
            if not ticket.admitted:
                del tickets.live[ticket.spec.id]
        if ticket.admitted:
            self._note_admission(admission)
        return admission

    def move(self, plan: Plan, spec: TicketSpec) -> bool:
        """Takes the request to another model, unless that is refused. No call may be running."""
        if not self._terms.may_swap and plan.model.needs_swap:
            return False
        slices, weight = _slices_for(plan, spec), self._host.config.queue.cached_token_weight
        spec.wait_limit = wait_limit(self._host.config.queue, plan.job.stream)
        cause, own = self._cause_of_waiting(), self._ticket.spec.model
        admission = self._tickets.move(self._ticket, spec, weight)
        if not admission.refused:
            self._book_wait_before_move(own, cause)
            self._timing.end_call(time.monotonic(), next_slice=True)
            self._begin_with(plan, slices)
            self._note_admission(admission)
        return not admission.refused

    def _book_wait_before_move(self, model: str, cause: str | None) -> None:
        """The wait counts for the model that caused it, or `capacity` would miss the longest."""
        earlier_cause, earlier_seconds = self._wait_before_move
        self._wait_before_move = cause or earlier_cause, (seconds := self.queued_seconds)
        if cause:
            self._host.counters.add_to_history(model, {f"wait:{cause}": seconds - earlier_seconds})

    def _note_admission(self, admission: Admission) -> None:
        self._admission, job, spec = admission, self._slices.job, self._ticket.spec
        self._waiting.was_queued = admission.forecast is not None
        spec.lane, spec.prompt, spec.output = admission.lane, admission.prompt, admission.output
        if admission.output < job.max_tokens:
            least = min(job.min_tokens, admission.output)
            self._slices.job = replace(job, max_tokens=admission.output, min_tokens=least)
            what = f"lowered to {admission.output}, to fit your tokens left"
            self.plan.changes.note(self.plan.limit_field or "max_tokens", what)

    def place(self) -> Place | None:
        with suppress(StoreUnavailableError):
            return self._tickets.queue.place(self._ticket.spec.id)
        return None

    def is_at_own_limit(self) -> bool:
        """Whether it waits for its user's other requests, which is no fault of its model."""
        place = self.place()
        return bool(place and place.is_at_own_limit)

    def events(self, check_caller: CheckCaller, on_piece: OnPiece | None = None) -> Events:
        """A stream's pieces as they come; a plain reply's whole choices, once.

        `on_piece` gets each piece of a plain reply before it is put aside.
        """
        while True:
            try:
                yield from self._run_slices(check_caller, on_piece)
                break
            except StoppedError:  # its ticket is back in line already, and the call costs nothing
                self._ticket.cancellation.resume()
                self._calls.drop(was_stopped=True)
                self._waiting.cause = "turn"
                self._retries.start_over()
                self._timing.end_call(time.monotonic(), next_slice=True)
        if self._unsent:
            yield self._unsent

    def _run_slices(self, check_caller: CheckCaller, on_piece: OnPiece | None) -> Events:
        ticket, job = self._ticket, None
        while True:
            grant = ticket.grant if job else (yield from self._waiting.for_grant(check_caller))
            assert grant
            self._last_grant, self._engine = grant, self._host.card(grant.engine)
            if self._is_borrowed and self._waiting.has_opted_out:
                ticket.spec.avoided = [*(ticket.spec.avoided or ()), grant.engine]
                self._tickets.requeue(ticket)
                continue
            job = job or self._job_for(grant)
            pieces, unbegun = self._begin_call(job, grant)
            first_index = self._slices.done * job.n
            try:
                with closing(self._host.run(ticket, job)) as events:
                    for deltas in events:
                        if deltas and (self._retries.quirks or self._retries.has_truncated):
                            self._confirm_quirks()
                        if unbegun and deltas:
                            self._note_first_tokens(unbegun, deltas)
                        for delta in deltas if first_index else ():
                            delta.index += first_index
                        if self.plan.job.stream or not deltas:
                            self._sent_of_call = self._sent_of_call or bool(deltas)
                            yield deltas
                        else:
                            if on_piece:
                                on_piece(deltas)
                            pieces += deltas
            except (ApiError, EngineFaultError) as error:
                if not (job := self._retry(error, job)):
                    yield []  # it may be granted again at once, and its reader must get a turn
                continue
            self._unsent += join_choices(pieces)
            if self._finish_call(job):
                return
            job = None

    def bill(self, error: Exception | None) -> Settlement:
        """The settlement for this request if it ended now with `error` (None for success)."""
        spec, calls = self._ticket.spec, self._calls
        settlement = self._bill(*calls.ending(error, self._waiting.fault, bool(spec.sequences)))
        if spec.price_rates:
            was_stopped = self._ticket.cancellation.reason is not None
            whole = self._bill(settlement.end, calls.worked_on(was_stopped))
            settlement.money, settlement.engine = whole.money, whole.engine
        return settlement

    def settle(self, error: Exception | None, receipt: Receipt) -> Allowance:
        """Bills the request, and stores its receipt. Returns what is left of the limits."""
        settlement = self.bill(error)
        self.receipt = self._account_for(settlement, receipt)
        left = self._tickets.settle(self._ticket, settlement, self.receipt.encode())
        spec, passed = self._ticket.spec, time.monotonic() - self._timing.arrived
        return left or estimate_left(self._admission.left or {}, spec, settlement, passed)

    def settle_quietly(self, settlement: Settlement) -> None:
        """Settles the request without storing a receipt, as for a row of a batch."""
        if settlement.end == "done":
            self._account_for(settlement, free_receipt("", int(time.time()), "", None, {}, None))
        self._tickets.settle(self._ticket, settlement, b"")

    def _account_for(self, settlement: Settlement, receipt: Receipt) -> Receipt:
        """Completes the receipt, and adds it to the history."""
        spec, grant, forecast = self._ticket.spec, self._last_grant, self._admission.forecast
        prices = (self._engine and self._engine.prices) or FIXED_PRICES
        receipt = structs.replace(
            with_bill(receipt, settlement, grant),
            expected_wait_ms=None if forecast is None else round(forecast * 1000),
            waited_for=self._cause_of_waiting() or self._wait_before_move[0],
            idle_lane=self.idle_lane,
            engine=self._engine and self._engine.name,
        )
        receipt = with_times(receipt, self._timing, prices, time.monotonic())
        if spec.width:  # else it only counted tokens
            room = self._engine.conversation_tokens if self._engine else 0
            facts = grant.light, grant.cache_needed, grant.pause_seconds, room
            around = Circumstances(
                spec.account,
                prices,
                *facts,
                on_own_gpu=not (self._is_borrowed or spec.price_rates),
                waited_elsewhere=self._wait_before_move[1],
            )
            self._host.counters.add_to_history(spec.model, counts_of(receipt, around))
        return receipt

    def _cause_of_waiting(self) -> str | None:
        """A request that was never granted has only the cause that it had at its admission."""
        return self._waiting.cause or (self._admission.waits_for if self.waiting else None)

    def _job_for(self, grant: Grant) -> Job:
        job, is_row = self._slices.next(grant.parts), bool(self._ticket.spec.in_batch)
        return granted_job(job, self.plan, grant, is_row, self._is_borrowed)

    def _begin_call(self, job: Job, grant: Grant) -> tuple[list[Delta], set[int]]:
        """Returns an empty list for the call's pieces, and the choices that are yet to begin."""
        self.usage.become(Usage())
        self._waiting.fault, self._sent_of_call = None, False
        self._timing.begin_call(time.monotonic())
        rate, limit = self._admission.token_rate * job.sequences, job.max_tokens * job.sequences
        engine = self._engine.name if self._engine else ""
        self._calls.running = EngineCall(
            self.usage, job.prompt_estimate, grant.cached, rate, limit, job.audio_seconds, engine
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
        retries, changes = self._retries, self.plan.changes
        if retries.has_truncated:
            retries.has_truncated = False
            changes.note("messages", TRUNCATED)
        found, engine = list(retries.quirks), self._ticket.engine or ""
        lessons = [*self._lacks, *((engine, one) for one in found if one is not Quirk.OLD_IMAGES)]
        retries.quirks.clear()
        self._lacks.clear()
        for engine, quirk in lessons:
            with suppress(StoreUnavailableError):
                self._host.remember(engine, self.plan.model.id, str(quirk))
        for quirk in found:
            if isinstance(quirk, FieldQuirk):
                quirk.report(changes)
            else:
                report(quirk, changes)

    def _finish_call(self, job: Job) -> bool:
        """Returns whether the request is complete. If not, it goes back in line."""
        self._confirm_quirks()
        slices, calls = self._slices, self._calls
        slices.done += job.prompts
        is_complete = slices.done >= slices.job.prompts
        calls.finish(is_complete, is_billed=job.operation.uses_model)
        if is_complete:
            for earlier in calls.finished[:-1]:
                self.usage.add(earlier.usage)
            return True
        if calls.delivered:
            self._waiting.cost_so_far = "You were charged only for the prompts that were answered."
        self._retries.start_over()
        self._timing.end_call(time.monotonic(), next_slice=True)
        counts = self._bill("done", calls.finished)
        self._tickets.requeue(self._ticket, NextSlice(counts, slices.parts, slices.size))
        return False

    def _retry(self, error: ApiError | EngineFaultError, job: Job) -> Job | None:
        """The job to run at once, or None if the request went back in line. Or raises."""
        if isinstance(self._ticket.cancellation.reason, StoppedError):
            raise self._ticket.cancellation.reason from None
        fault = self._waiting.fault = error if isinstance(error, EngineFaultError) else None
        may_retry = not self._sent_of_call and self._ticket.cancellation.reason is None
        if may_retry and self._hand_on(error):
            return None
        if not (may_retry and (retry := self._retries.after(error, job))):
            raise self._waiting.error_for(fault) if fault else error from None
        if retry.job or not fault:
            return retry.job
        self._end_failed_call(fault.reached)
        # Pause while the ticket still holds its slots, so that an engine that is full or gone is
        # not asked again at once.
        gevent.sleep(retry.pause_seconds)
        self._waiting.after_fault(fault)
        self._tickets.requeue(self._ticket)
        return None

    def _hand_on(self, error: Exception) -> bool:
        """Puts the request back in line for another engine, if that one may have what it lacked."""
        model, ticket, engine = self.model, self._ticket, self._engine
        if not (model and engine and (avoided := engines_to_avoid(error, model, engine))):
            return False
        if quirk := lacking(error):
            self._lacks.append((engine.id, quirk))
        ticket.spec.avoided = model.without(avoided).avoided
        self._end_failed_call(reached=True)
        self._waiting.expect_an_engine()
        self._tickets.requeue(ticket)
        return True

    def _end_failed_call(self, reached: bool) -> None:
        self._calls.drop(was_stopped=False)
        self._retries.start_over()
        self._timing.end_call(time.monotonic(), reached=reached)

    def _bill(self, end: Ending, calls: list[EngineCall]) -> Settlement:
        spec, weight = self._ticket.spec, self._host.config.queue.cached_token_weight
        return bill(spec, end, calls, weight)


def _slices_for(plan: Plan, spec: TicketSpec) -> Slices:
    """Also tells the ticket of the first slice."""
    slices = Slices(plan.job, plan.sizes)
    spec.parts, spec.size = slices.parts, slices.size
    return slices
