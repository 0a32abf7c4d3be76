"""Drops a conversation's oldest turns, for a client that has asked for that. No I/O.

Each cut costs the engine's whole cache of the conversation. So it is made in large steps, counted
from the conversation's start, and later turns are cut at the same place for as long as they fit.
"""

from itertools import accumulate

import orjson

from llm_server.policy.images import UNKNOWN_RULE, ImageRule
from llm_server.policy.prompt_size import PromptSizes, likely_tokens
from llm_server.protocol.events import Json

TRUNCATED = "without its oldest turns, as `truncation` allows"


def without_oldest(
    messages: list[Json], tokens: int, step: int, rule: ImageRule = UNKNOWN_RULE
) -> list[Json] | None:
    """Drops at least so many tokens, in whole steps. Returns None if nothing can be dropped.

    The system messages at the start, the user's latest message and the last turn always stay.
    """
    roles = [message["role"] for message in messages]
    first = next((at for at, role in enumerate(roles) if role != "system"), len(roles))
    latest = max((at for at, role in enumerate(roles) if role == "user"), default=len(roles))
    sizes = (
        _tokens_of(one, rule) * (at != latest) for at, one in enumerate(messages[first:], first)
    )
    dropped_before = dict(enumerate(accumulate(sizes), first + 1))
    # Templates want a user's message first. After the latest one, a turn of tool calls may go.
    cuts = [
        at
        for at in range(first + 1, len(messages))
        if roles[at] == ("user" if at <= latest else "assistant") and dropped_before[at]
    ]
    if not cuts:
        return None
    wanted = -(-tokens // step) * step
    cut = next((at for at in cuts if dropped_before[at] >= wanted), cuts[-1])
    return [*messages[:first], *messages[latest : min(latest + 1, cut)], *messages[cut:]]


def _tokens_of(message: Json, rule: ImageRule) -> int:
    if isinstance(message["content"], list):
        return PromptSizes.of_chat({"messages": [message]}, rule).likely[0]
    return likely_tokens(orjson.dumps(message))
