"""What the scripts cost Redis."""

from contextlib import closing
from statistics import median
from typing import Any

import gevent.pool

from bench.load import chat, keep_open
from bench.measure import ALL_POLICY, cpu_seconds, table
from bench.overhead import PLAIN, TALK
from tests.support.clocked_queue import ClockedQueue

GRANTS, ROUNDS = 2000, 7


def _script_microseconds(redis: Any) -> int:
    return int(redis.client.info("commandstats")["cmdstat_evalsha"]["usec"])


def _populate(queue: Any, users: int, waiting: int) -> None:
    def visit(number: int) -> None:
        queue.end(queue.ask(f"user{number}")[0], "failed")

    gevent.pool.Pool(4).map(visit, range(users))
    for number in range(waiting + 4):
        queue.ask(f"user{number % users}")


def _grant_cost(queue: Any) -> float:
    """Of ending one request and granting the next, while its user asks again."""
    before = _script_microseconds(queue.redis)
    for _ in range(GRANTS):
        queue.ask(queue.serve(1)[0].user)
    return (_script_microseconds(queue.redis) - before) / GRANTS


async def many_users(stack: Any) -> None:
    """A grant with 100,000 users and 10,000 waiting, and with 10"""
    sizes = {"10 users, 10 waiting": (10, 10), "100,000 users, 10,000 waiting": (100_000, 10_000)}
    queues = [stack.enter_context(closing(ClockedQueue(stack.own_redis()))) for _ in sizes]
    for queue, size in zip(queues, sizes.values(), strict=True):
        _populate(queue, *size)
    rounds = [list(map(_grant_cost, queues)) for _ in range(ROUNDS)]
    costs = [median(column) for column in zip(*rounds, strict=True)]
    table(["", *sizes, "ratio"], [["µs in Redis", *costs, median(b / a for a, b in rounds)]])


async def time_a_request(stack: Any) -> None:
    """Redis's CPU for a request and a token, with workers in process and relayed"""
    rows = []
    stream = chat(messages=TALK, max_tokens=4000, stream=True, temperature=0.7)
    for layout in ("in process", "relayed"):
        redis, engine = stack.own_redis(), stack.engine("--context", 8192, record=False)
        config = {"redis": redis.url, "tiers": ALL_POLICY, "slots": 64}
        if layout == "relayed":
            stack.worker(engine, **config)
        server = stack.server(engine, *["--no-workers"] * (layout == "relayed"), **config)
        key = server.key()
        await keep_open(server.url, key, PLAIN.__bytes__, 32, 60)  # fills the minute's log
        before = cpu_seconds(redis.process)
        served = await keep_open(server.url, key, PLAIN.__bytes__, 32, 20)
        request = (cpu_seconds(redis.process) - before) / len(served)
        engine.set(pause=0.02)
        before = cpu_seconds(redis.process)
        streams = await keep_open(server.url, key, stream.__bytes__, 32, 20)
        token = (cpu_seconds(redis.process) - before) / sum(len(one.arrivals) for one in streams)
        rows.append([layout, request * 1e6, token * 1e6, 1 / request, 1 / (request + 250 * token)])
    head = ["workers", "µs a request", "µs a token", "plain requests/s a core"]
    table([*head, "250-token streams/s a core"], rows)
