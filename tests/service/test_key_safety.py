"""A leaked or a lesser key must not lead to more than it had."""

import time

import pytest

from tests.support.client import Client, error_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(module_stack):
    return module_stack.server(module_stack.engine(), tiers={"default": {"max_keys": 9}})


def made_with(client, headers=None, **fields):
    return Client(client.url, client.post("/member/api/keys/create", fields, headers).json()["key"])


def id_of(client):
    return client.usage()["key"]["id"]


def test_a_leak_ends_all_that_came_from_the_key(server, member):
    leaked, other = member(server, "ann"), member(server, "ann")
    child, innocent = made_with(leaked), made_with(other)
    grandchild = made_with(child)
    renewed = Client(server.url, child.post("/member/api/rotate", {}).json()["key"])
    shown = other.get(f"/member/api/keys/{id_of(leaked)}/made").json()["data"]
    assert len(shown) == 2 and all(one.key[-4:] in str(shown) for one in (grandchild, renewed))
    fresh = Client(server.url, server.cli("keys", "rotate", leaked.key, "--leaked").stdout.strip())
    assert [one.chat().status_code for one in (leaked, grandchild, renewed)] == [401] * 3
    assert all(one.chat().ok for one in (fresh, other, innocent))


@pytest.mark.parametrize(("hides_it", "command"), [(False, "rotate"), (True, "revoke")])
def test_a_thief_gains_nothing_by_replacing_the_key_first(server, member, hides_it, command):
    stolen = member(server)
    thief = stolen
    for _ in range(2):
        rotated = thief.post("/member/api/rotate", {"leaked": hides_it})
        thief = Client(server.url, rotated.json()["key"])
    assert thief.chat().ok
    server.cli("keys", command, stolen.key, "--leaked", check=False)
    assert thief.chat().status_code == 401
    assert any(one["action"] == f"keys/{command}" for one in server.admin("audit")[:1])


@pytest.mark.parametrize("role", ["admin", "moderator", "viewer"])
def test_a_key_with_a_role_is_not_replaced_in_public(server, member, role):
    staff = member(server, role=role)
    for path, body in (("rotate", {}), ("keys/rotate", {"key": id_of(staff)})):
        assert error_of(staff.post(f"/member/api/{path}", body), 403)["code"] == "not_allowed"


def test_a_capped_key_cannot_repeat_anothers_request_for_its_secret(server, member):
    owner, once = member(server), {"Idempotency-Key": "0123456789abcdef"}
    assert made_with(owner, once).key == made_with(owner, once).key
    capped = made_with(owner, limits={"tokens_per_day": 10})
    assert capped.post("/member/api/keys/create", {}, once).status_code == 403


def test_a_member_sees_what_each_key_spent_and_a_later_cap_counts_it(server, member):
    owner = member(server)
    program = made_with(owner, label="editor")
    spent = program.chat(max_tokens=50).json()["usage"]["total_tokens"]
    keys = owner.get("/member/api/account").json()["keys"]
    assert {one["label"]: one["spent"]["today"] for one in keys} == {"": 0, "editor": spent}
    owner.post(
        "/member/api/keys/update", {"key": id_of(program), "limits": {"tokens_per_day": spent}}
    )
    assert "editor" in error_of(program.chat(), 429)["message"]


def test_an_expired_key_stays_listed_and_is_replaced_by_a_working_one(server, member):
    owner = member(server)
    brief = id_of(made_with(owner, expires="2s"))
    time.sleep(2.6)
    keys = owner.get("/member/api/account").json()["keys"]
    assert {one["id"]: one["status"] for one in keys}[brief] == "expired"
    assert (
        Client(server.url, owner.post("/member/api/keys/rotate", {"key": brief}).json()["key"])
        .chat()
        .ok
    )


def test_a_request_of_a_deleted_member_is_not_blamed_on_a_namesake(server, member):
    request = member(server, "sam").chat().headers["X-Request-Id"]
    server.admin("users/delete", user="sam")
    time.sleep(1)
    server.key("Sam")
    assert "There is no request" in server.cli("request", request, check=False).stderr


def test_a_renamed_member_keeps_keys_and_usage(server, member):
    client = member(server, "old")
    client.chat(), server.key("taken")
    server.cli("users", "rename", "old", "Néw")
    assert (client.usage()["user"], client.usage()["today"]["requests"]) == ("Néw", 1)
    assert [row["user"] for row in server.admin("users/list", search="new")] == ["Néw"]
    assert server.cli("users", "rename", "Néw", "Taken", check=False).returncode
    server.key("néw")
    assert len(server.admin("keys/list", user="Néw")) == 2


def test_a_spreadsheet_from_excel(server, tmp_path):
    (file := tmp_path / "users.csv").write_bytes("user\nJosé\n".encode("cp1252"))
    assert "UTF-8" in server.cli("keys", "import", file, check=False).stderr
    assert "José" in server.cli("keys", "import", file, "--encoding", "cp1252").stdout
    assert server.key("\u0639\u0644\u06cc\u200c\u0631\u0636\u0627")  # Persian, with a half-space


def test_a_member_can_revoke_a_key_as_leaked(server, member):
    owner = member(server)
    stolen = owner.post("/member/api/keys/create", {}).json()
    made = Client(server.url, stolen["key"]).post("/member/api/keys/create", {}).json()
    brief = Client(
        server.url, owner.post("/member/api/keys/create", {"expires": "1d"}).json()["key"]
    )
    as_leaked = {"key": stolen["id"], "leaked": True}
    assert brief.post("/member/api/keys/revoke", as_leaked).status_code == 403
    assert owner.post("/member/api/keys/revoke", as_leaked).ok
    assert Client(server.url, made["key"]).chat().status_code == 401 and owner.chat().ok
