"""Reads the head of the usual POST in a fraction of the time that gunicorn's own parser takes.

Any other request, and so every one that is malformed, is left to that parser. A test checks on
random requests that both ways give the same result.
"""

import os
import re
from functools import lru_cache
from io import BytesIO
from typing import Any
from wsgiref.types import WSGIEnvironment

from gunicorn.http import message, wsgi

# As SDKs and nginx write it. This is a strict subset of what gunicorn accepts.
_USUAL_HEAD = re.compile(
    rb"POST (/[\w./-]{1,100}) HTTP/1\.1\r\n((?:[A-Za-z0-9-]+: [\x20-\x7e]*\r\n)+)\r\n"
)
_HEADER = re.compile(r"([^:]+): (.*)\r\n")
_LENGTH = re.compile(r"[0-9]{1,15}")
_UNUSUAL_HEADERS = frozenset({"EXPECT", "TRANSFER-ENCODING", "UPGRADE"})


class LeanRequest(message.Request):  # type: ignore[misc]
    """gunicorn's HTTP/1 request, with a short way for the usual POST."""

    is_usual = False

    def parse(self, unreader: Any) -> bytes:
        """Returns the bytes that were read beyond what it has used."""
        data: bytes = unreader.read()
        head = _USUAL_HEAD.match(data, 0, self.limit_request_field_size)
        headers = head and self._usual_headers(head[2].decode())
        if not (head and headers and head.start(2) < self.limit_request_line):
            unreader.unread(data)
            return bytes(super().parse(unreader))
        self.is_usual, self.method, self.version = True, "POST", (1, 1)
        self.uri = self.path = head[1].decode()
        self.query = self.fragment = ""
        self.headers = list(headers.items())
        # gunicorn decides whether this peer may say that the request came by HTTPS.
        if names := headers.keys() & self.cfg.secure_scheme_headers:
            self.parse_headers("\r\n".join([f"{one}: {headers[one]}" for one in names]).encode())
        end = head.end() + int(headers["CONTENT-LENGTH"])
        if end > len(data):
            return data[head.end() :]
        self.body = BytesIO(data[head.end() : end])
        return data[end:]

    def set_body_reader(self) -> None:
        if self.body is None:
            super().set_body_reader()

    def should_close(self) -> bool:
        return bool(self.must_close if self.is_usual else super().should_close())

    def environ(
        self, shared: WSGIEnvironment, sock: Any, client: Any, server: Any
    ) -> WSGIEnvironment | None:
        """Its WSGI environ, or None if gunicorn must make that."""
        is_direct = isinstance(server, tuple) and not self.proxy_protocol_info
        if not (self.is_usual and is_direct) or shared["SCRIPT_NAME"]:
            return None
        return {
            **shared,
            **{_variable(name): value for name, value in self.headers},
            "wsgi.input": self.body,
            "wsgi.url_scheme": self.scheme,
            "gunicorn.socket": sock,
            "RAW_URI": self.path,
            "PATH_INFO": self.path,
            "REMOTE_ADDR": client[0],
            "REMOTE_PORT": str(client[1]),
            "SERVER_NAME": server[0],
            "SERVER_PORT": str(server[1]),
        }

    def _usual_headers(self, text: str) -> dict[str, str] | None:
        lines = _HEADER.findall(text)
        headers = {name.upper(): value.strip() for name, value in lines}
        is_usual = (
            len(headers) == len(lines) <= self.limit_request_fields  # so no name comes twice
            and _UNUSUAL_HEADERS.isdisjoint(headers)
            and headers.get("CONNECTION", "keep-alive") == "keep-alive"
            and _LENGTH.fullmatch(headers.get("CONTENT-LENGTH", ""))
        )
        return headers if is_usual else None


def shared_environ(config: Any) -> WSGIEnvironment:
    """The part of the environ that is the same for all usual requests."""
    return {
        **wsgi.base_environ(config),
        "SCRIPT_NAME": os.environ.get("SCRIPT_NAME", ""),
        "REQUEST_METHOD": "POST",
        "SERVER_PROTOCOL": "HTTP/1.1",
        "QUERY_STRING": "",
    }


@lru_cache(maxsize=256)
def _variable(header: str) -> str:
    name = header.replace("-", "_")
    return name if name in ("CONTENT_TYPE", "CONTENT_LENGTH") else f"HTTP_{name}"
