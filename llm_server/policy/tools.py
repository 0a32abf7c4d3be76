"""Tools and output formats: the fields that the engine compiles into a grammar."""

import re

import orjson

from llm_server.policy.changes import Changes
from llm_server.policy.content import string
from llm_server.policy.grammar_cost import GrammarCost
from llm_server.policy.references import point_at_own_ids
from llm_server.policy.spellings import refuse_grammar, schema_from
from llm_server.policy.validation import note_dropped, pick
from llm_server.protocol.errors import invalid, shorten
from llm_server.protocol.events import Json

MAX_FORMAT_BYTES = 128 * 1024
MAX_TOOLS_BYTES = 1024 * 1024
MAX_TOOLS = 4096  # with those in namespaces and in the history

_OUTSIDE_REFERENCE = re.compile(rb'"\$(?:ref|dynamicRef|recursiveRef)":"(?!#)')
_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_CONSTRAINTS = ("json", "regex", "choice", "json_object")
_ABOUT_TOOLS = frozenset(
    {"tools", "tool_choice", "parallel_tool_calls", "functions", "function_call"}
)


def tool_fields(body: Json, changes: Changes) -> Json:
    if _ABOUT_TOOLS.isdisjoint(body):
        return {}
    functions = [one for tool in body.get("tools", ()) if (one := _as_function(tool, changes))]
    choice, choice_field = body.get("tool_choice"), "tool_choice"
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        functions, choice = _only_allowed(functions, choice.get("allowed_tools") or choice, changes)
    fields = pick(body, "parallel_tool_calls")
    if uses_legacy_functions(body):
        functions = body["functions"]
        choice, choice_field = body.get("function_call"), "function_call"
        choice = {"function": choice} if isinstance(choice, dict) else choice
        fields["parallel_tool_calls"] = False
    else:
        for name in ("functions", "function_call"):
            if functions and body.get(name):
                changes.change(name, "dropped: `tools` is set")
    if not functions:
        if choice not in (None, "auto", "none"):
            raise invalid(choice_field, "a tool call is required, but no tools were given")
        for name in pick(body, "tools", "tool_choice", "parallel_tool_calls"):
            changes.note(name, "dropped: there are no tools")
        return {}
    for function in functions:
        note_dropped(function, frozenset(_FUNCTION_KEYS), "tools[].function", changes)
    fields["tools"] = [
        {"type": "function", "function": pick(function, *_FUNCTION_KEYS)} for function in functions
    ]
    schemas = [function.get("parameters") for function in functions]
    _check_schemas("tools", fields["tools"], schemas, MAX_TOOLS_BYTES)
    if isinstance(choice, dict):
        name = _name_of(choice) or choice.get("type") or ""
        if all(function["name"] != name for function in functions):
            raise invalid(choice_field, f"there is no tool named '{shorten(name)}'")
        choice = {"type": "function", "function": {"name": name}}
    if choice:
        fields["tool_choice"] = choice
    return fields


def _only_allowed(
    functions: list[Json], allowed: Json, changes: Changes
) -> tuple[list[Json], Json | str]:
    """The tools and the choice that stand for `allowed_tools`, which engines do not know."""
    names, mode = set(map(_name_of, allowed.get("tools") or ())), allowed.get("mode") or "auto"
    kept = [function for function in functions if function["name"] in names]
    if mode == "required" and len(kept) == 1:  # so the prompt stays the same, and cached
        return functions, {"function": pick(kept[0], "name")}
    if len(kept) < len(functions):
        changes.note("tools", "without those that `allowed_tools` leaves out")
    return kept, mode


def _name_of(tool: Json) -> str:
    return string((tool.get("function") or tool.get("custom") or tool).get("name"))


def _as_function(tool: Json, changes: Changes) -> Json | None:
    kind = tool.get("type") or "function"
    if kind == "custom":
        return custom_as_function(tool.get("custom") or tool)
    if kind != "function":
        drop_built_in(kind, changes)
    return tool["function"] if kind == "function" else None


def drop_built_in(kind: str, changes: Changes) -> None:
    """Records that a provider's built-in tool, such as web search, was dropped.

    This is not an error, since clients declare such tools by default and work without them.
    """
    changes.change("tools", f"without the built-in tool '{shorten(kind, 60)}'")


def custom_as_function(tool: Json) -> Json:
    """Engines know only functions. A custom tool becomes one that takes a text."""
    function = {**pick(tool, "name", "description"), "parameters": _TEXT_INPUT}
    layout = tool.get("format") or {}
    nested = layout.get("grammar")
    if grammar := string((nested if isinstance(nested, dict) else layout).get("definition")):
        described = function.get("description", "")
        function["description"] = f"{described}\n`input` follows this grammar:\n{grammar}"
    return function


def custom_tools(body: Json) -> list[str]:
    return [_name_of(tool) for tool in body.get("tools", ()) if tool.get("type") == "custom"]


def uses_legacy_functions(body: Json) -> bool:
    return bool(body.get("functions")) and {"function", "custom"}.isdisjoint(
        tool.get("type") or "function" for tool in body.get("tools", ())
    )


def format_fields(body: Json, changes: Changes) -> Json:
    fields: Json = {}
    wanted = body.get("response_format")
    if wanted and wanted["type"] != "text":
        fields["response_format"] = {"type": wanted["type"]}
        if wanted["type"] == "json_object" and wanted.get("schema"):  # llama.cpp's spelling
            wanted = {
                "type": "json_schema",
                "json_schema": {"schema": schema_from("response_format.schema", wanted["schema"])},
            }
            fields["response_format"]["type"] = "json_schema"
        if wanted["type"] == "json_schema":
            described = pick(wanted["json_schema"], "name", "description", "schema", "strict")
            fields["response_format"]["json_schema"] = {"name": "response", **described}
    if given := body.get("structured_outputs"):
        for name in ("grammar", "structural_tag"):
            if given.get(name):
                refuse_grammar(f"structured_outputs.{name}")
        note_dropped(given, frozenset(_CONSTRAINTS), "structured_outputs", changes)
        constraints = {
            name: value
            for name, value in pick(given, *_CONSTRAINTS).items()
            if value or value == {}
        }
        if "json" in constraints:
            constraints["json"] = schema_from("structured_outputs.json", constraints["json"])
        if len(constraints) + len(fields) > 1:
            raise invalid("structured_outputs", "only one output format can apply")
        if constraints:
            fields["structured_outputs"] = constraints
    for name, value in fields.items():
        schema = value.get("json") or value.get("json_schema", {}).get("schema")
        _check_schemas(name, value, [schema], MAX_FORMAT_BYTES)
    return fields


def grammar_reading_ms(fields: Json, factor: float = 1) -> float:
    """How long the engine's streams stop for the grammars in these fields. Refuses slow ones."""
    wanted, choice = fields.get("structured_outputs", {}), fields.get("tool_choice")
    functions = [tool["function"] for tool in fields.get("tools", ())]
    if not (wanted or functions or "response_format" in fields):
        return 0
    output = GrammarCost("structured_outputs" if wanted else "response_format", factor)
    output.add_schema(wanted.get("json"))
    output.add_schema(fields.get("response_format", {}).get("json_schema", {}).get("schema"))
    output.add_regex(wanted.get("regex", ""))
    output.add_choices(wanted.get("choice", []))
    # vLLM compiles the tools that a call is forced to, or else the strict ones.
    tools, named = GrammarCost("tools", factor), isinstance(choice, dict) and _name_of(choice)
    for function in functions if choice != "none" else ():
        if function["name"] == named if named else choice == "required" or function.get("strict"):
            tools.add_schema(function.get("parameters"))
    return output.reading_ms + tools.reading_ms


def _check_schemas(field: str, value: object, schemas: list[object], max_bytes: int) -> None:
    """`schemas` are those inside `value`."""
    text = orjson.dumps(value)
    points_outside = len(text) <= max_bytes and _OUTSIDE_REFERENCE.search(text)
    if points_outside:
        point_at_own_ids(field, schemas)
        text = orjson.dumps(value)
    if len(text) > max_bytes:
        raise invalid(field, f"{len(text)} bytes is greater than the maximum of {max_bytes}")
    if points_outside and _OUTSIDE_REFERENCE.search(text):
        raise invalid(field, "a $ref may only point into its own schema, by #... or by an $id")
