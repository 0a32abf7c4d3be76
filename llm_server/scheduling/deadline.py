"""How long a request may wait in line. The present time is always passed in."""

import math

from llm_server.config.settings import QueueSettings

RETRY_WAIT_SECONDS = 5.0  # how long a request that an engine failed waits for an engine that is up
LOAD_WAIT_SECONDS = 900.0  # so much of a stream's wait for its model to load is not counted


def wait_limit(settings: QueueSettings, streams: bool) -> float:
    """It is shorter without a stream, because the client then receives nothing while it waits."""
    return min(settings.max_wait_seconds, math.inf if streams else settings.max_plain_wait_seconds)


class WaitDeadline:
    """When one request gives up waiting: for room on an engine, or for an engine that is up."""

    __slots__ = ("_engine_needed_by", "_seconds_for_loading", "limit")

    def __init__(self, settings: QueueSettings, streams: bool, max_wait: float | None) -> None:
        """`max_wait` is the client's own limit on waiting, if it gave one."""
        self.limit = min(wait_limit(settings, streams), math.inf if max_wait is None else max_wait)
        self._seconds_for_loading = LOAD_WAIT_SECONDS if streams and max_wait is None else 0.0
        self._engine_needed_by = math.inf

    def remaining(self, waited: float) -> float:
        return self.limit - waited

    def allow_for_loading(self, seconds: float) -> None:
        """The model was loading for these seconds, so the limit grows by as much, up to a bound."""
        allowed = min(seconds, self._seconds_for_loading)
        self._seconds_for_loading -= allowed
        self.limit += allowed

    def expect_an_engine(self, now: float) -> None:
        """Notes that the request's engine failed: it now gives up unless one is up again soon."""
        self._engine_needed_by = now + RETRY_WAIT_SECONDS

    def engine_is_coming(self) -> None:
        self._engine_needed_by = math.inf

    def needs_engine(self, now: float) -> bool:
        return now >= self._engine_needed_by
