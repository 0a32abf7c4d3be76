"""Times the pacer, and vLLM's own scheduler around which it works, in the same steps."""

import gc
import itertools
import time
from collections import Counter
from collections.abc import Callable
from statistics import mean
from typing import Any

from pacer.vllm_adapter import PacedScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from bench.record import quantile
from bench.simulator.clock import Clock
from bench.simulator.engine import SimulatedEngine, vllm_config
from bench.timed_gpu.gpus import GPUS
from llm_server.standalone.pacer.contract import SCHEDULER

# How many requests there are, by their priority, prompt and reply.
CROWDS = {
    "256 chats": {(0, 300, 400): 256},
    "8 chats, 240 long replies, 8 documents": {(0, 300, 80): 8, (1, 50, 999): 240, (1, 8000, 1): 8},
    "8 chats, 248 prompts that wait": {(0, 300, 80): 8, (1, 1500, 5): 248},
}
spent: Counter[type] = Counter()


def _timed(owner: type, method: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        began = time.thread_time_ns()
        result = method(*arguments)
        spent[owner] += time.thread_time_ns() - began
        return result

    return timed


def measure(crowd: dict[tuple[int, int, int], int]) -> list[tuple[float, float]]:
    """For each step, the pacer's milliseconds and vLLM's."""
    gpu, kinds, numbers = GPUS["h200-moe"], {}, itertools.count(1000)

    def ask(kind: tuple[int, int, int]) -> None:
        priority, prompt, reply = kind
        kinds[str(number := next(numbers))] = kind
        engine.add(str(number), [number] * prompt, reply, priority)

    def on_output(output: Any) -> None:
        if output.finish_reason is not None:
            ask(kinds.pop(output.request_id))

    config = vllm_config(gpu, policy="priority", scheduler_cls=SCHEDULER)
    engine, steps = SimulatedEngine(Clock(), gpu, config, on_output), []
    for kind in Counter(crowd).elements():
        ask(kind)
    engine.run_until(10)
    gc.freeze()  # as vLLM does
    while engine.clock.now < 25:
        spent.clear()
        before = engine.scheduler.current_step
        engine.run_until(engine.clock.now + 1e-6)
        count = engine.scheduler.current_step - before
        own = spent[PacedScheduler] - spent[Scheduler]
        steps.append((own / 1e6 / count, spent[Scheduler] / 1e6 / count))
    gc.unfreeze()
    return steps


def main() -> None:
    for owner in (PacedScheduler, Scheduler):
        for name in ("schedule", "update_from_output"):
            setattr(owner, name, _timed(owner, getattr(owner, name)))
    print("\n| requests | the pacer, ms: mean | p99 | vLLM's scheduler, ms | ratio |")
    print("|---|---|---|---|---|")
    for name, crowd in CROWDS.items():
        own, vllm = zip(*measure(crowd), strict=True)
        figures = (mean(own), quantile(own, 0.99), mean(vllm), mean(own) / mean(vllm))
        print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


main()
