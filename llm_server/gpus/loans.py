"""Times at which a card is lent to other work. Clock times are those of the host's time zone."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import msgspec

# So long before a loan, the card's engines start no more requests, and finish those that run.
DRAIN_SECONDS = 120


class Loan(msgspec.Struct, frozen=True):
    """One card's loan. Times are seconds since 1970; those of a daily loan are its first."""

    gpu: int
    start: float
    end: float | None  # None: until it is reclaimed
    daily: bool = False
    host: str = ""  # empty where only one host had cards, so that it outlasts a change of name
    message: str = ""

    def next_period(self, now: float) -> "Loan | None":
        """The period that has begun, or else the next one. None if the loan is over."""
        if self.end is None or now < self.end:
            return self
        if not self.daily:
            return None
        days = int((now - self.end) // 86400)
        while _days_later(self.end, days) <= now:
            days += 1
        start, end = _days_later(self.start, days), _days_later(self.end, days)
        return msgspec.structs.replace(self, start=start, end=end)


def periods(loans: Sequence[Loan], now: float) -> list[Loan]:
    """Each loan's present or next period, the earliest first."""
    coming = filter(None, (loan.next_period(now) for loan in loans))
    return sorted(coming, key=lambda period: period.start)


def in_force(loans: Sequence[Loan], now: float) -> list[Loan]:
    """The periods for which engines must be off their cards, or be leaving them."""
    return [period for period in periods(loans, now) if now >= period.start - DRAIN_SECONDS]


def _days_later(moment: float, days: int) -> float:
    """At the same time on the clock, also across a change to or from summer time."""
    return (datetime.fromtimestamp(moment) + timedelta(days)).timestamp()
