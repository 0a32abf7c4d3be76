"""The plan that a start of `serve` would make, for `gpus plan`, `config check` and `doctor`."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from llm_server.config.engine_settings import EngineSettings
from llm_server.config.settings import Config
from llm_server.diagnostics.findings import Finding
from llm_server.gpus.driver import host_gpus
from llm_server.gpus.gpu import Place, cards_text
from llm_server.gpus.needs import AGENT_TOKENS, Need, is_planned, need_of
from llm_server.gpus.planner import plan
from llm_server.gpus.refusals import overbooked_shares
from llm_server.gpus.sizes import ModelSize
from llm_server.launch.engines.model_files import HubError
from llm_server.launch.engines.model_sizes import ModelSizes
from llm_server.protocol.events import Json


@dataclass(frozen=True)
class Preview:
    """A row for each engine that fits, an error for each that does not, and what is uncertain."""

    has_cards: bool
    rows: list[Json] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def preview(config: Config, offline: bool) -> Preview:
    """With `offline`, a model's size is known only from a folder, a cache, or an earlier start."""
    engines = [one for one in config.engines.values() if one.launch and is_planned(one.launch)]
    gpus, is_alone = host_gpus(config), len(engines) == 1
    if not gpus:
        needs = [need_of(one, ModelSize(), gpus, is_alone) for one in engines]
        return Preview(False, [], list(overbooked_shares(needs)), list(_unbounded(needs)))
    with ThreadPoolExecutor(8) as threads:
        sizes = threads.map(lambda one: _size(one, config, offline), engines)
    needs = [need_of(*pair, gpus, is_alone) for pair in zip(engines, sizes, strict=True)]
    found = plan(gpus, needs)
    rows = [_row(need, found.places[need.name]) for need in needs if need.name in found.places]
    unknown = [
        need.name
        for need in needs
        if not need.size.weights and need.memory is None and need.share is None
    ]
    notes = []
    if unknown:
        remedy = (
            "`llm-server gpus plan` asks the model hub"
            if offline
            else "Check `launch.model` and HF_TOKEN, or give `launch.gpu_memory`"
        )
        notes.append(f"The size of {', '.join(unknown)} is not known, and not counted. {remedy}.")
    return Preview(True, rows, list(found.refused.values()), notes)


def check_plan(config: Config) -> Iterator[Finding]:
    found = preview(config, offline=True)
    yield from (Finding("FAIL", error) for error in found.errors)
    yield from (Finding("warn", note) for note in found.notes)


def _size(settings: EngineSettings, config: Config, offline: bool) -> ModelSize:
    assert settings.launch
    try:
        return ModelSizes(config.data_dir).read(settings.launch, offline)
    except HubError:
        return ModelSize()


def _row(need: Need, place: Place) -> Json:
    size, width = need.size, len(place.gpus)
    context = need.context_with(place.memory, width)
    cached = int(context * need.conversations(context, place.memory, width))
    agents = need.conversations(AGENT_TOKENS, place.memory, width) if context >= AGENT_TOKENS else 0
    return {
        "engine": need.name,
        "gpus": list(place.gpus),
        "memory": place.memory,
        "kv_tokens": cached if size.weights else None,
        "context": context if size.weights else None,
        "agents": int(agents) if size.weights and size.generates_text else None,
        "starts": "on demand" if need.on_demand or need.swap_group else "at once",
        "size": "measured" if size.is_measured else "estimated" if size.weights else "unknown",
    }


def _unbounded(needs: Sequence[Need]) -> Iterator[str]:
    """With no knowledge of the cards we give no shares, and the first vLLM on a card takes all."""
    cards = {need.name: need.gpus or range(need.width or 1) for need in needs}
    for index in sorted({index for own in cards.values() for index in own}):
        here = [need for need in needs if index in cards[need.name]]
        unbounded = [need.name for need in here if need.share is None and need.memory != 0]
        if unbounded and len({need.swap_group or need.name for need in here}) > 1:
            yield (
                f"Engines share {cards_text([index])}, and {', '.join(unbounded)} may take all of "
                "its memory. NVIDIA's driver tells of no card here, so list the cards in `gpus:`."
            )
