"""Reads a Run on each line of its input, and answers each with its Figures."""

import dataclasses
import gc
import json
import sys
import tempfile
from contextlib import closing, nullcontext
from typing import Any

from bench.members import DAY_CONTEXT, DAY_WARM_UP, LOADS, TRACE_BLOCK, Day, only_chat
from bench.record import (
    ALONE,
    ENDLESS,
    IDLE,
    TUNED,
    UNCOUNTED,
    UNPACED,
    WARM_UP,
    Figures,
    Run,
)
from bench.simulator.caches import BLOCK, WINDOW, WINDOW_LAYERS, cache_for
from bench.simulator.community import Community
from bench.simulator.engine import CONTEXT, vllm_config
from bench.simulator.measured_gpu import MeasuredGpu
from bench.timed_gpu.gpus import GPUS, HOSTS
from llm_server.config.settings import engine_settings
from llm_server.fleet.capacity import capacity
from llm_server.policy.launch_status import LaunchStatus, Phase
from llm_server.standalone.pacer.contract import FIXED_CHUNK, FIXED_STEP, SCHEDULER
from tests.support.clocked_queue import ClockedQueue
from tests.support.processes import Redis

ENDLESS_TOKENS = 20_000_000
WITHOUT_US = (IDLE, ALONE, TUNED, ENDLESS)


def _scheduling(way: str) -> dict[str, Any]:
    if way == TUNED:
        return {"policy": "priority", "long_prefill_token_threshold": 512}
    if way == UNPACED:
        chunks = {"long_prefill_token_threshold": FIXED_CHUNK, "max_num_batched_tokens": FIXED_STEP}
        return {"policy": "priority", **chunks}
    return {} if way in WITHOUT_US else {"policy": "priority", "scheduler_cls": SCHEDULER}


def simulate(run: Run, redis: Any) -> Figures:
    gpu: Any = GPUS.get(run.gpu) or MeasuredGpu(run.gpu)
    if isinstance(run.load, str):
        clients, context, block, warm_up = LOADS[run.load], CONTEXT, BLOCK, WARM_UP
    else:  # its blocks are larger than vLLM's only so that it runs faster
        clients, context, block, warm_up = (
            Day(*run.load).clients(),
            DAY_CONTEXT,
            TRACE_BLOCK,
            DAY_WARM_UP,
        )
    config = vllm_config(gpu, context=context, **_scheduling(run.way))
    tokens = ENDLESS_TOKENS if run.way == ENDLESS else gpu.kv_tokens
    cache, blocks = cache_for(gpu.layers, tokens, config, block)
    bus, ram_tokens, queue = None, None, None
    if run.ram:
        from bench.simulator.ram import with_ram  # vLLM 0.32 has no such connector
        from bench.timed_gpu.bus import Bus

        host = dataclasses.replace(HOSTS[run.gpu], bus=run.bus or HOSTS[run.gpu].bus)
        host = dataclasses.replace(host, ram=run.ram_bytes or host.ram)
        cache, bus = (
            with_ram(cache, config, host),
            Bus(host.seconds(config.cache_config.block_size)),
        )
        ram_tokens = int(host.ram / host.bytes_per_token)
    if run.way not in WITHOUT_US:
        launch = LaunchStatus(Phase.UP, [], 0, window=WINDOW, window_layers=WINDOW_LAYERS)
        told = tokens if gpu.layers == "attention" else int(blocks.full_requests * context)
        counted = None if run.way == UNCOUNTED else blocks
        size = capacity(
            engine_settings("main", {"slots": run.slots} if run.slots else {}),
            told,
            counted,
            launch,
        )
        pacer = None if run.way == UNPACED else "on"
        queue = ClockedQueue(redis, **vars(size), pacer=pacer, ram_tokens=ram_tokens)
    with closing(queue) if queue else nullcontext():
        community = Community(gpu, config, queue, run.chat_speed, cache, bus, warm_up)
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
