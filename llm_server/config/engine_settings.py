"""The settings of one engine, and their defaults."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile
from pathlib import PurePath

MOST_DEFAULT_SLOTS = 128  # the lowest --max-num-seqs that any build of vLLM has by default


def has_version(url: str) -> bool:
    """Whether its path names an API's version, as /v1beta/openai does. Then /v1 is not added."""
    return bool(re.search(r"://[^/]*(/.*)?/v\d+[a-z\d]*(/|$)", url))


@dataclass(frozen=True)
class Launch:
    """How to start an engine."""

    model: str
    args: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    python: str | None = None
    command: Sequence[str] = ()
    initial_peers: Sequence[str] = ()  # of a Petals swarm, or only "public"
    dht_prefix: str | None = None
    gpus: Sequence[int] = ()  # empty: the planner chooses
    gpu_memory: int | None = None  # bytes on each of its cards; None: the planner chooses

    def values_of(self, flag: str) -> list[str] | None:
        """What follows this flag in `args`. None if the flag is not there."""
        words = (word for argument in self.args for word in argument.split("=", 1))
        rest = list(dropwhile(lambda word: word.replace("_", "-") != flag, words))
        return list(takewhile(lambda word: not word.startswith("-"), rest[1:])) if rest else None

    def number_of(self, flag: str) -> int | None:
        values = self.values_of(flag)
        return int(values[0]) if values and values[0].isdecimal() else None

    @property
    def copies(self) -> int | None:
        """Of the model, if `args` asks for several."""
        return self.number_of("--data-parallel-size") or self.number_of("-dp")

    @property
    def width(self) -> int | None:
        """The number of cards that `args` spreads it over, if it says."""
        tensor = self.number_of("--tensor-parallel-size") or self.number_of("-tp")
        pipeline = self.number_of("--pipeline-parallel-size") or self.number_of("-pp")
        factors = list(filter(None, (tensor, pipeline, self.copies)))
        return math.prod(factors) if factors else None

    @property
    def is_vllm(self) -> bool:
        """Whether we make its command line, as vLLM's."""
        return not (self.command or self.initial_peers)

    @property
    def given_names(self) -> list[str]:
        return self.values_of("--served-model-name") or []

    @property
    def names(self) -> list[str]:
        """What the model will be called. A folder goes by its name: members need not see paths."""
        path = PurePath(self.model)
        return self.given_names or [path.name if path.is_absolute() else self.model]


@dataclass(frozen=True)
class EngineSettings:
    """One entry of `engines:`."""

    name: str
    url: str = ""
    launch: Launch | None = None
    kind: str = "vllm"
    api_key: str | None = field(default=None, repr=False)
    slots: int = 32
    reserved_slots: int | None = None
    models: Sequence[str] = ()
    max_adapters: int = 8
    first_token_timeout_seconds: float = 120
    between_tokens_timeout_seconds: float = 60
    restart_after_seconds: float = 30
    kv_tokens: int | None = None  # None: as the engine tells
    long_prompts_at_once: int = 1
    slots_follow_cache: bool = False  # the operator gave no `slots`
    swap_group: str | None = None
    on_demand: bool = False  # it gives way to another such engine when memory is short
    min_stay_seconds: float | None = None  # None: by its load time
    unsupported_fields: Sequence[str] = ()
    supported_fields: Sequence[str] = ()
    pacing: bool | None = None  # None: a launched vLLM gets the pacer, and any other is asked
    chat_speed: float | None = None  # tokens a second; None: the pacer chooses
    optional: bool = False  # it comes and goes, and its absence is no trouble
    run_by: str | None = None  # the member whose computer it is; it is then *borrowed*
    unload_after_seconds: float | None = None
    ram_cache: int | str | None = None  # bytes, or "auto"

    @property
    def protocol(self) -> str:
        """The protocol that the engine speaks, which is usually its `kind`.

        Petals has two: that of its web server, and that of the client process that we launch.
        """
        return "petals_client" if self.launch and self.launch.initial_peers else self.kind

    @property
    def starts_on_demand(self) -> bool:
        return self.on_demand or bool(self.swap_group)

    @property
    def ram_cache_bytes(self) -> int | None:
        """The size that the operator has given, if any."""
        return self.ram_cache if isinstance(self.ram_cache, int) else None

    @property
    def reserved(self) -> int:
        """The number of reserved slots while the engine is scheduled by slots, not by cache."""
        if self.reserved_slots is not None:
            return self.reserved_slots
        return max(self.slots // 16, 1 if self.slots >= 8 else 0)
