"""Deletes all that an account owns, or hands some of it to another account.

Files are on the hosts' disks. So Redis keeps a log of whose files are to go where, and each host
works through it (batches/handovers.py).
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from llm_server.store.accounts import User
from llm_server.store.core import Store, without_none


class Handover(NamedTuple):
    """One entry of that log."""

    moment: int  # microseconds since 1970. No two entries have the same
    owner: str
    heir: str  # empty if the files are to be deleted


class Belongings:
    """The one place that knows everything in Redis that belongs to an account."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._prefix = store.prefix

    def delete(self, user: User, scope: str | None, on_models: Sequence[str]) -> None:
        """`scope` is that of a front end's person. `on_models` are from `scopes_on_models`."""
        arguments = {"user": user.id, "scope": scope, "on_models": on_models}
        self._store.run("delete_user", without_none(arguments))
        # Afterwards, since nothing more is booked for an account that is gone.
        self._rebook(user.id, tier=user.tier, group=user.group)

    def hand_files_over(self, owner: str, heir: str) -> None:
        self._store.run("hand_over", {"owner": owner, "heir": heir})

    def rebook_person(self, front_end: str, person: str, heir: str = "") -> None:
        """Moves a person's part of their front end's usage to a member, or else to nobody."""
        self._rebook(front_end, person=person, heir=heir)

    def scopes_on_models(self) -> dict[str, list[str]]:
        """By account, those of `per_model` limits and budgets. scopes.py gives their ids."""
        today = {key.removeprefix("state:") for key in self._store.keys_starting("state:")}
        earlier = {field.partition(" ")[2] for field in self._store.scan_hash("spending")}
        found = defaultdict[str, list[str]](list)
        for scope in today | earlier:
            match scope.split(":"):
                case ["use", account, _] | ["budget", _, account]:
                    found[account].append(scope)
        return found

    def move_spending_on_models(self, person: str, member: str) -> None:
        for scope in self.scopes_on_models()[person]:
            heirs = scope.replace(f":{person}", f":{member}")
            self._store.run("move_spending", {"from": scope, "to": heirs, "with_tokens": True})

    def move_use_of_today(self, scope: str, member: str) -> None:
        """Requests, speech and the idle lane's tokens. `rebook_person` moves the other tokens."""
        self._store.run("move_spending", {"from": scope, "to": member})

    def handovers_after(self, moment: int) -> list[Handover]:
        for user in self._store.call("SMEMBERS", f"{self._prefix}batches:deleted"):  # of format 1
            self.hand_files_over(user.decode(), "")
            self._store.call("SREM", f"{self._prefix}batches:deleted", user)
        log = f"{self._prefix}handovers"
        flat = self._store.call("ZRANGEBYSCORE", log, f"({moment}", "+inf", "WITHSCORES")
        entries = zip(flat[::2], flat[1::2], strict=True)
        return [Handover(int(float(at)), *entry.decode().split(" ")) for entry, at in entries]

    def _rebook(self, user: str, **arguments: str | None) -> None:
        """A day at a time, so that Redis is never held long."""
        today = self._store.today()
        first = self._store.call("ZRANGE", f"{self._prefix}usage_index", 0, 0, "WITHSCORES")
        days = range(int(first[1]) if first else today, today + 1)
        used = self._store.call_all(("EXISTS", f"{self._prefix}usage:{day}:{user}") for day in days)
        for day in [day for day, exists in zip(days, used, strict=True) if exists]:
            self._store.run("rebook_usage", without_none({"user": user, "day": day, **arguments}))
