"""Everything that must outlive the host, as one JSON document. Usage is never held whole."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice, product, tee

import msgspec
import orjson

from llm_server.protocol.events import Json
from llm_server.store.accounts import Invite, Key, as_user, encode_record, id_of_hash, user_id
from llm_server.store.connection import Command
from llm_server.store.core import FORMAT_VERSION, Store, StoreFormatError, as_dict
from llm_server.store.ledger import Ledger

Usage = Iterable[tuple[str, Mapping[str, int]]]  # "DAY:USER", and its counts

SECTIONS = ("users", "keys", "invites", "invite_uses", "spending", "audit")
_REPLACED = (
    *SECTIONS,
    "versions",
    "identities",
    "new_names",
)  # the Redis keys that change at one moment


def export(store: Store) -> Json:
    return export_accounts(store) | {"usage": dict(export_usage(store))}


def export_accounts(store: Store) -> Json:
    """All but usage."""

    def records(name: str) -> list[Json]:
        return [orjson.loads(record) for _, record in sorted(store.scan_hash(name).items())]

    return {
        "llm_server_backup": FORMAT_VERSION,
        # Before users, so that each key's user is in the backup.
        "keys": [key for key in records("keys") if not key.get("session")],
        "users": records("users"),
        "invites": records("invites"),
        "invite_uses": {name: int(used) for name, used in store.scan_hash("invite_uses").items()},
        "spending": {name: int(tokens) for name, tokens in store.scan_hash("spending").items()},
        "audit": list(map(orjson.loads, store.call("LRANGE", f"{store.prefix}audit", 0, -1))),
    }


def export_usage(store: Store) -> Usage:
    ledger = Ledger(store)
    for name, flat in ledger.read_usage(ledger.usage_names()):
        yield name, {field: int(count) for field, count in as_dict(flat).items()}


def restore(store: Store, backup: Json, usage: Callable[[], Usage] | None = None) -> None:
    """Checks all of it, and then replaces the accounts at one moment, and usage bit by bit.

    `usage` reads the backup's usage from its start, where that is not in `backup` itself.
    """
    if backup.get("llm_server_backup") != FORMAT_VERSION:
        raise StoreFormatError(f"This is not an llm-server backup of format {FORMAT_VERSION}.")
    usage = usage or (lambda: backup["usage"].items())
    prefix, draft = store.prefix, f"{store.prefix}restoring:"
    try:
        sum(1 for _ in _account_writes(draft, backup))
        sum(1 for _ in _usage_writes(prefix, draft, usage()))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise StoreFormatError(f"The backup is damaged: {error!r}") from None
    store.call("UNLINK", *(draft + name for name in (*_REPLACED, "usage_index")))
    _send(store, _account_writes(draft, backup))
    _replace_accounts(store, draft, backup["keys"])
    _send(store, _usage_writes(prefix, draft, usage()))
    _drop_other_usage(store, f"{draft}usage_index")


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
    store.transact([("UNLINK", *(prefix + name for name in _REPLACED)), *renames])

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
    for user in map(as_user, backup["users"]):
        if user.first_name:
            yield "HSET", f"{prefix}new_names", user_id(user.name), user.id
        if user.identity:
            yield "HSET", f"{prefix}identities", user.identity.id, user.id
        yield "HSET", f"{prefix}users", user.id, encode_record(user)
        yield "HSET", f"{prefix}versions", user.id, secrets.token_hex(8)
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
    while batch := list(islice(usage, 200)):
        days: list[str | int] = [
            one for name, _ in batch for one in (int(name.partition(":")[0]), name)
        ]
        kinds = ("usage", "usage_details")
        yield "UNLINK", *(f"{prefix}{kind}:{name}" for name, _ in batch for kind in kinds)
        for (name, counts), kind in product(batch, kinds):
            own = (pair for pair in counts.items() if kind == kinds["\t" in pair[0]])
            fields: list[str | int] = [one for field, count in own for one in (field, int(count))]
            if fields:
                yield "HSET", f"{prefix}{kind}:{name}", *fields
        yield "ZADD", f"{prefix}usage_index", *days
        yield "ZADD", f"{draft}usage_index", *days
