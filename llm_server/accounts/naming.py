"""Reads whom a front end says that it acts for. Its key vouches for that. No I/O."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

import orjson

from llm_server.config.text import tidy_name
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json

MAX_NAME_CHARACTERS = 256

_TOKEN = "X-OpenWebUI-User-Jwt"


class Named(NamedTuple):
    """A person, as a front end has named them."""

    name: str
    label: str = ""  # the display name and address that Open WebUI sends beside it


def person_named(environ: Mapping[str, Any], body: Json) -> Named | None:
    """Headers come first: the front end sets them, while a body may be the person's own."""
    claims = _claims(token) if (token := _header(environ, _TOKEN)) else {}
    in_headers = {name: _header(environ, name) for name in ("X-End-User", "X-OpenWebUI-User-Id")}
    email = _header(environ, "X-OpenWebUI-User-Email") or claims.get("email")
    name = _agreed(in_headers | {_TOKEN: claims.get("sub")}) or _as_name(email)
    if name is None:
        query = parse_qsl(environ.get("QUERY_STRING", ""), encoding="latin-1")
        places = {f"?{key}": _from_latin_1(text) for key, text in query if key == "user"}
        metadata = body.get("metadata")
        name = (
            _agreed(places | {"user": body.get("user")})
            or _as_name(body.get("safety_identifier"))
            or _as_name(metadata.get("user_id") if isinstance(metadata, dict) else None)
        )
    shown = unquote(_header(environ, "X-OpenWebUI-User-Name")) or claims.get("name")
    label = ", ".join(one[:60] for one in (shown, email) if one and isinstance(one, str))
    return Named(name, tidy_name(label) or "") if name else None


def _agreed(by_place: Json) -> str | None:
    names = {place: name for place, value in by_place.items() if (name := _as_name(value))}
    if len(set(names.values())) > 1:
        raise invalid("user", f"{' and '.join(names)} name different people")
    return next(iter(names.values()), None)


def _as_name(value: object) -> str | None:
    if isinstance(value, dict) and "id" in value:  # as Open WebUI sends it to its pipelines
        value = value["id"]
    if value is None:
        return None
    if type(value) not in (str, int):
        raise invalid("user", "a person's name must be a text or a whole number")
    if len(name := str(value).strip()) > MAX_NAME_CHARACTERS:
        raise invalid("user", f"a person's name has {MAX_NAME_CHARACTERS} characters at most")
    if "\ufffd" in name:  # a decoder has put that for something, so two names may have become one
        raise invalid("user", "a person's name is damaged; send it as UTF-8")
    return name or None


def _header(environ: Mapping[str, Any], name: str) -> str:
    return _from_latin_1(environ.get(f"HTTP_{name.upper().replace('-', '_')}", ""))


def _from_latin_1(text: str) -> str:
    """WSGI reads bytes as Latin-1. Python's clients do send that, and all others UTF-8."""
    with suppress(UnicodeError):
        return text.encode("latin-1").decode()
    return text


def _claims(token: str) -> Json:
    with suppress(ValueError, IndexError):
        claims = orjson.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        if isinstance(claims, dict) and claims.get("sub"):
            return claims
    raise invalid(_TOKEN, "this header must hold a token with the claim `sub`")
