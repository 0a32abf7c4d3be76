"""All about one member, or one request: for "why is it slow for me?", and for abuse reports."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from statistics import median

import orjson

from llm_server.accounts.keys import Keys
from llm_server.accounts.standing import access_end, standing_of
from llm_server.accounts.users import (
    Users,
    describe_boosts,
    describe_user,
    scope_of_person,
    set_tier_of,
)
from llm_server.accounts.values import Clock, missing, time_text
from llm_server.config.settings import Config
from llm_server.policy.validation import pick
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json
from llm_server.reports.request_ids import request_id_in, tagged
from llm_server.reports.usage import rows_of
from llm_server.store.accounts import Accounts, User
from llm_server.store.core import DAY_SECONDS, Store
from llm_server.store.ledger import Ledger, day_text, sum_counts, usage_rows
from llm_server.store.queue import Queue, Scope

USAGE_DAYS = 30
SLOW_MILLISECONDS = 1000

_ALLOWANCES = {
    "requests": "requests_per_minute",
    "tokens": "tokens_per_minute",
    "day": "tokens_per_day",
    "week": "tokens_per_week",
    "month": "tokens_per_month",
    "idle_day": "idle_tokens_per_day",
    "audio_day": "audio_seconds_per_day",
}
_WAITS = {
    "own_limit": "their own limit of requests at once",
    "turn": "their turn among the other members",
    "slots": "a free slot",
    "memory": "room in the engine's cache",
    "cache": "their conversation's turn to be cached",
    "prompt_lane": "other long prompts to be read",
    "engine": "an engine that was full",
    "loading": "the model to load",
}


def remaining(state: Json) -> Json:
    """Converts the result of `Queue.allowance` to what is left of each limit, by its name."""
    return {
        _ALLOWANCES[name]: {
            "limit": limit,
            "remaining": left,
            "resets_in_seconds": math.ceil(ms / 1000),
        }
        for name, (limit, left, ms) in state["left"].items()
    }


def explain_recent(receipts: Sequence[Json]) -> list[str]:
    """What has made their last requests slow, or fail."""
    if not receipts:
        return ["They have sent no request in the last week."]
    said, of = [], f"of their last {(count := _count(receipts))} request{'s' * (count != 1)}"
    if waited := [one for one in receipts if one["queued_ms"] >= SLOW_MILLISECONDS]:
        by_cause = Counter[str]()
        for one in waited:
            by_cause[one.get("waited_for", "turn")] += one["queued_ms"]
        cause = by_cause.most_common(1)[0][0]
        longest = max(one["queued_ms"] for one in waited) / 1000
        said.append(
            f"{len(waited)} {of} waited, up to {longest:.0f} s, mostly for {_WAITS[cause]}."
        )
    else:
        said.append(f"None {of} waited in the queue for a second.")
    if idle := sum(bool(one.get("idle_lane")) for one in receipts):
        said.append(f"{idle} ran in the idle lane, which waits for everyone else.")
    if speeds := [one["tokens_per_second"] for one in receipts if one.get("tokens_per_second")]:
        prompt = median(one["prompt_tokens"] for one in receipts if "prompt_tokens" in one)
        said.append(
            f"Usually {prompt:,.0f} prompt tokens, and {median(speeds):,.0f} tokens a second."
        )
    if failed := [one for one in receipts if "cause" in one]:
        said.append(f"{_count(failed)} were refused or failed; the latest: {failed[0]['cause']}")
    return said


def _count(receipts: Sequence[Json]) -> int:
    """Counts the requests behind these receipts. One receipt can stand for many equal refusals."""
    return sum(1 + one.get("repeats", 0) for one in receipts)


class Profiles:
    """The operations that show a member, a group or a request."""

    def __init__(
        self, store: Store, queue: Queue, config: Config, clock: Clock = time.time
    ) -> None:
        self._clock = clock
        self._store = store
        self._accounts = Accounts(store)
        self._ledger = Ledger(store)
        self._queue = queue
        self._config = config

    def usage(
        self,
        user: str,
        meter: str,
        limits: Mapping[str, int],
        key_limits: Mapping[str, int] | None,
        scopes: Sequence[Scope],
        person: User | None = None,
    ) -> Json:
        """Reports what is left of the user's tightest limits, and what they have used.

        With `person`, the usage figures cover only that person behind the front end.
        """
        state = self._queue.allowance(user, meter, limits, key_limits, scopes)
        today = day_text(state["today"])
        todays = sorted(usage_rows(today, user, state["usage"]), key=lambda row: row.model)
        # Earlier days no longer change, so they can be read at another moment.
        recorded = list(self._ledger.usage(USAGE_DAYS, user))
        rows = [row for row in recorded if row.day < today] + todays
        account = person or self._accounts.user(user)[0]
        if account and (person or account.front_ends):
            first = state["today"] - USAGE_DAYS + 1
            rows = sorted(
                rows_of(self._ledger, account, first, state["today"]),
                key=lambda row: (row.day, row.model),
            )
            todays = [row for row in rows if row.day == today]
        else:  # seconds of speech are booked only in the detailed rows
            by_model = {row.model: row for row in todays}
            for row in recorded:
                seconds = row.counts.get("audio_seconds") if row.day == today else None
                if seconds and (shown := by_model.get(row.model)):
                    shown.counts["audio_seconds"] = shown.counts.get("audio_seconds", 0) + seconds
        tightest: dict[str, int] = {}
        for numbers in (limits, key_limits or {}, *(scope.limits for scope in scopes)):
            tightest |= {name: min(one, tightest.get(name, one)) for name, one in numbers.items()}
        groups = [scope.id.removeprefix("group:") for scope in scopes if scope.kind == "group"]
        return {
            "limits": tightest,
            "remaining": remaining(state),
            "running": state["running"],
            "waiting": state["waiting"],
            "today": {"day": today, **sum_counts(todays)},
            "today_by_model": [
                {"model": model, **sum_counts(group)}
                for model, group in groupby(todays, lambda row: row.model)
            ],
            "days": [
                {"day": day, **sum_counts(group)}
                for day, group in groupby(rows, lambda row: row.day)
            ],
            "recent": list(map(orjson.loads, state["receipts"])),
            **({"group_budget": self._budget(groups[0])} if groups else {}),
        }

    def member(self, user: str) -> Json:
        users, config = Users(self._accounts, self._config, self._clock), self._config
        found = users.existing(user)
        set_tier = set_tier_of(config, found)
        standing, identity = standing_of(found, config, self._clock(), set_tier), found.identity
        usage = self.usage(found.id, "", standing.tier.numbers, None, standing.scopes)
        if scope := scope_of_person(found):
            usage |= self.usage(scope, "", standing.tier.numbers, None, standing.scopes, found)
        keys = Keys(self._accounts, self._ledger, config, self._clock).listing(user)
        has_people = found.front_ends or any(key["people_tier"] for key in keys)
        others = self._accounts.users() if has_people else []
        invite = self._accounts.invite(found.invite) if found.invite else None
        return {
            **describe_user(found, config, now=self._clock()),
            "tier": standing.tier_name,
            "usual_tier": set_tier or found.tier,
            "tier_limits": config.tiers[standing.tier_name].numbers,
            "boosts": describe_boosts(found, now=self._clock()),
            "subject": identity and identity.subject,
            "confirmed": identity and time_text(identity.checked),
            "access_until": identity and (time_text(access_end(identity, config)) or "ended"),
            "invite_label": invite and invite.label,
            "invite_is_open": bool(users.open_invite(found)),
            "keys": keys,
            "people": sum(found.id in (one.front_end, one.joined_to) for one in others),
            "summary": explain_recent(usage["recent"]),
            **usage,
        }

    def spent_by_key(self, user: str) -> dict[str, Json]:
        """Each key's tokens, today and in the last days, with those of the keys it replaced."""
        today, spent = (
            day_text(int(self._clock() // DAY_SECONDS)),
            defaultdict[str, Counter[str]](Counter),
        )
        for row in self._ledger.usage(USAGE_DAYS, user):
            tokens = row.counts.get("prompt_tokens", 0) + row.counts.get("completion_tokens", 0)
            spent[row.key].update(today=tokens * (row.day == today), last_30_days=tokens)
        blank = {"today": 0, "last_30_days": 0}
        return {key.id: blank | spent[key.meter] for key in self._accounts.list_keys(user)}

    def groups(self) -> list[Json]:
        members = Counter(user.group for user in self._accounts.users())
        return [self._budget(name) | {"members": members[name]} for name in self._config.groups]

    def request(self, request: str) -> Json:
        if not (wanted := request_id_in(request)):
            raise invalid("request", "a request's id has 24 hex digits, as in X-Request-Id")
        secret = self._store.disguise("request ids").encode()
        members = ((one.id, one.created) for one in self._accounts.users())
        for user, created in chain(members, ((one, 0) for one in self._ledger.anonymous_users())):
            is_certain = tagged(wanted, user, secret, created) == wanted
            if not is_certain and tagged(wanted, user, secret) != wanted:
                continue
            found = {"id": wanted, "user": self._accounts.names([user])[user]}
            # Tickets come first: a request that ends meanwhile has its receipt by then.
            for ticket in self._queue.all_tickets():
                if ticket["id"] == wanted:
                    state = "running" if "engine" in ticket else "waiting"
                    return found | {
                        "outcome": state,
                        **pick(ticket, "model", "seconds", "waited_for"),
                    }
            for receipt in self._ledger.receipts(user):
                if receipt["id"] == wanted:
                    return found | receipt | {"time": time_text(receipt["time"])}
            doubt = (
                " An earlier release gave this id, so it may be of an earlier user of this name."
            )
            notice = (
                f"Its receipt is no longer kept. The log has its line.{doubt * (not is_certain)}"
            )
            return found | {"notice": notice}
        raise missing("request with this id, by a user who still exists")

    def _budget(self, group: str) -> Json:
        state = self._queue.allowance(f"group:{group}", "", {}, None, [self._scope(group)])
        return {"group": group, "remaining": remaining(state)}

    def _scope(self, group: str) -> Scope:
        return Scope(f"group:{group}", "group", self._config.groups[group].numbers)
