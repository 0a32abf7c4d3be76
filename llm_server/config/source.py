"""Where settings come from, and noticing that they changed."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

from llm_server.config.bundled import bundled_schema
from llm_server.config.checks import Checker
from llm_server.config.half_saves import is_being_written, is_cut_off, seconds_to_rest
from llm_server.config.problems import ConfigError, Place, Problems
from llm_server.config.reader import read_document
from llm_server.config.settings import MIB, Config, Document, from_document

CONFIG_VARIABLE = "LLM_SERVER_CONFIG"
RESOLVED_VARIABLE = "LLM_SERVER_RESOLVED_CONFIG"
MAX_FILE_BYTES = 16 * MIB
# Changing these needs a full restart. Even `llm-server reload` keeps their running values.
FIXED_SETTINGS = ("listen", "data_dir", "redis", "redis_prefix")
_NEED_RESTART = (*FIXED_SETTINGS, "processes", "shutdown_grace_seconds")  # gunicorn reads them once


class ConfigSource:
    """The operator's file (None: all defaults), under the settings given on the command line."""

    def __init__(self, path: Path | None, overrides: Document | None = None) -> None:
        self.path = path.absolute() if path else None
        self.overrides = overrides or {}
        self.refusal = ""  # why the file as it is now was not applied
        self._problems = Problems(str(self.path))
        self._watched = [self.path] if self.path else []
        self._loaded = self._seen = self._stamp()
        self._seen_at = 0.0
        self._text = b""  # as it was last loaded

    def load(self) -> Config:
        self._loaded = self._stamp()
        try:
            return from_document(self._document())
        except (OSError, ValueError, RuntimeError) as error:  # such as a path with a NUL in it
            raise ConfigError(f"{self.path}: {error}") from None

    def describe(self, place: Place, cause: str) -> str:
        """For a mistake that shows only later: its file, line and cause."""
        return self._problems.describe(place, cause)

    def differs(self) -> bool:
        return self._stamp() != self._loaded

    def changed(self) -> bool:
        """True once a change has rested for long enough, so that no half save is read."""
        before, self._seen = self._seen, self._stamp()
        if self._seen != before:
            self._seen_at = time.monotonic()
        if self._seen != before or self._seen == self._loaded or not self.path:
            return False
        return time.monotonic() - self._seen_at >= seconds_to_rest(self.path, self._text)

    def reload(self, running: Config) -> tuple[Config, list[str]]:
        """The new settings, and the names of changed ones that stay as they were until restart."""
        self._loaded = self._stamp()
        self.check_whole()
        config, waiting = self.load_keeping(running.document, _NEED_RESTART)
        if running.engines and not config.engines:
            raise ConfigError(f"{self.path}:1: engines: none is left; restart to run without any")
        return config, waiting

    def check_whole(self) -> None:
        if is_cut_off(self._read(), self._text):
            raise ConfigError(f"{self.path}: it looks cut off; if it is whole, end its last line")
        if self.path and is_being_written(self.path):
            self._loaded = []  # so that it is read once it is closed
            raise ConfigError(f"{self.path}: a program is still writing it")

    def load_keeping(self, running: Document, names: Sequence[str]) -> tuple[Config, list[str]]:
        """The settings with `running`'s values for `names`, and those of them that differ."""
        document = self.load().document
        waiting = [name for name in names if document.get(name) != running.get(name)]
        for name in waiting:
            _restore(document, running, name)
        return from_document(document), waiting

    def _stamp(self) -> list[tuple[int, int, int] | None]:
        return [_stamp(path) for path in self._watched]

    def _document(self) -> Document:
        from jsonschema import Draft202012Validator  # slow to import; children of `serve` skip it

        schema = bundled_schema("config")
        problems = Problems(str(self.path or "the command line"))
        document = read_document(text := self._read(), schema, os.environ, problems)
        document.update(json.loads(json.dumps(self.overrides)))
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
        self._problems, self._text = problems, text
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
        return self.differs()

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
