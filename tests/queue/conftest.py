from contextlib import ExitStack, closing

import pytest

from tests.queue.helpers import CACHE
from tests.support.clocked_queue import ClockedQueue


@pytest.fixture
def make_queue(shared_redis):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(ClockedQueue(shared_redis, **options)))


@pytest.fixture
def queue(make_queue):
    return make_queue(slots=64, reserved=8, kv_tokens=CACHE)


@pytest.fixture
def paced(make_queue):
    return make_queue(slots=64, reserved=8, kv_tokens=CACHE, pacer="on")
