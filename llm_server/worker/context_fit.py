"""Refuses an X-Strict request whose prompt and output limit do not fit the context.

vLLM would silently lower the output limit, and a strict client has asked to be told.
"""

from collections.abc import Iterator
from dataclasses import replace

import orjson

from llm_server.engines.base import Engine
from llm_server.engines.control import Cancellation, Events
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json, Usage
from llm_server.protocol.job import Job, Operation

_SPECIAL_TOKENS = 8  # more than a tokenizer adds to a prompt
_SHAPES_THE_PROMPT = (
    *("model", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)


def check_fit(job: Job, prompt_tokens: int) -> None:
    if job.exact_within and prompt_tokens + job.max_tokens > job.exact_within:
        message = (
            f"X-Strict is set, and {prompt_tokens} prompt tokens plus an output limit of "
            f"{job.max_tokens} do not fit the context of {job.exact_within}."
        )
        raise ApiError(400, "context_length_exceeded", message, "max_tokens")


def check_fit_first(engine: Engine, job: Job, cancellation: Cancellation) -> Events:
    """Counts the prompts that might not fit, so that the refusal comes before any work."""
    for prompt in _doubtful(job) if engine.abilities.counts else ():
        body = orjson.dumps({**job.read(*_SHAPES_THE_PROMPT), **prompt})
        count = replace(job, operation=Operation.COUNT, stream=False, body=body, priority=None)
        counted = Usage()
        try:
            yield from engine.run(count, counted, cancellation)
        except ApiError:
            return  # the request itself will meet this refusal, or its remedy
        check_fit(job, counted.prompt)


def _doubtful(job: Job) -> Iterator[Json]:
    given = job.read("prompt").get("prompt")
    if given is None:
        yield {}
        return
    room = (job.exact_within or 0) - job.max_tokens - _SPECIAL_TOKENS
    for prompt in [given] if isinstance(given, str) or isinstance(given[0], int) else given:
        if not isinstance(prompt, str):
            check_fit(job, len(prompt))
        elif len(prompt.encode()) > room:  # a token is at least a byte
            yield {"prompt": prompt}
