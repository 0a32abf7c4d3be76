import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

from tests.support.client import Client
from tests.support.office import Office
from tests.support.processes import Redis
from tests.support.stack import Stack

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--real", action="store_true", help="also run tests/real, and the slow tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--real"):
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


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


@pytest.fixture
def stack(tmp_path, shared_redis):
    with Stack(tmp_path, shared_redis) as stack:
        yield stack
        stack.check()


@pytest.fixture
def office(tmp_path, shared_redis):
    with closing(Office(shared_redis, tmp_path)) as office:
        yield office


@pytest.fixture(scope="module")
def module_stack(tmp_path_factory, shared_redis):
    with Stack(tmp_path_factory.mktemp("stack"), shared_redis) as stack:
        yield stack
        stack.check()


@pytest.fixture(scope="session")
def member():
    return lambda server, user=None, **options: Client(server.url, server.key(user, **options))


@pytest.fixture
def background():
    with ThreadPoolExecutor(64) as pool:
        yield pool
