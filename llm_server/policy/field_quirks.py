"""Fields, and values of fields, that an engine refuses, and what is sent in their place. No I/O.

They are learnt as the quirks of quirks.py are: from a refusal that a change has mended.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from llm_server.policy.changes import Changes
from llm_server.protocol.job import Job

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_EFFORT = "reasoning_effort"
# A worker adds these to the body. It renames the first, and enforces the second itself.
_ADDED_LATER = ("max_tokens", "stop")
# Without one of these, the model still answers the same question.
_DROPPABLE = (
    *(_EFFORT, "chat_template_kwargs", "thinking_token_budget", "parallel_tool_calls"),
    *("temperature", "top_p", "frequency_penalty", "presence_penalty", "seed", "logit_bias"),
)
_WHOLE_FIELD = re.compile(
    r"(?i)unsupported (parameter|value)|unrecognized request arg|unknown (name|parameter|field)"
    r"|is (not supported|unsupported|not enabled)|extra inputs|is not configured"
)
_OTHER_NAMES = {"chat_template_kwargs": "chat_template(_kwargs)?"}  # Mistral's tokenizer's word


class FieldQuirk(NamedTuple):
    """One field that an engine refuses, or one value of it."""

    field: str
    value: str = ""  # empty if it refuses them all
    instead: str = ""  # empty if the field is left out
    beside: str = ""  # a field without which it refuses nothing

    def __str__(self) -> str:
        return ":".join(self if self.beside else self[:-1])

    def applied(self, job: Job) -> Job | None:
        """The job with this change, or None if it needs none."""
        if self.field in _ADDED_LATER:
            is_sent = self.field == "max_tokens" or bool(job.stops)
            if not is_sent or self.field in job.withheld:
                return None
            return replace(job, withheld=(*job.withheld, self.field))
        fields = job.read(self.field, self.beside)
        given = fields.get(self.field, "")
        if given == self.instead or self.value not in ("", given):
            return None
        if self.beside and not fields.get(self.beside):
            return None
        return job.edited(**{self.field: self.instead or None})

    def report(self, changes: Changes) -> None:
        if self.field in _ADDED_LATER:
            how = (
                "sent as max_completion_tokens" if self.field == "max_tokens" else "enforced by us"
            )
            changes.note(self.field, f"{how}: this model's engine refuses it")
        elif self.instead:
            refused = f"{self.value or 'others'}{self.beside and f' beside {self.beside}'}"
            changes.change(self.field, f"sent as {self.instead}: this model refuses {refused}")
        else:
            changes.change(self.field, "dropped: this model's engine refuses it")


def with_known_changes(job: Job, known: Iterable[str], changes: Changes) -> Job:
    """`known` are an engine's quirks, of either kind, as they are stored."""
    quirks = sorted(FieldQuirk(*entry.split(":")) for entry in known if ":" in entry)
    for quirk in quirks if job.operation.generates else ():
        if changed := quirk.applied(job):
            quirk.report(changes)
            job = changed
    return job


def is_about_effort(refusal: str) -> bool:
    return bool(re.search(r"(?i)reasoning.?effort|thinking.?level", refusal))


def remedies(refusal: str, job: Job, tried: Collection[object]) -> Iterator[FieldQuirk]:
    """The changes that this refusal suggests, the most likely first."""
    if is_about_effort(refusal):
        yield from (one for one in _for_effort(refusal, job) if one not in tried)
    if _WHOLE_FIELD.search(refusal):
        for field in (*_ADDED_LATER, *_DROPPABLE):
            is_named = re.search(rf"\b{_OTHER_NAMES.get(field, field)}\b", refusal)
            if is_named and field != _EFFORT and FieldQuirk(field) not in tried:
                yield FieldQuirk(field)


def _for_effort(refusal: str, job: Job) -> Iterator[FieldQuirk]:
    """Some models refuse to reason only beside tools, and then even at their default effort."""
    given = job.read(_EFFORT, "tools")
    beside = "tools" if given.get("tools") and "tool" in refusal.lower() else ""
    if effort := given.get(_EFFORT):
        yield from (one._replace(beside=beside) for one in _other_efforts(effort, refusal))
    elif beside:
        yield FieldQuirk(_EFFORT, "", "none", beside)


def _other_efforts(effort: str, refusal: str) -> Iterator[FieldQuirk]:
    """The nearest first, and of two that are as near, the higher. At last, none at all."""
    others = [one for one in EFFORTS if one != effort]
    others = [one for one in others if re.search(rf"\b{one}\b", refusal)] or others
    place = EFFORTS.index(effort)
    others.sort(key=lambda one: (abs(EFFORTS.index(one) - place), -EFFORTS.index(one)))
    return (FieldQuirk(_EFFORT, effort, instead) for instead in (*others, ""))
