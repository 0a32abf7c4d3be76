"""A busy hour, shortened, in real time: the whole product in front of real vLLM."""

import asyncio
import os
import random
import re
import time
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from bench.load import chat, once
from bench.measure import table
from bench.members import (
    DAY_CONTEXT,
    DAY_WARM_UP,
    LOADS,
    Acts,
    Ask,
    Client,
    Day,
    Passage,
    Together,
    digits,
    prose,
)
from bench.record import ALONE, OURS, WARM_UP, Figures, Record, Run, quantile
from bench.simulations import simulate
from bench.timed_gpu.gpus import HOSTS, TOLD_BYTES_PER_TOKEN
from tests.support.real_engines import (
    CHAT_MODEL,
    launch_of,
    official_python,
    serve_as_init_does,
    timed_gpu_alone,
    timed_gpu_launch,
)
from tests.support.stack import Stack

SECONDS = int(os.environ.get("BENCH_SECONDS", 120))
CELLS = [("4090-8b", "agents"), ("3090-27b", "labels"), ("pro6000-moe", "quiet")]


@lru_cache(100_000)
def _text(passage: Passage) -> str:
    tokens, seed, kind = passage
    if kind == "reply":
        return " the" * tokens
    return (digits if kind == "digits" else prose)(random.Random(seed), tokens)


def _messages(prompt: Sequence[Passage]) -> list[dict[str, str]]:
    messages: list[dict[str, str]] = []
    for passage in prompt:
        role = "assistant" if passage.kind == "reply" else "user"
        if messages and messages[-1]["role"] == role:
            messages[-1]["content"] += f" {_text(passage)}"
        else:
            messages.append({"role": role, "content": _text(passage)})
    return messages


def _count(name: bytes, body: bytearray) -> int:
    return int((re.findall(rb'"%b":(\d+)' % name, body) or [0])[-1])


async def play(
    url: str, key_of: Callable[[Client], str], clients: Sequence[Client], warm_up: float = WARM_UP
) -> Figures:
    """With the pauses that the simulator has for seed 1."""
    keys = {client.user: key_of(client) for client in {one.user: one for one in clients}.values()}
    await asyncio.sleep(0.5)  # until every site has its keys
    record = Record(time.monotonic() + warm_up)
    end = record.begin + SECONDS

    async def ask(client: Client, wanted: Ask) -> None:
        fields: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
        body = chat(model="", messages=_messages(wanted.prompt), max_tokens=wanted.reply, **fields)
        result = await once(url, keys[client.user], body, end - time.monotonic())
        record.add_call(client, result.started, result.arrivals, result.ended)
        if b"[DONE]" in result.body:
            counts = (_count(name, result.body) for name in (b"prompt_tokens", b"cached_tokens"))
            record.add_reply(client, result.arrivals, next(counts), next(counts), wanted.reply)
        elif result.ended < end - 0.01:
            record.failed += 1
            await asyncio.sleep(1)

    async def act(client: Client, acts: Acts) -> None:
        for one in acts:
            if (left := end - time.monotonic()) <= 0.01:
                return
            if isinstance(one, Together):
                await asyncio.gather(*(act(client, branch) for branch in one.branches))
            else:
                await (ask(client, one) if isinstance(one, Ask) else asyncio.sleep(min(one, left)))

    chances = (random.Random(f"1 {number}") for number in range(len(clients)))
    await asyncio.gather(*(act(one, one.acts(next(chances))) for one in clients))
    return record.figures()


async def _both_ways(stack: Any, gpu: str, load: str) -> Sequence[Figures]:
    """At one time, so that the machine's drift is the same for both."""
    with Stack(stack.folder, stack.redis) as own:
        alone = timed_gpu_alone(own, gpu=gpu)
        server = serve_as_init_does(own, timed_gpu_launch(gpu=gpu))
        figures = await asyncio.gather(
            play(alone, lambda _: "", LOADS[load]),
            play(server.url, lambda one: server.key(one.user, tier=one.tier), LOADS[load]),
        )
        assert server.admin("engines/list")[0]["pacer"] == "on"
        own.check()
    return figures


async def busy_hour(stack: Any) -> None:
    """The simulator beside the whole product in real time, on three timed GPUs"""
    head = ["GPU", "load", "", "p99 first token, s", "tokens/s", "p99 gap, s", "done", "failed"]
    table(head, [])
    for gpu, load in CELLS:
        simulated = list(simulate([Run(gpu, load, way, seconds=SECONDS) for way in (ALONE, OURS)]))
        real = await _both_ways(stack, gpu, load)
        for name, (alone, ours) in {"simulator": simulated, "real time": real}.items():
            cells = [
                f"{getattr(alone, figure):.{places}f}, {getattr(ours, figure):.{places}f}"
                for figure, places in (("first_token", 2), ("speed", 0), ("gap", 2), ("work", 0))
            ]
            print(f"| {' | '.join([gpu, load, name, *cells])} | {ours.failed} |", flush=True)


async def working_day(stack: Any) -> None:
    """Eight agents at their real size in real time: the whole product, with a cache in RAM"""
    gpu, day = "pro6000-moe", Day(8)
    (simulated,) = simulate([Run(gpu, day, OURS, seconds=SECONDS, ram=True)])
    launch = timed_gpu_launch(gpu=gpu, context=DAY_CONTEXT + 4096)  # for the template's own tokens
    ram = int(HOSTS[gpu].ram / HOSTS[gpu].bytes_per_token) * TOLD_BYTES_PER_TOKEN
    python = official_python(stack.folder)
    server = serve_as_init_does(stack, launch | {"python": python}, {"ram_cache": ram})
    (engine,) = server.admin("engines/list")
    assert (engine["pacer"], engine["ram_cache"]) == ("on", "on"), engine
    real = await play(
        server.url, lambda one: server.key(one.user, tier=one.tier), day.clients(), DAY_WARM_UP
    )
    rows = [
        [name, one.work, one.turn_seconds, one.first_token, one.speed, one.failed]
        for name, one in {"simulator": simulated, "real time": real}.items()
    ]
    table(["", "turns", "median turn, s", "chat's p99 first token, s", "tokens/s", "failed"], rows)


async def on_cpu(stack: Any) -> None:
    """A chat beside eight 2,000-token prompts of one script, on real vLLM on the CPU"""
    rows, chance = [], random.Random()
    unflagged = ["--scheduling-policy", "fcfs", "--long-prefill-token-threshold", "0"]
    ways: dict[str, tuple[list[str], dict[str, object]]] = {
        "slots alone": (unflagged, {"kv_tokens": 0, "slots": 32}),
        "a fixed chunk": ([], {"pacing": False}),
        "the pacer": ([], {}),
    }
    for name, (arguments, engine) in ways.items():
        server = serve_as_init_does(
            stack, launch_of(CHAT_MODEL, "--max-model-len", 4096, *arguments), engine
        )
        person, batch = server.key(), server.key(tier="batch")

        async def arrivals(key: str, tokens: int, url: str = server.url) -> list[float]:
            body = chat(prose(chance, tokens), model="", max_tokens=16, stream=True, min_tokens=16)
            result = await once(url, key, body)
            return [one - result.started for one in result.arrivals]

        def speed(times: list[float]) -> float:
            return (len(times) - 1) / (times[-1] - times[0])

        idle = min([await arrivals(person, 20) for _ in range(3)])
        flood = asyncio.gather(*(arrivals(batch, 2000) for _ in range(8)))
        chats = []
        while not flood.done():
            await asyncio.sleep(3)
            chats.append(await arrivals(person, 20))
        waits, last = [one[0] for one in chats], max(one[0] for one in await flood)
        speeds = speed(idle), quantile(map(speed, chats), 0.5)
        rows.append([name, len(chats), idle[0], quantile(waits, 0.5), max(waits), *speeds, last])
        server.stop()
    head = ["scheduling", "chats", "first token: idle s", "median s", "longest s"]
    table([*head, "tokens/s: idle", "median", "last prompt read after s"], rows)
