"""The HTTP client for generation: llhttp on a plain socket.

It differs from the usual clients in what a proxy needs: a read returns whatever has arrived, a
read may time out and be repeated, and another greenlet can end the call at any moment.
"""

import os
import socket
import ssl
import time
from collections import deque
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import gevent
import httptools
from gevent.hub import Waiter

from llm_server.config.engine_settings import has_version
from llm_server.engines.control import TICK_SECONDS, EngineFaultError, raise_if_out_of_files

CONNECT_SECONDS = 3.0
SEND_SECONDS = 30.0
IDLE_SECONDS = 2.0  # vLLM closes idle connections after 5
_READ_EVENT = 1


class HttpClient:
    """The connections to one engine. Idle ones are used again."""

    def __init__(self, url: str, api_key: str | None) -> None:
        parts = urlsplit(url)
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._address = (parts.hostname or "", parts.port or (443 if self._tls else 80))
        self._base = parts.path
        self._has_version = has_version(url)
        self._headers = f"Host: {parts.netloc}\r\n"
        if api_key:
            self._headers += f"Authorization: Bearer {api_key}\r\n"
        self._idle: deque[tuple[socket.socket, float]] = deque()

    def prepare(self, path: str, *body: bytes, content_type: str = "application/json") -> "Call":
        """The body may come in pieces. Only the first is copied."""
        path = path.removeprefix("/v1") if self._has_version else path
        head = (
            f"POST {self._base}{path} HTTP/1.1\r\n{self._headers}Content-Type: {content_type}\r\n"
            f"Content-Length: {sum(map(len, body))}\r\n\r\n"
        )
        return Call(self, self._reuse() or self._connect(), [head.encode() + body[0], *body[1:]])

    def check_port(self) -> None:
        self._connect().close()

    def keep(self, connection: socket.socket) -> None:
        self._idle.append((connection, time.monotonic()))

    def close_idle(self, older_than: float = IDLE_SECONDS) -> None:
        while self._idle and time.monotonic() - self._idle[0][1] >= older_than:
            self._idle.popleft()[0].close()

    def _reuse(self) -> socket.socket | None:
        self.close_idle()
        while self._idle:
            connection = self._idle.pop()[0]
            try:
                os.read(connection.fileno(), 1)  # it cannot block, as the socket has a timeout
            except BlockingIOError:
                return connection
            except OSError:
                pass
            connection.close()  # the engine closed it meanwhile
        return None

    def _connect(self) -> socket.socket:
        try:
            connection = socket.create_connection(self._address, CONNECT_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                return self._tls.wrap_socket(connection, server_hostname=self._address[0])
        except OSError as error:
            raise_if_out_of_files(error)
            raise EngineFaultError("The engine cannot be reached.", reached=False) from None
        return connection


class _Response:
    """Takes the parser's callbacks."""

    __slots__ = ("body", "closing", "complete", "framed")

    def __init__(self) -> None:
        self.body: list[bytes] = []
        self.complete = False
        self.framed = False
        self.closing = False

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in (b"content-length", b"transfer-encoding"):
            self.framed = True
        elif name == b"connection" and value.lower() == b"close":
            self.closing = True

    def on_body(self, piece: bytes) -> None:
        self.body.append(piece)

    def on_message_complete(self) -> None:
        self.complete = True


class _Readable:
    """Reads a socket that gets a little at a time. It serves one reader, for one reply.

    gevent's own `recv` tries first, fails, and then sets up a watcher and a timer, for each token.
    Here those two stay. And since it always waits first, a fast engine cannot starve other streams.
    """

    __slots__ = ("_fd", "_timer", "_waiter", "_waiting", "_watcher")

    def __init__(self, fd: int) -> None:
        hub = gevent.get_hub()
        self._fd, self._waiting = fd, False
        self._waiter: Any = Waiter(hub)
        self._watcher: Any = hub.loop.io(fd, _READ_EVENT)
        self._timer: Any = hub.loop.timer(TICK_SECONDS, TICK_SECONDS)
        self._timer.start(self._wake)

    def read(self) -> bytes:
        """Raises BlockingIOError at a tick with nothing to read."""
        if not self._watcher.active:
            self._watcher.start(self._wake)
        self._waiting = True
        try:
            self._waiter.get()
        finally:
            self._waiting = False
        return os.read(self._fd, 65536)

    def close(self) -> None:
        for watcher in (self._watcher, self._timer):
            watcher.stop()
            watcher.close()

    def _wake(self) -> None:
        if self._waiting:
            self._waiter.switch(None)
        else:  # the reader is busy with a slow client, and the loop would spin on unread data
            self._watcher.stop()


class Call:
    """One request on one connection, and its reply as it arrives."""

    def __init__(self, client: HttpClient, connection: socket.socket, request: list[bytes]) -> None:
        self._client = client
        self._connection = connection
        self._request = request
        self._response = _Response()
        self._parser = httptools.HttpResponseParser(self._response)
        self._reusable = True
        self._aborted = False
        self._readable: _Readable | None = None

    @property
    def status(self) -> int:
        return self._parser.get_status_code()

    @property
    def complete(self) -> bool:
        return self._response.complete

    def send(self) -> None:
        try:
            self._connection.settimeout(SEND_SECONDS)
            for piece in self._request:
                if (sent := self._connection.send(piece)) < len(piece):
                    self._connection.sendall(memoryview(piece)[sent:])
            if isinstance(self._connection, ssl.SSLSocket):  # whose buffer hides what has come
                self._connection.settimeout(TICK_SECONDS)
            else:
                self._readable = _Readable(self._connection.fileno())
        except OSError:
            raise EngineFaultError("The engine did not take the request.") from None
        self._request = []

    def read(self) -> bytes:
        """The part of the body that comes within one tick."""
        response = self._response
        try:
            received = self._readable.read() if self._readable else self._connection.recv(65536)
            self._parser.feed_data(received)
        except (TimeoutError, BlockingIOError):
            return b""
        except (OSError, ValueError, httptools.HttpParserError):
            raise EngineFaultError("The connection to the engine broke.") from None
        if not received:
            # A reply with no length ends with its connection, unless we closed that ourselves.
            if response.framed or self._aborted or not self.status:
                raise EngineFaultError("The engine closed the connection.")
            response.complete, self._reusable = True, False
        body = b"".join(response.body)
        response.body.clear()
        return body

    def abort(self) -> None:
        """Wakes the reader, and makes the engine stop."""
        self._reusable, self._aborted = False, True
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self._readable:
            self._readable.close()
        persistent = not self._response.closing and self._parser.get_http_version() == "1.1"
        if self._reusable and self._response.complete and persistent:
            self._client.keep(self._connection)
        else:
            self._connection.close()
