from contextlib import ExitStack, closing

import pytest

from tests.support.clocked_queue import ClockedQueue


@pytest.fixture
def make_queue(shared_redis):
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(closing(ClockedQueue(shared_redis, **options)))
