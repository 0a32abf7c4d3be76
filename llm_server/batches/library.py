"""What members and the operator do with files and batches."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from itertools import islice

from llm_server.accounts.arguments import Argument, number, one_of, schema_of, text
from llm_server.accounts.callers import Caller
from llm_server.accounts.users import change_existing
from llm_server.accounts.values import Clock
from llm_server.batches.answers import errors_of_unrun
from llm_server.batches.binding import bind
from llm_server.batches.folder import BatchFolder, Record, off_loop
from llm_server.batches.input_file import same_route
from llm_server.batches.records import (
    ENDPOINTS,
    LONGEST_WINDOW_SECONDS,
    Batch,
    File,
    new_name,
)
from llm_server.batches.room import Room, Upload
from llm_server.batches.rows import BY_ENDPOINT
from llm_server.config.settings import BatchSettings
from llm_server.policy.catalog import Catalog
from llm_server.policy.changes import Changes
from llm_server.policy.validation import Schema
from llm_server.protocol.errors import ApiError, invalid, shorten
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts

MOST_FILES = 10_000  # of one owner
MOST_UNFINISHED = 1000  # batches of one owner
_PIECE_BYTES = 256 * 1024
_KEEP = schema_of(
    [Argument("anchor", one_of("created_at")), Argument("seconds", number(1, 10**9), required=True)]
)
NEW_BATCH = schema_of(
    [
        Argument("input_file_id", text(128), required=True),
        Argument("endpoint", one_of(*ENDPOINTS), required=True),
        Argument("completion_window", {"type": "string", "pattern": "^[1-9][0-9]{0,3}[hd]$"}),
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
        self._room = Room(folder)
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
        upload = off_loop(Upload, self._room, first_owner, declared, self._settings)
        with closing(upload):
            fields, name = read_form(upload)
            if name is None:
                raise invalid("file", "the form has no file")
            if fields.get("purpose") != "batch":
                raise invalid("purpose", "only files for the purpose `batch` are kept here")
            return library_for(fields)._keep(upload, name, fields)

    def _keep(self, upload: Upload, name: str, fields: Json) -> Json:
        if len(off_loop(self._folder.ids, self._owner, "file-")) >= MOST_FILES:
            raise ApiError(400, "storage_full", f"You have {MOST_FILES:,} files. Delete some.")
        # A person who has files is not forgotten, so that deleting their front end finds them.
        if self._accounts.is_passing(self._owner):
            change_existing(self._accounts, self._owner, lambda person: person)
        now, keep = int(self._clock()), self._keep_seconds(fields.get("expires_after[seconds]"))
        identifier = f"file-{new_name(self._clock())}"
        file = File(identifier, shorten(name, 250), "batch", upload.size, now, now + keep)
        off_loop(upload.keep_as, self._owner, self._folder.make(self._owner) / identifier)
        try:
            off_loop(self._folder.write, self._owner, file)
        except OSError:
            self._folder.delete_file(self._owner, identifier)
            raise
        off_loop(self._room.measure, self._owner)
        return file.for_openai()

    def file(self, identifier: str) -> File:
        return self._folder.read(File, self._owner, identifier)

    def content(self, file: File) -> Iterator[bytes]:
        """In pieces, each of which it reads off the event loop."""
        path = self._folder.content(self._owner, file.id)
        if file.unrun:
            lines = errors_of_unrun(file.unrun, path)
            yield from iter(partial(off_loop, lambda: b"".join(islice(lines, 500))), b"")
            return
        with path.open("rb") as opened:
            yield from iter(partial(off_loop, opened.read, _PIECE_BYTES), b"")

    def delete(self, identifier: str) -> Json:
        off_loop(self._folder.delete_file, self._owner, self.file(identifier).id)
        off_loop(self._room.measure, self._owner)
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

    def create_batch(
        self, fields: Json, catalog: Catalog, changes: Changes, network: str | None = None
    ) -> Json:
        given = fields.get("endpoint")
        endpoint = next((one for one in ENDPOINTS if same_route(one, str(given))), given)
        fields = fields | {"endpoint": endpoint}
        # Scripts for LiteLLM name the model here. It then stands for rows that name none.
        model = str(fields.pop("model", None) or "")
        fields = _new_batch().accept(fields, {}, changes)
        if (file := self.file(fields["input_file_id"])).purpose != "batch":
            raise invalid("input_file_id", "this file is a batch's result")
        if (
            sum(owner == self._owner for _, owner in off_loop(self._folder.queued))
            >= MOST_UNFINISHED
        ):
            message = f"You have {MOST_UNFINISHED:,} unfinished batches. Wait for some to end."
            raise ApiError(429, "queue_full", message, retry_after=30)
        off_loop(self._room.check, self._owner, self._settings)
        caller, now = self._caller, self._clock()
        operation = BY_ENDPOINT[fields["endpoint"]].operation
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
            file_name=file.filename,
            network=network,
            window_seconds=_window_seconds(fields.get("completion_window", "24h"), changes),
            strict=changes.strict,
            models=bind(catalog, operation, caller.limits, model),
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


def _window_seconds(window: str, changes: Changes) -> int:
    seconds = int(window[:-1]) * (86400 if window.endswith("d") else 3600)
    if seconds > LONGEST_WINDOW_SECONDS:
        changes.note("completion_window", f"lowered to {LONGEST_WINDOW_SECONDS // 3600}h")
    return min(seconds, LONGEST_WINDOW_SECONDS)
