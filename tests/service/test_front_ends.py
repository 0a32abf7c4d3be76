"""The people behind a front end are members: Open WebUI's calls, and what staff can do to them."""

import json

import pytest
import yaml

from llm_server.config.starter import starter_config
from tests.support.client import Client, error_of, script
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow

TIERS = yaml.safe_load(starter_config(None, "a", None, None, None))["tiers"]


@pytest.fixture(scope="module")
def server(module_stack):
    engines = {
        "main": {"url": module_stack.engine().url},
        "embed": {"url": module_stack.engine("--model", "embedder", "--embed").url},
    }
    server = module_stack.server(
        engines=engines,
        tiers=TIERS | {"tiny": {"requests_per_minute": 2}, "thrifty": {"tokens_per_day": 1000}},
        default_tier="chat",
        groups={"class": {"tokens_per_day": 10**6}},
        responses={"keep_seconds": 60},
        processes=2,
    )
    server.wait_for_engines("up", "up")
    return server


@pytest.fixture(scope="module")
def person(server):
    made = server.cli("keys", "create", "--user", "webui", "--tier", "front_end", "--front-end")

    def client(identifier, name="Zo%C3%AB"):
        about = {
            "Id": identifier,
            "Name": name,
            "Email": f"{identifier}@uni.example",
            "Role": "user",
        }
        return Client(
            server.url,
            made.stdout.strip(),
            {f"X-OpenWebUI-User-{one}": text for one, text in about.items()},
        )

    return client


def test_an_upload_and_a_chat_about_it(server, person, background):
    ann = person("ann")
    chunks = [
        background.submit(ann.post, "/v1/embeddings", {"input": [f"chunk {at} " * 100]})
        for at in range(120)
    ]
    assert [one.result().status_code for one in chunks] == [200] * 120
    assert ann.post("/v1/rerank", {"query": "a", "documents": ["a", "b"], "top_n": 2}).ok
    tasks = [
        background.submit(ann.chat, stream=not at) for at in range(4)
    ]  # and title, tags, follow-ups
    assert all(one.result().ok for one in tasks)
    left = ann.usage()["remaining"]["requests_per_minute"]["remaining"]
    assert left == TIERS["chat"]["requests_per_minute"] - 4
    (row,) = server.admin("users/list", search="zoe, ann@")
    assert (row["user"], row["label"]) == ("webui/ann", "Zoë, ann@uni.example")


def test_a_moderator_bans_one_person_and_an_admin_moves_one(server, person, member):
    bob, cai, staff = person("bob"), person("cai"), member(server, role="moderator")
    assert bob.chat().ok and cai.chat().ok
    assert staff.post("/admin/api/users/ban", {"user": "webui/bob", "reason": "Spam"}).ok
    assert all("Spam" in error_of(bob.chat(), 403)["message"] for _ in range(4)) and cai.chat().ok
    server.cli("users", "tier", "webui/cai", "tiny")
    assert cai.chat().status_code == 429
    server.admin("users/boost", user="webui/cai", limits={"requests_per_minute": 9}, until="1h")
    server.admin("users/group", user="webui/cai", group="class")
    assert cai.chat().ok
    assert "class" in server.cli("users", "show", "webui/cai").stdout
    report = json.loads(server.cli("usage", "--by", "group,person", "--json").stdout)
    assert [(row["person"], row["requests"]) for row in report if row["group"]] == [
        ("webui/cai", 1)
    ]


def test_a_joined_person_and_member_have_one_quota_and_one_ban(server, person, member):
    own, through = member(server, "dee", tier="tiny"), person("d")
    assert through.chat().ok
    server.cli("users", "join", "webui/d", "dee")
    assert [one.chat().status_code for one in (own, through, own, through)] == [200, 200, 429, 429]
    server.admin("users/ban", user="webui/d")
    assert [one.chat().status_code for one in (own, through)] == [403, 403]


def test_kept_responses_and_usage_are_the_persons_own(person):
    eve, fay = person("eve"), person("fay")
    kept = eve.post("/v1/responses", {"input": script(length=3)}).json()["id"]
    assert fay.get(f"/v1/responses/{kept}").status_code == 404
    assert fay.request("DELETE", f"/v1/responses/{kept}").status_code == 404
    assert not fay.post("/v1/responses", {"input": "a", "previous_response_id": kept}).ok
    assert eve.get(f"/v1/responses/{kept}").ok
    bare = Client(eve.url, eve.key)
    assert [
        bare.get(f"/v1/usage?user={one}").json()["today"]["requests"] for one in ("eve", "fay")
    ] == [1, 0]


def test_a_front_end_cannot_act_as_a_member_of_such_a_name(server, person, member):
    victim = member(server, "webui/gus")
    kept = victim.post("/v1/responses", {"input": script(length=1)}).json()["id"]
    assert person("gus").get(f"/v1/responses/{kept}").status_code == 404


def test_people_who_were_seen_once_are_forgotten(server, person, module_stack):
    redis, prefix = module_stack.redis.client, module_stack.prefix
    assert person("once").chat().ok
    redis.zadd(f"{prefix}people_seen", {redis.zrange(f"{prefix}people_seen", -1, -1)[0]: 0})
    assert person("new").chat().ok
    wait_for(lambda: not server.admin("users/list", search="webui/once"))


def test_a_joined_person_does_not_pass_to_a_later_namesake(server, person, member):
    assert person("s").chat().ok and server.key("sam")
    server.admin("users/join", person="webui/s", user="sam")
    server.admin("users/delete", user="sam")
    kept = member(server, "Sam").post("/v1/responses", {"input": script(length=1)}).json()["id"]
    assert person("s").get(f"/v1/responses/{kept}").status_code == 404


def test_a_persons_embeddings_have_a_budget_of_their_own(server, person):
    hal = person("hal")
    assert hal.chat().ok
    server.admin("users/tier", user="webui/hal", tier="thrifty")
    statuses = [hal.post("/v1/embeddings", {"input": "x" * 2400}).status_code for _ in range(2)]
    assert statuses == [200, 429] and hal.chat("x" * 2400).ok


def test_a_banned_persons_refusals_are_their_own(server, person):
    assert person("pest").chat().ok
    server.admin("users/ban", user="webui/pest")
    wait_for(lambda: person("pest").chat().status_code == 403)
    receipt = server.admin("users/show", user="webui/pest")["recent"][0]
    assert (receipt["outcome"], receipt["person"]) == ("account_suspended", "pest")


def test_requests_that_name_nobody_have_their_receipts(server, person):
    bare = Client(server.url, person("x").key)
    assert bare.chat().ok
    wait_for(lambda: server.admin("users/show", user="webui/(unnamed)")["recent"])
    assert bare.get("/v1/usage/receipts").json()["data"]


def test_a_ban_that_was_lifted_does_not_come_back_with_an_unlink(server, person, member):
    assert person("dee").chat().ok and member(server, "deedee")
    server.admin("users/ban", user="webui/dee")
    server.admin("users/join", person="webui/dee", user="deedee")
    server.admin("users/unban", user="deedee")
    server.admin("users/unlink", user="webui/dee")
    assert server.admin("users/show", user="webui/dee")["status"] == "active"


@pytest.fixture
def counted(stack):
    """A site with limits by the day and by model, and a front end's client for each name."""
    limits = {"requests_per_day": 2, "per_model": {"tiny": {"tokens_per_month": 5000}}}
    server = stack.server(stack.engine(), tiers={"default": limits, "site": {}})
    made = server.cli("keys", "create", "--user", "webui", "--tier", "site", "--front-end")
    return server, lambda name: Client(server.url, made.stdout.strip(), {"X-End-User": name})


def test_a_join_brings_the_days_requests_along_and_staff_see_limits_by_model(counted, member):
    server, person = counted
    own = member(server, "eve")
    assert person("e").chat().ok and person("e").chat().ok
    server.admin("users/join", person="webui/e", user="eve")
    assert own.chat().status_code == 429
    left = server.admin("users/show", user="eve")["per_model"]["tiny"]["tokens_per_month"]
    assert 0 < left["remaining"] < left["limit"]


def test_a_deleted_person_leaves_no_receipt_and_no_count(counted, stack, background):
    server, person = counted
    assert person("ada@x").chat().ok and person("bob").chat().ok
    spending = f"{server.settings.redis_prefix}spending"
    before = set(stack.redis.client.hkeys(spending))
    running = background.submit(person("ada@x").chat, script(pause=0.4))
    server.wait_for_queue(1)
    assert person("ada@x").request("POST", "/v1/chat/completions", data="{").status_code == 400
    server.admin("users/delete", user="webui/ada@x")
    gone = before - set(stack.redis.client.hkeys(spending))
    assert any(b" use:" in field for field in gone)
    running.result()
    server.wait_for_queue(0)
    assert [one["person"] for one in server.admin("users/show", user="webui")["recent"]] == ["bob"]
    people = {row["person"] for row in server.admin("usage", by=["person"])}
    assert people - {None, ""} == {"webui/bob"}


def test_a_persons_page_follows_the_tier_of_the_front_ends_key(counted):
    server, person = counted
    assert person("fay").chat().ok
    server.admin("users/unban", user="webui/fay")  # any change by staff makes the account lasting
    server.admin("keys/update", key=person("fay").key, people_tier="site")
    assert person("fay").chat().ok
    assert server.admin("users/show", user="webui/fay")["tier"] == "site"
