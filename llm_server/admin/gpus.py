"""Lists the cards, lends them to other work, and reclaims them."""

import socket

from llm_server.accounts.values import (
    Clock,
    Rows,
    missing,
    next_local_time,
    on_the_clock,
    time_text,
)
from llm_server.config.settings import Config
from llm_server.gpus.driver import host_gpus
from llm_server.gpus.gpu import Gpu, cards_text
from llm_server.gpus.loans import Loan, periods
from llm_server.gpus.report import GpuReport
from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.events import Json
from llm_server.protocol.words import clock_text
from llm_server.store.gpus import GpuStore

NOTICE_SECONDS = 30  # of a loan that begins at once, so that running requests can finish
MOST_LOANS = 32  # of one card
_DAY = 86400


class Gpus:
    """The operations on cards."""

    def __init__(self, store: GpuStore, config: Config, clock: Clock) -> None:
        self._store = store
        self._config = config
        self._clock = clock

    def listing(self) -> Rows:
        return Rows(self._row(report, gpu) for report in self._reports() for gpu in report.gpus)

    def lend(
        self,
        gpu: int,
        start: str | None = None,
        until: str | None = None,
        daily: bool = False,
        message: str = "",
        host: str | None = None,
    ) -> Rows:
        report, now = self._host_of(gpu, host), self._clock()
        begins, ends = _period(start, until, daily, now)
        own_host = report.host if len(self._reports()) > 1 else ""
        loan = Loan(gpu, begins, ends, daily, own_host, message)
        others = [one for one in self._store.loans(report.host) if one.gpu == gpu and one != loan]
        # A card has one daily loan, so that giving the command again changes its times.
        ended = [one for one in others if not one.next_period(now) or (daily and one.daily)]
        if len(others) - len(ended) >= MOST_LOANS:
            raise ApiError(409, None, f"A card can have {MOST_LOANS} loans. Reclaim it first.")
        self._store.add(loan)
        for one in ended:
            self._store.remove(one)
        return self._rows_of(report, gpu)

    def reclaim(self, gpu: int, host: str | None = None) -> Rows:
        report = self._host_of(gpu, host)
        loans = [one for one in self._store.loans(report.host) if one.gpu == gpu]
        for loan in loans:
            self._store.remove(loan)
        rows = self._rows_of(report, gpu)
        if not loans:
            rows.notices.append(f"Card {gpu} was not lent.")
        elif any(loan.daily for loan in loans):
            rows.notices.append("This has ended its daily loan too, for all days.")
        return rows

    def _reports(self) -> list[GpuReport]:
        """Where no supervisor has any to report, they are this host's own cards."""
        return self._store.reports() or [
            GpuReport(socket.gethostname(), self._clock(), host_gpus(self._config))
        ]

    def _host_of(self, gpu: int, host: str | None) -> GpuReport:
        reports = [one for one in self._reports() if host in (None, one.host)]
        if not reports:
            raise missing(f"host '{host}' with cards")
        if len(reports) > 1:
            raise invalid("host", f"say which host: {', '.join(one.host for one in reports)}")
        indexes = [one.index for one in reports[0].gpus]
        if not indexes:
            raise ApiError(409, None, "No card is known. List them in the config's `gpus:`.")
        if gpu not in indexes:
            raise missing(f"card {gpu}, only {cards_text(indexes)}")
        return reports[0]

    def _rows_of(self, report: GpuReport, gpu: int) -> Rows:
        return Rows(self._row(report, one) for one in report.gpus if one.index == gpu)

    def _row(self, report: GpuReport, gpu: Gpu) -> Json:
        now = self._clock()
        loans = [
            one for one in periods(self._store.loans(report.host), now) if one.gpu == gpu.index
        ]
        return {
            "gpu": gpu.index,
            "host": report.host,
            "name": gpu.name,
            "memory": gpu.total,
            "free": gpu.free,
            "engines": {
                name: place.memory
                for name, place in report.engines.items()
                if gpu.index in place.gpus
            },
            "others": list(map(str, gpu.programs)),
            "lent": any(loan.start <= now for loan in loans),
            "loans": list(map(_described, loans)),
        }


def _described(loan: Loan) -> Json:
    end = clock_text(loan.end) if loan.end else "it is reclaimed"
    return {
        "from": time_text(loan.start),
        "until": time_text(loan.end),
        "daily": loan.daily,
        "message": loan.message,
        "text": f"from {clock_text(loan.start)} until {end}{', and daily' if loan.daily else ''}",
    }


def _period(
    start: str | None, until: str | None, daily: bool, now: float
) -> tuple[float, float | None]:
    today = on_the_clock(start or "", day_of=now)
    if daily:
        if today is None or on_the_clock(until or "", day_of=now) is None:
            raise invalid("daily", "it needs two times of day, as in --from 20:00 --until 08:00")
        # Yesterday's period may still be going on.
        first = on_the_clock(start or "", day_of=today - _DAY)
        assert first
        return first, next_local_time(until, "until", after=first)
    soonest = now + NOTICE_SECONDS
    if (start or "now").strip().lower() == "now":
        return soonest, next_local_time(until, "until", after=soonest)
    # Whoever says "from 20:00 until 08:00" at five past eight means this night.
    ends_by_the_clock = on_the_clock(until or "", day_of=now) is not None
    if today is not None and today <= now and ends_by_the_clock:
        end = next_local_time(until, "until", after=today)
        if end and end > soonest:
            return soonest, end
    begins = next_local_time(start, "from", after=now)
    if begins is None:
        raise invalid("from", "give a time, such as 20:00")
    return begins, next_local_time(until, "until", after=begins)
