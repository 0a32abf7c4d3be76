"""Large requests, many waiting streams, and memory over a long run."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import suppress
from typing import Any

from bench.load import Connection, chat, keep_open, once
from bench.measure import ALL_POLICY, PATIENT, cpu_seconds, table
from bench.record import quantile
from tests.support.processes import wait_for


def _conversation(messages: int) -> bytes:
    code = 'def f(x):\n    return {"naïve": [x, "\\n"]}  # and some words of prose about it\n' * 24
    talk = [{"role": ("user", "assistant")[i % 2], "content": code} for i in range(messages)]
    return chat(messages=talk, max_tokens=1)


async def large_requests(stack: Any) -> None:
    """The cost of a large request, and what it does to other streams"""
    engines = {
        "main": {"url": stack.engine("--context", 10**8, record=False).url},
        "other": {"url": stack.engine("--model", "other", record=False).url},
    }
    server = stack.server(engines=engines, redis=None, tiers=ALL_POLICY)
    server.wait_for_engines("up", "up")
    key, bystander, rows = server.key(), server.key(), []
    stream = chat('@script {"pause": 0.02}', model="other", max_tokens=4000, stream=True)
    for messages in (0, 200, 2000):
        body = _conversation(messages)
        before = cpu_seconds(server.process)
        sent = await keep_open(server.url, key, body.__bytes__, min(messages, 1), 10)
        cost = (cpu_seconds(server.process) - before) / max(len(sent), 1) * 1000
        watched, _ = await asyncio.gather(
            once(server.url, bystander, stream, 15),
            keep_open(server.url, key, body.__bytes__, min(messages, 1), 15),
        )
        gaps = [1000 * (b - a) for a, b in itertools.pairwise(watched.arrivals)]
        costs = [len(body) / 1000, cost, cost / len(body) * 1e6] if messages else ["", "", ""]
        rows.append([messages, *costs, quantile(gaps, 0.99), max(gaps)])
    head = ["messages", "KB", "CPU ms", "CPU ms an MB", "another stream's p99 gap ms", "longest"]
    table(head, rows)


async def waiting_streams(stack: Any, count: int = 5000) -> None:
    """5,000 streams wait on one process, and are then served"""
    server = stack.server(stack.engine(record=False), slots=1, redis=None, queue=PATIENT)
    keys, (web,) = [server.key() for _ in range(100)], server.web_processes()
    blocker = chat('@script {"hang_after": 1}', max_tokens=2, stream=True)
    holder = asyncio.create_task(once(server.url, keys[0], blocker))
    await asyncio.sleep(1)
    before, body, streams = (
        web.memory_info().rss,
        chat("word " * 400, max_tokens=4, stream=True),
        [],
    )
    for number in range(count):
        streams.append(asyncio.create_task(once(server.url, keys[number % 100], body)))
        await asyncio.sleep(0.001)
    await asyncio.sleep(12)
    cpu = cpu_seconds(server.process)
    await asyncio.sleep(20)
    cpu, each = (cpu_seconds(server.process) - cpu) / 20, (web.memory_info().rss - before) / count
    holder.cancel()
    results = await asyncio.gather(*streams)
    served = sum(b"[DONE]" in result.body and b": queued" in result.body for result in results)
    head = ["streams", "kept alive and served", "KB each", "CPU while they wait"]
    table(head, [[count, served, each / 1000, f"{cpu:.0%} of a core"]])


async def memory(stack: Any, total: int = 200_000) -> None:
    """200,000 requests, a tenth of them aborted"""
    engine, redis = stack.engine(record=False), stack.own_redis()
    server = stack.server(engine, slots=24, redis=redis.url, tiers=ALL_POLICY)
    keys, chance = [server.key() for _ in range(32)], random.Random(1)
    hanging = '@script {"hang_after": 1}'
    kinds = [chat(max_tokens=8), chat(max_tokens=8, stream=True), chat(temperature=9)]
    aborts = [chat(hanging, max_tokens=2, stream=stream) for stream in (False, True)]
    statuses: Counter[int] = Counter()

    async def user(key: str) -> None:
        connection = Connection(server.url, key)
        for _ in range(total // 5 // len(keys)):
            if chance.random() < 0.1:
                await connection.send(chance.choice(aborts), chance.uniform(0.005, 0.1))
            else:
                statuses[(await connection.send(chance.choices(kinds, (10, 7, 1))[0])).status] += 1
        connection.close()

    rows = []
    for part in range(1, 6):
        await asyncio.gather(*map(user, keys))
        with suppress(AssertionError):
            wait_for(lambda: not server.leaks())
        family = [server.process, *server.process.children(recursive=True)]
        ours = sum(process.memory_info().rss for process in family)
        stored = [redis.client.info()["used_memory"] / 1e6, redis.client.dbsize()]
        rows.append([f"{part * total // 5:,}", ours / 1e6, *stored, family[-1].num_fds()])
    table(["requests", "our processes MB", "Redis MB", "Redis keys", "open files"], rows)
    print(f"Statuses of those not aborted: {dict(statuses)}")
