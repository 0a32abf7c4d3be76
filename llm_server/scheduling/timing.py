"""Where a request's time went. The present time is always passed in."""


class Timing:
    """The moments in one request's life. Time that no engine spends on it is waiting."""

    __slots__ = ("_call_began", "_first_token", "_ran", "_ran_for_slice", "_slice_due", "arrived")

    def __init__(self, now: float) -> None:
        self.arrived = self._slice_due = now
        self._call_began: float | None = None
        self._first_token: float | None = None
        self._ran = self._ran_for_slice = 0.0

    def begin_call(self, now: float) -> None:
        self._call_began = self._call_began or now

    def end_call(self, now: float, reached: bool = True, next_slice: bool = False) -> None:
        """The request goes back in line. Each slice of a list may wait the whole limit."""
        ran = now - (self._call_began or now) if reached else 0
        self._call_began, self._ran = None, self._ran + ran
        self._ran_for_slice = 0 if next_slice else self._ran_for_slice + ran
        self._slice_due = now if next_slice else self._slice_due

    def note_token(self, now: float) -> None:
        self._first_token = self._first_token or now

    def queued(self, now: float) -> float:
        return (self._call_began or now) - self.arrived - self._ran

    def waited_for_slice(self, now: float) -> float:
        return now - self._slice_due - self._ran_for_slice

    @property
    def first_token_ms(self) -> int | None:
        """None if the engine did not stream."""
        return round((self._first_token - self.arrived) * 1000) if self._first_token else None

    def running_and_writing(self, now: float) -> tuple[float, float | None]:
        """Its time on engines, and the part of that after its first token, if that was seen."""
        running = now - self.arrived - self.queued(now)
        return running, min(now - self._first_token, running) if self._first_token else None

    def tokens_per_second(self, tokens: int, now: float) -> float | None:
        """From the first token on, where that was seen; else over all its time on an engine."""
        if self._first_token:
            tokens, seconds = tokens - 1, now - self._first_token
        else:
            seconds = now - self.arrived - self.queued(now)
        return round(tokens / seconds, 1) if tokens > 0 and seconds > 0 else None
