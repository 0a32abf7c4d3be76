"""Reads multipart forms, which bring a file."""

import io
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from werkzeug.exceptions import HTTPException
from werkzeug.formparser import FormDataParser
from werkzeug.http import parse_options_header

from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.events import Json

MAX_FORM_BYTES = 256 * 1024  # beside the file
_MAX_PARTS = 1000  # each word of a dictation app's dictionary is one
_SPEECH_LISTS = ("timestamp_granularities", "languages", "keywords")


def read_form(
    stream: Any, content_type: str, new_file: Callable[[], Any]
) -> tuple[Json, str | None]:
    """The form's fields, and the name of its `file`, if it has one. `new_file` takes that file.

    A field whose name ends in [] or [0] becomes a list, and so does one that a speech form has as
    a list.
    """
    kind, options = parse_options_header(content_type)
    if kind != "multipart/form-data":
        raise invalid("file", "send it as the file of a multipart form")
    parser = FormDataParser(
        lambda *_, **__: new_file(), MAX_FORM_BYTES, silent=False, max_form_parts=_MAX_PARTS
    )
    try:
        _, form, files = parser.parse(stream, kind, None, options)
    except (ValueError, HTTPException):
        raise ApiError(
            400, None, "The multipart form is cut off, malformed or has too many fields."
        ) from None
    if len(list(files.items(multi=True))) > ("file" in files):
        raise invalid("file", "a form may have only this one file")
    fields: Json = {}
    for name, value in form.items(multi=True):
        bare = re.sub(r"\[\d*\]$", "", name)
        if bare == name and name not in _SPEECH_LISTS:
            fields.setdefault(name, value)
        elif isinstance(values := fields.setdefault(bare, []), list):
            values.append(value)
    return fields, (files["file"].filename or "") if files else None


def read_speech_form(raw: bytes, content_type: str) -> Json:
    """Parses the multipart form of a speech request into fields like those of a JSON body.

    All form values are strings, so `temperature` and `stream` are converted here.
    """
    audio = io.BytesIO()
    fields, name = read_form(io.BytesIO(raw), content_type, lambda: audio)
    fields = {key: value for key, value in fields.items() if value != ""}
    with suppress(KeyError, ValueError, TypeError):
        fields["temperature"] = float(fields["temperature"])
    if (stream := str(fields.get("stream")).lower()) in ("true", "false"):
        fields["stream"] = stream == "true"
    return fields | {"file": None if name is None else audio.getvalue()}
