"""Checks an operation against the role of the key that asks for it, by whom it affects.

The command line has no role and is not checked: whoever can run it can read the store anyway.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llm_server.accounts.roles import ADMIN, forbidden, keep_an_admin, tiers_of_moderators
from llm_server.admin.operation import Impact, Operation, Parts
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json
from llm_server.store.accounts import Key, name_key
from llm_server.store.core import Store
from llm_server.store.locks import locked

CHANGES_PER_HOUR = 200  # by one moderator's key, so that the audit trail stays readable
INVITED_PER_DAY = 200


class RoleGuard:
    """Refuses what a moderator may not do to somebody, and what would leave no admin."""

    def __init__(self, store: Store, parts: Parts) -> None:
        self._store = store
        self._parts = parts

    @contextmanager
    def guarding(
        self, operation: Operation, arguments: Json, role: str, actor: str
    ) -> Iterator[None]:
        """Goes around the operation."""
        if not operation.affects:
            yield
            return
        if role != ADMIN:
            self._spend("changes", actor, 1, CHANGES_PER_HOUR, 3600, "changes an hour")
        impact = operation.affects(self._parts, arguments)
        if impact.newcomers and role != ADMIN:
            with self._inviting(impact, actor):
                yield
            return
        admins = self._parts.keys.of_admins() if impact.accounts else []
        if role != ADMIN and any(key.user in impact.accounts for key in admins):
            raise forbidden("A moderator may not touch an admin.")
        if not any(map(impact.ends, admins)):
            yield
            return
        with locked(self._store, "admins:lock"):  # else two admins could each ban the other
            usable = [key for key in self._parts.keys.of_admins() if not self._is_banned(key)]
            keep_an_admin(usable, list(filter(impact.ends, usable)), impact.at, self._parts.clock())
            yield

    @contextmanager
    def _inviting(self, impact: Impact, actor: str) -> Iterator[None]:
        """A moderator could redeem their own invites, for a better tier or for more quotas."""
        if impact.newcomers_tier not in tiers_of_moderators(self._parts.config):
            raise forbidden(
                "Only an admin may invite to this tier, unless it has `moderators_invite`."
            )
        what = "places in invites a day"
        self._spend("invites", actor, impact.newcomers, INVITED_PER_DAY, 86400, what)
        try:
            yield
        except ApiError:  # no invite was made
            self._spend("invites", actor, -impact.newcomers, INVITED_PER_DAY, 86400, what)
            raise

    def _spend(
        self, kind: str, actor: str, amount: int, most: int, seconds: int, what: str
    ) -> None:
        if not self._parts.accounts.spend(f"{kind}:{name_key(actor)}", amount, most, seconds):
            raise ApiError(
                429, "rate_limit_exceeded", f"A moderator may make {most} {what}. Ask an admin."
            )

    def _is_banned(self, key: Key) -> bool:
        user = self._parts.accounts.user(key.user)[0]
        return user is None or user.is_banned(self._parts.clock())
