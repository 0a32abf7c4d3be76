"""Reads and plans a request, and queues it for its model or for a fallback model."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from wsgiref.types import WSGIEnvironment

from llm_server.accounts.callers import Caller, ticket_for
from llm_server.accounts.values import name_of
from llm_server.accounts.who import Who
from llm_server.config.settings import ModelSettings
from llm_server.engines.control import Cancellation
from llm_server.policy.changes import Changes
from llm_server.policy.dialects.base import Dialect
from llm_server.policy.fallback import fallback_of, may_move, settings_of
from llm_server.policy.grammar_cost import QUICK_READING_MS
from llm_server.policy.plan import Plan, plan_request
from llm_server.policy.speech import MAX_AUDIO_BYTES
from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.events import Json
from llm_server.protocol.json_body import parse_object
from llm_server.scheduling.refusals import explain
from llm_server.scheduling.request import BULKY_BYTES, QueuedRequest
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.queue import Allowance
from llm_server.web.server.addresses import client_address
from llm_server.web.server.bodies import Body
from llm_server.web.server.forms import MAX_FORM_BYTES, read_speech_form
from llm_server.web.server.kept_responses import ResponseMemory
from llm_server.web.server.middleware import context_of
from llm_server.web.server.processor_budget import SMALL_BODY_BYTES
from llm_server.web.server.service import Service

_BY_THE_CATALOG = ("engine_unavailable", "model_not_found", "model_not_loaded")


class _StaleCallerError(Exception):
    """The caller's account has changed since it was cached."""


class Admitter:
    """Plans and admits one request. Afterwards it has the `request`, and its `plan`."""

    request: QueuedRequest
    plan: Plan

    def __init__(self, service: Service, dialect: Dialect, environ: WSGIEnvironment) -> None:
        self._service = service
        self._dialect = dialect
        self._environ = environ
        self._context = context_of(environ)
        self._takes_audio = dialect.operation.takes_audio
        self.cancellation = Cancellation()
        self.changes = Changes()
        self.memory: ResponseMemory | None = None
        self.body: Body | None = None
        self.left: Allowance = {}  # of the caller's limits
        self._raw = b""  # kept only while the request may yet move to another model
        self._caller: Caller
        self._asked_for = ""  # the model's name, as the client wrote it
        self._settings: ModelSettings | None = None  # that model's
        self._may_move = False

    def admit(self, caller: Caller, write_refusal: Callable[[Caller, ApiError], bool]) -> None:
        """Reads the body, plans the request and puts it in the queue, or raises ApiError.

        `write_refusal` records a refusal. It returns False if the cached caller was out of date.
        The caller is then read again, and the request is judged anew. So it is if the catalog was
        out of date, as it is for a moment when one engine takes over from another.
        """
        who = self._service.authenticator.who_by_headers(caller, self._environ)
        self.body = Body(self._environ, caller.config.http, self._service.budget, who)
        raw: bytes | ApiError
        try:
            raw = self.body.read(MAX_AUDIO_BYTES + MAX_FORM_BYTES if self._takes_audio else None)
        except ApiError as error:
            raw = error
        fleet = self._service.fleet
        while True:
            version = fleet.version
            try:
                if isinstance(raw, ApiError):
                    raise raw
                return self._admit_somewhere(caller, raw)
            except _StaleCallerError:
                pass
            except StoreUnavailableError:
                raise
            except ApiError as error:
                is_outdated = error.code in _BY_THE_CATALOG and fleet.has_changed_since(version)
                if not is_outdated and write_refusal(caller, error):
                    raise
            self._service.authenticator.identify(self._environ)
            caller = self._service.caller(self._environ, cached=True)

    def check_caller(self) -> None:
        """Raises if their key, or the person that it names, has lost its access."""
        authenticator = self._service.authenticator
        caller = authenticator.identify(self._environ)
        authenticator.as_person(
            caller, self._environ, {"user": self._caller.who.actor and self._caller.person}
        )

    @property
    def caller(self) -> Caller | None:
        """None until the body has been read."""
        return getattr(self, "_caller", None)

    @property
    def may_move(self) -> bool:
        return self._may_move

    def is_due_to_move(self) -> bool:
        """Returns whether the waiting request should now move to its fallback model.

        It should if its own model is down, or if it has waited for `fallback_after_seconds`.
        """
        if not (self._settings and self._settings.fallback and self.request.waiting):
            return False
        model, patience = self.request.model, self._settings.fallback_after_seconds
        is_late = patience is not None and self.request.queued_seconds >= patience
        return is_late or not model or model.down

    def move(self, error: ApiError | None = None) -> bool:
        """Tries to queue the request for a fallback model, and returns whether that worked.

        The calling code must then withdraw the ticket for the original model.
        """
        if not self._may_move or (error and not may_move(error, self._settings)):
            return False
        caller, operation, catalog = self._caller, self._dialect.operation, self._service.catalog
        other = fallback_of(self._settings, operation, caller.limits, catalog)
        with suppress(ApiError, _StaleCallerError):
            if other is None and error and hasattr(self, "plan"):
                # After a swap of models that failed, the same name can mean the old model again.
                meant = catalog.resolve(self._asked_for, operation, caller.limits)
                other = meant if meant.id != self.plan.model.id else None
            if other:
                self._may_move, changes = False, Changes(False, self._dialect.names)
                plan = self._plan(self._parsed(self._raw) | {"model": other.id}, changes)
                self._enter(plan, f"{self._context.id}-moved", "reject")
                changes.note("model", f"replaced by {other.id}, as yours was not available")
                self.changes, self._raw = changes, b""
                return True
        return False

    def _admit_somewhere(self, caller: Caller, raw: bytes) -> None:
        strict = self._environ.get("HTTP_X_STRICT", "").lower() not in ("", "0", "false", "no")
        self.changes, self._caller, self._raw = Changes(strict, self._dialect.names), caller, raw
        self._may_move = False
        try:
            with self._turn_to_parse(caller, raw):
                fields = self._parsed(raw)
                self._note_wishes(fields)
                plan = self._plan(fields, self.changes)
                del fields
            self._settings = plan.model.settings
            if plan.model.down and self.move():
                return
            self._enter(plan, self._context.id, caller.tier.over_quota)
        except ApiError as error:
            if self.move(error):
                return
            raise
        name_may_change = plan.model.coming and self._asked_for != plan.model.id
        has_elsewhere = self._settings.fallback or name_may_change
        if not has_elsewhere or self.request.idle_lane:
            self._may_move, self._raw = False, b""

    def _turn_to_parse(self, caller: Caller, raw: bytes) -> AbstractContextManager[None]:
        who = self._service.authenticator.who_by_headers(caller, self._environ)
        # Where only the body names the person, a small one must not wait for others' large ones.
        is_small = len(raw) < SMALL_BODY_BYTES and "HTTP_CONTENT_ENCODING" not in self._environ
        if who.actor is None and is_small:
            who = Who.member(f"{who.payer} small")
        return self._service.budget.paced(who)

    def _parsed(self, raw: bytes) -> Json:
        assert self.body
        if self._takes_audio:
            self._size, kind = len(raw), self._environ.get("CONTENT_TYPE", "")
            return self._service.budget.compute(len(raw), read_speech_form, raw, kind)
        raw = self.body.decoded(raw)
        self._size = len(raw)
        return self._service.budget.compute(
            len(raw), parse_object, raw, user=self._caller.who.payer
        )

    def _note_wishes(self, fields: Json) -> None:
        caller = self._service.authenticator.as_person(self._caller, self._environ, fields)
        self._caller, self._context.person = caller, caller.person
        if self.body:
            self.body.belongs_to(caller.who)
        name = self._asked_for = str(fields.get("model") or "")
        self._settings = settings_of(name, caller.config, caller.limits)
        is_pinned = self.changes.strict or fields.get("service_tier") == "flex"
        self._may_move = self._dialect.operation.generates and not is_pinned

    def _plan(self, fields: Json, changes: Changes) -> Plan:
        caller, budget, size = self._caller, self._service.budget, self._size
        memory = None
        if self._dialect.schema == "responses" and self.body:
            memory = self._service.response_memory(caller)
            fields = memory.expand(fields)
            self.body.add(memory.bytes_read)
            size += memory.bytes_read
        catalog, config = self._service.catalog, caller.config
        request = self._dialect, fields, caller.limits, caller.salt, catalog, config, changes
        plan = budget.compute(size, plan_request, *request, user=caller.who.payer)
        # Do this only for the first plan. After a move to a fallback, the reply keeps its ids.
        if memory and plan.job.operation.generates and not hasattr(self, "plan"):
            budget.compute(size, memory.prepare, self._context.id, fields, plan.reply, changes)
            self.memory = memory
        self._context.model = self._context.model or plan.model.id
        return plan

    def _enter(self, plan: Plan, ticket_id: str, over_quota: str) -> None:
        caller = self._caller
        if plan.grammar_ms > QUICK_READING_MS:
            self._service.slow_schemas.take_turn(caller.who, plan.grammar_ms / 1000)
        if self.body and plan.bulk_bytes > BULKY_BYTES and not plan.job.stream:
            self.body.await_reply_room(plan.bulk_bytes, caller.config.queue.max_plain_wait_seconds)
        address = client_address(self._environ, caller.config.trusted_networks)
        network = self._service.network_of(address) if caller.key else None
        ticket = ticket_for(ticket_id, caller, plan)
        request = self._service.new_request(plan, ticket, self.cancellation)
        strict = plan.changes.strict
        admission = request.admit(self._max_wait(), network, strict, over_quota, caller.may_swap)
        if admission.stale:
            raise _StaleCallerError
        self.left = admission.left or {}
        if admission.refused:
            key = name_of(caller.key.label, caller.key.hint) if caller.key else ""
            raise self._dialect.in_own_words(explain(admission.refused, plan, key))
        self.request, self.plan, self._context.model = request, plan, plan.model.id
        if admission.output < plan.job.max_tokens:
            what = f"lowered to {admission.output}, to fit your tokens left"
            plan.changes.note(plan.limit_field or "max_tokens", what)

    def _max_wait(self) -> float | None:
        text = self._environ.get("HTTP_X_MAX_WAIT")
        if text is None:
            return None
        with suppress(ValueError):
            if 0 <= (seconds := float(text)) < math.inf:
                return min(seconds, 1e6)
        raise invalid("X-Max-Wait", "this header must be a number of seconds")
