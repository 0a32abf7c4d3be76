"""Replays each recorded run of a real card in the simulator, and prints both as JSON."""

import json
import sys
from collections import defaultdict
from functools import partial
from statistics import mean
from typing import Any

from bench.measured_cards import CARDS, FOLDER
from bench.simulator.clock import Clock
from bench.simulator.engine import WORD, SimulatedEngine, vllm_config
from bench.simulator.measured_gpu import MeasuredGpu

LONGEST_RUN = 600  # seconds

Request = dict[str, Any]  # a line of requests.jsonl


def _simulated(card: str, recorded: list[Request]) -> list[Request]:
    gpu: Any = MeasuredGpu(card)
    clock, arrivals, start = Clock(), defaultdict(list), recorded[0]["queued_ts"]

    def note(output: Any) -> None:
        arrivals[int(output.request_id)].append(start + clock.now)

    config = vllm_config(gpu, max_num_seqs=CARDS[card].recorded_sequences)
    engine = SimulatedEngine(clock, gpu, config, note)
    for number, one in enumerate(recorded):
        prompt = [WORD + 1 + number] * one["input_toks"]
        add = partial(engine.add, str(number), prompt, one["output_toks"])
        clock.after(one["queued_ts"] - start, add)
    engine.run_until(LONGEST_RUN)
    return [
        one | {"first_token_ts": arrivals[number][0], "last_token_ts": arrivals[number][-1]}
        for number, one in enumerate(recorded)
    ]


def _figures(run: list[Request]) -> list[float]:
    """The mean seconds to the first token, the mean ms a token, and the seconds until the end."""
    replying = [one["last_token_ts"] - one["first_token_ts"] for one in run]
    return [
        mean(one["first_token_ts"] - one["queued_ts"] for one in run),
        mean(
            1000 * all_ / (one["output_toks"] - 1) for one, all_ in zip(run, replying, strict=True)
        ),
        max(one["last_token_ts"] for one in run) - run[0]["queued_ts"],
    ]


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # vLLM prints too
    found = {}
    for card in (name for name, one in CARDS.items() if one.recorded_sequences):
        recorded = list(
            map(json.loads, (FOLDER / card / "requests.jsonl").read_text().splitlines())
        )
        found[card] = {
            "real": _figures(recorded),
            "simulated": _figures(_simulated(card, recorded)),
        }
    print(json.dumps(found), file=answers)


main()
