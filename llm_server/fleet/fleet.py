"""The engines: this process's monitors, and the catalog of what all workers have published."""

from collections.abc import Mapping
from contextlib import suppress

import gevent

from llm_server.config.engine_settings import EngineSettings
from llm_server.config.settings import Config
from llm_server.engines import ABILITIES
from llm_server.fleet.monitor import EngineMonitor, engine_id
from llm_server.policy.catalog import Catalog
from llm_server.policy.engine_card import EngineCard, FormerModel
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.core import Store
from llm_server.store.registry import Registry

FIRST_CHECK_SECONDS = 2


class Fleet:
    """This process's engine monitors, and the catalog of all published engines."""

    def __init__(self, store: Store, registry: Registry, config: Config) -> None:
        self._store = store
        self._registry = registry
        self._config = config
        self._cards: dict[str, EngineCard] = {}
        self._former: dict[str, FormerModel] = {}
        self._stopping = False
        self.version: str | None = None  # of the published engines that the catalog was made from
        self.monitors: dict[str, EngineMonitor] = {}
        self.catalog = Catalog(config, [], ABILITIES)

    def card(self, identifier: str) -> EngineCard | None:
        return self._cards.get(identifier)

    def configure(self, config: Config) -> None:
        wanted = {engine_id(settings): settings for settings in config.engines.values()}
        has_others = bool(self.monitors) and self.monitors.keys() != wanted.keys()
        if not self._stopping:
            self._start_monitors(wanted)
        if has_others and not self._stopping:
            # New engines say what they serve before the catalog asks for them, and before the old
            # ones go. Else a request in between would find its model, or the default, away.
            checks = [monitor.checked for monitor in self.monitors.values()]
            gevent.wait(checks, timeout=FIRST_CHECK_SECONDS)
            self.refresh()
        self._config = config
        self._rebuild_catalog()
        for identifier in () if self._stopping else self.monitors.keys() - wanted.keys():
            self._stop_serving(self.monitors.pop(identifier), forget=True)

    def _start_monitors(self, wanted: Mapping[str, EngineSettings]) -> None:
        for identifier, settings in wanted.items():
            old = self.monitors.get(identifier)
            if old is None or old.engine.settings != settings:
                self.monitors[identifier] = EngineMonitor(
                    settings, self._store, self._registry, self.card
                )
                gevent.spawn(self.monitors[identifier].watch)
                if old:
                    old.close()

    def refresh(self) -> None:
        with suppress(StoreUnavailableError):
            cards, self.version, self._former = self._registry.read_with_former_models()
            self._cards = {card.id: card for card in cards}
            self._rebuild_catalog()

    def has_changed_since(self, version: str | None) -> bool:
        """Asks Redis, and catches up: the news of a change takes a moment to reach a process."""
        if self._registry.version() != self.version:
            self.refresh()
        return self.version != version

    def reconcile(self, version: str | None) -> None:
        """Catches up after lost messages and commands.

        It reloads the engines if `version` has changed, and withdraws this process from engines
        that it no longer serves.
        """
        if version != self.version:
            self.refresh()
        for card in list(self._cards.values()):
            if self._store.process in card.workers and (
                self._stopping or card.id not in self.monitors
            ):
                self._registry.unpublish(card.id)

    def stop_taking_jobs(self) -> None:
        """Withdraws this process as a worker of all its engines.

        The monitors stay in `monitors`, so that jobs which were already granted can still run.
        """
        self._stopping = True
        for monitor in list(self.monitors.values()):
            self._stop_serving(monitor, forget=False)

    def _stop_serving(self, monitor: EngineMonitor, forget: bool) -> None:
        monitor.close()
        with suppress(StoreUnavailableError):
            self._registry.unpublish(monitor.id, forget)

    def _rebuild_catalog(self) -> None:
        self.catalog = Catalog(self._config, list(self._cards.values()), ABILITIES, self._former)
