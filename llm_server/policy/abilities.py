"""Fits a request's fields to what its model's engines take."""

from llm_server.policy.changes import Changes
from llm_server.policy.model import Model
from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.events import Json

# Leaving one of these out would answer another question than the one asked.
ESSENTIAL = frozenset({"tools", "response_format", "structured_outputs", "echo", "suffix"})
ALWAYS_SENT = frozenset({"messages", "prompt", "input", "query", "tokens"})
# The values that ask for nothing. Any other field asks for nothing when it is false.
_NEUTRAL: Json = {
    **dict.fromkeys(("n", "temperature", "top_p", "repetition_penalty"), (1,)),
    **dict.fromkeys(("min_p", "frequency_penalty", "presence_penalty", "top_logprobs"), (0,)),
    "top_k": (0, -1),
    "tool_choice": ("auto",),
    "parallel_tool_calls": (True,),
    "encoding_format": ("float",),
}


def within_abilities(
    fields: Json, model: Model, used_by_us: frozenset[str], changes: Changes
) -> Json:
    """`used_by_us` stay although the engine does not know them."""
    for entry in model.unsupported_fields:
        name, _, kind = entry.partition(".")
        if name in fields and name not in used_by_us and _asks_for(name, kind, fields[name]):
            raise _unsupported(name, f"`{kind or name}`")
    if (taken := model.abilities.fields) is None:
        return fields
    for name in sorted(fields.keys() - taken - ALWAYS_SENT - used_by_us):
        value = fields.pop(name)
        if name in ESSENTIAL and value:
            raise _unsupported(name, "this")
        if name != "n":
            changes.change(name, "dropped: this model's engine does not take it")
    return fields


def _asks_for(name: str, kind: str, value: object) -> bool:
    if kind:
        return isinstance(value, dict) and value.get("type") == kind
    return not is_neutral(name, value)


def is_neutral(name: str, value: object) -> bool:
    return value in _NEUTRAL[name] if name in _NEUTRAL else value is False


def _unsupported(name: str, what: str) -> ApiError:
    return invalid(name, f"this model's engine does not support {what}")
