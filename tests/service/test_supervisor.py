import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests

from tests.support.client import Client
from tests.support.processes import (
    COMMAND,
    ENGINE_COMMAND,
    ROOT,
    Process,
    alive,
    cli,
    free_port,
    wait_for,
)

LAUNCH = {
    "model": "tiny",
    "command": [*ENGINE_COMMAND, "--port", "{port}"],
    "env": {"PYTHONPATH": str(ROOT)},
}


def launched(stack, start=True, **engine):
    engines = {"main": {"launch": LAUNCH, **engine}}
    return stack.server(redis=None, engines=engines, options={"start": start})


def engine_url(server):
    return f"http://127.0.0.1:{server.child('scripted_engine').cmdline()[-1]}"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_and_keys_outlast_it(stack, member, number):
    server = launched(stack)
    client, family = member(server), server.process.children(recursive=True)
    assert client.chat().ok and len(family) == 5
    assert requests.get(f"{engine_url(server)}/v1/models").status_code == 401
    server.stop(number)
    wait_for(lambda: not any(map(alive, family)), what=lambda: list(filter(alive, family)))
    server.start()
    assert wait_for(lambda: client.chat().ok)
    assert client.usage()["today"]["requests"] == 2


def test_each_child_that_dies_is_restarted(stack, member):
    server = launched(stack)
    client = member(server)
    for name in ("scripted_engine", "-server ", "gunicorn", "janitor"):
        child = server.child(name)
        family = [child, *child.children()]
        child.kill()
        wait_for(lambda family=family: not any(map(alive, family)))
        assert wait_for(lambda: client.chat().ok, what=lambda: server.log)


@pytest.mark.slow
def test_a_launched_engine_that_hangs_is_restarted(stack, member):
    timeouts = {"first_token_timeout_seconds": 1, "between_tokens_timeout_seconds": 1}
    server = launched(stack, restart_after_seconds=1, **timeouts)
    client, hung = member(server), server.child("scripted_engine")
    wait_for(lambda: time.time() - hung.create_time() > 4)
    requests.post(f"{engine_url(server)}/_set", json={"hang_after": 0})
    client.chat(stream=True)
    wait_for(lambda: not alive(hung))
    assert wait_for(lambda: client.chat().ok)
    assert "engine main hangs" in server.log and "restarting in 0.5 s" in server.log


@pytest.mark.slow
def test_commands_work_with_serve_stopped_started_or_starting(stack, background):
    server = launched(stack, start=False)

    def create(name):
        return server.cli("keys", "create", "--user", name).stdout

    keys = [create("before")]
    racing = background.map(create, "abc")
    server.start()
    keys += [*racing, create("after")]
    assert all(re.fullmatch(r"sk-llm-\w+\n", key) for key in keys)
    assert all(Client(server.url, key.strip()).chat().ok for key in keys)
    server.cli("keys", "revoke", keys[0].strip())
    assert Client(server.url, keys[0].strip()).chat().status_code == 401
    stored = b"".join(path.read_bytes() for path in Path(server.settings.data_dir).rglob("*.aof"))
    assert b"before" in stored and keys[0].strip().encode() not in stored


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_a_command_leaves_no_files_in_another_users_data_dir(stack):
    server = launched(stack, start=False)
    folder = Path(server.settings.data_dir)
    folder.mkdir(parents=True)
    os.chown(folder, 65534, 65534)
    refused = server.cli("users", "list", check=False)
    assert refused.returncode == 1 and f"the user who owns {folder}" in refused.stderr
    assert not list(folder.iterdir())


@pytest.mark.slow
def test_what_cannot_start_says_why(stack, tmp_path):
    server = launched(stack)
    assert "cannot listen on" in server.cli("serve", check=False).stderr
    second = server.cli("serve", "--listen", free_port(), check=False)
    assert second.returncode == 1 and "another `llm-server serve`" in second.stderr
    assert "No engine" in cli("serve", check=False, cwd=tmp_path).stderr
    broken = {"model": "m", "command": [sys.executable, "-c", "exit('out of memory')"]}
    failed = launched(stack, start=False, launch=broken).cli("serve", check=False)
    assert failed.returncode == 1 and "does not start.\nout of memory" in failed.stderr


def first_start(command, engine, folder):
    """Serves with no config file, and runs the curl line that it prints."""
    log = folder / f"log-{(port := free_port())}"
    with Process() as server:
        server.spawn([*command, "serve", "--engine", engine.url, "--listen", port], log, cwd=folder)
        line = wait_for(lambda: re.search("(?m)^curl .*", log.read_text()), 30, log.read_text)
        assert requests.get(f"http://127.0.0.1:{port}/static/style.css").ok
        return subprocess.run(line[0], shell=True, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_the_first_start_prints_a_key_once_and_a_curl_line_that_works(stack, tmp_path, need):
    need("curl")
    engine = stack.engine()
    assert '"content":"w0 w1' in first_start(COMMAND, engine, tmp_path)
    assert "invalid_api_key" in first_start(COMMAND, engine, tmp_path)


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_the_wheel_runs_outside_the_checkout_with_only_the_lock(stack, tmp_path, need):
    need("curl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    install = [tmp_path / "venv/bin/pip", "install", "--quiet", "--no-compile", "--no-deps"]
    subprocess.run([*install, "-r", ROOT / "requirements.txt", ROOT], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "check"], check=True)
    command = tmp_path / "venv/bin/llm-server"
    assert '"content":"w0 w1' in first_start([command], stack.engine(), tmp_path)
    subprocess.run([command, "init"], cwd=tmp_path, check=True, capture_output=True)


@pytest.mark.slow
def test_gunicorn_server_app_reloads_and_needs_redis(stack, member):
    server = stack.server(stack.engine(), options={"start": False})
    command = [sys.executable, "-m", "gunicorn", "server:app"]
    options = {"cwd": ROOT, "env": {**os.environ, "LLM_SERVER_CONFIG": str(server.path)}}
    server.spawn(command, server.log_path, **options)
    client = member(server)
    assert wait_for(lambda: client.chat().ok, what=lambda: server.log)
    server.write(models={"tiny": {"aliases": ["new"]}})
    assert wait_for(lambda: client.chat(model="new").ok)
    server.stop()
    server.path.write_text("engines: {main: {url: 'http://127.0.0.1:1'}}")
    refused = subprocess.run(command, capture_output=True, text=True, **options)
    assert refused.returncode and "set `redis:`" in refused.stderr
