"""Where settings come from, and noticing that they changed."""

import json
import os
from pathlib import Path

from llm_server.config.bundled import bundled_schema
from llm_server.config.checks import Checker
from llm_server.config.problems import ConfigError, Place, Problems
from llm_server.config.reader import read_document
from llm_server.config.settings import MIB, Config, Document, from_document

CONFIG_VARIABLE = "LLM_SERVER_CONFIG"
RESOLVED_VARIABLE = "LLM_SERVER_RESOLVED_CONFIG"
MAX_FILE_BYTES = 16 * MIB
_NEED_RESTART = (
    *("listen", "processes", "data_dir", "redis", "redis_prefix"),
    "shutdown_grace_seconds",  # gunicorn reads it once
)


class ConfigSource:
    """The operator's file (None: all defaults), under the settings given on the command line."""

    def __init__(self, path: Path | None, overrides: Document | None = None) -> None:
        self.path = path.absolute() if path else None
        self._overrides = overrides or {}
        self._problems = Problems(str(self.path))
        self._watched = [self.path] if self.path else []
        self._loaded = self._seen = self._stamp()

    def load(self) -> Config:
        self._loaded = self._stamp()
        try:
            return from_document(self._document())
        except (OSError, ValueError, RuntimeError) as error:  # such as a path with a NUL in it
            raise ConfigError(f"{self.path}: {error}") from None

    def describe(self, place: Place, cause: str) -> str:
        """For a mistake that shows only later: its file, line and cause."""
        return self._problems.describe(place, cause)

    def changed(self) -> bool:
        """True once a change has rested from one call to the next, so no half save is read."""
        before, self._seen = self._seen, self._stamp()
        return self._seen == before and self._seen != self._loaded

    def reload(self, running: Config) -> tuple[Config, list[str]]:
        """The new settings, and the names of changed ones that stay as they were until restart."""
        document = self.load().document
        if running.engines and not document.get("engines"):
            raise ConfigError(f"{self.path}:1: engines: none is left; restart to run without any")
        waiting = [
            name for name in _NEED_RESTART if document.get(name) != running.document.get(name)
        ]
        for name in waiting:
            _restore(document, running.document, name)
        before, after = running.document.get("engines", {}), document.setdefault("engines", {})
        for name in sorted(before.keys() | after.keys()):
            if before.get(name, {}).get("launch") != after.get(name, {}).get("launch"):
                waiting.append(f"engines.{name}.launch")
                _restore(after, before, name)
        return from_document(document), waiting

    def _stamp(self) -> list[tuple[int, int, int] | None]:
        return [_stamp(path) for path in self._watched]

    def _document(self) -> Document:
        from jsonschema import Draft202012Validator  # slow to import; children of `serve` skip it

        schema = bundled_schema("config")
        problems = Problems(str(self.path or "the command line"))
        document = read_document(self._read(), schema, os.environ, problems)
        document.update(json.loads(json.dumps(self._overrides)))
        for error in Draft202012Validator(schema).iter_errors(document):
            cause = error.message
            if error.absolute_path and error.absolute_path[-1] == "sha256":
                cause = "expected 64 hex digits: the key's hash, not the key"
            problems.add(tuple(error.absolute_path), cause)
        problems.raise_any()
        checker = Checker(self.path.parent if self.path else Path.cwd(), problems)
        checker.check(document)
        self._watched[1:] = checker.files
        self._loaded[1:] = map(_stamp, checker.files)
        problems.raise_any()
        self._problems = problems
        return document

    def _read(self) -> bytes:
        if self.path is None:
            return b""
        try:
            with self.path.open("rb") as file:
                raw = file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{self.path}: {error.strerror}") from None
        if len(raw) > MAX_FILE_BYTES:
            raise ConfigError(f"{self.path}: larger than {MAX_FILE_BYTES // MIB} MiB")
        return raw


class ResolvedSource(ConfigSource):
    """What `serve` writes for its children: checked, complete, and never a bad edit."""

    def changed(self) -> bool:
        return self._stamp() != self._loaded

    def _document(self) -> Document:
        document: Document = json.loads(self._read())
        return document


def source_from_environment() -> ConfigSource:
    if resolved := os.environ.get(RESOLVED_VARIABLE):
        return ResolvedSource(Path(resolved))
    if not (path := os.environ.get(CONFIG_VARIABLE)):
        raise ConfigError(f"set {CONFIG_VARIABLE} to the path of your config file")
    return ConfigSource(Path(path))


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino


def _restore(target: Document, source: Document, name: str) -> None:
    if name in source:
        target[name] = source[name]
    else:
        target.pop(name, None)
