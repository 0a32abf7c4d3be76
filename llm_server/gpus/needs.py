"""What an engine asks of the cards: its model's size, and all that the operator has decided."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llm_server.config.engine_settings import EngineSettings, Launch
from llm_server.config.reader import parse_number
from llm_server.config.settings import GIB
from llm_server.gpus.gpu import Gpu
from llm_server.gpus.sizes import ModelSize

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
SHARE_FLAG = "--gpu-memory-utilization"

SHORTEST_CONTEXT = 4096  # a model that cannot have this much does not fit
# A model that generates no text gets cache for so many tokens, but of so many inputs at most.
SMALL_MODEL_TOKENS, SMALL_MODEL_INPUTS = 16_384, 8
AGENT_TOKENS = 100_000  # the median prompt of a coding agent, in the trace that bench/ has
CARD_SPARE = GIB  # vLLM leaves this much of a card free
ENGINE_SPARE = GIB // 2  # a process's CUDA context, which vLLM does not count in its share

# With these, the engine may use other hosts, or its real flags are in a file.
_BEYOND_PLANNING = ("--config", "--nnodes", "--data-parallel-address")


@dataclass(frozen=True)
class Need:
    """What one engine asks of the cards. A field is None where the operator leaves it to us."""

    name: str
    size: ModelSize = field(default_factory=ModelSize)
    gpus: tuple[int, ...] | None = None
    width: int | None = None  # the number of its cards
    copies: int = 1  # of the model, among those cards
    memory: int | None = None  # on each card
    share: float | None = None  # of each card
    context: int | None = None
    on_demand: bool = False
    swap_group: str | None = None
    # The only engine, or one of a swap group. It has the first cards, and all that is free there.
    takes_defaults: bool = False
    floor: int = 0  # it is not to get less than this, on all its cards together

    @property
    def is_estimated(self) -> bool:
        """Whether our estimate decides how much it must have."""
        return not (self.takes_defaults or self.share or self.memory is not None)

    def fixed_on(self, gpu: Gpu) -> int | None:
        """The memory that the operator has given it."""
        return self.memory if self.share is None else int(self.share * gpu.total)

    def memory_for(self, tokens: int, width: int) -> int:
        """On each card, for its weights, its work, and one conversation of up to this length."""
        parts = self._parts(width)
        if self.size.generates_text:
            cache = self.size.cache_for(self.context or min(tokens, self.size.context), parts)
        else:
            length = self.context or min(SMALL_MODEL_TOKENS, self.size.context)
            inputs = min(max(SMALL_MODEL_TOKENS // length, 1), SMALL_MODEL_INPUTS)
            cache = inputs * self.size.cache_for(length, parts)
        return self.size.without_cache(parts) + cache

    def least(self, width: int) -> int:
        """With less on each card, we do not try to start it."""
        if not self.is_estimated:
            # An estimate must not overrule the operator, so only the hopeless is refused.
            return self.size.weights // self._parts(width) + GIB // 2
        return self.memory_for(SHORTEST_CONTEXT, width)

    def appetite(self, width: int) -> int:
        """Its claim on memory that is left over, so that all hold as many conversations."""
        is_fixed = self.share is not None or self.memory is not None
        if is_fixed or not (self.size.generates_text or self.takes_defaults):
            return 0
        return max(self.size.cache_for(AGENT_TOKENS, self._parts(width)), 1)

    def context_with(self, memory: int, width: int) -> int:
        if self.context or not self._conversation(self.size.context, width):
            return self.context or self.size.context
        return self.size.longest_context(self._cache(memory, width), self._parts(width))

    def conversations(self, tokens: int, memory: int, width: int) -> float:
        """How many of this length its cache holds, with this memory on each card."""
        each = self._conversation(tokens, width)
        return self.copies * self._cache(memory, width) / each if each else 0

    def _conversation(self, tokens: int, width: int) -> int:
        return self.size.cache_for(tokens, self._parts(width))

    def _cache(self, memory: int, width: int) -> int:
        return max(memory - self.size.without_cache(self._parts(width)), 0)

    def _parts(self, width: int) -> int:
        return max(width // self.copies, 1)


def kept_free(engines: int) -> int:
    """What a card needs besides the memory that so many engines are given on it."""
    return CARD_SPARE + engines * ENGINE_SPARE


def is_planned(launch: Launch) -> bool:
    """Whether we know that it uses this host's cards."""
    if launch.env.get(VISIBLE_DEVICES, "0").strip() in ("", "-1"):
        return False
    if not launch.is_vllm:
        return bool(launch.gpus or launch.gpu_memory or VISIBLE_DEVICES in launch.env)
    uses_ray = launch.values_of("--distributed-executor-backend") == ["ray"]
    return not uses_ray and all(launch.values_of(flag) is None for flag in _BEYOND_PLANNING)


def need_of(settings: EngineSettings, size: ModelSize, gpus: Sequence[Gpu], is_alone: bool) -> Need:
    """`is_alone` says that no other engine is planned."""
    launch = settings.launch
    assert launch
    cards, width = tuple(launch.gpus) or None, launch.width
    if VISIBLE_DEVICES in launch.env:
        cards = named_cards(launch.env[VISIBLE_DEVICES], gpus)
        if cards and launch.is_vllm:
            cards = cards[: width or 1]  # vLLM leaves the others alone
    width = len(cards) if cards else width
    memory = launch.gpu_memory if launch.is_vllm else launch.gpu_memory or 0
    if cache := launch.number_of("--kv-cache-memory-bytes"):
        memory = size.without_cache(width or 1) + cache
    return Need(
        settings.name,
        size,
        cards,
        width,
        launch.copies or 1,
        memory,
        given_share(launch),
        _given_context(launch),
        settings.on_demand,
        settings.swap_group,
        takes_defaults=is_alone or bool(settings.swap_group),
    )


def named_cards(names: str, gpus: Sequence[Gpu]) -> tuple[int, ...] | None:
    """The cards that a value of CUDA_VISIBLE_DEVICES means. None if one is not known."""
    found = []
    for name in filter(None, map(str.strip, names.split(","))):
        by_uuid = [gpu.index for gpu in gpus if gpu.uuid.startswith(name)]
        if not (name.isdecimal() or by_uuid):
            return None
        found.append(int(name) if name.isdecimal() else by_uuid[0])
    return tuple(found)


def given_share(launch: Launch) -> float | None:
    share = parse_number("".join(launch.values_of(SHARE_FLAG) or ()))
    return share if share and share > 0 else None


def _given_context(launch: Launch) -> int | None:
    text = "".join(launch.values_of("--max-model-len") or ())
    context = parse_number(text + "iB" if text.endswith(("K", "M")) else text)  # as vLLM reads it
    return int(context) if context and context > 0 else None
