"""Sums and sorts usage of any size. SQLite does it in a temporary file, so memory stays bounded."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice

from llm_server.accounts.users import Users
from llm_server.config.settings import Config
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts
from llm_server.store.ledger import MEASURES, Ledger, UsageRow

_GROUPS = ("day", "user", "model", "key")
_BATCH = 500


class UsageReport:
    """Requests and tokens, summed by day, user, model or key."""

    def __init__(self, accounts: Accounts, ledger: Ledger, config: Config) -> None:
        self._accounts = accounts
        self._ledger = ledger
        self._config = config

    def rows(
        self, days: int = 30, user: str | None = None, by: Sequence[str] = ("day", "user", "model")
    ) -> Iterator[Json]:
        owner = Users(self._accounts, self._config).existing(user).id if user else None
        return summed(self._ledger.usage(days, owner), by, self._accounts)


def summed(rows: Iterable[UsageRow], by: Sequence[str], accounts: Accounts) -> Iterator[Json]:
    """Reads all rows now, so that a failure comes before the first result."""
    by = [name for name in dict.fromkeys(by) if name in _GROUPS]
    group = ", ".join(["everything", *by])
    adding = ", ".join(f"{name} = {name} + excluded.{name}" for name in MEASURES)
    places = ", ".join("?" * (len(by) + len(MEASURES)))
    database, names, rows = sqlite3.connect(""), dict[str, str](), iter(rows)
    database.execute(
        f"CREATE TABLE sums ({group}, {', '.join(MEASURES)}, PRIMARY KEY ({group})) WITHOUT ROWID"
    )
    while batch := list(islice(rows, _BATCH)):
        names |= accounts.names(row.user for row in batch if row.user not in names)
        values = (
            [names[row.user] if name == "user" else getattr(row, name) for name in by]
            + [row.counts.get(name, 0) for name in MEASURES]
            for row in batch
        )
        statement = (
            f"INSERT INTO sums VALUES (0, {places}) ON CONFLICT ({group}) DO UPDATE SET {adding}"
        )
        database.executemany(statement, values)

    def results() -> Iterator[Json]:
        with closing(database):
            for _, *values in database.execute(f"SELECT * FROM sums ORDER BY {group}"):
                yield dict(zip([*by, *MEASURES], values, strict=True))

    return results()
