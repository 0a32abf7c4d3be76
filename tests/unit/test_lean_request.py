"""Our request class must read every request as gunicorn's own does."""

from io import BytesIO
from types import SimpleNamespace

import pytest
from gunicorn.config import Config
from gunicorn.http import message, parser, wsgi
from hypothesis import example, given, settings
from hypothesis import strategies as st

from llm_server.web.server.lean_request import LeanRequest, shared_environ

CLIENT, SERVER = ("127.0.0.1", 5), ("127.0.0.1", 80)
SOCKET = SimpleNamespace(send=len)
START = b"POST /v1/chat/completions HTTP/1.1"
USUAL = [
    *(b"Host: llm.example.org", b"authorization: Bearer sk-1", b"Content-Type: application/json"),
    *(b"Connection: keep-alive", b"X-Forwarded-Proto: https", b"X-Stainless-Os:  Linux: 6 "),
    *(b"X-Empty: ", b"X-Forwarded-Ssl: off", b"Script-Name: /v1"),
]
ODD = [
    *(b"Connection: close", b"connection: Close", b"Expect: 100-continue", b"Expect: more"),
    *(b"Transfer-Encoding: chunked", b"Upgrade: h2c", b"Host: other", b"Content-Length: 2"),
    *(b"X_Api_Key: a", b"X-A:b", b"X-A : b", b" folded", b"X-A: \tb", b"X-A: \xe9", b"X-A: a\nb"),
    *(b"X-A: a\rb", b"X-A: \0", b": a", b"SCRIPT_NAME: /v1", b"X-Long: " + b"a" * 8190),
    b"\r\n".join(b"X-%d: a" % number for number in range(100)),
]
STARTS = [
    *(b"POST /v1/a?b=c HTTP/1.1", b"POST //v1/../a HTTP/1.1", b"POST /a%20b HTTP/1.1"),
    *(b"POST /a HTTP/1.0", b"GET /a HTTP/1.1", b"POST a HTTP/1.1", b"\r\n" + START),
]
LENGTHS = [b"0", b"4", b"05", b"9", b"+5", b"-1", b"5, 5", b"", b"9" * 5000]


def mostly(usual, odd):
    return st.sampled_from([usual] * 3 * len(odd) + odd)


@st.composite
def requests(draw):
    lines = draw(st.lists(st.sampled_from(USUAL), unique=True))
    lines += filter(None, [draw(mostly(None, ODD))])
    lines.append(b"Content-Length: " + draw(mostly(b"5", LENGTHS)))
    head = [draw(mostly(START, STARTS)), *draw(st.permutations(lines))]
    return b"\r\n".join([*head, b"", b"hello"])


def read(kind, pieces, **options):
    """What an app would see of each request on one connection, and the error that ends it."""
    config, seen = Config(), []
    for name, value in options.items():
        config.set(name, value)
    reader = parser.RequestParser(config, iter(pieces), CLIENT)
    reader.mesg_class = kind
    try:
        for request in reader:
            own = kind is LeanRequest and request.environ(
                shared_environ(config), SOCKET, CLIENT, SERVER
            )
            environ = own or wsgi.create(request, SOCKET, CLIENT, SERVER, config)[1]
            environ["wsgi.input"] = environ["wsgi.input"].read()
            del environ["wsgi.errors"]
            environ.pop("wsgi.early_hints", None)
            seen.append((environ, request.should_close()))
    except Exception as error:
        seen.append(type(error))
    return seen


@settings(max_examples=400)
@given(st.lists(requests(), min_size=1, max_size=2), mostly(10**6, list(range(1, 200, 7))))
@example([START + b"\r\nContent-Length: 5\r\n\r\nhello"], 58)  # in the middle of the body
def test_random_requests_are_read_as_gunicorn_reads_them(sent, cut):
    text = b"".join(sent)
    pieces = list(filter(None, [text[:cut], text[cut:]]))
    assert read(LeanRequest, pieces) == read(message.Request, pieces)


@pytest.mark.parametrize("line", ODD, ids=range(len(ODD)))
def test_each_odd_header_is_read_as_gunicorn_reads_it(line):
    pieces = [b"\r\n".join([START, *USUAL[:3], line, b"Content-Length: 5", b"", b"hello"])]
    assert read(LeanRequest, pieces) == read(message.Request, pieces)


@pytest.mark.parametrize(
    "options",
    [
        {"limit_request_line": 20},
        {"limit_request_fields": 2},
        {"limit_request_field_size": 25},
        {"forwarded_allow_ips": "10.0.0.1"},
    ],
)
def test_an_operators_own_settings_hold(options):
    pieces = [b"\r\n".join([START, *USUAL[:5], b"Content-Length: 5", b"", b"hello"])]
    assert read(LeanRequest, pieces, **options) == read(message.Request, pieces, **options)
    assert read(LeanRequest, pieces, **options) != read(LeanRequest, pieces)


def test_what_an_sdk_sends_through_nginx_takes_the_short_way():
    text = b"\r\n".join([START, *USUAL[:7], b"Content-Length: 5", b"", b"hello"])
    reader = parser.RequestParser(config := Config(), iter([text]), CLIENT)
    reader.mesg_class = LeanRequest
    environ = next(reader).environ(shared_environ(config), SOCKET, CLIENT, SERVER)
    assert isinstance(environ["wsgi.input"], BytesIO) and environ["wsgi.url_scheme"] == "https"
