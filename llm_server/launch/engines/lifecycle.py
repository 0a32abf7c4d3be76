"""A launched engine's life: what is wanted of it, what is observed, and what follows. No I/O.

engine_set.py works out what is wanted, and engine.py observes the process. The one step that brings
the two together is `next_step`, and the phase that others see is `phase_of`. Neither is stored.
"""

from enum import StrEnum, auto

from llm_server.policy.launch_status import Phase


class Wanted(StrEnum):
    """What the config, the operator, the planner and the waiting requests want of an engine."""

    RUNNING = auto()
    MOVED = auto()  # running, but with other cards or memory than its process has
    ASLEEP = auto()  # no process until its turn. Requests wait for that
    STOPPED = auto()  # no process: the operator says so, or has lent its card. Requests are refused
    HANDING_OVER = auto()  # as it is, until its successor takes requests
    GONE = auto()  # it is removed from the config, or its successor takes requests


class Observed(StrEnum):
    """What an engine's process is doing."""

    ABSENT = auto()
    STARTING = auto()
    SERVING = auto()  # it has passed a health check
    ENDING = auto()  # it has been asked to


class Trouble(StrEnum):
    """What has gone wrong with an engine, and is not over."""

    NONE = auto()
    CRASHED = auto()  # it ended by itself, and has not been well for long since
    NO_MEMORY = auto()  # another program holds its card, so it is not started
    START_FAILED = auto()  # it is tried again, with growing pauses
    HOPELESS = auto()  # likewise, but the cause is known, and trying again will not help
    NO_PLACE = auto()  # the planner can fit it on no card

    @property
    def is_failure(self) -> bool:
        return self in (Trouble.START_FAILED, Trouble.HOPELESS, Trouble.NO_PLACE)


class Step(StrEnum):
    """What to do with an engine."""

    NONE = auto()
    START = auto()
    STOP = auto()
    FORGET = auto()


def next_step(wanted: Wanted, observed: Observed, has_work: bool) -> Step:
    """`has_work` says that it runs requests, and that there is time to let them finish."""
    if observed is Observed.ABSENT:
        return {Wanted.RUNNING: Step.START, Wanted.GONE: Step.FORGET}.get(wanted, Step.NONE)
    if wanted in (Wanted.RUNNING, Wanted.HANDING_OVER) or observed is Observed.ENDING:
        return Step.NONE
    return Step.NONE if observed is Observed.SERVING and has_work else Step.STOP


def phase_of(wanted: Wanted, observed: Observed, trouble: Trouble) -> Phase:
    if wanted is Wanted.GONE:
        return Phase.LEAVING
    if wanted is Wanted.STOPPED:
        return Phase.STOPPED if observed is Observed.ABSENT else Phase.STOPPING
    if observed is Observed.SERVING:
        return Phase.YIELDING if wanted in (Wanted.MOVED, Wanted.ASLEEP) else Phase.UP
    if trouble.is_failure:
        return Phase.FAILED
    if trouble is Trouble.NO_MEMORY:
        return Phase.WAITING
    if wanted is Wanted.ASLEEP:
        return Phase.ASLEEP
    # Until its process has ended, workers may still see it as up, and must not send it requests.
    return Phase.YIELDING if observed is Observed.ENDING else Phase.LOADING
