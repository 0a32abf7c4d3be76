"""Roles, members' own keys, budgets, front ends, and finding out what happened."""

import hashlib
import json
import time
from collections import Counter

import pytest

from tests.support.client import Client, error_of, read_until
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow

TIERS = {
    "chat": {"tokens_per_day": 100_000, "requests_per_minute": 1000, "max_keys": 3},
    "tiny": {"requests_per_minute": 2, "max_output_tokens": 2},
    "secret": {"hidden": True, "tokens_per_week": 7000},
}
GROUPS = {"class": {"tokens_per_week": 1200}, "lab": {"tokens_per_month": 1000}}
ATTEMPT = {"Idempotency-Key": "0123456789abcdef"}


@pytest.fixture(scope="module")
def server(module_stack):
    http = {"invite_tries_per_hour": 1000, "failed_sign_ins_per_minute": 1000}
    return module_stack.server(
        module_stack.engine(), tiers=TIERS, groups=GROUPS, processes=2, http=http
    )


def redeem(server, code, name, headers=None):
    return Client(server.url, "").post(
        "/member/api/redeem", {"invite": code, "user": name}, headers
    )


def test_each_role_can_do_its_part_and_no_more(server, member):
    roles = {role: member(server, role, role=role) for role in ("viewer", "moderator", "admin")}
    roles["member"] = member(server, "target")
    batch = server.admin("invites/create", label="with an admin")[0]
    redeem(server, batch["code"], "promoted")
    server.key("promoted", admin=True)

    def allowed(operation, place="admin", **body):
        replies = {role: one.post(f"/{place}/api/{operation}", body) for role, one in roles.items()}
        assert {reply.status_code for reply in replies.values()} <= {200, 403}
        return " ".join(role for role, reply in replies.items() if reply.ok)

    assert (
        allowed("users/show", user="target")
        == allowed("audit", "staff")
        == "viewer moderator admin"
    )
    assert allowed("users/unban", user="target") == allowed("invites/create") == "moderator admin"
    assert (
        allowed("invites/create", tier="SECRET")
        == allowed("users/unban", user="promoted")
        == "admin"
    )
    assert (
        allowed("keys/create", user="x") == allowed("users/tier", user="x", tier="tiny") == "admin"
    )
    assert allowed("redeem", invite=server.admin("invites/create")[0]["code"], user="y") == "admin"
    assert (
        allowed("keys/create", "staff", user="x")
        == allowed("users/ban", "staff", user="promoted")
        == ""
    )
    assert allowed("invites/revoke", "staff", invite=batch["batch"], with_members=True) == ""
    assert allowed("users/ban", "staff", user="target") == "moderator admin"
    assert "secret" not in roles["viewer"].get("/").text


def test_the_last_admin_cannot_lock_themselves_out(stack, member, background):
    server = stack.server(stack.engine(), processes=2)
    ann = member(server, "ann", admin=True)
    for operation, body in (
        ("users/ban", {"user": "ann"}),
        ("users/delete", {"user": "ann"}),
        ("keys/revoke", {"key": ann.key}),
        ("keys/update", {"key": ann.key, "expires": "1s"}),
    ):
        assert error_of(ann.post(f"/admin/api/{operation}", body), 409)["code"] == "last_admin"
    assert ann.post("/member/api/keys/revoke", {"key": ann.usage()["key"]["id"]}).status_code == 403
    brief = server.key("brief", admin=True, expires="1h")
    assert ann.post("/admin/api/keys/revoke", {"key": ann.key}).status_code == 409
    assert ann.post("/admin/api/keys/update", {"key": brief, "expires": "2h"}).ok
    bob = member(server, "bob", admin=True)
    bans = background.map(
        lambda one, other: one.post("/admin/api/users/ban", {"user": other}),
        (ann, bob),
        ("bob", "ann"),
    )
    assert sum(reply.ok for reply in bans) == 1


def test_members_manage_their_keys_within_their_rights(server, member, background):
    ann = member(server, "ann", expires="30d")
    staff, capped = (
        server.admin("keys/create", user="ann", **more)
        for more in ({"role": "viewer"}, {"limits": {"tokens_per_day": 500}})
    )

    def do(action, client=ann, **body):
        return client.post(f"/member/api/keys/{action}", body)

    assert error_of(do("create"), 409)["code"] == "too_many_keys"
    assert do("rotate", key=staff["id"]).status_code == 404
    assert do("create", Client(server.url, capped["key"])).status_code == 403
    assert do("update", key=capped["id"], limits={"tokens_per_day": None}).status_code == 403
    assert do("update", key=capped["id"], limits={"tokens_per_day": 400}, label="bot").ok
    assert do("revoke", member(server), key=capped["id"]).status_code == 404
    assert do("revoke", key=capped["id"]).ok
    replies = list(
        background.map(lambda _: do("create", limits={"tokens_per_day": 10**6}), range(6))
    )
    (made,) = [reply.json() for reply in replies if reply.ok]
    assert made["expires"] == ann.usage()["key"]["expires"] and "no effect" in made["notice"]
    assert do("update", key=made["id"], limits={"tokens_per_day": None}).json()["limits"] == {}
    assert server.admin("audit")[0]["text"].startswith(f"changed the key {made['id']} of ann")
    server.admin("keys/update", key=made["id"], limits={"tokens_per_day": 10})
    assert do("update", key=made["id"], limits={"tokens_per_day": None}).status_code == 403


def test_making_and_replacing_a_key_are_safe_to_retry(server):
    code = server.admin("invites/create")[0]["code"]
    first, again = (
        redeem(server, code, name, ATTEMPT).json()["key"] for name in ("Retry", "retry")
    )
    assert first == again and not redeem(server, code, "retry").ok
    old = Client(server.url, first)
    new, again = (old.post("/member/api/rotate", {}, ATTEMPT).json()["key"] for _ in range(2))
    assert new == again and Client(server.url, new).chat().ok
    assert old.post("/member/api/rotate", {}, {"Idempotency-Key": "x" * 16}).status_code == 401
    server.admin("keys/revoke", key=new)
    assert old.post("/member/api/rotate", {}, ATTEMPT).status_code == 409


def test_each_bad_invite_says_what_is_wrong_and_a_ban_can_close_one(server):
    used, revoked, shared = (server.admin("invites/create", uses=n)[0]["code"] for n in (1, 1, 9))
    expired = server.admin("invites/create", expires="1s")[0]["code"]
    assert "e-mail" in error_of(redeem(server, used, "prof\u034f\uff20uni.example"), 400)["message"]
    redeem(server, used, "first"), redeem(server, shared, "pest")
    server.admin("invites/revoke", invite=revoked)
    assert "could join again" in server.cli("users", "ban", "pest").stderr
    server.cli("users", "ban", "pest", "--close-invite")
    time.sleep(1.5)
    causes = {
        used: "used up",
        revoked: "revoked",
        shared: "revoked",
        expired: "expired",
        "inv-0": "typing",
    }
    for code, cause in causes.items():
        assert cause in error_of(redeem(server, code, "second"), 403)["message"]


def test_a_class_shares_a_budget_exactly_and_its_keys_expire(server, background):
    options = ["--count", 3, "--group", "class", "--keys-expire", "90d", "--label", "Class"]
    codes = server.cli("invites", "create", *options).stdout.split()
    made = [redeem(server, code, f"pupil {at}").json() for at, code in enumerate(codes)]
    pupils = [Client(server.url, one["key"]) for one in made]
    assert all(one["expires"] for one in made)

    def ask(at):
        return pupils[at % 3].complete([1] * 10, {"X-Strict": "1"}, max_tokens=20)

    assert Counter(reply.status_code for reply in background.map(ask, range(120)))[200] == 40
    assert "Your group shares" in error_of(ask(0), 429)["message"]
    assert sum(pupil.usage()["today"]["charged_tokens"] for pupil in pupils) == 1200
    batch = next(one for one in server.admin("invites/batches") if one["label"] == "Class")
    assert batch["members"] == ["pupil 0", "pupil 1", "pupil 2"]
    assert "pupil 0, pupil 1" in server.cli("invites", "list", "--batches").stdout
    server.cli("users", "group", "pupil 0", "none")
    assert ask(0).ok and not ask(1).ok


def test_budgets_and_roles_come_back_from_a_backup_on_a_new_host(server, stack, member, tmp_path):
    client = member(server, "saver", tier="secret", role="moderator")
    server.cli("users", "group", "saver", "lab")
    server.cli("users", "boost", "saver", "--limit", "tokens_per_week=9k", "--for", "7d")
    client.complete([1] * 96)
    server.cli("backup", tmp_path / "backup.json")
    other = stack.server(stack.engine(), tiers=TIERS, groups=GROUPS)
    other.cli("restore", tmp_path / "backup.json")
    left = Client(other.url, client.key).usage()["remaining"]
    assert [left[f"tokens_per_{one}"]["remaining"] for one in ("week", "month")] == [8900, 900]
    assert left["idle_tokens_per_day"]["limit"] == 9000 // 7
    assert (
        Client(other.url, client.key).get("/staff/api/session").json()["data"]["role"]
        == "moderator"
    )


def test_boosts_and_tier_changes_end_by_themselves(server, member):
    boosted, moved = member(server, "boosted", tier="tiny"), member(server, "moved", tier="secret")

    def outputs():
        return [one.chat().json()["usage"]["completion_tokens"] for one in (boosted, moved)]

    server.admin("users/boost", user="boosted", limits={"max_output_tokens": 3}, until="3s")
    server.admin("users/tier", user="moved", tier="Tiny", until="3s")
    assert outputs() == [3, 2]
    time.sleep(3.6)
    assert outputs() == [2, 4]
    refused = server.cli(
        "users", "boost", "boosted", "--limit", "max_output_tokens=1", "--for", "1d", check=False
    )
    assert "is no boost" in refused.stderr


def test_a_front_ends_people_have_their_own_limits_inside_its_own(server, member):
    options = {"people_tier": "tiny", "limits": {"requests_per_minute": 7}}
    front = member(server, "webui", **options)
    ann = {"X-OpenWebUI-User-Id": "ann"}
    statuses = [front.chat(headers=ann, user=f"mask {at}").status_code for at in range(3)]
    statuses += [front.chat(user="bob").status_code for _ in range(3)]
    statuses += [front.chat().status_code for _ in range(3)]
    assert statuses == [200, 200, 429] * 3
    assert front.chat(user="cai").json()["usage"]["completion_tokens"] == 2
    assert "this key's own limit" in front.chat(user="dee").text
    assert [one["person"] for one in front.get("/v1/usage", headers=ann).json()["recent"]] == [
        "ann"
    ] * 3
    plain = member(server, tier="tiny")
    assert [plain.chat(user=str(at)).status_code for at in range(3)] == [200, 200, 429]


def test_a_ban_empties_the_backlog_and_a_slow_member_is_explained(stack, member, background):
    server = stack.server(stack.engine(), slots=1)
    pest, ann = member(server, "pest"), member(server, "ann")
    with pest.hold() as running:
        read_until(running, b"w0")
        backlog = [background.submit(pest.chat) for _ in range(5)]
        slow = background.submit(ann.chat)
        server.wait_for_queue(1, 6)
        assert [(row["user"], row["waiting"]) for row in server.admin("queue/users")] == [
            ("ann", 1),
            ("pest", 5),
        ]
        server.admin("users/ban", user="pest")
        assert [reply.result().status_code for reply in backlog] == [403] * 5
        time.sleep(1)
    reply_id = slow.result().json()["id"]
    assert "mostly for a free slot" in server.cli("users", "show", "ann").stdout
    found = json.loads(server.cli("request", reply_id, "--json").stdout)
    assert (found["user"], found["key_id"]) == ("ann", ann.usage()["key"]["id"])
    for _ in range(50):
        ann.chat()
    assert server.admin("requests/show", request=reply_id)["user"] == "ann"
    assert "There is no request" in server.cli("request", "0" * 24, check=False).stderr
    ann.chat(temperature=9)
    wait_for(lambda: sum(point["refused"] for point in server.admin("overview")["points"]) > 5.9)
    assert [row["user"] for row in server.admin("overview")["refused"]] == ["ann"]


def test_keys_of_litellm_keep_working_and_nothing_is_ignored_in_silence(server, tmp_path):
    first, second, third = (hashlib.sha256(key).hexdigest() for key in (b"sk-1", b"sk-2", b"sk-3"))
    (tmp_path / "keys.csv").write_text(
        "token,key_alias,user_id,user_email,expires,rpm_limit,tpm_limit,models,blocked,max_budget,Tier\n"
        f'{first},laptop,u1,eve@lab.example,31/12/2099,5000,"10,000",{{}},f,20,CHAT\n'
        f"{second},,u1,eve@lab.example,,,,{{other}},,,\n"
        f"{third},,u2,,,,,,t,,\n"
    )
    said = server.cli("keys", "import", tmp_path / "keys.csv").stderr
    assert "not read: max_budget" in said and "requests_per_minute 5,000 has no effect" in said
    key = Client(server.url, "sk-1").usage()["key"]
    assert (key["user"], key["label"], key["expires"][:10]) == (
        "eve@lab.example",
        "laptop",
        "2099-12-31",
    )
    assert key["limits"]["tokens_per_minute"] == 10_000
    assert [Client(server.url, f"sk-{at}").chat(model="tiny").status_code for at in "123"] == [
        200,
        404,
        401,
    ]
    assert server.cli("keys", "import", tmp_path / "keys.csv").stderr.count("here already") == 3
