"""Counts for /metrics and the history. They are summed in Redis, across processes and hosts."""

import os
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from typing import Protocol

import gevent
from gevent.lock import Semaphore

BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
FLUSH_SECONDS = 0.1
HOURLY = "hourly\t"  # starts a sample that is for the history, and not for /metrics


class CountStore(Protocol):
    """Where the counts of all processes are summed."""

    def add_counts(self, counts: Mapping[str, float], counts_id: str) -> None: ...


class Counters:
    """This process's counts on their way to the store.

    A sample's name is its metric and label values, joined by tabs.
    """

    def __init__(self, ledger: CountStore) -> None:
        self._ledger = ledger
        self._pending: defaultdict[str, float] = defaultdict(float)
        self._unconfirmed: tuple[Mapping[str, float], str] | None = None
        self._sending = Semaphore()
        self._flush_due = False

    def add(self, sample: str, amount: float = 1) -> None:
        self._pending[sample] += amount
        if not self._flush_due:
            self._flush_soon()

    def add_to_history(self, model: str | None, counts: Mapping[str, float]) -> None:
        for name, amount in counts.items():
            self.add(f"{HOURLY}{name}\t{model or ''}", amount)

    def observe(self, histogram: str, seconds: float) -> None:
        self.add(f"{histogram}\t{bisect_left(BUCKETS, seconds)}")
        self._pending[f"{histogram}\tsum"] += seconds

    def flush(self) -> None:
        """Counts that got no answer may have been added. They go again, alone, under their id."""
        with self._sending:
            self._flush_due = False
            try:
                self._send()
                if self._pending:
                    self._unconfirmed = self._pending, os.urandom(8).hex()
                    self._pending = defaultdict(float)
                    self._send()
            except Exception:  # counting must fail no request
                if not self._flush_due:
                    self._flush_soon()

    def _send(self) -> None:
        if self._unconfirmed:
            self._ledger.add_counts(*self._unconfirmed)
            self._unconfirmed = None

    def _flush_soon(self) -> None:
        self._flush_due = True
        gevent.spawn_later(FLUSH_SECONDS, self.flush)
