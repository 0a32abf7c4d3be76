"""Drops a conversation's oldest turns, for a client that has asked for that. No I/O.

Each cut costs the engine's whole cache of the conversation. So it is made in large steps, counted
from the conversation's start, and later turns are cut at the same place for as long as they fit.
"""

from collections.abc import Iterator
from typing import NamedTuple

import orjson

from llm_server.policy.images import UNKNOWN_RULE, ImageRule
from llm_server.policy.prompt_size import PromptSizes, likely_tokens
from llm_server.policy.quirks import joined_content
from llm_server.protocol.events import Json

TRUNCATED = "without its oldest turns, as `truncation` allows"


class _Cut(NamedTuple):
    """A place from which a conversation can be kept."""

    at: int
    task: list[Json]  # what is kept from before it
    dropped: int  # tokens


def without_oldest(
    messages: list[Json], tokens: int, step: int, rule: ImageRule = UNKNOWN_RULE
) -> list[Json] | None:
    """Drops at least so many tokens, in whole steps. Returns None if nothing can be dropped.

    The system messages at the start, the user's latest message and the last turn always stay. A
    cut inside an agent's task keeps the user's message that set it, as templates want one first.
    """
    roles = [message["role"] for message in messages]
    first = next((at for at, role in enumerate(roles) if role != "system"), len(roles))
    if not (cuts := list(_cuts(messages, first, rule))):
        return None
    wanted = -(-tokens // step) * step
    cut = next((one for one in cuts if one.dropped >= wanted), cuts[-1])
    task = [{**cut.task[0], "content": joined_content(cut.task)}] if cut.task else []
    return [*messages[:first], *task, *messages[cut.at :]]


def _cuts(messages: list[Json], first: int, rule: ImageRule) -> Iterator[_Cut]:
    before = task_tokens = opening_tokens = 0
    task: list[Json] = []
    for at, message in enumerate(messages[first:], first):
        size = _tokens_of(message, rule)
        if message["role"] == "user" and task and messages[at - 1]["role"] == "tool":
            # A reminder, or a remark on the task. It joins the task, and does not replace it.
            task, task_tokens = [task[0], message], opening_tokens + size
        elif message["role"] == "user":
            if before:
                yield _Cut(at, [], before)
            task, task_tokens, opening_tokens = [message], size, size
        elif message["role"] == "assistant" and before > task_tokens:
            yield _Cut(at, task, before - task_tokens)
        before += size


def _tokens_of(message: Json, rule: ImageRule) -> int:
    if isinstance(message["content"], list):
        return PromptSizes.of_chat({"messages": [message]}, rule).likely[0]
    return likely_tokens(orjson.dumps(message))
