"""The relay's channel: numbered frames for jobs, sent to another process once a loop turn.

A message is b"frames SENDER " followed by frames. A frame is a header (job id, kind, number,
length) and that many bytes.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress

import gevent

from llm_server.store.connection import StoreUnavailableError
from llm_server.store.core import Store

DATA, ALIVE, READ, CANCEL = b"d", b"a", b"r", b"c"
WINDOW_BYTES = 128 * 1024  # sent and not yet read, for each job
SILENCE_SECONDS = 6.0

_HEADER = struct.Struct("!12scQI")


class Outbox:
    """Collects frames, and sends those of one loop turn as one message to each process."""

    def __init__(self, store: Store, on_unheard: Callable[[str], None]) -> None:
        self._store = store
        self._on_unheard = on_unheard
        self._frames: dict[str, list[bytes]] = {}

    def send(
        self, process: str, job_id: str, kind: bytes, number: int = 0, data: bytes = b""
    ) -> None:
        if not self._frames:
            gevent.spawn(self._flush)
        header = _HEADER.pack(bytes.fromhex(job_id), kind, number, len(data))
        self._frames.setdefault(process, []).append(header + data)

    def _flush(self) -> None:
        by_process, self._frames = self._frames, {}
        start = b"frames %b " % self._store.process.encode()
        sent = {
            to: self._store.tell(to, start + b"".join(frames)) for to, frames in by_process.items()
        }
        for process, listeners in sent.items():
            with suppress(StoreUnavailableError):
                if listeners.get():
                    continue
            self._on_unheard(process)


def read_frames(message: bytes) -> Iterator[tuple[str, bytes, int, bytes]]:
    """Raises ValueError at a frame that is cut off, so that no part passes for the whole."""
    at = 0
    while at < len(message):
        if at + _HEADER.size > len(message):
            raise ValueError("a frame's header is cut off")
        job_id, kind, number, length = _HEADER.unpack_from(message, at)
        at += _HEADER.size + length
        if at > len(message):
            raise ValueError("a frame is cut off")
        yield job_id.hex(), kind, number, message[at - length : at]
