"""Reads a Run on each line of its input, and answers each with its Figures."""

import dataclasses
import gc
import json
import sys
import tempfile
from contextlib import closing, nullcontext
from typing import Any

from bench.members import LOADS, only_chat
from bench.record import ALONE, IDLE, UNCOUNTED, UNPACED, Figures, Run
from bench.simulator.caches import WINDOW, WINDOW_LAYERS, cache_for
from bench.simulator.community import Community
from bench.simulator.engine import CONTEXT, vllm_config
from bench.timed_gpu.gpus import GPUS
from llm_server.config.settings import engine_settings
from llm_server.fleet.capacity import capacity
from llm_server.policy.launch_status import LaunchStatus, Phase
from llm_server.standalone.pacer.contract import FIXED_CHUNK, FIXED_STEP, SCHEDULER
from tests.support.clocked_queue import ClockedQueue
from tests.support.processes import Redis


def simulate(run: Run, redis: Any) -> Figures:
    gpu, clients = GPUS[run.gpu], LOADS[run.load]
    flags: dict[str, Any] = {"policy": "priority", "scheduler_cls": SCHEDULER}
    if run.way == UNPACED:
        flags = {"policy": "priority", "long_prefill_token_threshold": FIXED_CHUNK}
        flags["max_num_batched_tokens"] = FIXED_STEP
    config = vllm_config(gpu, **({} if run.way in (IDLE, ALONE) else flags))
    cache, blocks, told, queue = None, None, gpu.kv_tokens, None
    if gpu.layers != "attention":
        cache, blocks = cache_for(gpu.layers, gpu.kv_tokens, config)
        told = int(blocks.full_requests * CONTEXT)
    if run.way not in (IDLE, ALONE):
        launch = LaunchStatus(Phase.UP, [], 0, window=WINDOW, window_layers=WINDOW_LAYERS)
        size = capacity(
            engine_settings("main", {}), told, None if run.way == UNCOUNTED else blocks, launch
        )
        queue = ClockedQueue(redis, **vars(size), pacer=None if run.way == UNPACED else "on")
    with closing(queue) if queue else nullcontext():
        community = Community(gpu, config, queue, run.chat_speed, cache)
        record = community.play(
            only_chat(clients) if run.way == IDLE else clients, run.seed, run.seconds
        )
    engine = community.engine
    use = engine.cache_use / engine.clock.now
    return dataclasses.replace(record.figures(), preemptions=engine.preemptions, cache_use=use)


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # vLLM prints too
    gc.freeze()  # else each collection walks all of vLLM and torch
    with tempfile.TemporaryDirectory() as folder, Redis(folder, "--appendonly", "no") as redis:
        for line in sys.stdin:
            figures = simulate(Run(*json.loads(line)), redis)
            print(json.dumps(dataclasses.asdict(figures)), file=answers, flush=True)
    gc.unfreeze()


main()
