"""Compares the planner's estimates with what vLLM logged at published starts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_server.config.settings import GIB
from llm_server.gpus.sizes import estimate
from llm_server.reports.tables import as_table
from tests.support.stack import Stack

LOGS = Path(__file__).parent / "data" / "startup_logs.jsonl"


def errors() -> Iterator[dict[str, Any]]:
    """For each start, each estimate's error. A positive one means that we expect too much."""
    for start in map(json.loads, LOGS.read_text().splitlines()):
        config, logged, cards = start["config"], start["logged"], start["cards"]
        counts = config.pop("layer_counts", {})
        config["layer_types"] = [kind for kind, count in counts.items() for _ in range(count)]
        generates = not {"embedder", "whisper"} & set(start["kinds"])
        size = estimate(
            config, start["files"], generates, 1 if start["cache_dtype"] == "fp8" else 2
        )
        weights, cache = logged["weights_gib"], logged["cache_gib"] * GIB
        cache_error = working_space_error = None
        if logged["concurrency"]:
            each = size.cache_for(logged["max_model_len"], cards)
            cache_error = each * logged["concurrency"] / cache - 1
        elif not size.window_cache:  # else the logged tokens are not what it can hold
            cache_error = size.cache_for(logged["kv_tokens"], cards) / cache - 1
        if start["card_gib"] and start["share"]:
            used = start["card_gib"] * start["share"] - weights - logged["cache_gib"]
            working_space_error = size.working_space / GIB - used
        yield {
            "model": start["model"],
            "kinds": start["kinds"],
            "weights": weights and size.weights / cards / GIB / weights - 1,
            "cache": cache_error,
            "working_space_gib": working_space_error,
        }


async def compare(stack: Stack) -> None:
    """The planner's estimates of memory, against published start-up logs."""
    formats = {"weights": "+.1%", "cache": "+.1%", "working_space_gib": "+.1f"}
    rows = [
        row | {name: format(row[name], spec) for name, spec in formats.items() if row[name]}
        for row in errors()
    ]
    print(as_table(rows))
