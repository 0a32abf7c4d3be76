"""`llm-server reload`, with the installed code really changed under the running one."""

import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import requests

from tests.support.client import CHAT, chat_body, read_until, script, streamed_text
from tests.support.launched import engine_processes, launch
from tests.support.processes import ROOT, alive, wait_for

SOURCES = ("llm_server", "schemas", "config")


def copy_source(target):
    for name in SOURCES:
        shutil.copytree(ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("server.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, target)
    return target


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def change_every_layer(source):
    replace(
        source / "llm_server/web/inference/routes.py",
        '{"status": "ok"}',
        '{"status": "ok", "release": 2}',
    )
    replace(source / "llm_server/launch/supervisor.py", 'or "reloaded"', 'or "second supervisor"')
    replace(
        source / "llm_server/store/lua/shared/settle.lua", "-- Ends a ticket", "-- Ends one ticket"
    )


def serve_from(stack, command, **config):
    config = {"redis": None, "engines": {"main": {"launch": launch(), "slots": 4}}, **config}
    server = stack.server(
        options={"start": False, "env": {"COVERAGE_PROCESS_CONFIG": "", "PYTHONPATH": ""}},
        **config,
    )
    server.command = command
    server.start()
    return server


@pytest.fixture
def source(tmp_path):
    return copy_source(tmp_path / "source")


def reload_under_load(server, client, background, install):
    stays = [engine_processes(server)["tiny"], server.child("-server ")]
    old, done = server.web_processes(), threading.Event()

    def keep_asking(reuses_connections):
        session, count = requests.Session() if reuses_connections else requests, 0
        while not done.is_set():
            key = {"Authorization": f"Bearer {client.key}"}
            reply = session.post(server.url + CHAT, json=chat_body(script(pause=0.05)), headers=key)
            assert reply.ok, reply.text
            count += 1
        return count

    install()
    long = background.submit(client.chat, script(pause=0.17), max_tokens=300, stream=True)
    server.wait_for_queue(1)
    askers = [background.submit(keep_asking, number % 2) for number in range(8)]
    try:
        assert "Reloaded" in server.cli("reload").stdout
        assert not long.done()
        wait_for(lambda: all(client.get("/healthz").json().get("release") for _ in range(10)))
        assert streamed_text(long.result()).endswith("w299")
    finally:
        done.set()
    served = sum(asker.result() for asker in askers) + 1
    wait_for(lambda: not any(map(alive, old)))
    assert all(map(alive, stays)) and "second supervisor" in server.log
    assert client.usage()["today"]["requests"] == served
    family = server.process.children(recursive=True)
    server.stop()
    assert not any(map(alive, family))


@pytest.mark.slow
def test_a_reload_under_load_loses_nothing(stack, member, background, source):
    command = [sys.executable, source / "server.py"]
    server = serve_from(stack, command, processes=2, shutdown_grace_seconds=1)
    reload_under_load(server, member(server), background, lambda: change_every_layer(source))


@pytest.mark.slow
def test_another_version_of_the_queue_needs_a_restart_that_loses_no_usage(stack, member, source):
    server = serve_from(stack, [sys.executable, source / "server.py"])
    client = member(server)
    assert client.chat().ok
    replace(source / "llm_server/store/lua/shared/version.lua", "VERSION = '", "VERSION = '9")
    refusal = server.cli("reload", check=False)
    assert refusal.returncode == 1 and "Restart llm-server" in refusal.stderr
    assert client.chat().ok
    server.stop()
    server.start()
    assert client.chat().ok and client.usage()["today"]["requests"] == 3
    server.stop()


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_an_upgrade_by_pip_under_load(stack, member, background, source, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip = [tmp_path / "venv/bin/pip", "install", "--quiet", "--no-compile", "--no-deps"]
    subprocess.run([*pip, "-r", ROOT / "requirements.txt", source], check=True)

    def upgrade():
        change_every_layer(source)
        replace(source / "pyproject.toml", 'version = "0', 'version = "9')
        subprocess.run([*pip, source], check=True)

    server = serve_from(stack, [tmp_path / "venv/bin/llm-server"], shutdown_grace_seconds=1)
    reload_under_load(server, member(server), background, upgrade)


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_code_that_does_not_start_leaves_the_old_running_and_says_why(stack, member, source):
    server = serve_from(stack, [sys.executable, source / "server.py"])
    client, web = member(server), server.web_processes()
    janitor = server.child("janitor")  # a new supervisor would replace it
    for path, old, new, cause in (
        ("launch/supervisor.py", "import gevent", "import gone", "No module named 'gone'"),
        ("web/inference/routes.py", "def job_view(", "def job view(", "SyntaxError"),
        ("store/core.py", "FORMAT_VERSION = ", "FORMAT_VERSION = 70 + ", "The store has format"),
        ("launch/supervisor.py", "AlertWatch(self._store, ", "AlertWatch(", "missing 1 required"),
        ("web/app.py", "gc.freeze()", "gc.melt()", "no attribute 'melt'"),
        ("store/lua/shared/room.lua", "local room = {}", "local room = {", "do not run in Redis"),
    ):
        replace(source / "llm_server" / path, old, new)
        refused = server.cli("reload", check=False)
        assert refused.returncode == 1 and cause in refused.stderr, refused.stderr
        assert client.chat().ok and all(map(alive, [*web, janitor]))
        replace(source / "llm_server" / path, new, old)
    server.path.touch()  # a file that has been open for a minute no longer counts as being written
    with server.path.open("a"):
        assert "still writing" in server.cli("reload", check=False).stderr
    server.write(processes=2)
    server.cli("reload")
    wait_for(lambda: not any(map(alive, web)) and len(server.web_processes()) == 2)
    assert client.chat().ok
    stack.checked[server] = len(server.log)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_after_a_reload_children_are_still_tended_and_ended(stack, member, number):
    engines = {"main": {"launch": launch()}}
    server = stack.server(redis=None, engines=engines, shutdown_grace_seconds=1)
    client = member(server)
    server.cli("reload")
    for child in (engine_processes(server)["tiny"], server.child("-server ")):
        child.kill()
        wait_for(lambda child=child: not alive(child) and client.chat().ok)
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "config reloaded" in server.log)
    with client.hold() as stream:
        read_until(stream, b"w0")
        server.cli("reload")
        family, started = server.process.children(recursive=True), time.monotonic()
        server.stop(number)
        wait_for(lambda: not any(map(alive, family)))
        assert time.monotonic() - started < 10
    assert "No `serve`" in server.cli("reload", check=False).stderr


@pytest.mark.slow
def test_a_worker_reloads_and_finishes_its_jobs(stack, member, background):
    worker = stack.worker(stack.engine(), shutdown_grace_seconds=0)
    front = stack.server(None, "--no-workers")
    client, old = member(front), worker.child("llm_server.worker")
    long = background.submit(client.chat, script(pause=0.1), max_tokens=150, stream=True)
    front.wait_for_queue(1)
    worker.cli("reload")
    assert client.chat().ok and streamed_text(long.result()).endswith("w149")
    wait_for(lambda: not alive(old))
