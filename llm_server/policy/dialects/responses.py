"""OpenAI's Responses API, read as a chat."""

from types import MappingProxyType

import orjson

from llm_server.policy.changes import Changes
from llm_server.policy.dialects.base import Transcript, image_part, text_part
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
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "seed"),
)
_ECHOED = ("instructions", "metadata", "temperature", "top_p", "parallel_tool_calls", "tool_choice")
_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def to_chat(body: Json, reply: ReplyOptions, changes: Changes) -> Json:
    for name in ("previous_response_id", "conversation", "background", "prompt"):
        if body.get(name):
            raise invalid(name, "nothing is stored here; send the whole conversation in `input`")
    if "input" not in body:
        raise invalid("input", '"input" is a required property')
    if "message.output_text.logprobs" in body.get("include", ()):
        changes.change("include", "dropped: use /v1/chat/completions for logprobs")
    note_dropped(body.get("text", {}), frozenset({"format"}), "text", changes)
    note_dropped(body.get("reasoning", {}), frozenset({"effort"}), "reasoning", changes)
    chat = pick(body, *_SAME_AS_CHAT)
    chat["messages"] = _messages(body)
    if "max_output_tokens" in body:
        chat["max_tokens"] = body["max_output_tokens"]
    if effort := body.get("reasoning", {}).get("effort"):
        chat["reasoning_effort"] = effort
    if wanted := body.get("text", {}).get("format"):
        chat["response_format"] = {"type": wanted["type"], "json_schema": wanted}
    if choice := body.get("tool_choice"):
        chat["tool_choice"] = choice if isinstance(choice, str) else {"function": choice}
    if tools := body.get("tools"):
        chat["tools"] = [
            {"function": function} for function in _functions(tools, "", reply, changes)
        ]
    reply.echo = pick(body, *_ECHOED, "max_output_tokens")
    # As bytes: a waiting request keeps no parsed tree.
    reply.echo["tools"] = orjson.Fragment(orjson.dumps([_echoed(tool) for tool in tools or ()]))
    return chat


def _echoed(tool: Json) -> Json:
    return {"strict": None, "parameters": None, **tool} if tool["type"] == "function" else tool


def _functions(tools: list[Json], space: str, reply: ReplyOptions, changes: Changes) -> list[Json]:
    """Engines know only functions: namespaces are flattened, and a custom tool takes a text."""
    functions = []
    for tool in tools:
        kind = tool["type"]
        if kind == "namespace" and not space:
            functions += _functions(tool["tools"], tool["name"], reply, changes)
        elif kind == "tool_search" and tool.get("execution") == "client":
            changes.change("tools", "without tool_search")
        elif kind in ("function", "custom"):
            name = _flat_name(space, tool["name"])
            function = {**pick(tool, "description", "parameters", "strict"), "name": name}
            reply.tools[name] = {"namespace": space, "name": tool["name"]} if space else {}
            if kind == "custom":
                reply.tools[name]["type"] = "custom_tool_call"
                function["parameters"] = _TEXT_INPUT
                if isinstance(grammar := (tool.get("format") or {}).get("definition"), str):
                    described = function.get("description", "")
                    function["description"] = (
                        f"{described}\n`input` follows this grammar:\n{grammar}"
                    )
            functions.append(function)
        else:
            cause = (
                f"'{shorten(kind)}' is a built-in tool; only function and custom tools are offered"
            )
            raise invalid("tools", cause)
    return functions


def _flat_name(space: str | None, name: str) -> str:
    return f"{space}__{name}" if space else name


def _messages(body: Json) -> list[Json]:
    transcript = Transcript()
    if body.get("instructions"):
        transcript.add("system", _parts(body["instructions"]))
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for index, item in enumerate(items):
        kind = item.get("type") or "message"
        if kind == "message":
            role = (item.get("role") or "").lower()
            if role not in ("user", "assistant", "system", "developer"):
                cause = f"'{shorten(role, 20)}' is not one of user, assistant, system or developer"
                raise invalid(f"input[{index}].role", cause)
            transcript.add("system" if role == "developer" else role, _parts(item.get("content")))
        elif kind == "reasoning":
            for part in _parts(item.get("content") or item.get("summary")):
                transcript.add_reasoning(part.get("text", ""))
        elif kind in ("function_call", "custom_tool_call"):
            arguments = item["arguments"] if kind == "function_call" else {"input": item["input"]}
            name = _flat_name(item.get("namespace"), item["name"])
            transcript.add_call(item["call_id"], name, arguments)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            transcript.add_result(item["call_id"], _parts(item["output"]))
        elif kind == "item_reference":
            raise invalid(f"input[{index}]", "nothing is stored here; send the item itself")
        else:
            raise invalid(f"input[{index}].type", f"'{shorten(kind)}' items are not supported")
    if not (messages := transcript.messages()):
        raise invalid("input", "there is nothing to answer")
    return messages


def _parts(content: str | list[Json] | None) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return [
        image_part(part["image_url"])
        if part["type"] == "input_image"
        else text_part(part["refusal" if part["type"] == "refusal" else "text"])
        for part in content or ()
    ]
