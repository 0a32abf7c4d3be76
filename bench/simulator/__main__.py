"""Reads a Run on each line of its input, and answers each with its Figures."""

import dataclasses
import gc
import json
import sys
import tempfile
from contextlib import closing
from typing import Any

from bench.members import LOADS, only_chat
from bench.record import ALONE, IDLE, OURS, Figures, Run
from bench.simulator.community import Community
from bench.simulator.engine import vllm_config
from bench.timed_gpu.gpus import GPUS
from llm_server.config.settings import engine_settings
from llm_server.fleet.capacity import capacity
from llm_server.standalone.pacer.contract import FIXED_CHUNK, FIXED_STEP, SCHEDULER
from tests.support.clocked_queue import ClockedQueue
from tests.support.processes import Redis


def simulate(run: Run, redis: Any) -> Figures:
    gpu, clients = GPUS[run.gpu], LOADS[run.load]
    if run.way in (IDLE, ALONE):
        clients = only_chat(clients) if run.way == IDLE else clients
        return Community(gpu, vllm_config(gpu), None).play(clients, run.seed, run.seconds).figures()
    fixed = {"long_prefill_token_threshold": FIXED_CHUNK, "max_num_batched_tokens": FIXED_STEP}
    paced = run.way == OURS
    config = vllm_config(
        gpu, policy="priority", **({"scheduler_cls": SCHEDULER} if paced else fixed)
    )
    size = vars(capacity(engine_settings("main", {}), gpu.kv_tokens))
    with closing(ClockedQueue(redis, **size, pacer="on" if paced else None)) as queue:
        community = Community(gpu, config, queue, run.chat_speed)
        return community.play(clients, run.seed, run.seconds).figures()


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # vLLM prints too
    gc.freeze()  # else each collection walks all of vLLM and torch
    with tempfile.TemporaryDirectory() as folder, Redis(folder, "--appendonly", "no") as redis:
        for line in sys.stdin:
            figures = simulate(Run(*json.loads(line)), redis)
            print(json.dumps(dataclasses.asdict(figures)), file=answers, flush=True)
    gc.unfreeze()


main()
