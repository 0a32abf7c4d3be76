"""The record on disk of which rows of a batch are answered. It is the truth, not Redis.

An answer is appended to the output or the error file, and then an entry to the journal. A row is
answered once its entry is on disk, and is charged only after that. Whatever a crash leaves behind
the last whole entry, in any of the three files, is cut off before the next write.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from gevent.lock import Semaphore

from llm_server.batches.folder import BatchFolder, off_loop, open_private, sync_folder
from llm_server.batches.records import Batch
from llm_server.store.queue import Settlement, TicketSpec

RESULTS = ("output", "errors")


class Entry(msgspec.Struct, array_like=True):
    """One answered row."""

    index: int
    kind: str  # the file that has its answer: one of RESULTS
    size: int  # of that answer
    # `ticket` and `bill` are set only if the owner is to be charged for this row.
    ticket: TicketSpec | None = None
    bill: Settlement | None = None


class Answer(NamedTuple):
    """A line of a result file, and its entry in the journal."""

    entry: Entry
    text: bytes


_decode = msgspec.json.Decoder(Entry).decode


class Journal:
    """The journal of one batch. It also keeps the row and token counts in `batch` current."""

    def __init__(self, folder: BatchFolder, batch: Batch) -> None:
        self._batch = batch
        self._paths = {kind: folder.part(batch, kind) for kind in (*RESULTS, "journal")}
        self.sizes = dict.fromkeys(self._paths, 0)
        self.answered: set[int] = set()  # also those whose answers are still `unwritten`
        self.billed: list[int] = []
        self.unwritten: list[Answer] = []
        self._writing = Semaphore()

    def load(self) -> None:
        for count in ("completed", "failed", "input_tokens", "output_tokens", "cached_tokens"):
            setattr(self._batch, count, 0)
        for entry, size in self.entries():
            self._count(entry, size)

    def entries(self) -> Iterator[tuple[Entry, int]]:
        """Each whole entry, and its size."""
        with (
            suppress(FileNotFoundError, msgspec.DecodeError),
            self._paths["journal"].open("rb") as file,
        ):
            for text in file:
                if text.endswith(b"\n"):
                    yield _decode(text), len(text)

    def add(self, *answers: Answer) -> None:
        """Returns once these answers, and any unwritten earlier ones, are on disk.

        If the disk fails, it raises OSError, and keeps them for the next call. Answers that other
        greenlets add during a write go together in the next one.
        """
        self.unwritten += answers
        self.answered.update(answer.entry.index for answer in answers)
        with self._writing:
            if group := list(self.unwritten):
                entries = [msgspec.json.encode(answer.entry) + b"\n" for answer in group]
                off_loop(self._write, group, b"".join(entries))
                del self.unwritten[: len(group)]
                for answer, entry in zip(group, entries, strict=True):
                    self._count(answer.entry, len(entry))

    def trim(self) -> None:
        for kind, path in self._paths.items():
            _append(path, self.sizes[kind], b"")

    def _write(self, group: list[Answer], entries: bytes) -> None:
        try:
            for kind in RESULTS:
                if text := b"".join(one.text for one in group if one.entry.kind == kind):
                    _append(self._paths[kind], self.sizes[kind], text)
            _append(self._paths["journal"], self.sizes["journal"], entries)
        except OSError:
            with suppress(OSError):
                self.trim()
            raise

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
