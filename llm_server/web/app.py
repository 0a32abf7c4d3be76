"""Puts the Flask app together."""

import gc
import re
import sys
from collections.abc import Callable
from functools import partial

from flask import Flask, Response, request
from gevent import monkey
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound
from werkzeug.routing import WebsocketMismatch

from llm_server.config.problems import ConfigError
from llm_server.config.source import source_from_environment
from llm_server.engines.control import ClientGoneError
from llm_server.policy.dialects import DIALECTS
from llm_server.policy.validation import request_schema
from llm_server.protocol.errors import ApiError, shorten
from llm_server.runtime.process import Process
from llm_server.runtime.supervised import reporting_start
from llm_server.telemetry.log import set_up_logging
from llm_server.web.inference.batch_routes import batch_routes
from llm_server.web.inference.job_handler import answer_job
from llm_server.web.inference.routes import api_routes, job_view
from llm_server.web.server.middleware import RequestMiddleware, context_of
from llm_server.web.server.responses import error_response
from llm_server.web.server.service import Service
from llm_server.web.site.admin_api import account_routes
from llm_server.web.site.pages import page_routes
from llm_server.worker.crashes import crashed

_NOT_OFFERED = re.compile(
    r"(/v1)?/(assistants|audio|chatkit|containers|conversations|evals|fine_tuning|images"
    r"|moderations|organization|projects|realtime|skills|threads|uploads|vector_stores|videos"
    r"|responses/.+|chat/completions/(?!chat/|v1/).+)(/|$)"
)


def create_app() -> Flask:
    with reporting_start():
        return _started_app()


def _started_app() -> Flask:
    if not monkey.is_module_patched("socket"):
        raise ConfigError(
            "llm-server needs gunicorn's gevent worker, without --preload. "
            "Run: gunicorn -c python:llm_server.web.gunicorn_conf server:app"
        )
    set_up_logging()
    process = Process(source_from_environment())
    service = Service(process)
    app = Flask("llm_server.web.site")
    for routes in (api_routes, batch_routes, account_routes, page_routes):
        blueprint = routes(service)
        blueprint.before_request(_note_route)
        app.register_blueprint(blueprint)
    for dialect in DIALECTS:  # Flask gets only their wrong methods; the middleware takes a POST
        app.add_url_rule(dialect.path, dialect.path, job_view(service, dialect), methods=["POST"])
        request_schema(dialect.schema)
    app.register_error_handler(Exception, _on_error)
    jobs = {one.path: partial(answer_job, service, one) for one in DIALECTS}
    middleware = RequestMiddleware(app.wsgi_app, process, jobs)
    app.wsgi_app = middleware  # type: ignore[method-assign]

    def drain(may_linger: Callable[[], bool] = bool) -> None:
        service.batch_runner.stop()
        process.drain(lambda: middleware.open_requests, may_linger)

    app.extensions["llm_server.drain"] = drain
    process.start(serves_clients=True)
    service.start_upkeep()
    # Switch threads more often. While a thread parses a large body, the event loop has to wait up
    # to this long for the GIL after each system call.
    sys.setswitchinterval(0.0002)
    gc.freeze()  # what start-up made lives for ever, and need not be scanned again
    # Collect garbage less often. Reference counting frees finished requests, so with the default
    # threshold the collector would mostly scan live ones.
    gc.set_threshold(20_000)
    return app


def _note_route() -> None:
    if rule := request.url_rule:
        context_of(request.environ).route = rule.rule


def _on_error(failure: Exception) -> Response:
    context, headers = context_of(request.environ), []
    lacking = isinstance(failure, MethodNotAllowed) and request.path == "/v1/responses/compact"
    if isinstance(failure, ApiError):
        error = failure
    elif isinstance(failure, NotFound) or lacking:
        error = ApiError(404, "not_found", _explain_unknown(request.path))
    elif isinstance(failure, MethodNotAllowed | WebsocketMismatch) and _wants_a_websocket():
        # On any other status, Codex tries five more times before it turns to HTTP.
        error = ApiError(426, None, "WebSockets are not offered here. Send a POST.")
    elif isinstance(failure, MethodNotAllowed):
        allowed = ", ".join(sorted(failure.valid_methods or ()))
        error = ApiError(405, "method_not_allowed", f"This route takes {allowed}.")
        headers.append(("Allow", allowed))
    elif isinstance(failure, HTTPException):
        error = ApiError(failure.code or 400, None, failure.description or failure.name)
    elif isinstance(failure, ClientGoneError):
        error = ApiError(400, None, "The request body is cut off.")
    else:
        error = crashed(failure, context.id)
    context.outcome = error.outcome
    anthropic = request.path.startswith("/v1/messages")
    return error_response(
        error, error.for_anthropic() if anthropic else error.for_openai(), headers
    )


def _wants_a_websocket() -> bool:
    # nginx takes the header Upgrade away, but not this one.
    return "Sec-WebSocket-Key" in request.headers or request.headers.get("Upgrade") == "websocket"


def _explain_unknown(path: str) -> str:
    message = f"There is no route {shorten(path)}."
    if re.match(r"(/v1)?/engines/", path):
        return f"{message} Send `model` in place of `engine`."
    if path.startswith("/v1/messages/batches"):
        return "Anthropic's batches are not offered here. Use /v1/batches, or the `flex` tier."
    if _NOT_OFFERED.match(path):
        return f"{shorten(path)} is not offered here. /openapi.json lists the routes that are."
    base = f"{request.scheme}://{shorten(request.environ.get('HTTP_HOST', 'HOST'))}"
    return f"{message} The base URL is {base}/v1, or {base} for Anthropic's clients."
