"""Holds an engine that a member runs to our own estimates and limits. It may be wrong, or lie."""

import time
from collections import Counter
from contextlib import closing

from llm_server.engines.control import EngineFaultError, Events
from llm_server.protocol.events import Delta, Usage
from llm_server.protocol.job import Job

MOST_CHARACTERS_A_TOKEN = 8  # on average. Prose has about 4, and indented code up to 6
SPARE_CHARACTERS = 64  # one token can be long, so a very short reply needs this
MOST_PROMPT_FACTOR, TEMPLATE_TOKENS = 2, 100  # beyond our estimate of a prompt
SLOWEST_TOKEN_SECONDS = 0.5  # on average


class TooSlowError(EngineFaultError):
    """A borrowed engine has taken longer than we allow, whatever it says of its own progress."""


def bounded(events: Events, job: Job, usage: Usage, first_token_seconds: float) -> Events:
    """The events of one call, with each reply cut at the job's limit, and `usage` kept credible."""
    replies, started = _Replies(job), time.monotonic()
    try:
        with closing(events):
            for deltas in events:
                kept = replies.within_limit(deltas) if job.operation.generates else deltas
                _bound_counts(job, usage, replies.characters.total())
                pieces = max(replies.pieces.values(), default=0)
                if (
                    time.monotonic() - started
                    > first_token_seconds + SLOWEST_TOKEN_SECONDS * pieces
                ):
                    raise TooSlowError("The engine is too slow.")
                yield kept
                if replies.were_cut and len(replies.ended) == job.sequences:
                    break
    finally:
        _bound_counts(job, usage, replies.characters.total())


class _Replies:
    """How long each choice of a call has become. A piece has a token at least."""

    def __init__(self, job: Job) -> None:
        echoed = max((characters or 0 for characters in job.echoed or ()), default=0)
        self._most_pieces = job.max_tokens + bool(job.echoed)
        self._longest = MOST_CHARACTERS_A_TOKEN * job.max_tokens + SPARE_CHARACTERS + echoed
        self.characters, self.pieces = Counter[int](), Counter[int]()
        self.ended: set[int] = set()
        self.were_cut = False

    def within_limit(self, deltas: list[Delta]) -> list[Delta]:
        kept = []
        for delta in deltas:
            if (index := delta.index) in self.ended:
                continue
            has_all_pieces = self.pieces[index] >= self._most_pieces
            room = 0 if has_all_pieces else self._longest - self.characters[index]
            if (size := _size_of(delta)) > room:
                _cut(delta, room)
                self.were_cut = True
            self.characters[index] += min(size, room)
            self.pieces[index] += size > 0
            if delta.finish:
                self.ended.add(index)
            kept.append(delta)
        return kept


def _size_of(delta: Delta) -> int:
    calls = delta.tool_calls or ()
    in_calls = sum(len(call.get("name") or "") + len(call["arguments"]) for call in calls)
    return len(delta.reasoning) + len(delta.text) + in_calls


def _cut(delta: Delta, room: int) -> None:
    delta.reasoning = delta.reasoning[:room]
    delta.text = delta.text[: room - len(delta.reasoning)]
    delta.tool_calls, delta.logprobs, delta.finish = None, None, "length"


def _bound_counts(job: Job, usage: Usage, characters: int) -> None:
    most_prompt = MOST_PROMPT_FACTOR * job.prompt_estimate + TEMPLATE_TOKENS * job.prompts
    if not job.operation.uses_model:  # we make no estimate for a count, but a token has a byte
        most_prompt += len(job.body)
    if usage.prompt:
        usage.prompt = min(max(usage.prompt, job.prompt_estimate // 4, 1), most_prompt)
    usage.cached = min(max(usage.cached, 0), usage.prompt)
    # A token has a character at least, but for a few that mark the parts of a reply.
    most_made = min(job.max_tokens * job.sequences, characters + 8 * job.sequences)
    least_made = min(characters // MOST_CHARACTERS_A_TOKEN, most_made)
    usage.completion = min(max(usage.completion, least_made), most_made)
    usage.reasoning = min(max(usage.reasoning, 0), usage.completion)
    usage.audio_seconds = min(max(usage.audio_seconds, 0), 2 * job.audio_seconds)
    usage.unseen_seconds = 0
