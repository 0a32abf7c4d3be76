"""Server-sent events, framed on bytes: U+2028 ends no line, and a split character stays whole."""

from typing import Any

import orjson

DONE = b"data: [DONE]\n\n"
MAX_EVENT_BYTES = 64 * 1024 * 1024  # an echoed prompt with its logprobs is one event


class EventTooLargeError(ValueError):
    """One event is larger than the parser's limit."""


class SseParser:
    """Splits a stream's bytes into events, however they arrive."""

    def __init__(self, max_event_bytes: int = MAX_EVENT_BYTES) -> None:
        self._max_event_bytes = max_event_bytes
        self._line = bytearray()
        self._data: list[bytes] = []
        self._data_bytes = 0
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that `chunk` completes."""
        if self._after_cr and chunk:
            self._after_cr = False
            chunk = chunk.removeprefix(b"\n")
        if b"\r" in chunk:
            self._after_cr = chunk.endswith(b"\r")
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        self._line += rest
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
                self._data_bytes += len(line)
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data, self._data_bytes = [], 0
        if len(self._line) + self._data_bytes > self._max_event_bytes:
            raise EventTooLargeError
        return events


def data_event(payload: Any) -> bytes:
    return b"data: %b\n\n" % _dumps(payload)


def named_event(payload: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (payload["type"].encode(), _dumps(payload))


def comment(text: str) -> bytes:
    return b": %b\n\n" % text.encode()


def _dumps(payload: Any) -> bytes:
    return on_one_line(orjson.dumps(payload))


def on_one_line(data: bytes) -> bytes:
    """The same JSON, without the characters that some programs take for the end of a line."""
    if data.isascii():
        return data
    # Clients that split decoded text into lines would break an event at these.
    return (
        data.replace(b"\xe2\x80\xa8", b"\\u2028")
        .replace(b"\xe2\x80\xa9", b"\\u2029")
        .replace(b"\xc2\x85", b"\\u0085")
    )
