import csv
import io
import json
import time
from collections import Counter

import pytest
import requests

from tests.support.client import Client, error_of, script, streamed_text
from tests.support.processes import wait_for

TIERS = {"default": {}, "small": {"max_output_tokens": 1, "networks_per_day": 2}}


@pytest.fixture(scope="module")
def server(module_stack):
    http = {"failed_sign_ins_per_minute": 1000, "invite_tries_per_hour": 25}
    config = {"tiers": TIERS, "http": http, "trusted_proxies": ["127.0.0.1"]}
    return module_stack.server(module_stack.engine(), slots=1, processes=2, **config)


@pytest.fixture(scope="module")
def admin(server, member):
    client = member(server, "root", admin=True)

    def call(operation, /, **arguments):
        response = client.post(f"/admin/api/{operation}", arguments)
        assert response.ok, response.text
        return response.json()["data"]

    call.client = client
    return call


def redeem(server, code, name, address="192.0.2.1"):
    body, headers = {"invite": code, "user": name}, {"X-Forwarded-For": address}
    return requests.post(f"{server.url}/member/api/redeem", json=body, headers=headers)


def test_the_admin_api_needs_an_admin_key(server, member, admin):
    assert requests.get(f"{server.url}/admin/api/users/list").status_code == 401
    refused = member(server).post("/admin/api/keys/create", {"user": "me", "admin": True})
    assert error_of(refused, 403)["code"] == "admin_key_required"
    assert "Access-Control-Allow-Origin" not in refused.headers
    assert admin.client.get("/admin/api/users/delete").status_code == 405
    unknown = admin.client.post("/admin/api/keys/create", {"user": "a", "tier": "smal"})
    assert "did you mean 'small'" in error_of(unknown, 400)["message"]


def test_a_users_life(server, admin):
    client = Client(server.url, admin("keys/create", user="Ann Lee")["key"])
    assert client.chat().ok
    server.cli("users", "tier", "ann lee", "small")
    assert client.chat().json()["usage"]["completion_tokens"] == 1
    server.cli("users", "ban", "Ann Lee", "--reason", "spam")
    assert error_of(client.chat(), 403)["message"] == "This account is suspended: spam"
    admin("users/ban", user="Ann Lee", until="2s")
    assert "suspended until 20" in error_of(client.chat(), 403)["message"]
    wait_for(lambda: client.chat().ok)
    with client.hold():
        server.cli("users", "delete", "Ann Lee", "--yes")
    assert client.chat().status_code == 401
    server.wait_for_queue(0)
    again = Client(server.url, admin("keys/create", user="Ann Lee")["key"]).usage()
    assert (again["days"], again["recent"]) == ([], [])
    trail = [entry for entry in admin("audit") if "ann lee" in str(entry["details"]).lower()]
    actions = ["keys/create", "users/delete", "users/ban", "users/ban", "users/tier", "keys/create"]
    assert [entry["action"] for entry in trail] == actions
    assert client.key not in str(trail) and trail[0]["by"].startswith("root (")


def test_rotation_keeps_a_keys_limits_and_what_it_spent(server, admin):
    made = server.cli("keys", "create", "--user", "bob", "--limit", "requests_per_minute=2")
    old = Client(server.url, made.stdout.strip())
    assert old.chat().ok
    new = Client(server.url, old.post("/member/api/rotate", {}).json()["key"])
    assert [one.chat().status_code for one in (old, new, new)] == [401, 200, 429]
    server.cli("keys", "update", new.key, "--limit", "requests_per_minute=none")
    assert new.chat().ok
    listed = json.loads(server.cli("keys", "list", "--user", "bob", "--json").stdout)
    assert sorted(key["status"] for key in listed) == ["active", "revoked"]


def test_an_import_makes_all_keys_or_none_and_names_stay_text(server, admin, tmp_path):
    path = tmp_path / "users.csv"
    path.write_text("user,tier\n=SUM(A1),small\ndee,smol\n")
    assert "line 3: unknown tier" in server.cli("keys", "import", path, check=False).stderr
    assert admin("users/list", search="SUM") == []
    path.write_text("user,tier\n=SUM(A1),small\ndee,\n")
    rows = list(csv.DictReader(io.StringIO(server.cli("keys", "import", path).stdout)))
    assert [(row["user"], row["tier"]) for row in rows] == [
        ("'=SUM(A1)", "small"),
        ("dee", "default"),
    ]
    assert Client(server.url, rows[0]["key"]).chat().ok
    line = f"{time.strftime('%Y-%m-%d', time.gmtime())},'=SUM(A1),tiny,1,2,1,0,3"
    assert line in server.cli("usage", "--csv").stdout
    assert line in admin.client.get("/admin/api/usage", headers={"Accept": "text/csv"}).text
    assert "=SUM(A1)" in server.cli("usage", "--by", "user").stdout


@pytest.mark.slow
def test_pause_keeps_the_line_and_drain_serves_it(server, admin, member, background):
    client = member(server, "eve")
    running = background.submit(client.chat, script(pause=0.6), stream=True)
    server.wait_for_queue(1)
    waiting = background.submit(client.chat)
    server.wait_for_queue(1, 1)
    admin("engines/pause", engine="main", message="Back at 5")
    wait_for(lambda: "Back at 5" in error_of(client.chat(), 503)["message"])
    assert streamed_text(running.result())
    (row,) = json.loads(server.cli("queue", "--json").stdout)
    assert (row["user"], row["status"]) == ("eve", "waiting")
    assert "drained" in server.cli("engines", "drain", "main", "--wait").stdout
    assert waiting.result().ok and client.chat().status_code == 503
    server.cli("engines", "resume", "main")
    assert client.chat().ok


def test_signs_of_a_shared_key(server, admin, member, shared_redis):
    addresses = ["192.0.2.1", "192.0.2.200", "2001:db8::1", "198.51.100.1"]
    for name, tier, last in (("fay", "default", 200), ("gus", "small", 429)):
        client = member(server, name, tier=tier)
        statuses = [client.chat(headers={"X-Forwarded-For": one}).status_code for one in addresses]
        assert statuses == [200, 200, 200, last]
    assert [(row["user"], row["networks_in_a_day"]) for row in admin("keys/shared")] == [("fay", 3)]
    for name in shared_redis.client.keys(f"{server.settings.redis_prefix}networks:*"):
        assert 0 < shared_redis.client.ttl(name) <= 8 * 86400
        assert b"c00002" not in shared_redis.client.smembers(name)


def test_an_invite_is_race_free_and_revocable_with_all_it_made(server, admin, background):
    made = server.cli("invites", "create", "--count", 2, "--uses", 3, "--label", "fair")
    raced, spare = made.stdout.split()
    replies = list(background.map(lambda i: redeem(server, raced, f"guest {i}"), range(20)))
    assert Counter(reply.status_code for reply in replies) == {200: 3, 403: 17}
    guests = [Client(server.url, reply.json()["key"]) for reply in replies if reply.ok]
    assert all(guest.chat().ok for guest in guests)
    assert error_of(redeem(server, spare, "ROOT"), 409)["code"] == "name_taken"
    admin("invites/revoke", invite="fair", with_members=True)
    assert {guest.chat().status_code for guest in guests} == {401}
    assert [redeem(server, spare, "late").status_code for _ in range(5)] == [403] * 4 + [429]


def test_an_invite_expires(server, admin):
    (invite,) = admin("invites/create", expires="2s", uses=2, tier="small")
    assert redeem(server, invite["code"], "early", "192.0.2.2").json()["tier"] == "small"
    wait_for(lambda: "expired" in {one["status"] for one in admin("invites/list")})
    assert redeem(server, invite["code"], "tardy", "192.0.2.2").status_code == 403


def test_anonymous_callers_count_by_address(stack, server):
    assert Client(server.url, "EMPTY").chat().status_code == 401
    config = {"anonymous": {"tier": "guest"}, "trusted_proxies": ["127.0.0.1"]}
    tiers = {"default": {}, "guest": {"requests_per_minute": 1}}
    open_server = stack.server(stack.engine(), tiers=tiers, **config)
    visits = [
        ("EMPTY", "2001:db8::1", 200),
        ("sk-dummy", "2001:db8::2", 429),
        ("", "2001:db8:0:1::1", 200),
        ("undefined", "192.0.2.1", 200),
        ("sk-llm-mistyped", "192.0.2.2", 401),
    ]
    for key, address, status in visits:
        reply = Client(open_server.url, key).chat(headers={"X-Forwarded-For": address})
        assert reply.status_code == status
    assert "192.0.2.1" not in str(open_server.admin("usage")) + open_server.log


def test_arguments_in_the_query_are_used_or_refused(stack, member):
    server = stack.server(stack.engine())
    assert member(server, "ann").chat().ok and member(server, "bob").chat().ok
    admin = member(server, role="admin")
    wait_for(lambda: len(admin.get("/admin/api/usage").json()["data"]) == 2)
    rows = admin.get("/admin/api/usage?user=bob&days=2").json()["data"]
    assert [row["user"] for row in rows] == ["bob"]
    assert error_of(admin.get("/admin/api/usage?usr=bob"), 400)["param"] == "usr"
    twice = admin.post("/admin/api/usage?user=bob", {"user": "ann"})
    assert "twice" in error_of(twice, 400)["message"]
