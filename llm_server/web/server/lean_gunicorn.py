"""Takes from gunicorn the work that it would repeat for every request and every token."""

import re
import time
from email.utils import formatdate
from functools import lru_cache, partial
from typing import Any
from wsgiref.types import WSGIEnvironment

from gunicorn.http import parser, wsgi

from llm_server.web.server.lean_request import LeanRequest, shared_environ

# Whole header lines, by the same rules as gunicorn's own check of each name and each value.
_HEADER_LINES = re.compile(r"(?:[\w-]+: [\t\x20-\x7e\x80-\xff]*\r\n)*", re.ASCII)


class LeanResponse(wsgi.Response):  # type: ignore[misc]
    """gunicorn's HTTP/1 response, which takes one system call for a plain reply or for a token."""

    headers_sent: bool

    def process_headers(self, headers: list[tuple[str, str]]) -> None:
        self._lines = "".join([f"{name}: {value}\r\n" for name, value in headers])
        if self._lines.count("\n") != len(headers) or not _HEADER_LINES.fullmatch(self._lines):
            raise ValueError("A response header has a character that HTTP does not allow.")
        length = dict(headers).get("Content-Length")
        self.headers, self.response_length = headers, None if length is None else int(length)

    def write(self, piece: bytes) -> None:
        if self.chunked and self.headers_sent and piece:
            text = b"%X\r\n%b\r\n" % (len(piece), piece)
        elif len(piece) == self.response_length and not (self.headers_sent or self._is_unusual()):
            self.headers_sent, text = True, self._head() + piece
        else:
            super().write(piece)
            return
        self.sent += len(piece)
        # Nearly always `send` takes it all, and gevent's `sendall` costs three times as much.
        if (sent := self.sock.send(text)) < len(text):
            self.sock.sendall(memoryview(text)[sent:])

    def _is_unusual(self) -> bool:
        """gunicorn knows which of these replies may have no body."""
        return bool(self.status_code != 200 or self.req.method == "HEAD")

    def _head(self) -> bytes:
        connection = "close" if self.should_close() else "keep-alive"
        return (
            f"HTTP/1.{self.req.version[1]} {self.status}\r\nServer: {self.version}\r\n"
            f"Date: {_date(int(time.time()))}\r\nConnection: {connection}\r\n{self._lines}\r\n"
        ).encode("latin-1")


@lru_cache(maxsize=1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)


def make_lean(worker: Any) -> None:
    parser.RequestParser.mesg_class, wsgi.Response = LeanRequest, LeanResponse
    # A request reads some 25 settings, each through two calls. They never change in a worker.
    config = worker.cfg
    vars(config).update({name: setting.get() for name, setting in config.settings.items()})
    wsgi.create = partial(_create, wsgi.create, shared_environ(config))


def _create(otherwise: Any, shared: WSGIEnvironment, *given: Any, **named: Any) -> Any:
    """Stands in for gunicorn's `wsgi.create`, which returns a request's response and environ."""
    request, sock, client, server, config = given[:5]
    if isinstance(request, LeanRequest) and (own := request.environ(shared, sock, client, server)):
        return LeanResponse(request, sock, config), own
    return otherwise(*given, **named)
