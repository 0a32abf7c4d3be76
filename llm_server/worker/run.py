"""Makes one call to one engine. Whether a failed call is tried again is not decided here."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import requests

from llm_server.engines.base import Engine
from llm_server.engines.control import (
    Cancellation,
    ClientGoneError,
    EngineFaultError,
    Events,
    while_ticking,
)
from llm_server.engines.model_files import own_prompt_format
from llm_server.engines.refusals import TemplateRefusedError
from llm_server.engines.tokenizer import count_tokens
from llm_server.engines.vllm import VllmEngine
from llm_server.policy.formats import PLAIN, as_completion
from llm_server.protocol.events import Json, Usage
from llm_server.protocol.job import Job
from llm_server.store.adapters import LoadedAdapters
from llm_server.worker.adapters import ensure_loaded
from llm_server.worker.choice_tracker import ChoiceTracker
from llm_server.worker.context_fit import check_fit, check_fit_first

NORMAL_GAP_SECONDS = 2.0  # a stream that is silent for longer may be holding text back
PARTING_CHECK_SECONDS = 1.0


class JobRun:
    """One call: prepares the engine, shapes its deltas, and keeps `usage` current."""

    def __init__(
        self,
        engine: Engine,
        adapters: LoadedAdapters,
        usage: Usage,
        cancellation: Cancellation,
        on_failure: Callable[[Exception, float], None] | None = None,  # and when the call began
    ) -> None:
        self._engine = engine
        self._adapters = adapters
        self._usage = usage
        self._cancellation = cancellation
        self._on_failure = on_failure
        self._own_format: Json | None = None

    def events(self, job: Job) -> Events:
        engine, usage, totals = self._engine, self._usage, Usage()
        started, heard_at = time.monotonic(), None
        try:
            if job.adapter:
                yield from self._load_adapter(job, job.adapter)
            unrendered = job.operation.takes_messages and not job.as_chat
            if unrendered and (job.adapter or not engine.abilities.chat):
                job = yield from while_ticking(partial(self._rendered, job), self._cancellation)
            most = 0 if "stop" in job.withheld else engine.abilities.max_stops
            own_stops = job.stops[most:] if engine.abilities.cuts_at_stops else job.stops
            tracker = ChoiceTracker(job, own_stops, 0, usage)
            if job.exact_within:
                yield from check_fit_first(engine, job, self._cancellation)
            # To stop the engine at a stop that it does not know, we have to see its tokens.
            sent = replace(job, stops=job.stops[:most], stream=True) if own_stops else job
            usage.live = sent.stream and engine.abilities.streams
            with closing(engine.run(sent, totals, self._cancellation)) as events:
                for deltas in events:
                    shaped = deltas and tracker.shape(deltas)
                    if deltas and job.exact_within and job.prompts == 1 and not heard_at:
                        check_fit(job, totals.prompt or usage.prompt)
                    yield shaped
                    heard_at = time.monotonic() if deltas else heard_at
                    if tracker.cut_short and not tracker.unfinished:
                        break
            if tracker.unfinished:
                raise EngineFaultError("The engine's reply ended early.")
        except TemplateRefusedError as refusal:
            refusal.own_format = self._own_format
            raise
        except (EngineFaultError, ClientGoneError) as failure:
            if self._on_failure:
                self._on_failure(failure, started)
            if isinstance(failure, ClientGoneError):
                self._note_unseen_work(job, started, heard_at)
            raise
        self._take_totals(job, totals, tracker.cut_short)

    def _load_adapter(self, job: Job, source: str) -> Events:
        engine = self._engine
        if isinstance(engine, VllmEngine):
            yield from while_ticking(
                lambda: ensure_loaded(
                    engine, self._adapters, job.model, source, job.reload_adapter
                ),
                self._cancellation,
            )

    def _rendered(self, job: Job) -> Job:
        """Returns the job with a chat template that the engine would not apply by itself.

        That is an adapter's own template, or the model's if the engine has no chat route. The
        template is sent with the job if the engine accepts one, and is otherwise rendered here.
        """
        engine, abilities = self._engine, self._engine.abilities
        if job.read("prompt"):  # a count of a plain prompt
            return job
        try:
            own = own_prompt_format(job.adapter) if job.adapter else engine.prompt_format(job)
            self._own_format = own
            if own and abilities.takes("chat_template"):
                return job.edited(chat_template=own["template"])
            if own or not abilities.chat:
                return as_completion(job, own or PLAIN, abilities, engine.adds_start_token(job))
        except requests.RequestException:
            raise EngineFaultError("The engine cannot be reached.", reached=False) from None
        return job

    def _note_unseen_work(self, job: Job, started: float, heard_at: float | None) -> None:
        """Estimates how long the engine generated unseen tokens for a client that has left.

        The result goes in `usage.unseen_seconds`, which is billed by time. Only time in which the
        engine was making progress counts.
        """
        engine, usage, now = self._engine, self._usage, time.monotonic()
        rest = engine.longest_rest(job)
        if heard_at and now - heard_at < NORMAL_GAP_SECONDS + rest:
            return
        if heard_at and rest and engine.queued_at > heard_at:  # the pacer may have preempted it
            return
        working = engine.progress_at > max(started, now - NORMAL_GAP_SECONDS)
        working = working or engine.makes_tokens(PARTING_CHECK_SECONDS)
        until = now if working else engine.progress_at
        usage.stalled = until <= started
        if heard_at or not usage.live:  # a stream that has not begun has made nothing yet
            usage.unseen_seconds = max(0, until - (heard_at + rest if heard_at else started))

    def _take_totals(self, job: Job, totals: Usage, cut_short: bool) -> None:
        usage = self._usage
        usage.prompt = totals.prompt or usage.prompt or self._uncounted_prompt(job)
        if totals.completion and not cut_short:
            usage.completion = totals.completion
        usage.cached, usage.cached_is_known = totals.cached, totals.cached_is_known
        usage.reasoning, usage.audio_seconds = totals.reasoning, totals.audio_seconds

    def _uncounted_prompt(self, job: Job) -> int:
        """Counts or estimates the prompt's tokens when the engine gave no count.

        Most engines report counts only at the end of a reply, which we never see if we end the
        reply at a stop string ourselves.
        """
        prompt = job.read("prompt").get("prompt") if job.tokenizer else None
        if job.tokenizer and isinstance(prompt, str):
            return count_tokens(job.tokenizer, prompt, self._cancellation)
        return job.prompt_estimate
