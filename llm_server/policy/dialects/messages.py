"""Anthropic's Messages API, read as a chat."""

from collections.abc import Iterator
from types import MappingProxyType

from llm_server.policy.changes import Changes
from llm_server.policy.content import as_parts, string, text_part
from llm_server.policy.dialects.base import PASSED_ON, Transcript, last_with_role
from llm_server.policy.dialects.tool_list import ToolList
from llm_server.policy.messages import has_failed
from llm_server.policy.tools import drop_built_in
from llm_server.policy.validation import note_dropped, pick
from llm_server.protocol.errors import invalid, shorten
from llm_server.protocol.events import Json
from llm_server.protocol.replies.base import ReplyOptions

NAMES = MappingProxyType(
    {
        "messages": "messages",  # positions differ after translation
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "reasoning_effort": "output_config.effort",
        "chat_template_kwargs": "thinking",
        "thinking_token_budget": "thinking.budget_tokens",
    }
)
_ABOUT_TOOLS = ("tool_addition", "tool_removal", "tool_reference", "tool_use")
_HOLDS_BLOCKS = {"tool_result": "content", "compaction": "tool_changes"}
_TOOL_KEYS = frozenset({"type", "name", "description", "strict", "input_schema", "defer_loading"})
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def to_chat(body: Json, reply: ReplyOptions, changes: Changes) -> Json:
    if thread := body.get("thread"):
        if thread.get("previous_message_id"):
            raise invalid("thread", "this server keeps no threads; send the whole conversation")
        changes.change("thread", "dropped: this server keeps no threads")
    if body.get("mcp_servers"):
        changes.change("mcp_servers", "dropped: server-side tools are not offered")
    chat = pick(body, "stream", "service_tier", "max_tokens", "temperature", "top_p", "top_k")
    chat |= pick(body, *PASSED_ON)
    chat["messages"] = _messages(body)
    if stops := body.get("stop_sequences"):
        chat["stop"] = reply.echo["stop_sequences"] = stops
    if tools := _tools(body, changes):
        chat["tools"] = tools
    if choice := body.get("tool_choice"):
        chat["tool_choice"] = _CHOICES.get(choice["type"]) or {"function": pick(choice, "name")}
        if choice.get("disable_parallel_tool_use"):
            chat["parallel_tool_calls"] = False
    if thinking := body.get("thinking"):
        note_dropped(thinking, frozenset({"type", "budget_tokens"}), "thinking", changes)
        chat["chat_template_kwargs"] = {
            "enable_thinking": thinking["type"] != "disabled",
            **body.get("chat_template_kwargs", {}),
        }
        if thinking.get("budget_tokens") is not None:
            chat["thinking_token_budget"] = thinking["budget_tokens"]
    output = body.get("output_config", {})
    note_dropped(output, frozenset({"effort", "format"}), "output_config", changes)
    for config in (output, *(one.get("output_config") or {} for one in body["messages"])):
        if config.get("effort"):
            chat["reasoning_effort"] = config["effort"]
    if output.get("format"):
        schema = pick(output["format"], "schema")
        if chat.get("response_format", {}).get("json_schema", schema)["schema"] != schema["schema"]:
            raise invalid("output_config.format", "only one output format can apply")
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    last = chat["messages"][-1]
    if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
        chat["continue_final_message"] = True  # a prefilled answer
    return chat


def _tools(body: Json, changes: Changes) -> list[Json]:
    given, tools = body.get("tools", []), ToolList()
    # Anthropic's server would search the deferred ones. Nobody here can, so they are all offered.
    can_be_found = not any(string(one.get("type")).startswith("tool_search") for one in given)
    for index, tool in enumerate(given):
        if function := _function(f"tools[{index}]", tool, changes):
            tools.declare(function, is_deferred=can_be_found and tool.get("defer_loading") is True)
    for block in _blocks_about_tools(body["messages"]):
        if block["type"] == "tool_use":
            tools.note_call(string(block.get("name")))
            continue
        tool = {} if block["type"] == "tool_reference" else block["tool"]
        name = string(block.get("tool_name") or tool.get("name"))
        if block["type"] == "tool_removal":
            tools.withdraw(name)
        elif "definition" not in tool:
            tools.load(name)
        elif function := _function("messages", tool["definition"], changes):
            tools.declare(function)
    tools.load(string(body.get("tool_choice", {}).get("name")))
    return tools.for_chat()


def _blocks_about_tools(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        for block in message["content"] if isinstance(message.get("content"), list) else ():
            inner = block.get(_HOLDS_BLOCKS.get(block["type"], ""))
            blocks = (
                inner if isinstance(inner, list) and block["type"] in _HOLDS_BLOCKS else [block]
            )
            yield from (one for one in blocks if one["type"] in _ABOUT_TOOLS)


def _function(place: str, tool: Json, changes: Changes) -> Json | None:
    if tool.get("type") not in (None, "custom"):
        drop_built_in(tool["type"], changes)
        return None
    if not tool.get("name"):
        raise invalid(f"{place}.name", "a tool needs a name")
    note_dropped(tool, _TOOL_KEYS, "tools[]", changes)
    parameters = {"type": "object", **(tool.get("input_schema") or {})}
    return {**pick(tool, "name", "description", "strict"), "parameters": parameters}


def _messages(body: Json) -> list[Json]:
    transcript, latest = Transcript(), last_with_role(body["messages"], "user")
    if system := as_parts(body.get("system")):
        transcript.add("system", system)
    for index, message in enumerate(body["messages"]):
        role, blocks = message["role"].lower(), as_parts(message.get("content"))
        role = "system" if role == "developer" else role
        if role not in ("user", "assistant", "system"):
            cause = f"'{shorten(role, 20)}' is not one of user, assistant or system"
            raise invalid(f"messages[{index}].role", cause)
        if message.get("clear_at") == "next_user_message" and index < (latest or 0):
            continue
        parts, past = [], index != latest
        for block in blocks:
            if block["type"] == "tool_result":
                # Claude Code puts a file that its tool has read beside the result, not inside it.
                past, result = True, as_parts(block.get("content"))
                if block.get("status") == "running":
                    result = [text_part("[The tool is still running]"), *result]
                transcript.add_result(block["tool_use_id"], result, has_failed(block))
            elif block["type"] == "tool_use":
                transcript.add_call(block["id"], block["name"], block["input"])
            elif block["type"] == "thinking":
                transcript.add_reasoning(block["thinking"])
            elif block["type"] not in ("tool_addition", "tool_removal"):
                parts.append(block)
        if parts or not (blocks or role == "system"):
            transcript.add(role, parts, past)
    if not (messages := transcript.messages()):
        raise invalid("messages", "there is nothing to answer")
    return messages
