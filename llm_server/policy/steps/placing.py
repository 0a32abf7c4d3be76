"""Leaves out those of a model's engines that cannot serve this request."""

from collections.abc import Callable
from functools import partial

from llm_server.policy.abilities import ALWAYS_SENT, ESSENTIAL, is_neutral
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.quirks import images_in
from llm_server.policy.steps.draft import Draft


def choose_by_route(draft: Draft) -> None:
    model, operation = draft.model, draft.job.operation
    _keep(draft, lambda one: operation in model.operations_on(model.kinds[one.kind]))


def choose_by_ability(draft: Draft) -> None:
    if len(draft.model.engines) == 1:
        return
    model = draft.model
    # An optional engine that is away must not promise a context that the others lack.
    most = model.lasting.context or 0
    _keep(
        draft, lambda one: one.serving or not one.optional or (model.context_of(one) or 0) <= most
    )
    needs = [name for name in sorted(ESSENTIAL) if draft.body.get(name) or draft.fields.get(name)]
    if any(images_in(draft.fields.get("messages", []))):
        needs.append("images")
    for need in needs:
        _keep(draft, partial(model.can, need=need))
    if (choices := draft.body.get("n", 1)) > 1:
        _keep(draft, lambda one: model.kinds[one.kind].lists)
        _keep(draft, lambda one: one.slots - one.reserved >= choices)
    if draft.body.get("min_tokens"):
        _prefer(draft, partial(model.can, need="min_tokens"))


def choose_by_fields(draft: Draft) -> None:
    """So a field is dropped only if no engine that takes it is there."""
    if len((model := draft.model).engines) == 1:
        return
    for name in sorted(draft.fields.keys() - ALWAYS_SENT - {"n", draft.job.operation.input_field}):
        if is_neutral(name, draft.fields[name]):
            continue
        if name in model.unsupported_fields:  # such a field is refused, and not dropped
            _keep(draft, partial(model.can, need=name))
        else:
            _prefer(draft, partial(model.can, need=name))


def choose_by_size(draft: Draft) -> None:
    """The size is an estimate. An engine that refuses the prompt hands it on to a larger one."""
    model, job = draft.model, draft.job
    if len(model.engines) == 1 or not job.operation.uses_model:
        return
    prompt = max(draft.sizes.likely, default=0)

    def has_room(engine: EngineCard) -> bool:
        context = model.context_of(engine)
        if context is None or context == model.context:
            return True
        # With no limit from the client, half of the context is room enough for a reply.
        reply = job.max_tokens if draft.limit_field else min(job.max_tokens, context // 2)
        return prompt + reply <= context

    _keep(draft, has_room)


def _prefer(draft: Draft, suits: Callable[[EngineCard], bool]) -> None:
    """For what a request can do without: it gives up no context, and waits for no engine."""
    model = draft.model
    whole = (one for one in model.engines if model.context_of(one) in (None, model.context))
    if any(engine.serving and suits(engine) for engine in whole):
        _keep(draft, suits)


def _keep(draft: Draft, suits: Callable[[EngineCard], bool]) -> None:
    """If none suits, all stay, and a later step or the engine itself says what is wrong."""
    unsuited = [engine.id for engine in draft.model.engines if not suits(engine)]
    if len(unsuited) < len(draft.model.engines):
        draft.model = draft.model.without(unsuited)
