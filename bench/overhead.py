"""One load on one scripted engine: directly, through us, and through two other proxies."""

import asyncio
import json
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import median, quantiles
from typing import Any

import requests

from bench.agent_requests import agent_turns
from bench.load import chat, keep_open, once
from bench.measure import ALL_POLICY, cpu_seconds, table
from bench.record import quantile
from tests.support.processes import Process, free_port, wait_for
from tests.support.real_engines import CHAT_MODEL, timed_gpu_alone
from tests.support.tools import python_tool

LITELLM, ROUTER = "litellm[proxy]==1.108.*", "vllm-router==0.1.17"
PROXY_KEY = "sk-bench-0123456789abcdef0123456789"
TALK = [
    {"role": role, "content": f"Message {number} of an ordinary conversation. " * 6}
    for number, role in enumerate(["system", *["user", "assistant"] * 3, "user", "user"])
]
PLAIN = chat(messages=TALK, max_tokens=16, temperature=0.7)
_PACED = [*TALK[:-1], {"role": "user", "content": '@script {"pause": 0.02, "lockstep": true}'}]
STREAM = chat(messages=_PACED, max_tokens=4000, stream=True)


@dataclass
class Target:
    """One way to the engine, and the processes whose CPU is counted for it."""

    url: str
    key: str
    process: Any


def _start(stack: Any, port: int, command: list[Any], ready: str, **environ: str) -> Target:
    proxy, log = stack.enter_context(Process()), stack.folder / f"log-{port}"
    command = [*command, "--host", "127.0.0.1", "--port", port]
    proxy.spawn(command, log, env={**os.environ, **environ}, cwd=stack.folder)
    url = f"http://127.0.0.1:{port}"
    wait_for(lambda: requests.get(url + ready, timeout=30).ok, 180, log.read_text)
    return Target(url, PROXY_KEY, proxy.process)


def _litellm(stack: Any, engine: str) -> Target:
    model = {"model": "hosted_vllm/tiny", "api_base": f"{engine}/v1", "api_key": "none"}
    path = stack.folder / "litellm.yaml"
    path.write_text(json.dumps({"model_list": [{"model_name": "tiny", "litellm_params": model}]}))
    command = [python_tool("litellm", LITELLM) / "litellm", "--config", path]
    environ = {"LITELLM_MASTER_KEY": PROXY_KEY, "LITELLM_LOG": "ERROR"}
    environ |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_MODE": "PRODUCTION"}
    command += ["--telemetry", "False"]
    return _start(stack, free_port(), command, "/health/liveliness", **environ)


def _router(stack: Any, engine: str) -> Target:
    command = [python_tool("vllm-router", ROUTER) / "vllm-router", "--worker-urls", engine]
    command += ["--policy", "round_robin", "--log-level", "error"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    return _start(stack, free_port(), command, "/health")


async def _cpu_a_request(target: Target) -> float:
    before = cpu_seconds(target.process)
    served = await keep_open(target.url, target.key, PLAIN.__bytes__, 32, 2, cut=False)
    return (cpu_seconds(target.process) - before) / len(served)


async def _cpu_a_token(target: Target, body: bytes = STREAM) -> float:
    before = cpu_seconds(target.process)
    streams = await keep_open(target.url, target.key, body.__bytes__, 32, 8)
    spent = cpu_seconds(target.process) - before
    await asyncio.sleep(0.5)  # until the cut streams are gone
    return spent / sum(len(one.arrivals) for one in streams)


async def _latency(target: Target) -> float:
    served = await keep_open(target.url, target.key, PLAIN.__bytes__, 1, 0.4, cut=False)
    return median(one.ended - one.started for one in served)


async def _interleaved(
    measure: Callable[[Target], Awaitable[float]], targets: dict[str, Target], rounds: int
) -> list[dict[str, float]]:
    """Microseconds. The rounds are short, since a shared machine's speed drifts."""
    results = [
        {name: 1e6 * await measure(target) for name, target in targets.items()}
        for _ in range(rounds + 1)
    ]
    return results[1:]  # the first warms up


def _row(label: str, rounds: list[dict[str, float]], other: str) -> list[object]:
    ratios = [one["llm-server"] / one[other] for one in rounds]
    low, middle, high = (
        f"1/{1 / ratio:.1f}" if other == "LiteLLM" else f"{ratio:.2f} x"
        for ratio in quantiles(ratios)
    )
    medians = (median(one[name] for one in rounds) for name in rounds[0])
    return [label, *medians, f"{middle} of {other}'s", f"{low} to {high}", len(rounds)]


async def compare(stack: Any) -> None:
    """CPU and latency, beside LiteLLM and vllm-router"""
    engine = stack.engine("--context", 8192, record=False)
    server = stack.server(engine, slots=64, redis=None, tiers=ALL_POLICY)
    proxies = {
        "llm-server": Target(server.url, server.key(), server.process),
        "LiteLLM": _litellm(stack, engine.url),
        "vllm-router": _router(stack, engine.url),
    }
    rows = [_row("CPU a request", await _interleaved(_cpu_a_request, proxies, 15), "LiteLLM")]
    direct = {"direct": Target(engine.url, "", engine.process)}
    latencies = await _interleaved(_latency, direct | proxies, 60)
    added = [{name: one[name] - one["direct"] for name in proxies} for one in latencies]
    label = f"latency added to the direct {median(one['direct'] for one in latencies):.0f}"
    rows.append(_row(label, added, "LiteLLM"))
    tokens = await _interleaved(_cpu_a_token, proxies, 7)
    rows.append(_row("CPU a streamed token", tokens, "vllm-router"))
    table(["µs", *proxies, "median ratio", "quartiles", "rounds"], rows)


async def agent_turn(stack: Any) -> None:
    """CPU for an agent's request of 450 KB with 60 tools, beside vllm-router"""
    engine, bodies = stack.engine("--context", 1_000_000, record=False), agent_turns(20)
    server = stack.server(engine, slots=64, redis=None, tiers=ALL_POLICY)
    proxies = {
        "llm-server": Target(server.url, server.key(), server.process),
        "vllm-router": _router(stack, engine.url),
    }

    async def cpu_a_turn(target: Target) -> float:
        before = cpu_seconds(target.process)
        for body in bodies * 3:
            result = await once(target.url, target.key, body)
            assert result.status == 200, result.body[:300]
        return (cpu_seconds(target.process) - before) / len(bodies) / 3

    row = _row("CPU a turn", await _interleaved(cpu_a_turn, proxies, 7), "vllm-router")
    table(["µs", *proxies, "median ratio", "quartiles", "rounds"], [row])


async def tokens_from_vllm(stack: Any) -> None:
    """CPU for a token beside vllm-router, with real vLLM on a timed GPU as the engine"""
    url = timed_gpu_alone(stack)
    server = stack.server(engines={"main": {"url": url}}, redis=None, tiers=ALL_POLICY)
    proxies = {
        "llm-server": Target(server.url, server.key(), server.process),
        "vllm-router": _router(stack, url),
    }
    body = chat(model=CHAT_MODEL, max_tokens=900, ignore_eos=True, stream=True)
    rounds = await _interleaved(partial(_cpu_a_token, body=body), proxies, 5)
    row = _row("CPU a streamed token", rounds, "vllm-router")
    table(["µs", *proxies, "median ratio", "quartiles", "rounds"], [row])


async def many_streams(stack: Any, streams: int = 256, rate: int = 80, tokens: int = 1600) -> None:
    """One process, with 256 streams of 80 tokens a second in lockstep"""
    engine = stack.engine(record=False, pause=1 / rate, lockstep=True)
    server = stack.server(engine, slots=streams, redis=None)
    body, key, rows = chat(max_tokens=tokens, stream=True), server.key(), []
    for name, url in (("direct", engine.url), ("llm-server", server.url)):
        before = cpu_seconds(server.process)
        results = await asyncio.gather(*(once(url, key, body) for _ in range(streams)))
        spent = cpu_seconds(server.process) - before
        assert all(len(one.arrivals) == tokens for one in results)
        slowest = min(tokens / (one.ended - one.arrivals[0]) for one in results)
        gaps = [1000 * (b - a) for one in results for a, b in pairwise(one.arrivals)]
        rows.append([name, slowest, quantile(gaps, 0.99), 1e6 * spent / streams / tokens])
    table(["through", "slowest stream's tokens/s", "p99 gap ms", "our CPU µs a token"], rows)
