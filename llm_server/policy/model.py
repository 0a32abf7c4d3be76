"""A model. It lasts, while its engines come and go, each with its own context and abilities."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain
from operator import and_

from llm_server.config.limits import Limits
from llm_server.config.settings import ModelSettings
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.images import ImageRule, image_rule
from llm_server.policy.launch_status import Absence, LaunchStatus, Phase
from llm_server.policy.quirks import Quirk
from llm_server.protocol.job import Operation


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
    lists: bool = True  # n, lists of prompts and token ids
    images: bool = True
    cuts_at_stops: bool = True

    def takes(self, name: str) -> bool:
        return self.fields is None or name in self.fields

    def __and__(self, other: "Abilities") -> "Abilities":
        """What both can do."""
        ours, theirs = vars(self), vars(other)
        least = {name: min(ours[name], theirs[name]) for name in ours if name != "fields"}
        if self.fields is None or other.fields is None:
            return Abilities(other.fields if self.fields is None else self.fields, **least)
        return Abilities(self.fields & other.fields, **least)


@dataclass(frozen=True)
class Model:
    """A model that is declared or was seen, with the engines that have it now. It may have none."""

    id: str
    settings: ModelSettings
    task: str | None
    kinds: Mapping[str, Abilities]  # of each kind of engine
    engines: Sequence[EngineCard] = ()
    pool: str = ""
    base: str = ""  # the name under which its engines list it, or list an adapter's base model
    base_names: Sequence[str] = ()  # of an adapter's base model, whose limits apply to it too
    most_context: int | None = None  # as the config says
    only: Sequence[str] | None = None  # engine ids, where not all of the pool's engines have it
    avoided: Sequence[str] = ()  # the ids of those that cannot serve the request at hand

    def without(self, engine_ids: Collection[str]) -> "Model":
        """The same model, for a request that these engines cannot serve."""
        if not engine_ids:
            return self
        engines = [one for one in self.engines if one.id not in engine_ids]
        return replace(self, engines=engines, avoided=sorted({*self.avoided, *engine_ids}))

    def for_caller(self, limits: Sequence[Limits]) -> "Model":
        """Without the engines that members run, unless all of the caller's limits allow those."""
        return self if all(one.borrowed_engines for one in limits) else self._on_own_engines

    @cached_property
    def _on_own_engines(self) -> "Model":
        return self.without([one.id for one in self.engines if one.run_by])

    @property
    def for_adapters(self) -> "Model":
        """Without the engines that take no adapter. A member's serves only its listed models."""
        unfit = [one.id for one in self.engines if one.run_by or not self.kinds[one.kind].adapters]
        return self.without(unfit)

    def limits_in(self, limits: Limits) -> dict[str, Limits]:
        """Those of a tier's `per_model` that apply to it, by the model that each counts."""
        by_name = {
            name.casefold(): self.base if name in self.base_names else self.id
            for name in (*self.base_names, *self.names)
        }
        return {
            by_name[name.casefold()]: one
            for name, one in limits.per_model.items()
            if name.casefold() in by_name
        }

    def with_own_limits(self, limits: Sequence[Limits]) -> Sequence[Limits]:
        """The caller's limits, and those that they have on this model."""
        own = [self.limits_in(one).values() for one in limits if one.per_model]
        return [*limits, *chain.from_iterable(own)] if own else limits

    def context_of(self, engine: EngineCard) -> int | None:
        return tightest(self.most_context, engine.models.get(self.base))

    def can(self, engine: EngineCard, need: str) -> bool:
        """Whether an engine is not known to lack "images", or a request's field of this name."""
        launch, quirks = engine.launch, engine.quirks.get(self.id, ())
        if need == "images":
            is_blind = Quirk.NO_IMAGES in quirks or (launch and launch.images is False)
            return self.kinds[engine.kind].images and not is_blind
        if need == "tools" and (Quirk.NO_TOOLS in quirks or (launch and launch.tools is False)):
            return False
        return self.kinds[engine.kind].takes(need) and need not in engine.unsupported_fields

    @cached_property
    def context(self) -> int | None:
        """The most that any of its engines takes."""
        return max(filter(None, map(self.context_of, self.engines)), default=self.most_context)

    @cached_property
    def lasting(self) -> "Model":
        """Without the engines that come and go. Members can count on what this one offers."""
        optional = [one.id for one in self.engines if one.optional]
        return self.without(optional) if len(optional) < len(self.engines) else self

    @cached_property
    def abilities(self) -> Abilities:
        """What all of its engines can do."""
        return reduce(and_, [self.kinds[one.kind] for one in self.engines] or [Abilities()])

    def any_takes(self, name: str) -> bool:
        return any(self.kinds[one.kind].takes(name) for one in self.engines)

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
    def is_reduced(self) -> bool:
        """For the time being, it has a shorter context, because an engine lacks memory."""
        wanted = [one.launch.wanted_context for one in self.engines if one.launch]
        usual = tightest(self.most_context, max(filter(None, wanted), default=None))
        return any(wanted) and (self.context or 0) < (usual or 0)

    @property
    def absence(self) -> Absence | None:
        """Of the engines that the operator has held or lent away, that of the first to be back."""
        absences = filter(None, (engine.absence for engine in self.engines))
        return min(absences, key=lambda one: one.end or math.inf, default=None)

    @property
    def next_absence(self) -> Absence | None:
        """The next loan for which none of its lasting engines will have a card."""
        loans = [one.launch.lent if one.launch else None for one in self.lasting.engines]
        known = [loan for loan in loans if loan]
        if not known or len(known) < len(loans):
            return None
        start = max(loan.start for loan in known)
        first_back = min(known, key=lambda loan: loan.end or math.inf)
        is_covered = first_back.end is not None and first_back.end <= start
        return None if is_covered else Absence(start, first_back.end, first_back.message)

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
        """Those of any of its engines."""
        found = {quirk for engine in self.engines for quirk in engine.quirks.get(self.id, ())}
        return [quirk for quirk in Quirk if quirk in found]

    @cached_property
    def common_quirks(self) -> set[str]:
        """All that each of its engines is known to refuse."""
        known = [set(engine.quirks.get(self.id, ())) for engine in self.engines]
        return set.intersection(*known) if known else set()

    @cached_property
    def operations(self) -> list[Operation]:
        """Those that any of its engines serves."""
        kinds = [self.kinds[one.kind] for one in self.engines] or [Abilities()]
        return list(dict.fromkeys(chain.from_iterable(map(self.operations_on, kinds))))

    def operations_on(self, kind: Abilities) -> list[Operation]:
        if self.task == "speech":
            return [Operation.TRANSCRIBE, Operation.TRANSLATE]
        operations = [Operation.CHAT, Operation.COMPLETIONS] if generates(self.task) else []
        if self.task != "generate" and kind.embeddings:
            operations += [Operation.EMBEDDINGS] if self.task != "rerank" else []
            operations.append(Operation.RERANK)  # an embedding model ranks by likeness
        if kind.counts or self.settings.tokenizer:
            operations += [Operation.COUNT, Operation.TOKENIZE, Operation.DETOKENIZE]
        return operations

    @property
    def task_is_unknown(self) -> bool:
        """Nothing tells yet what it does, and only a request may start its engine."""
        return not self.task and all(one.unheard for one in self.engines)


def generates(task: str | None) -> bool:
    return task not in ("embed", "rerank", "speech")


def tightest(*limits: int | None) -> int | None:
    """The lowest of those that are set."""
    return min(filter(None, limits), default=None)
