"""Loads on timed GPUs, in the simulator. Each figure is a mean over the seeds."""

import csv
import subprocess
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

from bench.measure import PLOTS, table
from bench.members import LOADS, OTHER_LOADS, TIERS, TUNED_LOADS, only_chat
from bench.record import ALONE, IDLE, OURS, UNCOUNTED, UNPACED, Figures, Run
from bench.simulations import SEEDS, VLLM_VERSION, over_seeds, replay_real_runs, simulate
from bench.timed_gpu.gpus import TUNED_GPUS
from tests.support.real_engines import beside_vllm

FLOORS = Path(__file__).parent / "data" / "floors.csv"

Cell = tuple[str, str]  # a GPU and a load
Results = Mapping[tuple[str, str, str], Figures]  # by those, and the way


def _measure(
    cells: Sequence[Cell], ways: Sequence[str], seeds: Sequence[int] = SEEDS, ram: bool = False
) -> Results:
    def run(gpu: str, load: str, way: str, seed: int) -> Run:
        if way == IDLE:  # loads with the same people share one run
            load = next(name for name in LOADS if only_chat(LOADS[name]) == only_chat(LOADS[load]))
        return Run(gpu, load, way, seed, ram=ram and way == OURS)

    wanted = {
        (*cell, way): [run(*cell, way, one) for one in seeds] for cell in cells for way in ways
    }
    runs = list(dict.fromkeys(one for group in wanted.values() for one in group))
    figures = dict(zip(runs, simulate(runs), strict=True))
    return {key: over_seeds([figures[one] for one in group]) for key, group in wanted.items()}


def _show(results: Results, cells: Sequence[Cell], ways: Sequence[str]) -> None:
    """The last of the `ways` is ours."""
    rows = []
    for cell in cells:
        found = [results[*cell, way] for way in ways]
        alone, ours = results[*cell, ALONE], found[-1]
        rows.append(
            [
                *cell,
                *(f"{one.first_token:.2f}" for one in found),
                *(f"{one.speed:.0f}" for one in found),
                f"{ours.gap:.2f}",
                f"{ours.work / max(alone.work, 1):.0%}",
                f"{max(ours.longest_wait.values()):.0f}",
            ]
        )
    names = [{IDLE: "idle", ALONE: "vLLM"}.get(way, "ours") for way in ways]
    head = [f"{what}: {name}" for what in ("first token", "speed") for name in names]
    table(["GPU", "load", *head, "gap", "work", "wait"], rows)


def _check_targets(results: Results, cells: Sequence[Cell]) -> None:
    """Each target is met where its margin is at least 0."""
    with FLOORS.open() as file:
        floors = {(row["gpu"], row["load"]): row for row in csv.DictReader(file)}
    margins: dict[str, dict[Cell, float]] = {}
    for cell in cells:
        (gpu, load), (idle, alone, ours) = (
            cell,
            (results[*cell, way] for way in (IDLE, ALONE, OURS)),
        )
        delay, speed = ours.first_token - idle.first_token, idle.speed
        own = {
            "must: first token within 0.25 or 0.5 s of idle": (
                (0.5 if load == "sources" or "3090" in gpu else 0.25) - delay
            ),
            "must: tokens/s over the floor": ours.speed - float(floors[cell]["tokens_per_second"]),
            "must: gap within 0.25 or 0.5 s": (0.5 if load == "sources" else 0.25) - ours.gap,
            "must: work over the floor": ours.work - float(floors[cell]["done"]),
            "aim: first token within 0.15 s of idle": 0.15 - delay,
            "aim: 30 tokens/s, or 1/3 to 1/2 of idle": ours.speed
            - min(max(30, speed / 3), speed / 2),
            "aim: gap within 0.12 s": 0.12 - ours.gap,
        }
        if load in ("quiet", "labels"):
            own["aim: 95% of vLLM's work, beside two people"] = ours.work / alone.work - 0.95
        if cell == ("4090-8b", "agents"):
            own["must: twice the agents' turns"] = ours.work / alone.work - 2
            own["aim: three times the agents' turns"] = ours.work / alone.work - 3
        for target, margin in own.items():
            margins.setdefault(target, {})[cell] = margin
    rows = []
    for target, by_cell in margins.items():
        missed = [f"{' '.join(cell)} ({one:.2g})" for cell, one in by_cell.items() if one < 0]
        rows.append([target, f"{len(by_cell) - len(missed)} of {len(by_cell)}", ", ".join(missed)])
    table(["target", "met in", "missed, and by how much"], rows)


def _plot(results: Results, cells: Sequence[Cell]) -> None:
    figure, places = Figure((11, 7), layout="constrained"), range(len(cells))
    first, speed, work = figure.subplots(1, 3, sharey=True)
    for way, color, marker in ((IDLE, "black", "|"), (ALONE, "#a0a4ac", "o"), (OURS, "C0", "o")):
        found = [results[*cell, way] for cell in cells]
        first.scatter([one.first_token for one in found], places, c=color, marker=marker, label=way)
        speed.scatter([one.speed for one in found], places, c=color, marker=marker)
    work.barh(places, [100 * results[*one, OURS].work / results[*one, ALONE].work for one in cells])
    work.axvline(100, color="#a0a4ac")
    first.set(xscale="log", title="chat: p99 seconds to the first token")
    speed.set(xscale="log", title="chat: median tokens a second")
    work.set(title="heavy work done, % of vLLM alone")
    first.set_yticks(places, [f"{gpu}: {load}" for gpu, load in cells], fontsize=8)
    first.invert_yaxis()
    for axes in (first, speed, work):
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(axis="y", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle("vLLM's real scheduler, on models of six GPUs", fontsize=10)
    figure.savefig(PLOTS / "sweep.png", dpi=90)


async def all_cells(stack: Any) -> None:
    """Five loads on six timed GPUs, against the targets"""
    cells, ways = list(product(TUNED_GPUS, TUNED_LOADS)), (IDLE, ALONE, OURS)
    results = _measure(cells, ways)
    _show(results, cells, ways)
    _check_targets(results, cells)
    _plot(results, cells)


async def untuned(stack: Any) -> None:
    """A timed GPU, and loads, that nothing was tuned on"""
    cells = [*product(["rough-14b"], TUNED_LOADS), *product(["4090-8b"], OTHER_LOADS)]
    _show(_measure(cells, (IDLE, ALONE, OURS), [1]), cells, (IDLE, ALONE, OURS))


async def measured_cards(stack: Any) -> None:
    """The simulator against two real runs, and the pacer on step times of real cards"""
    rows = [
        [card, name, *figures]
        for card, runs in replay_real_runs().items()
        for name, figures in runs.items()
    ]
    table(["card", "", "mean first token, s", "ms a token", "all done after, s"], rows)
    cells = [
        *product(["4090-llama-8b"], ["quiet", "labels", "documents", "agents"]),
        *product(["pro6000-qwen-32b"], ["quiet", "labels", "documents", "sources"]),
    ]
    _show(_measure(cells, (IDLE, ALONE, OURS), [1]), cells, (IDLE, ALONE, OURS))


async def with_ram(stack: Any) -> None:
    """The sweep's cells again, with a cache in RAM behind us"""
    cells, ways = list(product(TUNED_GPUS, TUNED_LOADS)), (IDLE, ALONE, OURS)
    results = _measure(cells, ways, ram=True)
    _show(results, cells, ways)
    _check_targets(results, cells)


async def half_cache(stack: Any) -> None:
    """Agents and the mixed load, on a timed GPU with half the cache"""
    cells = list(product(["4090-8b, half the cache"], ["agents", "mixed"]))
    _show(_measure(cells, (ALONE, OURS), [1]), cells, (ALONE, OURS))


async def hybrids(stack: Any) -> None:
    """Models with Mamba or sliding-window layers, on a timed GPU"""
    cells = product(["4090, Mamba", "4090, windows"], ["many short", "agents"])
    runs = [Run(*cell, way, seconds=150) for cell in cells for way in (ALONE, UNCOUNTED, OURS)]
    rows = [
        [*run[:3], f"{one.cache_use:.0%}", one.preemptions, one.first_token, one.work]
        for run, one in zip(runs, simulate(runs), strict=True)
    ]
    table(["GPU", "load", "", "cache in use", "preemptions", "p99 first token, s", "done"], rows)


async def without_pacer(stack: Any) -> None:
    """What is left where the pacer cannot run, on a timed GPU"""
    cells = list(product(["4090-8b"], TUNED_LOADS))
    _show(_measure(cells, (ALONE, UNPACED), [1]), cells, (ALONE, UNPACED))


async def chat_speeds(stack: Any) -> None:
    """What `chat_speed` trades, on two timed GPUs"""
    speeds, rows = (15, 30, 45, 60), []
    cells = [("4090-8b", "quiet"), ("4090-8b", "documents"), ("h100-8b", "documents")]
    runs = [Run(*cell, OURS if one else ALONE, 1, one) for cell in cells for one in (None, *speeds)]
    figures = iter(list(simulate(runs)))
    for cell in cells:
        alone, *ours = (next(figures) for _ in (ALONE, *speeds))
        rows.append([*cell, *(f"{one.speed:.0f}, {one.work / alone.work:.0%}" for one in ours)])
    print("\nEach cell has chat's median tokens a second, and the share of vLLM's work.")
    table(["GPU", "load", *(f"`chat_speed: {speed}`" for speed in speeds)], rows)


async def heavy_shares(stack: Any) -> None:
    """Heavy users' service by weight over ten minutes of the mixed load, on a timed GPU"""
    (figures,) = simulate([Run("4090-8b", "mixed", OURS, seconds=600)])
    weights = {one.user: TIERS[one.tier][0] for one in LOADS["mixed"] if one.kind != "chat"}
    shares = {user: figures.service[user] / weight for user, weight in weights.items()}
    level = mean(shares.values())
    table(
        ["user", "service / weight, over their mean"],
        [[one, shares[one] / level] for one in shares],
    )


async def pacer_cpu(stack: Any) -> None:
    """The pacer's own CPU time in a step of 256 requests"""
    command, env = beside_vllm("bench.simulator.pacer_cpu", version=VLLM_VERSION)
    subprocess.run(command, env=env, check=True)
