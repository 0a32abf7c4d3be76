"""The arguments of operations on accounts. Each gives a JSON Schema and a command's option."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from llm_server.config.limits import NUMERIC_LIMITS
from llm_server.protocol.events import Json

MAY_BE_ZERO = ("queued", "idle_tokens_per_day")  # any other limit is at least 1
WHEN = "A duration (30d), a date or time (2030-01-31; UTC unless it says otherwise), or never."


@dataclass(frozen=True)
class Argument:
    """One argument of an operation."""

    name: str
    schema: Json
    help: str = ""
    required: bool = False  # on the command line, it is then given without a flag
    # The command's flags for it. None means --NAME. With an empty list, only the API has it.
    flags: Sequence[str] | None = None
    metavar: str | None = None
    secret: bool = False  # it is kept out of the audit trail

    def needed(self) -> Self:
        return replace(self, required=True)

    def saying(self, help: str) -> Self:
        return replace(self, help=help)


def text(longest: int, shortest: int = 0) -> Json:
    return {"type": "string", "minLength": shortest, "maxLength": longest}


def number(least: int, most: int) -> Json:
    return {"type": "integer", "minimum": least, "maximum": most}


def one_of(*values: str) -> Json:
    return {"enum": list(values)}


def flag(name: str, help: str = "", flags: Sequence[str] | None = None) -> Argument:
    return Argument(name, {"type": "boolean"}, help, flags=flags)


def moment(name: str, help: str = WHEN, flags: Sequence[str] | None = None) -> Argument:
    return Argument(name, text(64), help, flags=flags)


def limits(help: str, with_models: bool = True) -> Argument:
    """A limit that is given as null is lifted."""
    known = {name: number(int(name not in MAY_BE_ZERO), 10**12) for name in NUMERIC_LIMITS}
    if with_models:
        known["models"] = {"type": "array", "maxItems": 256, "items": text(512, 1)}
    schema = schema_of(Argument(*pair) for pair in known.items())
    return Argument("limits", schema, help, flags=["--limit"], metavar="NAME=VALUE")


def schema_of(arguments: Iterable[Argument]) -> Json:
    """Null stands for an argument that is left out."""
    properties, required = {}, []
    for one in arguments:
        schema = properties[one.name] = one.schema | ({"description": one.help} if one.help else {})
        if one.required:
            required.append(one.name)
        elif "enum" in schema:
            schema["enum"] = [*schema["enum"], None]
        else:
            schema["type"] = [schema["type"], "null"]
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | ({"required": required} if required else {})


USER = Argument("user", text(128, 1))
TIER = Argument("tier", text(64, 1))
GROUP = Argument("group", text(64, 1))
LABEL = Argument("label", text(200))
EXPIRES = moment("expires")
KEY_LIMITS = limits("A limit tighter than the tier's, such as tokens_per_day=100k or models=a,b.")
