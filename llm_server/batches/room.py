"""The disk space that members' files take, and that their uploads have reserved.

    data_dir/batches/
        sizes/OWNER             the bytes of that owner's folder, as they were last measured
        uploads/OWNER.BYTES.ID  a file that is arriving. Its uploader holds a lock on it

So the total is known without a look into other members' folders, and to every process.
"""

import fcntl
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llm_server.batches.folder import BatchFolder, off_loop, open_private
from llm_server.batches.records import MAX_FILE_BYTES
from llm_server.config.settings import BatchSettings
from llm_server.protocol.errors import ApiError
from llm_server.protocol.words import size_text

BLOCK_BYTES = 4096  # every file counts as at least one


def lack_of_room(
    taken: Counter[str], owner: str, settings: BatchSettings, more: int = 0
) -> str | None:
    if taken[owner] + more > settings.user_bytes:
        return f"Your files may take {size_text(settings.user_bytes)} in all. Delete some."
    if taken.total() + more > settings.total_bytes:
        return "The server's room for files is full. Delete some of yours, or try again later."
    return None


def too_large() -> ApiError:
    return ApiError(413, "request_too_large", f"A file may have {MAX_FILE_BYTES // 2**20} MiB.")


class Room:
    """Measures and reserves. Its methods block; see `off_loop`."""

    def __init__(self, folder: BatchFolder) -> None:
        self._folder = folder
        self._sizes, self._uploads = folder.root / "sizes", folder.root / "uploads"

    def measure(self, owner: str) -> None:
        """To be called after a change to an owner's folder. Hard links to one file count once."""
        files = {}
        for name in self._folder.names(owner):
            with suppress(FileNotFoundError):
                status = os.stat(f"{self._folder.root}/{owner}/{name}")
                files[status.st_ino] = max(status.st_size, BLOCK_BYTES)
        if not files:
            (self._sizes / owner).unlink(missing_ok=True)
            return
        # Written in place and at one length, so that it needs no new block on a full disk.
        with suppress(OSError):
            descriptor = os.open(
                self._folder.make("sizes") / owner, os.O_WRONLY | os.O_CREAT, 0o600
            )
            with open(descriptor, "wb") as file:
                file.write(b"%20d" % sum(files.values()))

    def taken(self) -> Counter[str]:
        """By owner. On the way, it deletes what uploads that were killed have left."""
        with self._locked():
            return self._taken()

    def check(self, owner: str, settings: BatchSettings) -> None:
        if cause := lack_of_room(self.taken(), owner, settings):
            raise ApiError(400, "storage_full", cause)

    @contextmanager
    def reserving(
        self, owner: str, size: int, settings: BatchSettings, place: Path | None
    ) -> Iterator[Path]:
        """Gives the path that stands for this much room, in place of the room of `place`.

        The calling code must put a locked file there before it leaves the block.
        """
        with self._locked():
            if cause := lack_of_room(self._taken(but=place), owner, settings, size):
                raise ApiError(400, "storage_full", cause)
            yield self._uploads / f"{owner}.{size}.{secrets.token_hex(8)}"

    @contextmanager
    def _locked(self) -> Iterator[None]:
        descriptor = os.open(self._folder.make("uploads"), os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def _taken(self, but: Path | None = None) -> Counter[str]:
        # In this order, or an upload that ends between the two would be in neither.
        reserved = self._reserved(but)
        return reserved + self._stored()

    def _stored(self) -> Counter[str]:
        stored = Counter[str]()
        for owner in self._folder.names("sizes"):
            with suppress(FileNotFoundError, ValueError):
                stored[owner] = int((self._sizes / owner).read_bytes())
        return stored

    def _reserved(self, but: Path | None) -> Counter[str]:
        reserved = Counter[str]()
        for name in self._folder.names("uploads"):
            with suppress(FileNotFoundError), open(self._uploads / name, "rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    (self._uploads / name).unlink()
                except BlockingIOError:
                    owner, size, _ = name.split(".")
                    reserved[owner] += 0 if but and name == but.name else int(size)
        return reserved


class Upload:
    """A file that is arriving. It goes straight to the disk, into room that is reserved for it."""

    def __init__(self, room: Room, owner: str, declared: int, settings: BatchSettings) -> None:
        """`declared` is the request's Content-Length, or 0. This blocks."""
        self._room, self._owner, self._settings = room, owner, settings
        self.size, self._reserved = 0, declared
        with room.reserving(owner, declared, settings, None) as path:
            self._path, self._file = path, open_private(path, "wb")
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def write(self, piece: bytes) -> int:
        self.size += len(piece)
        if self.size > MAX_FILE_BYTES:
            raise too_large()
        if self.size > self._reserved:
            off_loop(self._reserve, self.size + self.size // 16)
        off_loop(self._file.write, piece)
        return len(piece)

    def seek(self, position: int) -> None:
        """Werkzeug calls this when the file has ended."""
        self._file.flush()

    def keep_as(self, owner: str, target: Path) -> None:
        """The form may have named another owner than the first. This blocks."""
        os.fsync(self._file.fileno())
        if owner != self._owner:
            self._owner = owner
            self._reserve(self.size)
        os.link(self._path, target)

    def close(self) -> None:
        """Frees its room. What is kept must have been measured by now."""
        self._path.unlink(missing_ok=True)
        with suppress(OSError):  # on a full disk, closing fails as writing did
            self._file.close()

    def _reserve(self, size: int) -> None:
        with self._room.reserving(self._owner, size, self._settings, self._path) as path:
            self._path, self._reserved = self._path.rename(path), size
