"""Large plain replies. Their logprobs and embeddings are kept as JSON from the moment they arrive.

As Python objects they would take ten times the memory, and seconds to write in one go.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import orjson

from llm_server.protocol.events import Delta

_WRITE_BYTES = 256 * 1024


def compact(deltas: list[Delta]) -> int:
    """Encodes the bulk of each delta in place. Returns the bytes of it."""
    size = 0
    for delta in deltas:
        if delta.embedding is not None:
            delta.embedding = msgspec.Raw(msgspec.json.encode(delta.embedding))
            size += len(delta.embedding)
        for name, values in (logprobs := delta.logprobs or {}).items():
            if values:
                # Leave out the brackets, so that the pieces of several deltas can be joined into
                # one list.
                logprobs[name] = [msgspec.Raw(orjson.dumps(values)[1:-1])]
                size += len(logprobs[name][0])
    return size


def written(payload: object) -> Iterator[bytes]:
    """The JSON of a reply that holds such parts, in pieces."""
    buffer = bytearray()
    for part in _parts(payload):
        buffer += part
        if len(buffer) >= _WRITE_BYTES:
            yield bytes(buffer)
            buffer.clear()
    yield bytes(buffer)


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, dict) and value:
        for position, (name, inner) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if position else b"{", orjson.dumps(name))
            yield from _parts(inner)
        yield b"}"
    elif isinstance(value, list) and value:
        for position, inner in enumerate(value):
            yield b"," if position else b"["
            yield from _parts(inner)
        yield b"]"
    else:
        yield value if isinstance(value, msgspec.Raw) else orjson.dumps(value)
