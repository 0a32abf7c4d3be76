"""Every second try of a request is decided here. No I/O."""

import re
from dataclasses import dataclass, replace

from llm_server.engines.control import EngineBusyError, EngineFaultError
from llm_server.engines.refusals import (
    ContextError,
    ModelMissingError,
    TemplateRefusedError,
    ToolsOffError,
)
from llm_server.policy import field_quirks, quirks
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.field_quirks import FieldQuirk
from llm_server.policy.formats import PLAIN, as_completion
from llm_server.policy.model import Abilities, Model
from llm_server.policy.quirks import Quirk
from llm_server.policy.truncation import without_oldest
from llm_server.protocol.errors import ApiError
from llm_server.protocol.job import Job, Operation

MAX_REMEDIES = 16  # for one call
BUSY_PAUSE_SECONDS = 0.5
UNREACHED_PAUSE_SECONDS = 0.25  # a dead worker stays listed until its lease ends

_IMAGE_LIMIT = re.compile(r"At most (\d{1,6}) image")
_ADDRESS = re.compile(r"0x[0-9a-f]+")  # differs from one refusal to the next
_NAMED_BY = {
    Quirk.NO_IMAGES: re.compile(
        r"not a multimodal|At most 0 image|image input is not supported"
        r"|not support (images?|vision)"
    ),
    Quirk.NO_SYSTEM: re.compile(r"(?i)system (role|messages?|prompts?) (is |are )?not supported"),
}


def lacking(error: Exception) -> Quirk | None:
    """The ability that an engine lacks, by this refusal."""
    if isinstance(error, ToolsOffError):
        return Quirk.NO_TOOLS
    is_blind = type(error) is ApiError and _NAMED_BY[Quirk.NO_IMAGES].search(error.message)
    return Quirk.NO_IMAGES if is_blind else None


def engines_to_avoid(error: Exception, model: Model, engine: EngineCard) -> list[str]:
    """After a refusal that another of the model's engines may not make: those that would make it.

    It is empty if no engine would be left, or if the refusal is of another kind.
    """
    if isinstance(error, ContextError):
        too_small = model.context_of(engine) or 0
        alike = [one for one in model.engines if 0 < (model.context_of(one) or 0) <= too_small]
    elif lacking(error) or engine.run_by:  # a member's computer may fail it for any reason
        alike = []
    else:
        return []
    avoided = [engine.id, *(one.id for one in alike)]
    is_any_left = any(one.serving or not one.optional for one in model.without(avoided).engines)
    return avoided if is_any_left else []


@dataclass(frozen=True, slots=True)
class Retry:
    """What to do after a failed call: run `job` on the same slots, or else go back in line."""

    job: Job | None = None
    pause_seconds: float = 0


class Retries:
    """The second tries that one request has left."""

    def __init__(self, abilities: Abilities, new_images: int = 0) -> None:
        self._abilities = abilities
        self._new_images = new_images
        self._most_images = 0  # as the engine's refusal says
        self._tried: set[Quirk | FieldQuirk] = set()
        self._trial: tuple[Job, str] | None = None  # the job before the last guess, and its refusal
        self.quirks: list[Quirk | FieldQuirk] = []  # what the job has been changed for
        self.has_truncated = False
        self._remedies = 0
        self._failed_before = False

    def start_over(self) -> None:
        """After a return to the line, the job is made anew."""
        self._remedies, self._trial = 0, None
        self._tried.clear()
        self.quirks.clear()

    def after(self, error: Exception, job: Job) -> Retry | None:
        """Decides how to retry after a failed call. Returns None if the error is final.

        Call it only while none of the call's output has been sent to the client.
        """
        if self._remedies < MAX_REMEDIES and (changed := self._remedy(error, job)):
            self._remedies += 1
            return Retry(changed)
        if not isinstance(error, EngineFaultError):
            return None
        if not error.reached:  # no work was lost, so only the wait limit ends these tries
            busy = isinstance(error, EngineBusyError)
            return Retry(pause_seconds=BUSY_PAUSE_SECONDS if busy else UNREACHED_PAUSE_SECONDS)
        if self._failed_before:
            return None
        self._failed_before = True
        return Retry()

    def _remedy(self, error: Exception, job: Job) -> Job | None:
        """The job, changed so that the engine may take it."""
        if isinstance(error, TemplateRefusedError) and not job.as_chat:
            job = self._adapted(Quirk.NO_IMAGES, job) or job
            return as_completion(job, error.own_format or PLAIN, self._abilities)
        if isinstance(error, ContextError):
            may_shorten = not job.exact_within and not job.fills_context
            return (may_shorten and _shortened(job, error)) or self._truncated(job)
        if isinstance(error, ModelMissingError) and job.adapter:
            return replace(job, reload_adapter=True)
        if type(error) is ApiError and error.status == 400:
            return self._guess(error.message, job)
        return None

    def _truncated(self, job: Job) -> Job | None:
        messages = job.read("messages").get("messages") if job.truncation_step else None
        if not messages or not (kept := without_oldest(messages, 1, job.truncation_step)):
            return None
        self.has_truncated = True
        return job.edited(messages=kept)

    def _guess(self, refusal: str, job: Job) -> Job | None:
        """Returns the job with the next change that might avoid this refusal, or None.

        Each chat template words its refusals differently. So unless the message names the problem,
        the changes that could help are tried one after another.
        """
        limit = _IMAGE_LIMIT.search(refusal)
        self._most_images = int(limit[1]) if limit else 0
        refusal = _ADDRESS.sub("", refusal)
        if (
            self._trial
            and self.quirks
            and self._has_failed(self.quirks[-1], self._trial[1], refusal)
        ):
            job, refusal = self._trial
            self.quirks.pop()
        self._trial = None
        for field_quirk in field_quirks.remedies(refusal, job, self._tried):
            self._tried.add(field_quirk)
            if changed := field_quirk.applied(job):
                self.quirks.append(field_quirk)
                self._trial = job, refusal
                return changed
        named = [quirk for quirk, words in _NAMED_BY.items() if words.search(refusal)]
        about_images = "image" in refusal.lower()  # says nothing of how system messages are taken
        guesses = [Quirk.OLD_IMAGES] if about_images else [Quirk.ONE_SYSTEM, Quirk.OLD_IMAGES]
        for quirk in named or guesses:
            if quirk not in self._tried and (changed := self._adapted(quirk, job)):
                self._trial = job, refusal
                return changed
        return None

    @staticmethod
    def _has_failed(guess: Quirk | FieldQuirk, before: str, after: str) -> bool:
        """Whether a guess made no difference, or the value that it tried is refused too."""
        tried_a_value = isinstance(guess, FieldQuirk) and bool(guess.instead)
        return before == after or (tried_a_value and field_quirks.is_about_effort(after))

    def _adapted(self, quirk: Quirk, job: Job) -> Job | None:
        self._tried.add(quirk)
        if not (
            changed := quirks.adapt(
                quirk, job.read("messages"), self._new_images, self._most_images
            )
        ):
            return None
        self.quirks.append(quirk)
        return job.edited(**changed)


def _shortened(job: Job, error: ContextError) -> Job | None:
    """Returns the job with an output limit that fits the context, or None if there is none.

    Some engines refuse a limit that does not fit beside the prompt, rather than lowering it.
    """
    if error.room is None:
        # A chat with no limit gets all that fits, which is less than the limit that was refused.
        unbounded = error.blames_output and job.operation is Operation.CHAT
        return replace(job, fills_context=True, min_tokens=0) if unbounded else None
    if not 0 < error.room < job.max_tokens:
        return None
    return replace(job, max_tokens=error.room, min_tokens=min(job.min_tokens, error.room))
