"""Runs scheduler/cases.py in vLLM's environment, on each release that we support."""

import subprocess

import pytest

from bench.record import ALONE, OURS, UNCOUNTED, Run
from bench.simulations import replay_real_runs, simulate
from tests.support.processes import ROOT
from tests.support.real_engines import beside_vllm

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("version", [None, "0.35.0", "0.36.0"], ids=["cpu", "0.35", "0.36"])
def test_the_pacer_on_vllms_scheduler(version):
    folder = ROOT / "tests/real/scheduler"
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", folder / "cases.py"]
    command, env = beside_vllm("pytest", *options, version=version)
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]


@pytest.mark.parametrize("version", ["0.35.0", "0.36.0"])
def test_chat_stays_fast_behind_the_queue_and_agents_get_more_done(version):
    """In virtual time, so this machine's speed plays no part."""
    runs = [Run("4090-8b", "agents", way, seconds=100) for way in (ALONE, OURS)]
    alone, ours = simulate(runs, version)
    assert ours.first_token < 0.3 < 5 < alone.first_token
    assert ours.speed > 29 and ours.gap < 0.13 and ours.work > 1.5 * alone.work


@pytest.mark.parametrize("gpu", ["4090, Mamba", "4090, windows"])
def test_a_hybrids_cache_is_neither_overfilled_nor_half_empty(gpu):
    runs = [Run(gpu, "many short", way, seconds=60) for way in (UNCOUNTED, OURS)]
    uncounted, ours = simulate(runs)
    # Ours are not none, since a light request may preempt a script's on purpose.
    assert uncounted.preemptions > 2 * ours.preemptions and ours.cache_use > 0.65


def test_the_simulator_agrees_with_two_runs_on_real_cards():
    runs = replay_real_runs()
    assert len(runs) == 2
    for figures in runs.values():
        assert figures["simulated"] == pytest.approx(figures["real"], rel=0.1)
