"""The models on offer: what the engines report, plus what the config adds."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import and_

from llm_server.config.problems import Place, nearest
from llm_server.config.settings import Config, Limits, ModelSettings
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.images import ImageRule, image_rule
from llm_server.policy.launch_status import LaunchStatus, Phase
from llm_server.policy.quirks import Quirk
from llm_server.protocol.errors import ApiError, engine_unavailable, shorten
from llm_server.protocol.job import Operation

_OPENAIS_SPEECH = re.compile(r"whisper-1|gpt-4o(-mini)?-transcribe")


@dataclass(frozen=True)
class Abilities:
    """The limits of one kind of engine."""

    fields: frozenset[str] | None = None  # the optional request fields it takes; None is all
    max_stops: int = 4
    streams: bool = True
    chat: bool = True
    embeddings: bool = True
    counts: bool = True
    adapters: bool = True
    batches: bool = True  # n, lists of prompts and token ids
    images: bool = True
    cuts_at_stops: bool = True

    def takes(self, name: str) -> bool:
        return self.fields is None or name in self.fields

    def __and__(self, other: "Abilities") -> "Abilities":
        """What both can do."""
        ours, theirs = vars(self), vars(other)
        least = {name: min(ours[name], theirs[name]) for name in ours if name != "fields"}
        if self.fields is None or other.fields is None:
            return Abilities(self.fields or other.fields, **least)
        return Abilities(self.fields & other.fields, **least)


@dataclass(frozen=True)
class Model:
    """A model on offer, with the engines that serve it."""

    id: str
    pool: str
    context: int | None
    task: str | None
    abilities: Abilities
    settings: ModelSettings
    engines: Sequence[EngineCard]
    only: Sequence[str] | None  # engine ids, where not all of the pool's engines serve it

    @cached_property
    def names(self) -> list[str]:
        return [self.id, *self.settings.aliases]

    @cached_property
    def widest(self) -> int:
        """The most slots that one request may take."""
        return min(engine.slots - engine.reserved for engine in self.engines)

    @cached_property
    def serving(self) -> bool:
        return any(engine.serving for engine in self.engines)

    @cached_property
    def coming(self) -> bool:
        """No engine serves it now, but one will."""
        return not self.serving and any(engine.coming for engine in self.engines)

    @property
    def needs_swap(self) -> bool:
        """To serve it, another model would have to leave its GPU."""
        return self.coming and all(
            engine.launch and engine.launch.needs_swap for engine in self.engines if engine.coming
        )

    @property
    def leaving(self) -> bool:
        return all(engine.phase is Phase.LEAVING for engine in self.engines)

    @property
    def stopped_engine(self) -> EngineCard | None:
        """An engine of its that the operator has paused or drained."""
        return next((engine for engine in self.engines if engine.hold), None)

    @cached_property
    def down(self) -> bool:
        """Whether no engine serves it, and none is loading it except to recover from a crash."""
        crashed = all(one.launch and one.launch.crashed for one in self.engines if one.coming)
        return not self.serving and crashed

    @cached_property
    def launch(self) -> LaunchStatus | None:
        """What we know of it if we launch it ourselves."""
        return next((one.launch for one in self.engines if one.launch), None)

    @cached_property
    def image_rule(self) -> ImageRule:
        if launch := self.launch:
            return image_rule(launch.model_type or self.pool, launch.image_pixels)
        return image_rule(self.pool)

    @cached_property
    def worker_renders(self) -> bool:
        return all(engine.worker_renders for engine in self.engines)

    @cached_property
    def unsupported_fields(self) -> list[str]:
        return sorted({name for engine in self.engines for name in engine.unsupported_fields})

    @cached_property
    def quirks(self) -> list[Quirk]:
        found = {quirk for engine in self.engines for quirk in engine.quirks.get(self.id, ())}
        return [quirk for quirk in Quirk if quirk in found]

    @cached_property
    def operations(self) -> list[Operation]:
        if self.task == "speech":
            return [Operation.TRANSCRIBE, Operation.TRANSLATE]
        operations = [Operation.CHAT, Operation.COMPLETIONS] if generates(self.task) else []
        if self.task != "generate" and self.abilities.embeddings:
            operations += [Operation.EMBEDDINGS] if self.task != "rerank" else []
            operations.append(Operation.RERANK)  # an embedding model ranks by likeness
        if self.abilities.counts or self.settings.tokenizer:
            operations += [Operation.COUNT, Operation.TOKENIZE, Operation.DETOKENIZE]
        return operations


class Catalog:
    """All models on offer at one moment, by each of their names."""

    def __init__(
        self, config: Config, cards: Sequence[EngineCard], kinds: Mapping[str, Abilities]
    ) -> None:
        self._config = config
        self._kinds = kinds
        order = {name: position for position, name in enumerate(config.engines)}
        self.cards = sorted(
            cards,
            key=lambda card: (
                not card.workers,
                card.phase is Phase.LEAVING,
                order.get(card.name, len(order)),
                card.name,
            ),
        )
        self._models: dict[str, Model] = {}
        for card in self.cards:
            for name in card.models:
                if name not in self._models:
                    self._models[name] = self._served(name)
        self._add_adapters()
        self._fallbacks = {one.fallback for one in config.models.values()}
        self._by_name = {
            **self._models,
            **{alias: model for model in self._models.values() for alias in model.settings.aliases},
        }
        self._by_folded_name = {
            name.casefold(): model for name, model in reversed(self._by_name.items())
        }

    def resolve(self, name: str, operation: Operation, limits: Sequence[Limits]) -> Model:
        if _OPENAIS_SPEECH.fullmatch(name) and operation.takes_audio and not self._named(name):
            name = ""  # many apps cannot be told another name
        model = self._named(name) if name else self._default(operation, limits)
        if not self._models or self._may_yet_come(name or self._awaited_default()):
            raise engine_unavailable()
        if model is None and self._config.catch_all_model:
            # During a swap of models, or after one that failed, it may not be the one that runs.
            model = self._by_name.get(self._config.catch_all_model) or self._default(
                operation, limits
            )
            if model and operation not in model.operations:
                model = None
        if model is None or not _allowed(model, limits):
            raise not_found(name)
        return model

    def find(self, name: str, limits: Sequence[Limits]) -> Model | None:
        model = self._named(name)
        return model if model and _allowed(model, limits) else None

    def listed(self, limits: Sequence[Limits] = ()) -> list[Model]:
        """The default model comes first: some clients preselect the first."""
        default = self._default(Operation.CHAT, limits)
        return sorted(
            (
                model
                for model in self._models.values()
                if not model.settings.hidden
                and not model.leaving
                and _allowed(model, limits)
                and any(engine.workers for engine in model.engines)
            ),
            key=lambda model: model is not default,
        )

    @property
    def complete(self) -> bool:
        """Every engine has said what it serves."""
        return bool(self.cards) and all(
            (card.pool and not card.unheard) or card.asleep or card.optional or not card.workers
            for card in self.cards
        )

    def unserved(self) -> list[tuple[Place, str]]:
        """Each name in the config that no engine serves: where it stands, and what is wrong."""
        config = self._config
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
        return [
            (place, f"no engine serves '{name}'; {nearest(name, self._models)}")
            for place, name in named.items()
            if name and name not in self._by_name
        ]

    def _named(self, name: str) -> Model | None:
        """Letter case is forgiven, and so is `[1m]`, which Claude Code adds for a long context."""
        return self._by_name.get(name) or self._by_folded_name.get(
            name.casefold().removesuffix("[1m]")
        )

    def _awaited_default(self) -> str | None:
        """Returns the configured default model, which a request with no model may have to wait for.

        Returns None while an engine restarts. After a failed change of model, the old model comes
        back and is the default again.
        """
        is_restarting = any(card.launch and card.launch.restarting for card in self.cards)
        return None if is_restarting else self._config.default_model

    def _may_yet_come(self, name: str | None) -> bool:
        """The config knows this model, and an engine that might serve it is still starting."""
        if not name or self._named(name) or self.complete:
            return False
        config = self._config
        return (
            name == config.default_model
            or any(name in (own, *model.aliases) for own, model in config.models.items())
            or any(
                name in engine.models or (engine.launch and name in engine.launch.names)
                for engine in config.engines.values()
            )
        )

    def _default(self, operation: Operation, limits: Sequence[Limits]) -> Model | None:
        chosen = self._by_name.get(self._config.default_model or "")
        usable = chosen and operation in chosen.operations and not chosen.leaving
        if chosen and usable and _allowed(chosen, limits):
            return chosen
        return min(
            (model for model in self._models.values() if _allowed(model, limits)),
            key=lambda model: (
                operation not in model.operations,
                model.leaving,
                model.settings.hidden,
                model.id in self._fallbacks,
                operation is Operation.RERANK and model.task != "rerank",
            ),
            default=None,
        )

    def _served(self, name: str) -> Model:
        having = [card for card in self.cards if name in card.models]
        pool = name if any(card.pool == name for card in having) else having[0].pool
        engines = [card for card in having if card.pool == pool]
        present = [card for card in engines if card.workers] or engines
        settings = self._config.models.get(name, ModelSettings())
        contexts = [settings.context_length, *(card.models[name] for card in present)]
        whole_pool = len(engines) == sum(card.pool == pool for card in self.cards)
        abilities = reduce(and_, (self._kinds[card.kind] for card in present))
        return Model(
            name,
            pool,
            tightest(*contexts),
            settings.task or present[0].task,
            abilities,
            settings,
            present,
            None if whole_pool else [card.id for card in engines],
        )

    def _add_adapters(self) -> None:
        served = dict(self._models)
        for model in self._models.values():
            served.update(dict.fromkeys(model.settings.aliases, model))
        fallback = served.get(self._config.default_model or "") or next(
            (model for model in served.values() if generates(model.task)), None
        )
        for name, settings in self._config.models.items():
            if adapter := settings.adapter:
                base = served.get(adapter.base) if adapter.base else fallback
                if base and base.abilities.adapters:
                    context = tightest(settings.context_length, base.context)
                    self._models[name] = replace(base, id=name, context=context, settings=settings)


def generates(task: str | None) -> bool:
    return task not in ("embed", "rerank", "speech")


def tightest(*limits: int | None) -> int | None:
    """The lowest of those that are set."""
    return min(filter(None, limits), default=None)


def _allowed(model: Model, limits: Sequence[Limits]) -> bool:
    return all(limit.models is None or limit.allows(model.names) for limit in limits)


def not_found(name: str) -> ApiError:
    message = f"The model `{shorten(name, 200)}` does not exist" if name else "No model is on offer"
    return ApiError(404, "model_not_found", message, "model")
