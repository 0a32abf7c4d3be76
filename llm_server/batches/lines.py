"""Takes one line of a batch through the same policy, limits and books as a live request."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

from llm_server.accounts.callers import Caller, ticket_for
from llm_server.batches.folder import off_loop
from llm_server.batches.input_file import Line
from llm_server.batches.journal import Entry
from llm_server.batches.records import Batch
from llm_server.engines.control import Cancellation
from llm_server.policy.changes import Changes
from llm_server.policy.dialects import DIALECTS
from llm_server.policy.plan import Plan, plan_request
from llm_server.protocol import bulk
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json, new_id
from llm_server.protocol.json_body import parse_object
from llm_server.protocol.sse import on_one_line
from llm_server.runtime.process import Process
from llm_server.scheduling.refusals import explain
from llm_server.scheduling.request import QueuedRequest
from llm_server.store.queue import TicketSpec

MAX_ANSWER_BYTES = 32 * 1024 * 1024  # by our estimate; an answer is held in memory whole
_THREAD_BYTES = 32 * 1024  # a larger line is planned off the event loop
_DIALECTS = {dialect.path: dialect for dialect in DIALECTS}
_QUOTAS = (
    "idle_tokens_per_day",
    *(f"tokens_per_{one}" for one in ("minute", "day", "week", "month")),
)

Answer = tuple[Entry, bytes]


class StaleCallerError(Exception):
    """The owner's account has changed since it was read."""


def answer_of(batch: Batch, line: Line, response: Json | None, error: Json | None = None) -> Answer:
    """A line of the output file; or of the error file, unless its response has the status 200."""
    name = f"batch_req_{batch.id.removeprefix('batch_')}{line.index:05}"
    shown = {"id": name, "custom_id": line.custom_id, "response": response, "error": error}
    text = on_one_line(b"".join(bulk.written(shown))) + b"\n"
    kind = "output" if response and response["status_code"] == 200 else "errors"
    return Entry(line.index, kind, len(text)), text


def refusal_of(batch: Batch, line: Line, error: ApiError) -> Answer:
    response = {"status_code": error.status, "request_id": new_id(), "body": error.for_openai()}
    return answer_of(batch, line, response)


@dataclass
class AdmittedLine:
    """A line that has passed policy and limits, and now has a ticket in the queue."""

    line: Line
    plan: Plan
    ticket: TicketSpec
    request: QueuedRequest
    cancellation: Cancellation

    @property
    def bytes(self) -> int:
        return 2 * len(self.line.body) + self.plan.bulk_bytes

    def run(self, batch: Batch, check_caller: Callable[[], object]) -> Answer:
        """Waits for the line's turn, runs it on an engine, and returns its answer.

        Nothing is charged here. The bill is in the answer's journal entry, and the calling code
        must settle it once the answer is on disk.
        """
        dialect, request = _DIALECTS[batch.endpoint], self.request
        reply = dialect.reply(self.ticket.id, int(time.time()), self.plan.reply, request.usage)
        on_piece = bulk.compact if self.plan.bulk_bytes else bool
        with closing(request.events(check_caller, on_piece)) as events:
            body = reply.whole([choice for choices in events for choice in choices])
        response = {"status_code": 200, "request_id": self.ticket.id, "body": body}
        entry, text = answer_of(batch, self.line, response)
        entry.ticket = replace(self.ticket, prefix_hashes=None)
        entry.bill = replace(request.bill(None), once=(batch.id, self.line.index))
        return entry, text


def admit_line(
    process: Process, caller: Caller, batch: Batch, line: Line, request_id: str
) -> AdmittedLine:
    """Applies the policy and the caller's limits to one line, and puts it in the queue.

    Raises ApiError if the line is refused. With the status 429 or 503, it may succeed later.
    """
    dialect = _DIALECTS[batch.endpoint]

    def make_plan() -> Plan:
        fields = parse_object(line.body)
        if isinstance(extra := fields.pop("extra_body", None), dict):  # as an SDK would merge it
            fields |= extra
        fields |= {"stream": None, "stream_options": None, "service_tier": "flex"}
        changes = Changes(False, dialect.names)
        return plan_request(
            dialect, fields, caller.limits, caller.salt, process.catalog, caller.config, changes
        )

    plan = off_loop(make_plan) if len(line.body) > _THREAD_BYTES else make_plan()
    if plan.bulk_bytes > MAX_ANSWER_BYTES:
        raise ApiError(
            400, None, "This line's reply could be too large; ask for less in each line."
        )
    ticket, cancellation = (
        ticket_for(request_id, caller, plan, in_batch=True),
        Cancellation(),
    )
    request = QueuedRequest(process, plan, ticket, cancellation)
    # When little quota is left, a live request gets a lower output limit. A batch line can wait for
    # the quota instead, so it is admitted in strict mode, which forbids that lowering. The
    # exception is a line that costs more than a whole quota, which would wait for ever.
    cost = ticket.prompt + ticket.output * ticket.sequences
    limits = [ticket.limits, ticket.key_limits or {}, *(one.limits for one in ticket.scopes or ())]
    is_strict = all(cost <= one.get(name, cost) for one in limits for name in _QUOTAS)
    admission = request.admit(None, batch.network, is_strict, "reject", caller.may_swap)
    if admission.stale:
        raise StaleCallerError
    if admission.refused and admission.refused.cause == "strict":
        raise ApiError(
            429, "insufficient_quota", "Too little of your quota is left for a whole reply."
        )
    if admission.refused:
        raise dialect.in_own_words(explain(admission.refused, plan))
    return AdmittedLine(line, plan, ticket, request, cancellation)
