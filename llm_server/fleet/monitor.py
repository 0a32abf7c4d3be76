"""An engine that this process runs jobs for, and what the process has seen of its health."""

import hashlib
import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

import requests
from gevent.event import Event

from llm_server.config.engine_settings import EngineSettings
from llm_server.engines import KINDS
from llm_server.engines.base import Vitals
from llm_server.engines.control import (
    Cancellation,
    EngineBusyError,
    EngineFaultError,
    Events,
    OutOfFilesError,
)
from llm_server.fleet.capacity import capacity
from llm_server.policy.costs import prices_to_publish
from llm_server.policy.engine_card import EngineCard
from llm_server.protocol.events import Usage
from llm_server.protocol.job import Job
from llm_server.store.adapters import LoadedAdapters
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.core import Store
from llm_server.store.history import History
from llm_server.store.registry import Registry
from llm_server.telemetry.log import surviving
from llm_server.worker.borrowed import TooSlowError, bounded
from llm_server.worker.run import JobRun

CHECK_SECONDS = 1.0
DISCOVERY_SECONDS = 10.0
RECENT_PROGRESS_SECONDS = 2.0
CUT_OFF_CHECKS = 3
SLOW_ENGINE_REST_SECONDS = 300  # of one that a member runs

_log = logging.getLogger(__name__)


def engine_id(settings: EngineSettings) -> str:
    """The engine's id, which is a hash of its URL.

    Hosts that configure the same URL get the same id. A loopback URL means a different engine on
    each host, so the host's name is then hashed too.
    """
    host = urlsplit(settings.url).hostname or ""
    local = host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")
    identity = f"{socket.gethostname() if local else ''} {settings.url}"
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


class EngineMonitor:
    """Checks one engine each second, publishes what it finds, and runs jobs on it."""

    def __init__(
        self,
        settings: EngineSettings,
        store: Store,
        registry: Registry,
        published: Callable[[str], EngineCard | None],
    ) -> None:
        self.id = engine_id(settings)
        self.engine = KINDS[settings.protocol](settings)
        self.checked = Event()
        self._process = store.process
        self._registry = registry
        self._published = published
        self._adapters = LoadedAdapters(store, self.id)
        self._card = EngineCard(
            self.id,
            settings.name,
            settings.protocol,
            **vars(capacity(settings, None)),
            long_prompts=settings.long_prompts_at_once,
            unsupported_fields=tuple(settings.unsupported_fields),
            worker_renders=not self.engine.abilities.chat,
            optional=settings.optional,
            run_by=settings.run_by,
        )
        self._history = History(store)
        self._ram_hits: int | None = None
        self._discovered_at = 0.0
        self._trouble: str | None = None
        self._closed = Event()
        self._lone_failures = 0
        self._unanswered_since = 0.0

    @property
    def cut_off(self) -> bool:
        """Other workers can use the engine, and this one cannot."""
        return self._lone_failures >= CUT_OFF_CHECKS

    def run(self, job: Job, usage: Usage, cancellation: Cancellation) -> Events:
        run = JobRun(self.engine, self._adapters, usage, cancellation, self._on_failure)
        return self._borrowed(run.events(job), job, usage) if self._card.run_by else run.events(job)

    def _borrowed(self, events: Events, job: Job, usage: Usage) -> Events:
        try:
            yield from bounded(events, job, usage, self.engine.settings.first_token_timeout_seconds)
        except EngineFaultError as fault:
            # Its health checks may well pass, and each request that it took would wait as long.
            shared = self._published(self.id)
            if (fault.timed_out or isinstance(fault, TooSlowError)) and shared and not shared.hold:
                with suppress(StoreUnavailableError):
                    until = time.time() + SLOW_ENGINE_REST_SECONDS
                    self._registry.hold(self._card.name, "drain", "It was too slow.", until)
            raise

    def _on_failure(self, failure: Exception, started: float) -> None:
        if isinstance(failure, EngineFaultError):
            if not isinstance(failure, EngineBusyError):
                self.engine.doubt()
            # Before the slot is freed, so that no waiting ticket is sent to a dead engine.
            failure.engine_is_well = self._check(after_timeout=failure.timed_out)
        elif self._unanswered_since <= self.engine.progress_at:
            self._unanswered_since = started

    def watch(self) -> None:
        while not self._closed.is_set():
            with surviving(f"the check of engine {self._card.name}"):
                self._check()
                self.engine.client.close_idle()
            self.checked.set()
            self._closed.wait(CHECK_SECONDS)

    def close(self) -> None:
        """Stops checking the engine and closes idle connections. Running jobs continue."""
        self._closed.set()
        self.engine.client.close_idle(older_than=0)

    def _check(self, after_timeout: bool = False) -> bool:
        try:
            self._publish(*self._diagnose(after_timeout))
        except StoreUnavailableError:
            return False
        except OutOfFilesError:
            _log.warning("engine %s cannot be checked: too many open files", self._card.name)
        return self._card.up

    def _diagnose(self, after_timeout: bool) -> tuple[str | None, bool]:
        """What is wrong, if anything, and whether the engine is stalled."""
        shared = self._published(self.id)
        stalled = bool(shared and shared.stalled)
        if shared and shared.launch and shared.launch.ram_unchecked:
            return "its cache in RAM is not checked yet", stalled
        if after_timeout and not self._progressing():
            return "it stopped making tokens", True
        try:
            self.engine.check_health()
            if not self._card.up or time.monotonic() - self._discovered_at > DISCOVERY_SECONDS:
                self._discover()
            elif self.engine.open_calls and self.engine.vitals and not self._progressing():
                self.engine.observe()  # its calls are silent, so only its counters show progress
        except requests.Timeout:
            return (None if self._progressing() else "it does not answer"), stalled
        except requests.ConnectionError:
            return "it cannot be reached", stalled
        except (requests.RequestException, LookupError, TypeError, ValueError) as error:
            return str(error), stalled
        if (stalled or self._outlasts_its_clients()) and not self.engine.makes_tokens():
            return "it stopped making tokens", True
        return None, False

    def _outlasts_its_clients(self) -> bool:
        """Whether the engine has made no progress since a call that its client abandoned.

        It is true once that call began longer ago than the first-token timeout. Without this check,
        clients that leave before the timeout would hide a hung engine.
        """
        since, patience = self._unanswered_since, self.engine.settings.first_token_timeout_seconds
        return self.engine.progress_at < since < time.monotonic() - patience

    def _progressing(self) -> bool:
        recent = min(
            RECENT_PROGRESS_SECONDS, self.engine.settings.between_tokens_timeout_seconds / 2
        )
        return time.monotonic() - self.engine.progress_at < recent

    def _discover(self) -> None:
        models, task = self.engine.discover()
        ours = {name for name, _ in self._adapters.least_used_first()}
        wanted = self.engine.settings.models
        if wanted:
            models = {name: models.get(name) for name in wanted}
        models = {name: context for name, context in models.items() if name not in ours}
        if not models:
            raise LookupError("it lists no model")
        self.engine.observe()
        vitals, shared = self.engine.vitals or Vitals((), None, None), self._published(self.id)
        launch = shared.launch if shared else None
        size = vars(capacity(self.engine.settings, vitals.kv_tokens, vitals.blocks, launch))
        card = replace(self._card, pool=next(iter(models)), models=models, task=task, **size)
        published = shared.prices if shared else None
        # Prices decide everybody's place in line, so no member's computer may set them.
        has_prices = vitals.pacer == "on" and not card.run_by
        prices = prices_to_publish(vitals.prices, published) if has_prices else None
        ram_tokens = vitals.ram_tokens if card.kv_tokens else None
        self._card = replace(card, pacer=self.engine.pacer, prices=prices, ram_tokens=ram_tokens)
        self.engine.probe_model, self.engine.probe_task = self._card.pool, task
        self._discovered_at = time.monotonic()
        if ram_tokens and not card.run_by and vitals.ram_hits != self._ram_hits:
            self._history.note_ram_hits(self.id, card.pool, vitals.ram_hits)
            self._ram_hits = vitals.ram_hits

    def _publish(self, trouble: str | None, stalled: bool) -> None:
        if self._closed.is_set():
            return
        was_up = self._card.up
        card = self._card = replace(self._card, up=not trouble, stalled=stalled)
        shared = self._published(self.id)
        expected = self.engine.settings.launch and (not was_up or (shared and shared.stopping))
        if trouble != self._trouble and (card.up or not expected):
            level, state = (
                (logging.WARNING, f"down: {trouble}") if trouble else (logging.INFO, "up")
            )
            _log.log(level, "engine %s is %s", card.name, state)
        self._trouble = trouble
        self._lone_failures = self._lone_failures + 1 if shared and shared.up and trouble else 0
        listed = shared and self._process in shared.workers
        if shared and listed and was_up == card.up == (self._process in shared.healthy):
            seen = replace(shared, workers=(), healthy=(), quirks={}, launch=None)
            seen = replace(seen, hold=None, message="", held_until=None)
            if seen == card or (trouble and (seen.up or not card.pool)):
                return
        self._registry.publish(card)
