"""Which model answers a request that its own cannot. No I/O."""

from collections.abc import Sequence

from llm_server.config.limits import Limits
from llm_server.config.settings import ModelSettings
from llm_server.policy.catalog import Catalog
from llm_server.policy.model import Model
from llm_server.policy.plan import Plan
from llm_server.protocol.errors import ApiError, engine_unavailable
from llm_server.protocol.job import Operation

TOO_LONG_A_WAIT = ("queue_timeout", "overloaded")
# The errors which say that the model is away or too busy, and that the request was not at fault.
_ABOUT_THE_MODEL = frozenset(
    {"engine_unavailable", "engine_error", "model_loading", "model_not_loaded"}
)


def may_move(error: ApiError, settings: ModelSettings, max_wait: float | None) -> bool:
    """A client's `max_wait` can end its request sooner, but cannot make it move sooner."""
    if error.code in TOO_LONG_A_WAIT:
        patience = settings.fallback_after_seconds
        return patience is not None and (max_wait is None or max_wait >= patience)
    return error.code in _ABOUT_THE_MODEL


def fallback_of(
    settings: ModelSettings | None, operation: Operation, limits: Sequence[Limits], catalog: Catalog
) -> Model | None:
    """None unless it can take the request, and the caller may use it."""
    model = catalog.find(settings.fallback, limits) if settings and settings.fallback else None
    if model and operation in model.operations and (model.serving or not model.down):
        return model
    return None


def has_room(fallback: Plan, own: Plan | None) -> bool:
    """False if the prompt is likely to be too long for the fallback, and only for that."""
    return not _overflows(fallback) or bool(own and _overflows(own))


def fallback_failure(error: ApiError, own: Plan | None) -> ApiError:
    """The error for a request that its own model could not take, and that its fallback failed.

    A 400 would blame the request. An agent would even shorten its history, for a context that it
    never asked for.
    """
    is_too_long = error.code == "context_length_exceeded"
    if error.status != 400 or (is_too_long and own and _overflows(own)):
        return error
    cause = "is too small for this request." if is_too_long else f"refused it: {error.message}"
    return engine_unavailable(f"The model is not available right now, and its fallback {cause}")


def _overflows(plan: Plan) -> bool:
    context = plan.model.context
    return context is not None and max(plan.sizes, default=0) >= context
