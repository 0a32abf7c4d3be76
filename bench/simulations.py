"""Hands runs to simulators, one on each core. They are processes in vLLM's environment."""

import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue
from statistics import mean

from bench.record import Figures, Run
from tests.support.real_engines import beside_vllm

VLLM_VERSION = "0.36.0"
SEEDS = range(1, 1 + int(os.environ.get("BENCH_SEEDS", 3)))


def simulate(
    runs: Sequence[Run], version: str | None = VLLM_VERSION, cores: int | None = None
) -> Iterator[Figures]:
    """Each run's figures, in order."""
    command, env = beside_vllm("bench.simulator", version=version)
    cores = min(cores or os.cpu_count() or 1, len(runs))
    free: SimpleQueue[subprocess.Popen[str]] = SimpleQueue()

    def play(run: Run) -> Figures:
        process = free.get()
        try:
            assert process.stdin and process.stdout
            print(json.dumps(run), file=process.stdin, flush=True)
            return Figures(**json.loads(process.stdout.readline()))
        finally:
            free.put(process)

    with ExitStack() as stack:
        for _ in range(cores):
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)
            free.put(stack.enter_context(process))
        yield from stack.enter_context(ThreadPoolExecutor(cores)).map(play, runs)


def replay_real_runs() -> dict[str, dict[str, list[float]]]:
    """By card, the figures of bench/simulator/replay.py: `real` and `simulated`."""
    command, env = beside_vllm("bench.simulator.replay", version=VLLM_VERSION)
    return dict(json.loads(subprocess.check_output(command, env=env)))


def over_seeds(runs: Sequence[Figures]) -> Figures:
    """The means; but of the longest waits, the longest."""
    kinds = sorted({kind for one in runs for kind in one.done})
    return Figures(
        mean(one.first_token for one in runs),
        mean(one.speed for one in runs),
        mean(one.gap for one in runs),
        {kind: mean(one.done.get(kind, 0) for one in runs) for kind in kinds},
        {kind: max(one.longest_wait.get(kind, 0) for one in runs) for kind in kinds},
        turn_seconds=mean(one.turn_seconds for one in runs),
        forecast_error=mean(one.forecast_error for one in runs),
    )
