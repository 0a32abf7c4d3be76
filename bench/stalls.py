"""One member does the worst that we have found, while another reads a stream."""

import asyncio
import gzip
import io
import json
import multiprocessing
import os
import re
import sys
import time
import wave
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import orjson
from urllib3 import encode_multipart_formdata

from bench.load import Connection, chat, once
from bench.measure import table
from bench.record import quantile
from tests.support.processes import COMMAND

SECONDS = 10
ONLY = os.environ.get("BENCH_ONLY", "")  # a regex, for the names of the abuses to run
CHAT = "POST /v1/chat/completions"


@dataclass(frozen=True)
class Abuse:
    """What each of a member's connections sends, again and again."""

    body: Callable[[], bytes] = bytes
    route: str = CHAT
    connections: int = 4
    tier: str | None = "default"  # None: with a wrong key
    zipped: bool = False


def _talk(messages: list[Any]) -> bytes:
    return chat(messages=[*messages, {"role": "user", "content": "Go on"}], max_tokens=1)


def _calls(messages: int, arguments: str = '{"a', each: int = 1000) -> bytes:
    call = {"id": "c", "function": {"name": "f", "arguments": arguments}}
    return _talk([{"role": "assistant", "tool_calls": [call] * each}] * messages)


def _namespaces(count: int) -> bytes:
    tools = [{"type": "function", "name": f"f{number}"} for number in range(1000)]
    spaces = [{"type": "namespace", "name": f"n{one}", "tools": tools} for one in range(count)]
    return orjson.dumps({"model": "tiny", "input": "Hi", "tools": spaces})


def _parts() -> bytes:
    return _talk([{"role": "user", "content": [{"type": "x", "text": "a"}] * 10_000}] * 11)


def _ids() -> bytes:
    return orjson.dumps({"model": "tiny", "prompt": [[1] * 970] * 1024, "max_tokens": 1})


def _wide_prompts() -> bytes:
    return orjson.dumps({"model": "tiny", "prompt": ["😀" + "word " * 200_000] * 20})


def _inputs() -> bytes:
    return orjson.dumps({"model": "embedder", "input": ["a"] * 1024})


ABUSES = {
    "20 logprobs, 8,192 tokens, n = 4": Abuse(
        lambda: chat(max_tokens=8192, n=4, logprobs=True, top_logprobs=20)
    ),
    "1,024 embeddings of 4,096 numbers": Abuse(_inputs, "POST /v1/embeddings"),
    "160,000 cut-off tool calls": Abuse(lambda: _calls(160)),
    "59,000 of them, which is allowed": Abuse(lambda: _calls(59)),
    "calls whose arguments are 20 MB of lists": Abuse(
        lambda: _calls(1, json.dumps({"a": [[]] * 119_000}), each=40)
    ),
    "119,000 namespaced tools": Abuse(lambda: _namespaces(119), "POST /v1/responses"),
    "110,000 content parts": Abuse(_parts),
    "a million token ids": Abuse(_ids, "POST /v1/completions"),
    "20 MB of text with an emoji": Abuse(lambda: chat("😀" + "word " * 4_000_000), connections=8),
    "the same in 20 prompts": Abuse(_wide_prompts, "POST /v1/completions", connections=8),
    "20 MB of escapes, zipped": Abuse(lambda: chat('\\"' * 5_000_000), connections=8, zipped=True),
    "retries 429s on 200 connections": Abuse(chat, connections=200, tier="spent"),
    "2 MB prompts that the engine refuses": Abuse(lambda: chat("word " * 400_000), tier="sixty"),
    "a wrong key on 200 connections": Abuse(chat, connections=200, tier=None),
    "polls /v1/usage on 200 connections": Abuse(route="GET /v1/usage", connections=200),
    "polls / on 200 connections": Abuse(route="GET /", connections=200),
    "polls /healthz on 200 connections": Abuse(route="GET /healthz", connections=200),
}


def _abuse(name: str, url: str, key: str) -> Counter[int]:
    """Runs in a process of its own, so that its work does not delay the one who watches."""
    abuse, statuses = ABUSES[name], Counter[int]()
    body = gzip.compress(abuse.body()) if abuse.zipped else abuse.body()
    key += "\r\nContent-Encoding: gzip" * abuse.zipped
    deadline = time.monotonic() + SECONDS

    async def repeat() -> None:
        connection = Connection(url, key, abuse.route)
        while time.monotonic() < deadline:
            statuses[(await connection.send(body, 60)).status] += 1
        connection.close()

    async def together() -> None:
        await asyncio.gather(*(repeat() for _ in range(abuse.connections)))

    asyncio.run(together())
    return statuses


def _peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


async def _watch(server: Any, during: Any) -> tuple[list[float], Any]:
    """Another member's p99 and longest gap, the growth of the process, and `during`'s result."""
    (web,) = server.web_processes()
    before = _peak_megabytes(web.pid)
    stream = chat('@script {"pause": 0.02}', model="other", max_tokens=4000, stream=True)
    watched, outcome = await asyncio.gather(once(server.url, server.key(), stream, SECONDS), during)
    gaps = [
        1000 * (later - earlier) for earlier, later in pairwise([*watched.arrivals, watched.ended])
    ]
    return [quantile(gaps, 0.99), max(gaps), _peak_megabytes(web.pid) - before], outcome


def _engines(stack: Any) -> dict[str, Any]:
    started = {
        "main": stack.engine("--context", 32768, record=False),
        "embed": stack.engine("--model", "embedder", "--embed", record=False, dimensions=4096),
        "ears": stack.engine("--model", "whisper", "--speech", record=False),
        "other": stack.engine("--model", "other", record=False),
    }
    return {name: {"url": engine.url, "slots": 128} for name, engine in started.items()}


async def worst_member(stack: Any) -> None:
    """Another member's stream and a process's memory, while one member does their worst"""
    limits = {"concurrent": 4, "queued": 16}
    tiers = {
        "default": limits,
        "spent": {"requests_per_minute": 1},
        "sixty": {"requests_per_minute": 60},
    }
    engines, loop = _engines(stack), asyncio.get_running_loop()
    table(["one member", "p99 gap ms", "longest", "memory grew, MB", "their statuses"], [])
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()
        for name in filter(re.compile(ONLY).search, ["nothing", *ABUSES]):
            server = stack.server(engines=engines, redis=None, tiers=tiers)
            server.wait_for_engines(*["up"] * len(engines))
            during: Any
            if abuse := ABUSES.get(name):
                key = server.key(tier=abuse.tier) if abuse.tier else "sk-llm-wrong"
                during = loop.run_in_executor(pool, _abuse, name, server.url, key)
            else:
                during = asyncio.sleep(0, {})
            figures, statuses = await _watch(server, during)
            cells = [name, *(f"{figure:.0f}" for figure in figures), str(dict(statuses))]
            print(f"| {' | '.join(cells)} |", flush=True)
            server.stop()


def _send_recordings(url: str, keys: list[str]) -> Counter[int]:
    """Each key sends 24 MB, and all at once."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(os.urandom(24_000_000))
    body, kind = encode_multipart_formdata({"model": "whisper", "file": ("a.wav", file.getvalue())})

    async def together() -> Counter[int]:
        connections = [Connection(url, key, "POST /v1/audio/transcriptions", kind) for key in keys]
        results = await asyncio.gather(*(one.send(body, 60) for one in connections))
        return Counter(result.status for result in results)

    return asyncio.run(together())


async def recordings(stack: Any) -> None:
    """Another member's stream and a process's memory, while 20 recordings of 24 MB arrive"""
    engines, loop, rows = _engines(stack), asyncio.get_running_loop(), []
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()
        for members in (1, 20):
            server = stack.server(engines=engines, redis=None)
            server.wait_for_engines(*["up"] * len(engines))
            keys = [server.key() for _ in range(members)] * (20 // members)
            during = loop.run_in_executor(pool, _send_recordings, server.url, keys)
            figures, statuses = await _watch(server, during)
            rows.append([members, *figures, dict(statuses)])
            server.stop()
    table(["members", "p99 gap ms", "longest", "memory grew, MB", "their statuses"], rows)


def _write_big_backup(path: Path, users: int, days: int, each_day: int) -> None:
    from llm_server.store.accounts import hash_secret, name_key

    names = [f"member {number}" for number in range(users)]
    counts = {
        f"{measure} {'k' * 16} some/model": 1234
        for measure in ("requests", "prompt_tokens", "completion_tokens", "charged_tokens")
    }
    today = int(time.time() // 86400)
    backup = {
        "llm_server_backup": 1,
        "keys": [
            {"hash": hash_secret(name), "user": name_key(name), "created": 1} for name in names
        ],
        "users": [{"name": name, "tier": "default", "created": 1} for name in names],
        "invites": [],
        "invite_uses": {},
        "usage": {
            f"{today - age}:{name_key(names[(age * each_day + at) % users])}": counts
            for age in range(days)
            for at in range(each_day)
        },
        "audit": [],
    }
    path.write_bytes(orjson.dumps(backup))


async def big_store(stack: Any) -> None:
    """Restore, backup, a list and a year's usage, with 20,000 users and 365,000 user-days"""
    engines = {"other": {"url": stack.engine("--model", "other", record=False).url}}
    server, path = stack.server(engines=engines, redis=None), stack.folder / "big.json"
    _write_big_backup(path, users=20_000, days=365, each_day=1000)
    # A small parent, since a child's peak starts at its parent's size.
    measured = (
        "import resource as r, subprocess as s, sys;"
        "s.run(sys.argv[1:], check=True, stdout=s.DEVNULL); u = r.getrusage(r.RUSAGE_CHILDREN);"
        "print(u.ru_utime + u.ru_stime, u.ru_maxrss / 1000)"
    )

    async def command(*words: object) -> str:
        arguments = map(str, ["-c", measured, *COMMAND, *words, "--config", server.path])
        process = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=-1)
        seconds, megabytes = map(float, (await process.communicate())[0].split())
        return f"{seconds:.0f} s of CPU, {megabytes:.0f} MB"

    async def usage() -> str:
        admin = Connection(server.url, server.key(admin=True), "POST /admin/api/usage")
        result = await admin.send(b'{"days": 365}')
        return f"{result.body.count(b'day'):,} rows in {result.ended - result.started:.0f} s"

    async def members() -> str:
        admin = Connection(server.url, server.key(admin=True), "POST /admin/api/users/list")
        await asyncio.sleep(1)  # so that the stream has begun
        result = await admin.send(b'{"limit": 20000}')
        return f"{len(result.body) / 1e6:.0f} MB in {result.ended - result.started:.1f} s"

    rows = []
    for name, work in (
        ("restore", lambda: command("restore", path, "--replace")),
        ("one page of all members, by the API", members),
        ("backup", lambda: command("backup", path)),
        ("a year's usage, by the API", usage),
    ):
        figures, outcome = await _watch(server, work())  # type: ignore[no-untyped-call]
        rows.append([name, outcome, *figures])
    table(["operation", "took", "another's p99 gap ms", "longest", "web process grew, MB"], rows)
