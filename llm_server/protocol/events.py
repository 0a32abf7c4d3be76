"""What goes to a worker, and what comes back."""

import os
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


def new_id() -> str:
    return os.urandom(12).hex()


@dataclass(slots=True)
class Job:
    operation: str  # chat, completions, embeddings or count
    model: str
    body: bytes  # the engine's request, without stream, stop and the output limits
    prompt_estimate: int = 0
    stream: bool = False
    max_tokens: int = 0
    min_tokens: int = 0
    stops: list[str] = field(default_factory=list)
    keep_stop: bool = False
    n: int = 1
    prompts: int = 1
    prompts_at_once: int = 1
    echoed: list[int] | None = None  # each echoed prompt's length; -1 for token ids
    as_chat: bool = False  # a chat that was rendered to a completion
    top_logprobs: int = 0  # of such a chat
    continues: bool = False  # it goes on with a given answer, so a leading blank matters
    adapter: str | None = None  # its folder or hub id
    tokenizer: str | None = None
    exact_within: int | None = None  # the context length, if the limit may not be lowered to fit

    @property
    def input_field(self) -> str:
        if self.operation == "embeddings":
            return "input"
        return "prompt" if self.operation == "completions" and not self.as_chat else "messages"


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
    embedding: list[float] | str | None = None
    made: int | None = None  # the choice's tokens so far, if the engine counts as it goes
    prompt_tokens: int = 0


@dataclass(slots=True)
class Usage:
    """A running count. `prompt` is 0 until the engine has reported it."""

    prompt: int = 0
    completion: int = 0
    cached: int = 0
    reasoning: int = 0
    live: bool = False  # the engine is streaming, so the count is current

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
