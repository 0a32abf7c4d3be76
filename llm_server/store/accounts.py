"""Users, their keys, and invites. Only the hashes of keys and invite codes are stored."""

import hashlib
import hmac
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import TypeVar

import msgspec
import orjson

from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json, new_id
from llm_server.store.core import Store, in_turns, without_none


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode("utf-8", "surrogateescape")).hexdigest()


def id_of_hash(digest: str) -> str:
    return digest[:16]


def name_key(name: str) -> str:
    """What stands for a name in Redis: a short hash of it, ignoring letter case."""
    return id_of_hash(hash_secret(name.casefold()))


def new_account_id() -> str:
    return secrets.token_hex(8)


def has_passed(end: int | None, now: float) -> bool:
    """Whether the time `end` has been reached. None means that there is no end."""
    return end is not None and end <= now


@dataclass(frozen=True)
class Identity:
    """Who a member is at a sign-in provider."""

    id: str  # a hash of the provider and `subject`
    provider: str
    subject: str  # the provider's stable id for them
    name: str  # only for showing
    tier: str  # what their groups last mapped to
    checked: int  # when the provider last said that they belong
    left: bool = False  # it has since said that they do not
    linked_by: str | None = (
        None  # the `meter` of the key that linked it, unless they joined with it
    )


@dataclass(frozen=True)
class User:
    """A member's account."""

    name: str
    tier: str
    created: int
    banned: bool = False
    banned_until: int | None = None
    ban_reason: str = ""
    invite: str | None = None
    _: KW_ONLY
    id: str = field(default_factory=new_account_id)
    identity: Identity | None = None
    parted_identity: str | None = None  # the id of one that was unlinked because a key had leaked
    group: str | None = None
    boosts: dict[str, tuple[int, int]] = field(default_factory=dict)  # limit -> value, and its end
    passing_tier: tuple[str, int] | None = None  # in place of `tier`, until that time
    keys_expire: int | None = None  # from their invite; it also holds for keys that they make
    tier_is_set: bool = False  # by the operator, and not by an invite, a provider or a front end
    first_name: str | None = None  # if they were renamed. It stays reserved for them
    former_names: tuple[str, ...] = ()  # by which staff can still find them
    avoids_borrowed: bool = False  # by their own choice, no engine that a member runs serves them
    # Of a person behind a front end:
    front_end: str | None = None  # the id of its user
    label: str = ""  # the name and address that it sends
    joined_to: str | None = None  # the id of the member who is the same person
    front_ends: tuple[str, ...] = ()  # of that member: the ids of those that they come through

    @property
    def name_keys(self) -> list[str]:
        return sorted({name_key(self.name), name_key(self.first_name or self.name)})

    @property
    def all_names(self) -> list[str]:
        return list(dict.fromkeys([self.name, self.first_name or self.name, *self.former_names]))

    @property
    def has_id_from_name(self) -> bool:
        """Whether the account was made in store format 1."""
        return self.id == name_key(self.first_name or self.name)

    def is_banned(self, now: float) -> bool:
        return self.banned and not has_passed(self.banned_until, now)


@dataclass(frozen=True)
class Key:
    """One API key of a user."""

    hash: str
    user: str  # the user's id
    created: int
    hint: str = ""  # its last characters
    label: str = ""
    expires: int | None = None
    revoked: bool = False
    admin: bool = False
    declared: bool = False  # valid only while the config file declares it
    limits: Json = field(default_factory=dict)
    lineage: str | None = None  # the first key's id, if this one was made by rotation
    _: KW_ONLY
    role: str | None = None  # viewer or moderator
    people_tier: str | None = None  # makes it a front end, whose people get this tier
    own: bool = False  # the member made it, so its limits are theirs to lift
    session: bool = False  # it stands for a sign-in on the member's page
    made_by: str | None = None  # the `meter` of the key that it was made or replaced with
    rotated_by: str | None = None  # the `meter` of the key that had it replace its forerunner
    replaced_by: str | None = None  # the id of the key that took its place, unless it had leaked

    @property
    def id(self) -> str:
        return id_of_hash(self.hash)

    @property
    def meter(self) -> str:
        """The id under which this key's limits and networks are counted.

        A rotated key keeps the id of the original, so rotation resets no count.
        """
        return self.lineage or self.id


@dataclass(frozen=True)
class Invite:
    """A code that lets people make an account in one tier."""

    hash: str
    tier: str
    uses: int
    created: int
    expires: int | None = None
    label: str = ""
    revoked: bool = False
    _: KW_ONLY
    group: str | None = None
    keys_expire: str | None = None  # a date, or a duration that starts when it is redeemed

    @property
    def id(self) -> str:
        return id_of_hash(self.hash)

    @property
    def batch(self) -> str:
        """The same for all codes that were made in one second with the same settings."""
        return hash_secret(repr(replace(self, hash="", revoked=False)))[:12]


Record = TypeVar("Record", User, Key, Invite)


def encode_record(record: User | Key | Invite) -> bytes:
    """Encodes a record as JSON for Redis. Empty keyword-only fields are left out."""
    newer = {one.name for one in fields(record) if one.kw_only}
    stored = {name: one for name, one in vars(record).items() if one or name not in newer}
    if isinstance(record, User):
        stored["name_keys"] = record.name_keys  # for the scripts, which cannot compute them
    return orjson.dumps(stored)


def as_user(stored: Json) -> User:
    if "id" not in stored:  # format 1, where `name` is the first name, from which the id was made
        stored = stored | {"id": name_key(stored["name"])}
        if "new_name" in stored:
            stored |= {"name": stored["new_name"], "first_name": stored["name"]}
    return msgspec.convert(stored, User)


def _decode_user(text: bytes | str) -> User:
    return as_user(orjson.loads(text))


def _decode(kind: type[Record], text: bytes | str) -> Record:
    return msgspec.json.decode(text, type=kind)


class IdentityTakenError(Exception):
    """Another user has that identity."""


class ConflictError(Exception):
    """The user was changed since they were read."""


class NameTakenError(ApiError):
    """Another account has that name."""

    def __init__(self) -> None:
        super().__init__(409, "name_taken", "This name is taken; choose another.", "user")


class InviteSpentError(Exception):
    """The invite is revoked, or has no use left."""


class Accounts:
    """Reads and writes users, keys and invites."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._prefix = store.prefix

    def sign_in(self, digest: str) -> tuple[Key, User, str] | None:
        """The key with this hash, its user, and their version."""
        found = self._store.run("sign_in", {"key": id_of_hash(digest)})
        if not found["key"] or not found["user"]:
            return None
        key = _decode(Key, found["key"])
        if not hmac.compare_digest(key.hash, digest):
            return None
        return key, _decode_user(found["user"]), found["version"]

    def user(self, identifier: str) -> tuple[User | None, str]:
        # The version is read first, so a change in between is seen as a conflict.
        version, member, person = self._store.call_all(
            ("HGET", self._prefix + name, identifier) for name in ("versions", "users", "people")
        )
        record = member or person
        return _decode_user(record) if record else None, (version or b"").decode()

    def users(self) -> Iterator[User]:
        """All users, including the people whom front ends have recently named."""
        records = self._store.scan_hash("people") | self._store.scan_hash("users")
        return map(_decode_user, in_turns(records.values()))

    def named(self, name: str) -> User | None:
        """The user who has this name, or had it first."""
        key = name_key(name)
        holder = self._store.call("HGET", f"{self._prefix}new_names", key)
        user = self.user(holder.decode() if holder else key)[0]
        return user if user and key in user.name_keys else None

    def see_person(self, person: User) -> User | None:
        """Records that a front end has named this person, and returns their stored account.

        Returns None if they are new, and another account has their name.
        """
        arguments = {"user": person.id, "record": encode_record(person).decode()}
        record = self._store.run("see_person", arguments).get("record")
        return _decode_user(record) if record else None

    def is_passing(self, identifier: str) -> bool:
        """Whether this is a person who will be forgotten if no front end names them again."""
        return bool(self._store.call("HEXISTS", f"{self._prefix}people", identifier))

    def user_ids(self) -> list[str]:
        return list(self._store.scan_hash("versions"))

    def names(self, identifiers: Iterable[str]) -> dict[str, str]:
        wanted = list(set(identifiers))
        found = self.users_by_id(wanted)
        return {one: found[one].name if one in found else f"({one})" for one in wanted}

    def users_by_id(self, identifiers: Iterable[str]) -> dict[str, User]:
        wanted, found = set(identifiers), dict[str, User]()
        for name in ("users", "people"):
            missing = list(wanted - found.keys())
            records = self._store.call_all(("HGET", self._prefix + name, one) for one in missing)
            found |= {
                one: _decode_user(text) for one, text in zip(missing, records, strict=True) if text
            }
        return found

    def key(self, identifier: str) -> Key | None:
        record = self._store.call("HGET", f"{self._prefix}keys", identifier)
        return _decode(Key, record) if record else None

    def list_keys(self, owner: str | None = None) -> list[Key]:
        if owner is None:
            return [_decode(Key, one) for one in in_turns(self._store.scan_hash("keys").values())]
        identifiers = self._store.call("SMEMBERS", f"{self._prefix}user_keys:{owner}")
        records = self._store.call_all(("HGET", f"{self._prefix}keys", one) for one in identifiers)
        return [_decode(Key, record) for record in records if record]

    def has_ended(self, key_id: str) -> bool:
        """Whether this key was ever revoked or deleted here, though its record may be gone."""
        return bool(self._store.call("SISMEMBER", f"{self._prefix}ended_keys", key_id))

    def has_keys(self) -> bool:
        return bool(self._store.call("HLEN", f"{self._prefix}keys"))

    def write(
        self,
        user: User,
        keys: Iterable[Key],
        version: str,
        invite: str | None = None,
        remove: Iterable[Key] = (),
    ) -> None:
        arguments = {
            "user": user.id,
            "remove": [key.id for key in remove],
            "record": encode_record(user).decode(),
            "keys": {key.id: encode_record(key).decode() for key in keys},
            "expected": version,
            "version": secrets.token_hex(8),
            "invite": invite,
        }
        result = self._store.run("write_account", without_none(arguments))
        if "conflict" in result:
            raise ConflictError
        if "name_taken" in result:
            raise NameTakenError
        if "no_invite" in result:
            raise InviteSpentError
        if "identity_taken" in result:
            raise IdentityTakenError

    def announce(self, identifier: str) -> None:
        """A hint to all processes that the user's waiting requests may have lost their right."""
        self._store.call("PUBLISH", f"{self._prefix}all", f"account {identifier}")

    def with_identity(self, identity_id: str) -> User | None:
        user = self._last_with_identity(identity_id)
        return user if user and user.identity and user.identity.id == identity_id else None

    def was_parted(self, identity_id: str) -> bool:
        """Whether the identity was unlinked from an account that still exists, after a leak."""
        user = self._last_with_identity(identity_id)
        return bool(user and user.parted_identity == identity_id)

    def _last_with_identity(self, identity_id: str) -> User | None:
        holder = self._store.call("HGET", f"{self._prefix}identities", identity_id)
        return self.user(holder.decode())[0] if holder else None

    def note_closed(self, identity_id: str, user: User) -> None:
        """Remembers the account that an identity had, before it was linked to another one."""
        self._store.call(
            "HSET",
            f"{self._prefix}identities",
            f"closed:{identity_id}",
            f"{user.id} {user.created}",
        )

    def closed_by(self, identity_id: str) -> User | None:
        noted = self._store.call("HGET", f"{self._prefix}identities", f"closed:{identity_id}")
        identifier, _, created = (noted or b"").decode().partition(" ")
        user = self.user(identifier)[0] if noted else None
        return user if user and str(user.created) == created and not user.identity else None

    def invite_uses(self, identifier: str) -> int:
        return int(self._store.call("HGET", f"{self._prefix}invite_uses", identifier) or 0)

    def invite(self, identifier: str) -> Invite | None:
        record = self._store.call("HGET", f"{self._prefix}invites", identifier)
        return _decode(Invite, record) if record else None

    def invites(self) -> list[tuple[Invite, int]]:
        """Each invite, and how often it was used."""
        used = self._store.scan_hash("invite_uses")
        return [
            (_decode(Invite, record), int(used.get(identifier, 0)))
            for identifier, record in self._store.scan_hash("invites").items()
        ]

    def write_invites(self, invites: Iterable[Invite]) -> None:
        name = f"{self._prefix}invites"
        list(self._store.call_all(("HSET", name, one.id, encode_record(one)) for one in invites))

    def spend(self, name: str, amount: int, most: int, seconds: int) -> bool:
        """Takes `amount` from an allowance of `most` in that time, unless too little is left."""
        key = f"{self._prefix}allowed:{name}"
        _, used = self._store.call_all(
            [("SET", key, 0, "NX", "EX", seconds), ("INCRBY", key, amount)]
        )
        if used > most:
            self._store.call("DECRBY", key, amount)
        return bool(used <= most)

    def count_attempt(self, kind: str, address: str, limit: int, seconds: int) -> float | None:
        """Counts one attempt from this address, such as a failed sign-in.

        Returns the seconds to wait if the address is over the limit, and otherwise None.
        """
        name = f"{kind}:{self._store.disguise(address)}"
        result = self._store.run(
            "count_attempt",
            {"id": new_id(), "name": name, "limit": limit, "window": seconds * 1000},
        )
        return result["wait"] / 1000 if result else None
