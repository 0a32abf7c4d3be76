"""The models: what the engines report now and have reported before, plus what the config adds."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from llm_server.config.limits import Limits
from llm_server.config.problems import Place, nearest
from llm_server.config.settings import Config, ModelSettings
from llm_server.policy.engine_card import EngineCard, FormerModel
from llm_server.policy.launch_status import Phase
from llm_server.policy.model import Abilities, Model, generates, tightest
from llm_server.protocol.errors import ApiError, engine_unavailable, shorten
from llm_server.protocol.job import Operation

_OPENAIS_SPEECH = re.compile(r"whisper-1|gpt(-[\w.-]+)?-transcribe(-[\w-]+)?")
_NO_FLAWS = (False,) * 5


class Catalog:
    """All models at one moment, by each of their names."""

    def __init__(
        self,
        config: Config,
        cards: Sequence[EngineCard],
        kinds: Mapping[str, Abilities],
        former: Mapping[str, FormerModel] | None = None,
    ) -> None:
        self._config = config
        self._kinds = kinds
        self._former = former or {}
        self._places = {name: place for place, name in enumerate(config.engines)}
        self.cards = sorted(
            cards,
            key=lambda card: (not card.workers, card.phase is Phase.LEAVING, self._rank(card.name)),
        )
        self._models: dict[str, Model] = {}
        for card in self.cards:
            for name in card.models:
                if name not in self._models:
                    self._models[name] = self._served(name)
        self._add_adapters()
        self._add_those_without_engines()
        self._fallbacks = {one.fallback for one in config.models.values()}
        self._by_name = {
            **self._models,
            **{alias: model for model in self._models.values() for alias in model.settings.aliases},
        }
        self._by_folded_name = {
            name.casefold(): model for name, model in reversed(self._by_name.items())
        }
        self._defaults: dict[Operation, list[Model | str]] = {}

    @cached_property
    def by_ids(self) -> "Catalog":
        """For work that is bound to a model: its id means it, even if that is another's alias."""
        catalog = copy.copy(self)
        catalog._by_name = self._by_name | self._models
        return catalog

    def meant_by(self, name: str, operation: Operation, limits: Sequence[Limits]) -> Model:
        """The model that a request with this name is for, whether or not an engine has it now."""
        if _OPENAIS_SPEECH.fullmatch(name) and operation.takes_audio and not self._named(name):
            name = ""  # many apps cannot be told another name
        if not name:
            return self._default(operation, limits).for_caller(limits)
        model = self._named(name)
        is_kept = model and (model.engines or model.settings.fallback or not self.complete)
        if not is_kept:
            model = self.catch_all(operation, limits) or model
        if model is None and not any(card.models for card in self.cards):
            raise engine_unavailable()
        if model is None or not _allowed(model, limits):
            raise not_found(name)
        return model.for_caller(limits)

    def resolve(self, name: str, operation: Operation, limits: Sequence[Limits]) -> Model:
        """Likewise, but it raises if that model has no engine."""
        if not (model := self.meant_by(name, operation, limits)).engines:
            raise has_no_engine(model.id)
        return model

    def catch_all(self, operation: Operation, limits: Sequence[Limits]) -> Model | None:
        """The model that answers to unknown names, if any."""
        if not (name := self._config.catch_all_model):
            return None
        model = self._in_place_of(self._by_name[name])
        return model if operation in model.operations and _allowed(model, limits) else None

    def find(self, name: str, limits: Sequence[Limits]) -> Model | None:
        model = self._named(name)
        return model.for_caller(limits) if model and _allowed(model, limits) else None

    def names(self) -> list[str]:
        """Every id and alias."""
        return list(self._by_name)

    def listed(self, limits: Sequence[Limits] = ()) -> list[Model]:
        """The default model comes first: some clients preselect the first."""
        default = next(self._candidates(Operation.CHAT, limits), None)
        return sorted(
            (
                model.for_caller(limits)
                for model in self._models.values()
                if not (model.settings.hidden or model.settings.fallback_only)
                and not model.leaving
                and _allowed(model, limits)
                and any(engine.workers for engine in model.engines)
            ),
            key=lambda model: not (isinstance(default, Model) and model.id == default.id),
        )

    @property
    def complete(self) -> bool:
        """Every engine has said what it serves."""
        return bool(self.cards) and all(
            (card.pool and not card.unheard) or card.resting or card.optional or not card.workers
            for card in self.cards
        )

    def unserved(self) -> list[tuple[Place, str]]:
        """Each name in the config that no engine serves: where it stands, and what is wrong."""
        served = [name for name, model in self._models.items() if model.engines]
        return [
            (place, f"no engine serves '{name}'; {nearest(name, served)}")
            for place, name in _names_in(self._config).items()
            if not self._by_name[name].engines
        ]

    def _named(self, name: str) -> Model | None:
        """Letter case is forgiven, and so is `[1m]`, which Claude Code adds for a long context."""
        return self._by_name.get(name) or self._by_folded_name.get(
            name.casefold().removesuffix("[1m]")
        )

    def _default(self, operation: Operation, limits: Sequence[Limits]) -> Model:
        first = next(self._candidates(operation, limits), None)
        if isinstance(first, str):
            raise engine_unavailable(f"The engine {first} has not answered yet.")
        if first is None:
            raise not_found("") if self.cards else engine_unavailable()
        return first

    def _candidates(self, operation: Operation, limits: Sequence[Limits]) -> Iterator[Model | str]:
        if operation not in self._defaults:
            self._defaults[operation] = self._in_order_of_default(operation)
        return (
            one
            for one in self._defaults[operation]
            if isinstance(one, str) or _allowed(one, limits)
        )

    def _in_order_of_default(self, operation: Operation) -> list[Model | str]:
        """What a request with no model may get. Whether an engine is up plays no part in this.

        `default_model` comes first, and then the engines' models, in the config's order. An engine
        that has never said what it serves keeps its place, and stands here by its name.
        """
        present = {card.name for card in self.cards if card.models}
        away = {
            name: former.engine
            for name, former in self._former.items()
            if not former.was_replaced and former.engine not in present
            if former.engine in self._places or not self._places
        }
        unheard = {*self._places, *(card.name for card in self.cards if card.workers)}
        ranked: list[tuple[tuple[object, ...], Model | str]] = [
            ((_NO_FLAWS, self._rank(engine)), engine)
            for engine in unheard - present - set(away.values())
        ]
        for model in self._models.values():
            engines = [one.name for one in model.engines]
            engines += [away[model.id]] if model.id in away else []
            if engines and not model.settings.fallback_only:
                ranked.append(
                    ((self._flaws(model, operation), min(map(self._rank, engines))), model)
                )
        order = [one for _, one in sorted(ranked, key=lambda pair: pair[0])]
        name = self._config.default_model
        chosen = self._in_place_of(self._by_name[name]) if name else None
        if chosen and not chosen.engines and not chosen.task:  # it most likely generates text
            chosen = chosen if operation.generates or not operation.uses_model else None
        return [chosen, *order] if chosen and operation in chosen.operations else order

    def _flaws(self, model: Model, operation: Operation) -> tuple[bool, ...]:
        """What makes it a poor default, the worst first."""
        return (
            operation not in model.operations,
            bool(model.engines) and model.leaving,
            model.settings.hidden,
            model.id in self._fallbacks,
            operation is Operation.RERANK and model.task != "rerank",
        )

    def _rank(self, engine: str) -> tuple[bool, int, str]:
        settings = self._config.engines.get(engine)
        is_optional = bool(settings and settings.optional)
        return is_optional, self._places.get(engine, len(self._places)), engine

    def _in_place_of(self, model: Model) -> Model:
        """The model, unless its engine has another: before a swap, after it, or if that failed."""
        if not model.leaving:
            return model
        engines = {one.name for one in model.engines} or {
            card.name for card in self.cards if card.launch and model.id in card.launch.next_models
        }
        engines |= {former.engine} if (former := self._former.get(model.id)) else set()
        for card in self.cards:
            if card.name in engines and card.models and card.phase is not Phase.LEAVING:
                return self._models[next(iter(card.models))]
        return model

    def _served(self, name: str) -> Model:
        having = [card for card in self.cards if name in card.models]
        pool = name if any(card.pool == name for card in having) else having[0].pool
        engines = [card for card in having if card.pool == pool]
        present = [card for card in engines if card.workers] or engines
        settings = self._config.models.get(name, ModelSettings())
        former = self._former.get(name) if present[0].unheard else None
        whole_pool = len(engines) == sum(card.pool == pool for card in self.cards)
        return Model(
            name,
            settings,
            settings.task or (former and former.task) or present[0].task,
            self._kinds,
            present,
            pool,
            base=name,
            most_context=settings.context_length,
            only=None if whole_pool else [card.id for card in engines],
        )

    def _add_adapters(self) -> None:
        served = dict(self._models)
        for model in self._models.values():
            served.update(dict.fromkeys(model.settings.aliases, model))
        first = next((model for model in served.values() if generates(model.task)), None)
        usual_base = served.get(name) if (name := self._config.default_model) else first
        for name, settings in self._config.models.items():
            if adapter := settings.adapter:
                base = served.get(adapter.base) if adapter.base else usual_base
                base = base and base.for_adapters
                if base and base.engines:
                    most = tightest(settings.context_length, base.most_context)
                    settings = replace(settings, cost=settings.cost or base.settings.cost)
                    self._models[name] = replace(
                        base, id=name, settings=settings, base_names=base.names, most_context=most
                    )

    def _add_those_without_engines(self) -> None:
        config = self._config
        aliases = {alias for model in config.models.values() for alias in model.aliases}
        declared = [*config.models, *_names_in(config).values()]
        for engine in config.engines.values():
            declared += engine.models or (engine.launch.names if engine.launch else [])
        for name in (*declared, *self._former):
            if name not in self._models and name not in aliases:
                settings, former = config.models.get(name, ModelSettings()), self._former.get(name)
                task = settings.task or (former.task if former else None)
                self._models[name] = Model(name, settings, task, self._kinds)


def _names_in(config: Config) -> dict[Place, str]:
    """The models that the config expects an engine to have, by where it names them."""
    named: dict[Place, str | None] = {
        ("default_model",): config.default_model,
        ("catch_all_model",): config.catch_all_model,
    }
    for name, settings in config.models.items():
        named["models", name, "fallback"] = settings.fallback
        if settings.adapter and settings.adapter.base:
            named["models", name, "adapter", "base"] = settings.adapter.base
        else:
            named["models", name] = name
    for tier_name, tier in config.tiers.items():
        named |= {("tiers", tier_name, "per_model", name): name for name in tier.per_model}
    return {place: name for place, name in named.items() if name}


def _allowed(model: Model, limits: Sequence[Limits]) -> bool:
    is_all_borrowed = bool(model.engines) and not model.for_caller(limits).engines
    return not is_all_borrowed and all(limit.allows(model.names) for limit in limits)


def not_found(name: str) -> ApiError:
    message = f"The model `{shorten(name, 200)}` does not exist" if name else "No model is on offer"
    return ApiError(404, "model_not_found", message, "model")


def has_no_engine(name: str) -> ApiError:
    cause = f"No engine serves the model `{shorten(name, 200)}` now."
    return engine_unavailable(f"{cause} /v1/models lists those that are on offer.")
