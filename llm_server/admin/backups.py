"""Backup files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path
from typing import Any

import ijson
import orjson

from llm_server.accounts.keys import Keys
from llm_server.accounts.restoring import Restoring
from llm_server.config.settings import Config
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json
from llm_server.store import archive
from llm_server.store.accounts import Accounts
from llm_server.store.core import Store, StoreFormatError
from llm_server.store.ledger import Ledger
from llm_server.store.queue import OTHER_QUEUE, Queue


def write_backup(store: Store, target: Path, keep: int | None) -> Path:
    if keep:
        target.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = target if target.is_dir() else None
    path = folder / f"llm-server-{datetime.now(UTC):%Y%m%d-%H%M%S}.json" if folder else target
    draft = path.with_name(f".{path.name}.new")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(orjson.dumps(archive.export_accounts(store))[:-1] + b',"usage":{')
        for number, (name, counts) in enumerate(archive.export_usage(store)):
            file.write(b"," * bool(number) + orjson.dumps({name: counts})[1:-1])
        file.write(b"}}")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    if folder and keep:
        for old in sorted(folder.glob("llm-server-????????-??????.json"))[:-keep]:
            old.unlink()
    return path


@dataclass(frozen=True)
class Restored:
    """What a restore has done."""

    users: int
    keys: int
    saved: Path | None  # the backup of what was there before
    kept_ended: list[str]
    kept_admins: list[str]
    brought_back: list[str]  # the names of accounts that the store did not have
    has_admin: bool


def restore_backup(
    store: Store, config: Config, path: Path, replace: bool, exactly: bool, *, now: float
) -> Restored:
    def usage() -> archive.Usage:
        if backup.get("usage") != {}:
            raise ValueError("it has no usage")
        for section, name, counts in _entries(path):
            if section == "usage" and name:
                yield name, counts

    try:
        backup = _all_but_usage(path)
    except (ijson.JSONError, ValueError, RecursionError):
        raise StoreFormatError(f"{path} is not a whole llm-server backup.") from None
    archive.check(backup, usage())
    if not Queue(store).take_over():  # that release could not read what we are about to write
        raise StoreFormatError(OTHER_QUEUE)
    accounts, saved = Accounts(store), None
    if accounts.has_keys():
        if not replace:
            message = "The store has users. Give --replace to put the backup in their place."
            raise ApiError(409, None, message)
        (folder := Path(config.data_dir)).mkdir(mode=0o700, parents=True, exist_ok=True)
        name = f"before-restore-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.json"
        saved = write_backup(store, folder / name, None)
    restoring = Restoring(backup, archive.export_accounts(store), now)
    written = restoring.exactly() if exactly else restoring.with_endings_kept()
    archive.restore(store, written, usage())
    admins = Keys(accounts, Ledger(store), config, lambda: now).of_admins()
    owners = accounts.users_by_id(key.user for key in admins).values()
    return Restored(
        len(backup["users"]),
        len(backup["keys"]),
        saved,
        restoring.kept_ended,
        restoring.kept_admins,
        restoring.brought_back if saved else [],
        any(not owner.is_banned(now) for owner in owners),
    )


def _all_but_usage(path: Path) -> Json:
    """Reads the file to its end, so one that is cut off is noticed. `usage` comes out empty."""
    return {section: value for section, name, value in _entries(path) if not name}


def _entries(path: Path) -> Iterator[tuple[str, str, Any]]:
    """Yields (section, name, value) for the parts of a backup, without loading it whole.

    Each top-level section comes once, with an empty name. The large `usage` section comes as an
    empty dict, followed by each of its entries under its own name.
    """
    with path.open("rb") as file:
        events = ijson.basic_parse(file, use_float=True)
        if next(events)[0] != "start_map":
            raise ValueError
        for event, section in events:
            if event != "map_key":
                continue
            first = next(events)
            if section != "usage" or first[0] != "start_map":
                yield section, "", _value(first, events)
                continue
            yield section, "", {}
            while (key := next(events))[0] == "map_key":
                yield section, key[1], _value(next(events), events)


def _value(first: tuple[str, Any], events: Iterator[tuple[str, Any]]) -> Any:
    """Builds one JSON value from parser events.

    ijson's own builders are not used, since they keep every key that they have seen in memory.
    """
    if first[0] == "start_map":
        return {
            key: _value(next(events), events)
            for _, key in takewhile(lambda one: one[0] == "map_key", events)
        }
    if first[0] == "start_array":
        return [_value(one, events) for one in takewhile(lambda one: one[0] != "end_array", events)]
    return first[1]
