"""Reads YAML as people write it.

The schema, not YAML's guesswork, decides each value's type, so `no` stays a name and "60" becomes
a number.
"""

import math
import re
import shlex
from collections.abc import Mapping
from typing import Any

import yaml

from llm_server.config.blanks import LOADER, line_with_a_stray_tab, with_plain_layout
from llm_server.config.limits import NUMERIC_LIMITS
from llm_server.config.problems import Place, Problems, nearest
from llm_server.config.settings import Document
from llm_server.config.text import NotTextError, decode

_NUMBER = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?) ?(k|m|g|kb|mb|gb|kib|mib|gib)?")
_MONEY_LIMITS = ("budget_per_month", "budget_per_member")
_SCALES = {"k": 1, "m": 2, "g": 3}
_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)\}")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TYPOGRAPHIC_QUOTES = "\u201c\u201d\u2018\u2019"
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


def read_document(
    raw: bytes, schema: Document, environ: Mapping[str, str], problems: Problems
) -> Document:
    root, text = None, ""
    try:
        text = decode(raw)
        if line := line_with_a_stray_tab(text):
            problems.add(
                (), "this line is indented with a tab, others with spaces; use spaces", line
            )
        else:
            root = yaml.compose(with_plain_layout(text), LOADER)
    except NotTextError as error:
        problems.add((), "save the file as UTF-8", error.line)
    except yaml.YAMLError as error:
        _note_bad_yaml(error, text, problems)
    document = _Reader(schema, environ, problems).value(root, schema, ()) if root else None
    problems.raise_any()
    return document or {}


def _note_bad_yaml(error: yaml.YAMLError, text: str, problems: Problems) -> None:
    mark = getattr(error, "problem_mark", None)
    cause = getattr(error, "problem", None) or getattr(error, "reason", "unreadable")
    line = "".join(text.split("\n")[mark.line : mark.line + 1]) if mark else ""
    if variable := re.search(r"""(?:[:,\[]\s*)[^\s"',]*(\$\{\w+\})""", line):
        cause = f'between braces or brackets, a variable needs quotes, as in "{variable[1]}"'
    elif re.match(r" *\t", line):
        cause = "this line is indented with a tab; use spaces"
    problems.add((), f"not valid YAML: {cause}", mark.line + 1 if mark else None)


def parse_number(text: str) -> int | float | None:
    """`1_000`, `10k`, `1.5M` and `20MiB`. None where the text is no number, or is ambiguous."""
    text = text.strip().lower().replace("_", "")
    if re.fullmatch(r"[-+]?\d{1,30}", text):
        return int(text)
    found = _NUMBER.fullmatch(text)
    if not found:
        return None
    unit = found[2] or ""
    number: float = float(found[1]) * (1024 if "i" in unit else 1000) ** _SCALES.get(unit[:1], 0)
    if not math.isfinite(number):
        return None
    return round(number) if abs(number - round(number)) < 1e-9 else number


class _Reader:
    """Turns YAML nodes into values, reading each as the type that the schema expects."""

    def __init__(self, root: Document, environ: Mapping[str, str], problems: Problems) -> None:
        self._definitions = root["$defs"]
        self._environ = environ
        self._problems = problems

    def value(self, node: yaml.Node, schema: Document, place: Place) -> Any:
        if "$ref" in schema:
            schema = self._definitions[schema["$ref"].rpartition("/")[2]]
        self._problems.lines.setdefault(place, node.start_mark.line + 1)
        types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        if node.tag == _NULL:
            return self._nothing(place) if node.value == "" else None
        if "array" in types and place[-2:] in (("launch", "args"), ("launch", "command")):
            return self._words(node, schema["items"], place)
        if "array" in types:
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            return [self.value(item, schema["items"], (*place, i)) for i, item in enumerate(items)]
        if isinstance(node, yaml.MappingNode) and "object" in types:
            return self._mapping(node, schema, place)
        if isinstance(node, yaml.ScalarNode) and types[0] != "object":
            return self._scalar(node, schema, types[0], place)
        expected = "`name: value` entries" if "object" in types else "a single value"
        self._problems.add(place, f"expected {expected}")
        return None

    def _nothing(self, place: Place) -> Document | None:
        """The value of a key that has nothing after its colon."""
        is_limit = place[:1] in (("tiers",), ("groups",), ("models",)) and len(place) > 2
        if is_limit and place[-1] in (*NUMERIC_LIMITS, "models", *_MONEY_LIMITS):
            self._problems.add(place, "it has no value; give one, or for no limit, remove the line")
        return {} if place == ("batches",) else None

    def _words(self, node: yaml.Node, schema: Document, place: Place) -> list[str]:
        """A command's arguments, as a list, or as they are typed in a shell."""
        is_list, words = isinstance(node, yaml.SequenceNode), list[str]()
        for index, item in enumerate(node.value if is_list else [node]):
            text = self.value(item, schema, (*place, index)) or ""
            has_value = re.fullmatch(r"(?s)(--[\w.-]+) +(.+)", text)
            try:
                if is_list and has_value and has_value[2].startswith(("{", "[")):
                    words += has_value.groups()  # JSON, whose quotes are its own
                else:
                    words += shlex.split(text) if has_value or not is_list else [text]
            except ValueError as error:
                self._problems.add(place, f"these arguments cannot be split: {error}")
        return words

    def _mapping(self, node: yaml.MappingNode, schema: Document, place: Place) -> Document:
        known = schema.get("properties", {})
        inherited: Document = {}
        own: Document = {}
        seen: dict[str, int] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if key.tag == _MERGE and value is not node:
                for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    inherited = {**(self.value(parent, schema, place) or {}), **inherited}
                continue
            self._problems.lines[(*place, name)] = line
            inner = known.get(name, schema["additionalProperties"])
            if not isinstance(key, yaml.ScalarNode) or name[:1] in tuple(_TYPOGRAPHIC_QUOTES):
                self._problems.add(place, "a key must be plain text, or in straight quotes", line)
            elif name in seen:
                self._problems.add(
                    place, f"'{name}' is set twice; first on line {seen[name]}", line
                )
            elif not inner:
                self._problems.add(place, f"unknown key '{name}'; {nearest(name, known)}", line)
            elif (read := self.value(value, inner, (*place, name))) is not None:
                own[name] = read
            elif name not in known:
                own[name] = {} if inner.get("type", "object") == "object" else ""
            seen[name] = line
        return {**inherited, **own}

    def _scalar(self, node: yaml.ScalarNode, schema: Document, kind: str, place: Place) -> Any:
        text = _VARIABLE.sub(lambda found: self._variable(found, place), node.value)
        word = text.strip().lower()
        if not node.style and text[:1] in tuple(_TYPOGRAPHIC_QUOTES):
            self._problems.add(place, 'use straight quotes ("), not typographic ones')
        elif "enum" in schema:
            if word not in schema["enum"]:
                self._problems.add(
                    place, f"unknown value '{text}'; {nearest(word, schema['enum'])}"
                )
            return word
        elif kind == "boolean":
            if word not in _BOOLEANS:
                self._problems.add(place, f"'{text}' is neither true nor false")
            return _BOOLEANS.get(word)
        elif kind != "string":
            number = parse_number(text)
            if re.fullmatch(r"[1-9]\d*\.000", word) and kind == "integer":
                number = None  # one, or a thousand?
            if str(place[-1]).endswith("_seconds") and word[-1:].isalpha():
                number = None  # 2m is not two million seconds
            if number is None:
                self._problems.add(place, f"'{text}' is not a plain number, such as 1000 or 0.5")
            return number
        return text

    def _variable(self, found: re.Match[str], place: Place) -> str:
        if found[1]:
            return found[0][1:]
        if found[2] not in self._environ:
            self._problems.add(place, f"the environment variable {found[2]} is not set")
        return self._environ.get(found[2], "")
