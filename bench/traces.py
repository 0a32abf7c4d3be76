"""Ten minutes of two public traces, in real time, on an engine that is slightly too small."""

import asyncio
import csv
import json
import random
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from bench.fairness import FCFS, Site, open_site
from bench.load import once, sized
from bench.measure import REALISTIC, table
from bench.record import quantile

DATA = Path(__file__).parent / "data"
SECONDS, USERS = 600, 27


class Request(NamedTuple):
    """One line of a trace."""

    at: float
    user: str
    prompt: int
    output: int


def arena() -> list[Request]:
    with (DATA / "vtc_arena.csv").open() as file:
        _, *rows = csv.reader(file)
    return [Request(float(at), user, int(prompt), int(output)) for at, user, prompt, output in rows]


def azure() -> list[Request]:
    """It names no clients, so each request is dealt to one, by Zipf's law."""
    with (DATA / "AzureLLMInferenceTrace_conv.csv").open() as file:
        _, *rows = csv.reader(file)
    odds = [1 / rank for rank in range(1, USERS + 1)]
    users = random.Random(1).choices(range(USERS), odds, k=len(rows))
    times = [datetime.fromisoformat(row[0]).timestamp() for row in rows]
    return [
        Request(at - times[0], str(user), int(row[1]), int(row[2]))
        for at, user, row in zip(times, users, rows, strict=True)
        if at - times[0] < SECONDS
    ]


def _before_first_token(request: Request) -> float:
    return REALISTIC["first"] + REALISTIC["prefill"] * request.prompt


def slots_for(trace: list[Request]) -> int:
    """The mean demand, rounded down."""
    busy = sum(_before_first_token(one) + REALISTIC["pause"] * one.output for one in trace)
    return int(busy / SECONDS)


async def _waits(site: Site, trace: list[Request]) -> list[list[float]]:
    """Each user's waits, the lightest user first."""
    url, keys = site[0], {one.user: site[1](one.user) for one in trace}
    waits = defaultdict(list)

    async def send(request: Request) -> None:
        await asyncio.sleep(request.at)
        result = await once(url, keys[request.user], sized(request.prompt, request.output))
        assert result.whole and result.status == 200, result.body
        waits[request.user].append(result.first_token - _before_first_token(request))

    await asyncio.gather(*map(send, trace))
    return [waits[user] for user in sorted(waits, key=lambda user: (len(waits[user]), user))]


def _forecast_errors(log: str) -> list[float]:
    lines = [json.loads(line) for line in log.splitlines() if '"queued_ms"' in line]
    long = [line for line in lines if line["queued_ms"] > 2000]
    return [abs(line["expected_wait_ms"] / line["queued_ms"] - 1) for line in long]


async def replay(stack: Any) -> None:
    """Public traces: waits for each user, and the forecast's error"""
    traces = {"Chatbot Arena": arena(), "Azure conversations": azure()}
    orders = {"llm-server": 1, FCFS: None}
    runs = [(name, order) for name in traces for order in orders]
    sites = [open_site(stack, orders[order], slots_for(traces[name])) for name, order in runs]
    played = await asyncio.gather(*map(_waits, sites, (traces[name] for name, _ in runs)))
    rows: list[list[object]] = []
    for (name, order), users, server in zip(runs, played, stack.servers, strict=True):
        light = [wait for user in users[: len(users) // 2] for wait in user]
        figures = [quantile(waits, share) for waits in (light, users[-1]) for share in (0.5, 0.99)]
        errors = _forecast_errors(server.log)
        size = f"{len(traces[name])} on {slots_for(traces[name])} slots"
        rows.append([name, size, order, *figures, f"{median(errors):.0%} of {len(errors)}"])
    waits = [
        f"{who} {what} s" for who in ("lighter half", "heaviest") for what in ("median", "p99")
    ]
    table(["trace", "requests", "order", *waits, "forecast error"], rows)
