import asyncio
import resource
import sys
import tempfile
from pathlib import Path

from bench import (
    advice,
    batches,
    capacity,
    chaos,
    community,
    fairness,
    grammars,
    http_clients,
    memory_estimates,
    overhead,
    real_vllm,
    stalls,
    store_cost,
    sweep,
    traces,
    workday,
)
from tests.support.processes import Redis
from tests.support.stack import Stack

BENCHMARKS = {
    "overhead": overhead.compare,
    "turn": overhead.agent_turn,
    "tokens": overhead.tokens_from_vllm,
    "streams": overhead.many_streams,
    "stalls": stalls.worst_member,
    "recordings": stalls.recordings,
    "store": stalls.big_store,
    "grammars": grammars.slowest_accepted,
    "schemas": grammars.from_libraries,
    "batch": batches.beside_others,
    "files": batches.large_files,
    "clients": http_clients.compare,
    "large": capacity.large_requests,
    "waiting": capacity.waiting_streams,
    "memory": capacity.memory,
    "users": store_cost.many_users,
    "redis": store_cost.time_a_request,
    "vllm": real_vllm.throughput,
    "community": community.busy_hour,
    "realday": community.working_day,
    "workday": workday.all_cases,
    "sweep": sweep.all_cells,
    "ram": sweep.with_ram,
    "measured": sweep.measured_cards,
    "untuned": sweep.untuned,
    "half": sweep.half_cache,
    "hybrids": sweep.hybrids,
    "unpaced": sweep.without_pacer,
    "speeds": sweep.chat_speeds,
    "weights": sweep.heavy_shares,
    "pacer": sweep.pacer_cpu,
    "estimates": memory_estimates.compare,
    "advice": advice.check,
    "cpu": community.on_cpu,
    "shares": fairness.shares,
    "exact": fairness.exact_limit,
    "traces": traces.replay,
    "chaos": chaos.chaos,
}


def main() -> None:
    if sys.argv[1:2] == ["workday"] and any(word.startswith("-") for word in sys.argv):
        workday.one_case(sys.argv[2:], "bench/run workday")
    names = list(BENCHMARKS) if sys.argv[1:] == ["all"] else sys.argv[1:]
    if not names or not set(names) <= BENCHMARKS.keys():
        listed = "".join(f"\n  {name:9} {run.__doc__}" for name, run in BENCHMARKS.items())
        sys.exit(f"usage: bench/run NAME... | all\n{listed}")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    for name in names:
        print(f"\n## {name}: {BENCHMARKS[name].__doc__}", flush=True)
        with (
            tempfile.TemporaryDirectory() as folder,
            Redis(Path(folder) / "redis") as redis,
            Stack(Path(folder), redis) as stack,
        ):
            asyncio.run(BENCHMARKS[name](stack))
            stack.check()


main()
