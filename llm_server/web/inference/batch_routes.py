"""/v1/files and /v1/batches."""

from contextlib import ExitStack
from weakref import WeakValueDictionary

import gevent
from flask import Blueprint, Response, request
from gevent.lock import Semaphore

from llm_server.batches.library import Library
from llm_server.batches.records import MAX_FILE_BYTES, Batch, File
from llm_server.batches.room import Upload, too_large
from llm_server.policy.changes import Changes
from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.events import Json
from llm_server.web.inference.planning import is_strict
from llm_server.web.server.addresses import client_address
from llm_server.web.server.forms import MAX_FORM_BYTES, read_form
from llm_server.web.server.middleware import context_of
from llm_server.web.server.responses import PRIVATE, json_response
from llm_server.web.server.service import Service

UPLOAD_SECONDS = 3600  # for 200 MiB, that is 60 kB a second
UPLOADS_AT_ONCE = 4  # of one user, in each process; more wait
_PIECE = 256 * 1024


class _BoundedInput:
    """The request's body, which may be chunked. Its size and its pauses are limited."""

    def __init__(self, pause_seconds: float) -> None:
        self._input = request.environ["wsgi.input"]
        self._pause_seconds = pause_seconds
        self._left = MAX_FILE_BYTES + MAX_FORM_BYTES

    def read(self, size: int = _PIECE) -> bytes:
        with gevent.Timeout(self._pause_seconds, _too_slow()):
            try:
                piece: bytes = self._input.read(size)
            except ApiError:
                raise
            except Exception:  # gunicorn has an exception for each way to break chunked framing
                raise ApiError(
                    400, None, "The request body is cut off, or wrongly chunked."
                ) from None
        self._left -= len(piece)
        if self._left < 0:
            raise too_large()
        gevent.sleep(0.0001)  # else a fast sender would keep the loop to itself
        return piece


def batch_routes(service: Service) -> Blueprint:
    routes = Blueprint("batches", __name__, url_prefix="/v1")
    uploads = WeakValueDictionary[str, Semaphore]()

    def answer(payload: Json) -> Response:
        return json_response(payload, headers=PRIVATE)

    @routes.errorhandler(OSError)
    def disk_failed(error: OSError) -> Response:
        failure = ApiError(507, "storage_full", f"The server cannot store this: {error.strerror}.")
        context_of(request.environ).outcome = failure.outcome
        return json_response(failure.for_openai(), failure.status)

    @routes.post("/files")
    def upload() -> Response:
        caller, declared = service.batch_caller(request.environ), request.content_length or 0
        who = service.authenticator.who_by_headers(caller, request.environ)
        if declared > MAX_FILE_BYTES + MAX_FORM_BYTES:
            raise too_large()

        def read(file: Upload) -> tuple[Json, str | None]:
            body = _BoundedInput(service.config.http.read_timeout_seconds)
            with gevent.Timeout(UPLOAD_SECONDS, _too_slow()):
                return read_form(body, request.content_type or "", lambda: file)

        def library_for(fields: Json) -> Library:
            return service.library_of(caller, request.environ, fields)

        with ExitStack() as turns:
            for one, shares in who.bounds.items():
                turns.enter_context(uploads.setdefault(one, Semaphore(shares * UPLOADS_AT_ONCE)))
            return answer(library_for({}).upload(read, declared, library_for))

    @routes.get("/files")
    def list_files() -> Response:
        library, asked = service.library(request.environ), request.args
        newest_first = asked.get("order") != "asc"
        return answer(
            library.page(
                File, _limit(10_000, 10_000), asked.get("after"), newest_first, asked.get("purpose")
            )
        )

    @routes.get("/files/<identifier>")
    def file(identifier: str) -> Response:
        return answer(service.library(request.environ).file(identifier).for_openai())

    @routes.delete("/files/<identifier>")
    def delete(identifier: str) -> Response:
        return answer(service.library(request.environ).delete(identifier))

    @routes.get("/files/<identifier>/content")
    def content(identifier: str) -> Response:
        library = service.library(request.environ)
        file = library.file(identifier)
        context_of(request.environ).client.allow_for(file.bytes / MAX_FILE_BYTES * UPLOAD_SECONDS)
        headers = [
            *PRIVATE,
            ("X-Content-Type-Options", "nosniff"),
            ("Content-Length", str(file.bytes)),
        ]
        return Response(library.content(file), headers=headers, mimetype="application/octet-stream")

    @routes.post("/batches")
    def create() -> Response:
        caller = service.batch_caller(request.environ)
        who = service.authenticator.who_by_headers(caller, request.environ)
        fields = service.small_body(request.environ, who, 65536)
        library = service.library_of(caller, request.environ, fields)
        fields.pop("user", None)
        address = client_address(request.environ, service.config.trusted_networks)
        changes, network = Changes(is_strict(request.environ)), service.network_of(address)
        response = answer(library.create_batch(fields, service.catalog, changes, network))
        if changes.fields:
            response.headers["X-Changed-Fields"] = changes.header()
        return response

    @routes.get("/batches")
    def list_batches() -> Response:
        return answer(
            service.library(request.environ).page(Batch, _limit(20, 100), request.args.get("after"))
        )

    @routes.get("/batches/<identifier>")
    def batch(identifier: str) -> Response:
        return answer(service.library(request.environ).batch(identifier).for_openai())

    @routes.post("/batches/<identifier>/cancel")
    def cancel(identifier: str) -> Response:
        return answer(service.library(request.environ).cancel(identifier))

    return routes


def _limit(default: int, most: int) -> int:
    limit = request.args.get("limit", type=int) if "limit" in request.args else default
    if not limit or not 1 <= limit <= most:
        raise invalid("limit", f"this must be a whole number from 1 to {most:,}")
    return limit


def _too_slow() -> ApiError:
    return ApiError(408, "request_timeout", "The file took too long to arrive.")
