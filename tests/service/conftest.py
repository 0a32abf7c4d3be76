from concurrent.futures import ThreadPoolExecutor

import pytest


@pytest.fixture
def background():
    with ThreadPoolExecutor(64) as pool:
        yield pool
