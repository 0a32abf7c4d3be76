"""Users, and the one way in which an account is changed."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from llm_server.accounts.standing import (
    access_end,
    live_boosts,
    present_tier,
    standing_of,
    with_ban_of,
)
from llm_server.accounts.values import (
    Clock,
    Rows,
    clean_name,
    future_time,
    known_group,
    known_tier,
    missing,
    time_text,
)
from llm_server.accounts.who import Who
from llm_server.config.settings import Config, DeclaredKey
from llm_server.config.text import for_search
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json
from llm_server.store.accounts import (
    Accounts,
    ConflictError,
    Invite,
    Key,
    User,
    has_passed,
    name_key,
)
from llm_server.store.core import in_turns

MOST_FORMER_NAMES = 10


def change_account(
    accounts: Accounts, identifier: str, change: Callable[[User | None], tuple[User, Sequence[Key]]]
) -> User:
    """Reads an account, applies `change`, and writes back the user and keys that it returns.

    If someone else changed the account in between, `change` is called again on the new state.
    """
    while True:
        before, version = accounts.user(identifier)
        user, keys = change(before)
        try:
            accounts.write(user, keys, version)
        except ConflictError:
            continue
        return user


def change_existing(
    accounts: Accounts, identifier: str, edit: Callable[[User], User], keys: Sequence[Key] = ()
) -> User:
    """Likewise, for an account that must exist."""

    def change(before: User | None) -> tuple[User, Sequence[Key]]:
        if before is None:
            raise missing("such user")
        return edit(before), keys

    return change_account(accounts, identifier, change)


def declared_keys(config: Config, name: str) -> list[DeclaredKey]:
    return [key for key in config.keys.values() if name_key(key.user) == name_key(name)]


def set_tier_of(config: Config, user: User) -> str | None:
    """The tier that the config file gives this user, if any."""
    return next((key.tier for key in declared_keys(config, user.name)), None)


def scope_of_person(user: User) -> str | None:
    """The id under which a front end's person acts. None for any other account."""
    if user.front_end and user.has_id_from_name:
        return Who.behind(user.front_end, user.name.partition("/")[2]).actor
    return user.front_end and f"person:{user.id}"


def joined_people(accounts: Accounts, user: User) -> list[User]:
    """The people behind front ends who are this member."""
    return [one for one in accounts.users() if one.joined_to == user.id] if user.front_ends else []


def receipt_scopes(accounts: Accounts, user: User) -> list[str]:
    """The ids under which this account's receipts are kept."""
    return [scope_of_person(one) or one.id for one in (user, *joined_people(accounts, user))]


def status_of(user: User, config: Config | None, now: float) -> str:
    if user.is_banned(now):
        return "suspended" if user.banned_until else "banned"
    if user.identity and config and access_end(user.identity, config) <= now:
        return "left" if user.identity.left else "unconfirmed"
    return "active"


def describe_user(user: User, config: Config | None = None, *, now: float) -> Json:
    banned, passing, identity = user.is_banned(now), user.passing_tier, user.identity
    return {
        "user": user.name,
        "tier": present_tier(user, now),
        "created": time_text(user.created),
        "status": status_of(user, config, now),
        "until": time_text(user.banned_until) if banned else None,
        "reason": user.ban_reason if banned else "",
        "invite": user.invite,
        "tier_until": time_text(passing[1]) if passing and passing[1] > now else None,
        "group": user.group,
        "identity": identity and f"{identity.name} at {identity.provider}",
        "label": user.label,
    }


def describe_boosts(user: User, *, now: float) -> Json:
    boosts = live_boosts(user, now)
    return {
        name: {"value": value, "until": time_text(end)} for name, (value, end) in boosts.items()
    }


def ids_matching(users: Sequence[User], search: str) -> set[str]:
    """Those with this text in a name that they have or had, here or behind a front end."""
    by_id = {user.id: user for user in users}

    def words_of(user: User) -> list[str]:
        words = [*user.all_names, user.label, user.identity.name if user.identity else ""]
        if front_end := by_id.get(user.front_end or ""):
            words += [f"{name}/{user.name.partition('/')[2]}" for name in front_end.all_names]
        return words

    found = (user for user in in_turns(users) if search in for_search("\n".join(words_of(user))))
    return {user.joined_to or user.id for user in found}


class Users:
    """The operations on users: listing, tiers, boosts, groups, bans and deletion."""

    def __init__(self, accounts: Accounts, config: Config, clock: Clock = time.time) -> None:
        self._clock = clock
        self._accounts = accounts
        self._config = config

    def listing(
        self,
        search: str = "",
        limit: int | None = None,
        offset: int = 0,
        tier: str | None = None,
        group: str | None = None,
        status: str | None = None,
        role: str | None = None,
    ) -> list[Json]:
        now, search = self._clock(), for_search(search.strip())
        with_role = self._holders(role) if role else None
        users = list(self._accounts.users())
        matching = ids_matching(users, search) if search else None
        found = [
            user
            for user in users
            if (matching is None or user.id in matching)
            and (with_role is None or user.id in with_role or (role == "person" and user.front_end))
            and not user.joined_to
            and tier in (None, present_tier(user, now))
            and group in (None, user.group)
            and status in (None, status_of(user, self._config, now).replace("suspended", "banned"))
        ]
        found.sort(key=lambda user: user.name.casefold())
        page = found[offset:][:limit]
        owners: Sequence[str | None] = [one.id for one in page] if len(page) <= 100 else [None]
        keys = (key for owner in owners for key in self._accounts.list_keys(owner))
        counts = Counter(key.user for key in keys if not (key.revoked or key.session))
        rows = (
            describe_user(user, self._config, now=self._clock()) | {"keys": counts[user.id]}
            for user in in_turns(page)
        )
        return Rows(rows, len(found))

    def _holders(self, role: str) -> set[str]:
        """The users who have a usable key with this role, or of a front end."""
        now, holders = self._clock(), set()
        for key in self._accounts.list_keys():
            powers = self._config.keys.get(key.hash) or key
            own = "admin" if powers.admin else powers.role
            has_it = key.people_tier if role == "front_end" else own == role
            if has_it and not key.revoked and not has_passed(key.expires, now):
                holders.add(key.user)
        return holders

    def find(self, name: str) -> User | None:
        user = self._accounts.named(clean_name(name))
        # A front end's people keep its first name in theirs, but go by its present one too.
        before, slash, own = name.strip().partition("/")
        if user is None and slash and (front_end := self._accounts.named(before)):
            return self._accounts.named(f"{front_end.first_name or front_end.name}/{own}")
        return user

    def existing(self, name: str, as_joined: bool = True) -> User:
        """Returns the user of this name, or raises a 404.

        If the name is of a front end's person who was joined to a member, it returns that member,
        unless `as_joined` is false.
        """
        if (user := self.find(name)) is None:
            raise missing(f"user '{name}'")
        return (as_joined and user.joined_to and self._accounts.user(user.joined_to)[0]) or user

    def rename(self, user: str, name: str) -> Json:
        """Renames a user. Their original name stays reserved for them."""
        new, found = clean_name(name), self.existing(user)
        if found.front_end or "/" in new:
            raise invalid("name", "a name with a slash is a front end's person's, and stays")
        if declared_keys(self._config, found.name) or declared_keys(self._config, new):
            raise invalid("name", "the config file declares a key for this name; change it there")
        first: str | None = found.first_name or found.name
        first = None if new == first else first
        former = (*found.former_names, found.name)[-MOST_FORMER_NAMES:]
        return self._change(user, partial(replace, name=new, first_name=first, former_names=former))

    def set_tier(self, user: str, tier: str, until: str | None = None) -> Json:
        """With `until`, they then go back to the tier that they have now."""
        name, end = (
            known_tier(tier, self._config) or tier,
            future_time(until, "until", now=self._clock()),
        )
        if any(key.tier for key in declared_keys(self._config, self.existing(user).name)):
            raise invalid("user", "the config file sets this user's tier; change it there")
        if end:
            return self._change(user, lambda found: replace(found, passing_tier=(name, end)))
        return self._change(
            user, lambda found: replace(found, tier=name, passing_tier=None, tier_is_set=True)
        )

    def boost(self, user: str, limits: Json, until: str | None = None) -> Json:
        """A limit of None ends its boost."""
        now, end = self._clock(), future_time(until, "until", now=self._clock())
        raised = {name: int(value) for name, value in limits.items() if value is not None}
        if raised and not end:
            raise invalid("until", "a boost must end; for good, move the user to another tier")
        found = self.existing(user)
        set_tier = set_tier_of(self._config, found)
        tier = self._config.tiers[standing_of(found, self._config, now, set_tier).tier_name]
        for name, value in raised.items():
            if value <= tier.numbers.get(name, value):
                has = f"{tier.numbers[name]:,}" if name in tier.numbers else "no limit"
                raise invalid("limits", f"{value:,} is no boost: for {name}, their tier has {has}")

        def edit(before: User) -> User:
            kept = {
                name: one for name, one in live_boosts(before, now).items() if name not in limits
            }
            return replace(
                before, boosts=kept | {name: (raised[name], end or 0) for name in raised}
            )

        return self._change(user, edit) | {
            "boosts": describe_boosts(self.existing(user), now=self._clock())
        }

    def set_group(self, user: str, group: str | None = None) -> Json:
        name = known_group(group, self._config)
        return self._change(user, lambda found: replace(found, group=name))

    def unlink(self, user: str) -> Json:
        """Removes a user's link to their sign-in provider, and ends their sign-in sessions.

        Their API keys then work whatever the provider says about them. For a front end's person who
        was joined to a member, this undoes the join instead, and frees neither from a ban.
        """
        if (person := self.existing(user, as_joined=False)).joined_to:
            parted = with_ban_of(
                self.existing(user), replace(person, joined_to=None), self._clock()
            )
            change_account(self._accounts, person.id, lambda _: (parted, []))
            return describe_user(parted, self._config, now=self._clock())
        sessions = self._accounts.list_keys(self.existing(user).id)
        ended = [replace(key, revoked=True) for key in sessions if key.session]
        return self._change(user, lambda found: replace(found, identity=None), ended)

    def ban(
        self, user: str, reason: str = "", until: str | None = None, close_invite: bool = False
    ) -> Json:
        end = future_time(until, "until", now=self._clock())
        result = self._change(
            user, lambda found: replace(found, banned=True, banned_until=end, ban_reason=reason)
        )
        self._accounts.announce(self.existing(user).id)
        if invite := self.open_invite(self.existing(user)):
            if close_invite:
                self._accounts.write_invites([replace(invite, revoked=True)])
            else:
                result["notice"] = f"They could join again: their invite {invite.id} is still open."
        return result

    def open_invite(self, user: User) -> Invite | None:
        """Returns the invite that this user joined with, if it can still be redeemed."""
        invite = self._accounts.invite(user.invite) if user.invite else None
        if not invite or invite.revoked or has_passed(invite.expires, self._clock()):
            return None
        return invite if self._accounts.invite_uses(invite.id) < invite.uses else None

    def unban(self, user: str) -> Json:
        def lift(found: User) -> User:
            return replace(found, banned=False, banned_until=None, ban_reason="")

        # Else the ban of a person who was joined to them would come back when they are unlinked.
        for person in joined_people(self._accounts, self.existing(user)):
            change_existing(self._accounts, person.id, lift)
        return self._change(user, lift)

    def _change(self, name: str, edit: Callable[[User], User], keys: Sequence[Key] = ()) -> Json:
        changed = change_existing(self._accounts, self.existing(name).id, edit, keys)
        return describe_user(changed, self._config, now=self._clock())
