"""/metrics. No label names a user, and none holds a client's text."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from itertools import accumulate

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from llm_server.batches.folder import off_loop
from llm_server.batches.oversight import AllBatches
from llm_server.runtime.process import Process
from llm_server.store.accounts import Accounts
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.health import check_writable
from llm_server.store.registry import engine_load
from llm_server.telemetry.counters import BUCKETS

_COUNTERS = {
    "requests": ("Requests, by how they ended", ["route", "outcome"]),
    "tokens": ("Tokens served", ["model", "kind"]),
    "cached_tokens": ("Prompt tokens that the engine had in its cache", ["model"]),
    "audio_seconds": ("Seconds of speech that were transcribed", ["model"]),
    "batch_lines": ("Lines of batches that were answered, by their result file", ["file"]),
    "waits": ("Requests that waited, by what was short", ["resource"]),
    "policy_changes": ("Request fields that were changed or dropped", ["field"]),
    "config_reloads": ("Edits of the config file", ["result"]),
}
_VERSION = version("llm-server")  # read once, since an upgrade replaces it on the disk
_HISTOGRAMS = {
    "queue_wait_seconds": "From admission to a grant",
    "first_token_seconds": "From admission to the first token, where the engine streamed",
}


_ENGINE_GAUGES = {
    "slots": "An engine's slots",
    "slots_used": "Slots that requests have taken",
    "kv_tokens": "The size of an engine's KV cache; 0 if it works by slots alone",
    "kv_tokens_used": "KV-cache tokens that are counted for running requests",
    "kv_tokens_kept": "Cached tokens of conversations that are between two turns",
    "long_prompts": "Long prompts that are being read",
    "short_prompts": "Short prompts that are being read",
    "engine_up": "Whether the engine has a worker and is healthy or asleep; or else is optional",
    "engine_pacer": "1 if the pacer sizes its steps, -1 if the pacer has failed, else 0",
}


def render_metrics(process: Process) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StoreCollector(process))
    return generate_latest(registry)


class _StoreCollector(Collector):
    """Gives prometheus_client the counts and the queue's state, as they are in Redis."""

    def __init__(self, process: Process) -> None:
        self._process = process

    def collect(self) -> Iterator[Metric]:
        metrics: list[Metric] = []
        up = 0
        with suppress(StoreUnavailableError):
            metrics += self._counts()
            metrics += self._gauges()
            metrics += self._batches()
            check_writable(self._process.store)
            up = 1
        yield GaugeMetricFamily("llm_server_store_up", "Whether Redis answers and takes writes", up)
        yield InfoMetricFamily("llm_server_build", "This process's release", {"version": _VERSION})
        yield from metrics

    def _counts(self) -> Iterator[Metric]:
        self._process.counters.flush()
        counts = {"config_reloads\tapplied": 0.0, "config_reloads\trefused": 0.0}
        counts |= self._process.ledger.counts()
        for name, (description, labels) in _COUNTERS.items():
            counter = CounterMetricFamily(f"llm_server_{name}", description, labels=labels)
            for sample, value in sorted(counts.items()):
                if sample.startswith(f"{name}\t"):
                    counter.add_metric(sample.split("\t")[1:], value)
            yield counter
        dropped = counts.get("log_lines_dropped", 0)
        yield CounterMetricFamily("llm_server_log_lines_dropped", "While nobody read", dropped)
        for name, description in _HISTOGRAMS.items():
            totals = accumulate(
                counts.get(f"{name}\t{index}", 0) for index in range(len(BUCKETS) + 1)
            )
            buckets = list(
                zip([*(str(float(edge)) for edge in BUCKETS), "+Inf"], totals, strict=True)
            )
            yield HistogramMetricFamily(
                f"llm_server_{name}", description, buckets, counts.get(f"{name}\tsum", 0)
            )

    def _batches(self) -> Iterator[Metric]:
        process = self._process
        if process.config.batches:
            totals = off_loop(AllBatches(process.config.data_dir, Accounts(process.store)).totals)
            for name, value in totals.items():
                yield GaugeMetricFamily(
                    f"llm_server_batches_{name}", "Of this host's batches", value
                )

    def _gauges(self) -> Iterator[Metric]:
        pools = self._process.queue.snapshot()["pools"]
        depth = GaugeMetricFamily("llm_server_queue_depth", "Waiting requests", labels=["model"])
        chatting = GaugeMetricFamily("llm_server_chatting", "Users who chat", labels=["model"])
        for name, pool in pools.items():
            if pool["engines"]:
                depth.add_metric([name], pool["waiting"])
                chatting.add_metric([name], pool["chatting"])
        gauges = [
            GaugeMetricFamily(f"llm_server_{name}", description, labels=["engine", "engine_id"])
            for name, description in _ENGINE_GAUGES.items()
        ]
        for card in self._process.catalog.cards:
            load = engine_load(card, pools)
            values = (
                *(card.slots, load.used, card.kv_tokens or 0, load.memory, load.kept_memory),
                *(
                    load.long_readers,
                    load.short_readers,
                    card.optional or ((card.up or card.stopping) and bool(card.workers)),
                ),
                {"on": 1, "failed": -1}.get(card.pacer_status, 0),
            )
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric([card.name, card.id], value)
        yield from (depth, chatting, *gauges)
