"""What a web process or remote worker tells its supervisor, and how it is told to end.

SIGTERM asks for a drain: waiting requests are turned away, and running ones get the grace period.
If the RETIRE signal came first, a successor has taken over, and SIGTERM asks the process to finish
all its requests instead. A second SIGTERM then starts the drain.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

REPORT_VARIABLE = "LLM_SERVER_REPORT_FD"
LISTENER_VARIABLE = "LLM_SERVER_LISTENER_FD"
RETIRE = signal.SIGWINCH  # it goes to a whole process group, and gunicorn's master ignores this one


@contextmanager
def reporting_start() -> Iterator[None]:
    """Writes one line to the supervisor's pipe: the process group, and any cause of failure."""

    def report(failure: str) -> None:
        with suppress(KeyError, OSError):
            line = f"{os.getpgrp()} {' '.join(failure.split())[:500]}\n"
            os.write(int(os.environ[REPORT_VARIABLE]), line.encode(errors="replace"))

    try:
        yield
    except Exception as error:
        report(f"{type(error).__name__}: {error}")
        raise
    report("")


class StopRequests:
    """The signals that have asked this process to end."""

    def __init__(self, on_stop: Callable[[], None]) -> None:
        self._on_stop = on_stop
        self._stops = 0
        self._retires = False
        signal.signal(signal.SIGTERM, self._on_signal)
        if REPORT_VARIABLE in os.environ:  # else it could come from a terminal that was resized
            signal.signal(RETIRE, self._on_signal)

    def may_linger(self) -> bool:
        return self._retires and self._stops < 2

    def _on_signal(self, number: int, frame: object) -> None:
        if number == RETIRE:
            self._retires = True
        else:
            self._stops += 1
            self._on_stop()
