"""The slowest schemas that we accept: what they cost vLLM's compilers, and others' streams."""

import asyncio
import json
import os
import subprocess
import time
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any

from bench.load import chat, once
from bench.measure import table
from bench.record import quantile
from llm_server.launch.engines.installation import PYTHON_VARIABLE
from tests.support.library_schemas import library_schemas
from tests.support.real_engines import CHAT_MODEL, direct, serve_as_init_does, timed_gpu_launch
from tests.support.slow_grammars import SLOW_GRAMMARS, is_accepted, largest_accepted

SECONDS = 40


def _asking_for(schema: Any) -> bytes:
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    return chat(model="", max_tokens=1, response_format=wanted)


def _timed(schemas: list[Any]) -> list[list[float]]:
    """The milliseconds in which vLLM's compilers read, and compile, each."""
    timer = str(Path(__file__).parent / "grammar_timer.py")
    command = [os.environ[PYTHON_VARIABLE], "-P", timer, CHAT_MODEL]
    given = "\n".join(map(json.dumps, schemas))
    lines = subprocess.run(command, input=given, capture_output=True, text=True).stdout.splitlines()
    return [list(map(float, line.split())) for line in lines]


async def from_libraries(stack: Any) -> None:
    """What zod, pydantic and public MCP servers write: our verdict beside the measured times"""
    schemas = library_schemas(stack.folder)
    times = dict(zip(schemas, _timed(list(schemas.values())), strict=True))
    accepted = [name for name, schema in schemas.items() if is_accepted(schema)]
    slowest = {max(accepted, key=lambda name: times[name][at]) for at in (0, 1)}
    rows = [[name, "the slowest accepted", *times[name]] for name in sorted(slowest)]
    rows += [[name, "refused", *times[name]] for name in schemas if name not in accepted]
    table([f"of {len(schemas)} schemas", "", "ms on the event loop", "ms in a thread"], rows)


async def slowest_accepted(stack: Any) -> None:
    """The largest accepted schema of each slow kind, in vLLM's compilers and beside a stream"""
    sizes = {name: largest_accepted(make) for name, make in SLOW_GRAMMARS.items()}
    schemas = [SLOW_GRAMMARS[name](size) for name, size in sizes.items()]
    rows = [[*pair, *times] for pair, times in zip(sizes.items(), _timed(schemas), strict=True)]
    table(["kind", "largest size", "ms on the event loop", "ms in a thread"], rows)

    server = serve_as_init_does(stack, timed_gpu_launch())
    engine, too_slow = direct(server), [SLOW_GRAMMARS["counted properties"](800)]
    rows = []
    for name, url, key, sent in (
        ("nothing", server.url, "", []),
        ("the largest accepted, in turn", server.url, server.key(), schemas),
        ("800 counted properties", server.url, server.key(), too_slow),
        ("the same, to vLLM alone", engine.url, engine.key, too_slow),
    ):
        stream = chat(model="", max_tokens=4000, stream=True, ignore_eos=True)
        watching = asyncio.create_task(once(server.url, server.key(), stream, SECONDS))
        deadline, statuses = time.monotonic() + SECONDS, set()
        for schema in cycle(sent):
            await asyncio.sleep(0.5)
            if (left := deadline - time.monotonic()) <= 0:
                break
            # The timed GPU's one word fits no schema, so vLLM compiles these and then fails them.
            statuses.add((await once(url, key, _asking_for(schema), left)).status)
        watched = await watching
        gaps = [1000 * (b - a) for a, b in pairwise([*watched.arrivals, watched.ended])]
        rows.append([name, quantile(gaps, 0.99), max(gaps), sorted(statuses - {0})])
    table(["one member sends", "another's p99 gap ms", "longest", "statuses"], rows)
    server.child("vllm").kill()  # it is still compiling
