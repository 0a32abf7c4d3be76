"""Connections to Redis: one pipelined for all of a process's commands, one for its messages."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any
from urllib.parse import unquote, urlsplit

import gevent
import hiredis
import redis
from gevent.event import AsyncResult, Event
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import Sentinel, SentinelConnectionPool

from llm_server.protocol.errors import ApiError
from llm_server.telemetry.log import describe_crash, surviving

TIMEOUT_SECONDS = 2.0
RECONNECT_SECONDS = 0.1
MASTER_CHECK_SECONDS = 0.5
COMPLAINT_SECONDS = 10.0  # a full Redis refuses every command
MOST_MERGED = 32  # calls in one script, during which Redis serves nobody else

Command = Sequence[str | bytes | int | float]
_Commands = list[tuple[Command, "AsyncResult[Any] | _Answers"]]
_log = logging.getLogger(__name__)


class StoreUnavailableError(ApiError):
    """Redis did not answer, or refused a command."""

    def __init__(self, cause: object) -> None:
        message = "The server's store is not available right now."
        super().__init__(503, "store_unavailable", message, retry_after=1)
        self.cause = str(cause)  # for the operator only


def is_full(cause: object) -> bool:
    """Whether Redis's refusal says that its memory or its disk is full."""
    return "maxmemory" in str(cause) or "MISCONF" in str(cause)


def client_for(url: str, timeout: float = TIMEOUT_SECONDS) -> redis.Redis:
    # A retry could run a script twice, so callers decide what to send again.
    options: dict[str, Any] = {
        "socket_timeout": timeout,
        "socket_connect_timeout": TIMEOUT_SECONDS,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
    }
    if "+sentinel://" not in url:
        return redis.Redis.from_url(url, **options)
    parts = urlsplit(url)
    login, _, hosts = parts.netloc.rpartition("@")
    service, _, database = parts.path.strip("/").partition("/")
    master = parse_url(f"redis://{login}@master/{database}?{parts.query}")  # type: ignore[no-untyped-call]
    del master["host"]
    sentinel_password = master.pop("sentinel_password", None)
    if parts.scheme.startswith("rediss"):
        options |= {"ssl": True, **{k: v for k, v in master.items() if k.startswith("ssl_")}}
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    sentinels = Sentinel(
        [(address.hostname or "", address.port or 26379) for address in addresses],
        sentinel_kwargs={**options, "password": sentinel_password},
    )
    client: redis.Redis = sentinels.master_for(unquote(service), **{**master, **options})
    return client


class _Link:
    """One connection. After a planned failover the old master still takes writes, and they are
    lost; so under Sentinel, `demoted` says when to leave it."""

    def __init__(self, url: str) -> None:
        pool = client_for(url).connection_pool
        self.connection: Any = pool.get_connection()
        self.demoted = False
        self._closed = False
        if isinstance(pool, SentinelConnectionPool):
            gevent.spawn(self._watch_master, pool, (self.connection.host, self.connection.port))

    def close(self) -> None:
        self._closed = True
        self.connection.disconnect()

    def _watch_master(self, pool: Any, address: tuple[str, int]) -> None:
        while not self._closed and not self.demoted:
            with suppress(redis.RedisError, OSError):
                self.demoted = pool.get_master_address() != address
            gevent.sleep(MASTER_CHECK_SECONDS)


@dataclass(slots=True)
class _Answers:
    """Stands in for the result of a command that holds several calls, and hands each its own."""

    head: Command
    command: list[Any]
    results: list["AsyncResult[Any]"]

    def ready(self) -> bool:
        return self.results[0].ready()

    def set(self, answers: list[Any]) -> None:
        """A list that ends early ends with an error, which holds for the remaining calls."""
        if isinstance(answers[-1], Exception):
            _log.error("Redis refused a command: %s", answers[-1])
        for result, answer in zip_longest(self.results, answers, fillvalue=answers[-1]):
            if isinstance(answer, Exception):
                result.set_exception(StoreUnavailableError(answer))
            else:
                result.set(answer)

    def set_exception(self, error: StoreUnavailableError) -> None:
        for result in self.results:
            result.set_exception(StoreUnavailableError(error.cause))


class Pipeline:
    """Sends all commands of one event-loop turn in one write, in the order they were given.

    While Redis is away, commands fail at once, and a greenlet looks for it.
    """

    def __init__(self, url: str, on_connect: Sequence[Command]) -> None:
        self._url = url
        self._on_connect = on_connect
        self._link: _Link | None = None
        self._pending: _Commands = []
        self._sender: gevent.Greenlet[..., None] | None = None
        self._wanted = Event()
        self._written = Event()  # of the pending commands
        self._outage: Exception | None = None
        self._complained_at = -math.inf

    def send(self, command: Command) -> "AsyncResult[Any]":
        """Queues the command without yielding to another greenlet."""
        result: AsyncResult[Any] = AsyncResult()
        self._queue(command, result)
        return result

    def send_merged(self, head: Command, call: Command) -> "AsyncResult[Any]":
        """For a script that takes any number of calls after `head`, and has an answer for each.

        The call joins the last queued command if that is the same script, so their order stays.
        """
        result: AsyncResult[Any] = AsyncResult()
        last = self._pending[-1][1] if self._pending else None
        if isinstance(last, _Answers) and last.head == head and len(last.results) < MOST_MERGED:
            last.results.append(result)
            last.command.extend(call)
        else:
            answers = _Answers(head, [*head, *call], [result])
            self._queue(answers.command, answers)
        return result

    def flush(self) -> None:
        """Returns once the queued commands are on their way to Redis, or have failed."""
        if self._pending:
            self._written.wait()

    def close(self) -> None:
        if self._sender:
            self._sender.kill()
            self._sender = None
        self._disconnect()

    def _queue(self, command: Command, result: "AsyncResult[Any] | _Answers") -> None:
        if self._outage:
            result.set_exception(StoreUnavailableError(self._outage))
            return
        self._pending.append((command, result))
        if self._sender is None:
            self._sender = gevent.spawn(self._keep_sending)
        self._wanted.set()

    def _keep_sending(self) -> None:
        # One long-lived greenlet sends everything, because each new greenlet would map and unmap
        # memory for its frames.
        while True:
            while not self._pending:
                self._wanted.clear()
                self._wanted.wait()
            pending, written = self._take_pending()
            try:
                self._exchange(pending, written)
            except Exception as error:  # whatever it is, nobody may be left waiting
                self._outage = error
                later, later_written = self._take_pending()
                for _, result in pending + later:
                    if not result.ready():
                        result.set_exception(StoreUnavailableError(error))
                written.set()
                later_written.set()
                self._await_redis()

    def _take_pending(self) -> tuple[_Commands, Event]:
        taken = self._pending, self._written
        self._pending, self._written = [], Event()
        return taken

    def _exchange(self, pending: _Commands, written: Event) -> None:
        if self._link and self._link.demoted:
            self._disconnect()
        connection = self._link.connection if self._link else self._open()
        commands: list[Any] = [tuple(command) for command, _ in pending]
        connection.send_packed_command([b"".join(map(hiredis.pack_command, commands))])
        written.set()
        for _, result in pending:
            try:
                result.set(connection.read_response())
            except redis.ResponseError as error:
                if isinstance(error, redis.exceptions.NoScriptError) or "read only" in str(error):
                    raise  # a new connection finds the master, and loads the scripts
                if time.monotonic() - self._complained_at > COMPLAINT_SECONDS:
                    self._complained_at = time.monotonic()
                    _log.error("Redis refused a command: %s", error)
                result.set_exception(StoreUnavailableError(error))

    def _open(self) -> Any:
        self._link = _Link(self._url)
        connection = self._link.connection
        connection.send_packed_command(connection.pack_commands(self._on_connect))
        for _ in self._on_connect:
            try:
                connection.read_response()
            except redis.ResponseError as error:
                if not is_full(error):  # a full Redis can still be read, for a backup
                    raise
        return connection

    def _await_redis(self) -> None:
        _log.warning("Redis is away: %s", self._outage)
        while self._outage:
            self._disconnect()
            gevent.sleep(RECONNECT_SECONDS)
            try:
                self._open()
                self._outage = None
            except Exception as error:
                self._outage = error
        _log.info("Redis is back")

    def _disconnect(self) -> None:
        if self._link:
            self._link.close()
            self._link = None


def listen(url: str, channels: Sequence[str], receive: Callable[[bytes], None]) -> None:
    """Subscribes to the channels and passes each message to `receive`. It never returns.

    Messages sent while the connection is down are lost. `receive` gets b"subscribed" after each
    connection, so that the caller can catch up.
    """
    while True:
        link = None
        try:
            link = _Link(url)
            connection = link.connection
            connection.send_command("SUBSCRIBE", *channels)
            while not link.demoted:
                if not connection.can_read(timeout=MASTER_CHECK_SECONDS):
                    connection.send_command("PING")
                reply = connection.read_response()
                if reply[0] == b"message":
                    with surviving("the handler of a message"):
                        receive(reply[2])
                elif reply[0] == b"subscribe" and reply[2] == len(channels):
                    receive(b"subscribed")
        except (redis.RedisError, OSError):
            pass
        except Exception as error:
            _log.error("the listener crashed: %s", describe_crash(error))
        finally:
            if link:
                link.close()
        gevent.sleep(RECONNECT_SECONDS)
