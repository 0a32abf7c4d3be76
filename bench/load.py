"""A load generator that is cheap enough to share two cores with what it measures."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httptools
import orjson

MAX_REQUEST_SECONDS = 900
MAX_REQUESTS = 250_000  # of one connection


@dataclass
class Result:
    """What one request got, and when."""

    started: float = field(default_factory=time.monotonic)
    status: int = 0  # stays 0 if no reply came
    whole: bool = False
    arrivals: list[float] = field(default_factory=list)  # of a stream's chunks with text
    body: bytearray = field(default_factory=bytearray)
    ended: float = 0

    @property
    def first_token(self) -> float:
        return self.arrivals[0] - self.started


def chat(content: str = "Hello", **fields: Any) -> bytes:
    messages = [{"role": "user", "content": content}]
    return orjson.dumps({"model": "tiny", "messages": messages, **fields})


def sized(prompt_tokens: int, output_tokens: int) -> bytes:
    """A stream for which the scripted engine counts exactly these tokens."""
    return chat("x" * (4 * prompt_tokens - 4), max_tokens=output_tokens, stream=True)


class Connection(asyncio.Protocol):
    """One request at a time, kept alive."""

    def __init__(
        self,
        url: str,
        key: str,
        route: str = "POST /v1/chat/completions",
        content_type: str = "application/json",
    ) -> None:
        self._port = urlsplit(url).port or 0
        self._head = (
            f"{route} HTTP/1.1\r\nHost: bench\r\n"
            f"Content-Type: {content_type}\r\nAuthorization: Bearer {key}\r\n"
        ).encode()
        self._transport: asyncio.Transport | None = None
        self._finished = asyncio.Event()
        self._parser = httptools.HttpResponseParser(self)
        self._result = Result()

    async def send(self, body: bytes, give_up_after: float = MAX_REQUEST_SECONDS) -> Result:
        result = self._result = Result()
        self._finished.clear()
        try:
            async with asyncio.timeout(give_up_after):
                if not self._transport or self._transport.is_closing():
                    self._parser = httptools.HttpResponseParser(self)
                    connect = asyncio.get_running_loop().create_connection
                    self._transport, _ = await connect(lambda: self, "127.0.0.1", self._port)
                    self._finished.clear()
                self._transport.write(
                    b"%bContent-Length: %d\r\n\r\n%b" % (self._head, len(body), body)
                )
                await self._finished.wait()
        except OSError:
            pass
        finally:
            result.ended = time.monotonic()
            if not result.whole:
                self.close()
        return result

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._finished.set()

    def on_headers_complete(self) -> None:
        self._result.status = self._parser.get_status_code()

    def on_body(self, piece: bytes) -> None:
        self._result.body += piece
        if count := piece.count(b'"content":"') - piece.count(b'"content":""'):
            self._result.arrivals += [time.monotonic()] * count

    def on_message_complete(self) -> None:
        self._result.whole = True
        self._finished.set()


async def once(url: str, key: str, body: bytes, seconds: float = MAX_REQUEST_SECONDS) -> Result:
    connection = Connection(url, key)
    try:
        return await connection.send(body, seconds)
    finally:
        connection.close()


async def keep_open(
    url: str,
    key: str,
    body: Callable[[], bytes],
    connections: int,
    seconds: float,
    rest: Callable[[], Awaitable[None]] | None = None,
    cut: bool = True,
) -> list[Result]:
    """Each connection sends its next request when the last is done, until the time is over."""
    results: list[Result] = []
    deadline = time.monotonic() + seconds

    async def loop() -> None:
        connection = Connection(url, key)
        for _ in range(MAX_REQUESTS):
            if rest:
                await rest()
            if (left := deadline - time.monotonic()) <= 0:
                break
            patience = left if cut else MAX_REQUEST_SECONDS
            results.append(result := await connection.send(body(), patience))
            assert result.status in (0, 200), result.body
            result.body.clear()
        connection.close()

    await asyncio.gather(*(loop() for _ in range(connections)))
    return results
