"""Bounds the memory that requests' bodies, and large plain replies, take in this process."""

import time
from collections import Counter

import gevent

from llm_server.accounts.who import Who
from llm_server.config.settings import HttpSettings
from llm_server.protocol.errors import ApiError

USER_REPLY_BYTES = 96 * 1024 * 1024
_ROOM_SECONDS = 10


class MemoryBudget:
    """The bytes that each user's open requests hold."""

    def __init__(self) -> None:
        self._total = 0
        self._by_user: Counter[str] = Counter()
        self._replies: Counter[str] = Counter()

    def take(self, who: Who, size: int, settings: HttpSettings) -> None:
        if not self._has_room(who, size, settings):
            message = "Your open requests together are too large. Wait for one to finish."
            raise ApiError(429, "queue_full", message, retry_after=2)
        if self._total + size > max(settings.process_body_bytes, settings.max_body_bytes):
            raise ApiError(503, "overloaded", "The server holds too many large requests.", None, 5)
        self._total += size
        _add(self._by_user, who, size)

    def await_room(self, who: Who, size: int, settings: HttpSettings) -> None:
        """Waits a few seconds at most for the sender's open requests to leave `size` bytes free.

        Room usually comes free in that time, so the request need not be refused.
        """
        deadline = time.monotonic() + _ROOM_SECONDS
        while not self._has_room(who, size, settings) and time.monotonic() < deadline:
            gevent.sleep(0.1)

    def give_back(self, who: Who, size: int) -> None:
        self._total -= size
        _add(self._by_user, who, -size)

    def await_reply_room(self, who: Who, size: int, seconds: float) -> None:
        """Waits for room for a large reply that is not streamed, and reserves it.

        Such a reply is held in memory whole, so one sender's large replies take turns. A sender who
        has no other is always let through.
        """
        deadline = time.monotonic() + seconds
        while any(
            self._replies[one] and self._replies[one] + size > shares * USER_REPLY_BYTES
            for one, shares in who.bounds.items()
        ):
            if time.monotonic() > deadline:
                message = "The replies of your open requests are too large. Wait for one to finish."
                raise ApiError(429, "queue_full", message, retry_after=2)
            gevent.sleep(0.1)
        _add(self._replies, who, size)

    def free_reply_room(self, who: Who, size: int) -> None:
        _add(self._replies, who, -size)

    def _has_room(self, who: Who, size: int, settings: HttpSettings) -> bool:
        most = max(settings.user_body_bytes, settings.max_body_bytes)
        return all(self._by_user[one] + size <= shares * most for one, shares in who.bounds.items())


def _add(counts: Counter[str], who: Who, size: int) -> None:
    for one in who.bounds:
        counts[one] += size
        if not counts[one]:
            del counts[one]
