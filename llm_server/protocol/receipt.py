"""Receipts: what members see of their recent requests."""

import math

import msgspec

from llm_server.protocol.errors import ApiError, shorten


class Receipt(msgspec.Struct, frozen=True, omit_defaults=True):
    """How one request ended, and what it cost. It holds none of the request's text."""

    id: str
    time: int
    route: str
    model: str | None
    status: int
    outcome: str
    changed: dict[str, str]
    queued_ms: int
    charged_tokens: int
    cause: str | None = None
    retry_at: int | None = None  # of a refusal that will pass
    # The rest is known only for a request that was admitted.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    idle_lane: bool = False
    expected_wait_ms: int | None = None
    waited_for: str | None = None
    first_token_ms: int | None = None
    tokens_per_second: float | None = None
    key_id: str | None = None
    person: str | None = None  # as a front end named them
    audio_seconds: int | None = None
    engine: str | None = None
    # With `queued_ms`, these two make up its whole time.
    reading_ms: int | None = None
    writing_ms: int | None = None
    split_is_estimated: bool = False  # we did not see its first token, which parts the two
    reread_tokens: int | None = None  # of an earlier turn, which had left the cache
    money: float | None = None

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def measures(self) -> dict[str, object]:
        """The times and counts, for the log."""
        return {name: value for name in _MEASURES if (value := getattr(self, name)) is not None}


_MEASURES = (
    *("queued_ms", "expected_wait_ms", "waited_for", "first_token_ms", "tokens_per_second"),
    *("prompt_tokens", "completion_tokens", "cached_tokens", "audio_seconds"),
    *("engine", "reading_ms", "writing_ms", "reread_tokens"),
)


def free_receipt(
    request_id: str,
    time: int,
    route: str,
    model: str | None,
    changed: dict[str, str],
    error: Exception | None,
) -> Receipt:
    """Returns the receipt of a request that has cost nothing.

    An `error` that is not an ApiError means that the client disconnected.
    """
    status, outcome, cause = (499, "aborted", None) if error else (200, "ok", None)
    retry_at = None
    if isinstance(error, ApiError):
        retry_at = time + math.ceil(error.retry_after) if error.retry_after else None
        status, outcome, cause = error.status, error.outcome, shorten(error.message, 300)
    return Receipt(request_id, time, route, model, status, outcome, changed, 0, 0, cause, retry_at)
