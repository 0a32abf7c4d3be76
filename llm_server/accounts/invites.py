"""Invite codes, with which people make their own key."""

import secrets
import time
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from llm_server.accounts.keys import describe_key, new_key
from llm_server.accounts.users import change_account, declared_keys
from llm_server.accounts.values import (
    Clock,
    clean_name,
    future_time,
    known_group,
    known_tier,
    missing,
    parse_time,
    time_text,
)
from llm_server.config.settings import Config
from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.events import Json
from llm_server.store.accounts import (
    Accounts,
    Invite,
    InviteSpentError,
    Key,
    NameTakenError,
    User,
    has_passed,
    hash_secret,
    id_of_hash,
    new_account_id,
)

_OF_A_BATCH = ("batch", "label", "created", "tier", "group", "expires", "keys_expire")


def _describe(invite: Invite, used: int, now: float) -> Json:
    expired = has_passed(invite.expires, now)
    spent = "used up" if used >= invite.uses else "active"
    return {
        "id": invite.id,
        "label": invite.label,
        "tier": invite.tier,
        "used": used,
        "uses": invite.uses,
        "expires": time_text(invite.expires),
        "status": "revoked" if invite.revoked else "expired" if expired else spent,
        "batch": invite.batch,
        "group": invite.group,
        "keys_expire": invite.keys_expire,
    }


def looks_like_address(name: str) -> bool:
    """Returns whether a name could pass for an e-mail address.

    Any @ after the first character counts, since invisible characters could defeat a stricter test.
    A handle such as @ada does not count.
    """
    return "@" in unicodedata.normalize("NFKC", name)[1:]


def _refusal(cause: str) -> ApiError:
    return ApiError(403, "invalid_invite", f"This invite {cause}.", "invite")


class Invites:
    """The operations on invites, and redeeming one."""

    def __init__(self, accounts: Accounts, config: Config, clock: Clock = time.time) -> None:
        self._clock = clock
        self._accounts = accounts
        self._config = config

    def listing(self) -> list[Json]:
        return [
            _describe(*pair, self._clock())
            for pair in sorted(self._accounts.invites(), key=lambda pair: pair[0].created)
        ]

    def batches(self) -> list[Json]:
        """Newest first, with who joined through each."""
        members, batches = defaultdict(list), defaultdict[str, list[Json]](list)
        for user in self._accounts.users():
            members[user.invite].append(user.name)
        for invite, used in sorted(self._accounts.invites(), key=lambda pair: -pair[0].created):
            row = _describe(invite, used, self._clock()) | {"created": time_text(invite.created)}
            batches[invite.batch].append(row)
        return [
            {name: codes[0][name] for name in _OF_A_BATCH}
            | {
                "codes": len(codes),
                "used": sum(code["used"] for code in codes),
                "open": sum(
                    one["uses"] - one["used"] for one in codes if one["status"] == "active"
                ),
                "status": min(code["status"] for code in codes),  # "active" sorts first
                "members": sorted(name for code in codes for name in members[code["id"]]),
            }
            for codes in batches.values()
        ]

    def create(
        self,
        count: int = 1,
        tier: str | None = None,
        uses: int = 1,
        expires: str | None = None,
        label: str = "",
        group: str | None = None,
        keys_expire: str | None = None,
        seed: str | None = None,
    ) -> list[Json]:
        """A retry with the same `seed` gets the same codes."""
        tier = known_tier(tier, self._config) or self._config.default_tier
        end, now = future_time(expires, "expires", now=self._clock()), int(self._clock())
        seed = seed or secrets.token_hex(24)
        codes = [_code(seed, number) for number in range(count)]
        model = Invite("", tier, uses, now, end, label, group=known_group(group, self._config))
        if future_time(keys_expire, "keys_expire", now=self._clock()):
            model = replace(model, keys_expire=keys_expire)
        earlier = self.made_before(seed, count)
        invites = [replace(earlier or model, hash=hash_secret(code)) for code in codes]
        self._accounts.write_invites(() if earlier else invites)
        return [
            {"code": code, **_describe(one, 0, now)}
            for code, one in zip(codes, invites, strict=True)
        ]

    def made_before(self, seed: str, count: int) -> Invite | None:
        """The last of the invites that an earlier try of the same request has made."""
        return self._accounts.invite(id_of_hash(hash_secret(_code(seed, count - 1))))

    def revoke(self, invite: str, with_members: bool = False) -> Json:
        found = self._named(invite)
        self._accounts.write_invites(replace(one, revoked=True) for one in found)
        members = self.members(invite) if with_members else []
        for member in members:
            change_account(self._accounts, member.id, self._revoke_keys)
            self._accounts.announce(member.id)
        return {
            "invites": sorted(one.id for one in found),
            "members_revoked": sorted(user.name for user in members),
            "label": found[0].label,
        }

    def members(self, invite: str) -> list[User]:
        ids = {one.id for one in self._named(invite)}
        return [user for user in self._accounts.users() if user.invite in ids]

    def redeem(self, invite: str, user: str, secret: str | None = None) -> Json:
        """Creates the account `user` and its first key, with an invite code.

        If an earlier call already made a key with this `secret`, this is a retry, and returns that
        key.
        """
        name = clean_name(user)
        secret, key = new_key(new_account_id(), secret, now=self._clock())
        if (made := self._accounts.key(key.id)) and (owner := self._accounts.user(made.user)[0]):
            return {
                "key": secret,
                **describe_key(made, owner.name, now=self._clock()),
                "tier": owner.tier,
            }
        if self._accounts.has_ended(key.id):  # else a retry would bring a deleted key back
            raise ApiError(409, None, "This Idempotency-Key is spent. Send a new one.")
        found = self._usable(invite)
        if looks_like_address(name):
            raise invalid("user", "choose a name that is no e-mail address: we cannot check those")
        if "/" in name:  # else they could take the name of a front end's person
            raise invalid("user", "choose a name without a slash")
        if declared_keys(self._config, name):
            raise NameTakenError
        end = parse_time(found.keys_expire, "keys_expire", now=self._clock())
        member = User(name, found.tier, key.created, invite=found.id, id=key.user)
        member, key = replace(member, group=found.group, keys_expire=end), replace(key, expires=end)
        try:
            self._accounts.write(member, [key], version="", invite=found.id)
        except InviteSpentError:
            raise _refusal("has been used up") from None
        return {"key": secret, **describe_key(key, name, now=self._clock()), "tier": member.tier}

    def _usable(self, code: str) -> Invite:
        found = self._accounts.invite(id_of_hash(hash_secret(code.strip().lower())))
        if found is None:
            raise _refusal("is not known. Check it for a typing mistake")
        if found.revoked:
            raise _refusal("was revoked")
        for end in (found.expires, parse_time(found.keys_expire, "keys_expire", now=self._clock())):
            if has_passed(end, self._clock()):
                raise _refusal(f"expired at {time_text(end)}")
        if self._accounts.invite_uses(found.id) >= found.uses:
            raise _refusal("has been used up")
        return found

    def _named(self, invite: str) -> list[Invite]:
        """Finds invites by a code, an id, a label, or the id of a set that was made together."""
        wanted = {invite.strip(), id_of_hash(hash_secret(invite.strip()))}
        found = [
            one
            for one, _ in self._accounts.invites()
            if wanted & {one.id, one.batch} or one.label == invite
        ]
        if not found:
            raise missing("such invite")
        return found

    def _revoke_keys(self, member: User | None) -> tuple[User, Sequence[Key]]:
        if member is None:
            raise missing("such user")
        keys = [replace(key, revoked=True) for key in self._accounts.list_keys(member.id)]
        return member, keys


def _code(seed: str, number: int) -> str:
    return f"inv-{hash_secret(f'{seed} {number}')[:24]}"
