"""What comes back from an engine: pieces of choices, and token counts."""

import os
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from msgspec import UNSET, UnsetType

Json = dict[str, Any]

MAX_TOOL_NAME = 256


def new_id() -> str:
    return os.urandom(12).hex()


def tool_name(given: object) -> str:
    """Returns a tool call's name in a form that we also accept back in a later request.

    A model can write anything as the name, so a long one is cut and an empty one is replaced.
    """
    return given[:MAX_TOOL_NAME] if isinstance(given, str) and given.strip() else "unnamed_tool"


@dataclass(slots=True)
class Delta:
    """A piece of one choice. A plain reply has one piece a choice."""

    index: int
    text: str = ""
    finish: str | None = None
    reasoning: str = ""
    tool_calls: list[Json] | None = None  # each with `index`; `id` and `name` once; `arguments`
    logprobs: Json | None = None
    stop: str | None = None  # the stop string that ended the choice
    embedding: Any = None  # numbers or base64; or its JSON, unparsed
    made: int | None = None  # the choice's tokens so far, if the engine counts as it goes
    prompt_tokens: int = 0
    # The structured result of a job such as a rerank or a transcription. If unset, it is left out
    # of the messages between processes.
    result: Json | UnsetType = UNSET


@dataclass(slots=True)
class Usage:
    """A running count. `prompt` is 0 until the engine has reported it."""

    prompt: int = 0
    completion: int = 0
    cached: int = 0
    reasoning: int = 0
    live: bool = False  # the engine is streaming, so the count is current
    cached_is_known: bool = False  # engines tell only at a reply's end, and some never
    # These two are set when the client leaves.
    unseen_seconds: float = 0  # the engine worked this long without showing us its tokens
    stalled: bool = False  # the engine has done nothing since the call began
    audio_seconds: int = 0

    def add(self, other: "Usage") -> None:
        self.prompt += other.prompt
        self.completion += other.completion
        self.cached += other.cached
        self.reasoning += other.reasoning

    def become(self, other: "Usage") -> None:
        """Copies in place, since a reply that is being written holds this object."""
        Usage.__init__(self, *_counts_of(other))

    def for_openai(self) -> Json:
        usage: Json = {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
        }
        if self.cached:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached}
        if self.reasoning:
            usage["completion_tokens_details"] = {"reasoning_tokens": self.reasoning}
        return usage


_counts_of = attrgetter(*Usage.__slots__)


def join_choices(deltas: list[Delta]) -> list[Delta]:
    """One whole Delta for each choice, in order."""
    pieces: dict[int, list[Delta]] = {}
    for delta in deltas:
        pieces.setdefault(delta.index, []).append(delta)
    return [_join(pieces[index]) for index in sorted(pieces)]


def _join(pieces: list[Delta]) -> Delta:
    last = pieces[-1]
    if len(pieces) == 1:
        return last
    logprobs: Json = {}
    calls: dict[int, Json] = {}
    for piece in pieces:
        for name, values in (piece.logprobs or {}).items():
            if values is None:
                logprobs.setdefault(name, None)
            else:
                logprobs.setdefault(name, []).extend(values)
        for call in piece.tool_calls or ():
            merge_call(calls, call)
    return Delta(
        last.index,
        "".join(piece.text for piece in pieces),
        last.finish,
        "".join(piece.reasoning for piece in pieces),
        list(calls.values()) or None,
        logprobs or None,
        last.stop,
    )


def merge_call(calls: dict[int, Json], piece: Json) -> None:
    call = calls.setdefault(piece["index"], {"arguments": ""})
    call.update(piece, arguments=call["arguments"] + piece["arguments"])
