"""Fair order beside first come, first served: one key for all, and no reserved slot."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

from bench.load import Result, chat, keep_open, once, sized
from bench.measure import PATIENT, REALISTIC, plot_bars, table
from llm_server.policy.costs import FIXED_PRICES

FCFS = "first come, first served"
SLOTS = 16
WEIGHTS = {f"weight-{weight}": {"weight": weight} for weight in (1, 2, 3, 4)}

Site = tuple[str, Callable[[str], str]]  # the URL, and each user's key


def open_site(stack: Any, reserved: int | None, slots: int = SLOTS) -> Site:
    """With None for `reserved`, it serves first come, first served."""
    server = stack.server(
        stack.engine("--context", 32768, **REALISTIC),
        slots=slots,
        engine_options={"reserved_slots": reserved or 0},
        redis=None,
        queue=PATIENT,
        tiers={"default": {}, **WEIGHTS},
    )
    key = cache(lambda user: server.key(user, tier=user if user in WEIGHTS else None))
    return server.url, lambda user: key("all" if reserved is None else user)


def _tokens(results: list[Result], start: float, end: float) -> int:
    return sum(start <= at < end for result in results for at in result.arrivals)


Users = dict[str, tuple[int, int, int]]  # prompt tokens, output tokens, seconds before they start


async def _shares(site: Site, users: Users, start: int, end: int) -> tuple[dict[str, float], int]:
    """Each user's percentage of the service between two times, and the requests served."""
    url, keys = site[0], {user: site[1](user) for user in users}
    await asyncio.sleep(1)
    zero = time.monotonic()

    async def backlog(user: str) -> tuple[float, int]:
        prompt, output, delay = users[user]
        await asyncio.sleep(delay)
        results = await keep_open(url, keys[user], lambda: sized(prompt, output), 32, end - delay)
        begun = sum(one.arrivals[0] >= zero + start for one in results if one.arrivals)
        made = _tokens(results, zero + start, zero + end)
        return FIXED_PRICES.seconds(prompt, 0, made / max(begun, 1)) * begun, begun

    service, requests = zip(*await asyncio.gather(*map(backlog, users)), strict=True)
    percent = [100 * own / sum(service) for own in service]
    return dict(zip(users, percent, strict=True)), sum(requests)


async def shares(stack: Any) -> None:
    """Service of backlogged users: sizes, weights, and return from idle"""
    sizes = {"small": (50, 20, 0), "long prompt": (1000, 50, 0), "long reply": (200, 200, 0)}
    scenes: dict[str, tuple[Users, int, int]] = {
        "request sizes": (sizes, 10, 80),
        "weights": (dict.fromkeys(WEIGHTS, (200, 50, 0)), 10, 90),
        "the 10 s after a return": ({"busy": (200, 50, 0), "was idle": (200, 50, 40)}, 40, 50),
    }
    fair, plain = open_site(stack, 1), open_site(stack, None)
    rows, panels = [], {}
    for title, scene in scenes.items():
        runs = await asyncio.gather(_shares(fair, *scene), _shares(plain, *scene))
        panels[title] = {"llm-server": runs[0][0], FCFS: runs[1][0]}
        cells = [" : ".join(f"{share:.1f}" for share in run[0].values()) for run in runs]
        rows.append([f"{title} ({', '.join(scene[0])})", runs[0][1], *cells])
    table(["% of service", "requests", "llm-server", FCFS], rows)
    plot_bars("shares", "% of service", panels)


async def exact_limit(stack: Any) -> None:
    """1,000 parallel requests on 4 processes against a limit of 100"""
    engine, tiers = stack.engine(first=0.1), {"default": {"requests_per_minute": 100}}
    hosts = [stack.server(engine, processes=2, tiers=tiers) for _ in range(2)]
    key, body = hosts[0].key(), chat(max_tokens=4)
    results = await asyncio.gather(*(once(hosts[i % 2].url, key, body) for i in range(1000)))
    statuses = Counter(result.status for result in results)
    table(
        ["200", "429", "engine calls"], [[statuses[200], statuses[429], engine.state()["served"]]]
    )
