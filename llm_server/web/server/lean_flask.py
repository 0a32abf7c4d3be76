"""A Flask app without the per-request cost of sessions, async views and host matching."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from flask import Flask, Request
from flask.sessions import NullSession, SessionInterface
from werkzeug.routing import MapAdapter


class _NoSessions(SessionInterface):
    """A session interface that reads no cookie."""

    _session = NullSession()  # refuses every write

    def open_session(self, app: Flask, request: Request) -> NullSession:
        return self._session


class LeanFlask(Flask):
    """A Flask app that reuses its URL adapters, and has no sessions."""

    session_interface = _NoSessions()

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._adapter = lru_cache(maxsize=256)(self._bind)

    def ensure_sync(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return func

    def create_url_adapter(self, request: Request | None) -> MapAdapter | None:
        return self._adapter(request.method, request.root_path, request.path) if request else None

    def _bind(self, method: str, root: str, path: str) -> MapAdapter:
        return self.url_map.bind("", root, default_method=method, path_info=path)
