"""Real processes for tests and benchmarks: Redis, the scripted engine and llm-server."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import redis
import requests
import yaml

from llm_server.admin.operations import Admin
from llm_server.config.source import ConfigSource
from llm_server.launch.redis.private import PrivateRedis, redis_program
from llm_server.store.connection import client_for
from llm_server.store.core import Store

ROOT = Path(__file__).parents[2]
ENGINE_COMMAND = [sys.executable, "-m", "tests.support.scripted_engine"]
COMMAND = [sys.executable, str(ROOT / "server.py")]


def free_port():
    """Below the range that the kernel gives to clients, so that it stays free through a restart."""
    while True:
        port = 10000 + secrets.randbelow(22000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_for(condition, seconds=15, what=None):
    deadline = time.monotonic() + seconds
    while True:
        with suppress(requests.ConnectionError, redis.ConnectionError, ConnectionError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, (
            f"not within {seconds} s: {what() if what else condition}"
        )
        time.sleep(0.03)


def cli(*arguments, check=True, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Process:
    process = None

    def spawn(self, command, log=None, **options):
        with open(log or os.devnull, "ab") as output:
            self.process = psutil.Popen(
                list(map(str, command)), stdout=output, stderr=output, **options
            )

    def stop(self, number=signal.SIGTERM):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.send_signal(number)
            self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()


class Redis(Process):
    def __init__(self, folder, *arguments):
        self.folder, self.arguments, self.port = Path(folder), arguments, free_port()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(port=self.port, protocol=2, retry=None)
        self.start()

    def start(self):
        options = ["--port", self.port, "--bind", "127.0.0.1", "--dir", self.folder, "--save", ""]
        if lua_copy := os.environ.get("LLM_SERVER_LUA"):  # see scripts/lua_coverage.py
            options += ["--logfile", f"{lua_copy}/redis.log"]
        self.spawn([redis_program(), *options, "--appendonly", "yes", *self.arguments])
        wait_for(lambda: socket.create_connection(("127.0.0.1", self.port)).close() or True)


class Engine(Process):
    def __init__(self, *arguments, env=None, **settings):
        self.env = {**os.environ, **(env or {})}
        self.env.pop("COVERAGE_PROCESS_CONFIG", None)  # it runs none of our code
        self.arguments, self.port = [*arguments, "--settings", json.dumps(settings)], free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        self.spawn([*ENGINE_COMMAND, "--port", self.port, *self.arguments], cwd=ROOT, env=self.env)
        wait_for(self.state)

    def state(self):
        return requests.get(f"{self.url}/_state", timeout=10).json()

    def set(self, **settings):
        requests.post(f"{self.url}/_set", json=settings, timeout=10)

    @property
    def bodies(self):
        return [request["body"] for request in self.state()["requests"]]

    @property
    def last(self):
        return self.bodies[-1]


class Server(Process):
    """`llm-server serve`, or `worker`, with this config."""

    command = COMMAND

    def __init__(self, folder, config, *arguments, role="serve", start=True, seconds=30, env=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.path, self.log_path, self.port = (
            self.folder / "config.yaml",
            self.folder / "log",
            free_port(),
        )
        self.url = f"http://127.0.0.1:{self.port}"
        self.config = {"listen": f"127.0.0.1:{self.port}", "processes": 1, "tiers": {"default": {}}}
        self.arguments, self.env = [role, *arguments], {**os.environ, **(env or {})}
        self.write(**config)
        if start:
            self.start(seconds)

    def write(self, **changes):
        self.config.update(changes)
        # With one last line, so that no shorter file is taken for a half-written one.
        self.path.write_text(yaml.safe_dump(self.config, sort_keys=False) + "# end\n")
        self.settings = ConfigSource(self.path).load()

    def start(self, seconds=30):
        before = self.log.count(" is ready")
        command = [*self.command, *self.arguments, "--config", self.path]
        self.spawn(command, self.log_path, env=self.env)
        try:
            wait_for(
                lambda: self.log.count(" is ready") > before or not alive(self.process),
                seconds,
                lambda: self.log,
            )
            assert alive(self.process), self.log
        except BaseException:
            self.stop()
            raise

    @property
    def log(self):
        return self.log_path.read_text() if self.log_path.exists() else ""

    @property
    def redis_url(self):
        return self.settings.redis or PrivateRedis(self.settings).url

    def cli(self, *arguments, **options):
        return cli(*arguments, "--config", self.path, **options)

    def admin(self, operation, /, **arguments):
        with closing(Store(self.redis_url, self.settings.redis_prefix)) as store:
            return Admin(store, self.settings).perform(operation, arguments, "test")

    def key(self, user=None, **options):
        return self.admin("keys/create", user=user or secrets.token_hex(4), **options)["key"]

    def wait_for_queue(self, running, waiting=0, seconds=15):
        def statuses():
            return sorted(row["status"] for row in self.admin("queue"))

        expected = ["running"] * running + ["waiting"] * waiting
        wait_for(lambda: statuses() == expected, seconds, statuses)

    def wait_for_engines(self, *expected):
        def statuses():
            return tuple(row["status"] for row in self.admin("engines/list"))

        wait_for(lambda: statuses() == expected, what=statuses)

    def children(self, word):
        """Those with the word in their command. One that ends as we look is left out."""
        found = []
        for child in self.process.children():
            with suppress(psutil.NoSuchProcess):
                if word in " ".join(child.cmdline()):
                    found.append(child)
        return found

    def child(self, word):
        found = self.children(word)
        assert found, f"no child has '{word}' in its command"
        return found[0]

    def web_processes(self):
        return self.child("gunicorn").children()

    def leaks(self):
        with client_for(self.redis_url) as client:
            return leaks(client, self.settings.redis_prefix)


_LEAKS = """
local found = {}
local function check(name, record, counts)
  for count in counts:gmatch('%S+') do
    if (record[count] or 0) ~= 0 then found[#found + 1] = name .. ' ' .. count end
  end
end
for kind in ('tickets owned:* line:* ready:* held:* light:* evicted* job:*'):gmatch('%S+') do
  for _, key in ipairs(redis.call('KEYS', ARGV[1] .. kind)) do found[#found + 1] = key end
end
for _, key in ipairs(redis.call('KEYS', ARGV[1] .. 'state:*')) do
  local state = cmsgpack.unpack(redis.call('GET', key))
  state = state.queue and state or {lanes = {}} -- another queue's counts go when it is next read
  check(key, state, 'running waiting held idle_running idle_waiting idle_held')
  for _, lane in pairs(state.lanes) do check(key, lane, 'live waiting evicted') end
end
for _, packed in ipairs(redis.call('HVALS', ARGV[1] .. 'pools')) do
  local pool = cmsgpack.unpack(packed)
  check(pool.name, pool, 'waiting idle_waiting running turns evicted')
  for id, engine in pairs(pool.engines) do
    check(id, engine, 'used idle_used memory idle_memory turn_memory script_memory large growth')
    check(id, engine, 'long_readers short_readers')
  end
end
return found
"""


def leaks(client, prefix):
    """Every slot, ticket, reservation and job that is in Redis."""
    return client.eval(_LEAKS, 0, prefix)
