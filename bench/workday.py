"""People at coding agents, at their real size, in the simulator. See `bench/run workday --help`."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import click
from matplotlib.figure import Figure

from bench.measure import PLOTS, table
from bench.members import DAY_SECONDS, Day
from bench.record import ALONE, ENDLESS, IDLE, OURS, TUNED, Figures, Run
from bench.simulations import SEEDS, over_seeds, simulate

CARDS = {
    "4090": "4090-8b",
    "3090": "3090-27b",
    "3090-mamba": "3090, Mamba",
    "h100": "h100-8b",
    "2h100": "2h100-70b",
    "pro6000": "pro6000-moe",
    "h200": "h200-moe",
}
WAYS = {"vllm": ALONE, "tuned": TUNED, "ours": OURS, "endless": ENDLESS}


class Case(NamedTuple):
    """A day on one card."""

    card: str
    day: Day
    bus: float | None = None  # GB a second
    ram: bool = True  # whether we have a cache in RAM. Tuned vLLM always has one

    def run(self, way: str, seed: int) -> Run:
        has_ram = way == TUNED or (way == OURS and self.ram)
        day = Day(0, history=self.day.history) if way == IDLE else self.day
        bus = self.bus * 1e9 if self.bus and has_ram else None
        return Run(CARDS[self.card], day, way, seed, None, DAY_SECONDS, has_ram, bus)


CASES = {
    "pro6000, 8 agents": Case("pro6000", Day(8)),
    "h200, 32 agents": Case("h200", Day(32)),
    "3090, 4 agents": Case("3090", Day(4)),
    "3090, 4 agents, a hybrid model": Case("3090-mamba", Day(4)),
    "pro6000, 8 agents, a bus of 6 GB/s": Case("pro6000", Day(8), bus=6),
    "h100, 4 agents with 3 subagents each": Case("h100", Day(4, subagents=3)),
    "h100, 16 agents: too many for RAM": Case("h100", Day(16)),
    "pro6000, 24 agents: too many for RAM": Case("pro6000", Day(24)),
    "pro6000, 8 agents, and we have no RAM": Case("pro6000", Day(8), ram=False),
    "pro6000, 2 agents and a script": Case("pro6000", Day(2, script=True)),
    "pro6000, 2 agents alone": Case("pro6000", Day(2)),
}
HISTORIES = {
    f"{tokens:,} tokens": Case("pro6000", Day(0, script=True, history=tokens))
    for tokens in (20_000, 60_000)
}

Results = Mapping[tuple[str, str], Figures]  # by case and way


def measure(cases: Mapping[str, Case], ways: Sequence[str], seeds: Sequence[int]) -> Results:
    wanted = {
        (name, way): [case.run(way, seed) for seed in seeds]
        for name, case in cases.items()
        for way in ways
    }
    runs = list(dict.fromkeys(run for group in wanted.values() for run in group))
    figures = dict(zip(runs, simulate(runs), strict=True))
    return {key: over_seeds([figures[run] for run in group]) for key, group in wanted.items()}


def _turns(figures: Figures) -> float:
    return figures.done.get("turns", 0)


def _show_days(results: Results, names: Sequence[str]) -> None:
    def show(title: str, ways: Mapping[str, str], read: Callable[[Figures], str]) -> None:
        rows = [[name, *(read(results[name, way]) for way in ways.values())] for name in names]
        table([title, *ways], rows)

    with_idle = {"idle": IDLE, **WAYS}
    show("turns", WAYS, lambda one: f"{_turns(one):.0f}")
    show("median turn, s", WAYS, lambda one: f"{one.turn_seconds:.1f}")
    show("longest wait, s", WAYS, lambda one: f"{one.longest_wait.get('turns', 0):.0f}")
    show("documents", WAYS, lambda one: f"{one.done.get('documents', 0):.0f}")
    show("chat's p99 first token, s", with_idle, lambda one: f"{one.first_token:.2f}")
    show("chat's tokens a second", with_idle, lambda one: f"{one.speed:.0f}")
    show("expected wait is off, times", {"ours": OURS}, lambda one: f"{one.forecast_error:.1f}")


def _plot(results: Results) -> None:
    figure, places = Figure((11, 4.2), layout="constrained"), range(len(CASES))
    turns, first = figure.subplots(1, 2, sharey=True)
    for way, color in ((ALONE, "#a0a4ac"), (TUNED, "C1"), (OURS, "C0")):
        shares = [100 * _turns(results[one, way]) / _turns(results[one, ENDLESS]) for one in CASES]
        turns.scatter(shares, places, c=color, label=way)
        first.scatter([results[one, way].first_token for one in CASES], places, c=color)
    turns.set(title="agents' turns, % of vLLM alone with an endless cache")
    first.set(xscale="log", title="chat: p99 seconds to the first token")
    turns.set_yticks(places, list(CASES), fontsize=8)
    turns.invert_yaxis()
    for axes in (turns, first):
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(axis="y", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("vLLM's real scheduler, on models of GPUs", fontsize=10)
    figure.savefig(PLOTS / "workday.png", dpi=90)


async def all_cases(stack: Any) -> None:
    """Coding agents at their real size, on timed GPUs. For one case, see `workday --help`"""
    results = measure(CASES | HISTORIES, [IDLE, *WAYS.values()], SEEDS)
    _show_days(results, [*CASES, *HISTORIES])
    _plot(results)


@click.command("bench/run workday")
@click.option("--card", type=click.Choice(list(CARDS)), default="pro6000", show_default=True)
@click.option("--agents", type=click.IntRange(0, 64), default=8, show_default=True)
@click.option("--seed", default=1, show_default=True)
@click.option("--script", is_flag=True, help="A script sends documents all the time.")
@click.option("--subagents", type=click.IntRange(0, 8), default=0, help="How many run at a time.")
@click.option("--history", type=click.IntRange(0, 100_000), default=0, help="Each chat's tokens.")
@click.option("--bus", type=click.FloatRange(0.1), help="GB a second between RAM and the card.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
def one_case(card: str, seed: int, bus: float | None, as_json: bool, **day: Any) -> None:
    """Runs one working day in four ways. With no option at all, it runs every case of the docs."""
    ways = [*WAYS.values()] if as_json else [IDLE, *WAYS.values()]
    results = measure({card: Case(card, Day(**day), bus)}, ways, [seed])
    if as_json:
        print(json.dumps({name: _in_short(results[card, way]) for name, way in WAYS.items()}))
    else:
        _show_days(results, [card])


def _in_short(figures: Figures) -> dict[str, float]:
    return {
        "turns": _turns(figures),
        "turn_seconds": round(figures.turn_seconds, 2),
        "chat_first_token": round(figures.first_token, 3),
        "chat_speed": round(figures.speed, 1),
        "script": figures.done.get("documents", 0),
    }
