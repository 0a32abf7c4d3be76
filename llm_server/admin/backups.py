"""Backup files."""

import os
from datetime import UTC, datetime
from pathlib import Path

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
    content = orjson.dumps(archive.export(store))
    draft = path.with_name(f".{path.name}.new")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    if folder and keep:
        for old in sorted(folder.glob("llm-server-????????-??????.json"))[:-keep]:
            old.unlink()
    return path


def restore_backup(store: Store, path: Path, replace: bool) -> Json:
    try:
        backup = dict(orjson.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise StoreFormatError(f"{path} is not a whole llm-server backup.") from None
    if not replace and Accounts(store).has_keys():
        raise ApiError(
            409, None, "The store has users. Give --replace to put the backup in their place."
        )
    archive.restore(store, backup)
    return {"users": len(backup["users"]), "keys": len(backup["keys"])}
