"""The history by hour and model. policy/history.py names its counts."""

from collections import defaultdict
from collections.abc import Iterator

import orjson
import zstandard

from llm_server.policy.history import Counts, active_minutes, total, under
from llm_server.store.core import Store, as_dict

KEPT_HOURS = 90 * 24
KEPT_USERS = 10  # of each model's hour, the heaviest
KEPT_MODELS = 32  # of each hour, the busiest

Hour = dict[str, dict[str, float]]  # the counts, by model


def field_of(count: str, model: str) -> str:
    return f"{count}\t{model}"


class History:
    """Reads the hours, and packs those that are over. They are counted from 1970, in UTC."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._prefix = store.prefix

    def present_hour(self) -> int:
        return int(self._store.call("TIME")[0]) // 3600

    def between(self, first: int, last: int) -> Iterator[tuple[int, Hour]]:
        """Those in which anything happened."""
        hours = range(first, last + 1)
        # Open hours are read first. One that is packed meanwhile is then found as a packed one.
        unpacked = {hour: self._open(hour) for hour in self._open_hours() if hour in hours}
        packed = self._store.call_all(("HGET", f"{self._prefix}hours", hour) for hour in hours)
        for hour, text in zip(hours, packed, strict=True):
            if found := orjson.loads(zstandard.decompress(text)) if text else unpacked.get(hour):
                yield hour, found

    def pack(self, present: int | None = None) -> None:
        """Any process may call this at any time: Redis's clock decides which hour is written to."""
        present = present or self.present_hour()
        for hour in self._open_hours():
            if hour < present:
                if counts := self._open(hour):
                    packed = zstandard.compress(orjson.dumps(_in_short(counts)))
                    self._store.call("HSETNX", f"{self._prefix}hours", hour, packed)
                self._store.call("UNLINK", f"{self._prefix}hour:{hour}")
                self._store.call("SREM", f"{self._prefix}open_hours", hour)
                self._drop_before(present - KEPT_HOURS)

    def note_ram_hits(self, engine_id: str, model: str, total: int) -> None:
        arguments = {"engine": engine_id, "field": field_of("ram_hits", model), "total": total}
        self._store.run("note_ram_hits", arguments)

    def _open_hours(self) -> list[int]:
        return sorted(map(int, self._store.call("SMEMBERS", f"{self._prefix}open_hours")))

    def _open(self, hour: int) -> Hour:
        models = defaultdict[str, dict[str, float]](dict)
        fields = as_dict(self._store.call("HGETALL", f"{self._prefix}hour:{hour}"))
        for field, amount in fields.items():
            count, _, model = field.partition("\t")
            models[model][count] = float(amount)
        return models

    def _drop_before(self, hour: int) -> None:
        key = f"{self._prefix}hours"
        if old := [one for one in self._store.call("HKEYS", key) if int(one) < hour]:
            self._store.call("HDEL", key, *old)


def _in_short(hour: Hour) -> Hour:
    busiest = sorted(hour, key=lambda model: -total("gpu", hour[model]))[:KEPT_MODELS]
    return {model: _with_heaviest_users(hour[model]) for model in busiest}


def _with_heaviest_users(counts: Counts) -> dict[str, float]:
    kept = list(under("user_gpu", counts))[:KEPT_USERS]
    return {"minutes": active_minutes(counts)} | {
        name: round(amount, 2)
        for name, amount in counts.items()
        if not name.startswith("minute:")
        if not name.startswith("user_") or name.partition(":")[2] in kept
    }
