"""Cuts a list of prompts, or of embedding inputs, into the slices that its grants allow."""

from collections.abc import Sequence
from dataclasses import replace

from llm_server.protocol.job import Job


class Slices:
    """What is left of one request's prompts. A single prompt is a list of one."""

    def __init__(self, job: Job, sizes: Sequence[int]) -> None:
        self.job = job
        self.done = 0
        self._sizes = sizes
        self._items: Sequence[object] = ()

    @property
    def parts(self) -> int:
        """The most that the next slice may hold."""
        return min(self.job.prompts - self.done, self.job.prompts_at_once)

    @property
    def size(self) -> int:
        """The largest prompt among them."""
        return max(self._sizes[self.done : self.done + self.parts], default=0)

    def next(self, parts: int) -> Job:
        job, name = self.job, self.job.operation.input_field
        if parts >= job.prompts or not job.operation.uses_model:
            return job
        if not self._items:  # the body is split once, however many slices follow
            self._items = job.items_of(name)
            job = self.job = job.edited(**{name: None})
        chosen = slice(self.done, self.done + parts)
        items = self._items[chosen]
        share = sum(self._sizes[chosen]) / (sum(self._sizes) or 1)
        return replace(
            job.edited(**{name: items}),
            prompts=len(items),
            prompt_estimate=round(job.prompt_estimate * share),
            echoed=job.echoed and job.echoed[chosen],
        )
