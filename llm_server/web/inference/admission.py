"""Reads a request, gets it its one ticket, and moves that ticket if its model cannot answer.

A request is in one of these states. It never moves once any of its reply has come.

    NEW      it has no ticket yet
    FIXED    it stays with the model that its ticket is for
    AT_HOME  its ticket is for its own model, and may move to a fallback
    AWAY     its ticket is for the fallback. If that one fails it, it goes home, and is FIXED there
"""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from wsgiref.types import WSGIEnvironment

from llm_server.accounts.callers import Caller, ticket_for
from llm_server.accounts.values import name_of
from llm_server.engines.control import Cancellation
from llm_server.policy.changes import Changes
from llm_server.policy.dialects.base import Dialect
from llm_server.policy.fallback import (
    TOO_LONG_A_WAIT,
    fallback_failure,
    fallback_of,
    has_room,
    may_move,
)
from llm_server.policy.grammar_cost import QUICK_READING_MS
from llm_server.policy.model import Model
from llm_server.policy.plan import Plan
from llm_server.policy.speech import MAX_AUDIO_BYTES
from llm_server.protocol.errors import ApiError, invalid
from llm_server.scheduling.granted_job import BULKY_BYTES
from llm_server.scheduling.refusals import explain
from llm_server.scheduling.request import QueuedRequest, Terms
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.queue import Allowance
from llm_server.web.inference.planning import Planner
from llm_server.web.server.addresses import client_address
from llm_server.web.server.bodies import Body
from llm_server.web.server.forms import MAX_FORM_BYTES
from llm_server.web.server.middleware import context_of
from llm_server.web.server.service import Service

BUSY_ANSWERS_TO_MOVE = 2
MOVE_AGAIN_SECONDS = 2.0  # after a move that was refused
_BY_THE_CATALOG = ("engine_unavailable", "model_not_found", "model_not_loaded")


class State(Enum):
    """See the top of this file."""

    NEW = auto()
    FIXED = auto()
    AT_HOME = auto()
    AWAY = auto()


class _StaleCallerError(Exception):
    """The caller's account has changed since it was cached."""


class Admitter:
    """Decides which model's line one request is in."""

    def __init__(
        self, service: Service, dialect: Dialect, environ: WSGIEnvironment, caller: Caller
    ) -> None:
        self._service = service
        self._environ = environ
        self._context = context_of(environ)
        who = service.authenticator.who_by_headers(caller, environ)
        self.body = Body(environ, caller.config.http, service.budget, who)
        self.planner = Planner(service, dialect, environ, caller, self.body)
        self.state = State.NEW
        self.cancellation = Cancellation()
        self.changes: Changes = self.planner.changes  # of the plan that its ticket is for
        self.left: Allowance = {}  # of the caller's limits
        self._raw = b""  # kept only while the request is AT_HOME
        self._home: Plan | None = None  # for its own model, if that had an engine
        self._move_from = 0.0

    def admit(self, write_refusal: Callable[[Caller, ApiError], bool]) -> QueuedRequest:
        """Reads the body, plans the request and puts it in the queue, or raises ApiError.

        `write_refusal` records a refusal. It returns False if the cached caller was out of date.
        The caller is then read again, and the request is judged anew. So it is if the catalog was
        out of date, as it is for a moment when one engine takes over from another.
        """
        service, dialect, caller = self._service, self.planner.dialect, self.planner.caller
        raw: bytes | ApiError
        try:
            takes_audio = dialect.operation.takes_audio
            raw = self.body.read(MAX_AUDIO_BYTES + MAX_FORM_BYTES if takes_audio else None)
        except ApiError as error:
            raw = error
        while True:
            version = service.fleet.version
            try:
                if isinstance(raw, ApiError):
                    raise raw
                return self._admit_somewhere(raw)
            except _StaleCallerError:
                pass
            except StoreUnavailableError:
                raise
            except ApiError as error:
                is_outdated = error.code in _BY_THE_CATALOG and service.fleet.has_changed_since(
                    version
                )
                if not is_outdated and write_refusal(caller, error):
                    raise
            service.authenticator.identify(self._environ)
            caller = service.caller(self._environ, cached=True)
            self.planner = Planner(service, dialect, self._environ, caller, self.body)
            self.changes, self._home = self.planner.changes, None

    def check_caller(self) -> Caller:
        """The caller as they are now. Raises if their key, or the person, has lost its access."""
        authenticator, before = self._service.authenticator, self.planner.caller
        caller = authenticator.identify(self._environ)
        named = {"user": before.who.actor and before.person}
        return authenticator.as_person(caller, self._environ, named)

    def move_if_due(self, request: QueuedRequest) -> bool:
        """Moves a request whose model is down, turns it away, or has let it wait too long."""
        if self.state is not State.AT_HOME or request.is_in_a_call:
            return False
        settings, model = request.plan.model.settings, request.model
        patience = settings.fallback_after_seconds
        is_late = patience is not None and request.queued_seconds >= patience
        is_unserved = request.busy_answers >= BUSY_ANSWERS_TO_MOVE or not model or model.down
        is_due = is_late or is_unserved
        if not (is_due and settings.fallback) or time.monotonic() < self._move_from:
            return False
        self._move_from = time.monotonic() + MOVE_AGAIN_SECONDS
        return (is_unserved or not request.is_at_own_limit()) and self._move_away(request)

    def move_after(self, request: QueuedRequest, error: ApiError) -> None:
        """Moves a request that has failed where it is, or else raises the error for its client."""
        if self.cancellation.reason or isinstance(error, StoreUnavailableError):
            raise error
        if self.state is State.AT_HOME:
            is_own_doing = error.code in TOO_LONG_A_WAIT and request.is_at_own_limit()
            is_due = may_move(error, request.plan.model.settings, self._max_wait())
            if is_due and not is_own_doing and self._move_away(request):
                return
        elif self.state is State.AWAY and error.status in (400, 502, 503):
            home, self.state = self._home, State.FIXED
            model = home and self._service.catalog.by_ids.find(home.model.id, ())
            if home and model and not model.down and self._move(request, home):
                return
            raise fallback_failure(error, home)
        raise error

    def _admit_somewhere(self, raw: bytes) -> QueuedRequest:
        planner = self.planner
        try:
            plan = self._home = planner.plan(raw)
            request = self._admit_to_fallback(raw) if plan.model.down else None
            request = request or self._enter(plan, planner.caller.tier.over_quota)
        except ApiError as error:
            meant = planner.meant_model()
            is_about_it = meant and may_move(error, meant.settings, self._max_wait())
            if not (request := self._admit_to_fallback(raw) if is_about_it else None):
                raise
        if self.state is State.NEW:
            model = request.plan.model
            # While a model is being swapped in, the name that led to it may come to mean another.
            name_may_change = model.coming and planner.asked_for != model.id
            has_elsewhere = model.settings.fallback or name_may_change
            is_free = planner.may_leave_its_model and has_elsewhere and not request.idle_lane
            self.state, self._raw = (State.AT_HOME, raw) if is_free else (State.FIXED, b"")
        return request

    def _admit_to_fallback(self, raw: bytes) -> QueuedRequest | None:
        """Returns None if that is refused too, since the cause that counts is its own model's."""
        with suppress(ApiError):
            if other := self._fallback(self.planner.meant_model()):
                plan = self.planner.plan_for(other, raw, is_for_the_reply=True)
                if has_room(plan, self._home):
                    request, self.state = self._enter(plan, "reject"), State.AWAY
                    return request
        return None

    def _move_away(self, request: QueuedRequest) -> bool:
        own, meant = request.plan.model, self.planner.meant_model()
        # After a swap of models that failed, the same name can mean the old model again.
        other = self._fallback(own) or (meant if meant and meant.id != own.id else None)
        try:
            plan = other and self.planner.plan_for(other, self._raw, is_for_the_reply=False)
        except ApiError:
            return False
        if not (plan and has_room(plan, self._home) and self._move(request, plan)):
            return False
        self.state, self._raw = State.AWAY, b""
        return True

    def _fallback(self, model: Model | None) -> Model | None:
        planner = self.planner
        if not (model and planner.may_leave_its_model):
            return None
        operation, limits = planner.dialect.operation, planner.caller.limits
        return fallback_of(model.settings, operation, limits, self._service.catalog)

    def _move(self, request: QueuedRequest, plan: Plan) -> bool:
        if not request.move(plan, ticket_for(self._context.id, self.planner.caller, plan)):
            return False
        self.changes, self._context.model = plan.changes, plan.model.id
        return True

    def _enter(self, plan: Plan, over_quota: str) -> QueuedRequest:
        caller = self.planner.caller
        if plan.grammar_ms > QUICK_READING_MS:
            self._service.slow_schemas.take_turn(caller.who, plan.grammar_ms / 1000)
        if plan.bulk_bytes > BULKY_BYTES and not plan.job.stream:
            self.body.await_reply_room(plan.bulk_bytes, caller.config.queue.max_plain_wait_seconds)
        address = client_address(self._environ, caller.config.trusted_networks)
        network = self._service.network_of(address) if caller.key else None
        terms = Terms(self._max_wait(), network, plan.changes.strict, over_quota, caller.may_swap)
        ticket = ticket_for(self._context.id, caller, plan)
        request = self._service.new_request(plan, ticket, self.cancellation, terms)
        admission = request.admit()
        if admission.stale:
            raise _StaleCallerError
        self.left = admission.left or {}
        if admission.refused:
            key = name_of(caller.key.label, caller.key.hint) if caller.key else ""
            raise self.planner.dialect.in_own_words(explain(admission.refused, plan, key))
        self.changes, self._context.model = plan.changes, plan.model.id
        return request

    def _max_wait(self) -> float | None:
        text = self._environ.get("HTTP_X_MAX_WAIT")
        if text is None:
            return None
        with suppress(ValueError):
            if 0 <= (seconds := float(text)) < math.inf:
                return min(seconds, 1e6)
        raise invalid("X-Max-Wait", "this header must be a number of seconds")
