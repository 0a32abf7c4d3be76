"""A batch's speed and what it costs others, and the largest files."""

import asyncio
import random
import time
from itertools import pairwise
from typing import Any

from bench.community import play
from bench.load import chat, keep_open, once
from bench.measure import ALL_POLICY, table
from bench.members import people, prose
from bench.record import quantile
from tests.support import batches
from tests.support.client import Client, chat_body
from tests.support.real_engines import direct, serve_as_init_does, timed_gpu_launch

SECONDS = 40
# The tokens of a row to label. Replies of one length would all end together, in waves.
PROMPT, REPLY, REPLY_SPREAD = 300, 60, 20


def _tokens_made(engine: Any) -> float:
    lines = engine.get("/metrics").text.splitlines()
    return sum(
        float(one.split()[-1]) for one in lines if one.startswith("vllm:generation_tokens_t")
    )


async def beside_others(stack: Any) -> None:
    """A batch on a timed GPU: beside a script on vLLM itself, beside chat, and beside a script"""
    server, chance = serve_as_init_does(stack, timed_gpu_launch()), random.Random(1)
    server.write(tiers=server.config["tiers"] | {"owner": {}, "script": {"concurrent": 16}})
    engine, owner = direct(server), Client(server.url, server.key(tier="owner"))

    def reply() -> int:
        return chance.randint(REPLY - REPLY_SPREAD, REPLY + REPLY_SPREAD)

    def row() -> bytes:
        return chat(prose(chance, PROMPT), model="", max_tokens=reply())

    async def engines_speed() -> float:
        await asyncio.sleep(15)
        before = _tokens_made(engine)
        await asyncio.sleep(SECONDS)
        return (_tokens_made(engine) - before) / SECONDS / REPLY

    async def others() -> list[float]:
        done = await keep_open(server.url, server.key(tier="script"), row, 16, SECONDS)
        seen = await play(server.url, lambda one: server.key(one.user), people(4))
        return [sum(one.whole for one in done) / SECONDS, seen.first_token, seen.speed, seen.gap]

    speeds = {}
    for width in (128, 256):
        load = keep_open(engine.url, engine.key, row, width, SECONDS + 16)
        speeds[f"a script on vLLM, {width} at once"], _ = await asyncio.gather(
            engines_speed(), load
        )
    alone = await others()
    bodies = (chat_body(prose(chance, PROMPT), max_tokens=reply()) for _ in range(20_000))
    batch = batches.start(owner, "\n".join(map(batches.line, range(20_000), bodies)))
    speeds["a batch"] = await engines_speed()
    beside = await others()
    assert batches.state(owner, batch)["status"] == "in_progress"
    owner.post(f"/v1/batches/{batch}/cancel", b"")
    best = max(speed for name, speed in speeds.items() if name != "a batch")
    table(["", "rows/s", "of the best script"], [[*one, one[1] / best] for one in speeds.items()])
    head = ["", "a script's rows/s", "chat: p99 first token, s", "tokens/s", "p99 gap, s"]
    table(head, [["no batch", *alone], ["beside a batch", *beside]])


async def large_files(stack: Any) -> None:
    """Time by lines, and what a 200 MB file does to memory and to another member's stream"""
    engine = stack.engine(record=False)
    server = stack.server(engine, slots=64, tiers=ALL_POLICY, batches={})
    owner, (web,) = Client(server.url, server.key()), server.web_processes()
    stream = chat('@script {"pause": 0.02}', max_tokens=250, stream=True)

    def run(text: bytes) -> None:
        batch = batches.start(owner, text)
        while not (output := batches.state(owner, batch)["output_file_id"]):
            time.sleep(0.5)
        assert owner.get(f"/v1/files/{output}/content").content.count(b"\n") == text.count(b"\n")

    rows, key = [], server.key()
    for count, size in ((0, 0), (5000, 10), (50_000, 10), (50_000, 4000)):
        text = batches.lines(count, chat_body("x" * size)).encode()
        before = most = web.memory_info().rss
        started, gaps = time.monotonic(), list[float]()
        work = asyncio.create_task(asyncio.to_thread(run, text) if count else asyncio.sleep(9))
        while not work.done():
            watching = asyncio.create_task(once(server.url, key, stream))
            while not watching.done() and not work.done():
                most = max(most, web.memory_info().rss)
                await asyncio.sleep(0.1)
            seconds = time.monotonic() - started
            gaps += (1000 * (b - a) for a, b in pairwise((await watching).arrivals))
        await work
        grown, each = (most - before) / 1e6, 1000 * seconds / count if count else ""
        rows.append([count, len(text) / 1e6, each, grown, quantile(gaps, 0.99), max(gaps)])
    table(["lines", "MB", "ms a line", "growth, MB", "another's p99 gap, ms", "longest"], rows)
