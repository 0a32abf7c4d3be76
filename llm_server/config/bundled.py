"""The schemas and example configs, which sit inside a wheel and at the top of a checkout."""

import json
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parent.parent


def bundled_text(relative: str) -> str:
    root = _PACKAGE / "bundled"
    return ((root if root.is_dir() else _PACKAGE.parent) / relative).read_text(encoding="utf-8")


def bundled_schema(name: str) -> dict[str, Any]:
    schema: dict[str, Any] = json.loads(bundled_text(f"schemas/{name}.json"))
    return schema
