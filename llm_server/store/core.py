"""One process's access to the store: its commands, its scripts and the store's format."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import gevent
import orjson
import redis
from gevent.event import AsyncResult

from llm_server.protocol.events import Json
from llm_server.store.connection import (
    Command,
    Pipeline,
    StoreUnavailableError,
    client_for,
    listen,
)
from llm_server.store.scripts import read_scripts

FORMAT_VERSION = 2
# In format 1, an account's id is a hash of its name. Such records are read as they are, and the
# store's format is raised when the first account with an id of its own is written.
READABLE_FORMATS = (1, FORMAT_VERSION)
DAY_SECONDS = 86400

_AT_A_TIME = 500
_MERGED = ("admit", "settle")  # lua/requests.lua runs these, several at a time

T = TypeVar("T")


class StoreFormatError(Exception):
    """A store or a backup that this release cannot read."""


class Store:
    """A process's connection to Redis, under one key prefix.

    With `clock_key`, scripts read the time from that key in place of Redis's own clock.
    """

    def __init__(
        self,
        url: str,
        prefix: str,
        scripts: Mapping[str, str] | None = None,
        clock_key: str | None = None,
    ) -> None:
        self._keys: tuple[bytes | str, ...] = (b"1", clock_key) if clock_key else (b"0",)
        scripts = scripts or read_scripts()
        self.prefix = prefix
        self.process = secrets.token_hex(8)
        self._url = url
        self._digests = {
            name: hashlib.sha1(text.encode()).hexdigest() for name, text in scripts.items()
        }
        self._secret = b""
        self._pipeline = Pipeline(
            url,
            [
                *(("SCRIPT", "LOAD", text) for text in scripts.values()),
                ("SETNX", f"{prefix}format", FORMAT_VERSION),
                ("SETNX", f"{prefix}secret", secrets.token_hex(32)),
            ],
        )

    def check_format(self) -> None:
        found, secret = self.call("MGET", f"{self.prefix}format", f"{self.prefix}secret")
        if int(found) not in READABLE_FORMATS:
            raise StoreFormatError(
                f"The store has format {int(found)}, and this release reads format "
                f"{FORMAT_VERSION}. Upgrade llm-server."
            )
        self._secret = secret

    def disguise(self, text: str) -> str:
        """A stable hex name for `text` that nobody can compute without the store's secret."""
        if not self._secret:
            self.check_format()
        return hmac.digest(self._secret, text.encode(), "sha256").hex()[:32]

    def send(self, *command: str | bytes | int | float) -> "AsyncResult[Any]":
        """Does not wait for the reply."""
        return self._pipeline.send(command)

    def call(self, *command: str | bytes | int | float) -> Any:
        return self._pipeline.send(command).get()

    def call_all(self, commands: Iterable[Command]) -> Iterator[Any]:
        """The replies, in order. Sent in parts, so that requests get their turn in between."""
        sent = []
        for command in commands:
            sent.append(self._pipeline.send(command))
            if len(sent) == _AT_A_TIME:
                yield from [result.get() for result in sent]
                sent = []
                gevent.sleep(0.001)  # Redis may answer so fast that no read ever waits
        yield from [result.get() for result in sent]

    def run(self, script: str, arguments: object, *more: bytes) -> Json:
        reply: Any = self.start(script, arguments, *more).get()
        result: Json = orjson.loads(reply)
        return result

    def start(self, script: str, arguments: object, *more: bytes) -> "AsyncResult[Any]":
        is_merged = script in _MERGED and script not in self._digests
        digest = self._digests["requests" if is_merged else script]
        header = (b"EVALSHA", digest, *self._keys, self.prefix, self.process)
        if is_merged:
            call = (script, orjson.dumps(arguments), more[0] if more else b"")
            return self._pipeline.send_merged((*header, b"{}"), call)
        return self._pipeline.send((*header, orjson.dumps(arguments), *more))

    def flush(self) -> None:
        self._pipeline.flush()

    def transact(self, commands: Iterable[Command]) -> None:
        """One transaction of any size, on a connection of its own."""
        try:
            with client_for(self._url, timeout=300) as client, client.pipeline() as transaction:
                for command in commands:
                    transaction.execute_command(*command)
                transaction.execute()
        except redis.RedisError as error:
            raise StoreUnavailableError(error) from None

    def scan_hash(self, name: str) -> dict[str, bytes]:
        entries, cursor = {}, b"0"
        while True:
            cursor, flat = self.call("HSCAN", self.prefix + name, cursor, "COUNT", _AT_A_TIME)
            entries.update(as_dict(flat))
            if cursor == b"0":
                return entries

    def keys_starting(self, start: str) -> set[str]:
        """Without the prefix. It looks at every key, so it is for rare work."""
        pattern, found, cursor = re.sub(r"\W", r"\\\g<0>", self.prefix + start) + "*", set(), b"0"
        while True:
            cursor, keys = self.call("SCAN", cursor, "MATCH", pattern, "COUNT", _AT_A_TIME)
            found |= {key.decode().removeprefix(self.prefix) for key in keys}
            if cursor == b"0":
                return found

    def today(self) -> int:
        """Days since 1970, in UTC, by Redis's clock."""
        return int(self.call("TIME")[0]) // DAY_SECONDS

    def tell(self, process: str, message: bytes) -> "AsyncResult[Any]":
        """Publishes a message to one process's inbox. The result is the number of listeners."""
        return self.send("PUBLISH", f"{self.prefix}inbox:{process}", message)

    def listen(self, receive: Callable[[bytes], None]) -> None:
        listen(self._url, [f"{self.prefix}inbox:{self.process}", f"{self.prefix}all"], receive)

    def close(self) -> None:
        self._pipeline.close()


def in_turns(items: Iterable[T]) -> Iterator[T]:
    """Lets the process's streams go on, now and then, while a long list is worked through."""
    for number, item in enumerate(items, 1):
        yield item
        if number % _AT_A_TIME == 0:
            gevent.sleep(0.001)


def as_dict(flat: list[bytes]) -> dict[str, bytes]:
    return {name.decode(): value for name, value in zip(flat[::2], flat[1::2], strict=True)}


def without_none(values: Json) -> Json:
    """Drops the None values, because Lua decodes JSON's null as a value that counts as true."""
    return {name: value for name, value in values.items() if value is not None}
