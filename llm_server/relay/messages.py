"""What a front and a remote worker say to each other.

Hosts upgrade one at a time, so every reader skips fields that it does not know, every new field has
a default, and a field at its default is not sent.
"""

from dataclasses import fields
from typing import Any

import msgspec

from llm_server.engines.control import EngineBusyError, EngineFaultError
from llm_server.engines.refusals import (
    ContextError,
    ModelMissingError,
    TemplateRefusedError,
    ToolsOffError,
)
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Delta, Usage
from llm_server.protocol.job import Job


class Offer(msgspec.Struct, array_like=True):
    """A front's notice that a job waits in Redis for this worker."""

    job_id: str
    engine: str
    front: str

    @classmethod
    def parse(cls, words: bytes) -> "Offer":
        return msgspec.convert(words.decode().split(), cls)


def pack_job(job: Job) -> bytes:
    """One line of JSON, and then the body as it is."""
    given = {
        field.name: getattr(job, field.name)
        for field in fields(job)
        if field.name != "body" and getattr(job, field.name) != field.default
    }
    return b"%b\n%b" % (msgspec.json.encode(given), job.body)


def unpack_job(packed: bytes) -> Job:
    line, _, body = packed.partition(b"\n")
    return msgspec.convert({**msgspec.json.decode(line), "body": body}, Job)


class Counts(msgspec.Struct, array_like=True):
    """The token counts of a job so far."""

    prompt: int
    completion: int
    cached: int
    reasoning: int
    live: bool


class Refused(msgspec.Struct, array_like=True):
    """The arguments of an ApiError."""

    status: int
    code: str | None
    message: str
    param: str | None
    retry_after: float | None


class Fault(msgspec.Struct, array_like=True):
    """The arguments of an EngineFaultError."""

    cause: str
    reached: bool
    timed_out: bool


class End(msgspec.Struct, omit_defaults=True):
    """How a job ended: well, with a refusal, or with a fault of its engine."""

    error: Refused | None = None
    fault: Fault | None = None
    engine_is_well: bool | None = None
    kind: str | None = None  # the exception's class, where the front has a remedy for it
    details: dict[str, Any] = {}  # that exception's own attributes

    @classmethod
    def of(cls, failure: ApiError | EngineFaultError) -> "End":
        kind = type(failure).__name__
        if isinstance(failure, EngineFaultError):
            fault = Fault(str(failure), failure.reached, failure.timed_out)
            return cls(fault=fault, engine_is_well=failure.engine_is_well, kind=kind)
        error = Refused(*(getattr(failure, name) for name in Refused.__struct_fields__))
        details = {name: getattr(failure, name) for name in _DETAILS if hasattr(failure, name)}
        return cls(error, kind=kind, details=details)

    def exception(self) -> Exception | None:
        if self.fault:
            special = _FAULTS.get(self.kind or "")
            fault = special() if special else EngineFaultError(*msgspec.structs.astuple(self.fault))
            fault.engine_is_well = bool(self.engine_is_well)
            return fault
        if self.error:
            error = _REFUSALS.get(self.kind or "", ApiError)(*msgspec.structs.astuple(self.error))
            vars(error).update(
                {name: self.details[name] for name in _DETAILS & self.details.keys()}
            )
            return error
        return None


class Update(msgspec.Struct, omit_defaults=True):
    """One line from the worker: new deltas, the counts, and at last the end."""

    usage: Counts
    deltas: list[Delta] = []
    end: End | None = None
    cached_is_known: bool = False
    unseen_seconds: float = 0
    stalled: bool = False
    audio_seconds: int = 0

    @classmethod
    def of(cls, usage: Usage, deltas: list[Delta], end: End | None = None) -> "Update":
        counts = Counts(usage.prompt, usage.completion, usage.cached, usage.reasoning, usage.live)
        return cls(
            counts,
            deltas,
            end,
            usage.cached_is_known,
            usage.unseen_seconds,
            usage.stalled,
            usage.audio_seconds,
        )

    def copy_to(self, usage: Usage) -> None:
        counts = msgspec.structs.astuple(self.usage)
        usage.prompt, usage.completion, usage.cached, usage.reasoning, usage.live = counts
        usage.cached_is_known = self.cached_is_known or bool(usage.cached)
        usage.unseen_seconds, usage.stalled = self.unseen_seconds, self.stalled
        usage.audio_seconds = self.audio_seconds

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"


decode_update = msgspec.json.Decoder(Update).decode

_DETAILS = frozenset({"room", "blames_output", "own_format"})
_FAULTS = {kind.__name__: kind for kind in (EngineBusyError, ModelMissingError)}
_REFUSALS = {kind.__name__: kind for kind in (ContextError, TemplateRefusedError, ToolsOffError)}
