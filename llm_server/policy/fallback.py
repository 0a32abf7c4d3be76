"""Which model answers a request that its own cannot. No I/O."""

from collections.abc import Sequence

from llm_server.config.settings import Config, Limits, ModelSettings
from llm_server.policy.catalog import Catalog, Model
from llm_server.protocol.errors import ApiError
from llm_server.protocol.job import Operation

# The errors which say that the model is away or too busy, and that the request was not at fault.
_ABOUT_THE_MODEL = frozenset(
    {"engine_unavailable", "engine_error", "model_loading", "model_not_loaded", "model_not_found"}
)


def may_move(error: ApiError, settings: ModelSettings | None) -> bool:
    if error.code in ("queue_timeout", "overloaded"):
        return bool(settings and settings.fallback_after_seconds is not None)
    return error.code in _ABOUT_THE_MODEL


def settings_of(name: str, config: Config, limits: Sequence[Limits]) -> ModelSettings | None:
    """By a name from a request. It works for a model whose engine has never answered, too."""
    wanted = (name or config.default_model or "").casefold()
    for own, settings in config.models.items():
        names = [own, *settings.aliases]
        if wanted in map(str.casefold, names) and all(one.allows(names) for one in limits):
            return settings
    return None


def fallback_of(
    settings: ModelSettings | None, operation: Operation, limits: Sequence[Limits], catalog: Catalog
) -> Model | None:
    """None unless it can take the request, and the caller may use it."""
    model = catalog.find(settings.fallback, limits) if settings and settings.fallback else None
    if model and operation in model.operations and (model.serving or not model.down):
        return model
    return None
