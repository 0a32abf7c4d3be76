"""Leaves out those of a model's engines that cannot serve this request."""

from collections.abc import Callable
from functools import partial

from llm_server.policy.abilities import ESSENTIAL
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.quirks import images_in
from llm_server.policy.steps.draft import Draft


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


def _keep(draft: Draft, suits: Callable[[EngineCard], bool]) -> None:
    """If none suits, all stay, and a later step or the engine itself says what is wrong."""
    unsuited = [engine.id for engine in draft.model.engines if not suits(engine)]
    if len(unsuited) < len(draft.model.engines):
        draft.model = draft.model.without(unsuited)
