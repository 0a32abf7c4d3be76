"""A job: what one engine is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

import msgspec

TOKENIZER_OPTIONS = ("add_special_tokens", "return_token_strs")

_split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode  # the values stay unparsed


class Operation(StrEnum):
    """A kind of job. Each member lists its name, and then the four attributes declared below."""

    engine_path: str
    input_field: str
    generates: bool  # it makes tokens, so it has samplers, stops and an output limit
    uses_model: bool  # it runs the model, so it takes slots and costs tokens

    CHAT = "chat", "/v1/chat/completions", "messages", True, True
    COMPLETIONS = "completions", "/v1/completions", "prompt", True, True
    EMBEDDINGS = "embeddings", "/v1/embeddings", "input", False, True
    RERANK = "rerank", "/v1/rerank", "documents", False, True
    TRANSCRIBE = "transcribe", "/v1/audio/transcriptions", "file", False, True
    TRANSLATE = "translate", "/v1/audio/translations", "file", False, True
    COUNT = "count", "/tokenize", "messages", False, False
    TOKENIZE = "tokenize", "/tokenize", "messages", False, False
    DETOKENIZE = "detokenize", "/detokenize", "tokens", False, False

    def __new__(cls, name: str, *row: Any) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        member.engine_path, member.input_field, member.generates, member.uses_model = row
        return member

    @cached_property
    def takes_audio(self) -> bool:
        return self.input_field == "file"

    @cached_property
    def takes_messages(self) -> bool:
        return self.input_field == "messages"


@dataclass(slots=True)
class Job:
    """One request to an engine, with what a worker must know to shape the reply."""

    operation: Operation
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
    echoed: list[int | None] | None = None  # each echoed prompt's length; None for token ids
    as_chat: bool = False  # a chat that was rendered to a completion
    top_logprobs: int = 0  # of such a chat
    continues: bool = False  # it goes on with a given answer, so a leading blank matters
    adapter: str | None = None  # its folder or hub id
    tokenizer: str | None = None
    exact_within: int | None = None  # the context length, if the limit may not be lowered to fit
    fills_context: bool = False  # the context ends the reply before max_tokens, so none is sent
    reload_adapter: bool = False  # the engine said that it lacks the adapter
    priority: int | None = None  # in the engine's own scheduler; lower goes first
    skips_ram: bool = False  # the engine is not to copy its prompt to the cache in RAM
    context: int | None = None  # its length, for an engine that does not check it
    withheld: tuple[str, ...] = ()  # of `max_tokens` and `stop`, what the engine refuses
    truncation_step: int = 0  # in tokens, if its oldest turns may be dropped to make it fit
    audio: bytes = b""  # a recording's file
    audio_seconds: int = 0  # its likely length

    def __post_init__(self) -> None:
        if type(self.operation) is str:
            self.operation = Operation(self.operation)

    @property
    def input_field(self) -> str:
        """The client's field that an error about the prompt should name."""
        return (Operation.CHAT if self.as_chat else self.operation).input_field

    @property
    def sequences(self) -> int:
        """How many choices or embeddings the engine makes."""
        return self.prompts * self.n if self.operation.uses_model else 0

    def read(self, *names: str) -> dict[str, Any]:
        """Those of the body's fields that are set. The others are not parsed."""
        fields = _split_fields(self.body)
        return {name: msgspec.json.decode(fields[name]) for name in names if name in fields}

    def items_of(self, name: str) -> list[msgspec.Raw]:
        """The entries of a list in the body, unparsed."""
        return msgspec.json.decode(_split_fields(self.body)[name], type=list[msgspec.Raw])

    def edited(self, **changes: object) -> "Job":
        """A copy with these fields of the body set, or removed where the value is None."""
        return replace(self, body=self.body_with(changes))

    def body_with(self, changes: Mapping[str, object]) -> bytes:
        fields = {**_split_fields(self.body), **changes}
        return msgspec.json.encode({name: one for name, one in fields.items() if one is not None})
