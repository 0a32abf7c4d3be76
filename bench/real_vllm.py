"""Tokens a second on real vLLM, directly and through us."""

import asyncio
import time
from statistics import mean, stdev
from typing import Any

from bench.load import chat, once
from bench.measure import ALL_POLICY, table
from tests.support.real_engines import CHAT_MODEL, direct, serve_model

STREAMS, TOKENS, ROUNDS = 8, 96, 10


async def _rate(url: str, key: str) -> float:
    body = chat(model=CHAT_MODEL, max_tokens=TOKENS, ignore_eos=True, temperature=0, stream=True)
    started = time.monotonic()
    results = await asyncio.gather(*(once(url, key, body) for _ in range(STREAMS)))
    assert all(b"[DONE]" in result.body for result in results)
    return STREAMS * TOKENS / (time.monotonic() - started)


async def throughput(stack: Any) -> None:
    """Real vLLM's tokens a second, directly and through us"""
    arguments = ["--max-model-len", 2048, "--max-num-seqs", STREAMS]
    server = serve_model(stack, CHAT_MODEL, *arguments, tiers=ALL_POLICY, redis=None)
    engine = direct(server)
    ways = {"direct": (engine.url, engine.key), "llm-server": (server.url, server.key())}
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for number in range(ROUNDS + 1):
        for name in sorted(ways, reverse=number % 2 == 1):
            rates[name].append(await _rate(*ways[name]))
    theirs, ours = (values[1:] for values in rates.values())  # the first round warms up
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    ratio = f"{mean(ratios):.1%} ± {stdev(ratios) / ROUNDS**0.5:.1%}"
    table(["", *ways, "ratio ± standard error"], [["tokens/s", mean(theirs), mean(ours), ratio]])
