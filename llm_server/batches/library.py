"""What members and the operator do with files and batches."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import BinaryIO

from llm_server.accounts.arguments import Argument, number, one_of, schema_of, text
from llm_server.accounts.callers import Caller
from llm_server.accounts.users import change_existing
from llm_server.accounts.values import Clock, missing, time_text
from llm_server.batches.folder import BatchFolder, Record, off_loop, open_private
from llm_server.batches.records import ENDPOINTS, FINAL, MAX_FILE_BYTES, Batch, File, new_name
from llm_server.batches.runner import lack_of_room
from llm_server.config.settings import BatchSettings
from llm_server.policy.validation import Schema
from llm_server.protocol.errors import ApiError, invalid, shorten
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts

MOST_FILES = 10_000  # of one owner
MOST_UNFINISHED = 1000  # batches of one owner
# An upload checks the storage limits again each time that it has grown by this many bytes, because
# parallel uploads may have used up the room.
_MEASURE_BYTES = 16 * 1024 * 1024
_KEEP = schema_of(
    [Argument("anchor", one_of("created_at")), Argument("seconds", number(1, 10**9), required=True)]
)
NEW_BATCH = schema_of(
    [
        Argument("input_file_id", text(128), required=True),
        Argument("endpoint", one_of(*ENDPOINTS), required=True),
        Argument("completion_window", one_of("24h")),
        Argument(
            "metadata",
            {
                "type": "object",
                "maxProperties": 16,
                "propertyNames": {"maxLength": 64},
                "additionalProperties": {
                    "type": ["string", "number", "boolean", "null"],
                    "maxLength": 512,
                },
            },
        ),
        Argument("output_expires_after", _KEEP),
    ]
)


@cache
def _new_batch() -> Schema:
    return Schema(NEW_BATCH)


class Upload:
    """A file that is arriving. It goes straight to the disk, for as long as it keeps its bounds."""

    def __init__(self, file: BinaryIO, check_room: Callable[[int], None]) -> None:
        self._file = file
        self._check_room = check_room
        self.size = self._measured = 0

    def write(self, piece: bytes) -> int:
        self.size += len(piece)
        if self.size > MAX_FILE_BYTES:
            raise ApiError(413, "request_too_large", f"A file may have {MAX_FILE_BYTES:,} bytes.")
        off_loop(self._file.write, piece)
        if self.size - self._measured > _MEASURE_BYTES:
            self._measured = self.size
            self._check_room(0)
        return len(piece)

    def seek(self, position: int) -> None:
        """Werkzeug calls this when the file has ended."""
        self._file.flush()


class Library:
    """One owner's files and batches. Behind a front end, the owner is the person."""

    def __init__(
        self,
        folder: BatchFolder,
        settings: BatchSettings,
        caller: Caller,
        accounts: Accounts,
        clock: Clock = time.time,
    ) -> None:
        self._folder = folder
        self._settings = settings
        self._caller = caller
        self._accounts = accounts
        self._clock = clock

    @property
    def _owner(self) -> str:
        return self._caller.who.needs_owner()

    def upload(
        self,
        read_form: Callable[[Upload], tuple[Json, str | None]],
        declared: int,
        library_for: Callable[[Json], "Library"],
    ) -> Json:
        """Stores an uploaded file, and returns its description.

        `read_form` must write the file's content to the `Upload` that it is given, and return the
        form's fields and the file's name. `declared` is the request's Content-Length, or 0.
        A front end may name the owner only in those fields; `library_for` gives that one's library.
        """
        first_owner = self._caller.who.owner or self._caller.who.payer
        check_room = partial(self._check_room, owner=first_owner)
        check_room(declared)
        path = self._folder.make(first_owner) / f"file-{new_name(self._clock())}"
        try:
            with open_private(path, "wb") as content:
                fields, name = read_form(upload := Upload(content, check_room))
                if name is None:
                    raise invalid("file", "the form has no file")
                if fields.get("purpose") != "batch":
                    raise invalid("purpose", "only files for the purpose `batch` are kept here")
                off_loop(os.fsync, content.fileno())
            library = library_for(fields)
            path = path.rename(self._folder.make(library._owner) / path.name)
            return library._list_upload(path.name, name, upload.size, fields)
        except BaseException:
            path.unlink(missing_ok=True)
            raise

    def _list_upload(self, identifier: str, name: str, size: int, fields: Json) -> Json:
        if len(off_loop(self._folder.ids, self._owner, "file-")) >= MOST_FILES:
            raise ApiError(400, "storage_full", f"You have {MOST_FILES:,} files. Delete some.")
        self._check_room(0)
        # A person who has files is not forgotten, so that deleting their front end finds them.
        if self._accounts.is_passing(self._owner):
            change_existing(self._accounts, self._owner, lambda person: person)
        now, keep = int(self._clock()), self._keep_seconds(fields.get("expires_after[seconds]"))
        file = File(identifier, shorten(name, 250), "batch", size, now, now + keep)
        off_loop(self._folder.write, self._owner, file)
        return file.for_openai()

    def file(self, identifier: str) -> File:
        return self._folder.read(File, self._owner, identifier)

    def open_content(self, identifier: str) -> BinaryIO:
        with suppress(FileNotFoundError):
            return self._folder.content(self._owner, self.file(identifier).id).open("rb")
        raise missing("such file")

    def delete(self, identifier: str) -> Json:
        off_loop(self._folder.delete_file, self._owner, self.file(identifier).id)
        return {"id": identifier, "object": "file", "deleted": True}

    def page(
        self,
        kind: type[Record],
        limit: int,
        after: str | None,
        newest_first: bool = True,
        purpose: str | None = None,
    ) -> Json:
        def read() -> list[Json]:
            ids = self._folder.ids(self._owner, kind.ID_START)
            ids = [
                one for one in ids if not after or (one < after if newest_first else one > after)
            ]
            records = self._folder.records(kind, self._owner, ids[:: -1 if newest_first else 1])
            shown = (one.for_openai() for one in records)
            return list(
                islice((one for one in shown if purpose in (None, one.get("purpose"))), limit + 1)
            )

        data = (found := off_loop(read))[:limit]
        ends = {
            "first_id": data[0]["id"] if data else None,
            "last_id": data[-1]["id"] if data else None,
        }
        return {"object": "list", "data": data, **ends, "has_more": len(found) > limit}

    def create_batch(self, fields: Json, network: str | None = None) -> Json:
        _new_batch().check(fields)
        if self.file(fields["input_file_id"]).purpose != "batch":
            raise invalid("input_file_id", "this file is a batch's result")
        if (
            sum(owner == self._owner for _, owner in off_loop(self._folder.queued))
            >= MOST_UNFINISHED
        ):
            message = f"You have {MOST_UNFINISHED:,} unfinished batches. Wait for some to end."
            raise ApiError(429, "queue_full", message, retry_after=30)
        self._check_room(0)
        caller, now = self._caller, self._clock()
        is_session = bool(caller.key and caller.key.session)
        identity = caller.account.identity if is_session and caller.account else None
        batch = Batch(
            id=f"batch_{new_name(now)}",
            owner=self._owner,
            user=caller.who.payer,
            key=caller.key.id if caller.key and not is_session else None,
            identity=identity.id if identity else None,
            person=caller.person,
            endpoint=fields["endpoint"],
            input_file_id=fields["input_file_id"],
            created_at=int(now),
            keep_seconds=self._keep_seconds(
                (fields.get("output_expires_after") or {}).get("seconds")
            ),
            metadata=fields.get("metadata"),
            network=network,
        )
        off_loop(self._folder.enqueue, batch)
        return batch.for_openai()

    def batch(self, identifier: str) -> Batch:
        return self._folder.read(Batch, self._owner, identifier)

    def cancel(self, identifier: str) -> Json:
        return off_loop(self._folder.ask_to_cancel, self.batch(identifier)).for_openai()

    def _keep_seconds(self, asked: object) -> int:
        most = max(round(self._settings.keep_days * 86400), 1)
        if asked is not None and not (
            str(asked).isascii() and str(asked).isdigit() and len(str(asked)) < 11
        ):
            raise invalid("expires_after", "its seconds must be a whole number")
        return min(int(str(asked or most)), most)

    def _check_room(self, more: int, owner: str | None = None) -> None:
        sizes = off_loop(self._folder.sizes)
        if cause := lack_of_room(sizes, owner or self._owner, self._settings, more):
            raise ApiError(400, "storage_full", cause)


class AllBatches:
    """Everybody's batches, for the operator. It shows sizes and counts, and none of their text."""

    def __init__(self, data_dir: str, accounts: Accounts) -> None:
        self._folder = BatchFolder(data_dir)
        self._accounts = accounts

    def listing(self, limit: int = 100) -> list[Json]:
        """The unfinished ones first, and then the newest."""
        folder = self._folder

        def read() -> list[Batch]:
            queued = set(folder.queued())
            pairs = [
                (one, owner) for owner in folder.owners() for one in folder.ids(owner, "batch_")
            ]
            pairs.sort(key=lambda pair: (pair in queued, pair), reverse=True)
            return [
                found
                for one, owner in pairs[:limit]
                for found in folder.records(Batch, owner, [one])
            ]

        return self._described(off_loop(read))

    def cancel(self, batch: str) -> Json:
        return self._described([self._folder.ask_to_cancel(self.find(batch))])[0]

    def find(self, batch: str) -> Batch:
        for owner in self._folder.owners():
            for found in self._folder.records(Batch, owner, [batch]):
                return found
        raise missing("such batch on this host")

    def totals(self) -> dict[str, int]:
        """For the metrics."""
        found = [
            one
            for name, owner in self._folder.queued()
            for one in self._folder.records(Batch, owner, [name])
        ]
        return {
            "unfinished": sum(one.status not in FINAL for one in found),
            "paused": sum(bool(one.paused) and one.status not in FINAL for one in found),
            "lines_left": sum(one.total - one.completed - one.failed for one in found),
            "bytes": sum(self._folder.sizes().values()),
        }

    def _described(self, batches: list[Batch]) -> list[Json]:
        names = self._accounts.names(one.owner for one in batches)
        return [
            {
                "id": one.id,
                "user": names[one.owner],
                "status": one.status,
                "created": time_text(one.created_at),
                **shown["request_counts"],
                "likely_end": time_text(shown["expected_end_at"]),
                "paused": shown["paused"],
            }
            for one in batches
            for shown in [one.for_openai()]
        ]
