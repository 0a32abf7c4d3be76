"""Reads a request's body, within limits on its size and on the time that it takes to arrive."""

import io
from wsgiref.types import WSGIEnvironment

import gevent

from llm_server.accounts.who import Who
from llm_server.config.settings import HttpSettings
from llm_server.engines.control import ClientGoneError
from llm_server.protocol.errors import ApiError, shorten
from llm_server.protocol.words import size_text
from llm_server.web.server.compression import UNPACKERS
from llm_server.web.server.memory_budget import MemoryBudget
from llm_server.web.server.processor_budget import TURN_SECONDS, ProcessorBudget

_PIECE = 256 * 1024


class BodyBudget(MemoryBudget, ProcessorBudget):
    """Both budgets of one process."""

    def __init__(self) -> None:
        MemoryBudget.__init__(self)
        ProcessorBudget.__init__(self)


class Body:
    """One request's body. It counts against the budget until `release`."""

    def __init__(
        self, environ: WSGIEnvironment, settings: HttpSettings, budget: BodyBudget, who: Who
    ) -> None:
        self._environ = environ
        self._settings = settings
        self._budget = budget
        self._who = who
        self._taken = self._reply_room = 0

    def read(self, limit: int | None = None) -> bytes:
        limit = limit or self._settings.max_body_bytes
        declared = int(self._environ.get("CONTENT_LENGTH") or 0)
        if declared > limit:
            raise _too_large(limit)
        self._budget.await_room(self._who, declared or _PIECE, self._settings)
        self._take(declared or _PIECE)
        seconds = self._settings.read_timeout_seconds
        late = ApiError(
            408, "request_timeout", f"The request body took over {seconds:g} s to arrive."
        )
        received, size = io.BytesIO(), 0
        with gevent.Timeout(seconds, late):
            while (not declared or size < declared) and (piece := self._read_piece()):
                received.write(piece)
                size += len(piece)
                if size > limit:
                    raise _too_large(limit)
                self._take(size)
                if size > _PIECE:
                    gevent.sleep(TURN_SECONDS)
        if size < declared:
            raise ClientGoneError
        return received.getvalue()  # which takes no second copy

    def decoded(self, raw: bytes, limit: int | None = None) -> bytes:
        limit = limit or self._settings.max_body_bytes
        encoding = self._environ.get("HTTP_CONTENT_ENCODING", "").strip().lower()
        if encoding in ("", "identity"):
            return raw
        if encoding not in UNPACKERS:
            message = (
                f"Content-Encoding '{shorten(encoding, 20)}' is not supported; use gzip or zstd."
            )
            raise ApiError(415, None, message)
        plain, whole = self._budget.compute(limit, UNPACKERS[encoding], raw, limit + 1)
        if len(plain) > limit:
            raise _too_large(limit)
        if not whole:
            raise ApiError(400, None, f"The request body is not one whole {encoding} stream.")
        self._take(len(plain))
        return plain

    def belongs_to(self, who: Who) -> None:
        """Counts it for the person whom it has turned out to name."""
        if who.bounds != self._who.bounds:
            taken = self._taken
            self.release()
            self._who = who
            self._take(taken)

    def add(self, size: int) -> None:
        """Charges the budget for bytes loaded from elsewhere, such as kept responses."""
        self._take(self._taken + size)

    def await_reply_room(self, size: int, seconds: float) -> None:
        if not self._reply_room:
            self._budget.await_reply_room(self._who, size, seconds)
            self._reply_room = size

    def release(self) -> None:
        if self._reply_room:
            self._budget.free_reply_room(self._who, self._reply_room)
            self._reply_room = 0
        self._budget.give_back(self._who, self._taken)
        self._taken = 0

    def _take(self, size: int) -> None:
        if size > self._taken:
            self._budget.take(self._who, size - self._taken, self._settings)
            self._taken = size

    def _read_piece(self) -> bytes:
        try:
            piece: bytes = self._environ["wsgi.input"].read(_PIECE)
        except ApiError:
            raise
        except Exception:  # gunicorn has an exception for each way to break chunked framing
            raise ApiError(400, None, "The request body is cut off, or wrongly chunked.") from None
        return piece


def _too_large(limit: int) -> ApiError:
    return ApiError(
        413, "request_too_large", f"The request body is larger than {size_text(limit)}."
    )
