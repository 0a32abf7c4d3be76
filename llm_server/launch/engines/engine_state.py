"""All that is known of a launched engine, as a reload hands it on."""

import time

import msgspec

from llm_server.config.settings import Document
from llm_server.gpus.gpu import Place
from llm_server.gpus.sizes import ModelSize
from llm_server.launch.children import ChildState
from llm_server.launch.engines.engine_ram import RamState
from llm_server.launch.engines.families import ModelTraits
from llm_server.launch.engines.lifecycle import Observed, Trouble, Wanted, phase_of
from llm_server.policy.launch_status import Phase

UNMEASURED_LOAD_SECONDS = 60.0


class Shortage(msgspec.Struct):
    """Memory that an engine was planned to have, and that another program held at its start."""

    missing: int
    words: str
    free_then: int | None = None  # once it was up


class EngineState(msgspec.Struct):
    """One launched engine. Times are by the monotonic clock."""

    name: str
    document: Document  # its entry of `engines:`, with its address and the `launch` that it runs
    adapters: list[str]  # the sources of those that its flags allow for
    child: ChildState

    # What is wanted of it, and why.
    wanted: Wanted = Wanted.RUNNING
    wanted_changed_at: float = 0
    has_turn: bool = True  # else it sleeps until requests wait for it
    wanted_since: float | None = None  # while they do
    replaced: bool = False  # by a successor, or by nothing
    restart_seen: str | None = None
    restarting: bool = False  # the operator's restart is not over
    fallback: "EngineState | None" = None  # what comes back if this one does not start

    # What is observed.
    has_answered: bool = False  # its present process
    up_since: float = 0
    up_at: float = 0  # the last time that it was known to be well
    busy_at: float = 0
    load_seconds: float = UNMEASURED_LOAD_SECONDS
    known_down: bool = True  # no report about an earlier process is left
    trouble: Trouble = Trouble.NONE
    failure: str = ""  # the latest trouble's cause and remedy
    failed_at: float = 0

    # Its cards. These are None where the cards are not known.
    size: ModelSize | None = None
    home: Place | None = None  # while no card is lent
    place: Place | None = None  # of its present or next process
    shortage: Shortage | None = None
    short_since: float | None = None  # of its card, while it is about to start

    # Of a vLLM.
    command: list[str] = []  # without the flags that each start gets anew. Empty until planned
    env: dict[str, str] = {}  # likewise
    model: ModelTraits = ModelTraits()
    on_cpu: bool = False
    guesses: dict[str, list[str]] = {}  # those that its command has; see guesses.py
    given_up: dict[str, str] = {}  # those that it goes without, each with the failure to blame
    has_served_with: list[str] = []  # guesses, which a failed start is then never blamed on
    last_failed_start: str = ""  # its cause, unless the command has changed since
    most_sequences: int | None = None  # as it asked for, when a start failed
    ram: RamState = msgspec.field(default_factory=RamState)

    @property
    def observed(self) -> Observed:
        if not self.child.pid:
            return Observed.ABSENT
        if self.child.kill_at is not None:
            return Observed.ENDING
        return Observed.SERVING if self.has_answered else Observed.STARTING

    @property
    def phase(self) -> Phase:
        return phase_of(self.wanted, self.observed, self.trouble)

    @property
    def is_reduced(self) -> bool:
        """Whether it has less memory than while no card is lent, and no other program holds any."""
        usual, now = (len(one.gpus) * one.memory if one else 0 for one in (self.home, self.place))
        return bool(self.shortage) or 0 < now < usual

    def fail(self, cause: str, trouble: Trouble | None = None) -> None:
        """Without `trouble`, it is only told of, and the engine is no worse for it."""
        self.failure, self.failed_at = cause, time.monotonic()
        self.trouble = trouble or self.trouble
