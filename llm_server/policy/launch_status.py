"""What a supervisor says about an engine that it launches."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

import msgspec

PACER, RAM_CACHE = "the pacer", "the cache in RAM"  # as `given_up` names them


class Phase(StrEnum):
    """Where a launched engine is in its life."""

    LOADING = "loading"  # or about to, once the GPU is free. Requests wait
    UP = "up"
    YIELDING = "yielding"  # it finishes what runs, and then gives up the GPU
    ASLEEP = "asleep"  # not running, until a request wakes it
    LEAVING = "leaving"  # replaced or removed. It finishes what it has, and takes no more
    FAILED = "failed"  # its last start did. Requests are refused
    WAITING = "waiting"  # for memory that another program holds. Requests are refused
    STOPPING = "stopping"  # by the operator, or for a loan. It finishes what it has
    STOPPED = "stopped"


class Absence(msgspec.Struct, frozen=True):
    """A time for which an engine is away, or will be. Times are seconds since 1970."""

    start: float
    end: float | None  # None: until further notice
    message: str = ""  # the operator's, for members


class LaunchStatus(msgspec.Struct, frozen=True):
    """A launched engine's phase, and what the operator should know about it."""

    phase: Phase
    models: Sequence[str]  # the names that it should have, before it has said so itself
    load_seconds: float
    swap_group: str | None = None
    on_demand: bool = False
    gpus: Sequence[int] = ()  # where it runs, or would; empty if that is not known
    gpu_memory: int = 0  # in bytes, on each
    token_bytes: int = 0  # of cache, for each token of a long conversation; 0 if not known
    short_of_memory: str = ""  # why it has less than that, if it has
    # Set while it has less memory than usual, for that reason or for a loan: the most context that
    # it would take, if memory allowed.
    wanted_context: int | None = None
    lent: Absence | None = None  # the present or next loan for which it has no card
    needs_swap: bool = False  # to serve, it would have to take the GPU from another
    pending: Sequence[str] = ()  # the changed settings that a restart would apply
    next_models: Sequence[str] = ()  # the names that it would have after that restart
    restarting: bool = False
    crashed: bool = False  # it ended by itself, and is not well again yet
    failure: str = ""  # the latest one's cause and remedy
    given_up: Mapping[str, str] = {}  # what it was started again without, and after which failure
    most_sequences: int | None = None  # that it may run at a time, if we had to lower that
    ram_unchecked: bool = False  # it takes no requests until its cache in RAM has passed a check
    ram_off_because: str = ""  # why it has none, though its config asks for one
    # What its model's files and its flags say. None or 0 where that is not known.
    task: str | None = None
    model_type: str | None = None
    tools: bool | None = None
    reasoning: bool | None = None
    images: bool | None = None
    image_pixels: int | None = None  # larger images are scaled down to this
    window: int = 0  # the tokens that its sliding-window layers look back
    window_layers: float = 0  # how many of those it has for each layer that sees all
