"""What has happened: usage, receipts, networks seen, the audit trail and metrics.

A user's day of usage is in up to three hashes. Their fields are:

    plain      MEASURE KEY MODEL
    detailed   MEASURE@ENGINE KEY MODEL<tab>TIER<tab>GROUP<tab>PERSON; in format 1, with no @ENGINE
    hourly     the same, with MEASURE@ENGINE@HOUR
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date, timedelta
from itertools import count, takewhile, tee

import orjson

from llm_server.protocol.events import Json, new_id
from llm_server.store.core import Store, as_dict
from llm_server.telemetry.counters import HOURLY

MEASURES = ("requests", "prompt_tokens", "completion_tokens", "cached_tokens", "charged_tokens")
AUDIT_ENTRIES = 1_000_000  # entries go by their age; this only keeps Redis from filling up
AUDIT_DAYS = 400
LONGEST_PERIOD_DAYS = 31
HISTORY_MINUTES = 24 * 60
HOURLY_USAGE_DAYS = 31
RECEIPTS_A_PAGE = 50
MILLIONTHS = 10**6  # money is counted in these


@dataclass(frozen=True)
class UsageRow:
    """The counts of one key on one model in one day."""

    day: str
    user: str
    key: str
    model: str
    counts: dict[str, int]
    tier: str | None = None  # None for use from before these three were recorded
    group: str = ""
    person: str = ""  # the id of the account of a front end's person
    engine: str = ""
    hour: str = ""  # of its day, such as "15:00"


def details_of(tier: str, group: str | None, person: str = "") -> str:
    """What a request is booked under, beside its key and model."""
    return f"{tier}\t{group or ''}\t{person}"


def person_in(details: str | None) -> str:
    return (details or "").rpartition("\t")[2]


def day_text(day: int) -> str:
    return (date(1970, 1, 1) + timedelta(days=day)).isoformat()


def usage_rows(day: str, user: str, fields: Mapping[str, bytes | str]) -> list[UsageRow]:
    """From the fields of a user's hash for that day."""
    rows: dict[tuple[str, str, str], dict[str, int]] = {}
    for field, amount in fields.items():
        label, key, rest = field.split(" ", 2)
        measure, _, where = label.partition("@")
        rows.setdefault((key, rest, where), {})[measure] = int(amount)
    found = []
    for (key, rest, where), counts in rows.items():
        model, *details = rest.rsplit("\t", 3)
        engine, _, hour = where.partition("@")
        row = UsageRow(day, user, key, model, counts, *details)
        found.append(replace(row, engine=engine, hour=hour and f"{hour:0>2}:00") if where else row)
    return _without_doubles(found)


def _without_doubles(rows: list[UsageRow]) -> list[UsageRow]:
    """Removes double counting from one user's rows for a day.

    Each request is counted in a plain row (key and model) and in a detailed row (also tier, group
    and person). This subtracts the detailed counts from the plain rows, and drops the plain rows
    that become empty.
    """
    plain = {(row.key, row.model): row for row in rows if row.tier is None}
    detailed = [row for row in rows if row.tier is not None]
    for row in detailed:
        totals = plain[row.key, row.model].counts if (row.key, row.model) in plain else {}
        for name in totals:
            totals[name] = max(0, totals[name] - row.counts.get(name, 0))
    return detailed + [row for row in plain.values() if any(row.counts.values())]


def sum_counts(rows: Iterable[UsageRow]) -> dict[str, float]:
    totals: dict[str, float] = dict.fromkeys(MEASURES, 0)
    for row in rows:
        for name, amount in row.counts.items():
            totals[name] = totals.get(name, 0) + amount
    return totals | ({"money": totals["money"] / MILLIONTHS} if "money" in totals else {})


class Ledger:
    """Reads and writes the records of what has happened."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._prefix = store.prefix

    def usage(self, days: int, user: str | None = None) -> Iterator[UsageRow]:
        today = self._store.today()
        return self.usage_between(today - days + 1, today, user)

    def usage_between(
        self, first: int, last: int, user: str | None = None, by_hour: bool = False
    ) -> Iterator[UsageRow]:
        """Day by day. Days are counted from 1970."""
        names: Iterable[str] = (f"{day}:{user}" for day in range(first, last + 1))
        if not user:
            names = takewhile(
                lambda name: int(name.partition(":")[0]) <= last, self.usage_names(first)
            )
        for name, flat in (self._read_hours if by_hour else self.read_usage)(names):
            day, _, owner = name.partition(":")
            yield from usage_rows(day_text(int(day)), owner, as_dict(flat))

    def usage_names(self, first_day: int = 0) -> Iterator[str]:
        """Each "DAY:USER" that has usage. A day at a time, so that Redis is never held long."""
        index = f"{self._prefix}usage_index"
        while head := self._store.call("ZRANGEBYSCORE", index, first_day, "+inf", "LIMIT", 0, 1):
            day = int(head[0].partition(b":")[0])
            yield from map(bytes.decode, self._store.call("ZRANGEBYSCORE", index, day, day))
            first_day = day + 1

    def read_usage(self, names: Iterable[str]) -> Iterator[tuple[str, list[bytes]]]:
        names, again = tee(names)
        hashes = self._store.call_all(
            ("HGETALL", key) for name in again for key in self.usage_keys(name)
        )
        return ((name, next(hashes) + next(hashes)) for name in names)

    def _read_hours(self, names: Iterable[str]) -> Iterator[tuple[str, list[bytes]]]:
        names, again = tee(names)
        keys = (f"{self._prefix}usage_hours:{name}" for name in again)
        return zip(names, self._store.call_all(("HGETALL", key) for key in keys), strict=True)

    def usage_keys(self, name: str) -> tuple[str, str]:
        """The Redis keys of the plain and the detailed usage hash for "DAY:USER"."""
        return f"{self._prefix}usage:{name}", f"{self._prefix}usage_details:{name}"

    def prune_usage(self, keep_days: int) -> None:
        index, last = f"{self._prefix}usage_index", self._store.today() - keep_days
        while names := self._store.call("ZRANGEBYSCORE", index, "-inf", last, "LIMIT", 0, 1000):
            self._store.call(
                "UNLINK", *(key for name in names for key in self.usage_keys(name.decode()))
            )
            self._store.call("ZREM", index, *names)
        self._prune_audit(day_text(self._store.today() - AUDIT_DAYS))
        last = self._store.today() - LONGEST_PERIOD_DAYS
        if old := [one for one in self._store.scan_hash("spending") if int(one.split()[0]) < last]:
            self._store.call("HDEL", f"{self._prefix}spending", *old)

    def receipts(self, user: str, offset: int = 0, limit: int = RECEIPTS_A_PAGE) -> list[Json]:
        """Newest first. `user` may be the scope of a front end's person."""
        key = f"{self._prefix}receipts:{user}"
        return list(map(orjson.loads, self._store.call("LRANGE", key, offset, offset + limit - 1)))

    def count_receipts(self, user: str) -> int:
        return int(self._store.call("LLEN", f"{self._prefix}receipts:{user}"))

    def find_receipt(self, user: str, request_id: str) -> Json | None:
        key, start = f"{self._prefix}receipts:{user}", f'{{"id":"{request_id}"'.encode()
        for offset in count(0, 1000):  # a new receipt moves the others back, so none is skipped
            if not (page := self._store.call("LRANGE", key, offset, offset + 999)):
                break
            if found := [text for text in page if text.startswith(start)]:
                return dict(orjson.loads(found[0]))
        return None

    def networks(self, keys: list[str], days: int) -> list[int]:
        """For each key, the most networks that it was used from on one of the last days."""
        today = self._store.today()
        counts = self._store.call_all(
            ("SCARD", f"{self._prefix}networks:{today - age}:{key}")
            for key in keys
            for age in range(days)
        )
        return [max(next(counts) for _ in range(days)) for _ in keys]

    def add_audit(self, entry: Json) -> None:
        name = f"{self._prefix}audit"
        self._store.call("LPUSH", name, orjson.dumps(entry))
        self._store.call("LTRIM", name, 0, AUDIT_ENTRIES - 1)

    def _prune_audit(self, first_day: str) -> None:
        name = f"{self._prefix}audit"
        while (oldest := self._store.call("LINDEX", name, -1)) and orjson.loads(oldest)[
            "time"
        ] < first_day:
            self._store.call("LREM", name, -1, oldest)

    def audit(self, limit: int, offset: int = 0) -> list[Json]:
        entries = self._store.call("LRANGE", f"{self._prefix}audit", offset, offset + limit - 1)
        return list(map(orjson.loads, entries))

    def audit_size(self) -> int:
        return int(self._store.call("LLEN", f"{self._prefix}audit"))

    def most_refused(self, most: int) -> Counter[str]:
        """Users' refused requests in this hour and the one before."""
        hour, found = int(self._store.call("TIME")[0]) // 3600, Counter[str]()
        for key in (f"{self._prefix}refusals:{one}" for one in (hour - 1, hour)):
            top = as_dict(self._store.call("ZREVRANGE", key, 0, most - 1, "WITHSCORES"))
            found.update({user: int(refused) for user, refused in top.items()})
        return found

    def anonymous_users(self) -> Iterator[str]:
        """The ids of anonymous users, found by their receipts because they have no accounts."""
        for key in self._store.keys_starting("receipts:anonymous-"):
            yield key.removeprefix("receipts:")

    def history_is_due(self) -> bool:
        """True for one process, once a minute."""
        return bool(self._store.call("SET", f"{self._prefix}history_taken", 1, "NX", "EX", 60))

    def add_history(self, sample: Json) -> None:
        self._store.call("LPUSH", f"{self._prefix}history", orjson.dumps(sample))
        self._store.call("LTRIM", f"{self._prefix}history", 0, HISTORY_MINUTES)

    def history(self, minutes: int) -> list[Json]:
        """Oldest first."""
        samples = self._store.call("LRANGE", f"{self._prefix}history", 0, minutes)
        return list(map(orjson.loads, reversed(samples)))

    def add_counts(self, counts: Mapping[str, float], counts_id: str | None = None) -> None:
        """Adds to the metrics, and to the history. Repeating the last `counts_id` adds nothing."""
        arguments: Json = {"counts": {}, "hourly": {}, "id": counts_id or new_id()}
        for sample, amount in counts.items():
            kind = "hourly" if sample.startswith(HOURLY) else "counts"
            arguments[kind][sample.removeprefix(HOURLY)] = amount
        self._store.run("add_counts", arguments)

    def counts(self) -> dict[str, float]:
        return {sample: float(value) for sample, value in self._store.scan_hash("metrics").items()}
