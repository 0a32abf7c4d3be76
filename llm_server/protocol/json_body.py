"""Parses a request's JSON, bounding the work before it is done."""

import gc
import re

import orjson

from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json

MAX_VALUES = 1_000_000
MAX_CONTAINERS = 120_000  # objects and lists, which cost far more than numbers
MAX_DEPTH = 64

_CONTAINERS = frozenset({dict, list})
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_SLICE_BYTES = 256 * 1024
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def parse_object(raw: bytes) -> Json:
    raw = raw.removeprefix(b"\xef\xbb\xbf")
    if len(raw) >= MAX_VALUES:
        _check_shape(raw)
    try:
        value = orjson.loads(raw)
    except orjson.JSONDecodeError:
        _check_shape(raw)
        value = _parse_repaired(raw)
    if 2 * MAX_DEPTH < len(raw) < MAX_VALUES:
        _check_parsed(value)
    if not isinstance(value, dict):
        raise ApiError(400, None, "The request body must be a JSON object.")
    return value


def _check_shape(raw: bytes) -> None:
    if len(raw) < MAX_VALUES and raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH:
        return
    structure = _structure(raw)
    brackets = structure.replace(b",", b"")
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise _too_many_containers()
    for _ in range(MAX_DEPTH):  # each pass removes the innermost level
        brackets = brackets.replace(b"[]", b"")
    if b"[]" in brackets or b"[" * MAX_DEPTH in brackets:
        raise _too_deep()


def _check_parsed(value: object) -> None:
    """The same limits, checked far more quickly, for a body that is small enough to parse."""
    values, level = [], [value]
    for _ in range(MAX_DEPTH):
        values += level
        # This gives the entries of each list and object, ten times as fast as a loop would.
        if not (level := gc.get_referents(*level)):
            break
    if _count_containers(level):
        raise _too_deep()
    if len(values) > MAX_CONTAINERS and _count_containers(values) > MAX_CONTAINERS:
        raise _too_many_containers()


def _count_containers(values: list[object]) -> int:
    return sum(type(value) in _CONTAINERS for value in values)


def _too_many_containers() -> ApiError:
    message = f"The request body holds more than {MAX_CONTAINERS:,} JSON objects and lists."
    return ApiError(413, "request_too_large", message)


def _too_deep() -> ApiError:
    return ApiError(400, None, f"The request body is nested deeper than {MAX_DEPTH} levels.")


def _structure(raw: bytes) -> bytes:
    """The brackets and commas outside strings. Read in slices, to bound the memory."""
    found, quotes, size, escaped = [], 0, 0, b""
    for start in range(0, len(raw), _SLICE_BYTES):
        plain = (
            (escaped + raw[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        )
        escaped = b"\\" if plain.endswith(b"\\") else b""
        parts = plain.translate(_BRACES_TO_BRACKETS, _NOT_STRUCTURE).split(b'"')
        found.append(b"".join(parts[quotes % 2 :: 2]))
        quotes, size = quotes + len(parts) - 1, size + len(found[-1])
        if quotes > 2 * MAX_VALUES or size > MAX_VALUES:
            raise _too_many_values()
    return b"".join(found)


def _too_many_values() -> ApiError:
    message = f"The request body holds more than {MAX_VALUES:,} JSON values."
    return ApiError(413, "request_too_large", message)


def repair_surrogates(raw: bytes) -> bytes:
    """Half a surrogate pair, left by a client that cut a string, becomes U+FFFD."""
    # With escaped backslashes spelled another way, every backslash starts an escape.
    spelled = raw.replace(b"\\\\", b"\\u005c") if b"\\u" in raw else raw
    repaired, count = _LONE_SURROGATE.subn(rb"\\ufffd", spelled, count=100_000)
    return repaired if count else raw


def _parse_repaired(raw: bytes) -> object:
    try:
        return orjson.loads(repair_surrogates(raw))
    except orjson.JSONDecodeError as error:
        message = f"The request body is not valid JSON: {error.msg} (character {error.pos})."
        raise ApiError(400, None, message) from None


def object_or_none(text: str, inside_levels: int = 0) -> Json | None:
    """Parses JSON that sits inside a string, such as a tool call's arguments.

    With `inside_levels`, it must also be fit to stand that deep in a request.
    """
    try:
        if inside_levels:
            _check_shape(b"[" * inside_levels + text.encode() + b"]" * inside_levels)
        return parse_object(text.encode())
    except ApiError:
        return None
