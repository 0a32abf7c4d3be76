"""What the members of one run got, in the simulator or in real time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from bench.members import Client, Day
from llm_server.policy.costs import FIXED_PRICES

WARM_UP = 15  # seconds
# The ways to run a load. When it is idle, only its chat runs, on vLLM alone.
IDLE, ALONE, OURS, UNPACED = "idle", "vLLM alone", "llm-server", "without the pacer"
# As ours, but each token of the cache is taken to cost the same.
UNCOUNTED = "fixed costs not counted"
# vLLM alone, with a cache in RAM, chunks of 512, and a priority for chat that somebody must set.
TUNED = "tuned vLLM"
ENDLESS = "an endless cache"  # vLLM alone, with more memory than any card has


class Run(NamedTuple):
    """What the simulator is to run."""

    gpu: str
    load: str | Day
    way: str
    seed: int = 1
    chat_speed: float | None = None
    seconds: float = 300
    ram: bool = False  # the engine has a cache in the host's RAM
    bus: float | None = None  # bytes a second, in place of the host's own
    ram_bytes: float | None = None  # likewise
    slots: int | None = None  # as an operator may set them


def quantile(values: Iterable[float], share: float) -> float:
    ordered = sorted(values) or [0]
    return ordered[min(int(share * len(ordered)), len(ordered) - 1)]


@dataclass(frozen=True)
class Figures:
    """One run in short. The first three are chat's, and the next two are by kind of work."""

    first_token: float  # p99, in seconds
    speed: float  # median, in tokens a second
    gap: float  # p99, in seconds between two tokens
    done: dict[str, float]
    longest_wait: dict[str, float]  # seconds to the first token
    failed: float = 0
    service: dict[str, float] = field(default_factory=dict)  # by user
    preemptions: int = 0
    cache_use: float = 0  # the mean share of its blocks that requests held
    turn_seconds: float = 0  # the median time from an agent's request to the end of its reply
    # For waits of over 5 s, the median factor by which the expected wait was too long or too short.
    forecast_error: float = 0
    history: dict[str, float] = field(default_factory=dict)  # as policy/history.py counts

    @property
    def work(self) -> float:
        return sum(self.done.values())


@dataclass
class Record:
    """Collects a run's requests. What ended before `begin` was the warm-up, and does not count."""

    begin: float
    waits: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    speeds: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    done: Counter[str] = field(default_factory=Counter)
    service: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by user
    failed: int = 0
    turn_seconds: list[float] = field(default_factory=list)
    history: Counter[str] = field(default_factory=Counter)
    forecast_errors: list[float] = field(default_factory=list)

    def add_call(self, client: Client, sent: float, arrivals: Sequence[float], now: float) -> None:
        """For each request, ended or not. One that still waits counts with its wait so far."""
        first = arrivals[0] if arrivals else now
        if client.kind == "turns" and now >= self.begin:
            self.turn_seconds.append(now - sent)
        if (sent if client.kind == "chat" else first) < self.begin:
            return
        self.waits[client.kind].append(first - sent)
        if client.kind == "chat":
            self.gaps += [later - earlier for earlier, later in pairwise(arrivals)]

    def add_reply(
        self, client: Client, arrivals: Sequence[float], prompt: int, cached: int, reply: int
    ) -> None:
        """For each request that ended well."""
        if arrivals[-1] < self.begin:
            return
        self.done[client.kind] += 1
        self.service[client.user] += FIXED_PRICES.seconds(prompt, cached, reply)
        if client.kind == "chat" and self.begin <= arrivals[0] < arrivals[-1]:
            self.speeds.append((reply - 1) / (arrivals[-1] - arrivals[0]))

    def add_forecast(self, expected: float, waited: float) -> None:
        if max(expected, waited) > 5:
            shorter, longer = sorted((expected, waited))
            self.forecast_errors.append(longer / max(shorter, 1))

    def figures(self) -> Figures:
        kinds = sorted(self.waits.keys() - {"chat"})
        return Figures(
            quantile(self.waits["chat"], 0.99),
            quantile(self.speeds, 0.5),
            quantile(self.gaps, 0.99),
            {kind: self.done[kind] for kind in kinds},
            {kind: max(self.waits[kind]) for kind in kinds},
            self.failed,
            dict(self.service),
            turn_seconds=quantile(self.turn_seconds, 0.5),
            forecast_error=quantile(self.forecast_errors, 0.5),
            history=dict(self.history),
        )
