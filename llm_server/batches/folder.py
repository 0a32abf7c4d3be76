"""The files and batches on this host's disk, which only our own user can read.

    data_dir/batches/
        OWNER/file-ID          a file's content; and file-ID.json, its record
        OWNER/batch_ID.json    a batch's record
        OWNER/batch_ID.KIND    while it runs: its input, output, errors and journal; and `cancel`
        queue/batch_ID.OWNER   an empty file for each batch that the runner is not done with
        handovers              the moment of the last one that was done here (handovers.py)

A record is replaced whole, so it can be read at any time without a lock.
"""

import fcntl
import math
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

import gevent
import msgspec

from llm_server.batches.records import FINAL, Batch, File
from llm_server.protocol.errors import ApiError, shorten

_ID = re.compile(r"(file-|batch_)[0-9a-f]{24}[oe]?")
_OWNER = re.compile(r"[0-9a-f]{16}")
_LEFTOVER_SECONDS = 3600  # an upload that has not grown for so long was cut off by a crash

T = TypeVar("T")
Record = TypeVar("Record", File, Batch)


def off_loop(work: Callable[..., T], *arguments: object) -> T:
    """Runs `work(*arguments)` in a thread, so that a slow disk does not block the event loop."""

    def attempt() -> tuple[T] | Exception:
        try:
            return (work(*arguments),)
        except Exception as error:  # else gevent would print it
            return error

    result: tuple[T] | Exception = gevent.get_hub().threadpool.apply(attempt)
    if isinstance(result, Exception):
        raise result
    return result[0]


def open_private(path: Path, mode: str) -> BinaryIO:
    file: BinaryIO = open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))  # type: ignore[assignment]  # noqa: SIM115
    return file


def sync_folder(path: Path) -> None:
    """A new or renamed file outlasts a power cut only once its folder is written too."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class BatchFolder:
    """Reads and writes that folder. Its methods block; see `off_loop`."""

    def __init__(self, data_dir: str) -> None:
        self.root = Path(data_dir) / "batches"
        self._queue = self.root / "queue"

    def make(self, owner: str = "queue") -> Path:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.root / owner).mkdir(mode=0o700, exist_ok=True)
        return self.root / owner

    def part(self, batch: Batch, kind: str) -> Path:
        return self.root / batch.owner / f"{batch.id}.{kind}"

    def content(self, owner: str, file_id: str) -> Path:
        return self.root / owner / file_id

    def read(self, kind: type[Record], owner: str, identifier: str) -> Record:
        """Reads the record of one of this owner's files or batches.

        Raises a 404 if there is none. An id that belongs to another owner gets the same 404.
        """
        with suppress(FileNotFoundError, msgspec.DecodeError):
            if _ID.fullmatch(identifier):
                text = (self.root / owner / f"{identifier}.json").read_bytes()
                record = msgspec.json.decode(text, type=kind)
                if isinstance(record, Batch):
                    self._as_asked(record)
                return record
        raise ApiError(
            404, "not_found", f"There is no {kind.__name__.lower()} '{shorten(identifier, 40)}'."
        )

    def write(self, owner: str, record: File | Batch) -> None:
        draft = self.root / owner / f"draft-{secrets.token_hex(8)}"
        try:
            with open_private(draft, "wb") as file:
                file.write(msgspec.json.encode(record))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.root / owner / f"{record.id}.json")
        finally:
            draft.unlink(missing_ok=True)
        sync_folder(self.root / owner)

    def ids(self, owner: str, start: str) -> list[str]:
        """Returns the ids of the owner's records that begin with `start`, oldest first."""
        names = (name for name in self._names(self.root / owner) if name.startswith(start))
        return sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))

    def records(self, kind: type[Record], owner: str, identifiers: list[str]) -> Iterator[Record]:
        for identifier in identifiers:
            with suppress(ApiError):  # it was deleted just now
                yield self.read(kind, owner, identifier)

    def owners(self) -> list[str]:
        return list(filter(_OWNER.fullmatch, self._names(self.root)))

    def enqueue(self, batch: Batch) -> None:
        """Saves a new batch and adds it to the queue folder.

        The input file is hard-linked, so the batch goes on even if its owner deletes that file.
        """
        self.part(batch, "input").hardlink_to(self.content(batch.owner, batch.input_file_id))
        open_private(self.make() / f"{batch.id}.{batch.owner}", "wb").close()
        sync_folder(self._queue)
        self.write(batch.owner, batch)

    def queued(self) -> list[tuple[str, str]]:
        """Each batch's id and owner, oldest first."""
        return [(name[:30], name[31:]) for name in sorted(self._names(self._queue))]

    def dequeue(self, identifier: str, owner: str) -> None:
        (self._queue / f"{identifier}.{owner}").unlink(missing_ok=True)
        for kind in ("input", "output", "errors", "journal", "cancel"):
            (self.root / owner / f"{identifier}.{kind}").unlink(missing_ok=True)

    def ask_to_cancel(self, batch: Batch) -> Batch:
        if batch.status in ("completed", "failed", "expired"):
            raise ApiError(409, None, f"This batch is {batch.status}, and cannot be cancelled.")
        if batch.status not in ("cancelling", "cancelled"):
            open_private(self.part(batch, "cancel"), "ab").close()
            sync_folder(self.root / batch.owner)
        return self._as_asked(batch)

    def cancelled_at(self, batch: Batch) -> float | None:
        with suppress(FileNotFoundError):
            return self.part(batch, "cancel").stat().st_mtime
        return None

    def delete_file(self, owner: str, file_id: str) -> None:
        for name in (f"{file_id}.json", file_id):
            (self.root / owner / name).unlink(missing_ok=True)

    def delete_owner(self, owner: str) -> None:
        if _OWNER.fullmatch(owner):
            shutil.rmtree(self.root / owner, ignore_errors=True)

    def hand_over(self, owner: str, heir: str) -> None:
        """Makes one owner's files and batches another's. After a crash, it can be repeated."""
        for batch in self.records(Batch, owner, self.ids(owner, "batch_")):
            batch.owner = heir
            batch.user = heir if batch.user == owner and not batch.key else batch.user
            self.write(owner, batch)
        for name in self._names(self.root / owner):
            (self.root / owner / name).rename(self.make(heir) / name)
        for identifier, _ in (pair for pair in self.queued() if pair[1] == owner):
            (self._queue / f"{identifier}.{owner}").rename(self._queue / f"{identifier}.{heir}")

    def take_lock(self) -> BinaryIO | None:
        """Whoever holds it runs the batches, and tidies up. None if another process does."""
        lock = open_private(self.make().with_name("runner.lock"), "ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return None
        return lock

    def sizes(self) -> dict[str, int]:
        """Returns the disk space that each owner uses, in bytes.

        Hard links to one file count once, and every file counts as at least one 4 KiB block.
        """
        sizes = {}
        for owner in self.owners():
            files = {}
            for name in self._names(self.root / owner):
                with suppress(FileNotFoundError):
                    status = os.stat(f"{self.root}/{owner}/{name}")
                    files[status.st_ino] = max(status.st_size, 4096)
            sizes[owner] = sum(files.values())
        return sizes

    def delete_old(self, keep_seconds: float, now: float) -> None:
        queued = {identifier for identifier, _ in self.queued()}
        for owner in self.owners():
            for file in self.records(File, owner, self.ids(owner, "file-")):
                if now >= min(file.expires_at, file.created_at + keep_seconds):
                    self.delete_file(owner, file.id)
            for name in self._names(folder := self.root / owner):
                identifier = name.partition(".")[0]
                has_record = (folder / f"{identifier}.json").exists()
                with suppress(FileNotFoundError):
                    age = now - (folder / name).stat().st_ctime
                    is_old = name.startswith("batch_") and age >= keep_seconds
                    is_leftover = not has_record and age > _LEFTOVER_SECONDS
                    if (is_old or is_leftover) and identifier not in queued:
                        (folder / name).unlink()

    def delete_stranded(self, now: float) -> None:
        """While batches are switched off, each file and batch still goes at its own time."""
        for owner in self.owners():
            for batch in self.records(Batch, owner, self.ids(owner, "batch_")):
                if now >= batch.expires_at + batch.keep_seconds:
                    self.dequeue(batch.id, owner)
                    (self.root / owner / f"{batch.id}.json").unlink()
        self.delete_old(math.inf, now)

    def _as_asked(self, batch: Batch) -> Batch:
        """Sets the batch's status to `cancelling` if its `cancel` marker file exists.

        This lets clients see the cancellation before the runner has noticed it.
        """
        if batch.status not in FINAL and (moment := self.cancelled_at(batch)):
            batch.enter("cancelling", moment)
        return batch

    @staticmethod
    def _names(folder: Path) -> list[str]:
        with suppress(FileNotFoundError):
            return os.listdir(folder)
        return []
