"""JSON replies, errors and rate-limit headers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from http import HTTPStatus
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import gevent
import orjson
from flask import Response

from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json
from llm_server.store.queue import Allowance
from llm_server.web.server.processor_budget import TURN_SECONDS

Headers = Sequence[tuple[str, str]]

PRIVATE = (("Cache-Control", "no-store"),)


class _JsonResponse(Response):
    """Hands its headers to gunicorn, which checks them. Werkzeug would check each twice more."""

    def __init__(self, body: bytes, status: str, headers: Headers) -> None:
        super().__init__((body,), status, content_type="application/json")
        self._body = body
        self._more_headers = [*headers, ("Content-Length", str(len(body)))]

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        start_response(self.status, [*self.headers, *self._more_headers])
        return () if environ["REQUEST_METHOD"] == "HEAD" else (self._body,)


def json_response(payload: Any, status: int = 200, headers: Headers = ()) -> Response:
    # The reason phrase is all that some clients show of an error.
    return _JsonResponse(orjson.dumps(payload), f"{status} {HTTPStatus(status).phrase}", headers)


def json_success(payload: Any, headers: Headers) -> WSGIApplication:
    """A 200 for the routes that bypass Flask. It saves making one of Flask's responses."""
    body = orjson.dumps(payload)

    def answer(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        length = ("Content-Length", str(len(body)))
        start_response("200 OK", [("Content-Type", "application/json"), *headers, length])
        return (body,)

    return answer


def error_response(error: ApiError, body: Json, headers: Headers = ()) -> Response:
    headers = list(headers)
    if error.retry_after is not None:
        headers.append(("Retry-After", str(math.ceil(error.retry_after))))
        headers.append(("Retry-After-Ms", str(math.ceil(error.retry_after * 1000))))
    # Some SDKs sleep for any Retry-After, hours too.
    if error.code == "insufficient_quota" or (error.retry_after or 0) > 60:
        headers.append(("X-Should-Retry", "false"))
    if error.status == 401:
        headers.append(("WWW-Authenticate", "Bearer"))
    return json_response(body, error.status, headers)


def rate_limit_headers(left: Allowance) -> list[tuple[str, str]]:
    headers = []
    tokens = [left[name] for name in ("tokens", "day", "week", "month") if name in left]
    for name, numbers in (("requests", left.get("requests")), ("tokens", tokens and tokens[0])):
        if numbers:
            limit, remaining, milliseconds = numbers
            if name == "tokens":
                remaining = min([one[1] for one in tokens])
            headers += [
                (f"x-ratelimit-limit-{name}", str(limit)),
                (f"x-ratelimit-remaining-{name}", str(remaining)),
                (f"x-ratelimit-reset-{name}", f"{math.ceil(milliseconds / 1000)}s"),
            ]
    return headers


def in_turns(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """A fast client never makes a write wait, and then no other request would get a turn."""
    for piece in pieces:
        yield piece
        gevent.sleep(TURN_SECONDS)
