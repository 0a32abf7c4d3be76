"""Making, changing and revoking keys."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from llm_server.accounts.leaks import BY_OPERATOR, Leaks
from llm_server.accounts.standing import is_usable, standing_of
from llm_server.accounts.users import Users, change_account
from llm_server.accounts.values import (
    Clock,
    clean_name,
    future_time,
    known_tier,
    missing,
    time_text,
)
from llm_server.config.settings import Config, DeclaredKey
from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.events import Json
from llm_server.store.accounts import (
    Accounts,
    Key,
    NameTakenError,
    User,
    has_passed,
    hash_secret,
    id_of_hash,
    new_account_id,
)
from llm_server.store.core import without_none
from llm_server.store.ledger import Ledger

KEY_PREFIX = "sk-llm-"
SHARING_DAYS = 7
RETRY_SECONDS = 86400


def new_key(owner: str, secret: str | None = None, *, now: float) -> tuple[str, Key]:
    secret = secret or KEY_PREFIX + secrets.token_hex(24)
    return secret, Key(hash_secret(secret), owner, int(now), hint=secret[-4:])


def secret_from(seed: str, number: int = 0) -> str:
    return KEY_PREFIX + hash_secret(f"{seed} {number}")[:48]


def describe_key(key: Key, owner: str, *, now: float) -> Json:
    expired = has_passed(key.expires, now)
    return {
        "id": key.id,
        "user": owner,
        "ends_with": key.hint,
        "label": key.label,
        "created": time_text(key.created),
        "expires": time_text(key.expires),
        "status": "revoked" if key.revoked else "expired" if expired else "active",
        "admin": key.admin,
        "limits": key.limits,
        "role": "admin" if key.admin else key.role,
        "people_tier": key.people_tier,
        "in_config": key.declared,
    }


class Repeated(dict[str, Any]):
    """The result of an earlier request, for a retry of it. Nothing was done anew."""


def made_before(accounts: Accounts, secret: str | None, *, now: float) -> Repeated | None:
    """The key with this secret, if an earlier try of the same request has made it."""
    key = accounts.key(id_of_hash(hash_secret(secret))) if secret else None
    if key is None and not (secret and accounts.has_ended(id_of_hash(hash_secret(secret)))):
        return None
    if key is None or not is_usable(key, now=now) or now - key.created > RETRY_SECONDS:
        raise ApiError(409, None, "This Idempotency-Key is spent. Send a new one.")
    return Repeated(key=secret, **describe_key(key, accounts.names([key.user])[key.user], now=now))


class Keys:
    """The operations on keys."""

    def __init__(
        self, accounts: Accounts, ledger: Ledger, config: Config, clock: Clock = time.time
    ) -> None:
        self._clock = clock
        # Recorded as `made_by` on new keys (see leaks.py). It is None on the command line.
        self.maker: str | None = None
        # From the request's Idempotency-Key, so that a retry makes the same keys and invites.
        self.seed: str | None = None
        self._accounts = accounts
        self._ledger = ledger
        self._config = config
        self._leaks = Leaks(accounts, config, clock)

    def seeded_secret(self, number: int = 0) -> str | None:
        return self.seed and secret_from(self.seed, number)

    def listing(self, user: str | None = None) -> list[Json]:
        self._adopt_declared()
        owner = Users(self._accounts, self._config, self._clock).existing(user).id if user else None
        return self._described([key for key in self._accounts.list_keys(owner) if not key.session])

    def of_admins(self) -> list[Key]:
        self._adopt_declared()
        keys = map(self._as_declared, self._accounts.list_keys())
        return [key for key in keys if key.admin and is_usable(key, now=self._clock())]

    def shared(self, networks: int = 3) -> list[Json]:
        """Keys that were used from at least this many networks on one of the last days."""
        keys = [key for key in self._accounts.list_keys() if not (key.revoked or key.session)]
        counts = self._ledger.networks([key.meter for key in keys], SHARING_DAYS)
        seen = {key.id: count for key, count in zip(keys, counts, strict=True)}
        rows = [
            {
                "id": row["id"],
                "user": row["user"],
                "networks_in_a_day": seen[row["id"]],
                "label": row["label"],
                "ends_with": row["ends_with"],
            }
            for row in self._described([key for key in keys if seen[key.id] >= networks])
        ]
        return sorted(rows, key=lambda row: -row["networks_in_a_day"])

    def create(
        self,
        user: str,
        tier: str | None = None,
        label: str = "",
        expires: str | None = None,
        admin: bool = False,
        limits: Json | None = None,
        role: str | None = None,
        front_end: bool = False,
        people_tier: str | None = None,
        only: str | None = None,
    ) -> Json:
        name, tier = clean_name(user), known_tier(tier, self._config)
        if made := made_before(self._accounts, self.seeded_secret(), now=self._clock()):
            owner = self._accounts.named(made["user"])
            return Repeated(made, tier=owner and owner.tier)
        if admin and role not in (None, "admin"):
            raise invalid("role", f"a key cannot be both admin and {role}")
        if only == "existing_user":
            Users(self._accounts, self._config, self._clock).existing(name)
        elif only == "new_user" and self._accounts.named(name):
            raise ApiError(409, "name_taken", f"There is a user '{name}' already.", "user")
        secret, key = new_key("", self.seeded_secret(), now=self._clock())
        end = future_time(expires, "expires", now=self._clock())
        key = replace(key, label=label, expires=end, limits=without_none(limits or {}))
        key = replace(key, admin=True) if admin or role == "admin" else replace(key, role=role)
        key = self._marked(key, front_end or None, people_tier)
        owner = self.add(name, tier, key)
        return {"key": secret, **self.described(key, owner), "tier": owner.tier}

    def described(self, key: Key, owner: User) -> Json:
        """Describes a key, with a notice for each of its limits that is above its tier's."""
        standing = standing_of(owner, self._config, self._clock())
        notices = [
            f"{name} {value:,} has no effect: the tier '{standing.tier_name}' allows {most:,}."
            for name, value in key.limits.items()
            if (most := standing.tier.numbers.get(name)) is not None and value > most
        ]
        return describe_key(key, owner.name, now=self._clock()) | (
            {"notice": " ".join(notices)} if notices else {}
        )

    def adopt(self, declared: DeclaredKey) -> None:
        """Gives a key from the config file a record, so that it can be banned and revoked."""
        name = declared.user
        stored = self._accounts.key(id_of_hash(declared.sha256))
        owner = self._accounts.named(name) if stored and stored.declared else None
        if stored is None or (stored.declared and stored.user != (owner and owner.id)):
            key = stored or Key(declared.sha256, "", int(self._clock()), label="in the config file")
            revoked = key.revoked or self._accounts.has_ended(key.id)
            self.add(name, declared.tier, replace(key, declared=True, revoked=revoked))

    def update(
        self,
        key: str,
        label: str | None = None,
        expires: str | None = None,
        limits: Json | None = None,
        front_end: bool | None = None,
        people_tier: str | None = None,
        by_member: bool = False,
    ) -> Json:
        def edit(found: Key) -> list[Key]:
            return [
                replace(
                    self._marked(found, front_end, people_tier),
                    label=found.label if label is None else label,
                    expires=found.expires
                    if expires is None
                    else future_time(expires, "expires", now=self._clock()),
                    limits=without_none({**found.limits, **(limits or {})}),
                    own=found.own and (by_member or not limits),
                )
            ]

        return self._change(key, edit)

    def revoke(self, key: str, leaked: bool = False, keep_sign_in: bool = False) -> Json:
        """With `leaked`, all that was made with it ends too. The key may be revoked already."""
        found = self.find(key.strip())
        result = self._change(
            found.id,
            lambda old: [
                replace(old, revoked=True, replaced_by=None if leaked else old.replaced_by)
            ],
        )
        self._accounts.announce(found.user)
        if leaked:
            return result | {"ended": self._leaks.end_all_from(found, keep_sign_in)}
        if made := [f"{row['what']} of {row['user']}" for row in self.made_with(found.id)]:
            command = f"`llm-server keys revoke {found.id} --leaked`"
            result["notice"] = (
                f"These came from it, and go on: {', '.join(made)}. {command} ends them."
            )
        return result

    def rotate(
        self,
        key: str,
        secret: str | None = None,
        leaked: bool = False,
        latest_end: int | None = None,
        keep_sign_in: bool = False,
    ) -> Json:
        """Revokes a key, and returns a new one with the same settings and usage counters.

        If the old key has expired, the new one gets the same lifetime again (at least a day), but
        ends no later than `latest_end`. With `leaked`, all keys and sign-in links that were made
        with the old key are ended too, but for its own user's sign-in if `keep_sign_in` is set.
        """
        now = self._clock()
        if made := made_before(self._accounts, self.seeded_secret(), now=now):
            return made
        secret, fresh = new_key("", secret or self.seeded_secret(), now=now)

        def edit(old: Key) -> list[Key]:
            if old.revoked:
                raise invalid("key", "this key is revoked; create a new one")
            if old.session:
                raise invalid("key", "a sign-in is no key; make one on the member's page")
            if old.declared:
                raise invalid(
                    "key", "this key is in the config file; the operator changes it there"
                )
            new = replace(
                old, hash=fresh.hash, hint=fresh.hint, created=fresh.created, lineage=old.meter
            )
            new = replace(new, rotated_by=self.maker)
            if self.maker not in (None, old.meter) or leaked:
                new = replace(new, made_by=self.maker or BY_OPERATOR)
            if old.expires and has_passed(old.expires, now):
                end = fresh.created + max(old.expires - old.created, 86400)
                new = replace(new, expires=min(end, latest_end or end))
            return [new, replace(old, revoked=True, replaced_by=None if leaked else new.id)]

        found = self.find(key.strip())
        if leaked and found.revoked:  # perhaps by a thief, who has replaced it
            notice = "This key was revoked already, so it gets no successor. Create a new one."
            return self.revoke(found.id, leaked, keep_sign_in) | {"notice": notice}
        result = {"key": secret, **self._change(found.id, edit)}
        if leaked:
            result["ended"] = self._leaks.end_all_from(found, keep_sign_in, but=fresh.id)
        return result

    def made_with(self, key: str) -> list[Json]:
        """What `rotate` would end if this key has leaked."""
        return self._leaks.described(self.find(key.strip()))

    def descendants(self, key: str) -> list[Key]:
        return self._leaks.what_came_from(self.find(key.strip()))[0]

    def add(self, name: str, tier: str | None, key: Key, group: str | None = None) -> User:
        """Stores a key for the user `name`, and creates that user if they do not exist."""

        def change(before: User | None) -> tuple[User, Sequence[Key]]:
            if known and not before:
                raise missing(f"user '{name}'")
            user = before or User(name, self._config.default_tier, int(self._clock()), id=owner)
            if user.front_end:
                raise invalid(
                    "user", f"'{name}' is a person behind a front end, who can have no key"
                )
            user = replace(user, tier=tier, passing_tier=None, tier_is_set=True) if tier else user
            return replace(user, group=group or user.group), [
                replace(key, user=owner, made_by=self.maker)
            ]

        while True:
            known = self._accounts.named(name)
            owner = known.id if known else new_account_id()
            try:
                return change_account(self._accounts, owner, change)
            except NameTakenError:  # unless somebody has just made that user
                if known or not self._accounts.named(name):
                    raise

    def _marked(self, key: Key, front_end: bool | None, people_tier: str | None) -> Key:
        if front_end is False:
            return replace(key, people_tier=None)
        tier = known_tier(people_tier, self._config) or key.people_tier
        return replace(key, people_tier=tier or (self._config.default_tier if front_end else None))

    def _change(self, key_or_id: str, edit: Callable[[Key], list[Key]]) -> Json:
        found = self.find(key_or_id.strip())
        written: list[Key] = []

        def change(owner: User | None) -> tuple[User, Sequence[Key]]:
            current = self._accounts.key(found.id)
            if owner is None or current is None:
                raise missing("such key")
            written[:] = edit(current)
            return owner, written

        owner = change_account(self._accounts, found.user, change)
        return self.described(written[0], owner)

    def find(self, key_or_id: str) -> Key:
        for identifier in (id_of_hash(hash_secret(key_or_id)), key_or_id):
            for declared in self._config.keys.values():
                if id_of_hash(declared.sha256) == identifier:
                    self.adopt(declared)
            if found := self._accounts.key(identifier):
                return found
        raise missing("such key")

    def _adopt_declared(self) -> None:
        for declared in self._config.keys.values():
            self.adopt(declared)

    def _described(self, keys: list[Key]) -> list[Json]:
        names = self._accounts.names(key.user for key in keys)
        keys.sort(key=lambda key: (names[key.user].casefold(), key.created))
        return [
            describe_key(self._as_declared(key), names[key.user], now=self._clock()) for key in keys
        ]

    def _as_declared(self, key: Key) -> Key:
        if declared := self._config.keys.get(key.hash):
            return replace(key, admin=declared.admin, role=declared.role)
        return replace(key, revoked=True) if key.declared else key
