"""Finds out whether a running vLLM has the flags that scheduling needs.

vLLM does not tell its flags, so each is told by its effect. Each trial is true or false, or None
where it could not be made. Together they take a GPU about two seconds.
"""

import random
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import orjson

from llm_server.engines.base import Engine
from llm_server.protocol.events import Json
from llm_server.standalone.pacer.contract import FIXED_CHUNK

TRIAL_SECONDS = 120
_CHUNKS, _CROWD = 7, 80


def _prompt(tokens: int) -> list[int]:
    """Ids that any vocabulary has, in an order that no cache has seen."""
    return random.choices(range(100, 250), k=tokens)


def _choices(engine: Engine, **body: object) -> Generator[Json, None, None]:
    body |= {"stream": True, "ignore_eos": True}
    with engine.request("POST", "/v1/completions", TRIAL_SECONDS, json=body, stream=True) as reply:
        for line in reply.iter_lines(None) if reply.ok else ():
            if line.startswith(b"data: {"):
                yield from orjson.loads(line[6:]).get("choices", ())


def reports_cached_tokens(engine: Engine, model: str) -> bool | None:
    body = {"model": model, "prompt": _prompt(8), "max_tokens": 1}
    reply = engine.request("POST", "/v1/completions", TRIAL_SECONDS, json=body)
    return bool(reply.json()["usage"].get("prompt_tokens_details")) if reply.ok else None


def reads_in_chunks(engine: Engine, model: str) -> bool | None:
    """A tiny prompt goes in beside a long one, and makes a token in each of its steps."""
    prompts, steps = [_prompt(1), _prompt(_CHUNKS * FIXED_CHUNK)], 0
    with closing(_choices(engine, model=model, prompt=prompts, max_tokens=2 * _CHUNKS)) as choices:
        for choice in choices:
            if choice["index"] == 1:
                return steps >= _CHUNKS - 2
            steps += 1
    return None


def honours_priority(engine: Engine, model: str) -> bool | None:
    """An urgent prompt is sent once a crowd of others has begun, and should pass many of them."""
    crowd = [_prompt(FIXED_CHUNK) for _ in range(_CROWD)]
    served = _choices(engine, model=model, prompt=crowd, max_tokens=1, priority=2)
    with closing(served), ThreadPoolExecutor(1) as thread:
        if next(served, None) is None:
            return None
        urgent = thread.submit(list, _choices(engine, model=model, prompt=_prompt(1), max_tokens=1))
        for count, _ in enumerate(served):
            if urgent.done():
                return count < 0.7 * _CROWD
    return False
