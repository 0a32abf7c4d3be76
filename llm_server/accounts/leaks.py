"""What has come from a key, and so must end if that key has leaked."""

from collections.abc import Sequence
from dataclasses import replace

from llm_server.accounts.standing import is_usable
from llm_server.accounts.users import change_existing
from llm_server.accounts.values import Clock, name_of
from llm_server.config.settings import Config
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts, Key, User

# The `made_by` of a key that was rotated as leaked on the command line.
BY_OPERATOR = "operator"
# The `made_by` of a key that was made in a sign-in session whose identity no key had linked.
BY_SIGN_IN = "sign-in"


def maker_id(key: Key) -> str:
    """Returns the value to record as `made_by` on anything that is made with this key.

    For a sign-in session, that is the key which linked the identity, or else BY_SIGN_IN.
    """
    return (key.made_by or BY_SIGN_IN) if key.session else key.meter


def descendants(leaked: Key, keys: Sequence[Key]) -> list[Key]:
    """Returns the keys that were made with the leaked key, directly or through other keys.

    Revoked and expired keys are included. Older keys that members made for themselves have no
    `made_by`. They are included if the leaked key belongs to the same member and could make keys.
    """
    makers, found = {leaked.meter}, dict[str, Key]()
    could_make = not leaked.limits and not leaked.people_tier

    def came_from_it(key: Key) -> bool:
        if key.meter == leaked.meter:  # a thief may have replaced it before its owner could
            return key.id != leaked.id and key.rotated_by in makers
        may_have = could_make and key.own and not key.made_by and key.user == leaked.user
        return key.made_by in makers or may_have

    while new := [key for key in keys if key.id not in found and came_from_it(key)]:
        found |= {key.id: key for key in new}
        makers |= {key.meter for key in new if not key.session}
    return list(found.values())


class Leaks:
    """Finds and ends what was made with a key."""

    def __init__(self, accounts: Accounts, config: Config, clock: Clock) -> None:
        self._accounts = accounts
        self._config = config
        self._clock = clock

    def what_came_from(
        self, leaked: Key, keep_sign_in: bool = False, but: str = ""
    ) -> tuple[list[Key], list[User]]:
        """The keys that still work, and the users whose sign-in such a key linked.

        `but` is the id of the key that has just taken the leaked one's place.
        """
        is_staff = (self._config.keys.get(leaked.hash) or leaked).admin  # who makes keys for others
        keys = descendants(leaked, self._accounts.list_keys(None if is_staff else leaked.user))
        makers = {key.meter for key in (leaked, *keys)}
        owners = self._accounts.users_by_id(key.user for key in (leaked, *keys)).values()
        linked = [one for one in owners if one.identity and one.identity.linked_by in makers]
        if keep_sign_in:
            keys = [key for key in keys if not (key.session and key.user == leaked.user)]
            linked = [one for one in linked if one.id != leaked.user]
        return [key for key in keys if key.id != but and is_usable(key, now=self._clock())], linked

    def described(self, leaked: Key, keep_sign_in: bool = False, but: str = "") -> list[Json]:
        keys, linked = self.what_came_from(leaked, keep_sign_in, but)
        names = self._accounts.names(key.user for key in keys)
        rows = [
            {"user": names[key.user], "what": f"the key {name_of(key.label, key.hint)}"}
            for key in sorted(keys, key=lambda key: (names[key.user].casefold(), key.created))
            if not key.session
        ]
        return rows + [
            {"user": one.name, "what": f"the sign-in as {identity.name} at {identity.provider}"}
            for one in linked
            if (identity := one.identity)
        ]

    def end_all_from(self, leaked: Key, keep_sign_in: bool = False, but: str = "") -> list[str]:
        """Revokes those keys and unlinks those sign-ins, and lists them.

        It repeats until nothing is left, since an attacker may be making more keys at this moment.
        """
        ended = [row["what"] for row in self.described(leaked, keep_sign_in, but)]
        while any(found := self.what_came_from(leaked, keep_sign_in, but)):
            keys, linked = found[0], {user.id for user in found[1]}
            for owner in {key.user for key in keys} | linked:
                revoked = [replace(key, revoked=True) for key in keys if key.user == owner]
                edit = self._unlinked if owner in linked else lambda user: user
                change_existing(self._accounts, owner, edit, revoked)
                self._accounts.announce(owner)
        return ended

    def _unlinked(self, user: User) -> User:
        """Also takes back a tier that the identity brought, since nothing will recheck it."""
        if not (identity := user.identity):
            return user
        if user.tier == identity.tier and not user.tier_is_set:
            invite = self._accounts.invite(user.invite) if user.invite else None
            user = replace(user, tier=invite.tier if invite else self._config.default_tier)
        return replace(user, identity=None, parted_identity=identity.id)
