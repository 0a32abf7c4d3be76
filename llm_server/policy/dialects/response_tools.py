"""The Responses API's tools, as the functions that an engine knows.

Namespaces are flattened, a custom tool takes a text, and a client's own tool search is a function.
"""

from llm_server.policy.changes import Changes
from llm_server.policy.content import string
from llm_server.policy.dialects.tool_list import ToolList
from llm_server.policy.tools import custom_as_function, drop_built_in
from llm_server.policy.validation import note_dropped, pick
from llm_server.protocol.events import Json
from llm_server.protocol.replies.base import ReplyOptions

SEARCH = "tool_search"
_TOOL_KEYS = frozenset(
    {"type", "name", "description", "parameters", "strict", "format", "defer_loading"}
)


def flat_name(space: str | None, name: str) -> str:
    return f"{space}__{name}" if space else name


class ResponseTools:
    """Follows a request's `tools` through the items of its input that change them."""

    def __init__(self, reply: ReplyOptions, changes: Changes) -> None:
        self._reply = reply
        self._changes = changes
        self._tools = ToolList()
        self._by_namespace: dict[str, list[str]] = {}
        self._by_short_name: dict[str, list[str]] = {}
        self._descriptions: dict[str, str] = {}  # by namespace

    def for_chat(self, given: list[Json], items: list[Json], choice: object) -> list[Json]:
        # OpenAI's server would search the deferred ones. Nobody here can, so they are all offered.
        is_searched_there = any(one["type"] == SEARCH and not _is_clients(one) for one in given)
        self._declare(given, may_defer=not is_searched_there)
        for item in items:
            if item.get("type") in ("additional_tools", "tool_search_output") and item.get("tools"):
                self._changes.change("input", "its tools added to `tools`")
                self._declare(item["tools"])
            elif item.get("type") == "configuration_update" and item.get("tools"):
                self._update(item["tools"])
            elif item.get("type") in ("function_call", "custom_tool_call"):
                self._tools.note_call(flat_name(item.get("namespace"), item["name"]))
        for name in self._names(choice) if isinstance(choice, dict) else ():
            self._tools.note_call(name)
        return list(map(self._with_namespace_described, self._tools.for_chat()))

    def _with_namespace_described(self, tool: Json) -> Json:
        """Chat has no namespaces, so what one says of itself goes with its first tool on offer."""
        function = tool["function"]
        space = self._reply.tools[function["name"]].get("namespace", "")
        if not (about := self._descriptions.pop(space, None)):
            return tool
        text = f"About all tools named {space}__*: {about}\n\n{string(function.get('description'))}"
        return {"function": function | {"description": text.strip()}}

    def choice(self, choice: Json) -> Json:
        """`tool_choice`, with the names that the engine sees."""
        if choice["type"] != "allowed_tools":
            return {"type": choice["type"], "name": "".join(self._names(choice))}
        allowed = {name for tool in choice.get("tools", ()) for name in self._names(tool)}
        return {**choice, "tools": [{"name": name} for name in allowed]}

    def _update(self, update: Json) -> None:
        if update.get("replace") is not None:
            self._tools.withdraw_all()
        for reference in update.get("remove") or ():
            for name in self._names(reference):
                self._tools.withdraw(name)
        for entry in (*(update.get("replace") or ()), *(update.get("add") or ())):
            if "definition" in entry:
                self._declare([entry["definition"]])
            for name in self._names(entry.get("reference", {})):
                self._tools.load(name)

    def _names(self, reference: Json) -> list[str]:
        kind, name = reference.get("type"), string(reference.get("name"))
        if kind == "namespace":
            return self._by_namespace.get(name, [])
        if kind == SEARCH:
            return [SEARCH]
        flat = flat_name(string(reference.get("namespace")), name)
        # A `tool_choice` has no field for the namespace.
        alike = [] if flat in self._reply.tools else self._by_short_name.get(flat, [])
        return alike if len(alike) == 1 else [flat]

    def _declare(self, tools: list[Json], space: str = "", may_defer: bool = False) -> None:
        for tool in tools:
            kind = tool["type"]
            if kind == "namespace" and not space:
                self._descriptions[tool["name"]] = string(tool.get("description"))
                self._declare(tool["tools"], tool["name"], may_defer)
            elif kind in ("function", "custom"):
                self._declare_function(tool, space, may_defer and tool.get("defer_loading") is True)
            elif kind == SEARCH and _is_clients(tool):
                self._reply.tools[SEARCH] = {"type": "tool_search_call"}
                parameters = tool.get("parameters")
                parameters = parameters if isinstance(parameters, dict) else {"type": "object"}
                self._tools.declare(
                    {**pick(tool, "description"), "parameters": parameters, "name": SEARCH}
                )
            else:
                drop_built_in(kind, self._changes)

    def _declare_function(self, tool: Json, space: str, is_deferred: bool) -> None:
        name, function = (
            flat_name(space, tool["name"]),
            pick(tool, "description", "parameters", "strict"),
        )
        note_dropped(tool, _TOOL_KEYS, "tools[]", self._changes)
        if name not in self._reply.tools:
            self._by_namespace.setdefault(space, []).append(name)
            self._by_short_name.setdefault(tool["name"], []).append(name)
        self._reply.tools[name] = {"namespace": space, "name": tool["name"]} if space else {}
        if tool["type"] == "custom":
            self._reply.tools[name]["type"] = "custom_tool_call"
            function = custom_as_function(tool)
        self._tools.declare({**function, "name": name}, is_deferred)


def _is_clients(search: Json) -> bool:
    return search.get("execution") == "client"
