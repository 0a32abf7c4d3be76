"""The people behind a front end, as members: `webui/ID` is the person ID of the user webui."""

from collections.abc import Sequence
from dataclasses import replace

from llm_server.accounts.users import Users, change_account, describe_user
from llm_server.accounts.values import Clock, missing
from llm_server.config.settings import Config
from llm_server.config.text import tidy_name
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts, Key, User, hash_secret


def person_scope(front_end: str, name: str) -> str:
    """Returns the id under which Redis counts the limits of a person behind a front end.

    Do not change its form: stored accounts and usage have these ids.
    """
    return f"person:{hash_secret(f'{front_end} {name}')[:16]}"


def find_person(
    accounts: Accounts, front_end: User, name: str, label: str, tier: str, now: float
) -> User:
    """Returns the account of a person behind a front end, and creates it if they are new.

    Their tier is `tier`, which comes from the front end's key, unless staff have set another.
    """
    own = f"{front_end.first_name or front_end.name}/{name}"
    disguised = f"{own[:100].partition('/')[0]}/{hash_secret(f'{front_end.id} {name}')[:24]}"
    for account_name in (own if tidy_name(own) == own else disguised, disguised):
        newcomer = User(account_name, tier, int(now), front_end=front_end.id, label=label)
        # If the account is not this front end's, an ordinary member has that name. Try the hashed
        # name then, so that the front end cannot act as that member.
        # Likewise for another person whose id differs only in letter case, which names ignore.
        person = accounts.see_person(newcomer)
        if (person.front_end, person.name) == (front_end.id, account_name):
            break
    else:
        return newcomer
    if label and label != person.label:
        person = change_account(
            accounts, person.id, lambda found: (replace(found or person, label=label), [])
        )
    return person if person.tier_is_set else replace(person, tier=tier)


class People:
    """The operation that makes one account of a person and a member."""

    def __init__(self, accounts: Accounts, config: Config, clock: Clock) -> None:
        self._accounts = accounts
        self._config = config
        self._users = Users(accounts, config, clock)
        self._clock = clock

    def join(self, person: str, user: str) -> Json:
        """Joins a front end's person to a member, so that they count as one account.

        The member's tier and group then apply to both. If either is banned, the joined account is.
        """
        one, member = self._users.existing(person, as_joined=False), self._users.existing(user)
        if not (front_end := one.front_end):
            raise invalid("person", "name a person behind a front end, such as webui/ID")
        if member.front_end or member.id == front_end:
            raise invalid("user", "name a member who has an account of their own")
        is_banned = one.is_banned(now := self._clock())

        def take_in(found: User | None) -> tuple[User, Sequence[Key]]:
            if found is None:
                raise missing(f"user '{user}'")
            if is_banned and not found.is_banned(now):
                found = replace(
                    found, banned=True, banned_until=one.banned_until, ban_reason=one.ban_reason
                )
            return replace(found, front_ends=tuple({*found.front_ends, front_end})), []

        joined = change_account(self._accounts, member.id, take_in)
        change_account(
            self._accounts,
            one.id,
            lambda found: (replace(found or one, joined_to=member.id, banned=False), []),
        )
        return describe_user(joined, self._config, now=now)
