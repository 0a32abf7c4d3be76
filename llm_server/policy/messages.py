"""Rebuilds chat messages from the keys that are allowed, and repairs what templates would refuse.

Every dialect ends here. Each repair depends only on the messages themselves, so a history gives the
same bytes on every turn, and the engine's prefix cache holds.
"""

import re
from hashlib import sha256
from itertools import accumulate, pairwise

import orjson

from llm_server.policy.changes import Changes
from llm_server.policy.content import (
    Past,
    UnreadableError,
    note_for,
    read_part,
    result_parts,
    string,
    text_part,
)
from llm_server.policy.images import MAX_REQUEST_PIXELS, pixels_of
from llm_server.policy.quirks import images_in, images_to_keep, without_images
from llm_server.policy.validation import note_dropped
from llm_server.protocol.errors import invalid, shorten
from llm_server.protocol.events import Json, tool_name
from llm_server.protocol.json_body import object_or_none

MAX_IMAGES = 256
MAX_CALL_ID = 512

_PLAIN_ROLES = ("system", "user", "assistant")
_ROLES = (*_PLAIN_ROLES, "tool", "function")
_PART_KEYS = frozenset({"type", "text", "refusal", "image_url"})
_PLAIN_RESULT = frozenset({"role", "content", "tool_call_id"})
_CALL_KEYS = frozenset({"id", "type", "index", "function", "custom"})
_MESSAGE_KEYS = frozenset(
    {"role", "content", "name", "tool_call_id", "tool_calls", "function_call"}
    | {"reasoning", "reasoning_content", "refusal", "prefix", "is_error", "status"}
)
# Claude Code puts this line in its system prompt. It differs in every request, which would defeat
# the engine's prefix cache, so we remove it.
_BILLING_LINE = re.compile(
    r"(?m)^x-anthropic-billing-header(?::(?: *[\w-]+(?:=[^;\n]*)?(?:;|$))+ *|.*)(?:\r?\n)*"
)


def has_failed(result: Json) -> bool:
    """Whether a tool's result says, in any API's way, that the tool failed."""
    failed = result.get("is_error") or result.get("success") is False
    return bool(failed) or result.get("status") in ("error", "failed")


class Conversation:
    """A request's messages, as the engine will get them."""

    def __init__(self, messages: list[Json], changes: Changes) -> None:
        self._changes = changes
        self._function_call_id: str | None = None
        self._latest = _latest_user_message(messages)
        self._given = messages
        self._has_tools = False
        self.images = 0
        self.new_images = 0  # those in the user's latest message
        self.messages = [self._message(index, message) for index, message in enumerate(messages)]
        self.prefilled = (
            messages[-1].get("prefix") is True and self.messages[-1]["role"] == "assistant"
        )
        self._strip_billing_lines()
        if self._has_tools and not _are_results_in_place(self.messages):
            self._order_results()
        if self.images:
            self._drop_oldest_images()

    @property
    def image_bytes(self) -> int:
        return sum(len(part["image_url"]["url"]) for part in images_in(self.messages))

    def add_system_prompt(self, prompt: str) -> None:
        # Joined to the client's own, since many templates take one system message only.
        first = self.messages[0]
        if first["role"] != "system":
            self.messages.insert(0, {"role": "system", "content": prompt})
        elif isinstance(first["content"], str):
            first["content"] = f"{prompt}\n\n{first['content']}"
        else:
            first["content"].insert(0, {"type": "text", "text": prompt})

    def _message(self, index: int, source: Json) -> Json:
        role, content = source["role"], source.get("content")
        if len(source) == 2 and isinstance(content, str) and role in _PLAIN_ROLES:
            return {"role": role, "content": content}  # most messages need nothing more
        if role == "tool" and source.keys() == _PLAIN_RESULT and isinstance(content, str):
            self._has_tools, call_id = True, self._id(source["tool_call_id"])
            return {"role": role, "content": content, "tool_call_id": call_id}
        if role not in _ROLES:
            role = self._role(index, role)
        if content is None and role in ("system", "user"):
            if index == len(self._given) - 1:
                raise invalid(f"messages[{index}].content", f"a {role} message needs content")
            self._changes.change("messages[].content", "read as empty")
        if role in ("tool", "function") and not isinstance(content, str):
            content = result_parts(content)
        content = content or string(source.get("refusal")) or content
        message: Json = {"role": role, "content": content or ""}
        if isinstance(content, list):
            self._read_parts(index, content, message)
        if len(source) > 2 or content is None or role in ("tool", "function"):
            note_dropped(source, _MESSAGE_KEYS, "messages[]", self._changes)
            self._add_details(index, source, message)
        return message

    def _role(self, index: int, given: str) -> str:
        role = "system" if given.lower() == "developer" else given.lower()
        if role not in _ROLES:
            cause = f"'{shorten(given, 20)}' is not one of {', '.join(_ROLES)} or developer"
            raise invalid(f"messages[{index}].role", cause)
        self._changes.change("messages[].role", f"read as {role}")
        return role

    def _read_parts(self, index: int, given: list[Json], message: Json) -> None:
        parts: list[Json] = []
        thoughts = []
        for at, part in enumerate(given):
            if part.get("type") == "thinking" and message["role"] == "assistant":
                thoughts.append(_thought(part))
                continue
            if part.get("type") in ("text", "refusal", "image_url"):
                note_dropped(part, _PART_KEYS, "messages[].content[]", self._changes)
            is_new = index == self._latest and not isinstance(part, Past)
            try:
                read, repair = read_part(part)
            except UnreadableError as error:
                if is_new:
                    raise invalid(f"messages[{index}].content[{at}]", error.advice) from None
                read, repair = [note_for(error.what)], f"{error.what} replaced by a note"
            if repair:
                self._changes.change("messages[].content", repair)
            images = sum(one["type"] == "image_url" for one in read)
            self.images += images
            self.new_images += images if is_new else 0
            parts += read
        message["content"] = parts or ""
        if thoughts:
            message["reasoning"] = "".join(thoughts)

    def _add_details(self, index: int, source: Json, message: Json) -> None:
        if source.get("name"):
            message["name"] = tool_name(source["name"])
        if message["role"] == "tool":
            self._has_tools, message["tool_call_id"] = True, self._id(source.get("tool_call_id"))
            if has_failed(source):
                content = message["content"]
                failed = (
                    "Error:\n\n" + content
                    if isinstance(content, str)
                    else [text_part("Error:"), *content]
                )
                message["content"] = failed
        elif message["role"] == "function" and self._function_call_id:
            # Templates know tool calls, not the older function calls.
            message.update(role="tool", tool_call_id=self._function_call_id)
            self._has_tools, self._function_call_id = True, None
        elif message["role"] == "assistant":
            if reasoning := source.get("reasoning") or source.get("reasoning_content"):
                message["reasoning"] = reasoning
            calls = source.get("tool_calls") or []
            if not calls and source.get("function_call"):
                self._function_call_id = f"call{index:05}"
                calls = [{"id": self._function_call_id, "function": source["function_call"]}]
            if calls:
                message["tool_calls"] = [
                    self._call(index, at, call) for at, call in enumerate(calls)
                ]

    def _call(self, index: int, at: int, call: Json) -> Json:
        note_dropped(call, _CALL_KEYS, "messages[].tool_calls[]", self._changes)
        function, custom = call.get("function") or {}, call.get("custom")
        if custom:
            function = {**custom, "arguments": {"input": custom.get("input") or ""}}
        name, arguments = tool_name(function.get("name")), function.get("arguments") or "{}"
        if name != function.get("name"):
            self._changes.change("messages[].tool_calls", "repaired: a name was empty or too long")
        if isinstance(arguments, dict):
            arguments = orjson.dumps(arguments).decode()
        elif object_or_none(arguments) is None:
            # An output limit can cut arguments short, and vLLM would refuse every later turn.
            self._changes.change("messages[].tool_calls", "repaired: arguments were not JSON")
            arguments = orjson.dumps({"invalid_json": arguments}).decode()
        return {
            "id": self._id(call.get("id")) or f"call{index:03}{at:02}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }

    def _id(self, given: str | None) -> str | None:
        """Some gateways put a whole signature in a call's id."""
        if not given or len(given) <= MAX_CALL_ID:
            return given
        self._changes.change("messages[].tool_calls", "repaired: an id was too long")
        return f"call_{sha256(given.encode()).hexdigest()[:24]}"

    def _strip_billing_lines(self) -> None:
        for message in [one for one in self.messages if one["role"] == "system"]:
            content = message["content"]
            parts = [text_part(content)] if isinstance(content, str) else content
            if not any("x-anthropic-billing-header" in part.get("text", "") for part in parts):
                continue
            kept = [
                {**part, "text": _BILLING_LINE.sub("", part["text"])} if "text" in part else part
                for part in parts
            ]
            if kept != parts:
                self._changes.change("system", "without its x-anthropic-billing-header line")
                kept = [part for part in kept if part.get("text") != ""]
                message["content"] = (
                    kept and (kept[0]["text"] if isinstance(content, str) else kept)
                ) or None
        self.messages = [one for one in self.messages if one["content"] is not None]
        if not self.messages:
            raise invalid("messages", "there is nothing to answer")

    def _order_results(self) -> None:
        """Puts each result directly after its call. One with no call becomes user text.

        So does one that comes after the model has gone on, since moving it would rewrite history.
        """
        turns: list[list[Json]] = []  # each message, with the results of its calls
        turn_of_call: dict[str, list[Json]] = {}
        unanswered: list[str] = []  # of the last message that made calls, the first one last
        answered = {message.get("tool_call_id") for message in self.messages}
        closed: set[str] = set()  # the calls that have a result, or that the model has left behind
        still_open: list[str] = []
        for before, message in pairwise([{"role": ""}, *self.messages]):
            is_reply = message["role"] == "assistant" and before["role"] != "assistant"
            if is_reply and "tool_calls" not in message:
                closed.update(still_open)
                still_open = []
            if message["role"] != "tool":
                turns.append([message])
                if calls := message.get("tool_calls"):
                    turn_of_call |= {call["id"]: turns[-1] for call in calls}
                    still_open += (ids := [call["id"] for call in calls])
                    closed.difference_update(ids)  # some clients use the same ids in each turn
                    unanswered = [one for one in reversed(ids) if one not in answered]
                continue
            follows_calls = bool(turns) and "tool_calls" in turns[-1][0]
            if not message["tool_call_id"] and follows_calls and unanswered:
                self._changes.change("messages[].tool_call_id", "taken from the call before it")
                message["tool_call_id"] = unanswered.pop()
            turn = turn_of_call.get(message["tool_call_id"])
            if turn is None and follows_calls and message["tool_call_id"]:
                turn = turns[-1]
            if turn is None or (turn is not turns[-1] and message["tool_call_id"] in closed):
                what = "came late" if turn else "has no call"
                self._changes.change("messages", f"a tool result that {what} sent as user text")
                turns.append([_as_user_text(message)])
                continue
            closed.add(message["tool_call_id"])
            if turn is not turns[-1]:
                self._changes.change("messages", "a tool result moved up to its call")
            turn.append(message)
        self.messages = [message for turn in turns for message in turn]

    def _drop_oldest_images(self) -> None:
        newest = list(images_in(self.messages))[: -MAX_IMAGES - 1 : -1]
        totals = accumulate(pixels_of(part["image_url"]["url"]) for part in newest)
        kept = sum(total <= MAX_REQUEST_PIXELS for total in totals)
        if self.new_images > kept:
            most = f"{MAX_IMAGES} images, with {MAX_REQUEST_PIXELS:,} pixels in all"
            raise invalid("messages", f"a request may hold at most {most}")
        if self.images > kept:
            kept = max(images_to_keep(self.messages, kept), self.new_images)
            self._changes.change("messages[].content", f"all but {kept} images replaced by a note")
            self.messages, self.images = without_images(self.messages, kept), kept


def _are_results_in_place(messages: list[Json]) -> bool:
    """Nearly always they are, and finding that out costs less than ordering them."""
    ids: set[str] = set()
    for message in messages:
        if message["role"] != "tool":
            ids = {call["id"] for call in message.get("tool_calls", ())}
        elif message["tool_call_id"] not in ids:
            return False
    return True


def _latest_user_message(messages: list[Json]) -> int | None:
    """Returns the index of the message that the user has just written, if there is one.

    Returns None if an assistant or tool message follows it. An assistant message at the very end
    does not count, since it only prefills the answer.
    """
    for index in range(len(messages) - 1, -1, -1):
        role = messages[index]["role"].lower()
        if role == "user":
            # Agents put a tool's file in a user message after its result, which holds only text.
            return None if index and messages[index - 1]["role"] == "tool" else index
        if role in ("tool", "function") or (role == "assistant" and index < len(messages) - 1):
            break
    return None


def _thought(part: Json) -> str:
    thinking = part.get("thinking")
    pieces = thinking if isinstance(thinking, list) else [thinking]  # Mistral nests text parts
    return "".join(string(one.get("text") if isinstance(one, dict) else one) for one in pieces)


def _as_user_text(result: Json) -> Json:
    label, content = f"[Result of the tool {result.get('name', 'call')}]", result["content"]
    text = f"{label}\n{content}" if isinstance(content, str) else [text_part(label), *content]
    return {"role": "user", "content": text}
