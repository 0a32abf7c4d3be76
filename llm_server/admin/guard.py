"""Checks an operation against the role of the key that asks for it.

The command line has no role and is not checked: whoever can run it can read the store anyway.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llm_server.accounts.invites import Invites
from llm_server.accounts.keys import Keys
from llm_server.accounts.roles import ADMIN, forbidden, keep_an_admin, require_role
from llm_server.accounts.users import Users
from llm_server.accounts.values import Clock, known_tier, parse_time
from llm_server.admin.operation import Affects
from llm_server.admin.table import OPERATIONS
from llm_server.config.settings import Config
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts, Key, user_id
from llm_server.store.core import Store
from llm_server.store.locks import locked

CHANGES_PER_HOUR = 200  # by one moderator's key, so that the audit trail stays readable
INVITED_PER_DAY = 200


class RoleGuard:
    """Refuses what a role may not do, and what would leave no admin."""

    def __init__(
        self, store: Store, config: Config, keys: Keys, invites: Invites, clock: Clock = time.time
    ) -> None:
        self._store = store
        self._accounts = Accounts(store)
        self._config = config
        self._keys = keys
        self._invites = invites
        self._clock = clock

    @staticmethod
    def check_operation(name: str, role: str) -> None:
        require_role(role, OPERATIONS[name].role)

    @contextmanager
    def guarding(self, name: str, arguments: Json, role: str, actor: str = "") -> Iterator[None]:
        """Goes around the operation, and checks what depends on its arguments."""
        affects, now = OPERATIONS[name].affects, self._clock()
        if OPERATIONS[name].audit and role != ADMIN:
            self._spend("changes", actor, 1, CHANGES_PER_HOUR, 3600, "changes an hour")
        if affects is Affects.NEWCOMERS and role != ADMIN:
            self._check_invites(arguments)
            # Limit a moderator's invites, since they could redeem them to get any number of quotas.
            places = arguments.get("count", 1) * arguments.get("uses", 1)
            self._spend("invites", actor, places, INVITED_PER_DAY, 86400, "places in invites a day")
        new_end = parse_time(arguments.get("expires"), "expires", now=now)
        if not (is_affected := self._affected_keys(affects, arguments, new_end)):
            yield
            return
        with locked(self._store, "admins:lock"):  # else two admins could each ban the other
            admins = self._keys.of_admins()
            if affected := list(filter(is_affected, admins)):
                if role != ADMIN:
                    raise forbidden("A moderator may not touch an admin.")
                if affects is not Affects.USER:
                    usable = [key for key in admins if not self._is_banned(key)]
                    keep_an_admin(usable, affected, new_end, now)
            yield

    def _spend(
        self, kind: str, actor: str, amount: int, most: int, seconds: int, what: str
    ) -> None:
        if not self._accounts.spend(f"{kind}:{user_id(actor)}", amount, most, seconds):
            raise ApiError(
                429, "rate_limit_exceeded", f"A moderator may make {most} {what}. Ask an admin."
            )

    def _check_invites(self, arguments: Json) -> None:
        tier = known_tier(arguments.get("tier"), self._config)
        if tier and tier != self._config.default_tier and self._config.tiers[tier].hidden:
            raise forbidden("Only an admin may invite to a hidden tier.")

    def _affected_keys(
        self, affects: Affects | None, arguments: Json, new_end: int | None
    ) -> Callable[[Key], bool] | None:
        """A test for the keys that this operation would end, or let in again."""
        if affects in (Affects.USER, Affects.USERS_ACCESS):
            user = Users(self._accounts, self._config).existing(arguments["user"]).id
            return lambda key: key.user == user
        if affects is Affects.MEMBERS_ACCESS and arguments.get("with_members"):
            members = {user.id for user in self._invites.members(arguments["invite"])}
            return lambda key: key.user in members
        if affects is Affects.KEY or (affects is Affects.KEYS_EXPIRY and new_end):
            found = self._keys.find(arguments["key"].strip())
            return lambda key: key.id == found.id
        return None

    def _is_banned(self, key: Key) -> bool:
        user = self._accounts.user(key.user)[0]
        return user is None or user.is_banned(self._clock())
