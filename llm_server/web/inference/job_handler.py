"""The HTTP side of a request that runs a job: its reply, its receipt and its line in the log."""

import time
from collections.abc import Generator
from contextlib import closing, suppress
from wsgiref.types import WSGIApplication, WSGIEnvironment

from flask import Response
from msgspec import structs

from llm_server.accounts.callers import Caller, PersonRefusedError
from llm_server.config.settings import MIB
from llm_server.engines.control import ClientGoneError, Events
from llm_server.policy.dialects.base import Dialect
from llm_server.policy.validation import request_schema
from llm_server.protocol import bulk
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Delta, Json
from llm_server.protocol.job import Operation
from llm_server.protocol.receipt import Receipt, free_receipt
from llm_server.protocol.replies.base import Reply
from llm_server.protocol.replies.responses import ResponsesReply
from llm_server.protocol.words import duration_text, size_text
from llm_server.scheduling.granted_job import BULKY_BYTES
from llm_server.scheduling.request import QueuedRequest
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.queue import Allowance
from llm_server.web.inference.admission import Admitter, State
from llm_server.web.server.brakes import BrakedError
from llm_server.web.server.middleware import context_of
from llm_server.web.server.responses import (
    error_response,
    in_turns,
    json_success,
    rate_limit_headers,
)
from llm_server.web.server.service import Service
from llm_server.worker.crashes import crashed, release_frames

HOLD_HEADERS_SECONDS = 10.0
KEEP_ALIVE_SECONDS = 5.0
MAX_PLAIN_REPLY_BYTES = 128 * MIB
_STREAM_HEADERS = (("Cache-Control", "no-cache"), ("X-Accel-Buffering", "no"))


def answer_job(service: Service, dialect: Dialect, environ: WSGIEnvironment) -> WSGIApplication:
    return JobHandler(service, dialect, environ).respond()


class JobHandler:
    """The HTTP side of one request that runs a job: reads it, and writes its reply."""

    def __init__(self, service: Service, dialect: Dialect, environ: WSGIEnvironment) -> None:
        self._service = service
        self._dialect = dialect
        self._environ = environ
        self._context = context_of(environ)
        self._context.route = dialect.path
        self._context.on_close = self._close
        self._admitter: Admitter | None = None  # from when the caller is known
        self._unsettled: QueuedRequest | None = None
        self._events: Events | None = None
        self._queued_seconds = 0.0
        # The name under which the brake on refusals counts this request, if it is refused.
        self._sender: str | None = None
        self._bulk_bytes = 0
        self._left: Allowance = {}  # of the caller's limits, as the request's end has shown them

    def respond(self) -> WSGIApplication:
        try:
            caller = self._service.caller(self._environ, cached=True)
            admitter = self._admitter = Admitter(
                self._service, self._dialect, self._environ, caller
            )
            self._brake(caller)
            request = self._unsettled = admitter.admit(self._write_refusal)
            options, now = request.plan.reply, int(time.time())
            reply = self._dialect.reply(self._context.id, now, options, request.usage)
            self._context.client.watch_for_leaving(
                lambda: admitter.cancellation.cancel(ClientGoneError())
            )
            if admitter.state is State.FIXED:
                self._events = self._pieces(admitter, request)
            else:
                self._events = self._pieces_from_any_model(admitter, request, reply)
            if request.plan.job.stream:
                return self._begin_stream(self._events, request, reply)
            payload = reply.whole([choice for choices in self._events for choice in choices])
            self._keep(reply)
            self._finish(None)
            if reply.text is not None:
                return Response(reply.text, 200, self._headers(), mimetype="text/plain")
            if self._bulk_bytes:
                pieces = in_turns(bulk.written(payload))
                return Response(pieces, 200, self._headers(), content_type="application/json")
            return json_success(payload, self._headers())
        except ClientGoneError as gone:
            self._finish(gone)
            return Response(status="499 Client Closed Request")
        except Exception as failure:
            error = self._as_api_error(failure)
            self._finish(error)
            return error_response(error, self._dialect.reply.error_body(error), self._headers())

    def _pieces(self, admitter: Admitter, request: QueuedRequest) -> Events:
        plan = request.plan
        compacts = plan.bulk_bytes > BULKY_BYTES or plan.job.operation is Operation.EMBEDDINGS
        return request.events(admitter.check_caller, self._compact if compacts else None)

    def _pieces_from_any_model(
        self, admitter: Admitter, request: QueuedRequest, reply: Reply
    ) -> Events:
        """The request may move to another model for as long as nothing of its reply has come."""
        has_begun = False
        while True:
            reply.options.model = request.plan.model.id
            with closing(self._pieces(admitter, request)) as events:
                try:
                    for deltas in events:
                        has_begun = has_begun or bool(deltas)
                        if not has_begun and admitter.move_if_due(request):
                            break
                        yield deltas
                    else:
                        return
                except ApiError as error:
                    if has_begun:
                        raise
                    admitter.move_after(request, error)

    @property
    def _changed(self) -> dict[str, str]:
        return self._admitter.changes.fields if self._admitter else {}

    def _brake(self, caller: Caller) -> None:
        """Delays or refuses a sender who has had too many requests refused lately.

        This comes before the body is read, so that sending many requests in parallel gains nothing.
        """
        sender = self._service.authenticator.who_by_headers(caller, self._environ).sender
        self._sender = sender
        try:
            self._context.braked = sender if self._service.refusals.wait(sender) else None
        except BrakedError as error:
            self._context.braked = sender
            self._write_refusal(caller, error)
            raise

    def _compact(self, deltas: list[Delta]) -> None:
        self._bulk_bytes += bulk.compact(deltas)
        if self._bulk_bytes > MAX_PLAIN_REPLY_BYTES:
            advice = "ask for less at once, for base64 embeddings, or for a stream"
            raise ApiError(
                400, None, f"The reply is over {size_text(MAX_PLAIN_REPLY_BYTES)}; {advice}."
            )

    def _begin_stream(self, events: Events, request: QueuedRequest, reply: Reply) -> Response:
        """The status line waits for the engine's first event, so that its refusal is a real 400."""
        first: list[Delta] = []
        for first in events:
            if first or time.monotonic() - self._context.started >= HOLD_HEADERS_SECONDS:
                break
        self._context.stream = True
        self._context.client.watch_writes()
        self._queued_seconds = request.queued_seconds
        return Response(
            self._stream(events, request, reply, first),
            headers=[*_STREAM_HEADERS, *self._headers()],
            content_type="text/event-stream; charset=utf-8",
            direct_passthrough=True,
        )

    def _stream(
        self, events: Events, request: QueuedRequest, reply: Reply, deltas: list[Delta] | None
    ) -> Generator[bytes, None, None]:
        client = self._context.client
        written_at = 0.0
        try:
            while deltas is not None:
                now = time.monotonic()
                out = b"".join(map(reply.piece, deltas))
                if not out and now - written_at >= KEEP_ALIVE_SECONDS:
                    out = reply.keep_alive(_status(request))
                if out:
                    written_at, client.writing = now, True
                    yield out
                    client.writing = False
                deltas = next(events, None)
            last = reply.end()
            self._keep(reply)
            self._finish(None)
        except ClientGoneError as gone:
            self._finish(gone)
            return
        except Exception as failure:
            error = self._as_api_error(failure)
            self._finish(error)
            last = reply.failure(error)
        client.writing = True
        yield last

    def _keep(self, reply: Reply) -> None:
        memory = self._admitter and self._admitter.planner.memory
        if memory and isinstance(reply, ResponsesReply) and reply.options.secret:
            memory.keep(reply.finished())

    def _as_api_error(self, failure: Exception) -> ApiError:
        if isinstance(failure, ApiError):
            return self._dialect.in_own_words(failure) if self._unsettled else failure
        return crashed(failure, self._context.id)

    def _finish(self, error: Exception | None) -> None:
        """Stops the engine and settles, before the client has the reply's last bytes."""
        self._context.client.stop_watching_for_leaving()
        if self._events:
            self._events.close()
        receipt = self._receipt(error)
        self._context.outcome, self._context.param = receipt.outcome, getattr(error, "param", None)
        refused = isinstance(error, ApiError) and not isinstance(error, StoreUnavailableError)
        if self._sender and refused != bool(self._context.braked):
            (self._service.refusals.count if refused else self._service.refusals.forgive)(
                self._sender
            )
        release_frames(error)
        request, self._unsettled = self._unsettled, None
        if request is None:
            if refused:
                errors = {f"errors:{receipt.outcome}": 1}
                self._service.counters.add_to_history(receipt.model, errors)
            return
        self._queued_seconds = request.queued_seconds
        self._left = request.settle(error, receipt)
        self._record(request.receipt or receipt)

    def _record(self, receipt: Receipt) -> None:
        counters = self._service.counters
        self._context.receipt = receipt
        counters.observe("queue_wait_seconds", receipt.queued_ms / 1000)
        if receipt.first_token_ms is not None:
            counters.observe("first_token_seconds", receipt.first_token_ms / 1000)
        if receipt.waited_for:
            counters.add(f"waits\t{receipt.waited_for}")
        counters.add(f"tokens\t{receipt.model}\tprompt", receipt.prompt_tokens or 0)
        counters.add(f"tokens\t{receipt.model}\tcompletion", receipt.completion_tokens or 0)
        if receipt.audio_seconds:
            counters.add(f"audio_seconds\t{receipt.model}", receipt.audio_seconds)
        if receipt.cached_tokens:
            counters.add(f"cached_tokens\t{receipt.model}", receipt.cached_tokens)
        for field in self._changed:
            known = field in request_schema(self._dialect.schema).fields
            counters.add(f"policy_changes\t{field if known else 'other'}")

    def _close(self) -> None:
        # A stream whose write failed, or that never started, ends only here.
        if self._unsettled:
            self._finish(ClientGoneError())
        if self._admitter:
            self._admitter.body.release()

    def _write_refusal(self, caller: Caller, error: ApiError) -> bool:
        """Records the receipt of a refused request.

        Returns False if the cached caller was out of date, so that the request must be judged
        again.
        """
        sender = self._admitter.planner.caller if self._admitter else caller  # or its person
        if sender.who.actor is None:  # it was refused before its body named anybody
            with suppress(ApiError):
                named = self._service.authenticator.as_person(caller, self._environ, {})
                sender = named if named.who.actor else sender
        who = {"actor": sender.person_scope, "account": sender.account and sender.account.id}
        self._context.person = sender.person
        if isinstance(error, PersonRefusedError):
            self._context.person = error.name
            who = {"actor": error.who.actor, "account": error.who.owner}
        receipt, queue = self._receipt(error).encode(), self._service.queue
        if not self._context.braked:
            key_limits = sender.key_limits and sender.key_limits.numbers
            limits: Json = {
                **who,
                "key": sender.meter,
                "limits": sender.tier.numbers,
                "key_limits": key_limits,
            }
            left = queue.refuse_with_limits(
                caller.who.payer, caller.version, receipt, limits | {"scopes": sender.scopes}
            )
            self._left = left or {}
            return left is not None

        def write(count: int) -> None:
            with suppress(ApiError):
                more = who | {"count": count}
                if (
                    queue.refuse_with_limits(caller.who.payer, caller.version, receipt, more)
                    is None
                ):
                    authenticator.forget(caller)

        authenticator = self._service.authenticator
        self._service.refusal_receipts.add(f"{self._context.braked} {error.outcome}", write)
        return True

    def _receipt(self, error: Exception | None) -> Receipt:
        context, route = self._context, self._dialect.path
        now, changed = int(time.time()), self._changed
        receipt = free_receipt(context.id, now, route, context.model, changed, error)
        return structs.replace(receipt, key_id=context.key_id, person=context.person)

    def _headers(self) -> list[tuple[str, str]]:
        admitter = self._admitter
        at_admission = admitter.left if admitter else {}
        left = self._left if self._context.receipt else at_admission or self._left
        headers = rate_limit_headers(left)
        headers.append(("X-Queue-Time-Ms", str(round(self._queued_seconds * 1000))))
        if admitter and self._changed:
            headers.append(("X-Changed-Fields", admitter.changes.header()))
        if self._dialect.schema == "messages":
            headers.append(("Request-Id", self._context.id))
        return headers


def _status(request: QueuedRequest) -> str:
    # Never "ping": Continue reads `: ping` as the end of the stream.
    if not request.waiting:
        return "running"
    if (model := request.model) and model.coming:
        turn = "waiting for another model's turn to end, then " if model.needs_swap else ""
        return f"queued, {turn}loading the model"
    place = request.place()
    return (
        f"queued, place {place.place} in your line, expected wait {duration_text(place.seconds)}"
        if place
        else "queued"
    )
