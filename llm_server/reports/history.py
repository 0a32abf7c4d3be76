"""What members got and why they waited, by hour and model."""

from llm_server.accounts.values import Clock, Rows, parse_time, time_text
from llm_server.policy.history import Counts, quantile, under
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json
from llm_server.protocol.words import duration_text
from llm_server.reports.explaining import WAITS
from llm_server.store.accounts import Accounts, User
from llm_server.store.history import KEPT_HOURS, KEPT_USERS, History

_RELATIVE_DAYS = {"today": 0, "yesterday": 1}


class HistoryReport:
    """The operation `history`. Days and hours are in UTC."""

    def __init__(self, history: History, accounts: Accounts, clock: Clock) -> None:
        self._history = history
        self._accounts = accounts
        self._clock = clock

    def rows(
        self,
        days: int | None = None,
        day: str | None = None,
        hour: int | None = None,
        model: str | None = None,
    ) -> Rows:
        first, last = self._hours(days, day, hour)
        found = [
            (number, name, counts)
            for number, by_model in self._history.between(first, last)
            for name, counts in sorted(by_model.items())
            if model in (None, name)
        ]
        users = {user for _, _, counts in found for user, _ in _heaviest(counts)}
        accounts = self._accounts.users_by_id(users)
        rows = Rows(_row(number, name, counts, accounts) for number, name, counts in found)
        if first <= self._history.present_hour() - KEPT_HOURS:
            rows.notices.append(f"The history is kept for {KEPT_HOURS // 24} days.")
        return rows

    def _hours(self, days: int | None, day: str | None, hour: int | None) -> tuple[int, int]:
        present = self._history.present_hour()
        if days and (day or hour is not None):
            raise invalid("days", "give either a number of days, or one day")
        if not day and hour is None:
            return present - 24 * (days or 1) + 1, present
        word = (day or "today").strip().lower()
        if word in _RELATIVE_DAYS:
            midnight = (present // 24 - _RELATIVE_DAYS[word]) * 24
        else:
            midnight = (parse_time(day, "day", now=self._clock()) or 0) // 86400 * 24
        return (midnight, midnight + 23) if hour is None else (midnight + hour, midnight + hour)


def _heaviest(counts: Counts) -> list[tuple[str, float]]:
    return list(under("user_gpu", counts).items())[:KEPT_USERS]


def _row(hour: int, model: str, counts: Counts, accounts: dict[str, User]) -> Json:
    prompt, cached = counts.get("prompt", 0), counts.get("cached", 0)
    in_ram = min(counts.get("ram_hits", 0), cached)
    row = {
        "time": time_text(hour * 3600),
        "model": model,
        "requests": round(counts.get("requests", 0)),
        "idle_requests": round(counts.get("idle_requests", 0)),
        "first_token_seconds": _two_digits(quantile("first_token", counts, 0.5)),
        "first_token_p95_seconds": _two_digits(quantile("first_token", counts, 0.95)),
        "tokens_per_second": _two_digits(quantile("speed", counts, 0.5)),
        "wait_seconds": _rounded(under("wait", counts), 1),
        "prompt_tokens": round(prompt),
        "completion_tokens": round(counts.get("completion", 0)),
        "cached_on_gpu_tokens": round(cached - in_ram),
        "cached_in_ram_tokens": round(in_ram),
        "reread_tokens": round(counts.get("reread", 0)),
        "gpu_seconds": _rounded(under("gpu", counts), 1),
        "refusals": _rounded(under("errors", counts), None),
        "users": [
            {
                "user": accounts[user].name if user in accounts else f"({user})",
                "label": accounts[user].label if user in accounts else "",
                "gpu_seconds": round(seconds, 1),
                "requests": round(counts.get(f"user_requests:{user}", 0)),
            }
            for user, seconds in _heaviest(counts)
        ],
    }
    return row | {"summary": _summary(row)}


def _summary(row: Json) -> str:
    """Why the hour was as it was."""
    waits, gpu, said = row["wait_seconds"], sum(row["gpu_seconds"].values()), []
    requests = row["requests"] + sum(row["refusals"].values())
    if sum(waits.values()) >= max(requests, 1) / 10:
        cause = WAITS.get(next(iter(waits)), "other things")
        each = sum(waits.values()) / max(requests, 1)
        said.append(f"Requests waited {each:.1f} s on average, mostly for {cause}.")
    else:
        said.append("Hardly any request waited.")
    read = row["prompt_tokens"] - row["cached_on_gpu_tokens"] - row["cached_in_ram_tokens"]
    if row["reread_tokens"] > read / 10:
        part = row["reread_tokens"] / max(read, 1)
        said.append(f"{part:.0%} of what was read had been read before, and had left the cache.")
    if gpu and row["users"]:
        top = row["users"][0]
        part = min(top["gpu_seconds"] / gpu, 1)
        name = top["label"] or top["user"]
        said.append(f"The work took {duration_text(gpu)} of GPU time, {part:.0%} of it for {name}.")
    if row["refusals"]:
        outcome, count = next(iter(row["refusals"].items()))
        said.append(f"Refused or failed with `{outcome}`: {count:,}.")
    return " ".join(said)


def _two_digits(value: float | None) -> float | None:
    return value and float(f"{value:.2g}")


def _rounded(counts: Counts, digits: int | None) -> dict[str, float]:
    return {name: round(amount, digits) for name, amount in counts.items()}
