import os
import re
import secrets
import shutil
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.support.client import Client
from tests.support.processes import Engine, Redis, Server, alive, wait_for

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--real", action="store_true", help="also run tests/real")


def pytest_ignore_collect(collection_path, config):
    return True if collection_path.name == "real" and not config.getoption("--real") else None


@pytest.fixture(scope="session")
def need():
    """The path of a system program. Without it a test is skipped, but fails in CI."""

    def find(program):
        path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin")
        if not path:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
        return path

    return find


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


class Stack(ExitStack):
    """Starts processes, checks Redis for leaks at the end, and stops them."""

    def __init__(self, folder, redis):
        super().__init__()
        self.folder, self.redis, self.servers = folder, redis, []
        self.checked = {}
        self.prefix = f"{secrets.token_hex(4)}:"

    def engine(self, *arguments, **settings):
        return self.enter_context(Engine(*arguments, **settings))

    def own_redis(self, *arguments):
        return self.enter_context(Redis(self.folder / secrets.token_hex(4), *arguments))

    def server(self, engine=None, *arguments, slots=8, engine_options=None, options=None, **config):
        config = {"redis": self.redis.url, "redis_prefix": self.prefix, **config}
        if engine:
            config["engines"] = {
                "main": {"url": engine.url, "slots": slots, **(engine_options or {})}
            }
        config = {name: value for name, value in config.items() if value is not None}
        server = Server(self.folder / secrets.token_hex(4), config, *arguments, **(options or {}))
        self.callback(lambda: server.process and server.stop())
        self.servers.append(server)
        return server

    def worker(self, engine, **config):
        return self.server(engine, options={"role": "worker"}, **config)

    def check(self):
        for server in self.servers:
            if server.process and alive(server.process):
                wait_for(lambda server=server: not server.leaks(), 12, server.leaks)
            unread = server.log[self.checked.get(server, 0) :]
            self.checked[server] = self.checked.get(server, 0) + len(unread)
            if trouble := re.search(r'Traceback[^{]*|.*(  File \\"|Redis refused).*', unread):
                pytest.fail(trouble[0].replace("\\n", "\n"), pytrace=False)


@pytest.fixture
def stack(tmp_path, shared_redis):
    with Stack(tmp_path, shared_redis) as stack:
        yield stack
        stack.check()


@pytest.fixture(scope="module")
def module_stack(tmp_path_factory, shared_redis):
    with Stack(tmp_path_factory.mktemp("stack"), shared_redis) as stack:
        yield stack
        stack.check()


@pytest.fixture(scope="session")
def member():
    return lambda server, user=None, **options: Client(server.url, server.key(user, **options))
