"""A launched engine's life, as one table. No I/O.

An engine is always in one phase (policy/launch_status.py describes them). engine.py and
engine_set.py notice events, and nothing but this table changes the phase.

An engine is *on demand* if it is in a swap group: it starts only when requests want it. One with
`unload_after_seconds` starts at once, but its turn ends when it has been idle for that long.
"""

from enum import Enum, auto

from llm_server.policy.launch_status import Phase

LOADING, UP, YIELDING = Phase.LOADING, Phase.UP, Phase.YIELDING
ASLEEP, LEAVING, FAILED = Phase.ASLEEP, Phase.LEAVING, Phase.FAILED

SERVES = (UP, YIELDING)
HAS_GPU = (LOADING, UP, YIELDING)


class Event(Enum):
    """Something that has happened to a launched engine."""

    WANTED = auto()  # it is to run, and the GPU is its own
    ANSWERED = auto()  # its process has passed its first health check
    START_FAILED = auto()  # its process ended before that, or could not be run
    DIED = auto()  # its process ended after that
    DIED_ON_DEMAND = auto()  # likewise, and it starts again only when a request wants it
    PAUSE_ENDED = auto()  # it is on demand, and may try again after a failed start
    TURN_ENDED = auto()  # it is to give up the GPU
    TURN_RESUMED = auto()  # it may keep the GPU after all
    EMPTIED = auto()  # it is to give up the GPU, and runs no request, so it is stopped
    SUCCEEDED = auto()  # it is removed from the config, or its successor takes requests
    EDIT_FAILED = auto()  # it was a successor and did not start. Requests wait for the old one
    BROUGHT_BACK = auto()  # it is that old one


TRANSITIONS: dict[Phase, dict[Event, Phase]] = {
    LOADING: {
        Event.ANSWERED: UP,
        Event.START_FAILED: FAILED,
        Event.EMPTIED: ASLEEP,
        Event.SUCCEEDED: LEAVING,
    },
    UP: {
        Event.DIED: LOADING,
        Event.DIED_ON_DEMAND: ASLEEP,
        Event.TURN_ENDED: YIELDING,
        Event.SUCCEEDED: LEAVING,
    },
    YIELDING: {
        Event.DIED: LOADING,
        Event.DIED_ON_DEMAND: ASLEEP,
        Event.TURN_RESUMED: UP,
        Event.EMPTIED: ASLEEP,
        Event.SUCCEEDED: LEAVING,
    },
    ASLEEP: {
        Event.WANTED: LOADING,
        Event.SUCCEEDED: LEAVING,
    },
    FAILED: {  # it is tried again, with growing pauses
        Event.ANSWERED: UP,
        Event.PAUSE_ENDED: ASLEEP,
        Event.EDIT_FAILED: LOADING,
        Event.SUCCEEDED: LEAVING,
    },
    LEAVING: {
        Event.BROUGHT_BACK: LOADING,
    },
}


def first_phase(on_demand: bool) -> Phase:
    return ASLEEP if on_demand else LOADING


def after(phase: Phase, event: Event) -> Phase:
    """An event that a phase does not list leaves the engine in that phase."""
    return TRANSITIONS[phase].get(event, phase)
