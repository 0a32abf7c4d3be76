"""Sums and sorts usage of any size. SQLite does it in a temporary file, so memory stays bounded."""

import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from datetime import date, datetime, timedelta
from itertools import chain, islice

from llm_server.accounts.users import Users
from llm_server.accounts.values import Clock, name_of, parse_time
from llm_server.config.settings import Config
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json
from llm_server.reports.tables import csv_pieces
from llm_server.store.accounts import Accounts, User
from llm_server.store.core import DAY_SECONDS
from llm_server.store.ledger import (
    HOURLY_USAGE_DAYS,
    MEASURES,
    MILLIONTHS,
    Ledger,
    UsageRow,
    day_text,
)

COLUMNS = ("day", "month", "hour", "user", "person", "group", "tier", "model", "engine", "key")
_RARE = ("audio_seconds", "money")  # a report has these columns only if it has such use
_SUMMED = (*MEASURES, *_RARE)
_BATCH = 500
_OTHERS = "others"  # the person that books.lua books the rest under


class Report(Iterator[Json]):
    """Rows that come one by one, with remarks on all of them."""

    def __init__(self, rows: Iterator[Json], columns: list[str], notices: list[str]) -> None:
        self.columns = columns
        self.period = "", ""  # its first and last day
        self._rows = rows
        self.notices = notices

    def __next__(self) -> Json:
        return next(self._rows)

    def as_csv(self) -> Iterator[str]:
        """Each row names the period, since a file soon loses its name."""
        period = dict(zip(("from", "to"), self.period, strict=True))
        return csv_pieces((row | period for row in self), [*self.columns, *period])


def rows_of(
    ledger: Ledger, user: User, first: int, last: int, by_hour: bool = False
) -> Iterator[UsageRow]:
    """Returns a user's usage rows for these days, including their use through front ends.

    That use is recorded under the front end's account, with this user as the row's `person`.
    """
    through = (
        ledger.usage_between(first, last, one, by_hour)
        for one in (user.front_end, *user.front_ends)
        if one
    )
    own = (row for row in chain.from_iterable(through) if row.person == user.id)
    return chain(ledger.usage_between(first, last, user.id, by_hour), own)


class UsageReport:
    """Requests and tokens in a range of days, summed by any of COLUMNS."""

    def __init__(
        self, accounts: Accounts, ledger: Ledger, config: Config, clock: Clock = time.time
    ) -> None:
        self._accounts = accounts
        self._ledger = ledger
        self._config = config
        self._clock = clock

    def rows(
        self,
        days: int | None = None,
        user: str | None = None,
        by: Sequence[str] = ("day", "user", "model"),
        month: str | None = None,
        first_day: str | None = None,
        last_day: str | None = None,
    ) -> Report:
        if (month and (days or first_day or last_day)) or (days and first_day):
            raise invalid(
                "month" if month else "days", "give only one of days, a month and a range"
            )
        today = int(self._clock() // DAY_SECONDS)
        last = self._day(last_day, "last_day") if last_day else today
        first = self._day(first_day, "first_day") if first_day else last - (days or 30) + 1
        if month:
            first, last = _days_of(month)
        if first > last:
            raise invalid("first_day", "the first day comes after the last")
        first, last = max(first, 0), min(last, today + 1)
        rows = self._ledger.usage_between(first, last, by_hour="hour" in by)
        if user:
            found = Users(self._accounts, self._config).existing(user)
            rows = rows_of(self._ledger, found, first, last, "hour" in by)
        report = summed(rows, by, self._accounts)
        report.period = day_text(first), day_text(min(last, today))
        if "hour" in by and first <= today - HOURLY_USAGE_DAYS:
            report.notices.append(f"Usage by hour is kept for {HOURLY_USAGE_DAYS} days.")
        return report

    def _day(self, text: str, field: str) -> int:
        return (parse_time(text, field, now=self._clock()) or 0) // DAY_SECONDS


def _days_of(month: str) -> tuple[int, int]:
    try:
        start = datetime.strptime(month, "%Y-%m").date()
        following = (start + timedelta(days=31)).replace(day=1)
    except (ValueError, OverflowError):
        raise invalid("month", "write a month as 2030-01") from None
    return (start - date(1970, 1, 1)).days, (following - date(1970, 1, 2)).days


def summed(rows: Iterable[UsageRow], by: Sequence[str], accounts: Accounts) -> Report:
    """Reads all rows now, so that a failure comes before the first result."""
    by = [name for name in dict.fromkeys(by) if name in COLUMNS]
    group = ", ".join(["everything", *(f"by_{name}" for name in by)])
    adding = ", ".join(f"{name} = {name} + excluded.{name}" for name in _SUMMED)
    places = ", ".join("?" * (len(by) + len(_SUMMED)))
    database, users, rows = sqlite3.connect(""), dict[str, User | None](), iter(rows)
    database.execute(
        f"CREATE TABLE sums ({group}, {', '.join(_SUMMED)}, PRIMARY KEY ({group})) WITHOUT ROWID"
    )
    statement = (
        f"INSERT INTO sums VALUES (0, {places}) ON CONFLICT ({group}) DO UPDATE SET {adding}"
    )
    unrecorded_until, found = "", set(MEASURES)
    while batch := list(islice(rows, _BATCH)):
        unknown = {
            one for row in batch for one in (row.user, row.person) if one and one not in users
        }
        users |= dict.fromkeys(unknown) | accounts.users_by_id(unknown)
        values = (
            [_cell(row, name, users) for name in by] + [row.counts.get(name, 0) for name in _SUMMED]
            for row in batch
        )
        database.executemany(statement, values)
        unrecorded_until = max([unrecorded_until, *(row.day for row in batch if row.tier is None)])
        found.update(*(row.counts for row in batch))
    labelled = [name for name in ("person", "key") if name in by]
    labels = {"person": {one.name: one.label for one in users.values() if one}}
    if "key" in by:  # a key's usage goes by the id of the first in its line of replacements
        keys = sorted(accounts.list_keys(), key=lambda key: (not key.revoked, key.created))
        labels["key"] = {key.meter: name_of(key.label, key.hint) for key in keys if not key.session}
    columns = [*by, *(name for name in _SUMMED if name in found)]
    columns += [f"{name}_label" for name in labelled]

    def results() -> Iterator[Json]:
        with closing(database):
            for _, *values in database.execute(f"SELECT * FROM sums ORDER BY {group}"):
                row = dict(zip([*by, *_SUMMED], values, strict=True))
                row["money"] /= MILLIONTHS
                row |= {f"{name}_label": labels[name].get(row[name], "") for name in labelled}
                yield {name: row[name] for name in columns}

    notice = (
        f"Some use up to {unrecorded_until} was booked before groups, tiers and people were. It "
        "goes by each member's present group and tier, and has no person."
    )
    notices = [notice] if unrecorded_until and {"group", "tier", "person"} & set(by) else []
    if _OTHERS in users and "person" in by:
        notices.append(
            "A front end named more people in one day than are booked apart, which is about 4,000. "
            f"The row ({_OTHERS}) has the sum of the rest."
        )
    return Report(results(), columns, notices)


def _cell(row: UsageRow, column: str, users: dict[str, User | None]) -> str:
    if column == "month":
        return row.day[:7]
    if column == "hour":
        return f"{row.day} {row.hour}"
    value, user = getattr(row, column), users[row.user]
    if column in ("user", "person") and value:
        return found.name if (found := users[value]) else f"({value})"
    if column in ("tier", "group") and row.tier is None:
        return (user and getattr(user, column)) or ""
    return str(value)
