"""The files and batches on this host's disk, which only our own user can read.

    data_dir/batches/
        OWNER/file-ID          a file's content; and file-ID.json, its record
        OWNER/batch_ID.json    a batch's record
        OWNER/batch_ID.KIND    while it runs: its input, output, errors and journal; and the empty
                               marks `cancel`, and `unsaved` while its record cannot be written
        queue/batch_ID.OWNER   an empty file for each batch that the runner is not done with
        id                     this folder's own random name (keeper.py)
        sizes/, uploads/       see room.py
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
_LEFTOVER_SECONDS = 60  # a file that has had no record for so long was left by a crash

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

    def save_progress(self, batch: Batch) -> None:
        """A full disk usually still takes an empty file, which then tells why the batch stands."""
        try:
            self.write(batch.owner, batch)
        except OSError:
            open_private(self.part(batch, "unsaved"), "ab").close()
            raise
        self.part(batch, "unsaved").unlink(missing_ok=True)

    def own_id(self) -> str:
        """It goes with the files, if they are copied to another host."""
        if not (path := self.root / "id").exists():
            with open_private(draft := self.make().with_name(secrets.token_hex(9)), "wb") as file:
                file.write(secrets.token_hex(8).encode())
            with suppress(FileExistsError):  # another process was quicker
                os.link(draft, path)
            draft.unlink()
        return path.read_text()

    def ids(self, owner: str, start: str) -> list[str]:
        """Returns the ids of the owner's records that begin with `start`, oldest first."""
        names = (name for name in self.names(owner) if name.startswith(start))
        return sorted(name.removesuffix(".json") for name in names if name.endswith(".json"))

    def records(self, kind: type[Record], owner: str, identifiers: list[str]) -> Iterator[Record]:
        for identifier in identifiers:
            with suppress(ApiError):  # it was deleted just now
                yield self.read(kind, owner, identifier)

    def owners(self) -> list[str]:
        return list(filter(_OWNER.fullmatch, self.names()))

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
        return [(name[:30], name[31:]) for name in sorted(self.names("queue"))]

    def dequeue(self, identifier: str, owner: str) -> None:
        (self._queue / f"{identifier}.{owner}").unlink(missing_ok=True)
        for kind in ("input", "output", "errors", "journal", "cancel", "unsaved"):
            (self.root / owner / f"{identifier}.{kind}").unlink(missing_ok=True)

    def ask_to_cancel(self, batch: Batch, by_staff: bool = False) -> Batch:
        if batch.status in ("completed", "failed", "expired"):
            raise ApiError(409, None, f"This batch is {batch.status}, and cannot be cancelled.")
        if batch.status not in ("cancelling", "cancelled"):
            with open_private(self.part(batch, "cancel"), "ab") as mark:
                mark.write(b"staff" if by_staff else b"")
            sync_folder(self.root / batch.owner)
        return self._as_asked(batch)

    def cancelled_at(self, batch: Batch) -> float | None:
        with suppress(FileNotFoundError):
            return self.part(batch, "cancel").stat().st_mtime
        return None

    def was_cancelled_by_staff(self, batch: Batch) -> bool:
        with suppress(FileNotFoundError):
            return self.part(batch, "cancel").stat().st_size > 0
        return False

    def delete_file(self, owner: str, file_id: str) -> None:
        for name in (f"{file_id}.json", file_id):
            (self.root / owner / name).unlink(missing_ok=True)

    def delete_owner(self, owner: str) -> None:
        if _OWNER.fullmatch(owner):
            shutil.rmtree(self.root / owner, ignore_errors=True)
            (self.root / "sizes" / owner).unlink(missing_ok=True)

    def hand_over(self, owner: str, heir: str) -> None:
        """Makes one owner's files and batches another's. After a crash, it can be repeated."""
        for batch in self.records(Batch, owner, self.ids(owner, "batch_")):
            batch.owner = heir
            batch.user = heir if batch.user == owner and not batch.key else batch.user
            self.write(owner, batch)
        for name in self.names(owner):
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

    def delete_old(self, owner: str, keep_seconds: float, now: float) -> float:
        """Deletes what has expired, and what crashes have left. Returns when more will be due."""
        queued, due = {identifier for identifier, _ in self.queued()}, math.inf
        for file in self.records(File, owner, self.ids(owner, "file-")):
            if now >= (end := min(file.expires_at, file.created_at + keep_seconds)):
                self.delete_file(owner, file.id)
            else:
                due = min(due, end)
        names = set(self.names(owner))
        for name in names:
            identifier = name.partition(".")[0]
            has_record = f"{identifier}.json" in names
            if identifier not in queued and (name.startswith("batch_") or not has_record):
                with suppress(FileNotFoundError):
                    changed = (path := self.root / owner / name).stat().st_ctime
                    if now >= (
                        end := changed + (keep_seconds if has_record else _LEFTOVER_SECONDS)
                    ):
                        path.unlink()
                    else:
                        due = min(due, end)
        return due

    def delete_stranded(self, owner: str, now: float) -> float:
        """Likewise while batches are switched off: each file and batch goes at its own time."""
        due = math.inf
        for batch in self.records(Batch, owner, self.ids(owner, "batch_")):
            if now >= (end := batch.expires_at + batch.keep_seconds):
                self.dequeue(batch.id, owner)
                (self.root / owner / f"{batch.id}.json").unlink()
            else:
                due = min(due, end)
        return min(due, self.delete_old(owner, math.inf, now))

    def _as_asked(self, batch: Batch) -> Batch:
        """Adds what its marks say, so that clients see it before its record has it."""
        if batch.status not in FINAL and (moment := self.cancelled_at(batch)):
            batch.enter("cancelling", moment)
        if batch.status not in FINAL and self.part(batch, "unsaved").exists():
            batch.paused, batch.expected_end = "The server cannot write to its disk.", None
        return batch

    def names(self, folder: str = "") -> list[str]:
        with suppress(FileNotFoundError):
            return os.listdir(self.root / folder)
        return []
