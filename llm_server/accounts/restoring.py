"""What a restore keeps of the present store: all that has been ended since the backup. No I/O.

Both the store and the backup are given as store/archive.py exports them.
"""

from dataclasses import replace
from typing import Any

import msgspec
import orjson

from llm_server.accounts.standing import is_usable, with_ban_of
from llm_server.accounts.values import name_of
from llm_server.protocol.events import Json
from llm_server.store.accounts import Invite, Key, User, as_user, encode_record


class Restoring:
    """Works out the accounts that are to be written, and what to tell the operator of them."""

    def __init__(self, backup: Json, present: Json, now: float) -> None:
        backup = _with_present_people(backup, present)
        self._backup, self._present, self._now = backup, present, now
        self._users = {user.id: user for user in map(as_user, backup["users"])}
        self._users_now = {user.id: user for user in map(as_user, present["users"])}
        self.kept_ended: list[str] = []
        self.kept_admins: list[str] = []
        self.brought_back = [
            user.name for user in self._users.values() if user.id not in self._users_now
        ]

    def exactly(self) -> Json:
        """The backup as it is. Only the audit trail keeps what has happened since."""
        entries = {orjson.dumps(one) for one in self._backup["audit"]}
        later = [one for one in self._present["audit"] if orjson.dumps(one) not in entries]
        audit = sorted([*later, *self._backup["audit"]], key=lambda one: one["time"], reverse=True)
        # A later restore must still know of the ended keys that this backup lacks.
        known = {key.id for key in _records(self._backup, "keys", Key) if not key.revoked}
        return self._backup | {"audit": audit, "ended_keys": sorted(self._ended_keys() - known)}

    def with_endings_kept(self) -> Json:
        users, uses = self._keep_bans(), dict(self._backup["invite_uses"])
        for identifier, used in self._present["invite_uses"].items():
            if used > uses.get(identifier, 0):
                uses[identifier] = used
        keys, invites = self._keep_keys_ended(), self._keep_invites_ended(uses)
        if not self._has_admin(users, keys):
            users, keys = self._with_present_admins(users, keys)
        identifiers = {user.id for user in users}
        people = [
            one for one in self._backup.get("people", ()) if as_user(one).id not in identifiers
        ]
        records: dict[str, list[Any]] = {"users": users, "keys": keys, "invites": invites}
        return (
            self.exactly()
            | {
                name: [orjson.loads(encode_record(one)) for one in records[name]]
                for name in records
            }
            | {"people": people, "invite_uses": uses, "ended_keys": sorted(self._ended_keys())}
        )

    def _has_admin(self, users: list[User], keys: list[Key]) -> bool:
        allowed = {user.id for user in users if not user.is_banned(self._now)}
        return any(self._is_admins(key) and key.user in allowed for key in keys)

    def _is_admins(self, key: Key) -> bool:
        return key.admin and is_usable(key, now=self._now)

    def _with_present_admins(
        self, users: list[User], keys: list[Key]
    ) -> tuple[list[User], list[Key]]:
        """Every admin key of the backup has ended since, so those that took their place stay."""
        users_by_id, keys_by_id = {one.id: one for one in users}, {one.id: one for one in keys}
        for key in filter(self._is_admins, _records(self._present, "keys", Key)):
            if (admin := self._users_now[key.user]).is_banned(self._now):
                continue
            others = (one for one in users if one.id != admin.id)
            if any(set(one.name_keys) & set(admin.name_keys) for one in others):
                admin = replace(admin, name=f"{admin.name[:110]} {admin.id}", first_name=None)
            if admin.id in self._users:
                admin = replace(users_by_id[admin.id], banned=False, banned_until=None)
            else:
                admin = replace(admin, identity=None)  # it may be another's in the backup
            users_by_id[admin.id], keys_by_id[key.id] = admin, key
            self.kept_admins.append(f"the key {name_of(key.label, key.hint)} of {admin.name}")
        return list(users_by_id.values()), list(keys_by_id.values())

    def _ended_keys(self) -> set[str]:
        both = self._backup, self._present
        revoked = {key.id for one in both for key in _records(one, "keys", Key) if key.revoked}
        return revoked.union(*(one.get("ended_keys", ()) for one in both))

    def _keep_bans(self) -> list[User]:
        users = dict(self._users)
        names = {key for user in users.values() for key in user.name_keys}
        for present in self._users_now.values():
            if not (user := users.get(present.id)):
                # Without their account, they could sign in again, or be named again by a front end.
                if present.is_banned(self._now) and names.isdisjoint(present.name_keys):
                    users[present.id] = replace(present, joined_to=None)
                    self.kept_ended.append(f"the access of {present.name}, who is banned")
                continue
            users[user.id] = self._with_endings_of(present, user)
        return list(users.values())

    def _with_endings_of(self, present: User, user: User) -> User:
        """The backup's `user`, without the access that their present account has lost."""
        kept = with_ban_of(present, user, self._now)
        # A joined person's ban is stored with the member, and the backup may lack that join.
        member = self._users_now.get(present.joined_to or "")
        if member and member.id != user.joined_to:
            kept = with_ban_of(member, kept, self._now)
        if kept != user:
            self.kept_ended.append(f"the access of {user.name}, who is banned")
        if user.joined_to not in (None, present.joined_to):
            self.kept_ended.append(f"the join of {user.name} to a member, which was undone")
            kept = replace(kept, joined_to=None)
        if user.identity and user.identity.id != (present.identity and present.identity.id):
            self.kept_ended.append(f"the sign-in of {user.name}, which was unlinked")
            kept = replace(kept, identity=None, parted_identity=present.parted_identity)
        elif user.identity and present.identity and present.identity.left:
            kept = replace(kept, identity=present.identity)
        return replace(kept, avoids_borrowed=user.avoids_borrowed or present.avoids_borrowed)

    def _keep_keys_ended(self) -> list[Key]:
        ended, keys = self._ended_keys(), []
        keys_now = {key.id: key for key in _records(self._present, "keys", Key)}
        for key in _records(self._backup, "keys", Key):
            present = keys_now.get(key.id, key)
            has_ended = key.id in ended or not is_usable(present, now=self._now)
            if has_ended and is_usable(key, now=self._now):
                owner = self._users[key.user].name if key.user in self._users else key.user
                self.kept_ended.append(f"the key {name_of(key.label, key.hint)} of {owner}")
            keys.append(
                replace(key, revoked=True)
                if key.id in ended or (has_ended and key != present)
                else key
            )
        return keys

    def _keep_invites_ended(self, uses: dict[str, int]) -> list[Invite]:
        revoked = {one.id for one in _records(self._present, "invites", Invite) if one.revoked}
        invites = []
        for one in _records(self._backup, "invites", Invite):
            was_open = not one.revoked and self._backup["invite_uses"].get(one.id, 0) < one.uses
            if was_open and (one.id in revoked or uses.get(one.id, 0) >= one.uses):
                self.kept_ended.append(f"the invite {one.id}")
            invites.append(replace(one, revoked=True) if one.id in revoked else one)
        return invites


def _with_present_people(backup: Json, present: Json) -> Json:
    """A front end's person may have got files since. Deleting that front end must find them."""
    users = list(map(as_user, backup["users"]))
    known, names = {user.id for user in users}, {key for user in users for key in user.name_keys}
    kept = [
        User(one.name, one.tier, one.created, id=one.id, front_end=one.front_end, label=one.label)
        for one in map(as_user, present["users"])
        if one.front_end in known and one.id not in known and names.isdisjoint(one.name_keys)
    ]
    known = {one.id for one in kept}
    return backup | {
        "users": [*backup["users"], *(orjson.loads(encode_record(one)) for one in kept)],
        "people": [one for one in backup.get("people", ()) if as_user(one).id not in known],
    }


def _records(export: Json, name: str, kind: type[Any]) -> list[Any]:
    return [msgspec.convert(one, kind) for one in export[name]]
