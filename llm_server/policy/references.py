"""Rewrites each `$ref` that names an `$id` of its own schema as a path from the root (`#/...`).

An engine then needs no resolver that might fetch a URL, and xgrammar, which follows only such
paths, enforces the reference.
"""

from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import urljoin

from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json

MAX_IDS = 2000  # and references to them, in one field of a request
MAX_PATH = 512  # characters of the path to an `$id`, and of the `$id` itself


def point_at_own_ids(field: str, schemas: list[object]) -> None:
    """Changes the schemas in place. A reference that names nothing in its own stays as it is."""
    count = 0
    for schema in schemas:
        paths, references = dict[str, tuple[str, Json]](), []
        for node, path, base in _objects(schema, "#", ""):
            target = node.get("$ref")
            if has_id := isinstance(node.get("$id"), str):
                paths.setdefault(base, (path, node))
            if is_by_name := isinstance(target, str) and not target.startswith("#"):
                references.append((node, _joined(base, str(target))))
            if (count := count + has_id + is_by_name) > MAX_IDS:
                raise invalid(field, f"at most {MAX_IDS:,} `$id`s and references to them are read")
        for node, target in references:
            name, _, inside = target.partition("#")
            if name in paths and inside[:1] in ("", "/"):
                node["$ref"] = paths[name][0] + inside
        for _, node in paths.values() if references else ():
            del node["$id"]  # else the paths below it would start from it


def _objects(value: object, path: str, base: str) -> Iterator[tuple[Json, str, str]]:
    """Each object, with its path and the `$id` that is in force there."""
    if len(path) > MAX_PATH or not isinstance(value, dict | list):
        return
    if isinstance(value, dict):
        if isinstance(own := value.get("$id"), str):
            base = _joined(base, own).removesuffix("#")
        yield value, path, base
    for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(inner, dict | list):
            escaped = str(step).replace("~", "~0").replace("/", "~1")
            yield from _objects(inner, f"{path}/{escaped}", base)


def _joined(base: str, name: str) -> str:
    with suppress(ValueError):
        return urljoin(base, name[:MAX_PATH])[:MAX_PATH]
    return name[:MAX_PATH]
