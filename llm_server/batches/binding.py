"""Binds a batch to its models, so that no later change lets another model answer it. No I/O.

What a name means can change: the default model, an alias, the model for unknown names, and even a
model's own id, once that becomes another's alias. So the batch gets each meaning when it is made.
"""

from collections.abc import Sequence
from contextlib import suppress

from llm_server.config.limits import Limits
from llm_server.policy.catalog import Catalog, has_no_engine, not_found
from llm_server.policy.changes import Changes
from llm_server.policy.model import Model
from llm_server.protocol.errors import ApiError, engine_unavailable
from llm_server.protocol.job import Operation

_DEFAULT, _ANY_OTHER = "", "*"


def bind(
    catalog: Catalog, operation: Operation, limits: Sequence[Limits], default: str = ""
) -> dict[str, str]:
    """`default` is the name of the model for rows that name none, if the client gave one."""
    bound = {}
    for name in (_DEFAULT, *catalog.names()):
        with suppress(ApiError):
            bound[name] = catalog.meant_by(name, operation, limits).id
    bound = {name.casefold(): meant for name, meant in reversed(bound.items())} | bound
    if default:
        bound[_DEFAULT] = catalog.meant_by(default, operation, limits).id
    if catch_all := catalog.catch_all(operation, limits):
        bound[_ANY_OTHER] = catch_all.id
    return bound


def bound_model(
    bound: dict[str, str],
    name: str,
    catalog: Catalog,
    operation: Operation,
    limits: Sequence[Limits],
    changes: Changes,
) -> Model:
    """The model for a row with this name. Raises a 503 while no engine has it.

    If the default model was not known when the batch was made, it is added to `bound` now.
    """
    if not name and _DEFAULT not in bound:
        bound[_DEFAULT] = catalog.meant_by(name, operation, limits).id
    named = catalog.find(name, ())
    meant = bound.get(name) or bound.get(name.casefold().removesuffix("[1m]"))
    meant = meant or (named.id if named else bound.get(_ANY_OTHER))
    if not meant:
        raise not_found(name) if catalog.complete else engine_unavailable()
    if not (model := catalog.by_ids.find(meant, ())) or not model.engines or model.id != meant:
        raise has_no_engine(meant)
    if name and meant == bound.get(_ANY_OTHER) and named is not model:
        changes.change("model", "replaced by the catch-all model")
    return model
