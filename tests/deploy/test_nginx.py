"""The shipped site in real nginx."""

import json
import os
from contextlib import ExitStack, closing

import pytest
import requests

from tests.support.batches import upload
from tests.support.client import CHAT, Client, chat_body, script
from tests.support.nginx import SITE, Nginx
from tests.support.processes import wait_for


@pytest.fixture
def front(stack, need, tmp_path):
    engine, tiers = stack.engine(), {"default": {}, "guest": {"requests_per_minute": 1}}
    config = {"trusted_proxies": ["127.0.0.1"], "anonymous": {"tier": "guest"}, "tiers": tiers}
    server = stack.server(engine, **config)

    def start(**options):
        nginx = stack.enter_context(Nginx(need("nginx"), tmp_path, server.port, **options))
        return nginx, server, engine

    return start


def own_error(response, status):
    assert (response.status, response.headers["Content-Type"]) == (status, "application/json")
    assert response.headers.get_all("Access-Control-Allow-Origin") == ["*"]
    assert ("Retry-After" in response.headers) == (status in (429, 503))
    error = json.load(response)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error["code"]


def test_tokens_arrive_one_by_one_and_a_disconnect_reaches_the_engine(front):
    nginx, server, engine = front()
    body = chat_body(script(hang_after=1), stream=True)
    with closing(nginx.send("POST", CHAT, body, server.key(), Accept_Encoding="gzip")) as stream:
        assert any(b"w0" in line for line in stream)
        assert engine.state()["running"] == 1
    wait_for(lambda: engine.state()["aborted"] == 1, 3)


def test_the_clients_address_is_right_and_cannot_be_forged(front):
    nginx, _, _ = front(more=(SITE / "cloudflare.conf").read_text())
    forged = dict.fromkeys(("X_Forwarded_For", "X_Real_IP", "CF_Connecting_IP"), "192.0.2.9")
    visits = [("127.0.0.2", {}), ("127.0.0.2", forged), ("127.0.0.3", {})]
    replies = [nginx.send("POST", CHAT, chat_body(), source=one, **more) for one, more in visits]
    assert [reply.status for reply in replies] == [200, 429, 200]


def test_behind_cloudflare_connections_are_limited_by_subscriber(front):
    more = (SITE / "cloudflare.conf").read_text() + "set_real_ip_from 127.0.0.1;"
    nginx, server, _ = front(more=more, **{"llm_connections 300": "llm_connections 2"})
    body, key = chat_body(script(hang_after=1), stream=True), server.key()
    with ExitStack() as streams:
        replies = [
            streams.enter_context(nginx.send("POST", CHAT, body, key, CF_Connecting_IP=address))
            for address in ("2001:db8::1", "2001:db8::a", "2001:db8:0:1::1", "2001:db8::3")
        ]
        assert [reply.status for reply in replies[:3]] == [200] * 3
        assert own_error(replies[3], 429) == "rate_limit_exceeded"


def test_admin_routes_and_metrics_are_closed(front):
    nginx, server, _ = front()
    key = server.key(admin=True)
    paths = [
        "/admin",
        "//admin/",
        "/%61dmin/api/queue",
        "/v1/../metrics",
        "/metrics/",
        "/%2fmetrics",
    ]
    assert {own_error(nginx.send("GET", path, key=key), 404) for path in paths} == {"not_found"}
    for path in ("/", "/member", "/static/style.css", "/v1/models/tiny", "/models?key=hush"):
        assert nginx.send("GET", path, key=key).status == 200
    assert nginx.send("GET", "/v1/responses/resp_hush", key=key).status == 404
    assert "hush" not in (nginx.log.parent / "llm-server.log").read_text()


def test_its_own_errors_have_openais_shape(front):
    nginx, server, _ = front()
    key = server.key()
    assert nginx.send("POST", CHAT, chat_body(user="x" * 17_000_000), key).status in (200, 400)
    for path, length in ((CHAT, "30000000"), ("/v1/files", "300000000")):
        too_large = nginx.send("POST", path, key=key, Content_Length=length)
        assert json.loads(too_large.read())["error"]["code"] == "request_too_large"
    assert own_error(nginx.send("GET", "/", X_Large="x" * 20_000), 400) is None
    assert requests.get(nginx.url.replace("https", "http")).json()["error"]
    moved = requests.get(f"http://127.0.0.1:{nginx.plain_port}/v1", allow_redirects=False)
    assert moved.headers["Location"] == "https://llm.example.org/v1"
    server.stop()
    assert own_error(nginx.send("POST", CHAT, chat_body()), 503) == "overloaded"
    assert nginx.send("GET", "/v1/responses/resp_hush?key=hush").status == 503
    assert not any("hush" in log.read_text() for log in nginx.log.parent.glob("*.log"))
    preflight = nginx.send("OPTIONS", CHAT, Access_Control_Request_Headers="x-a")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "x-a")


@pytest.mark.parametrize("buffered", [False, True])
def test_the_doctor_sees_whether_streams_are_buffered(front, buffered):
    careless = {"proxy_buffering off;": "proxy_ignore_headers X-Accel-Buffering;"}
    nginx, server, _ = front(**(careless if buffered else {}))
    environ = {**os.environ, "REQUESTS_CA_BUNDLE": str(nginx.certificate)}
    report = server.cli("doctor", "--url", nginx.url, check=False, env=environ)
    assert (report.returncode, "are buffered" in report.stdout) == (buffered, buffered)
    assert "/admin and /metrics are closed" in report.stdout


def test_a_large_file_goes_up_and_comes_down(front):
    nginx, server, _ = front()
    server.write(batches={})
    client, trust = Client(nginx.url, server.key()), {"verify": nginx.certificate}
    wait_for(lambda: client.get("/v1/files", **trust).ok)
    content = os.urandom(30_000_000)
    file = upload(client, content, **trust).json()["id"]
    assert client.get(f"/v1/files/{file}/content", **trust).content == content
