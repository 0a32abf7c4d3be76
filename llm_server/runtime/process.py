"""One process's part in the service: its config, tickets, engines and relay."""

import time
from collections.abc import Callable
from contextlib import suppress

import gevent

from llm_server.config.problems import ConfigError
from llm_server.config.source import ConfigSource, ResolvedSource
from llm_server.engines.control import ClientGoneError, Events
from llm_server.fleet.fleet import Fleet
from llm_server.policy.catalog import Catalog
from llm_server.policy.engine_card import EngineCard
from llm_server.protocol.errors import ApiError
from llm_server.protocol.job import Job
from llm_server.relay.frames import ALIVE, CANCEL, DATA, READ, Outbox, read_frames
from llm_server.relay.front import RelayFront
from llm_server.relay.messages import Offer
from llm_server.relay.worker import RelayWorker
from llm_server.runtime.alerts import AlertWatch
from llm_server.runtime.reloading import reloaded
from llm_server.scheduling.tickets import Ticket, Tickets
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.core import Store
from llm_server.store.ledger import Ledger
from llm_server.store.queue import HEARTBEAT_SECONDS
from llm_server.store.registry import Registry
from llm_server.telemetry.counters import Counters
from llm_server.telemetry.log import dropped_lines, surviving

LINGER_SECONDS = 3.0  # a client whose reply has just ended may send more on the same connection


def shutting_down() -> ApiError:
    return ApiError(503, "overloaded", "The server is restarting. You were not charged.", None, 2)


class Process:
    """Puts one web process or remote worker together, and runs its background loops."""

    def __init__(self, source: ConfigSource) -> None:
        self._source = source
        self.config = source.load()
        if not self.config.redis:
            raise ConfigError(
                f"{source.path}: set `redis:`; only `llm-server serve` runs a private one"
            )
        self.store = Store(self.config.redis, self.config.redis_prefix)
        self.ledger = Ledger(self.store)
        self.counters = Counters(self.ledger)
        self.tickets = Tickets(self.store)
        self.queue = self.tickets.queue
        self._registry = Registry(self.queue)
        self.fleet = Fleet(self.store, self._registry, self.config)
        outbox = Outbox(self.store, self._on_unheard)
        self._relay_front = RelayFront(self.store, outbox)
        self._relay_worker = RelayWorker(self.store, outbox, self.fleet)
        self._alerts = AlertWatch(self.store, source)
        self._dropped_lines = 0
        self.draining = False

    @property
    def catalog(self) -> Catalog:
        return self.fleet.catalog

    def start(self, serves_clients: bool) -> None:
        with suppress(StoreUnavailableError):
            self.store.check_format()
        gevent.spawn(self.store.listen, self._receive)
        self.fleet.refresh()
        self.fleet.configure(self.config)
        self.repeat(HEARTBEAT_SECONDS, self._heartbeat)
        self.repeat(1, self._relay_worker.say_alive)
        self.repeat(0.5, self._reload)
        if not isinstance(self._source, ResolvedSource):  # else the supervisor watches
            self.repeat(1, lambda: self._alerts.look(self.config))
        if serves_clients:  # a worker's own config does not say how long usage is kept
            self.repeat(3600, lambda: self.ledger.prune_usage(self.config.usage_retention_days))
        # So that the first request finds the models.
        gevent.wait([monitor.checked for monitor in self.fleet.monitors.values()], timeout=2)
        self.fleet.refresh()

    def run(self, ticket: Ticket, job: Job) -> Events:
        engine = ticket.engine or ""
        if (monitor := self.fleet.monitors.get(engine)) and not monitor.cut_off:
            return monitor.run(job, ticket.usage, ticket.cancellation)
        if not (card := self.fleet.card(engine)) or not card.healthy:
            self.fleet.refresh()
            card = self.fleet.card(engine)
        workers = (card.healthy or card.workers) if card else ()
        return self._relay_front.run(engine, workers, job, ticket.usage, ticket.cancellation)

    def card(self, engine_id: str) -> EngineCard | None:
        return self.fleet.card(engine_id)

    def remember(self, engine_id: str, model: str, quirk: str) -> None:
        self._registry.remember(engine_id, model, quirk)
        self.fleet.refresh()

    def drain(
        self, busy: Callable[[], object] = bool, may_linger: Callable[[], bool] = bool
    ) -> None:
        """Finishes this process's work before it exits.

        While `may_linger()` is true, as after a reload, it keeps serving until it has been idle for
        LINGER_SECONDS. Then it turns waiting requests away, and gives running ones the grace
        period. `busy()` says whether the caller has other work in progress.
        """
        self.draining = not may_linger()
        self.fleet.stop_taking_jobs()
        busy_at = time.monotonic()
        while may_linger() and time.monotonic() - busy_at < LINGER_SECONDS:
            gevent.sleep(0.1)
            if self.tickets or self._relay_worker or busy():
                busy_at = time.monotonic()
        self.draining = True
        self._cancel(running_too=False)
        gevent.sleep(0.2)  # for a job that was offered to us just before we left
        self._wait_until_idle(busy, self.config.shutdown_grace_seconds)
        self._cancel(running_too=True)
        self._relay_worker.cancel(shutting_down())
        self._wait_until_idle(busy, 2)
        self.counters.flush()
        gevent.sleep(0.05)  # for the relay's last frames

    def _cancel(self, running_too: bool) -> None:
        for ticket in list(self.tickets.live.values()):
            if running_too or ticket.engine is None:
                ticket.cancellation.cancel(shutting_down())

    def _wait_until_idle(self, busy: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (self.tickets or self._relay_worker or busy()) and time.monotonic() < deadline:
            gevent.sleep(0.05)

    def repeat(self, seconds: float, task: Callable[[], None]) -> None:
        def loop() -> None:
            while True:
                with surviving("a background task"), suppress(StoreUnavailableError):
                    task()
                gevent.sleep(seconds)

        gevent.spawn(loop)

    def _heartbeat(self) -> None:
        if (dropped := dropped_lines()) > self._dropped_lines:
            self.counters.add("log_lines_dropped", dropped - self._dropped_lines)
            self._dropped_lines = dropped
        self.fleet.reconcile(self.tickets.heartbeat())

    def _reload(self) -> None:
        if not self._source.changed():
            return
        if isinstance(self._source, ResolvedSource):  # `serve` has checked and reported it
            self.config = self._source.load()
        else:
            self.config = reloaded(self._source, self.config, self.counters.add)
        self.fleet.configure(self.config)

    def _receive(self, message: bytes) -> None:
        kind, _, rest = message.partition(b" ")
        if kind == b"frames":
            sender, _, frames = rest.partition(b" ")
            self._receive_frames(sender.decode(), frames)
        elif kind == b"grant":
            self.tickets.grant(*rest.decode().split(" ", 1))
        elif kind == b"account":
            self.tickets.recheck_callers(rest.decode())
        elif kind == b"job":
            offer = Offer.parse(rest)
            self._relay_worker.accept(offer.job_id, offer.front)
            gevent.spawn(self._relay_worker.serve, offer.job_id, offer.engine)
        else:
            gevent.spawn(self.fleet.refresh)

    def _receive_frames(self, sender: str, frames: bytes) -> None:
        for job_id, kind, number, data in read_frames(frames):
            if kind == CANCEL:
                self._relay_worker.cancel(ClientGoneError(), job_id)
            elif kind == READ:
                self._relay_worker.mark_read(job_id, number)
            elif kind in (DATA, ALIVE):
                self._relay_front.receive(sender, job_id, number, data)

    def _on_unheard(self, process: str) -> None:
        self._relay_worker.cancel(ClientGoneError(), front=process)
