"""The parsers that we wrote. Each target takes any bytes, and asserts what must hold for them."""

import base64
import gzip
import io
import json
import re
import struct
from contextlib import suppress

import msgspec
import zstandard

from llm_server.accounts.user_csv import MAX_ROWS, read_user_file
from llm_server.accounts.who import Who
from llm_server.config.settings import HttpSettings
from llm_server.policy.grammar_cost import GrammarCost
from llm_server.policy.images import pixels_of
from llm_server.protocol import json_body
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Usage
from llm_server.protocol.sse import SseParser
from llm_server.relay.frames import read_frames
from llm_server.relay.messages import decode_update
from llm_server.web.server.bodies import Body, BodyBudget

HEADER = struct.Struct("!12scQI")
LIMIT = 300
BUDGET = BodyBudget()


def sse(data):
    """However the bytes arrive, the events are those that a plain reading gives."""
    step, stream = data[0] % 16 + 1 if data else 1, data[1:]
    parser, expected, held = SseParser(), [], []
    got = [one for at in range(0, len(stream), step) for one in parser.feed(stream[at : at + step])]
    for line in re.split(rb"\r\n|\r|\n", stream)[:-1]:
        if line.startswith(b"data:"):
            held.append(line[5:].removeprefix(b" "))
        elif held and not line:
            expected.append(b"\n".join(held))
            held = []
    assert got == expected


def frames(data):
    """What is read is exactly what was sent, or the message is refused."""
    try:
        read = list(read_frames(data))
    except ValueError:
        return
    assert data == b"".join(
        HEADER.pack(bytes.fromhex(job), kind, number, len(body)) + body
        for job, kind, number, body in read
    )


def updates(data):
    try:
        update = decode_update(data)
    except msgspec.DecodeError:
        return
    update.copy_to(Usage())
    assert isinstance(update.end and update.end.exception(), Exception | None)


def _depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(_depth, inner), default=0) if isinstance(value, dict | list) else 0


def _structure(value):
    if not isinstance(value, list):
        return b""
    return b"[%b]" % b",".join(map(_structure, value))


def body_shape(data):
    """The quick look at a body agrees with a real parser, wherever its slices are cut."""
    size, json_body._SLICE_BYTES = json_body._SLICE_BYTES, data[0] % 16 + 1 if data else 1
    try:
        seen, parsed = json_body._structure(data[1:]), json_body.parse_object(data[1:])
    except ApiError as error:
        assert error.status in (400, 413)
        return
    finally:
        json_body._SLICE_BYTES = size
    assert _depth(parsed) <= json_body.MAX_DEPTH
    text = data[1:].decode("utf-8-sig")
    assert seen == _structure(json.loads(text, object_pairs_hook=lambda all: [v for _, v in all]))


def body_size(data):
    """No encoding gives more than the limit, and the budget gets everything back."""
    encoding = ("", "gzip", "deflate", "zstd")[data[0] % 4 if data else 0]
    environ = {"wsgi.input": io.BytesIO(data[1:]), "HTTP_CONTENT_ENCODING": encoding}
    body = Body(environ, HttpSettings(), BUDGET, Who.member("ann"))
    try:
        assert len(body.decoded(body.read(LIMIT), LIMIT)) <= LIMIT
    except ApiError as error:
        assert error.status in (400, 413)
    body.release()
    assert BUDGET._total == 0


def user_csv(data):
    try:
        rows, _ = read_user_file(data.decode(errors="replace"))
    except ApiError as error:
        assert error.status == 400
        return
    assert 0 < len(rows) <= MAX_ROWS
    assert not any(re.search("[\r\n]", row["user"]) for _, row in rows)


def schema_cost(data):
    cost, text = GrammarCost("schema"), data.decode(errors="replace")
    with suppress(ApiError):
        cost.add_regex(text)
        cost.add_schema(json_body.parse_object(data))
    assert cost.reading_ms >= 0


def image_size(data):
    assert pixels_of("data:image/png;base64," + base64.b64encode(data).decode()) >= 0


# Each target, with inputs from which the fuzzer starts.
TARGETS = {
    sse: [b"\3data: a\r\ndata:b\r\n\r\n: c\n\nevent: d\rdata: e\r\r"],
    frames: [(HEADER.pack(b"j" * 12, b"d", 7, 2) + b"hi") * 2],
    updates: [
        b'{"usage":[1,2,3,4,true],"deltas":[],"end":{"fault":["a",true,false],"kind":"A"}}',
        b'{"usage":[1,2,3,4,true],"end":{"error":[400,null,"a","b",1.5],"details":{"room":1}}}',
    ],
    body_shape: [
        b'\2{"a":[1,{"b\\\\":"[\\"{,"}],"c":"\\ud83d"}',
        b'\0{"a":%b}' % (b"[" * 63 + b"]" * 63),
    ],
    body_size: [
        b"\1" + gzip.compress(b"a" * LIMIT, mtime=0),
        b"\3" + zstandard.compress(b"ab" * LIMIT),
    ],
    user_csv: [
        b'Members\nuser;tier;expiry\n"Ann";chat;2030-01-01\n',
        b"name,email,key\na,b,c\nd,,\n",
    ],
    schema_cost: [
        b"^(?:[a-z]{2,10}|\\d+.?){3}$",
        b'{"$defs":{"a":[{"enum":[1]}]},"allOf":[{"$ref":"#/$defs/a/0"}],"minItems":2,"minimum":1}',
    ],
    image_size: [
        b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1",
        b"\xff\xd8\xff\xe0\0\4ab\xff\xc0\0\x11\x08\0\1\0\1",
        *(
            b"GIF89a\1\0\1\0",
            b"RIFF\0\0\0\0WEBPVP8X",
            b"II*\0\x08\0\0\0\1\0",
            b"\0\0\0\x18ftypavif",
        ),
    ],
}
