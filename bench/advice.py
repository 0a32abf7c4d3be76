"""Checks the advice of `llm-server capacity`: a load is simulated, and then again as advised."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from bench.measure import table
from bench.members import DAY_SECONDS, Day
from bench.record import OURS, Run
from bench.simulations import simulate
from bench.timed_gpu.gpus import HOSTS
from llm_server.protocol.events import Json
from llm_server.reports.capacity import advice

SEED = 2  # the rules were chosen on seed 1, and on other cards and loads


def day(gpu: str, agents: int, **more: Any) -> Run:
    return Run(gpu, Day(agents), OURS, SEED, seconds=DAY_SECONDS, **more)


# By what is really short.
CASES = {
    "h200, 16 agents, no RAM": ("ram", day("h200-moe", 16)),
    "2 h100, 6 agents, no RAM": ("ram", day("2h100-70b", 6)),
    "h100, 12 agents, 64 GB of RAM": ("ram", day("h100-8b", 12, ram=True, ram_bytes=64e9)),
    "h100, 16 agents, 512 GB of RAM": ("gpu", day("h100-8b", 16, ram=True, ram_bytes=512e9)),
    "2 h100, 10 agents, 1 TB of RAM": ("gpu", day("2h100-70b", 10, ram=True, ram_bytes=1e12)),
    "h200, 12 agents, 2 slots": ("slots", day("h200-moe", 12, ram=True, slots=2)),
    "pro6000, chat and a script, 4 slots": (
        "slots",
        Run("pro6000-moe", "documents", OURS, SEED, slots=4),
    ),
    "h200, 4 agents": (None, day("h200-moe", 4, ram=True)),
    "h100, 2 agents": (None, day("h100-8b", 2, ram=True)),
}


class Outcome(NamedTuple):
    """What was advised for one case, and how many times as much got done by following that."""

    advice: Json
    gain: float


def _as_advised(run: Run, said: Json) -> tuple[Run, int]:
    """The run, and how many of it there are. With no advice, another GPU is tried."""
    if said["short"] == "ram":
        ram = said["cache_tokens"] * HOSTS[run.gpu].bytes_per_token
        return run._replace(ram=True, ram_bytes=ram), 1
    if said["short"] == "slots":
        return run._replace(slots=None), 1
    assert isinstance(run.load, Day)  # each card gets half of the agents, and all of the chat
    return run._replace(load=Day(run.load.agents // 2)), 2


def outcomes(runs: Mapping[str, Run]) -> Iterator[tuple[str, Outcome]]:
    before = list(simulate(list(runs.values())))
    said = [advice("m", [one.history], []) for one in before]
    changed = [_as_advised(run, one) for run, one in zip(runs.values(), said, strict=True)]
    after = simulate([run for run, _ in changed])
    for name, one, old, new, (_, copies) in zip(runs, said, before, after, changed, strict=True):
        yield name, Outcome(one, copies * new.work / old.work)


async def check(stack: Any) -> None:
    """The advice of `capacity`, against what following it gains in the simulator."""
    found = outcomes({name: run for name, (_, run) in CASES.items()})
    rows = [
        [
            name,
            CASES[name][0] or "nothing",
            one.advice["short"] or "nothing",
            f"{one.advice['gain'] or 1:.2f}",
            f"{one.gain:.2f}",
        ]
        for name, one in found
    ]
    table(["load", "short of", "it names", "gain that it says", "gain measured"], rows)
