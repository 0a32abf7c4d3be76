"""Reads a message's content parts, in the shapes of all three APIs, as text and images.

A client sends its whole history on each turn, so one refused part would end its conversation.
A part that the model cannot read therefore becomes a short note. Only in the user's latest message,
which they can still change, is it an error.
"""

import re
from collections.abc import Callable
from typing import Any
from urllib.request import DataHandler, Request

import orjson

from llm_server.config.text import decode
from llm_server.policy.images import MAX_PIXELS, pixels_of
from llm_server.protocol.errors import shorten
from llm_server.protocol.events import Json

TEXT_KINDS = frozenset({"text", "input_text", "output_text", "summary_text", "reasoning_text"})

# The start of a data: URL, as tools write it. Engines go by the bytes, so any label will do.
_IMAGE_DATA = re.compile(
    r"(?ia)\s{0,8}data:(?:(?P<image>image)(?:/(?P<subtype>[\w.+-]{1,32})|/\*?)?"
    r"|(?:application|binary)/octet-stream)?(?:;[^;,]{1,256}){0,8}?; ?base64,"
)
_CIPHERTEXT = re.compile(r"gAAAA\S*|[\w+/=-]{64,}")
_NOT_TEXT = {"image": "an image", "audio": "audio", "video": "a video"}
# Fields in history items that only the server which wrote them can use. They are left out.
_OPAQUE = re.compile(r"encrypted_.*|cache_control")
# Ids and similar labels. These are left out only at the top level of an item.
_OWN_LABELS = re.compile(r"(.*_)?id|signature|fingerprint|caller|type")
_BASE64 = re.compile(r"(data:[^,]*,)?[A-Za-z0-9+/=]{512,}")


class Past(dict[str, Any]):
    """Marks a content part as history, even if it is merged into the user's latest message.

    If the model cannot read such a part, it becomes a note and not an error.
    """


class UnreadableError(Exception):
    """The model cannot take this part. `what` names it, and `advice` says what would work."""

    def __init__(self, what: str, advice: str = "") -> None:
        self.what = what
        self.advice = advice or f"this model cannot read {what}; send its text"


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def note_for(what: str) -> Json:
    return text_part(f"[There was {what} here, which this model cannot read.]")


def read_part(part: Json) -> tuple[list[Json], str | None]:
    """The part as text and image parts, and the repair that this took, if any."""
    kind = string(part.get("type"))
    if kind in _PLAIN:
        return _PLAIN[kind](part), None
    if kind == "document" and _object(part.get("source")).get("type") == "text":
        has_citations = _object(part.get("citations")).get("enabled")
        return _document(part), "a document sent without citations" if has_citations else None
    if kind in _REPAIRED:
        return _REPAIRED[kind](part), f"{kind} sent as text"
    # We encrypt nothing, so what an agent on our own model wrote there is plain text.
    secret = string(part.get("encrypted_content")) if kind == "encrypted_content" else ""
    if secret and not _CIPHERTEXT.fullmatch(secret):
        return [text_part(secret)], f"{kind} sent as text"
    if kind in _SKIPPED:
        return [], f"{kind} left out"
    if is_server_item(kind):
        return [flattened(part)], f"{shorten(kind, 60)} sent as text"
    if text := string(part.get("text")):
        return [text_part(text)], "a part of an unknown type sent as text"
    what = _UNREADABLE.get(kind)
    raise UnreadableError(what or f"content of the type '{shorten(kind, 60)}'")


def is_server_item(kind: str) -> bool:
    """A call or result of a tool that another provider's server ran."""
    return kind.endswith(("tool_use", "tool_result", "_call", "_call_output")) or kind in _SERVER


def flattened(item: Json) -> Json:
    details = orjson.dumps(without_opaque(item)).decode()
    return text_part(f"[{shorten(string(item.get('type')), 60)}: {details}]")


def without_opaque(item: Json) -> Json:
    kept = {name: value for name, value in item.items() if not _OWN_LABELS.fullmatch(name)}
    readable: Json = _readable(kept)
    return readable


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        named = sorted(value.items())  # so that a client's order of keys changes no byte
        return {
            name: _readable(inner)
            for name, inner in named
            if inner is not None and not _OPAQUE.fullmatch(name)
        }
    if isinstance(value, list):
        return list(map(_readable, value))
    return "(binary data)" if isinstance(value, str) and _BASE64.fullmatch(value) else value


def result_parts(output: object) -> list[Json]:
    """A tool's result: content parts as they are, and any other value as its JSON."""
    items = output if isinstance(output, list) else [output]
    if output is None or all(isinstance(one, str) or _is_part(one) for one in items):
        return as_parts(output)
    return [text_part(orjson.dumps(_readable(output)).decode())]


def _is_part(value: object) -> bool:
    kind = string(_object(value).get("type"))
    return any(kind in known for known in (_PLAIN, _REPAIRED, _SKIPPED, _UNREADABLE))


def string(value: object) -> str:
    return value if isinstance(value, str) else ""


def as_parts(content: object) -> list[Json]:
    """A message's content, whether it is a string, one part or a list of them."""
    items = content if isinstance(content, list) else [content]
    return [
        text_part(item) if isinstance(item, str) else item
        for item in items
        if item and isinstance(item, str | dict)
    ]


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def _image(url: str, **more: object) -> list[Json]:
    if not (start := _IMAGE_DATA.match(url)) or start.end() == len(url):
        raise UnreadableError("an image", "images must be sent as data:image/...;base64 URLs")
    if start[0] != (plain := f"data:image/{(start['subtype'] or 'png').lower()};base64,"):
        url = plain + url[start.end() :]
    if pixels_of(url) > MAX_PIXELS:
        raise UnreadableError("a huge image", f"an image may have {MAX_PIXELS:,} pixels at most")
    return [{"type": "image_url", "image_url": {"url": url, **more}}]


def _image_url(part: Json) -> list[Json]:
    image = part.get("image_url")
    if isinstance(image, dict):
        detail = {"detail": image["detail"]} if image.get("detail") else {}
        return _image(string(image.get("url")), **detail)
    return _image(string(image))


def _data_url(source: Json) -> str:
    return f"data:{string(source.get('media_type'))};base64,{string(source.get('data'))}"


def _titled(title: object, *texts: object) -> list[Json]:
    return [text_part("\n".join(filter(None, map(string, (title, *texts)))))]


def _file_text(data: str, name: str) -> str:
    """`data` is a data: URL, or bare base64."""
    url = data if data[:5].lower() == "data:" else f"data:;base64,{data}"
    url += "==" if ";base64," in url[:200] else ""  # some clients leave the padding out
    media = url[5:200].partition(",")[0].partition(";")[0].lower()
    if media == "application/pdf" or name.lower().endswith(".pdf") or data.startswith("JVBERi0"):
        raise UnreadableError("a PDF")
    if what := _NOT_TEXT.get(media.partition("/")[0]):
        raise UnreadableError(what)
    if data:  # clients label text in many ways, so the bytes decide
        try:
            text = decode(DataHandler().data_open(Request(url)).read())
            if "\0" not in text:
                return text
        except ValueError:
            pass
    raise UnreadableError(
        "a file", "this model reads only text files that are sent with their data"
    )


def _file(part: Json) -> list[Json]:
    file = _object(part.get("file")) or part
    name, data = string(file.get("filename")), string(file.get("file_data"))
    is_image = (start := _IMAGE_DATA.match(data)) and start["image"]
    return _image(data) if is_image else _titled(name, _file_text(data, name))


def _document(part: Json) -> list[Json]:
    source, title = _object(part.get("source")), string(part.get("title"))
    kind = source.get("type")
    if kind == "content":
        texts = [
            one.get("text") or note_for("an image")["text"]
            for one in as_parts(source.get("content"))
        ]
    elif kind == "text":
        texts = [source.get("data")]
    else:
        texts = [_file_text(_data_url(source) if kind == "base64" else "", title)]
    return _titled(title, part.get("context"), *texts)


def _search_result(part: Json) -> list[Json]:
    texts = (one.get("text") for one in as_parts(part.get("content")))
    return _titled(part.get("title"), part.get("source"), *texts)


def _field(name: str) -> Callable[[Json], list[Json]]:
    return lambda part: [text_part(string(part.get(name)))]


_PLAIN: dict[str, Callable[[Json], list[Json]]] = {
    **dict.fromkeys(TEXT_KINDS, _field("text")),
    "refusal": _field("refusal"),
    "tool_reference": _field("tool_name"),
    **dict.fromkeys(("image_url", "input_image", "computer_screenshot"), _image_url),
    "image": lambda part: _image(_data_url(_object(part.get("source")))),
}
_REPAIRED: dict[str, Callable[[Json], list[Json]]] = {
    **dict.fromkeys(("file", "input_file"), _file),
    "document": _document,
    "search_result": _search_result,
    "compaction": lambda part: as_parts(string(part.get("content")) or note_for("a summary")),
}
_SKIPPED = frozenset(
    {"thinking", "redacted_thinking", "encrypted_content", "fallback", "mcp_tool_listing"}
    | {"tool_addition", "tool_removal", "mcp_list_tools", "compaction_trigger"}
    | {"configuration_update", "reasoning_deadline", "tool_search_call", "tool_search_output"}
)
_SERVER = frozenset(
    {"browser_state", "program", "program_output", "current_time_reminder"}
    | {"mcp_approval_request", "mcp_approval_response"}
)
_UNREADABLE = {
    **dict.fromkeys(("input_audio", "output_audio", "audio", "audio_url"), "audio"),
    **dict.fromkeys(("video_url", "input_video", "video"), "a video"),
    "container_upload": "a file",
}
