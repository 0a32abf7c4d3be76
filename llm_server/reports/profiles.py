"""All about one member, or one request: for "why is it slow for me?", and for abuse reports."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from heapq import merge
from itertools import chain, groupby
from statistics import median

import orjson

from llm_server.accounts.keys import Keys
from llm_server.accounts.standing import access_end, standing_of
from llm_server.accounts.users import (
    Users,
    describe_boosts,
    describe_user,
    receipt_scopes,
    scope_of_person,
    set_tier_of,
)
from llm_server.accounts.values import Clock, Rows, missing, time_text
from llm_server.accounts.who import Who
from llm_server.config.limits import Tier
from llm_server.config.settings import Config
from llm_server.engines import ABILITIES
from llm_server.policy.catalog import Catalog
from llm_server.policy.validation import pick
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json
from llm_server.reports.explaining import WAITS, explained
from llm_server.reports.queue import senders_of
from llm_server.reports.request_ids import request_id_in, tagged
from llm_server.reports.usage import rows_of
from llm_server.store.accounts import Accounts, User
from llm_server.store.core import DAY_SECONDS, Store
from llm_server.store.ledger import (
    MILLIONTHS,
    RECEIPTS_A_PAGE,
    Ledger,
    day_text,
    sum_counts,
    usage_rows,
)
from llm_server.store.queue import Queue, Scope
from llm_server.store.registry import Registry
from llm_server.store.scopes import scopes_of_model, scopes_on_model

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
    "requests_day": "requests_per_day",
    "money": "money_per_month",
}


def remaining(state: Json) -> Json:
    """Converts the result of `Queue.allowance` to what is left of each limit, by its name."""
    found = {}
    for name, (limit, left, milliseconds) in state["left"].items():
        if name == "money":
            limit, left = limit / MILLIONTHS, left / MILLIONTHS
        reset = math.ceil(milliseconds / 1000)
        found[_ALLOWANCES[name]] = {"limit": limit, "remaining": left, "resets_in_seconds": reset}
    return found


def explain_recent(receipts: Sequence[Json]) -> list[str]:
    """What has made their last requests slow, or fail."""
    if not receipts:
        return ["They have sent no request in the last week, other than lines of batches."]
    said, of = [], f"of their last {(count := _count(receipts))} request{'s' * (count != 1)}"
    if waited := [one for one in receipts if one["queued_ms"] >= SLOW_MILLISECONDS]:
        by_cause = Counter[str]()
        for one in waited:
            by_cause[one.get("waited_for", "turn")] += one["queued_ms"]
        cause = by_cause.most_common(1)[0][0]
        longest = max(one["queued_ms"] for one in waited) / 1000
        said.append(f"{len(waited)} {of} waited, up to {longest:.0f} s, mostly for {WAITS[cause]}.")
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
        said.append(f"Refused or failed: {_count(failed)}. The latest: {failed[0]['cause']}")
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
        groups = [scope for scope in scopes if scope.kind == "group"]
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
            "recent": [explained(orjson.loads(one)) for one in state["receipts"]],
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
        others = list(self._accounts.users()) if has_people else []
        if found.front_ends:
            usage |= self._load_of(found) | {"recent": self.receipts_of(user)}
        behind = self._accounts.names([found.front_end]) if found.front_end else {}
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
            "front_end": behind.get(found.front_end or ""),
            "former_names": found.all_names[1:],
            "joined": [
                {"user": one.name, "label": one.label}
                for one in others
                if one.joined_to == found.id
            ],
            "summary": explain_recent(usage["recent"]),
            "per_model": self._left_by_model(found, standing.tier),
            **usage,
        }

    def receipts(
        self, scopes: Sequence[str], offset: int = 0, limit: int = RECEIPTS_A_PAGE
    ) -> Rows:
        """One page of those that are kept under these ids, the newest first."""
        if len(scopes) == 1:
            page = self._ledger.receipts(scopes[0], offset, limit)
        else:
            lists = (self._ledger.receipts(scope, 0, offset + limit) for scope in scopes)
            page = list(merge(*lists, key=lambda one: -one["time"]))[offset : offset + limit]
        return Rows(map(explained, page), sum(map(self._ledger.count_receipts, scopes)))

    def receipts_of(self, user: str, offset: int = 0, limit: int = RECEIPTS_A_PAGE) -> Rows:
        found = Users(self._accounts, self._config, self._clock).existing(user)
        return self.receipts(receipt_scopes(self._accounts, found), offset, limit)

    def _left_by_model(self, user: User, tier: Tier) -> Json:
        """For each model that has limits or a budget of its own."""
        catalog = Catalog(self._config, Registry(self._queue).read()[0], ABILITIES)
        payer, left = user.front_end or user.id, {}
        sender = scope_of_person(user) or user.id
        named = filter(None, (catalog.find(name, [tier]) for name in catalog.names()))
        for model in {one.id: one for one in named}.values():  # once, however many aliases it has
            own = scopes_on_model(model, tier, user.id, sender, is_payer=payer == user.id)
            if scopes := [one for one in (*own, *scopes_of_model(model, user.id)) if one.limits]:
                left[model.id] = self.left_on_model(payer, scopes)
        return left

    def left_on_model(self, user: str, scopes: Sequence[Scope]) -> Json:
        """What is left of the limits that one model has of its own."""
        return remaining(self._queue.allowance(user, "", {}, None, scopes))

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
        return [
            self._budget(Scope(f"group:{name}", "group", group.numbers))
            | {"members": members[name]}
            for name, group in self._config.groups.items()
        ]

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
                        **self._person(*senders_of(ticket)),
                        **pick(ticket, "model", "seconds", "waited_for"),
                    }
            if receipt := self._ledger.find_receipt(user, wanted):
                person = self._person(user, None, receipt.get("person"))
                return found | explained(receipt) | person | {"time": time_text(receipt["time"])}
            doubt = (
                " An earlier release gave this id, so it may be of an earlier user of this name."
            )
            notice = (
                f"Its receipt is no longer kept. The log has its line.{doubt * (not is_certain)}"
            )
            return found | {"notice": notice}
        raise missing("request with this id, by a user who still exists")

    def _load_of(self, user: User) -> Json:
        """With what they send through front ends."""
        own = [one for one in self._queue.all_tickets() if user.id in senders_of(one)]
        running = sum("engine" in ticket for ticket in own)
        return {"running": running, "waiting": len(own) - running}

    def _person(self, user: str, account: str | None, named: str | None = None) -> Json:
        """Who sent a request through this front end: by their account, or as it named them."""
        front_end = self._accounts.user(user)[0]
        if named and front_end:
            actor = Who.behind(user, named).sender.removeprefix("person:")
            plain = self._accounts.named(f"{front_end.first_name or front_end.name}/{named}")
            account = plain.id if plain and plain.front_end == user else actor
        found = self._accounts.users_by_id([account]).get(account) if account else None
        return {"person": found.name, "label": found.label} if found else {}

    def _budget(self, group: Scope) -> Json:
        state = self._queue.allowance(group.id, "", {}, None, [group])
        return {"group": group.id.removeprefix("group:"), "remaining": remaining(state)}
