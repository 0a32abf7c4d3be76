"""Takes one row of a batch through the same policy, limits and books as a live request."""

import time
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from llm_server.accounts.callers import Caller, ticket_for
from llm_server.batches.answers import answer_of
from llm_server.batches.binding import bound_model
from llm_server.batches.folder import off_loop
from llm_server.batches.input_file import Row
from llm_server.batches.journal import Answer
from llm_server.batches.records import Batch
from llm_server.config.settings import Rates
from llm_server.engines.control import Cancellation
from llm_server.policy.catalog import Catalog
from llm_server.policy.changes import Changes
from llm_server.policy.dialects import DIALECTS
from llm_server.policy.plan import Plan, plan_request
from llm_server.policy.truncation import TRUNCATED
from llm_server.protocol import bulk
from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.events import Json
from llm_server.protocol.json_body import parse_object
from llm_server.runtime.process import Process
from llm_server.scheduling.refusals import explain, model_away
from llm_server.scheduling.request import QueuedRequest, Terms
from llm_server.scheduling.waiting import CheckCaller
from llm_server.store.queue import Allowance, TicketSpec

MAX_ANSWER_BYTES = 32 * 1024 * 1024  # by our estimate; an answer is held in memory whole
BY_ENDPOINT = {dialect.path: dialect for dialect in DIALECTS}
_THREAD_BYTES = 32 * 1024  # a larger row is planned off the event loop
_QUOTAS = (
    "idle_tokens_per_day",
    *(f"tokens_per_{one}" for one in ("minute", "day", "week", "month")),
)


class StaleCallerError(Exception):
    """The owner's account has changed since it was read."""


class Wish(NamedTuple):
    """What a row needs of its model."""

    name: str  # as the row has it
    whole_context: bool = False  # it was too long while the model had less memory than usual


class ModelAwayError(Exception):
    """A row's model cannot be used now. The rows of other models can go on."""

    def __init__(self, wish: Wish, cause: str, is_planned: bool = False) -> None:
        super().__init__(cause)
        self.wish = wish
        self.is_planned = is_planned  # by the operator, who has lent a card or held an engine


@dataclass
class AdmittedRow:
    """A row that has passed policy and limits, and now has a ticket in the queue."""

    row: Row
    ticket: TicketSpec
    request: QueuedRequest
    cancellation: Cancellation
    was_cut_by_context: bool = False  # it lost turns, or a reply ended where the context did

    @property
    def bytes(self) -> int:
        return 2 * len(self.row.body) + self.request.plan.bulk_bytes

    def run(self, batch: Batch, check_caller: CheckCaller) -> Answer:
        """Waits for the row's turn, runs it on an engine, and returns its answer.

        Nothing is charged here. The bill is in the answer's journal entry, and the calling code
        must settle it once the answer is on disk.
        """
        dialect, request, plan = BY_ENDPOINT[batch.endpoint], self.request, self.request.plan
        reply = dialect.reply(self.ticket.id, int(time.time()), plan.reply, request.usage)
        on_piece = bulk.compact if plan.bulk_bytes else None
        with closing(request.events(check_caller, on_piece)) as events:
            choices = [choice for some in events for choice in some]
        is_below_limit = request.usage.completion < plan.job.max_tokens * plan.job.sequences
        is_cut = is_below_limit and any(choice.finish == "length" for choice in choices)
        self.was_cut_by_context = is_cut or TRUNCATED in plan.changes.fields.values()
        body = reply.whole(choices)
        response = {"status_code": 200, "request_id": self.ticket.id, "body": body}
        changed = {"changed_fields": plan.changes.fields} if plan.changes.fields else {}
        answer = answer_of(batch.id, self.row, response | changed)
        answer.entry.ticket = replace(self.ticket, prefix_hashes=None)
        answer.entry.bill = replace(request.bill(None), once=(batch.id, self.row.index))
        return answer


def wish_for_context(row: Row) -> Wish:
    return Wish(str(_fields_of(row).get("model") or ""), whole_context=True)


def model_for(batch: Batch, wish: Wish, caller: Caller, catalog: Catalog, changes: Changes) -> str:
    """The id of the model that is to answer a row. Raises ModelAwayError if it cannot now."""
    operation = BY_ENDPOINT[batch.endpoint].operation
    try:
        model = bound_model(batch.models, wish.name, catalog, operation, caller.limits, changes)
    except ApiError as error:
        raise ModelAwayError(wish, error.message) if error.status == 503 else error from None
    is_usable = model.serving or (model.coming and (caller.may_swap or not model.needs_swap))
    if not is_usable and catalog.by_ids.find(model.id, caller.limits):
        told = model_away(model).message if model.absence else ""
        cause = f"The model `{model.id}` is not available right now. {told}"
        raise ModelAwayError(wish, cause.strip(), is_planned=bool(model.absence))
    if wish.whole_context and model.is_reduced:
        cause = f"The model `{model.id}` has less memory than usual, so its longest rows wait."
        raise ModelAwayError(wish, cause, is_planned=True)
    return model.id


def admit_row(
    process: Process, caller: Caller, batch: Batch, row: Row, request_id: str
) -> AdmittedRow:
    """Applies the policy and the caller's limits to one row, and puts it in the queue.

    Raises ApiError if the row is refused. With the status 429 or 503, it may succeed later.
    """
    planning = batch, row, caller, process.catalog
    plan = off_loop(_plan, *planning) if len(row.body) > _THREAD_BYTES else _plan(*planning)
    ticket, cancellation = ticket_for(request_id, caller, plan, in_batch=True), Cancellation()
    # When little quota is left, a live request gets a lower output limit. A row can wait for the
    # quota instead, so it is admitted in strict mode, which forbids that lowering. The exception
    # is a row that costs more than a whole quota, which would wait for ever.
    cost = ticket.cost()
    limits = [ticket.limits, ticket.key_limits or {}, *(one.limits for one in ticket.scopes or ())]
    can_wait = all(cost <= one.get(name, cost) for one in limits for name in _QUOTAS)
    if price := ticket.price_rates:
        money = price.of(ticket.prompt, ticket.output * ticket.sequences)
        can_wait = can_wait and all(money <= one.get("money_per_month", money) for one in limits)
    terms = Terms(None, batch.network, can_wait or batch.strict, may_swap=caller.may_swap)
    request = QueuedRequest(process, plan, ticket, cancellation, terms)
    admission = request.admit()
    if admission.stale:
        raise StaleCallerError
    if admission.refused and admission.refused.cause == "strict" and can_wait:
        cause = "Too little of your quota is left for a whole reply."
        raise ApiError(
            429,
            "insufficient_quota",
            cause,
            retry_after=_seconds_to_afford(ticket, admission.left or {}),
        )
    if admission.refused:
        raise BY_ENDPOINT[batch.endpoint].in_own_words(explain(admission.refused, plan))
    return AdmittedRow(row, ticket, request, cancellation)


def _seconds_to_afford(ticket: TicketSpec, left: Allowance) -> float | None:
    """Until the first of the quotas that have too little left for this row is whole again."""
    price = ticket.price_rates or Rates(0, 0)
    costs = dict.fromkeys(("idle_day", "day", "week", "month"), ticket.cost())
    costs["money"] = price.of(ticket.prompt, ticket.output * ticket.sequences)
    waits = [reset / 1000 for name, (_, rest, reset) in left.items() if rest < costs.get(name, 0)]
    return min(waits, default=None)


def _fields_of(row: Row) -> Json:
    fields = parse_object(row.body)
    extra = fields.pop("extra_body", None)
    return fields | extra if isinstance(extra, dict) else fields  # as an SDK would merge it


def _plan(batch: Batch, row: Row, caller: Caller, catalog: Catalog) -> Plan:
    dialect, fields = BY_ENDPOINT[batch.endpoint], _fields_of(row)
    changes = Changes(batch.strict, dialect.names)
    for name in filter(fields.get, ("stream", "stream_options")):
        changes.note(name, "dropped: a batch has no streams")
    if not isinstance(name := fields.get("model") or "", str):
        raise invalid("model", "this must be a text")
    fields["model"] = model_for(batch, Wish(name), caller, catalog, changes)
    fields |= {"stream": None, "stream_options": None, "service_tier": "flex"}
    plan = plan_request(
        dialect, fields, caller.limits, caller.salt, catalog.by_ids, caller.config, changes
    )
    if plan.bulk_bytes > MAX_ANSWER_BYTES:
        raise ApiError(400, None, "This line's reply could be too large; ask for less in each.")
    return plan
