"""Bounds the processor time that one user's large bodies take from everybody's streams."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import gevent
from gevent.event import Event
from gevent.lock import Semaphore
from gevent.threadpool import ThreadPool

from llm_server.accounts.who import Who

# A sleep that is long enough for the event loop to poll its sockets, which sleep(0) may not do.
TURN_SECONDS = 0.0005
_PROCESSOR_SHARE = 0.2  # of one process, for the large bodies of one user
SMALL_BODY_BYTES = 32 * 1024
_USUAL_SECONDS = 0.015  # an agent's turn takes less, and its next one need not wait
LARGE_BODY_BYTES = 1_000_000
_DISTRUST_SECONDS = 3600
_THREADS = 3
_PAUSE_SECONDS_A_BYTE = 1e-9

T = TypeVar("T")


class ProcessorBudget:
    """Runs the work on large bodies in threads, and makes their senders take turns."""

    def __init__(self) -> None:
        self._trusted_from: dict[str, float] = {}
        self._rested_at: dict[str, float] = {}
        self._parsing: dict[str, Event | None] = {}  # the event is made when somebody waits
        self._threads = ThreadPool(_THREADS)
        self._large_bodies = Semaphore(_THREADS)

    @contextmanager
    def paced(self, who: Who, is_large: bool = False) -> Iterator[None]:
        """Parsing takes time from every stream of the process, and a refusal costs no quota.

        So a sender has one body parsed at a time, and rests after one that took long. While a body
        is parsed it takes several times its size, so few large ones are parsed at a time.
        """
        sender = who.sender
        while sender in self._parsing or self._rest_left(who) > 0:
            if sender in self._parsing:
                done = self._parsing[sender] = self._parsing[sender] or Event()
                done.wait()
            else:
                gevent.sleep(self._rest_left(who))
        self._parsing[sender], started = None, time.process_time()
        try:
            with self._large_bodies if is_large else nullcontext():
                started = time.process_time()  # without what others took meanwhile
                yield
        finally:
            for one, shares in who.bounds.items():
                self.rest(one, time.process_time() - started, shares * _PROCESSOR_SHARE)
            if awaited := self._parsing.pop(sender):
                awaited.set()

    def _rest_left(self, who: Who) -> float:
        return max(self._rested_at.get(one, 0) for one in who.bounds) - time.monotonic()

    def rest(self, user: str, seconds_taken: float, share: float = _PROCESSOR_SHARE) -> None:
        """Makes the user's next body wait, until what this one took is only `share` of the time."""
        if seconds_taken > _USUAL_SECONDS:
            now = time.monotonic()
            self._rested_at = {other: at for other, at in self._rested_at.items() if at > now}
            self._rested_at[user] = self._rested_at.get(user, now) + seconds_taken * (1 / share - 1)

    def compute(self, size: int, work: Callable[..., T], *arguments: object, user: str = "") -> T:
        """Work on a large body runs in a thread, which Python interrupts for the event loop.

        A thread adds half to the cost of an agent's turn. So it is left out for a `user` whose
        bodies have proved quick, and one that is slow ends that for an hour.
        """
        if size < SMALL_BODY_BYTES:
            return work(*arguments)

        def attempt() -> T | Exception:
            begun = time.thread_time()
            try:
                return work(*arguments)
            except Exception as error:  # else gevent would print it, and it may quote a prompt
                return error
            finally:
                self._note_speed(user, time.thread_time() - begun)

        started = time.monotonic()
        is_trusted = size < LARGE_BODY_BYTES and self._trusted_from.get(user, math.inf) < started
        result: T | Exception = attempt() if is_trusted else self._threads.apply(attempt)
        # Python cannot interrupt one long call into C, so the streams catch up before the next.
        gevent.sleep(min(size * _PAUSE_SECONDS_A_BYTE, time.monotonic() - started))
        if not isinstance(result, Exception):
            return result
        try:
            raise result
        finally:
            del result  # it would keep the parsed body alive, in a cycle with this frame

    def _note_speed(self, user: str, seconds: float) -> None:
        if user and seconds > 2 * _USUAL_SECONDS:
            self._trusted_from[user] = time.monotonic() + _DISTRUST_SECONDS
        elif user:  # not at once: the rest of the work on this body may still be slow
            self._trusted_from.setdefault(user, time.monotonic() + 1)
