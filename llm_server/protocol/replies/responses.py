"""OpenAI's Responses API."""

from typing import Any

from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Delta, Json
from llm_server.protocol.json_body import object_or_none
from llm_server.protocol.replies.base import Reply, custom_input
from llm_server.protocol.replies.blocks import Block, BlockReply
from llm_server.protocol.sse import comment, named_event

_CUT_BY = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ID_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_TEXT_EVENTS = {"text": "output_text", "reasoning": "reasoning_text"}
_REQUEST_DEFAULTS: Json = {
    "instructions": None,
    "tools": (),
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "temperature": None,
    "top_p": None,
    "metadata": None,
}


class ResponsesReply(BlockReply):
    """A reply of /v1/responses."""

    _sequence = 0

    def whole(self, choices: list[Delta]) -> Json:
        self.whole_blocks(choices[0])
        return self.finished()

    def begin(self) -> bytes:
        if self._sequence:
            return b""
        return self._event("created", response=self._response("in_progress")) + self._progress()

    def open_block(self, block: Block) -> bytes:
        item = self._item(block, "in_progress")
        if block.kind != "call":
            item["content"] = []
        out = self._event("output_item.added", output_index=block.position, item=item)
        if block.kind != "call":
            out += self._part_event("content_part.added", block, part=_part(block))
        return out

    def extend_block(self, block: Block, text: str) -> bytes:
        if block.kind != "call":
            return self._text_event("delta", block, delta=text)
        if self._call_type(block) != "function_call":
            return b""  # its input can be read only from the whole arguments
        return self._item_event("function_call_arguments.delta", block, delta=text)

    def close_block(self, block: Block) -> bytes:
        item = self._item(block, self._block_status(block))
        if block.kind != "call":
            out = self._text_event("done", block, text=block.text)
            out += self._part_event("content_part.done", block, part=_part(block))
        elif self._call_type(block) == "tool_search_call":
            out = b""
        elif self._call_type(block) == "custom_tool_call":
            out = self._item_event("custom_tool_call_input.delta", block, delta=item["input"])
            out += self._item_event("custom_tool_call_input.done", block, input=item["input"])
        else:
            done = {"name": item["name"], "arguments": item["arguments"]}
            out = self._item_event("function_call_arguments.done", block, **done)
        return out + self._event("output_item.done", output_index=block.position, item=item)

    def end(self) -> bytes:
        out = self.close_blocks()
        response = self.finished()
        return out + self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> bytes:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        if error.code == "context_length_exceeded":
            code = error.code  # outside the spec's list, but Codex acts on it
        response = {**self._response("failed"), "error": {"code": code, "message": error.message}}
        return self.begin() + self._event("failed", response=response)

    def keep_alive(self, status: str) -> bytes:
        # Codex's idle timer counts events, not comments.
        return comment(status) + (self.begin() or self._progress())

    def _progress(self) -> bytes:
        return self._event("in_progress", response=self._response("in_progress"))

    def _event(self, kind: str, **fields: Any) -> bytes:
        number, self._sequence = self._sequence, self._sequence + 1
        return named_event({"type": f"response.{kind}", "sequence_number": number, **fields})

    def _item_event(self, kind: str, block: Block, **fields: Any) -> bytes:
        return self._event(kind, item_id=self._id(block), output_index=block.position, **fields)

    def _part_event(self, kind: str, block: Block, **fields: Any) -> bytes:
        return self._item_event(kind, block, content_index=0, **fields)

    def _text_event(self, step: str, block: Block, **fields: Any) -> bytes:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._part_event(f"{_TEXT_EVENTS[block.kind]}.{step}", block, **fields)

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self.request_id}{self.options.secret}",
            "object": "response",
            "created_at": self.created,
            "model": self.options.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": bool(self.options.secret),
            **_REQUEST_DEFAULTS,
            **self.options.echo,
        }

    def finished(self) -> Json:
        usage, cut = self.usage, _CUT_BY.get(self.last.finish or "")
        return {
            **self._response("incomplete" if cut else "completed"),
            "incomplete_details": {"reason": cut} if cut else None,
            "output": [self._item(block, self._block_status(block)) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.completion,
            },
        }

    def _block_status(self, block: Block) -> str:
        cut = self.last.finish in _CUT_BY and block is self.blocks[-1]
        return "incomplete" if cut else "completed"

    def _id(self, block: Block) -> str:
        return (
            f"{_ID_PREFIXES[block.kind]}_{self.request_id}{self.options.secret}{block.position:02x}"
        )

    def _call_type(self, block: Block) -> str:
        return str(self.options.tools.get(block.call["name"], {}).get("type", "function_call"))

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._id(block), "status": status}
        if block.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
        name = block.call["name"]
        if self._call_type(block) == "tool_search_call":
            search = {"call_id": block.call["id"], "arguments": object_or_none(block.text) or {}}
            return {**item, "type": "tool_search_call", "execution": "client", **search}
        item.update(type="function_call", call_id=block.call["id"], name=name)
        item.update(self.options.tools.get(name, {}))
        if self._call_type(block) == "function_call":
            return {**item, "arguments": block.text or ("{}" if status == "completed" else "")}
        return {**item, "input": custom_input(block.text)}


class ResponsesCountReply(Reply):
    """A reply of /v1/responses/input_tokens."""

    def whole(self, choices: list[Delta]) -> Json:
        return {"object": "response.input_tokens", "input_tokens": self.usage.prompt}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
