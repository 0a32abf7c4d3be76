"""What the pacer adds to vLLM's /metrics.

Another process serves that page, and has these if PROMETHEUS_MULTIPROC_DIR is set.
"""

from collections.abc import Mapping

from prometheus_client import Gauge

from .contract import GAUGE, PRICE_GAUGE

_STATE = Gauge(
    GAUGE,
    "1: it sizes the steps; 0: it does not suit this engine; -1: it has failed",
    ["engine"],
    multiprocess_mode="mostrecent",
)
_PRICES = Gauge(
    PRICE_GAUGE,
    "The time that a token takes while the engine is busy",
    ["term"],
    multiprocess_mode="mostrecent",
)


def report_state(rank: int, state: int) -> None:
    _STATE.labels(rank).set(state)


def report_prices(prices: Mapping[str, float]) -> None:
    for term, seconds in prices.items():
        _PRICES.labels(term).set(seconds)
