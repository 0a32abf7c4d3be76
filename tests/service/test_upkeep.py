"""init, doctor, backups, retention and the store's format."""

import json
import shutil
import tarfile

import pytest

from tests.support.batches import results, state
from tests.support.client import Client
from tests.support.processes import Redis, cli, wait_for
from tests.support.spec import DATA

LISTINGS = ("users/list", "keys/list", "invites/list", "usage")


def test_init_writes_a_config_that_serves_with_its_admin_key(stack, tmp_path):
    server = stack.server(options={"start": False}, redis=None, redis_prefix=None)
    server.path.unlink()
    key = server.cli("init", "--engine", stack.engine().url).stdout.strip()
    assert "Tiers: chat, agent, batch" in server.cli("config", "check").stdout
    assert "exists already" in server.cli("init", check=False).stderr
    server.arguments += ["--listen", server.port]
    server.start()
    client = Client(server.url, key)
    assert client.chat().ok and client.get("/admin/api/users/list").ok


@pytest.mark.slow
def test_a_backup_restores_everything_into_an_empty_store(stack, member, tmp_path):
    engine = stack.engine()
    old = stack.server(engine, redis=None)
    client = member(old, "Zoë", expires="30d", limits={"models": ["tiny"]})
    assert client.chat().ok
    old.admin("keys/revoke", key=old.key("bob"))
    old.admin("users/ban", user="bob", reason="spam")
    old.admin("redeem", invite=old.admin("invites/create", uses=2)[0]["code"], user="cai")
    (tmp_path / "llm-server-20200101-000000.json").touch()
    backup = old.cli("backup", tmp_path, "--keep", 1).stdout.strip()
    assert [str(path) for path in tmp_path.glob("*.json")] == [backup]

    new = stack.server(engine, redis=None, options={"start": False})
    assert "Restored 3 users and 3 keys" in new.cli("restore", backup).stdout
    new.start()
    assert [new.admin(name) for name in LISTINGS] == [old.admin(name) for name in LISTINGS]
    assert Client(new.url, client.key).chat().ok
    assert "--replace" in new.cli("restore", backup, check=False).stderr
    damaged = tmp_path / "damaged"
    damaged.write_text(json.dumps({"llm_server_backup": 1, "users": []}))
    assert "damaged" in new.cli("restore", damaged, "--replace", check=False).stderr
    assert len(new.admin("users/list")) == 3


@pytest.mark.slow
def test_usage_in_a_backup_is_checked_to_its_end_and_replaces_what_is_there(
    stack, member, tmp_path
):
    server, path = stack.server(stack.engine()), tmp_path / "backup.json"
    client = member(server, "ann")
    assert client.chat().ok
    server.cli("backup", path)
    backup = json.loads(path.read_text())
    ((name, counts),) = backup["usage"].items()
    day, user = name.split(":")
    backup["usage"] = {f"{int(day) - age}:{user}": counts for age in range(1, 301)}
    whole, before = json.dumps(backup), server.admin("usage", days=365)
    for damaged in (whole[:-40], whole[:-2] + ', "no day": {}}}'):
        path.write_text(damaged)
        assert server.cli("restore", path, "--replace", check=False).returncode == 1
        assert server.admin("usage", days=365) == before
    path.write_text(whole)
    server.cli("restore", path, "--replace")
    days = [row["day"] for row in server.admin("usage", days=365)]
    assert len(days) == 300 and before[0]["day"] not in days


@pytest.mark.parametrize("release", ["format-1", "format-1-cb225fe", "format-1-d34e588"])
@pytest.mark.parametrize("ending", [".rdb", "-backup.json"])
def test_data_of_format_1_opens_whole(stack, tmp_path, release, ending):
    shutil.copy(DATA / (source := release + ending), tmp_path)
    redis = stack.enter_context(
        Redis(tmp_path, "--appendonly", "no", "--dbfilename", f"{release}.rdb")
    )
    expected = json.loads((DATA / f"{release}-expected.json").read_text())
    config = {"redis": redis.url, "redis_prefix": "llm:", "usage_retention_days": 36500}
    config["redis_may_lose_data"] = True  # it must read the snapshot
    server = stack.server(stack.engine(), **config, **expected.get("config", {}))
    if source.endswith("json"):
        server.cli("restore", tmp_path / source)
        # Those releases' backups leave out a front end's people whom staff have not touched.
        expected["users/list"] = [
            one for one in expected["users/list"] if one["user"] != "webui/three"
        ]
    for name in LISTINGS:
        found = server.admin(name, **({"days": 36500} if name == "usage" else {}))
        assert len(found) == len(expected[name])
        assert all(any(old.items() <= row.items() for row in found) for old in expected[name])
    assert Client(server.url, expected["working key"]).chat().ok
    assert server.admin("redeem", invite=expected["open invite"], user="new")["key"]


def test_a_start_drops_the_tickets_of_another_queue_and_keeps_the_batches(stack, tmp_path):
    shutil.copy(DATA / "format-1-d34e588.rdb", tmp_path / "dump.rdb")
    redis = stack.enter_context(Redis(tmp_path, "--appendonly", "no"))
    assert redis.client.hlen("llm:tickets") == 3
    with tarfile.open(DATA / "format-1-d34e588-batches.tar") as files:
        files.extractall(tmp_path / "data", filter="data")
    expected = json.loads((DATA / "format-1-d34e588-expected.json").read_text())
    expected["config"] |= {"batches": {"keep_days": 3650}, "redis_may_lose_data": True}
    for record in tmp_path.glob("data/batches/*/file-*.json"):  # else they expire after a year
        record.write_text(record.read_text().replace('"expires_at":1', '"expires_at":4'))
    config = {"redis": redis.url, "redis_prefix": "llm:", "data_dir": str(tmp_path / "data")}
    server = stack.server(stack.engine(), **config, **expected["config"])
    assert server.leaks() == []
    assert Client(server.url, expected["key with open requests"]).chat().ok
    owner = Client(server.url, expected["working key"])
    output, errors = results(owner, state(owner, expected["batch"]))
    assert (len(output), errors) == (3, [])


def test_a_newer_format_is_left_alone(stack):
    server = stack.server(options={"start": False})
    stack.redis.client.set(f"{stack.prefix}format", 3)
    assert "has format 3" in server.cli("keys", "list", check=False).stderr


def test_usage_past_its_retention_is_deleted(stack, tmp_path):
    backup = json.loads((DATA / "format-1-backup.json").read_text())
    backup["usage"] = {f"19000:{name[6:]}": counts for name, counts in backup["usage"].items()}
    (tmp_path / "old.json").write_text(json.dumps(backup))
    server = stack.server(stack.engine(), usage_retention_days=30, options={"start": False})
    server.cli("restore", tmp_path / "old.json")
    assert server.admin("usage", days=36500)
    server.start()
    wait_for(lambda: not server.admin("usage", days=36500))


@pytest.mark.slow
def test_the_doctor_names_each_fault_and_its_remedy(stack):
    engine, redis = stack.engine(calls=[["get_weather", ['{"city": "Paris"}']]]), stack.own_redis()
    server = stack.server(engine, redis=redis.url, engine_options={"kv_tokens": 0})
    healthy = server.cli("doctor").stdout
    assert {line[:4] for line in healthy.splitlines()} == {"ok  "}
    redis.client.config_set("appendonly", "no")
    redis.client.config_set("maxmemory-policy", "allkeys-lru")
    engine.set(status=400)
    report = server.cli("doctor", "--url", server.url, check=False)
    remedies = ["appendonly yes", "noeviction", "--enable-auto-tool-choice", "/metrics and /admin"]
    assert report.returncode == 1 and all(remedy in report.stdout for remedy in remedies)
    server.stop()
    redis.stop()
    server.write(listen=f"127.0.0.1:{engine.port}", engines={"main": {"url": server.url}})
    report = cli("doctor", "--config", server.path, check=False).stdout
    assert all(text in report for text in ("Redis does not", "main does not", "cannot listen"))


def test_a_command_in_the_wrong_folder_makes_no_store_and_prunes_no_backup(tmp_path):
    (old := tmp_path / "llm-server-20200101-000000.json").touch()
    done = cli("backup", ".", "--keep", 1, cwd=tmp_path, check=False)
    assert "give --config" in done.stderr and list(tmp_path.iterdir()) == [old]


@pytest.mark.slow
def test_the_doctor_of_a_front_looks_for_workers(stack):
    front = stack.server(None, "--no-workers")
    report = front.cli("doctor", check=False)
    assert report.returncode == 1 and "no worker offers one" in report.stdout
    stack.worker(stack.engine())
    assert "engine main is served by a worker" in front.cli("doctor").stdout
