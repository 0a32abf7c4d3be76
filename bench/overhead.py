"""One load on one scripted engine: directly, through us, and through two other proxies."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from statistics import median
from typing import Any

import orjson
import requests

from bench.load import keep_open
from bench.measure import ALL_POLICY, cpu_seconds, table
from tests.support.processes import Process, free_port, wait_for
from tests.support.tools import python_tool

LITELLM, ROUTER = "litellm[proxy]==1.108.*", "vllm-router==0.1.17"
ROUNDS, SECONDS = 7, 4
TALK = [
    {"role": role, "content": f"Message {number} of an ordinary conversation. " * 6}
    for number, role in enumerate(["system", *["user", "assistant"] * 3, "user", "user"])
]
PLAIN = orjson.dumps({"model": "tiny", "messages": TALK, "max_tokens": 16, "temperature": 0.7})
_PACED = [*TALK[:-1], {"role": "user", "content": '@script {"pause": 0.02}'}]
STREAM = orjson.dumps({"model": "tiny", "messages": _PACED, "max_tokens": 4000, "stream": True})


@dataclass
class Target:
    url: str
    key: str
    process: Any


def _start(stack: Any, port: int, command: list[Any], ready: str, **environ: str) -> Target:
    proxy, log = stack.enter_context(Process()), stack.folder / f"log-{port}"
    command = [*command, "--host", "127.0.0.1", "--port", port]
    proxy.spawn(command, log, env={**os.environ, **environ}, cwd=stack.folder)
    url = f"http://127.0.0.1:{port}"
    wait_for(lambda: requests.get(url + ready, timeout=30).ok, 180, log.read_text)
    return Target(url, "sk-bench-0123456789abcdef0123456789", proxy.process)


def _litellm(stack: Any, engine: str) -> Target:
    model = {"model": "hosted_vllm/tiny", "api_base": f"{engine}/v1", "api_key": "none"}
    path = stack.folder / "litellm.yaml"
    path.write_text(json.dumps({"model_list": [{"model_name": "tiny", "litellm_params": model}]}))
    command = [python_tool("litellm", LITELLM) / "litellm", "--config", path]
    environ = {"LITELLM_MASTER_KEY": "sk-bench-0123456789abcdef0123456789", "LITELLM_LOG": "ERROR"}
    environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION"}
    command += ["--telemetry", "False"]
    return _start(stack, free_port(), command, "/health/liveliness", **environ)


def _router(stack: Any, engine: str) -> Target:
    command = [python_tool("vllm-router", ROUTER) / "vllm-router", "--worker-urls", engine]
    command += ["--policy", "round_robin", "--log-level", "error"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return _start(stack, free_port(), command, "/health")


async def _round(target: Target) -> dict[str, float]:
    before = cpu_seconds(target.process)
    plain = await keep_open(target.url, target.key, lambda: PLAIN, 32, SECONDS)
    request = (cpu_seconds(target.process) - before) / sum(one.whole for one in plain)
    await keep_open(target.url, target.key, lambda: PLAIN, 1, 1)  # until the cut ones are gone
    single = await keep_open(target.url, target.key, lambda: PLAIN, 1, SECONDS / 2)
    before = cpu_seconds(target.process)
    streams = await keep_open(target.url, target.key, lambda: STREAM, 32, 2 * SECONDS)
    token = (cpu_seconds(target.process) - before) / sum(len(one.arrivals) for one in streams)
    latency = median(one.ended - one.started for one in single)
    return {"request": request * 1e6, "token": token * 1e6, "latency": latency * 1e6}


async def compare(stack: Any) -> None:
    """CPU and latency, beside LiteLLM and vllm-router"""
    engine = stack.engine("--context", 8192, record=False)
    server = stack.server(engine, slots=64, redis=None, tiers=ALL_POLICY)
    targets = {
        "direct": Target(engine.url, "", engine.process),
        "llm-server": Target(server.url, server.key(), server.process),
        "LiteLLM": _litellm(stack, engine.url),
        "vllm-router": _router(stack, engine.url),
    }
    rounds: dict[str, list[dict[str, float]]] = defaultdict(list)
    for target in targets.values():
        await _round(target)  # warms up
    for _ in range(ROUNDS):
        for name, target in targets.items():
            rounds[name].append(await _round(target))
            rounds[name][-1]["added"] = (
                rounds[name][-1]["latency"] - rounds["direct"][-1]["latency"]
            )
    direct = median(one["latency"] for one in rounds.pop("direct"))

    def row(label: str, measure: str, other: str) -> list[object]:
        values = {name: [one[measure] for one in rounds[name]] for name in rounds}
        ratios = [a / b for a, b in zip(values["llm-server"], values[other], strict=True)]
        low, middle, high = (
            f"1/{1 / ratio:.1f}" if other == "LiteLLM" else f"{ratio:.2f} x"
            for ratio in (min(ratios), median(ratios), max(ratios))
        )
        return [label, *map(median, values.values()), f"{middle} of {other}'s", f"{low} to {high}"]

    rows = [
        row("CPU a request", "request", "LiteLLM"),
        row("CPU a streamed token", "token", "vllm-router"),
        row(f"latency added to {direct:.0f} µs", "added", "LiteLLM"),
    ]
    table(["µs", *rounds, "ratio", f"range of {ROUNDS} rounds"], rows)
