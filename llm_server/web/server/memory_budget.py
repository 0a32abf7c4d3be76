"""Bounds the memory that requests' bodies, and large plain replies, take in this process."""

import time
from collections import Counter

import gevent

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

    def take(self, user: str, size: int, settings: HttpSettings) -> None:
        if self._by_user[user] + size > max(settings.user_body_bytes, settings.max_body_bytes):
            message = "Your open requests together are too large. Wait for one to finish."
            raise ApiError(429, "queue_full", message, retry_after=2)
        if self._total + size > max(settings.process_body_bytes, settings.max_body_bytes):
            raise ApiError(503, "overloaded", "The server holds too many large requests.", None, 5)
        self._total += size
        self._by_user[user] += size

    def await_room(self, user: str, size: int, settings: HttpSettings) -> None:
        """Waits a few seconds at most for the user's open requests to leave room for `size` bytes.

        Room usually comes free in that time, so the request need not be refused.
        """
        most = max(settings.user_body_bytes, settings.max_body_bytes)
        deadline = time.monotonic() + _ROOM_SECONDS
        while self._by_user[user] + size > most and time.monotonic() < deadline:
            gevent.sleep(0.1)

    def give_back(self, user: str, size: int) -> None:
        self._total -= size
        self._by_user[user] -= size
        if not self._by_user[user]:
            del self._by_user[user]

    def await_reply_room(self, user: str, size: int, seconds: float) -> None:
        """Waits for room for a large reply that is not streamed, and reserves it.

        Such a reply is held in memory whole, so one user's large replies take turns. A user who has
        no other is always let through.
        """
        deadline = time.monotonic() + seconds
        while self._replies[user] and self._replies[user] + size > USER_REPLY_BYTES:
            if time.monotonic() > deadline:
                message = "The replies of your open requests are too large. Wait for one to finish."
                raise ApiError(429, "queue_full", message, retry_after=2)
            gevent.sleep(0.1)
        self._replies[user] += size

    def free_reply_room(self, user: str, size: int) -> None:
        self._replies[user] -= size
        if not self._replies[user]:
            del self._replies[user]
