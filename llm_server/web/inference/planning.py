"""Turns a request's body into a plan, for its own model or for another."""

import math
from contextlib import AbstractContextManager, suppress
from wsgiref.types import WSGIEnvironment

from llm_server.accounts.callers import Caller
from llm_server.accounts.who import Who
from llm_server.policy.changes import Changes
from llm_server.policy.dialects.base import Dialect
from llm_server.policy.model import Model
from llm_server.policy.plan import Plan, plan_request
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json
from llm_server.protocol.json_body import parse_object
from llm_server.web.server.bodies import Body
from llm_server.web.server.forms import read_speech_form
from llm_server.web.server.kept_responses import ResponseMemory
from llm_server.web.server.middleware import context_of
from llm_server.web.server.processor_budget import LARGE_BODY_BYTES, SMALL_BODY_BYTES
from llm_server.web.server.service import Service


def is_strict(environ: WSGIEnvironment) -> bool:
    return environ.get("HTTP_X_STRICT", "").lower() not in ("", "0", "false", "no")


class Planner:
    """One request's body, with what reading it has shown."""

    def __init__(
        self,
        service: Service,
        dialect: Dialect,
        environ: WSGIEnvironment,
        caller: Caller,
        body: Body,
    ) -> None:
        self._service = service
        self._environ = environ
        self._context = context_of(environ)
        self._body = body
        self.dialect = dialect
        self.caller = caller  # narrowed to a person, once the body has named one
        self.changes = Changes(is_strict(environ), dialect.names)  # for its own model
        self.memory: ResponseMemory | None = None
        self.asked_for = ""  # the model's name, as the client wrote it
        self.may_leave_its_model = False

    def plan(self, raw: bytes) -> Plan:
        with self._turn_to_parse(raw):
            fields, size = self._parsed(raw)
            self._note_wishes(fields)
            return self._plan(fields, size, self.changes, is_for_the_reply=True)

    def plan_for(self, model: Model, raw: bytes, is_for_the_reply: bool) -> Plan:
        """`is_for_the_reply` is false if the reply has its ids already, from an earlier plan."""
        with self._turn_to_parse(raw):
            (fields, size), changes = self._parsed(raw), Changes(False, self.dialect.names)
            fields |= {"model": model.id}
            plan = self._plan(fields, size, changes, is_for_the_reply, as_fallback=True)
        changes.note("model", f"replaced by {model.id}, as yours was not available")
        return plan

    def meant_model(self) -> Model | None:
        """What the name that the client gave means now."""
        with suppress(ApiError):
            wish = self.asked_for, self.dialect.operation, self.caller.limits
            return self._service.catalog.meant_by(*wish)
        return None

    def _turn_to_parse(self, raw: bytes) -> AbstractContextManager[None]:
        who = self._service.authenticator.who_by_headers(self.caller, self._environ)
        size = math.inf if "HTTP_CONTENT_ENCODING" in self._environ else len(raw)
        # Where only the body names the person, a small one must not wait for others' large ones.
        if who.actor is None and size < SMALL_BODY_BYTES:
            who = Who.member(f"{who.payer} small")
        return self._service.budget.paced(who, is_large=size >= LARGE_BODY_BYTES)

    def _parsed(self, raw: bytes) -> tuple[Json, int]:
        """The fields, and the bytes that they were read from."""
        compute = self._service.budget.compute
        if self.dialect.operation.takes_audio:
            kind = self._environ.get("CONTENT_TYPE", "")
            return compute(len(raw), read_speech_form, raw, kind), len(raw)
        raw = self._body.decoded(raw)
        return compute(len(raw), parse_object, raw, user=self.caller.who.payer), len(raw)

    def _note_wishes(self, fields: Json) -> None:
        caller = self._service.authenticator.as_person(self.caller, self._environ, fields)
        self.caller, self._context.person = caller, caller.person
        self._body.belongs_to(caller.who)
        self.asked_for = str(fields.get("model") or "")
        is_pinned = self.changes.strict or fields.get("service_tier") == "flex"
        self.may_leave_its_model = self.dialect.operation.generates and not is_pinned

    def _plan(
        self,
        fields: Json,
        size: int,
        changes: Changes,
        is_for_the_reply: bool,
        as_fallback: bool = False,
    ) -> Plan:
        caller, budget, memory = self.caller, self._service.budget, None
        if self.dialect.schema == "responses":
            memory = self._service.response_memory(caller)
            fields = memory.expand(fields)
            self._body.add(memory.bytes_read)
            size += memory.bytes_read
        catalog, config = self._service.catalog, caller.config
        request = self.dialect, fields, caller.limits, caller.salt, catalog, config, changes
        plan = budget.compute(size, plan_request, *request, as_fallback, user=caller.who.payer)
        if memory and plan.job.operation.generates and is_for_the_reply:
            budget.compute(size, memory.prepare, self._context.id, fields, plan.reply, changes)
            self.memory = memory
        self._context.model = self._context.model or plan.model.id
        return plan
