"""How a running job ends early: its engine fails, or it is cancelled."""

from collections.abc import Callable, Generator
from typing import TypeVar

import gevent

from llm_server.protocol.events import Delta

TICK_SECONDS = 1.0

# An empty list is a tick: nothing came, and the reader may attend to other things.
Events = Generator[list[Delta], None, None]
T = TypeVar("T")


class EngineFaultError(Exception):
    """The engine failed, and the request was not to blame. Its text is safe to show."""

    def __init__(self, cause: str, reached: bool = True, timed_out: bool = False) -> None:
        super().__init__(cause)
        self.reached = reached
        self.timed_out = timed_out
        self.engine_is_well = False  # it passed a health check right after


class EngineBusyError(EngineFaultError):
    """The engine has no room for the request now, and asks us to come back."""

    def __init__(self) -> None:
        super().__init__("The engine is busy.", reached=False)


class OutOfFilesError(EngineBusyError):
    """This process can open no more connections. That says nothing about the engine."""


def raise_if_out_of_files(error: Exception) -> None:
    """Libraries wrap the system's error in their own, so it is found by its words."""
    if "Too many open files" in str(error):
        raise OutOfFilesError from None


class ClientGoneError(Exception):
    """The client closed its connection before its reply was complete."""


class StoppedError(Exception):
    """The queue has put a request of the idle lane back in line, to make room for another."""


class Cancellation:
    """Interrupts a job between its steps, so that no greenlet is killed inside a Redis call."""

    __slots__ = ("interrupt", "reason")

    def __init__(self) -> None:
        self.reason: Exception | None = None
        self.interrupt: Callable[[], object] | None = None  # ends the present wait; never blocks

    def cancel(self, reason: Exception) -> None:
        if self.reason is None or isinstance(self.reason, StoppedError):
            self.reason = reason
            if self.interrupt:
                self.interrupt()

    def resume(self) -> None:
        """Clears a StoppedError, which ends only the present call. Any other reason stays."""
        if isinstance(self.reason, StoppedError):
            self.reason = None

    def check(self) -> None:
        if self.reason:
            raise self.reason


def while_ticking(
    work: Callable[[], T], cancellation: Cancellation
) -> Generator[list[Delta], None, T]:
    """Runs `work` in its own greenlet, yields ticks until it ends, and returns its result.

    If the job is cancelled, the work still runs to its end, since other jobs may need it.
    """

    def attempt() -> T | Exception:
        try:
            return work()
        except Exception as error:
            return error

    task = gevent.spawn(attempt)
    task.join(0.2)
    while not task.ready():
        cancellation.check()
        yield []
        task.join(0.2)
    result: T | Exception = task.get()
    if isinstance(result, Exception):
        raise result
    return result
