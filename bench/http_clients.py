"""Why generation has an HTTP client of its own: its CPU beside the usual ones, under gevent."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from bench.measure import table
from bench.overhead import PLAIN

PATH, CONNECTIONS, CALLS, ROUNDS = "/v1/chat/completions", 32, 50, 7


def _clients(url: str) -> dict[str, Callable[[], object]]:
    import geventhttpclient
    import requests
    import urllib3

    from llm_server.engines.http import HttpClient

    own, session = HttpClient(url, None), requests.Session()
    session.trust_env = False
    session.mount(url, requests.adapters.HTTPAdapter(pool_maxsize=CONNECTIONS))
    pool = urllib3.connection_from_url(url, maxsize=CONNECTIONS)
    green = geventhttpclient.HTTPClient.from_url(url, concurrency=CONNECTIONS)

    def ours() -> None:
        call = own.prepare(PATH, PLAIN)
        call.send()
        while not call.complete:
            call.read()
        call.close()

    return {
        "ours (httptools)": ours,
        "geventhttpclient": lambda: green.post(PATH, PLAIN).read(),
        "urllib3": lambda: pool.urlopen("POST", PATH, PLAIN).data,
        "requests": lambda: session.post(url + PATH, PLAIN).content,
    }


def _microseconds(call: Callable[[], object]) -> float:
    import gevent.pool

    before = time.process_time()
    gevent.pool.Group().map(lambda _: [call() for _ in range(CALLS)], range(CONNECTIONS))
    return (time.process_time() - before) / CONNECTIONS / CALLS * 1e6


async def compare(stack: Any) -> None:
    """CPU of HTTP clients for one call to the engine"""
    command = [sys.executable, "-m", "gevent.monkey", "--module", __name__]
    output = subprocess.check_output([*command, stack.engine(record=False).url])
    costs = json.loads(output)
    table(["", *costs], [["µs a call", *costs.values()]])


if __name__ == "__main__":
    clients = _clients(sys.argv[1])
    rounds = [list(map(_microseconds, clients.values())) for _ in range(ROUNDS)]
    print(json.dumps(dict(zip(clients, map(median, zip(*rounds, strict=True)), strict=True))))
