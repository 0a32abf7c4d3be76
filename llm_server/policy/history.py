"""What the history counts of each request, for its hour and model. No I/O.

An hour of one model is a set of *counts*, each a name and a sum:

    requests, idle_requests            that were served; in the main lane, and in the idle lane
    errors:OUTCOME                     that were refused, or failed
    prompt, completion, cached         tokens
    ram_hits                           the part of `cached` that came from RAM, as the engine counts
    reread                             tokens of earlier turns that had left the cache
    gpu:CLASS                          seconds of GPU time, by price, of light, heavy and idle work
    user_gpu:ID, user_requests:ID      the same, by account
    minute:MINUTE                      requests that ended then. A packed hour has only `minutes`
  and of the main lane alone:
    wait:CAUSE, reading, writing       seconds of requests' time
    pause                              seconds between a conversation's turns
    first_token:STEP, speed:STEP       requests, by their seconds and their tokens a second
    lost:STEP                          GPU seconds of rereading, by the cache that would save them
    lost_with_room                     the same, where the cache was large enough
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from llm_server.policy.costs import AUDIO_TOKENS_PER_SECOND, Prices
from llm_server.protocol.receipt import Receipt

Counts = Mapping[str, float]

STEPS_TO_DOUBLE = 4  # so a value that is read back is right to within 9%
# Fewer tokens than this are missing from the cache after any turn: it keeps only whole blocks.
NOTICEABLE_REREAD = 1024
_FIRST_STEP, _LAST_STEP = -7 * STEPS_TO_DOUBLE, 30 * STEPS_TO_DOUBLE
_NEARLY_FULL = 0.6  # our count of a cache's tokens leaves out all but active conversations
SERVED = ("ok", "aborted")


@dataclass(frozen=True, slots=True)
class Circumstances:
    """What the history needs to know of a request beside its receipt."""

    account: str
    prices: Prices
    light: bool = False
    cache_needed: int = 0  # see Grant in store/queue.py
    pause_seconds: float = 0
    cache_tokens: int = 0  # that its engine has for conversations
    on_own_gpu: bool = True  # and not on a member's computer, or at a provider that charges for it
    waited_elsewhere: float = 0  # seconds, which are counted for the model that it moved from


def step_of(value: float) -> int:
    step = round(STEPS_TO_DOUBLE * math.log2(value)) if value > 0 else _FIRST_STEP
    return min(max(step, _FIRST_STEP), _LAST_STEP)


def value_of(step: int | str) -> float:
    return float(2 ** (int(step) / STEPS_TO_DOUBLE))


def reread_tokens(earlier_tokens: int, prompt: int, cached: int) -> int | None:
    missing = min(earlier_tokens, prompt) - cached
    return missing if missing > NOTICEABLE_REREAD else None


def counts_of(receipt: Receipt, around: Circumstances) -> dict[str, float]:
    prompt, completion = receipt.prompt_tokens or 0, receipt.completion_tokens or 0
    cached, reread = receipt.cached_tokens or 0, receipt.reread_tokens or 0
    read = prompt + AUDIO_TOKENS_PER_SECOND * (receipt.audio_seconds or 0)
    seconds = around.prices.seconds(read, cached, completion) if around.on_own_gpu else 0
    kind = "idle" if receipt.idle_lane else "light" if around.light else "heavy"
    counts: dict[str, float] = {
        "prompt": prompt,
        "completion": completion,
        "cached": cached,
        "reread": reread,
        f"gpu:{kind}": seconds,
        f"user_gpu:{around.account}": seconds,
        f"user_requests:{around.account}": 1,
        f"minute:{receipt.time // 60 % 60}": 1,
    }
    if receipt.outcome not in SERVED:
        counts[f"errors:{receipt.outcome}"] = 1
    else:
        counts["idle_requests" if receipt.idle_lane else "requests"] = 1
    if not receipt.idle_lane:  # that lane waits on purpose
        counts |= _times_of(receipt, around.waited_elsewhere) | {"pause": around.pause_seconds}
        if reread and around.on_own_gpu:
            was_crowded = around.cache_needed > _NEARLY_FULL * around.cache_tokens > 0
            name = f"lost:{step_of(around.cache_needed)}" if was_crowded else "lost_with_room"
            counts[name] = around.prices.seconds(cached + reread, cached, 0)
    return {name: amount for name, amount in counts.items() if amount}


def _times_of(receipt: Receipt, waited_elsewhere: float) -> dict[str, float]:
    counts = {
        "reading": (receipt.reading_ms or 0) / 1000,
        "writing": (receipt.writing_ms or 0) / 1000,
    }
    if receipt.waited_for:
        counts[f"wait:{receipt.waited_for}"] = max(receipt.queued_ms / 1000 - waited_elsewhere, 0)
    if receipt.outcome == "ok" and receipt.reading_ms is not None:
        counts[f"first_token:{step_of((receipt.queued_ms + receipt.reading_ms) / 1000)}"] = 1
    if receipt.tokens_per_second:
        counts[f"speed:{step_of(receipt.tokens_per_second)}"] = 1
    return counts


def under(kind: str, counts: Counts) -> dict[str, float]:
    """The counts named `KIND:NAME`, by name, the largest first."""
    start = f"{kind}:"
    own = sorted((name for name in counts if name.startswith(start)), key=lambda one: -counts[one])
    return {name.removeprefix(start): counts[name] for name in own}


def total(kind: str, counts: Counts) -> float:
    return sum(under(kind, counts).values())


def active_minutes(counts: Counts) -> float:
    """In how many minutes of the hour a request ended."""
    return counts.get("minutes") or len(under("minute", counts))


def quantile(kind: str, counts: Counts, share: float) -> float | None:
    """Of the values that were counted as `KIND:STEP`."""
    steps, left = under(kind, counts), share * total(kind, counts)
    for step in sorted(steps, key=int):
        left -= steps[step]
        if left <= 0:
            return value_of(step)
    return None
