"""How the service has been doing: load, waits and refusals over time, and who is being refused."""

from itertools import pairwise

from llm_server.accounts.users import receipt_scopes
from llm_server.policy.dialects import DIALECTS
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts, User
from llm_server.store.ledger import Ledger

POINTS = 60
LISTED_USERS = 10

_SERVED = ("ok", "aborted")
_FAILED = ("engine_error", "engine_unavailable", "internal_error", "store_unavailable")
_TOTALS = ("served", "refused", "failed", "tokens", "waits", "wait_seconds")


def take_sample(ledger: Ledger, *, now: float) -> Json:
    """The totals since the store was made."""
    totals, routes = dict.fromkeys(_TOTALS, 0.0), {dialect.path for dialect in DIALECTS}
    for sample, value in ledger.counts().items():
        metric, *labels = sample.split("\t")
        if metric == "requests" and labels[0] in routes:
            kind = (
                "served"
                if labels[1] in _SERVED
                else "failed"
                if labels[1] in _FAILED
                else "refused"
            )
            totals[kind] += value
        elif metric == "tokens":
            totals["tokens"] += value
        elif metric == "queue_wait_seconds":
            totals["wait_seconds" if labels == ["sum"] else "waits"] += value
    return {"time": int(now), **totals}


def keep_history(ledger: Ledger, *, now: float) -> None:
    if ledger.history_is_due():
        ledger.add_history(take_sample(ledger, now=now))


def overview(ledger: Ledger, accounts: Accounts, hours: int = 1, *, now: float) -> Json:
    step = hours * 3600 // POINTS
    samples = [*ledger.history(hours * 60), take_sample(ledger, now=now)]
    first = samples[-1]["time"] // step - POINTS + 1
    points = [{"time": (first + at) * step, **dict.fromkeys(_TOTALS, 0)} for at in range(POINTS)]
    for before, after in pairwise(samples):
        # What happened between two samples is spread evenly over that time.
        span = range(before["time"], max(after["time"], before["time"] + 1))
        for at in range(max(span[0] // step, first), min(span[-1] // step + 1, first + POINTS)):
            share = (min(span.stop, (at + 1) * step) - max(span.start, at * step)) / len(span)
            for name in _TOTALS:
                points[at - first][name] += share * max(0, after[name] - before[name])
    refused = ledger.most_refused(LISTED_USERS).most_common(LISTED_USERS)
    names, users = accounts.names(dict(refused)), accounts.users_by_id(dict(refused))
    return {
        "step_seconds": step,
        "points": points,
        "refused": [
            {
                "user": names[user],
                "label": users[user].label if user in users else "",
                "refused": count,
                "cause": _last_cause(ledger, accounts, users.get(user), user),
            }
            for user, count in refused
        ],
    }


def _last_cause(ledger: Ledger, accounts: Accounts, user: User | None, fallback: str) -> str | None:
    scopes = receipt_scopes(accounts, user) if user else [fallback]
    refusals = [one for scope in scopes for one in ledger.receipts(scope) if "cause" in one]
    return max(refusals, key=lambda one: one["time"])["cause"] if refusals else None
