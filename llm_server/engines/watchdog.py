"""Decides when an engine's silence is a hang.

A call is silent while it waits in the engine's own queue, while its prompt is read, while a parser
holds its text back, and for the whole of a plain reply. So silence alone proves nothing: after the
engine's timeout, the question is whether the engine as a whole still makes progress.
"""

import time
from enum import Enum, auto
from typing import Protocol

import gevent

from llm_server.config.engine_settings import EngineSettings
from llm_server.engines.control import EngineFaultError
from llm_server.protocol.job import Job

SLOWEST_SECONDS_PER_TOKEN = 1.0
LONGEST_QUEUE_SECONDS = 3600  # in an engine that works on others; by then the connection is dead


class Activity(Enum):
    """What a look at a quiet engine found."""

    BUSY = auto()  # its own counters move
    ANSWERS = auto()  # they do not, or it has none, but it made a token when asked
    IDLE = auto()  # it made a token when asked, and says that it holds no request
    HUNG = auto()


class WatchedEngine(Protocol):
    """What a watchdog needs of an engine. engines/base.py describes each."""

    settings: EngineSettings
    progress_at: float
    queued_at: float

    @property
    def reports_progress(self) -> bool: ...

    def longest_rest(self, job: Job) -> float: ...

    def start_examining(self) -> "gevent.Greenlet[..., Activity]": ...


class Watchdog:
    """Watches one call. `check` never blocks, so the reply is read while the engine is examined."""

    __slots__ = ("_allowance", "_engine", "_examination", "_heard_at", "_patience", "_steady")

    def __init__(self, engine: WatchedEngine, job: Job) -> None:
        self._engine = engine
        self._patience = engine.settings.first_token_timeout_seconds
        self._allowance = job.max_tokens * SLOWEST_SECONDS_PER_TOKEN + job.audio_seconds
        # A plain reply is silent through all of its rests.
        self._allowance += engine.longest_rest(job) * (1 if job.stream else max(job.max_tokens, 1))
        self._heard_at = time.monotonic()
        self._steady = False
        self._examination: gevent.Greenlet[..., Activity] | None = None

    def heard(self, steady: bool) -> None:
        """Notes that a chunk arrived. `steady` means that the engine sends one at every step."""
        self._heard_at = time.monotonic()
        self._patience = self._engine.settings.between_tokens_timeout_seconds
        self._steady, self._examination = steady, None

    def check(self) -> None:
        now, engine = time.monotonic(), self._engine
        if now - self._heard_at <= self._patience:
            return
        # Where nothing shows that this call is being worked on, a slow engine's time bounds it.
        overdue = now - self._heard_at > self._patience + self._allowance
        dropped = self._steady and engine.queued_at < self._heard_at  # begun, and not preempted
        lost = overdue and (dropped or not engine.reports_progress)
        lost = (
            lost or now - self._heard_at > self._patience + self._allowance + LONGEST_QUEUE_SECONDS
        )
        if self._examination is None:
            if now - engine.progress_at > self._patience:
                self._examination = engine.start_examining()
        elif self._examination.ready():
            found, self._examination = self._examination.get(), None
            lost = lost or found in (Activity.HUNG, Activity.IDLE)
            lost = lost or (found is Activity.ANSWERS and (overdue or self._steady))
        if lost:
            raise EngineFaultError("The engine stopped sending tokens.", timed_out=True)
