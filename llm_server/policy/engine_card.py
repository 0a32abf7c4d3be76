"""What all processes know of an engine. Its workers publish it, through store/registry.py."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llm_server.policy.costs import Prices
from llm_server.policy.launch_status import PACER, RAM_CACHE, Absence, LaunchStatus, Phase


@dataclass(frozen=True)
class CacheLayout:
    """How an engine's cache differs from one in which each token costs the same."""

    # The cache space, in tokens, that each sequence needs in addition to its own tokens.
    fixed_tokens: int
    # A sequence shorter than this needs only a proportional part of `fixed_tokens`.
    window: int
    block: int  # cache hits come in multiples of this


@dataclass(frozen=True)
class FormerModel:
    """What is remembered of a model that an engine had, and has no longer."""

    engine: str  # its name
    was_replaced: bool  # or removed, by the operator. Otherwise its engine has only gone silent
    task: str | None = None


@dataclass(frozen=True)
class EngineCard:
    """What a worker has published about an engine."""

    id: str
    name: str
    kind: str
    slots: int
    reserved: int
    pool: str = ""  # its first model; empty until it has answered
    models: Mapping[str, int | None] = field(default_factory=dict)  # id -> context length
    task: str | None = None
    up: bool = False
    stalled: bool = False  # it answers health checks, but made no token when asked
    workers: Sequence[str] = ()
    # The workers whose health checks of this engine succeed.
    healthy: Sequence[str] = ()
    hold: str | None = None  # pause, drain or stop
    message: str = ""
    held_until: float | None = None  # seconds since 1970
    kv_tokens: int | None = None  # its KV cache's size; None if it works by slots alone
    long_prompts: int = 1
    quirks: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by model
    launch: LaunchStatus | None = None
    unheard: bool = False  # it has never answered, so its models are only those that we expect
    unsupported_fields: Sequence[str] = ()  # as its operator says
    worker_renders: bool = False  # it takes no chats, so its worker makes prompts of them
    pacer: str | None = None  # on, failed, or unsuited to its model; None if it has none
    layout: CacheLayout | None = None
    optional: bool = False  # its absence is no trouble
    run_by: str | None = None  # the member whose computer it is
    idle_slots: int | None = None  # see fleet/capacity.py
    ram_tokens: int | None = None  # the size of its cache in RAM, if it has one
    prices: Prices | None = None  # as its pacer has learnt them

    @property
    def conversation_tokens(self) -> int:
        """What its caches hold. RAM repeats what the GPU has, so the two do not add up."""
        return max(self.kv_tokens or 0, self.ram_tokens or 0)

    @property
    def pacer_status(self) -> str:
        failed_to_start = self.launch and PACER in self.launch.given_up
        return self.pacer or ("failed" if failed_to_start else "off")

    @property
    def ram_failure(self) -> str:
        """Why it was started again without its cache in RAM, if it was."""
        return self.launch.given_up.get(RAM_CACHE, "") if self.launch else ""

    @property
    def phase(self) -> Phase | None:
        return self.launch.phase if self.launch else None

    @property
    def asleep(self) -> bool:
        """It has given up its GPU, or is about to, until a request wants it."""
        return self.phase in (Phase.ASLEEP, Phase.YIELDING)

    @property
    def resting(self) -> bool:
        """It is not expected to answer until something changes: a request, a time, or its card."""
        return self.asleep or self.phase in (Phase.STOPPED, Phase.WAITING)

    @property
    def stopping(self) -> bool:
        """Whether its supervisor is stopping it, or has. It may still be finishing requests."""
        return self.asleep or self.phase in (Phase.LEAVING, Phase.STOPPING, Phase.STOPPED)

    @property
    def absence(self) -> Absence | None:
        """Its present one, if the operator has held it or lent its card."""
        if self.hold:
            return Absence(0, self.held_until, self.message)
        is_lent = self.launch and self.phase in (Phase.STOPPING, Phase.STOPPED)
        return self.launch.lent if self.launch and is_lent else None

    @property
    def serving(self) -> bool:
        return self.up and bool(self.workers) and not self.hold and not self.stopping

    @property
    def coming(self) -> bool:
        """Requests may wait for it to load."""
        loads = self.asleep or (self.phase is Phase.LOADING and not self.up)
        # Between a `resume` and its supervisor's next look.
        loads = loads or (self.phase is Phase.STOPPED and not self.absence)
        return loads and bool(self.workers) and not self.hold
