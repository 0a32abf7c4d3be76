"""Everything that must outlive the host, as one JSON document. Usage is never held whole."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, product, tee

import msgspec
import orjson

from llm_server.protocol.events import Json
from llm_server.store.accounts import Invite, Key, as_user, encode_record, id_of_hash
from llm_server.store.batches import BatchBooks
from llm_server.store.connection import Command
from llm_server.store.core import FORMAT_VERSION, READABLE_FORMATS, Store, StoreFormatError, as_dict
from llm_server.store.ledger import Ledger

Usage = Iterable[tuple[str, Mapping[str, int]]]  # "DAY:USER", and its counts

# The Redis keys that a restore changes at one moment.
_REPLACED = (
    *("users", "people", "people_seen", "new_names", "versions", "identities"),
    *("keys", "ended_keys", "invites", "invite_uses", "spending", "audit"),
)


def export_accounts(store: Store) -> Json:
    """All but usage."""

    def records(name: str) -> list[Json]:
        return [orjson.loads(record) for _, record in sorted(store.scan_hash(name).items())]

    return {
        "llm_server_backup": FORMAT_VERSION,
        # Before users, so that each key's user is in the backup.
        "keys": [key for key in records("keys") if not key.get("session")],
        "users": records("users"),
        "people": records("people"),
        "ended_keys": sorted(
            map(bytes.decode, store.call("SMEMBERS", f"{store.prefix}ended_keys"))
        ),
        "invites": records("invites"),
        "invite_uses": {name: int(used) for name, used in store.scan_hash("invite_uses").items()},
        "spending": {name: int(tokens) for name, tokens in store.scan_hash("spending").items()},
        "paid_rows": BatchBooks(store).paid_rows(),
        "audit": list(map(orjson.loads, store.call("LRANGE", f"{store.prefix}audit", 0, -1))),
    }


def export_usage(store: Store) -> Usage:
    ledger = Ledger(store)
    for name, flat in ledger.read_usage(ledger.usage_names()):
        yield name, {field: int(count) for field, count in as_dict(flat).items()}


def check(backup: Json, usage: Usage) -> None:
    """Raises unless all of a backup can be restored. `usage` is that part of it."""
    if backup.get("llm_server_backup") not in READABLE_FORMATS:
        raise StoreFormatError(
            f"This is not an llm-server backup of format {FORMAT_VERSION} or less."
        )
    try:
        len(backup["users"])
        sum(1 for _ in _account_writes("", backup))
        sum(1 for _ in _usage_writes("", "", usage))
        sum(1 for _ in _paid_row_writes("", backup))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StoreFormatError(f"The backup is damaged: {error!r}") from None


def restore(store: Store, backup: Json, usage: Usage) -> None:
    """Replaces the accounts at one moment, and usage bit by bit. The backup must be checked."""
    prefix, draft = store.prefix, f"{store.prefix}restoring:"
    store.call("UNLINK", *(draft + name for name in (*_REPLACED, "usage_index")))
    _send(store, _account_writes(draft, backup))
    _replace_accounts(store, draft, backup["keys"])
    _send(store, _usage_writes(prefix, draft, usage))
    _drop_other_usage(store, f"{draft}usage_index")
    _send(store, _paid_row_writes(prefix, backup))


def _send(store: Store, commands: Iterable[Command]) -> None:
    for _ in store.call_all(commands):
        pass


def _replace_accounts(store: Store, draft: str, keys: list[Json]) -> None:
    owned = defaultdict[str, set[str]](set, {user: set() for user in store.scan_hash("users")})
    for key in keys:
        owned[key["user"]].add(id_of_hash(key["hash"]))
    prefix = store.prefix
    filled = [name for name in _REPLACED if store.call("EXISTS", draft + name)]
    renames = (("RENAME", draft + name, prefix + name) for name in filled)
    emptying = ("UNLINK", *(prefix + name for name in _REPLACED))
    store.transact([emptying, *renames, ("SET", f"{prefix}format", FORMAT_VERSION)])

    def key_lists() -> Iterator[Command]:
        for user, identifiers in owned.items():
            yield "UNLINK", f"{prefix}user_keys:{user}"
            if identifiers:
                yield "SADD", f"{prefix}user_keys:{user}", *identifiers

    _send(store, key_lists())


def _drop_other_usage(store: Store, restored: str) -> None:
    names, again = tee(Ledger(store).usage_names())
    scores = store.call_all(("ZSCORE", restored, name) for name in again)

    def deletions() -> Iterator[Command]:
        for name, score in zip(names, scores, strict=True):
            if score is None:
                yield "UNLINK", *Ledger(store).usage_keys(name)
                yield "ZREM", f"{store.prefix}usage_index", name

    _send(store, deletions())
    store.call("UNLINK", restored)


def _account_writes(prefix: str, backup: Json) -> Iterator[Command]:
    users, people = (list(map(as_user, backup.get(name, ()))) for name in ("users", "people"))
    for user in (*people, *users):
        for name_key in user.name_keys:
            yield "HSET", f"{prefix}new_names", name_key, user.id
    for person in people:
        yield "HSET", f"{prefix}people", person.id, encode_record(person)
        yield "ZADD", f"{prefix}people_seen", int(time.time() * 1000), person.id
    for user in users:
        if user.parted_identity:
            yield "HSETNX", f"{prefix}identities", user.parted_identity, user.id
        if user.identity:
            yield "HSET", f"{prefix}identities", user.identity.id, user.id
        yield "HSET", f"{prefix}users", user.id, encode_record(user)
        yield "HSET", f"{prefix}versions", user.id, secrets.token_hex(8)
    for identifier in backup.get("ended_keys", ()):
        yield "SADD", f"{prefix}ended_keys", str(identifier)
    for key in msgspec.convert(backup["keys"], list[Key]):
        yield "HSET", f"{prefix}keys", key.id, encode_record(key)
    for invite in msgspec.convert(backup["invites"], list[Invite]):
        yield "HSET", f"{prefix}invites", invite.id, encode_record(invite)
    for identifier, used in backup["invite_uses"].items():
        yield "HSET", f"{prefix}invite_uses", identifier, int(used)
    for name, tokens in backup.get("spending", {}).items():
        yield "HSET", f"{prefix}spending", name, int(tokens)
    for entry in backup["audit"]:
        yield "RPUSH", f"{prefix}audit", orjson.dumps(entry)


def _usage_writes(prefix: str, draft: str, usage: Usage) -> Iterator[Command]:
    usage = iter(usage)
    while some := list(islice(usage, 200)):
        days: list[str | int] = [
            one for name, _ in some for one in (int(name.partition(":")[0]), name)
        ]
        kinds = ("usage", "usage_details")
        yield "UNLINK", *(f"{prefix}{kind}:{name}" for name, _ in some for kind in kinds)
        for (name, counts), kind in product(some, kinds):
            own = (pair for pair in counts.items() if kind == kinds["\t" in pair[0]])
            fields: list[str | int] = [one for field, count in own for one in (field, int(count))]
            if fields:
                yield "HSET", f"{prefix}{kind}:{name}", *fields
        yield "ZADD", f"{prefix}usage_index", *days
        yield "ZADD", f"{draft}usage_index", *days


def _paid_row_writes(prefix: str, backup: Json) -> Iterator[Command]:
    """The usage has these rows, so a batch that goes on must not be charged for them again."""
    for batch, bits in backup.get("paid_rows", {}).items():
        yield "SET", f"{prefix}batch_paid:{batch}", bytes.fromhex(bits)
