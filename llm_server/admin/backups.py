"""Backup files."""

import os
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path
from typing import Any

import ijson
import orjson

from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json
from llm_server.store import archive
from llm_server.store.accounts import Accounts
from llm_server.store.core import Store, StoreFormatError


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


def restore_backup(store: Store, path: Path, replace: bool) -> Json:
    def usage() -> archive.Usage:
        return (
            (name, counts)
            for section, name, counts in _entries(path)
            if section == "usage" and name
        )

    try:
        backup = _all_but_usage(path)
    except (ijson.JSONError, ValueError, RecursionError):
        raise StoreFormatError(f"{path} is not a whole llm-server backup.") from None
    if not replace and Accounts(store).has_keys():
        raise ApiError(
            409, None, "The store has users. Give --replace to put the backup in their place."
        )
    archive.restore(store, backup, usage if backup.get("usage") == {} else None)
    return {"users": len(backup["users"]), "keys": len(backup["keys"])}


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
