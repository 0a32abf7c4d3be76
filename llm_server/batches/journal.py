"""The record on disk of which lines of a batch are answered. It is the truth, not Redis.

An answer is appended to the output or the error file, and then an entry to the journal. A line is
answered once its entry is on disk, and is charged only after that. Whatever a crash leaves behind
the last whole entry, in any of the three files, is cut off before the next write.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from gevent.lock import Semaphore

from llm_server.batches.folder import BatchFolder, off_loop, open_private, sync_folder
from llm_server.batches.records import Batch
from llm_server.store.queue import Settlement, TicketSpec


class Entry(msgspec.Struct, array_like=True):
    """One answered line."""

    index: int
    kind: str  # the file that has its answer: output or errors
    size: int  # of that answer
    # `ticket` and `bill` are set only if the owner is to be charged for this line.
    ticket: TicketSpec | None = None
    bill: Settlement | None = None


_decode = msgspec.json.Decoder(Entry).decode


@dataclass
class _Pending:
    """An answer on its way to the disk."""

    entry: Entry
    answer: bytes
    outcome: OSError | bool = False


class Journal:
    """The journal of one batch. It also keeps the line and token counts in `batch` current."""

    def __init__(self, folder: BatchFolder, batch: Batch) -> None:
        self._batch = batch
        self._paths = {kind: folder.part(batch, kind) for kind in ("output", "errors", "journal")}
        self.sizes = dict.fromkeys(self._paths, 0)
        self.answered: set[int] = set()
        self.billed: list[int] = []
        self._pending: list[_Pending] = []
        self._writing = Semaphore()

    def load(self) -> None:
        batch = self._batch
        batch.completed = batch.failed = batch.input_tokens = batch.output_tokens = (
            batch.cached_tokens
        ) = 0
        for entry, size in self.entries():
            self._count(entry, size)

    def entries(self) -> Iterator[tuple[Entry, int]]:
        with (
            suppress(FileNotFoundError, msgspec.DecodeError),
            self._paths["journal"].open("rb") as file,
        ):
            for text in file:
                if text.endswith(b"\n"):
                    yield _decode(text), len(text)

    def add(self, *answers: tuple[Entry, bytes]) -> None:
        """Appends answers to the result files and the journal, and returns once they are on disk.

        Answers that other greenlets add during a write are written together in the next one.
        """
        own = [_Pending(*pair) for pair in answers]
        self._pending += own
        with self._writing:
            if group := self._pending if not own[0].outcome else []:
                self._pending = []
                self._write(group)
        if isinstance(own[0].outcome, OSError):
            raise own[0].outcome

    def trim(self) -> None:
        for kind, path in self._paths.items():
            _append(path, self.sizes[kind], b"")

    def _write(self, group: list[_Pending]) -> None:
        lines = [msgspec.json.encode(one.entry) + b"\n" for one in group]

        def write() -> None:
            for kind in ("output", "errors"):
                if text := b"".join(one.answer for one in group if one.entry.kind == kind):
                    _append(self._paths[kind], self.sizes[kind], text)
            _append(self._paths["journal"], self.sizes["journal"], b"".join(lines))

        outcome: OSError | bool = True
        try:
            off_loop(write)
        except OSError as error:
            outcome = error
            with suppress(OSError):
                off_loop(self.trim)
        for one, line in zip(group, lines, strict=True):
            one.outcome = outcome
            if outcome is True:
                self._count(one.entry, len(line))

    def _count(self, entry: Entry, journal_bytes: int) -> None:
        batch = self._batch
        self.answered.add(entry.index)
        self.sizes[entry.kind] += entry.size
        self.sizes["journal"] += journal_bytes
        batch.completed += entry.kind == "output"
        batch.failed += entry.kind == "errors"
        if entry.bill:
            self.billed.append(entry.index)
            batch.input_tokens += entry.bill.prompt
            batch.output_tokens += entry.bill.completion
            batch.cached_tokens += entry.bill.cached


def _append(path: Path, size: int, text: bytes) -> None:
    with open_private(path, "ab") as file:
        file.truncate(size)
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    if not size:
        sync_folder(path.parent)
