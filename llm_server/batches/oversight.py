"""What staff can see of all members' batches, and do to them."""

from itertools import chain

from llm_server.accounts.users import ids_matching
from llm_server.accounts.values import Rows, missing, time_text
from llm_server.batches.folder import BatchFolder, off_loop
from llm_server.batches.records import FINAL, Batch
from llm_server.batches.room import Room
from llm_server.config.text import for_search
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts


class AllBatches:
    """Everybody's batches, for the operator. It shows sizes and counts, and none of their text."""

    def __init__(self, data_dir: str, accounts: Accounts) -> None:
        self._folder = BatchFolder(data_dir)
        self._accounts = accounts

    def listing(
        self, limit: int = 100, offset: int = 0, search: str = "", unfinished: bool = False
    ) -> Rows:
        """The unfinished ones first, and then the newest. `search` is part of a name or an id."""
        folder, search = self._folder, for_search(search.strip())
        owners = ids_matching(list(self._accounts.users()), search) if search else None

        def read() -> tuple[list[Batch], int]:
            queued = set(folder.queued())
            pairs = [
                (one, owner)
                for owner in folder.owners()
                for one in folder.ids(owner, "batch_")
                if owners is None or owner in owners or search in one
                if not unfinished or (one, owner) in queued
            ]
            pairs.sort(key=lambda pair: (pair in queued, pair), reverse=True)
            page = pairs[offset : offset + limit]
            found = (folder.records(Batch, owner, [one]) for one, owner in page)
            return list(chain.from_iterable(found)), len(pairs)

        batches, total = off_loop(read)
        rows = Rows(self._described(batches), total)
        if total > offset + limit:
            rows.notices.append(f"There are {total:,}. --offset {offset + limit} shows the next.")
        return rows

    def cancel(self, batch: str) -> Json:
        return self._described([self._folder.ask_to_cancel(self.find(batch), by_staff=True)])[0]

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
            "bytes": Room(self._folder).taken().total() if self._folder.root.exists() else 0,
        }

    def _described(self, batches: list[Batch]) -> list[Json]:
        names = self._accounts.names(one.owner for one in batches)
        users = self._accounts.users_by_id(names)
        return [
            {
                "id": one.id,
                "user": names[one.owner],
                "status": one.status,
                "created": time_text(one.created_at),
                **shown["request_counts"],
                "likely_end": time_text(shown["expected_end_at"]),
                "paused": shown["paused"],
                "resumes": time_text(shown["resumes_at"]),
                "label": users[one.owner].label if one.owner in users else "",
            }
            for one in batches
            for shown in [one.for_openai()]
        ]
