"""Files, kept responses, batches and bounds belong to one account, and to nobody else."""

import json
import os
import stat

import pytest

from tests.support import batches
from tests.support.client import Client, chat_body, error_of, script
from tests.support.processes import cli, wait_for
from tests.support.spec import DATA

pytestmark = pytest.mark.slow

CONFIG = {
    "batches": {},
    "responses": {"keep_seconds": 600},
    "groups": {"lab": {}},
    "tiers": {"default": {"concurrent": 2}, "small": {"tokens_per_day": 1000}},
    "http": {"max_body_bytes": 10**6, "user_body_bytes": 10**6},
}


@pytest.fixture(scope="module")
def engine(module_stack):
    return module_stack.engine()


@pytest.fixture(scope="module")
def server(module_stack, engine):
    return module_stack.server(engine, **CONFIG)


def behind(front_end, name):
    return Client(front_end.url, front_end.key, {"X-End-User": name})


def files_of(client):
    return [one["id"] for one in client.get("/v1/files").json()["data"]]


def test_requests_that_name_nobody_share_nothing(server, engine, member):
    nobody = member(server, front_end=True)
    assert "name the person" in error_of(batches.upload(nobody, "{}"), 400)["message"]
    assert all(nobody.get(path).status_code == 400 for path in ("/v1/files", "/v1/batches"))
    replies = [nobody.post("/v1/responses", {"input": script(length=1)}) for _ in range(2)]
    assert "store" in replies[0].headers["X-Changed-Fields"]
    assert len({body["cache_salt"] for body in engine.bodies[-2:]}) == 2


def test_a_form_or_a_body_can_name_the_owner(server, member):
    front_end = member(server, front_end=True)
    form = {"files": {"file": ("a", batches.lines(1))}, "data": {"purpose": "batch", "user": "al"}}
    file = front_end.request("POST", "/v1/files", **form).json()["id"]
    assert (files_of(behind(front_end, "al")), files_of(behind(front_end, "bo"))) == ([file], [])
    fields = {"input_file_id": file, "endpoint": "/v1/chat/completions", "user": "al"}
    batch = front_end.post("/v1/batches", fields).json()["id"]
    assert batches.ended(behind(front_end, "al"), batch)["status"] == "completed"


def test_a_front_end_is_deleted_with_its_people_and_its_group_keeps_the_total(server, member):
    ann, bob = (behind(member(server, "webui", front_end=True), name) for name in ("ann", "bob"))
    server.admin("users/group", user="webui", group="lab")
    kept = ann.post("/v1/responses", {"input": script(length=1)}).json()["id"]
    file = batches.upload(ann, "{}").json()["id"]
    assert bob.chat().ok and server.admin("users/ban", user="webui/bob")
    total = [row for row in server.admin("usage", by=["group"]) if row["group"]]
    assert server.admin("users/delete", user="webui")["people"] == 2
    assert not list(server.folder.glob(f"data/batches/*/{file}*"))
    assert [row for row in server.admin("usage", by=["group"]) if row["group"]] == total
    ann, bob = (behind(member(server, "webui", front_end=True), name) for name in ("ann", "bob"))
    assert bob.chat().ok and not files_of(ann) and not ann.get(f"/v1/responses/{kept}").ok


def test_a_joined_person_brings_their_files_and_what_they_have_spent(server, member):
    person = behind(member(server, "forum", front_end=True, people_tier="small"), "p")
    own = member(server, "pat", tier="small")
    file = batches.upload(person, "{}").json()["id"]
    assert person.chat(script(prompt_tokens=996)).ok
    server.admin("users/join", person="forum/p", user="pat")
    assert files_of(own) == files_of(person) == [file]
    assert [one.chat().status_code for one in (own, person)] == [429, 429]


def test_one_persons_slow_uploads_and_large_bodies_hold_up_no_other(server, member):
    front_end = member(server, front_end=True)
    slow = [front_end.open({}, "/v1/files?user=slow", length=1000) for _ in range(4)]
    large = [front_end.open({}, f"/v1/completions?user={name}", length=10**6) for name in "ab"]
    assert batches.upload(behind(front_end, "quick"), "{}", timeout=8).ok
    body = chat_body(f"{'x' * 500_000} {script(prompt_tokens=5)}")
    reply = behind(front_end, "quick").post("/v1/chat/completions", body, timeout=8)
    assert reply.status_code != 429
    for connection in slow + large:
        connection.close()


@pytest.mark.parametrize(("leaked", "status"), [(False, "completed"), (True, "cancelled")])
def test_a_batch_outlasts_its_key_unless_that_has_leaked(server, member, leaked, status):
    client = member(server)
    batch = batches.start(client, batches.lines(60, chat_body(script(first=0.5))))
    wait_for(lambda: batches.done(client, batch))
    client.key = client.post("/member/api/rotate", {"leaked": leaked}).json()["key"]
    assert batches.ended(client, batch)["status"] == status


def test_a_deletion_reaches_another_hosts_files_although_batches_are_off(stack, member):
    engine = stack.engine()
    with_files, other = stack.server(engine, batches={}), stack.server(None, "--no-workers")
    file = batches.upload(member(with_files, "bob"), "{}").json()["id"]
    with_files.stop()
    other.cli("users", "delete", "bob", "--yes")
    del with_files.config["batches"]
    with_files.write()
    assert list(with_files.folder.glob(f"data/batches/*/{file}"))
    with_files.start()
    wait_for(lambda: not list(with_files.folder.glob(f"data/batches/*/{file}*")))


@pytest.mark.parametrize("flags", [("--appendonly", "no"), ("--maxmemory-policy", "allkeys-lru")])
def test_a_redis_that_may_lose_bans_is_refused_unless_the_operator_knows(stack, flags):
    redis = stack.own_redis(*flags)
    server = stack.server(stack.engine(), redis=redis.url, options={"start": False})
    assert "redis_may_lose_data" in server.cli("serve", check=False, timeout=30).stderr
    server.write(redis_may_lose_data=True)
    server.start()


def test_all_files_are_private_whatever_the_umask(stack, member, tmp_path):
    server = stack.server(stack.engine(), redis=None, batches={}, options={"start": False})
    (data := server.folder / "data").mkdir(mode=0o755)
    before = os.umask(0)
    try:
        server.start()
        cli("init", "--config", tmp_path / "new.yaml", "--redis", stack.own_redis().url)
    finally:
        os.umask(before)
    assert batches.upload(member(server), "{}").ok
    for path in (tmp_path / "new.yaml", *data.rglob("*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


@pytest.mark.parametrize("way", ["headers", "jwt"])
def test_open_webuis_recorded_requests(stack, member, way):
    engines = {
        "main": {"url": stack.engine().url},
        "embed": {"url": stack.engine("--model", "embedder", "--embed").url},
        "speech": {"url": stack.engine("--model", "whisper", "--speech").url},
    }
    server = stack.server(engines=engines)
    server.wait_for_engines("up", "up", "up")
    front_end = member(server, "webui", front_end=True)
    for one in json.loads((DATA / "open-webui.json").read_text())[way]:
        body = one["body"].encode("latin-1")
        reply = front_end.request(one["method"], one["path"], one["headers"], data=body)
        assert reply.ok, reply.text
    labels = {row["user"]: row["label"] for row in server.admin("users/list", role="person")}
    used = {
        (labels[row["person"]], row["model"])
        for row in server.admin("usage", by=["person", "model"])
    }
    people = "Zoë Müller, zoe@example.org", "Bob, bob@example.org"
    assert used == {(one, model) for one in people for model in ("tiny", "embedder", "whisper")}
