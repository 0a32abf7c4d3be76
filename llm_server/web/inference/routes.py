"""The public API's routes."""

import time
from collections.abc import Callable, Iterator, Sequence
from wsgiref.types import WSGIApplication

import gevent
from flask import Blueprint, Response, request

from llm_server.accounts.callers import Caller
from llm_server.accounts.values import time_text
from llm_server.config.limits import Limits
from llm_server.policy.catalog import not_found
from llm_server.policy.dialects.base import Dialect
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.model import Model
from llm_server.policy.model_list import limits_and_capabilities
from llm_server.protocol.errors import engine_unavailable, invalid
from llm_server.protocol.events import Json
from llm_server.protocol.sse import data_event
from llm_server.web.inference.job_handler import JobHandler
from llm_server.web.server.middleware import context_of
from llm_server.web.server.responses import json_response
from llm_server.web.server.service import Service


def job_view(service: Service, dialect: Dialect) -> Callable[[], WSGIApplication]:
    def run() -> WSGIApplication:
        return JobHandler(service, dialect, request.environ).respond()

    return run


def _whole_number(name: str, default: int, most: int) -> int:
    text = request.args.get(name, str(default))
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) <= most):
        raise invalid(name, f"this must be a whole number, of at most {most:,}")
    return int(text)


def api_routes(service: Service) -> Blueprint:
    routes = Blueprint("api", __name__)
    started = int(time.time())

    def card(model: Model, name: str, limits: Sequence[Limits]) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": service.config.site.name,
            **limits_and_capabilities(model, limits),
            # Anthropic's fields.
            "type": "model",
            "display_name": name,
            "created_at": time_text(started),
        }

    @routes.get("/v1/models")
    def models() -> Response:
        listed = service.catalog.listed(limits := service.caller(request.environ).limits)
        cards = [card(model, model.id, limits) for model in listed]
        cards += [
            card(model, alias, limits) for model in listed for alias in model.settings.aliases
        ]
        ends = {"first_id": cards[0]["id"], "last_id": cards[-1]["id"]} if cards else {}
        page = {"has_more": False, "first_id": None, "last_id": None, **ends}
        return json_response({"object": "list", "data": cards, **page})

    @routes.get("/v1/models/<path:name>")
    def model(name: str) -> Response:
        limits = service.caller(request.environ).limits
        for meant in (name, f"/{name}"):  # an id that is a path has lost its first slash
            if found := service.catalog.find(meant, limits):
                return json_response(card(found, meant, limits))
        raise not_found(name)

    @routes.route("/v1/responses/<identifier>", methods=["GET", "DELETE"])
    def kept_response(identifier: str) -> Response:
        caller, environ = service.caller(request.environ), request.environ
        person = service.authenticator.as_person(caller, environ, {})
        memory = service.response_memory(person)
        if request.method != "DELETE":
            return json_response(memory.get(identifier), headers=[("Cache-Control", "no-store")])
        memory.delete(identifier)
        return json_response({"id": identifier, "object": "response", "deleted": True})

    @routes.get("/v1/usage")
    def usage() -> Response:
        return json_response(
            service.usage(_sender(service)), headers=[("Cache-Control", "no-store")]
        )

    @routes.get("/v1/usage/receipts")
    def receipts() -> Response:
        caller = _sender(service)
        offset, limit = _whole_number("offset", 0, 10**6), _whole_number("limit", 50, 1000)
        page = service.profiles().receipts(service.receipt_scopes(caller), offset, max(limit, 1))
        body = {"object": "list", "data": list(page), "total": page.total}
        return json_response(body, headers=[("Cache-Control", "no-store")])

    @routes.get("/healthz")
    def health() -> Response:
        return json_response({"status": "ok"})

    @routes.get("/readyz")
    def readiness() -> Response:
        service.pace_stranger(request.environ)
        service.refuse_if_draining()
        service.check_store()
        engines: Sequence[EngineCard] = [one for one in service.catalog.cards if not one.optional]
        if name := request.args.get("model"):
            if not (found := service.catalog.find(name, ())) and service.catalog.complete:
                raise not_found(name)
            engines = found.engines if found else ()
        elif service.catalog.cards and not engines:
            return json_response({"status": "ready"})
        # A sleeping engine counts as ready. Otherwise a load balancer would send it no request, and
        # only a request wakes it.
        if not any(engine.serving or (engine.asleep and engine.coming) for engine in engines):
            loading = any(engine.coming for engine in engines)
            raise engine_unavailable("The engine is loading." if loading else "No engine is up.")
        return json_response({"status": "ready"})

    @routes.get("/v1/stream_check")
    def stream_check() -> Response:
        """Three events, half a second apart, for `llm-server doctor`."""

        def events() -> Iterator[bytes]:
            for number in range(3):
                gevent.sleep(0.5 if number else 0)
                yield data_event({"number": number})

        context_of(request.environ).stream = True
        return Response(events(), headers={"X-Accel-Buffering": "no"}, mimetype="text/event-stream")

    return routes


def _sender(service: Service) -> Caller:
    """The person whom a front end names, or else the key's own user."""
    caller = service.caller(request.environ)
    person = service.authenticator.as_person(caller, request.environ, {})
    return person if person.who.actor else caller
