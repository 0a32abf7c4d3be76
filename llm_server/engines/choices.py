"""Reads replies in OpenAI's shape. Only the fields named here reach a client."""

from collections import defaultdict

from llm_server.engines.control import EngineFaultError
from llm_server.engines.tool_calls import ToolCalls
from llm_server.protocol.events import Delta, Json, Usage

MAX_TOKEN_COUNT = 50_000_000  # more than the largest request holds, or any reply

_NUMBERS = (int, float)
_FINISHES = ("stop", "length", "tool_calls", "content_filter")
_COMPLETION_LOGPROBS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class ChoiceReader:
    """Turns the choices of one reply into deltas."""

    def __init__(self, hide_reasoning: bool = False) -> None:
        self._hide_reasoning = hide_reasoning
        self._calls: defaultdict[int, ToolCalls] = defaultdict(ToolCalls)
        self._refused: set[int] = set()  # choices whose text is the model's refusal

    def read(self, choice: Json) -> Delta:
        message = choice.get("delta") or choice.get("message")
        if message is None:
            delta = Delta(choice.get("index", 0), choice.get("text") or "")
        else:
            delta = Delta(choice.get("index", 0), message.get("content") or "")
            if len(message) > 1 or not delta.text:
                reasoning = message.get("reasoning") or message.get("reasoning_content")
                delta.reasoning = reasoning if reasoning and not self._hide_reasoning else ""
                if refusal := message.get("refusal"):
                    delta.text += refusal
                    self._refused.add(delta.index)
                if calls := message.get("tool_calls"):
                    delta.tool_calls = (
                        self._calls[delta.index].read(calls, "message" in choice) or None
                    )
        if logprobs := choice.get("logprobs"):
            delta.logprobs = _logprobs(logprobs, is_chat="text" not in choice)
        if finish := choice.get("finish_reason"):
            delta.finish = self._finish(delta.index, finish)
            if delta.index in self._calls and (last := self._calls[delta.index].finish()):
                delta.tool_calls = [*(delta.tool_calls or ()), *last]
            if isinstance(choice.get("stop_reason"), str):
                delta.stop = choice["stop_reason"]
        return delta

    def _finish(self, choice: int, reason: str) -> str:
        if reason in ("abort", "error"):
            raise EngineFaultError("The engine gave up on the request.")
        if choice in self._refused:
            return "content_filter"
        if reason != "length" and choice in self._calls:
            return "tool_calls"
        return reason if reason in _FINISHES else "stop"


def believable(count: object) -> int | None:
    """An engine's token count. An absurd one is taken as missing, so that we use our own."""
    return int(count) if isinstance(count, _NUMBERS) and 0 <= count <= MAX_TOKEN_COUNT else None


def read_usage(source: Json, totals: Usage) -> None:
    totals.prompt = believable(source.get("prompt_tokens")) or 0
    totals.completion = believable(source.get("completion_tokens")) or 0
    cached = believable((source.get("prompt_tokens_details") or {}).get("cached_tokens"))
    totals.cached, totals.cached_is_known = min(cached or 0, totals.prompt), cached is not None
    reasoning = (source.get("completion_tokens_details") or {}).get("reasoning_tokens")
    totals.reasoning = believable(reasoning) or 0


def _logprobs(source: Json, is_chat: bool) -> Json:
    if "tokens" in source:
        return {name: source.get(name) or [] for name in _COMPLETION_LOGPROBS}
    content = [
        {**_token(entry), "top_logprobs": list(map(_token, entry.get("top_logprobs") or ()))}
        for entry in source.get("content") or ()
    ]
    if is_chat:
        return {"content": content, "refusal": None}
    # llama.cpp gives a completion's logprobs in chat's shape, which has no offsets.
    return {
        "tokens": [entry["token"] for entry in content],
        "token_logprobs": [entry["logprob"] for entry in content],
        "top_logprobs": [
            {other["token"]: other["logprob"] for other in entry["top_logprobs"]}
            for entry in content
        ],
    }


def _token(entry: Json) -> Json:
    logprob = entry.get("logprob")
    return {
        "token": entry["token"],
        "logprob": -9999.0 if logprob is None else logprob,
        "bytes": entry.get("bytes"),
    }
