"""OpenAI's Responses API, read as a chat."""

from types import MappingProxyType

import orjson

from llm_server.policy.changes import Changes
from llm_server.policy.content import (
    UnreadableError,
    as_parts,
    is_server_item,
    read_part,
    result_parts,
    string,
    without_opaque,
)
from llm_server.policy.dialects.base import PASSED_ON, Transcript, last_with_role
from llm_server.policy.dialects.response_tools import SEARCH, ResponseTools, flat_name
from llm_server.policy.messages import has_failed
from llm_server.policy.validation import note_dropped, pick
from llm_server.protocol.errors import invalid, shorten
from llm_server.protocol.events import Json
from llm_server.protocol.replies.base import ReplyOptions

NAMES = MappingProxyType(
    {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
        "reasoning_effort": "reasoning.effort",
    }
)
_SAME_AS_CHAT = (
    *("stream", "service_tier", "parallel_tool_calls", "temperature", "top_p", "top_k", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "seed", "truncation"),
)
_ECHOED = ("instructions", "metadata", "temperature", "top_p", "parallel_tool_calls", "tool_choice")
_MESSAGE_KEYS = frozenset({"type", "id", "status", "role", "content", "prefix"})
NOTHING_KEPT = "this server keeps no responses; send `store: false`, and the whole conversation"


def to_chat(body: Json, reply: ReplyOptions, changes: Changes) -> Json:
    if body.get("previous_response_id"):
        raise invalid("previous_response_id", NOTHING_KEPT)
    for name in ("conversation", "background", "prompt"):
        if body.get(name):
            raise invalid(name, "this is not offered here; send the whole conversation in `input`")
    if "input" not in body:
        raise invalid("input", '"input" is a required property')
    items = input_items(body["input"])
    body = _as_updated(body, items)
    if "message.output_text.logprobs" in body.get("include", ()):
        changes.change("include", "dropped: use /v1/chat/completions for logprobs")
    note_dropped(body.get("text", {}), frozenset({"format"}), "text", changes)
    note_dropped(
        body.get("reasoning", {}),
        frozenset({"effort", "enabled", "max_tokens"}),
        "reasoning",
        changes,
    )
    chat = pick(body, *_SAME_AS_CHAT, *PASSED_ON)
    chat["messages"] = _messages(body.get("instructions"), items, changes)
    if items[-1].get("prefix") is True:
        chat["messages"][-1]["prefix"] = True
    if "max_output_tokens" in body:
        chat["max_tokens"] = body["max_output_tokens"]
    if effort := body.get("reasoning", {}).get("effort"):
        chat["reasoning_effort"] = effort
    if wanted := body.get("text", {}).get("format"):
        if "response_format" in chat and wanted["type"] != "text":
            raise invalid("text.format", "only one output format can apply")
        chat.setdefault("response_format", {"type": wanted["type"], "json_schema": wanted})
    tools, in_effect = body.get("tools", []), ResponseTools(reply, changes)
    if functions := in_effect.for_chat(tools, items, body.get("tool_choice")):
        chat["tools"] = functions
    if choice := body.get("tool_choice"):
        chat["tool_choice"] = choice if isinstance(choice, str) else in_effect.choice(choice)
    reply.echo = pick(body, *_ECHOED, "max_output_tokens")
    # As bytes: a waiting request keeps no parsed tree.
    reply.echo["tools"] = orjson.Fragment(orjson.dumps([_echoed(tool) for tool in tools]))
    return chat


def _echoed(tool: Json) -> Json:
    return {"strict": None, "parameters": None, **tool} if tool["type"] == "function" else tool


def _as_updated(body: Json, items: list[Json]) -> Json:
    """The request's settings, as the last `configuration_update` of each has left them."""
    for item in (one for one in items if one.get("type") == "configuration_update"):
        for name, update in pick(item, "reasoning", "text").items():
            body = body | {name: body.get(name, {}) | pick(update, *update)}
    return body


def input_items(given: str | list[Json]) -> list[Json]:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (
        item.keys() - {"type"} == {"id"} and not item.get("type")
    )


def _messages(instructions: str | None, items: list[Json], changes: Changes) -> list[Json]:
    transcript, latest = Transcript(), last_with_role(items, "user")
    searches: set[str] = set()  # the ids of the client's own
    if instructions:
        transcript.add("system", as_parts(instructions))
    for index, item in enumerate(items):
        kind, call_id = item.get("type") or "message", string(item.get("call_id"))
        if is_reference(item):
            raise invalid(f"input[{index}]", NOTHING_KEPT)
        if kind == "message" and item.get("role") == "tool":
            transcript.add_result(string(item.get("tool_call_id")), as_parts(item.get("content")))
        elif kind == "message":
            note_dropped(item, _MESSAGE_KEYS, "input[]", changes)
            transcript.add(_role(index, item), as_parts(item.get("content")), index != latest)
        elif kind == "reasoning":
            parts = as_parts(item.get("content") or item.get("summary"))
            if item.get("encrypted_content") and not parts:
                changes.change("input[].encrypted_content", "dropped: only its maker can read it")
            for part in parts:
                transcript.add_reasoning(string(part.get("text")))
        elif kind in ("function_call", "custom_tool_call"):
            arguments = (
                item.get("arguments", "") if kind == "function_call" else {"input": item["input"]}
            )
            transcript.add_call(call_id, flat_name(item.get("namespace"), item["name"]), arguments)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            _add_output(transcript, item, call_id)
        elif kind == "tool_search_call" and call_id and item.get("execution") == "client":
            arguments = item.get("arguments")
            searches.add(call_id)
            transcript.add_call(
                call_id, SEARCH, arguments if isinstance(arguments, str | dict) else {}
            )
        elif kind == "tool_search_output" and call_id in searches:
            transcript.add_result(call_id, as_parts(_found(item.get("tools") or [])))
        elif kind not in ("additional_tools", "configuration_update"):
            changes.change("input", _add_other(transcript, item, kind, call_id))
    if not (messages := transcript.messages()):
        raise invalid("input", "there is nothing to answer")
    return messages


def _found(tools: list[Json]) -> str:
    """A tool search's result. The tools themselves go into the request's list."""
    names = [
        flat_name(tool["name"] if tool["type"] == "namespace" else None, string(inner.get("name")))
        for tool in tools
        for inner in (tool["tools"] if tool["type"] == "namespace" else [tool])
    ]
    return f"You can now call: {', '.join(names)}." if names else "No tool was found."


def _role(index: int, item: Json) -> str:
    role = (item.get("role") or "").lower()
    if role not in ("user", "assistant", "system", "developer"):
        cause = f"'{shorten(role, 20)}' is not one of user, assistant, system or developer"
        raise invalid(f"input[{index}].role", cause)
    return "system" if role == "developer" else role


def _add_output(transcript: Transcript, item: Json, call_id: str) -> None:
    output, failed = item.get("output"), has_failed(item)
    if isinstance(output, dict) and "content" in output and output.keys() <= {"content", "success"}:
        output, failed = output["content"], failed or has_failed(output)  # Codex's own shape
    parts = result_parts(output)
    transcript.add_result(call_id, parts, failed, string(item.get("name")))


def _add_other(transcript: Transcript, item: Json, kind: str, call_id: str) -> str:
    """An item that chat has no like of. Returns what was done with it."""
    shown = shorten(kind, 60)
    if kind.endswith("_call") and call_id and kind != "tool_search_call":
        transcript.add_call(call_id, shown.removesuffix("_call"), without_opaque(item))
        return f"{shown} sent as a function call"
    if kind.endswith("_call_output"):
        _add_output(transcript, item, call_id or string(item.get("id")))
        return f"{shown} sent as a function's result"
    if (
        kind != "compaction"
        and not is_server_item(kind)
        and (parts := as_parts(item.get("content")))
    ):
        author = string(item.get("author"))
        transcript.add("user", as_parts(author and f"[From {author}]") + parts, past=True)
        return f"{shown} sent as user text"
    try:
        parts, repair = read_part(item)
    except UnreadableError:
        parts, repair = [], f"{shown} left out"
    if parts:
        by_model = kind.endswith(("_call", "_request")) or kind == "program"
        transcript.add("assistant" if by_model else "user", parts, past=True)
    return repair or f"{shown} sent as text"
