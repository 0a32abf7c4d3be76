"""This process's tickets, and the heartbeat that keeps Redis in agreement with them."""

import math
import time
from contextlib import suppress

import gevent
from gevent.event import Event

from llm_server.engines.control import Cancellation, StoppedError
from llm_server.protocol.events import Usage
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.core import Store
from llm_server.store.queue import (
    Admission,
    Allowance,
    Grant,
    NextSlice,
    Queue,
    Settlement,
    TicketSpec,
)
from llm_server.telemetry.log import surviving


class Ticket:
    """A request's place in the queue, as its process knows it. It waits while `grant` is None."""

    __slots__ = (
        *("admitted", "begun", "cancellation", "grant", "granted", "next_slice", "requeue_owed"),
        *("account_changed", "spec", "usage"),
    )

    def __init__(self, spec: TicketSpec, cancellation: Cancellation) -> None:
        self.spec = spec
        self.cancellation = cancellation
        self.usage = Usage()  # of the present call
        self.grant: Grant | None = None
        self.granted = Event()
        self.admitted = False
        self.begun = False  # the present call has made its first token
        self.next_slice: NextSlice | None = None  # set if that is why it went back in line
        self.requeue_owed = False
        self.account_changed = False  # so its caller is checked again

    @property
    def engine(self) -> str | None:
        return self.grant.engine if self.grant else None

    def wait_again(self, next_slice: NextSlice | None = None) -> None:
        self.grant, self.begun, self.next_slice = None, False, next_slice
        self.granted.clear()
        self.spec.attempt += 1


class Tickets:
    """The live tickets of one process, and the settlements that Redis has not confirmed."""

    def __init__(self, store: Store) -> None:
        self.queue = Queue(store, self.grant, self._wake_after, self._stop)
        self.live: dict[str, Ticket] = {}
        self._unsettled: dict[str, tuple[Ticket, Settlement, bytes]] = {}
        self._wake_at = math.inf

    def __len__(self) -> int:
        return len(self.live) + len(self._unsettled)

    def grant(self, ticket_id: str, grant: str) -> None:
        ticket, given = self.live.get(ticket_id), Grant.parse(grant)
        if not ticket or ticket.grant:
            return
        if given.attempt == ticket.spec.attempt:
            ticket.grant = given
            ticket.granted.set()
        else:
            # Either this message is late, or Redis lost the requeue. Repeating it is harmless.
            ticket.requeue_owed = True

    def recheck_callers(self, user: str) -> None:
        """This user's account has changed, so their waiting requests check their keys again."""
        for ticket in self.live.values():
            ticket.account_changed = ticket.account_changed or ticket.spec.user == user

    def first_token(self, ticket: Ticket) -> None:
        ticket.begun = True
        if ticket.grant and ticket.grant.reports_first_token:
            self.queue.first_token(ticket.spec.id, ticket.spec.attempt, ticket.usage.prompt)

    def requeue(self, ticket: Ticket, next_slice: NextSlice | None = None) -> None:
        ticket.wait_again(next_slice)
        if next_slice:
            ticket.spec.parts, ticket.spec.size = next_slice.parts, next_slice.size
        self._send_requeue(ticket)

    def move(self, ticket: Ticket, spec: TicketSpec, cached_weight: float) -> Admission:
        """Gives the ticket this spec, for another model. If that is refused, it waits as before."""
        ticket.wait_again()  # so that a grant for the old model, still on its way, starts nothing
        spec.attempt = ticket.spec.attempt
        admission = self.queue.move(spec, cached_weight)
        if admission.refused:
            self._send_requeue(ticket)
        else:
            ticket.spec = spec
        return admission

    def settle(self, ticket: Ticket, settlement: Settlement, receipt: bytes) -> Allowance | None:
        """Ends a ticket and sends its settlement. Returns what is left of the limits, if known.

        If Redis is unreachable, the heartbeat sends the settlement again. A request that ended well
        does not wait for Redis's answer, and gets None.
        """
        ticket_id = ticket.spec.id
        del self.live[ticket_id]
        self._unsettled[ticket_id] = (ticket, settlement, receipt)
        if settlement.end == "done":
            settlement.unawaited = True
            self.queue.start_settling(
                settlement, receipt, lambda: self._unsettled.pop(ticket_id, None)
            )
            return None
        return self._send_settlement(ticket, settlement, receipt)

    def heartbeat(self) -> str | None:
        """Reports this process's tickets to Redis, and resends whatever Redis has missed.

        Returns the version of the engine list.
        """
        for owed in list(self._unsettled.values()):
            with surviving("a settlement"):  # one that fails must not cost the process its lease
                self._send_settlement(*owed)
        # Nothing may yield between this listing and its command: Redis drops what is not listed.
        listing: dict[str, int | None] = dict.fromkeys(self._unsettled, 0)
        for ticket_id, ticket in self.live.items():
            listing[ticket_id] = ticket.usage.completion if ticket.grant else None
        missing, engines_version = self.queue.heartbeat(listing)
        for ticket_id in missing:
            lost = self.live.get(ticket_id)
            if lost and lost.admitted:
                self._restore(lost)
        for ticket in [ticket for ticket in self.live.values() if ticket.requeue_owed]:
            self._send_requeue(ticket)
        return engines_version

    def _stop(self, ticket_id: str, attempt: int) -> None:
        ticket = self.live.get(ticket_id)
        if ticket and ticket.grant and attempt == ticket.spec.attempt + 1:
            ticket.wait_again()
            ticket.cancellation.cancel(StoppedError())

    def _restore(self, ticket: Ticket) -> None:
        parts = ticket.grant.parts if ticket.grant else 1
        self.queue.restore(ticket.spec, ticket.engine, parts, ticket.begun)

    def _send_requeue(self, ticket: Ticket) -> None:
        """Asks Redis to put the ticket back in line.

        If the command is lost, a heartbeat delivers the old grant again. `grant` then sees the
        outdated attempt number and marks the requeue to be sent again.
        """
        ticket.requeue_owed = False
        with suppress(StoreUnavailableError):
            self.queue.requeue(
                ticket.spec.id, ticket.spec.attempt, ticket.next_slice, ticket.spec.avoided
            )

    def _send_settlement(
        self, ticket: Ticket, settlement: Settlement, receipt: bytes
    ) -> Allowance | None:
        """Sends a pending settlement. If Redis has lost the ticket, restores it and settles again.

        This cannot charge twice: Redis remembers a settled ticket for as long as heartbeats list
        it, and refuses to restore it.
        """
        left, owed = None, self._unsettled
        with suppress(StoreUnavailableError):
            if ticket.spec.id in owed:
                left = self.queue.settle(settlement, receipt)
            if left is None and (ticket.grant or settlement.prompt) and ticket.spec.id in owed:
                self._restore(ticket)  # in case Redis lost it: its usage still counts
                left = self.queue.settle(settlement, receipt)
            owed.pop(ticket.spec.id, None)
        return left

    def _wake_after(self, seconds: float) -> None:
        if (moment := time.monotonic() + seconds) < self._wake_at - 0.002:
            self._wake_at = moment
            gevent.spawn_later(seconds, self._wake, moment)

    def _wake(self, moment: float) -> None:
        if moment == self._wake_at:  # else an earlier wake has replaced this one
            self._wake_at = math.inf
            with suppress(StoreUnavailableError):
                self.queue.dispatch()
