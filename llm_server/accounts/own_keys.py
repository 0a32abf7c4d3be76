"""What members do with their own keys."""

import time
from dataclasses import replace
from functools import cache

from llm_server.accounts.arguments import (
    EXPIRES,
    KEY_LIMITS,
    LABEL,
    Argument,
    flag,
    schema_of,
    text,
)
from llm_server.accounts.keys import Keys, describe_key, new_key
from llm_server.accounts.leaks import maker_id
from llm_server.accounts.standing import is_usable
from llm_server.accounts.users import change_account
from llm_server.accounts.values import Clock, future_time, missing
from llm_server.config.limits import Tier
from llm_server.config.settings import Config
from llm_server.policy.validation import Schema
from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts, Key, User, has_passed
from llm_server.store.core import without_none
from llm_server.store.ledger import Ledger

SHOWN_SECONDS = 30 * 86400  # so long an expired key stays in its owner's list
_NEVER = 2**63


_KEY_ID = Argument("key", text(16, 1), required=True)
_ARGUMENTS = {
    "keys/create": [LABEL, EXPIRES, KEY_LIMITS],
    "keys/update": [_KEY_ID, LABEL, KEY_LIMITS],
    "keys/rotate": [_KEY_ID, flag("leaked"), flag("keep_sign_in")],
    "keys/revoke": [_KEY_ID, flag("leaked"), flag("keep_sign_in")],
}


@cache
def member_schemas() -> dict[str, Json]:
    return {name: schema_of(arguments) for name, arguments in _ARGUMENTS.items()}


def may_manage(key: Key) -> bool:
    """Returns whether this key may create, change and revoke its user's keys.

    A key with limits of its own may not, since the program that holds it could then make a key
    without them. A front end's key may not either.
    """
    return not key.limits and not key.people_tier


def refuse_if_staff(key: Key, config: Config, done: str) -> None:
    """Refuses a key that has a role. `done` names the action, for the error message.

    The member routes can be reached from the internet. Without this check, someone with a leaked
    admin key could replace it there and lock its owner out.
    """
    powers = config.keys.get(key.hash) or key
    if powers.admin or powers.role:
        raise _forbidden(
            f"A key with a role cannot be {done} here. Ask an admin, or use a plain key."
        )


def check_may_link(key: Key, user: User | None, config: Config) -> None:
    """Raises unless this key may link its account to an identity at a sign-in provider.

    A signed-in member can make keys that have no limits and never expire. So a key that has limits
    or an expiry of its own may not link, or it could escape them.
    """
    refuse_if_staff(key, config, "linked to a sign-in")
    if not may_manage(key):
        raise _forbidden("A key with limits of its own cannot link a sign-in.")
    if key.expires and not key.session and key.expires != (user and user.keys_expire):
        raise _forbidden("A key that expires cannot link a sign-in.")


class OwnKeys:
    """The keys of the member who holds `key`."""

    def __init__(
        self,
        accounts: Accounts,
        ledger: Ledger,
        config: Config,
        key: Key,
        tier: Tier,
        clock: Clock = time.time,
    ) -> None:
        self._clock = clock
        self._accounts = accounts
        self._keys = Keys(accounts, ledger, config, clock)
        self._keys.maker = maker_id(key)
        self._config = config
        self._key = key
        self._tier = tier

    def listing(self, name: str) -> list[Json]:
        keys = (
            sorted(self._all(), key=lambda key: key.created)
            if may_manage(self._key)
            else [self._key]
        )
        return [
            describe_key(key, name, now=self._clock())
            | {"in_use": key.id == self._key.id, "may_replace": _is_plain(key)}
            for key in keys
        ]

    def names(self) -> dict[str, Json]:
        """For receipts, which outlast a key that is replaced or revoked."""
        keys = self._accounts.list_keys(self._key.user) if may_manage(self._key) else [self._key]
        return {key.id: {"label": key.label, "ends_with": key.hint} for key in keys}

    def made_with(self, key_id: str) -> list[Json]:
        if key_id != self._key.id and not (
            may_manage(self._key) and any(one.id == key_id for one in self._all())
        ):
            raise missing("such key of yours")
        return self._keys.made_with(key_id)

    def perform(self, name: str, arguments: Json, secret: str | None) -> Json:
        """`secret` is for the new key, if one is made. A retry with it gets the same key."""
        arguments = without_none(arguments)
        Schema(member_schemas()[name]).check(arguments)
        if not may_manage(self._key):
            raise _forbidden(
                "A key with limits of its own cannot manage keys. Use another, or sign in."
            )
        if name == "keys/create":
            return self._create(secret, **arguments)
        found = next((key for key in self._all() if key.id == arguments["key"]), None)
        if found is None:
            raise missing("such key of yours")
        if name == "keys/update":
            return self._update(found, arguments.get("label"), arguments.get("limits", {}))
        if name == "keys/revoke":
            if found.admin:
                raise _forbidden("Revoke an admin key on the admin page.")
            if leaked := arguments.get("leaked") is True:
                refuse_if_staff(found, self._config, "revoked as leaked")
                self._check_lifetime(found)
            return self._keys.revoke(found.id, leaked, arguments.get("keep_sign_in") is True)
        if not (found.own or is_usable(found, now=self._clock())):
            raise _forbidden("The operator gave that key its end. Make a new key instead.")
        if found.own and not is_usable(found, now=self._clock()):
            self._check_count(found.user)
        self._check_lifetime(found)
        return self.rotate(found, secret, arguments)

    def _check_lifetime(self, other: Key) -> None:
        if (self._end() or _NEVER) < (other.expires or _NEVER):
            raise _forbidden("That key lasts longer than the one that you signed in with.")

    def rotate(self, key: Key, secret: str | None, wishes: Json) -> Json:
        leaked, keep_sign_in = (wishes.get(name) is True for name in ("leaked", "keep_sign_in"))
        refuse_if_staff(key, self._config, "replaced")
        return self._keys.rotate(key.id, secret, leaked, self._end(), keep_sign_in)

    def _all(self) -> list[Key]:
        """Returns the member's keys that the present key may see and manage.

        Other keys that have a role, belong to a front end or come from the config file are left
        out. Rotating one would give its powers to the holder of the present key.
        """
        return [
            key
            for key in self._accounts.list_keys(self._key.user)
            if not (
                key.revoked or key.session or has_passed(key.expires, self._clock() - SHOWN_SECONDS)
            )
            if key.id == self._key.id
            or not (key.admin or key.role or key.people_tier or key.declared)
        ]

    def _end(self) -> int | None:
        """Returns the latest expiry allowed for a key that is made now, or None if there is none.

        A new key must not outlast the key that makes it or, in a sign-in session, the member's
        access.
        """
        user = self._accounts.user(self._key.user)[0]
        return (user.keys_expire if user else None) if self._key.session else self._key.expires

    def _create(
        self,
        secret: str | None,
        label: str = "",
        expires: str | None = None,
        limits: Json | None = None,
    ) -> Json:
        secret, key = new_key(self._key.user, secret, now=self._clock())
        end = min(
            filter(None, [future_time(expires, "expires", now=self._clock()), self._end()]),
            default=None,
        )
        key = replace(key, label=label, expires=end, limits=without_none(limits or {}), own=True)
        key = replace(key, made_by=maker_id(self._key))

        def change(user: User | None) -> tuple[User, list[Key]]:
            if user is None:
                raise missing("such user")
            self._check_count(user.id)
            return user, [key]

        return {"key": secret} | self._keys.described(
            key, change_account(self._accounts, key.user, change)
        )

    def _check_count(self, user: str) -> None:
        keys, now = self._accounts.list_keys(user), self._clock()
        if sum(is_usable(one, now=now) and not one.session for one in keys) >= self._tier.max_keys:
            message = f"Your tier allows {self._tier.max_keys} keys. Revoke or replace one."
            raise ApiError(409, "too_many_keys", message)

    def _update(self, key: Key, label: str | None, limits: Json) -> Json:
        if key.id == self._key.id and without_none(limits):
            raise invalid("limits", "with a cap, this key could not undo it; cap a second key")
        for name, value in limits.items():
            if not key.own and name in key.limits and _loosens(value, key.limits[name]):
                raise _forbidden(f"Only the operator can raise this key's {name}.")
        return self._keys.update(key.id, label, limits=limits, by_member=True)


def _is_plain(key: Key) -> bool:
    return not (key.admin or key.role or key.declared)


def _loosens(value: int | list[str] | None, before: int | list[str]) -> bool:
    return value != before and not (
        isinstance(value, int) and isinstance(before, int) and value < before
    )


def _forbidden(message: str) -> ApiError:
    return ApiError(403, "not_allowed", message)
