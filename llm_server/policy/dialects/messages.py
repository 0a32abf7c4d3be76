"""Anthropic's Messages API, read as a chat."""

from types import MappingProxyType

from llm_server.policy.changes import Changes
from llm_server.policy.dialects.base import Transcript, image_part, text_part
from llm_server.policy.validation import pick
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
    }
)
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def to_chat(body: Json, reply: ReplyOptions, changes: Changes) -> Json:
    if body.get("mcp_servers"):
        raise invalid("mcp_servers", "server-side tools are not offered")
    chat = pick(body, "stream", "service_tier", "max_tokens", "temperature", "top_p", "top_k")
    chat["messages"] = _messages(body)
    if stops := body.get("stop_sequences"):
        chat["stop"] = reply.echo["stop_sequences"] = stops
    if tools := body.get("tools"):
        chat["tools"] = [_tool(index, tool) for index, tool in enumerate(tools)]
    if choice := body.get("tool_choice"):
        chat["tool_choice"] = _CHOICES.get(choice["type"]) or {"function": pick(choice, "name")}
        if choice.get("disable_parallel_tool_use"):
            chat["parallel_tool_calls"] = False
    if thinking := body.get("thinking"):
        chat["chat_template_kwargs"] = {"enable_thinking": thinking["type"] != "disabled"}
        if thinking.get("budget_tokens"):
            changes.change("thinking.budget_tokens", "dropped")
    output = body.get("output_config", {})
    if output.get("effort"):
        chat["reasoning_effort"] = output["effort"]
    if output.get("format"):
        schema = pick(output["format"], "schema")
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    last = chat["messages"][-1]
    if last["role"] == "assistant" and last["content"] and "tool_calls" not in last:
        chat["continue_final_message"] = True  # a prefilled answer
    return chat


def _tool(index: int, tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        cause = f"'{shorten(tool['type'])}' is a built-in tool; only your own tools are offered"
        raise invalid(f"tools[{index}].type", cause)
    if not tool.get("name"):
        raise invalid(f"tools[{index}].name", "a tool needs a name")
    parameters = {"type": "object", **(tool.get("input_schema") or {})}
    return {"function": {**pick(tool, "name", "description", "strict"), "parameters": parameters}}


def _messages(body: Json) -> list[Json]:
    transcript = Transcript()
    # Claude Code starts with a block that differs in every request, which defeats prefix caching.
    if system := [
        part
        for part in _parts(body.get("system"))
        if not part.get("text", "").startswith("x-anthropic-billing-header")
    ]:
        transcript.add("system", system)
    for index, message in enumerate(body["messages"]):
        role, content = message["role"].lower(), message["content"]
        if role not in ("user", "assistant", "system"):
            cause = f"'{shorten(role, 20)}' is not one of user, assistant or system"
            raise invalid(f"messages[{index}].role", cause)
        blocks = [text_part(content)] if isinstance(content, str) else content
        for block in blocks:
            if block["type"] == "tool_result":
                failed = [text_part("Error:")] if block.get("is_error") else []
                transcript.add_result(block["tool_use_id"], failed + _parts(block.get("content")))
            elif block["type"] == "tool_use":
                transcript.add_call(block["id"], block["name"], block["input"])
            elif block["type"] == "thinking":
                transcript.add_reasoning(block["thinking"])
        if (parts := _parts(blocks)) or not blocks:
            transcript.add(role, parts)
    if not (messages := transcript.messages()):
        raise invalid("messages", "there is nothing to answer")
    return messages


def _parts(content: str | list[Json] | None) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)] if content else []
    parts = []
    for block in content or ():
        if block["type"] == "text":
            parts.append(text_part(block["text"]))
        elif block["type"] == "tool_reference":
            parts.append(text_part(block["tool_name"]))
        elif block["type"] == "image":
            source = block["source"]
            parts.append(image_part(f"data:{source['media_type']};base64,{source['data']}"))
        elif block["type"] == "document":
            if block["source"]["type"] != "text":
                raise invalid("messages", "documents must be plain text")
            parts.append(text_part(block["source"]["data"]))
    return parts
