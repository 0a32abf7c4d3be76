"""The operator hears of trouble, and the health checks tell the truth."""

import json
import os
import resource
import signal
import time
from pathlib import Path

import pytest

from llm_server.launch.redis.private import redis_program
from llm_server.store.connection import client_for
from tests.support.client import Client, samples
from tests.support.launched import engine_processes, launch
from tests.support.processes import alive, wait_for

pytestmark = pytest.mark.slow


def test_the_test_alert_has_each_services_shape_and_mentions_nobody(stack, hooks):
    paths = ["/api/webhooks/1/secret", "/services/T/B/secret", "/", "/gone"]
    webhooks = [hooks.url + path for path in paths] + [{"url": f"{hooks.url}/t", "kind": "ntfy"}]
    site = {"name": "@everyone <!channel>"}
    server = stack.server(alerts={"webhooks": webhooks}, site=site, options={"start": False})
    done = server.cli("alerts", "test", check=False)
    assert done.returncode == 1 and done.stdout.count("sent") == 4 and "status 404" in done.stdout
    assert "secret" not in done.stdout
    discord, slack, plain, _, ntfy = (body for _, body in hooks.posts)
    assert json.loads(discord)["allowed_mentions"] == {"parse": []}
    assert "&lt;!channel&gt;" in json.loads(slack)["text"] and "@everyone" not in discord + slack
    assert json.loads(plain)["event"] == "test" and ntfy.endswith("This is a test alert.")


def test_of_two_hosts_one_tells_of_an_engine_and_of_redis(stack, hooks):
    engine, redis = stack.engine(), stack.own_redis()
    for _ in range(2):
        stack.server(engine, alerts=hooks.config, redis=redis.url)
    expected = []
    for event, process in (("engine", engine), ("redis", redis)):
        for status, act in (("firing", process.stop), ("resolved", process.start)):
            act()
            expected.append((event, status))
            wait_for(lambda: len(hooks.told()) >= len(expected), what=hooks.told)
    time.sleep(2)
    assert hooks.told() == expected


def test_a_crash_a_refused_config_a_low_disk_and_long_waits_are_told(stack, hooks, member):
    alerts = hooks.config | {"long_wait_seconds": 1}
    server = stack.server(engines={"main": {"launch": launch(), "slots": 1}}, alerts=alerts)
    engine_processes(server)["tiny"].kill()
    wait_for(lambda: len(hooks.told()) == 2, 20, hooks.told)
    assert "main is down. It ended with status -9" in hooks.alerts()[0]["text"]
    assert "main is up again" in hooks.alerts()[1]["text"]
    server.path.write_text(server.path.read_text() + "processes: top-secret\n")
    wait_for(lambda: ("config", "firing") in hooks.told())
    server.write(alerts=alerts | {"min_free_disk_bytes": 10**15})
    with member(server).hold(), member(server, "@ada").hold():
        wait_for(lambda: {("disk", "firing"), ("waits", "firing")} <= set(hooks.told()))
    assert ("config", "resolved") in hooks.told()
    assert "top-secret" not in str(hooks.posts) and "ada" not in str(hooks.posts)


def assert_all_checks_say_so(server, client, remedy):
    wait_for(lambda: client.get("/readyz").status_code == 503)
    assert samples(client)["store_up",] == 0
    started = time.monotonic()
    report = server.cli("doctor", check=False)
    assert report.returncode == 1 and remedy in report.stdout, report.stdout
    assert time.monotonic() - started < 30


def test_redis_at_maxmemory(stack, member, hooks, tmp_path):
    server = stack.server(stack.engine(), redis=None, alerts=hooks.config)
    client = member(server)
    time.sleep(1.5)  # it has become the one that tells of Redis
    server.cli("reload")
    with client_for(server.redis_url) as redis:
        redis.config_set("maxmemory", 1)
        assert_all_checks_say_so(server, client, "raise its `maxmemory`")
        wait_for(lambda: hooks.told() == [("redis", "firing")])
        server.cli("backup", tmp_path / "still-works.json")
        redis.config_set("maxmemory", 0)
    wait_for(lambda: client.chat().ok and client.get("/readyz").ok)
    stack.checked[server] = len(server.log)


def test_a_full_disk(stack, member, tmp_path):
    """A limit on the size of files makes their writes fail as a full disk does."""
    wrapper = tmp_path / "redis-server"
    wrapper.write_text(f'#!/bin/sh\ntrap "" XFSZ\nexec {redis_program()} "$@"')
    wrapper.chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    server = stack.server(stack.engine(), redis=None, options={"env": env})
    client, writers = member(server), [server.process, server.child("-server ")]
    for process in writers:
        process.rlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    assert_all_checks_say_so(server, client, "free some space")
    server.write(models={"tiny": {"aliases": ["new"]}})
    time.sleep(2)
    assert alive(server.process)
    for process in writers:
        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    wait_for(lambda: client.chat(model="new").ok)
    stack.checked[server] = len(server.log)


def test_doctor_does_not_wait_for_a_redis_that_is_stuck(stack):
    server = stack.server(stack.engine(), redis=None)
    redis = server.child("-server ")
    redis.suspend()
    report = server.cli("doctor", check=False, timeout=60)
    redis.resume()
    assert "runs, but does not answer" in report.stdout


@pytest.mark.parametrize("command", ["serve", "restore"])
def test_a_tail_of_zeros_is_repaired_with_a_copy_kept(stack, tmp_path, command):
    server = stack.server(stack.engine(), redis=None)
    key, folder = server.key("ada"), Path(server.settings.data_dir)
    server.cli("backup", tmp_path / "backup.json")
    server.stop()
    (path,) = folder.rglob("*.aof")
    damaged = path.read_bytes() + b"*3\r\n$3\r\nSET\r\n$1\r\na\r\n$5\r\nab" + bytes(4096)
    path.write_bytes(damaged)
    said = ""
    if command == "restore":
        said = server.cli("restore", tmp_path / "backup.json", "--replace").stderr
    server.start()
    assert "4,096 of them zeros" in said + server.log and Client(server.url, key).chat().ok
    assert [copy.read_bytes() for copy in folder.glob("damaged-*")] == [damaged]


def test_a_half_written_config_is_not_applied(stack, member):
    engines = {"main": {"url": stack.engine().url}}
    server = stack.server(engines=engines, models={"tiny": {"aliases": ["old"]}})
    client, whole = member(server), server.path.read_text()
    first_half = whole[: whole.index("models:")]
    with server.path.open("w") as file:
        file.write(first_half + "# end\n")
        file.flush()
        time.sleep(2)
        assert client.chat(model="old").ok
    server.path.write_text(first_half)
    time.sleep(2)
    assert client.chat(model="old").ok
    server.path.write_text(whole[: whole.index("- old") + 4])
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "looks cut off" in server.log)
    server.path.write_text(first_half)  # and left so: it was meant
    wait_for(lambda: client.chat(model="old").status_code == 404)


def test_doctor_notices_raw_reasoning_and_an_old_vllm(stack):
    engine = stack.engine(say=["Hm.", "</think>", "OK"], version="0.32.0")
    server = stack.server(engine, options={"start": False})
    report = server.cli("doctor", check=False).stdout
    assert "--reasoning-parser" in report and "upgrade to 0.35" in report
    engine.set(say=["OK"], version="0.35.1")
    report = server.cli("doctor", check=False).stdout
    assert "--reasoning-parser" not in report and "0.35" not in report
