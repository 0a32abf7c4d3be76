"""`serve` and `worker`: start the children, keep them running, and hand them the config."""

import hashlib
import json
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import gevent

from llm_server.batches.folder import BatchFolder
from llm_server.batches.handovers import Handovers
from llm_server.config.problems import ConfigError
from llm_server.config.settings import Config
from llm_server.config.source import FIXED_SETTINGS, ConfigSource
from llm_server.engines import ABILITIES
from llm_server.launch.children import Child, Janitor, LaunchError
from llm_server.launch.engines.engine_set import EngineSet
from llm_server.launch.engines.lifecycle import Trouble
from llm_server.launch.redis.private import PrivateRedis, make_data_dir, open_lock, try_lock
from llm_server.launch.reload.control import ControlSocket
from llm_server.launch.reload.generations import Generations, GenerationsState, try_generation
from llm_server.launch.reload.handover import SIGNALS, Handover, hand_over, received
from llm_server.launch.store_checks import check_store, refuse_new_orphans
from llm_server.policy.catalog import Catalog
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.launch_status import Phase
from llm_server.runtime.alerts import AlertWatch
from llm_server.runtime.reloading import reloaded
from llm_server.store.belongings import Belongings
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.core import Store
from llm_server.store.gpus import GpuStore
from llm_server.store.ledger import Ledger
from llm_server.store.queue import Queue
from llm_server.store.registry import Registry
from llm_server.telemetry.log import surviving, write_text

TEND_SECONDS = 0.25
PROGRESS_SECONDS = 10.0
FAILURES_BEFORE_GIVING_UP = 3  # only until the first request could be served

_log = logging.getLogger(__name__)


def resolved_path(config: Config, role: str = "serve") -> Path:
    """The config as the children see it, with the addresses of what was launched."""
    name = (
        hashlib.sha256(config.listen.encode()).hexdigest()[:8] if role == "serve" else os.getpid()
    )
    return Path(config.data_dir) / f"{role}-{name}.json"


class Supervisor:
    """The parent process of Redis, the engines, and gunicorn or a remote worker."""

    def __init__(
        self,
        source: ConfigSource,
        role: str,
        on_ready: Callable[[Config, Store], None],
        with_workers: bool = True,
    ) -> None:
        self._source = source
        self._before = before = received()
        self._config, self._not_applied = source.load_keeping(
            before.fixed_settings if before else {}, FIXED_SETTINGS if before else ()
        )
        self._role = role
        self._on_ready = on_ready
        self._with_workers = with_workers
        self._redis_url = self._config.redis or ""
        self._redis: Child | None = None
        self._locks = before.locks if before else []
        self._ready = bool(before and before.ready)
        self._written = ""
        self._write_failed = False
        self._stop_requests = 0
        self._hung_up = False
        self._names_checked = False
        self._store_checked = False

    def run(self) -> None:
        before = self._before
        for number in SIGNALS:
            signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        if not before:
            self._check_config()
        listen = self._config.listen if self._role == "serve" else None
        generations = before.generations if before else GenerationsState.open(listen)
        with ExitStack() as cleanup:  # stops them in reverse: requests first, Redis last
            self._assemble(cleanup.enter_context(closing(Janitor())), generations, cleanup)
            files = (before.control, before.asker) if before else ()
            self._control = ControlSocket(Path(self._config.data_dir), *files)
            cleanup.callback(self._control.close)
            if before:
                self._janitor.relieve(*before.janitor)
            if self._not_applied:
                _log.warning(
                    "config: these changes need a restart: %s", ", ".join(self._not_applied)
                )
            self._start_generation()
            self._supervise()

    def rehearse(self, janitor: Janitor) -> None:
        """Goes through the start after a reload, short of touching what is running."""
        assert self._before
        self._check_config()
        self._assemble(janitor, self._before.generations, ExitStack())  # which is never closed
        self._configure_engines(self._config)
        try:
            self._registry.read()  # this also has Redis load every script
            Queue(self._store).snapshot()
        except StoreUnavailableError as error:
            raise LaunchError(f"its scripts do not run in Redis: {error.cause}") from None
        try_generation(json.loads(self._resolved_text()), serves=self._role == "serve")

    def _assemble(
        self, janitor: Janitor, generations: GenerationsState, cleanup: ExitStack
    ) -> None:
        self._janitor = janitor
        self._start_store(cleanup)
        self._engines = EngineSet(
            self._config, janitor, self._before.engines if self._before else ()
        )
        cleanup.callback(self._engines.stop, self._in_a_hurry)
        cleanup.callback(resolved_path(self._config, self._role).unlink, missing_ok=True)
        self._generations = Generations(generations, janitor)
        cleanup.callback(self._stop_generations)

    def _check_config(self) -> None:
        config = self._config
        if self._with_workers and not config.engines:
            raise LaunchError(
                "No engine: give --engine URL or --model NAME, or `engines:` in a config."
            )
        if not config.redis and (self._role == "worker" or not self._with_workers):
            raise LaunchError("Workers and fronts meet in one Redis: set `redis:` in the config.")

    def _on_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGHUP:
            self._hung_up = True
        else:
            self._stop_requests += 1

    def _in_a_hurry(self) -> bool:
        return self._stop_requests > 1

    def _start_store(self, cleanup: ExitStack) -> None:
        folder = make_data_dir(self._config)
        if not self._redis_url:
            private = PrivateRedis(self._config)
            self._redis_url = private.url
            if self._before and self._before.redis:
                self._redis = Child.resume(self._before.redis, self._janitor)
                cleanup.callback(self._redis.stop, 30)
            else:
                if not try_lock(lock := cleanup.enter_context(open_lock(folder / "serve.lock"))):
                    raise LaunchError(f"another `llm-server serve` is using {folder}")
                self._locks = [lock.fileno()]
                with private.turn():
                    self._redis = private.start(self._janitor, cleanup)
        self._store = Store(self._redis_url, self._config.redis_prefix)
        cleanup.callback(self._store.close)
        self._registry = Registry(Queue(self._store))
        self._gpus = GpuStore(self._store)
        self._alerts = AlertWatch(self._store, self._source)
        self._alerts.told_alone.update(self._before.told_alone if self._before else ())
        try:
            self._check_store()
        except StoreUnavailableError as error:
            write_text(f"Redis does not answer yet: {error.cause}")

    def _check_store(self) -> None:
        check_store(self._store, self._config, is_reload=bool(self._before))
        if self._with_workers and not self._before:
            owner = f"{socket.gethostname()} {self._role} {self._config.listen} {self._source.path}"
            self._registry.forget_removed(owner, self._config.engines)
        self._store_checked = True

    def _start_generation(self) -> None:
        try:
            self._configure_engines(self._config)
            with suppress(StoreUnavailableError):
                self._engines.publish(self._registry, self._gpus)
            self._generations.start(self._write_resolved(), self._config.processes)
        except Exception as error:  # after a reload, no fault may end what is serving
            if not self._before:
                raise
            self._answer_reload(f"{type(error).__name__}: {error}")

    def _stop_generations(self) -> None:
        self._generations.stop(self._config.shutdown_grace_seconds + 10, self._in_a_hurry)

    def _configure_engines(self, config: Config) -> None:
        if self._with_workers:
            self._engines.configure(config)

    def _resolved_text(self) -> str:
        engines = self._config.document.get("engines", {}) if self._with_workers else {}
        document = self._config.document | {"redis": self._redis_url}
        return json.dumps(document | {"engines": engines | self._engines.documents()})

    def _write_resolved(self) -> Path:
        text, path = self._resolved_text(), resolved_path(self._config, self._role)
        if text != self._written:
            draft = path.with_suffix(".new")
            draft.touch(mode=0o600)
            draft.write_text(text)
            draft.replace(path)
            self._written = text
        return path

    def _supervise(self) -> None:
        started = reported = time.monotonic()
        while not self._stop_requests:
            cards: list[EngineCard] = []
            if not (self._store_checked or self._ready):  # Redis was away at the start
                with suppress(StoreUnavailableError):
                    self._check_store()
            with surviving("the supervisor"):  # a fault of its own must not end the service
                cards = self._tend()
            if not self._ready and self._is_ready(cards):
                self._ready = True
                self._on_ready(self._config, self._store)
            elif not self._ready and time.monotonic() - reported > PROGRESS_SECONDS:
                reported = time.monotonic()
                write_text(f"[{reported - started:4.0f} s] {self._progress()}")
            gevent.sleep(TEND_SECONDS if self._ready and not self._generations.starting else 0.05)
        write_text("Stopping. Running requests may finish; a second Ctrl-C ends them.")

    def _tend(self) -> list[EngineCard]:
        self._janitor.tend()
        if self._redis:
            self._redis.tend()
        self._generations.tend()
        if not self._generations.starting:
            self._answer_reload(self._generations.failure)
            if self._generations.current and self._control.asked():
                self._reload_code()
        restarts = self._engines.asked_to_restart()
        # A restart follows an edit at once, so it must not wait for the edit to be noticed.
        if self._hung_up or self._source.changed() or (restarts and self._source.differs()):
            self._reload_config()
        for engine in restarts:
            self._engines.restart(engine, self._source.refusal)
        cards: list[EngineCard] = []
        if list(self._engines) or not self._ready or not self._names_checked:
            with suppress(StoreUnavailableError):
                self._engines.publish(self._registry, self._gpus)
                cards = [card for card in self._registry.read()[0] if card.workers]
        self._hand_out_config()
        self._engines.tend(cards)
        if not self._names_checked:
            self._check_names(cards)
        if self._role == "worker":  # it has no web process to do this, and may have had one once
            with suppress(StoreUnavailableError):
                folder = BatchFolder(self._config.data_dir)
                Handovers(folder, Belongings(self._store)).catch_up(patience=0)
        if self._generations.current:
            self._alerts.look(self._config)
        return cards

    def _hand_out_config(self) -> None:
        """Writes the resolved config for the children. A failed write is tried again later."""
        try:
            self._write_resolved()
            self._write_failed = False
        except OSError as error:
            if not self._write_failed:
                _log.error("config not applied until data_dir can be written: %s", error)
            self._write_failed = True

    def _reload_code(self) -> None:
        document = self._config.document
        handover = Handover(
            str(self._source.path) if self._source.path else None,
            self._source.overrides,
            {name: document[name] for name in FIXED_SETTINGS if name in document},
            self._janitor.pid_and_pipe,
            self._control.fd,
            self._control.asker,
            self._locks,
            self._redis.state if self._redis else None,
            [engine.state for engine in self._engines],
            self._generations.saved(),
            self._ready,
            self._role,
            self._with_workers,
            sorted(self._alerts.told_alone),
        )
        _log.info("reloading")
        try:
            self._source.check_whole()
            hand_over(handover, lambda: self._stop_requests)
        except (ConfigError, LaunchError) as error:
            self._answer_reload(str(error))

    def _answer_reload(self, failure: str) -> None:
        if self._control.asker is None:
            return
        failure = (
            failure and f"Not reloaded; the old processes go on serving. The cause:\n{failure}"
        )
        _log.log(logging.ERROR if failure else logging.INFO, "%s", failure or "reloaded")
        self._control.answer(failure)

    def _reload_config(self) -> None:
        def count(sample: str) -> None:
            with suppress(StoreUnavailableError):
                Ledger(self._store).add_counts({sample: 1})

        self._hung_up = False
        config = reloaded(self._source, self._config, count, self._apply_config)
        if config is not self._config:
            self._config, self._names_checked = config, False

    def _apply_config(self, config: Config) -> None:
        refuse_new_orphans(self._store, self._config, config)
        self._configure_engines(config)

    def _check_names(self, cards: list[EngineCard]) -> None:
        """Warns of model names in the config that no engine serves, once all have reported."""
        catalog = Catalog(self._config, cards, ABILITIES)
        expected = self._config.engines.keys() if self._with_workers else set()
        if catalog.complete and expected <= {card.name for card in cards}:
            self._names_checked = True
            for place, cause in catalog.unserved():
                _log.warning("%s", self._source.describe(place, cause))

    def _is_ready(self, cards: list[EngineCard]) -> bool:
        launched = self._engines.current
        failures = [
            f"{one.child.name} does not start.\n{one.state.failure}"
            + (f"\nSee {one.child.state.log}" if one.child.started_at else "")
            for one in launched.values()
            if one.state.trouble in (Trouble.HOPELESS, Trouble.NO_PLACE)
            or one.child.failures >= FAILURES_BEFORE_GIVING_UP
        ]
        if failures and len(failures) == len(self._config.engines):
            raise LaunchError("\n".join(failures))
        if not self._generations.current:
            if self._generations.starting:
                return False
            raise LaunchError(f"llm-server does not start. {self._generations.failure}")
        own = [card for card in cards if card.name in self._config.engines]
        if len(launched) == len(self._config.engines):  # not those of an earlier run
            own = [card for card in own if card.id in {engine.id for engine in launched.values()}]
        # One that ends only to be started again, as without its cache in RAM, is not at rest.
        own = [card for card in own if card.phase is not Phase.YIELDING]
        return not self._with_workers or any(
            card.up or card.resting or card.optional for card in own
        )

    def _progress(self) -> str:
        for engine in self._engines:
            if engine.child.running:
                return f"{engine.child.name} is starting: {engine.child.last_lines(1)[:120]}"
        urls = filter(None, (engine.url for engine in self._config.engines.values()))
        return f"waiting for {', '.join(urls) or 'the processes to start'}"
