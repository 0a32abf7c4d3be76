"""The people behind a front end, as members: `webui/ID` is the person ID of the user webui."""

from dataclasses import replace

from llm_server.accounts.naming import Named
from llm_server.accounts.standing import with_ban_of
from llm_server.accounts.users import Users, change_existing, describe_user, scope_of_person
from llm_server.accounts.values import Clock
from llm_server.accounts.who import person_hash
from llm_server.config.settings import Config
from llm_server.config.text import tidy_name
from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts, User, id_of_hash, name_key
from llm_server.store.belongings import Belongings


def find_person(accounts: Accounts, front_end: User, named: Named, tier: str, now: float) -> User:
    """Returns the account of a person behind a front end, and creates it if they are new.

    Their tier is `tier`, which comes from the front end's key, unless staff have set another. Their
    id follows from the front end's id and their own name, so being forgotten does not change it.
    """
    digest = person_hash(front_end.id, named.name)
    own = f"{front_end.first_name or front_end.name}/{named.name}"
    disguised = f"{own[:100].partition('/')[0]}/{digest[:24]}"
    # The plain name may be a member's, or a person's whose id differs only in letter case.
    for name in (own if tidy_name(own) == own else disguised, disguised):
        identifier = name_key(name) if front_end.has_id_from_name else id_of_hash(digest)
        person = accounts.see_person(
            User(name, tier, int(now), id=identifier, front_end=front_end.id, label=named.label)
        )
        if person and person.front_end == front_end.id and person.name in (own, disguised):
            break
    else:
        raise ApiError(409, "name_taken", f"A member has this person's name, {disguised}.", "user")
    if named.label and named.label != person.label:
        person = change_existing(
            accounts, person.id, lambda found: replace(found, label=named.label)
        )
    if person.tier != tier and not person.tier_is_set:  # the front end's key has another now

        def follow_key(found: User) -> User:
            return found if found.tier_is_set else replace(found, tier=tier)

        person = change_existing(accounts, person.id, follow_key)
    return person


class People:
    """The operation that makes one account of a person and a member."""

    def __init__(
        self, accounts: Accounts, belongings: Belongings, config: Config, clock: Clock
    ) -> None:
        self._belongings = belongings
        self._accounts = accounts
        self._config = config
        self._users = Users(accounts, config, clock)
        self._clock = clock

    def join(self, person: str, user: str) -> Json:
        """Joins a front end's person to a member, so that they count as one account.

        The member's tier and group then apply to both. If either is banned, the joined account is.
        The person's files and usage become the member's.
        """
        one, member = self._users.existing(person, as_joined=False), self._users.existing(user)
        if not (front_end := one.front_end):
            raise invalid("person", "name a person behind a front end, such as webui/ID")
        if member.front_end or member.id == front_end:
            raise invalid("user", "name a member who has an account of their own")
        if one.joined_to not in (None, member.id):
            raise invalid("person", "they are joined to another member; unlink them first")
        now = self._clock()

        def take_in(found: User) -> User:
            front_ends = tuple({*found.front_ends, front_end})
            return replace(with_ban_of(one, found, now), front_ends=front_ends)

        joined = change_existing(self._accounts, member.id, take_in)
        change_existing(self._accounts, one.id, lambda found: replace(found, joined_to=member.id))
        self._belongings.rebook_person(front_end, one.id, member.id)
        if not one.joined_to and (scope := scope_of_person(one)):
            self._belongings.move_use_of_today(scope, member.id)
        self._belongings.move_spending_on_models(one.id, member.id)
        self._belongings.hand_files_over(one.id, member.id)
        result = describe_user(joined, self._config, now=now)
        if joined.is_banned(now) and not member.is_banned(now):
            result["notice"] = f"{one.name} is banned, so now {member.name} is too."
        return result
