"""What supervisors report of their hosts' cards, and the operator's loans of those cards."""

import time

import msgspec

from llm_server.gpus.loans import Loan
from llm_server.gpus.report import GpuReport
from llm_server.store.core import Store, as_dict

REPORT_SECONDS = 1.0
STALE_SECONDS = 30.0


class GpuStore:
    """Reads and writes reports and loans. A loan is its own name, so adding it twice is safe."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._reports = f"{store.prefix}gpu_reports"
        self._loans = f"{store.prefix}gpu_loans"
        self._reported_at = 0.0

    def publish(self, report: GpuReport) -> None:
        if abs(report.at - self._reported_at) > REPORT_SECONDS:
            self._store.call("HSET", self._reports, report.host, msgspec.json.encode(report))
            self._reported_at = report.at

    def reports(self) -> list[GpuReport]:
        """Of the hosts whose supervisor runs."""
        texts = as_dict(self._store.call("HGETALL", self._reports)).values()
        reports = [msgspec.json.decode(text, type=GpuReport) for text in texts]
        fresh = [one for one in reports if time.time() - one.at < STALE_SECONDS]
        return sorted(fresh, key=lambda one: one.host)

    def loans(self, host: str) -> list[Loan]:
        texts = self._store.call("SMEMBERS", self._loans)
        loans = [msgspec.json.decode(text, type=Loan) for text in sorted(texts)]
        return [loan for loan in loans if loan.host in ("", host)]

    def add(self, loan: Loan) -> None:
        self._store.call("SADD", self._loans, msgspec.json.encode(loan))

    def remove(self, loan: Loan) -> None:
        for text in self._store.call("SMEMBERS", self._loans):
            if msgspec.json.decode(text, type=Loan) == loan:
                self._store.call("SREM", self._loans, text)
