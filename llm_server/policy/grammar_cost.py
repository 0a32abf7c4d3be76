"""Estimates how long vLLM takes to turn a JSON Schema or a regex into a grammar. No I/O.

It reads the schema on its API server's event loop, which stops every stream, and then compiles it
in a thread. The numbers here are milliseconds of each; `bench/run grammars` checks them.
"""

import math
import re
from collections import defaultdict
from typing import Any
from urllib.parse import unquote

from llm_server.protocol.errors import invalid
from llm_server.protocol.json_body import MAX_DEPTH

QUICK_READING_MS = 15  # about a token's time, so that nobody notices
MAX_READING_MS = 120
MAX_COMPILING_MS = 8000
MAX_NAME = 256  # a far longer one crashes the engine, where other properties are allowed

_HOLD_SCHEMAS_BY_NAME = (
    "properties",
    "patternProperties",
    "$defs",
    "definitions",
    "dependentSchemas",
)
_HOLD_SCHEMAS = (
    *("anyOf", "oneOf", "allOf", "prefixItems", "items", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "contains"),
    *("not", "if", "then", "else"),
)
# xgrammar has a grammar of its own for each of these formats, and then ignores a string's pattern.
_KNOWN_FORMATS = (
    *("email", "date", "time", "date-time", "duration", "ipv4", "ipv6", "hostname", "uuid"),
    *("uri", "uri-reference", "uri-template", "json-pointer", "relative-json-pointer"),
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_REGEX_PART = re.compile(
    r"(?s)\{(?P<least>\d*)(?P<comma>,?)(?P<most>\d*)\}|\[\^?(?:\\.|[^\]\\])*+\]?|\(\?[:=!]|\\.|."
)
_BROAD = re.compile(r"\.$|\[\^|.*\\[SWDpP]|\[.*(?:\\[ux]|[^\0-\x7f])")
_LETTERS = re.compile(r"\\w|\[.*(?:\\w|[g-zG-Z]|-[{-~])")


class GrammarCost:
    """The cost of all that one request has compiled, by cause. `factor` raises the bounds."""

    def __init__(self, field: str, factor: float = 1) -> None:
        self._field = field
        self._most_reading = factor * MAX_READING_MS
        self._most_compiling = factor * MAX_COMPILING_MS
        self._reading: defaultdict[str, float] = defaultdict(float)
        self._compiling: defaultdict[str, float] = defaultdict(float)
        self._branches = 0
        self._seen: set[int] = set()
        self._lengths: set[tuple[float, float]] = set()

    @property
    def reading_ms(self) -> float:
        return sum(self._reading.values())

    def add_schema(self, root: object) -> None:
        pending = [root]
        while pending:
            schema = pending.pop()
            if isinstance(schema, list):
                pending += schema
                self._add("too many subschemas", 0.01 * len(schema), 0.1 * len(schema))
            elif isinstance(schema, dict) and id(schema) not in self._seen:
                self._seen.add(id(schema))
                self._add_keywords(schema)
                pending += (schema[name] for name in _HOLD_SCHEMAS if name in schema)
                pending += (list(_mapping(schema, name).values()) for name in _HOLD_SCHEMAS_BY_NAME)
                if isinstance(schema.get("$ref"), str):
                    # Follow the reference too, since it can point to a place that this walk would
                    # not visit.
                    pending += (_resolved(root, steps) for steps in _readings(schema["$ref"]))

    def add_choices(self, values: list[Any]) -> None:
        lengths = [len(str(value)) for value in values]
        long = sum(length**2 for length in lengths) * 4e-7 + 0.005 * sum(lengths)
        self._add(
            "too many or too long choices", 0.004 * len(values), 3e-5 * len(values) ** 2 + long
        )

    def add_regex(self, pattern: str) -> None:
        """A repeat with a count is written out, so nested ones multiply."""
        cause = "a regex that is too long, or has large or nested repeats; try maxLength"
        self._add(cause, 0.01 * len(pattern), 0.01 * len(pattern))
        groups = [0.0]  # the cost of each open group
        last = optional = 0.0  # that of the last atom, and of all optional ones
        for found in _REGEX_PART.finditer(pattern):
            part = found[0]
            if part[0] == "(":
                groups.append(0)
            elif part == ")" and len(groups) > 1:
                groups[-2] += (last := groups[-1])
                groups.pop()
            elif part in "?*+":
                optional += last * (part == "?")
            elif found["least"] or found["most"]:
                count = int((found["most"] or found["least"]).lstrip("0")[:12] or 0)
                self._add(cause, min(last, 6) * 7e-5 * count**2, 0)
                more = last * (min(count, 128) - 1) * (1 + (last > 6 and bool(found["comma"])) * 5)
                groups[-1] += max(more, 0)
                last += max(more, 0)
            else:
                last = 6 if _BROAD.match(part) else 1.5 if _LETTERS.match(part) else 0.05
                groups[-1] += last
            if groups[-1] > self._most_compiling:
                break
        self._add(cause, 0.002 * sum(groups), sum(groups) * (1 + optional / 20))

    def _add_keywords(self, schema: dict[str, Any]) -> None:
        self._add("too many subschemas", 0.025, 0.3)
        kinds = schema.get("type")
        if isinstance(kinds, list) and len(set(map(str, kinds))) < len(kinds):
            raise invalid(self._field, "a schema's `type` names one type twice")
        self._add_properties(schema)
        self._add_unions(schema)
        if "$ref" in schema:
            self._add("too many references", 0.06, 0.5)
        for values in (_items(schema, "enum"), [schema["const"]] if "const" in schema else []):
            self.add_choices(values)
        own_pattern = None if schema.get("format") in _KNOWN_FORMATS else schema.get("pattern")
        for pattern in (own_pattern, *_mapping(schema, "patternProperties")):
            if isinstance(pattern, str):
                self.add_regex(pattern)
        if "format" in schema:
            self._add("too many strings with a format", 0.3, 4)
        self._add_length_limits(schema)
        if count := max(_number(schema, "minItems"), _number(schema, "maxItems")):
            self._add(
                "large limits on the items of arrays",
                0.01 * min(count, 128) + 0.0015 * count,
                0.06 * min(count, 128),
            )
        digits = sum(min(len(str(schema[name])), 20) for name in _BOUNDS if name in schema)
        self._add("too many numbers with long bounds", 0.025 * digits, 0.1 * digits)

    def _add_length_limits(self, schema: dict[str, Any]) -> None:
        """Strings with the same limits share their work, and so do those with short ones."""
        limits = _number(schema, "minLength"), _number(schema, "maxLength")
        if max(limits) > 1:
            compiling = 1 if limits in self._lengths else 400 if max(limits) > 128 else 45
            self._lengths.add(limits)
            self._add("too many different limits on the length of strings", 0.03, compiling)

    def _add_properties(self, schema: dict[str, Any]) -> None:
        names = _mapping(schema, "properties")
        if (longest := max(map(len, names), default=0)) > MAX_NAME:
            raise invalid(self._field, f"a property's name has over {MAX_NAME} characters")
        optional = len(names.keys() - map(str, _items(schema, "required")))
        optional += len(_mapping(schema, "patternProperties"))
        self._add(
            "too many optional properties in one object", 4e-5 * optional**2, 0.003 * optional**2
        )
        if "minProperties" in schema or "maxProperties" in schema:
            cause = "minProperties or maxProperties beside many properties"
            self._add(cause, 0.002 * len(names) ** 2, 0.0015 * len(names) ** 3)
        if names and any(
            schema.get(f"{one}Properties", False) is not False
            for one in ("additional", "unevaluated")
        ):
            cause = "too many objects, or too long names, beside additionalProperties"
            self._add(cause, 0.05, 15 + 20 * max(0, longest - 24) + 2 * len(names))

    def _add_unions(self, schema: dict[str, Any]) -> None:
        before = self._branches
        self._branches += len(_items(schema, "anyOf")) + len(_items(schema, "oneOf"))
        self._add("too many alternatives", 0, 0.003 * (self._branches**2 - before**2))
        # Each way to choose from the unions under one allOf is written out.
        parts = [part for part in _items(schema, "allOf") if isinstance(part, dict)][:64]
        ways = math.prod(
            len(_items(one, "anyOf") or _items(one, "oneOf")) or 1 + ("$ref" in one)
            for one in parts
        )
        self._add("too many unions under one allOf", 0.25 * min(ways - 1, 10**6), 0)

    def _add(self, cause: str, reading: float, compiling: float) -> None:
        for costs, more, most in (
            (self._reading, reading, self._most_reading),
            (self._compiling, compiling, self._most_compiling),
        ):
            if more:
                costs[cause] += more
                if sum(costs.values()) > most:
                    worst = max(costs, key=costs.__getitem__)
                    raise invalid(
                        self._field, f"this is too slow for the engine to enforce: it has {worst}"
                    )


def _mapping(schema: dict[str, Any], name: str) -> dict[str, Any]:
    return value if isinstance(value := schema.get(name), dict) else {}


def _items(schema: dict[str, Any], name: str) -> list[Any]:
    return value if isinstance(value := schema.get(name), list) else []


def _number(schema: dict[str, Any], name: str) -> float:
    return min(max(value, 0), 1e18) if isinstance(value := schema.get(name), int | float) else 0


def _readings(reference: str) -> tuple[list[str], list[str]]:
    """Splits a `$ref` into path steps in two ways: as the standard does, and as xgrammar does.

    xgrammar decodes no escapes and skips empty steps, so the two can lead to different schemas.
    """
    steps = unquote(reference).split("/")[1:]
    decoded = [step.replace("~1", "/").replace("~0", "~") for step in steps[:MAX_DEPTH]]
    return decoded, list(filter(None, reference.split("/")[1:]))[:MAX_DEPTH]


def _resolved(root: Any, steps: list[str]) -> object:
    for step in steps:
        if isinstance(root, list):
            root = (
                root[int(step)]
                if re.fullmatch(r"[0-9]{1,6}", step) and int(step) < len(root)
                else None
            )
        else:
            root = root.get(step) if isinstance(root, dict) else None
    return root
