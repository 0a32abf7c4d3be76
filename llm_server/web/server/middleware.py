"""What every request gets, whatever its route: a forgiving path, an id, CORS and one log line."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from llm_server.protocol.events import Json, new_id
from llm_server.protocol.receipt import Receipt
from llm_server.runtime.process import Process
from llm_server.telemetry.log import write_line
from llm_server.web.server.addresses import client_address, subscriber
from llm_server.web.server.brakes import Brake, BrakedError, RepeatCounter
from llm_server.web.server.client_socket import ClientSocket
from llm_server.web.server.responses import error_response

OTHER_REQUESTS_PER_SECOND = 200  # from one address, to all routes that run no job

_API_ROOTS = (
    "chat",
    "completions",
    "embeddings",
    "responses",
    "messages",
    "models",
    "usage",
    "token_count",
    "rerank",
    "audio",
    "files",
    "batches",
)
_OTHER_PATHS = {
    "/v1/tokenize": "/tokenize",
    "/v1/detokenize": "/detokenize",
    "/v2/rerank": "/v1/rerank",
}
_EXPOSED = ", ".join(
    [
        *("Retry-After", "Retry-After-Ms", "X-Request-Id", "X-Queue-Time-Ms", "X-Changed-Fields"),
        *(
            f"X-RateLimit-{a}-{b}"
            for a in ("Limit", "Remaining", "Reset")
            for b in ("Requests", "Tokens")
        ),
        *("X-Should-Retry", "Request-Id"),
    ]
)
_LOGGED = ("route", "user", "key_id", "person", "model", "stream", "outcome", "param")
_CONTEXT = "llm_server.context"


class RequestContext:
    """One request, from its first byte to the end of its reply."""

    # What is learnt on the way, and goes into the request's line in the log.
    route = "other"  # the route's pattern; never the path, which is the client's text
    user: str | None = None
    key_id: str | None = None
    person: str | None = None
    model: str | None = None
    stream = False
    status = 500
    outcome: str | None = None
    param: str | None = None  # the field that an error is about
    receipt: Receipt | None = None  # once it was admitted to the queue, and settled

    def __init__(
        self,
        environ: WSGIEnvironment,
        client: ClientSocket,
        done: Callable[["RequestContext"], None],
    ) -> None:
        self.environ = environ
        self.client = client
        self.id = new_id()
        self.started = time.monotonic()
        self.body: Iterable[bytes] = ()
        self.on_close: Callable[[], None] | None = None
        self.braked: str | None = None  # its sender, if they are being slowed down
        self._done = done

    @property
    def log(self) -> Json:
        """Its line in the log."""
        milliseconds = round((time.monotonic() - self.started) * 1000, 1)
        line: Json = {"request_id": self.id, "status": self.status, "ms": milliseconds}
        line |= {name: value for name in _LOGGED if (value := getattr(self, name))}
        return line | self.receipt.measures() if self.receipt else line

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.body)

    def close(self) -> None:
        try:
            if close := getattr(self.body, "close", None):
                close()
            if self.on_close:
                self.on_close()
        finally:
            self.client.finish()
            self._done(self)
            # Breaks the cycles, so that the request is freed without the garbage collector.
            self.on_close, self.body = None, ()
            del self.environ[_CONTEXT]
        if self.status == 408:
            self.client.hang_up()
        elif self.status >= 400:
            self.client.discard_body(self.environ)


def context_of(environ: WSGIEnvironment) -> RequestContext:
    context: RequestContext = environ[_CONTEXT]
    return context


class RequestMiddleware:
    """The WSGI layer around the app. It opens and closes each request's context."""

    def __init__(
        self,
        app: WSGIApplication,
        process: Process,
        jobs: Mapping[str, Callable[[WSGIEnvironment], WSGIApplication]] | None = None,
    ) -> None:
        """`jobs` maps paths to handlers that take POST requests directly, bypassing Flask."""
        self._app = app
        self._jobs = jobs or {}
        self._process = process
        self._brake = Brake("requests", OTHER_REQUESTS_PER_SECOND, 5 * OTHER_REQUESTS_PER_SECOND)
        self._lines = RepeatCounter()
        self.open_requests = 0

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"] = forgiving_path(environ["PATH_INFO"])
        client = ClientSocket(environ, self._process.config.http.write_timeout_seconds)
        context = environ[_CONTEXT] = RequestContext(environ, client, self._done)
        cross_origin = not path.startswith(("/admin", "/staff", "/member", "/metrics"))
        self.open_requests += 1

        def start(status: str, headers: list[tuple[str, str]], *error: Any) -> Any:
            context.status = int(status[:3])
            headers.append(("X-Request-Id", context.id))
            if cross_origin:
                headers.append(("Access-Control-Allow-Origin", "*"))
                if "HTTP_ORIGIN" in environ:
                    headers.append(("Access-Control-Expose-Headers", _EXPOSED))
            return start_response(status, headers, *error)

        try:
            if environ["REQUEST_METHOD"] == "POST" and path in self._jobs:
                context.body = self._jobs[path](environ)(environ, start)
            else:
                context.body = self._serve_other(context, start, cross_origin)
        except BaseException:
            context.close()
            raise
        if not context.stream:
            client.writing = True
            client.watch_writes()
        return context

    def _serve_other(
        self, context: RequestContext, start: StartResponse, cross_origin: bool
    ) -> Iterable[bytes]:
        environ = context.environ
        sender = subscriber(client_address(environ, self._process.config.trusted_networks))
        try:
            context.braked = sender if self._brake.pace(sender) else None
        except BrakedError as error:
            context.braked, context.outcome = sender, error.outcome
            return error_response(error, error.for_openai())(environ, start)
        if cross_origin and environ["REQUEST_METHOD"] == "OPTIONS":
            start("204 No Content", _preflight_headers(environ))
            return ()
        return self._app(environ, start)

    def _done(self, context: RequestContext) -> None:
        self.open_requests -= 1
        context.outcome = context.outcome or ("ok" if context.status < 400 else "invalid_request")
        self._process.counters.add(f"requests\t{context.route}\t{context.outcome}")
        line = context.log
        if context.braked and not context.receipt:  # one that was admitted keeps its own line
            kind = f"{context.braked} {context.route} {context.outcome}"
            self._lines.add(kind, lambda count: write_line(line | {"repeats": count - 1}))
        else:
            write_line(line)


def forgiving_path(path: str) -> str:
    if "//" in path or path.endswith("/"):
        path = re.sub("/+", "/", path).rstrip("/") or "/"
    if path in _OTHER_PATHS:
        return _OTHER_PATHS[path]
    if not path.startswith("/v1/") and path[1:].partition("/")[0] in _API_ROOTS:
        return f"/v1{path}"
    return path


def _preflight_headers(environ: WSGIEnvironment) -> list[tuple[str, str]]:
    # SDKs keep adding headers of their own, so those asked for are allowed.
    asked = re.sub(r"[^A-Za-z0-9_, -]", "", environ.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", ""))
    return [
        ("Access-Control-Allow-Methods", "GET, POST, DELETE, OPTIONS"),
        ("Access-Control-Allow-Headers", asked[:2000] or "Authorization, Content-Type"),
        ("Access-Control-Max-Age", "7200"),
        ("Vary", "Access-Control-Request-Headers"),
    ]
