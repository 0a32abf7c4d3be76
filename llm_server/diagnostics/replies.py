"""Trials of a model's replies: that a tool call comes out as one, and reasoning apart."""

import re
from collections.abc import Iterator

from llm_server.diagnostics.findings import Finding, judge
from llm_server.engines.base import Engine
from llm_server.protocol.events import Json
from llm_server.protocol.json_body import object_or_none

REPLY_SECONDS = 180
# Generous, because some models reason at length first, and with some the opening tag is part of the
# prompt, so only the closing one shows that they did.
REPLY_TOKENS = 600
_TOOL_FLAGS = "start vLLM with --enable-auto-tool-choice and the model's --tool-call-parser"
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_WEATHER = {"name": "get_weather", "description": "Gives a city's weather.", "parameters": _CITY}
_RAW_CALL = re.compile(r"(?i)tool.?call|<function|python_tag|get_weather\W*(\(|\{|.*\"city\")")
_RAW_REASONING = re.compile(r"think>|\[/?THINK\]|<\|channel|<channel\|>|assistantfinal")


def _ask(engine: Engine, model: str, question: str, **more: object) -> Json | None:
    body = {"model": model, "max_tokens": REPLY_TOKENS, "temperature": 0, **more}
    body["messages"] = [{"role": "user", "content": question}]
    answer = engine.request("POST", "/v1/chat/completions", REPLY_SECONDS, json=body)
    return dict(answer.json()["choices"][0]["message"]) if answer.ok else None


def check_tools(engine: Engine, name: str, model: str, has_parser: bool | None) -> Finding:
    """`has_parser` is None unless we launch it, and have read its model's files."""
    if has_parser is False:
        text = f"{name} takes no tool calls, since we know of no parser for its model"
        return Finding("warn", text, "if the model can call tools, name its --tool-call-parser")
    tools = {"tools": [{"type": "function", "function": _WEATHER}], "tool_choice": "auto"}
    message = _ask(engine, model, "What is the weather in Paris? Use the tool.", **tools)
    remedy = _TOOL_FLAGS if engine.settings.kind == "vllm" else "see the engine's documentation"
    if message is None:
        return Finding("warn", f"{name} refuses tool calls", remedy)
    calls = [one["function"] for one in message.get("tool_calls") or ()]
    if not calls and _RAW_CALL.search(message.get("content") or ""):
        return Finding(
            "FAIL", f"{name} leaves a tool call in its text: the parser is wrong", remedy
        )
    is_real = any(
        one["name"] == _WEATHER["name"] and object_or_none(one["arguments"]) for one in calls
    )
    trouble = f"{name} takes tools, but made no call when it was asked for one"
    remedy = "check its --tool-call-parser and chat template; or the model is too weak for tools"
    return judge(is_real, f"{name} makes real tool calls", "warn", trouble, remedy)


def check_reasoning(engine: Engine, name: str, model: str) -> Iterator[Finding]:
    message = _ask(engine, model, "Say OK.") or {}
    answer, reasoning = (
        message.get("content"),
        message.get("reasoning") or message.get("reasoning_content"),
    )
    if _RAW_REASONING.search(answer or ""):
        remedy = "start vLLM with --reasoning-parser NAME (such as qwen3 or deepseek_r1)"
        yield Finding("warn", f"{name} leaves raw <think> text in its replies", remedy)
    elif reasoning:
        trouble = f"{name} gave reasoning, and no answer"
        remedy = "if the model does not think, take its --reasoning-parser away"
        yield judge(answer, f"{name} keeps reasoning out of its answers", "warn", trouble, remedy)
