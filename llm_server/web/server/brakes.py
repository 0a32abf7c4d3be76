"""Slows down whoever sends too much of something that no quota counts. Each process has its own."""

import time
from collections.abc import Callable

import gevent

from llm_server.accounts.who import Who
from llm_server.protocol.errors import ApiError

LONGEST_DELAY_SECONDS = 5.0
REPORT_SECONDS = 1.0
# The share of an engine's API server time that one user's slow schemas may take.
ENGINE_LOOP_SHARE = 0.03
_FORGET_ABOVE = 10_000


class BrakedError(ApiError):
    """A 429 for a sender who is so far over the rate that the longest delay would not do."""

    def __init__(self, what: str) -> None:
        message = f"You are sending too many {what}. Slow down."
        super().__init__(429, "rate_limit_exceeded", message, retry_after=LONGEST_DELAY_SECONDS)


class Brake:
    """Lets each sender have a burst of events, and then spaces them out by delaying requests."""

    def __init__(self, what: str, per_second: float, burst: int) -> None:
        self._what = what
        self._interval = 1 / per_second
        self._burst_seconds = burst / per_second
        # For each sender, the time by which their events so far would be over at the allowed rate.
        self._free_at: dict[str, float] = {}
        self._sweep_at = _FORGET_ABOVE

    def count(self, sender: str) -> None:
        now = time.monotonic()
        if len(self._free_at) > self._sweep_at:
            self._free_at = {other: at for other, at in self._free_at.items() if at > now}
            self._sweep_at = 2 * len(self._free_at) + _FORGET_ABOVE
        free_at = max(self._free_at.get(sender, now), now) + self._interval
        self._free_at[sender] = min(free_at, now + self._burst_seconds + 2 * LONGEST_DELAY_SECONDS)

    def wait(self, sender: str) -> bool:
        """Delays a sender who has used up their burst, and returns whether it did.

        A delayed request is counted as one event. Raises BrakedError if the delay would be too
        long.
        """
        if sender not in self._free_at:
            return False
        delay = self._free_at[sender] - self._burst_seconds - time.monotonic()
        if delay <= 0:
            return False
        if delay > LONGEST_DELAY_SECONDS:
            gevent.sleep(LONGEST_DELAY_SECONDS)
            raise BrakedError(self._what)
        self.count(sender)  # now, so that those who wait together go on one by one
        gevent.sleep(delay)
        return True

    def forgive(self, sender: str) -> None:
        """Takes back the event that `wait` counted, for a request that turned out to be fine."""
        if sender in self._free_at:
            self._free_at[sender] -= self._interval

    def pace(self, sender: str) -> bool:
        if not (waited := self.wait(sender)):
            self.count(sender)
        return waited


class SchemaPauses:
    """Spaces out each sender's requests that have a slow JSON schema or regex.

    vLLM pauses all its streams while it reads such a schema. Other requests do not wait here.
    """

    def __init__(self) -> None:
        self._free_at: dict[str, float] = {}

    def take_turn(self, who: Who, seconds: float) -> None:
        """Waits until the sender may send another slow schema, which takes `seconds` to read."""
        shares = {one: count * ENGINE_LOOP_SHARE for one, count in who.bounds.items()}
        while (wait := max(self._free_at.get(one, 0) for one in shares) - time.monotonic()) > 0:
            gevent.sleep(wait)
        now = time.monotonic()
        self._free_at = {one: at for one, at in self._free_at.items() if at > now}
        self._free_at |= {one: now + seconds / share for one, share in shares.items()}


class RepeatCounter:
    """Merges the log lines or receipts of a rate-limited sender into one report a second."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def add(self, sender: str, report: Callable[[int], object]) -> None:
        """Counts one event for this sender.

        The first event starts a timer of one second, after which its `report` is called with the
        number of events so far. The `report` of the other events in that second is ignored.
        """
        if sender not in self._counts:
            gevent.spawn_later(REPORT_SECONDS, lambda: report(self._counts.pop(sender)))
        self._counts[sender] = self._counts.get(sender, 0) + 1
