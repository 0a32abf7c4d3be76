"""Slow work that must not hold the supervisor up."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_Result = TypeVar("_Result")


def in_a_thread(work: Callable[[], _Result]) -> Future[_Result]:
    """Runs `work` in a daemon thread. An executor's thread would delay the supervisor's exit."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
