"""Our response class must put the same bytes on the wire as gunicorn's own."""

import re
from types import SimpleNamespace

import pytest
from gunicorn.config import Config
from gunicorn.http import wsgi

from llm_server.web.server.lean_gunicorn import LeanResponse


class SlowSocket:
    """Takes only a few bytes in each `send`, as a full buffer would."""

    def __init__(self):
        self.sent = b""

    def send(self, data):
        self.sent += data[:7]
        return len(data[:7])

    def sendall(self, data):
        self.sent += data


def on_the_wire(kind, status, headers, pieces, method="GET", version=(1, 1)):
    request = SimpleNamespace(method=method, version=version, should_close=lambda: version < (1, 1))
    response = kind(request, wire := SlowSocket(), Config())
    response.start_response(status, headers)
    for piece in pieces:
        response.write(piece)
    response.close()
    return re.sub(rb"\d\d:\d\d:\d\d", b"TIME", wire.sent), response.sent


@pytest.mark.parametrize("version", [(1, 0), (1, 1)])
@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize(
    ("status", "length", "pieces"),
    [
        ("200 OK", 5, [b"hello"]),
        ("200 OK", 5, [b"he", b"llo"]),
        ("200 OK", 0, [b""]),
        ("200 OK", None, [b"one", b"", b"x" * 300]),
        ("204 No Content", 0, [b""]),
        ("304 Not Modified", 5, [b"hello"]),
    ],
)
def test_the_bytes_are_gunicorns(status, length, pieces, method, version):
    headers = [("X-Name", "é"), *([] if length is None else [("Content-Length", str(length))])]
    ours, theirs = (
        on_the_wire(kind, status, list(headers), pieces, method, version)
        for kind in (LeanResponse, wsgi.Response)
    )
    assert ours == theirs


@pytest.mark.parametrize("value", ["a\r\nSet-Cookie: b", "a\nb", "a\rb", "a\0", "猫"])
def test_a_header_cannot_break_out_of_its_line(value):
    with pytest.raises(ValueError, match="response header"):
        on_the_wire(LeanResponse, "200 OK", [("X-Name", value)], [])
