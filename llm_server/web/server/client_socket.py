"""Notices what gunicorn does not: a client that left, and one that stopped reading."""

import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from wsgiref.types import WSGIEnvironment

import gevent

from llm_server.web.server.processor_budget import TURN_SECONDS

_READABLE = 1
_SAMPLE_SECONDS = 0.25
_MAX_STRAY_BYTES = 65536
_DISCARD_SECONDS = 5


class ClientSocket:
    """Watches one client's socket for a disconnect, and for writes that stay blocked.

    Both watchers are callbacks of the event loop, so a client needs no second greenlet.
    """

    __slots__ = ("_blocked", "_limit", "_reader", "_socket", "_stray", "_timer", "writing")

    def __init__(self, environ: WSGIEnvironment, write_seconds: float) -> None:
        self._socket: socket.socket = environ["gunicorn.socket"]
        self._limit = write_seconds
        self._reader: Any = None
        self._timer: Any = None
        self._blocked = 0.0
        self._stray = b""
        self.writing = False

    def watch_for_leaving(self, on_gone: Callable[[], None]) -> None:
        self._reader = gevent.get_hub().loop.io(self._socket.fileno(), _READABLE)
        self._reader.start(self._on_readable, on_gone)

    def stop_watching_for_leaving(self) -> None:
        """Stops watching for a disconnect.

        Call it before the reply's last bytes are sent. The client's next request may follow at
        once, and the watcher would swallow it.
        """
        if self._reader:
            self._reader.stop()
            self._reader.close()
            self._reader = None

    def watch_writes(self) -> None:
        """Starts a timer that hangs up once writes have been blocked for too long in total.

        The timer can fire while `writing` is set only if that write is blocked, so each such tick
        counts as blocked time.
        """
        if self._timer is None:
            self._timer = gevent.get_hub().loop.timer(_SAMPLE_SECONDS, _SAMPLE_SECONDS)
            self._timer.start(self._sample)

    def allow_for(self, seconds: float) -> None:
        """Allows writes to be blocked for this much longer, as a large download needs."""
        self._limit += seconds

    def finish(self) -> None:
        self.stop_watching_for_leaving()
        if self._timer:
            self._timer.stop()
            self._timer.close()
            self._timer = None
        if self._stray.strip():  # we swallowed a pipelined request; the client will send it again
            self.hang_up()

    def discard_body(self, environ: WSGIEnvironment) -> None:
        """Reads and throws away the rest of the request's body, for a few seconds at most.

        Otherwise a client that is still sending would see a connection reset instead of our error.
        """
        with suppress(Exception), gevent.Timeout(_DISCARD_SECONDS, TimeoutError):
            while environ["wsgi.input"].read(256 * 1024):
                gevent.sleep(TURN_SECONDS)
            return
        self.hang_up()

    def hang_up(self) -> None:
        # Shut down a duplicate of the socket, and leave the original open. A blocked write then
        # fails as if the client had disconnected, which gunicorn does not log as an error.
        own = self._socket
        with suppress(OSError), socket.fromfd(own.fileno(), own.family, own.type) as copy:
            copy.shutdown(socket.SHUT_RDWR)

    def _on_readable(self, on_gone: Callable[[], None]) -> None:
        # Read, not peeked: stray bytes left in the socket would hide its end.
        self._socket.settimeout(0)
        try:
            received = self._socket.recv(_MAX_STRAY_BYTES)
        except (BlockingIOError, ssl.SSLWantReadError):
            return
        except OSError:
            received = b""
        finally:
            self._socket.settimeout(None)
        self._stray += received
        if not received or len(self._stray) > _MAX_STRAY_BYTES:
            self.stop_watching_for_leaving()
            on_gone()

    def _sample(self) -> None:
        if self.writing:
            self._blocked += _SAMPLE_SECONDS
            if self._blocked > self._limit:
                self.hang_up()
