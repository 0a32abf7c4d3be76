"""Runs the doctor's checks on an installation, running or not."""

from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version

from llm_server.config.engine_settings import EngineSettings
from llm_server.config.problems import ConfigError
from llm_server.config.settings import Config
from llm_server.config.source import ResolvedSource
from llm_server.diagnostics import doctor
from llm_server.diagnostics.engines import check_engine, check_launches
from llm_server.diagnostics.findings import Finding
from llm_server.diagnostics.gpu_plan import check_plan
from llm_server.launch.children import LaunchError
from llm_server.launch.redis.private import open_store
from llm_server.launch.supervisor import resolved_path
from llm_server.policy.engine_card import EngineCard
from llm_server.reports.capacity import CapacityReport
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.history import History
from llm_server.store.queue import Queue
from llm_server.store.registry import Registry


def findings(config: Config) -> Iterator[Finding]:
    yield Finding("ok", f"llm-server {version('llm-server')}")
    yield from doctor.check_disk(config)
    cards: list[EngineCard] = []
    try:
        with open_store(config) as store:
            about_store = list(doctor.check_store(store, config))
            cards = [card for card in Registry(Queue(store)).read()[0] if card.workers]
            advice = CapacityReport(History(store), Registry(Queue(store))).rows(days=2)
        yield from about_store
        yield from (Finding("warn", row["text"]) for row in advice if row["short"])
        yield from check_launches(cards)
    except StoreUnavailableError as error:
        yield doctor.store_failure(error.cause)
    except LaunchError as error:
        yield Finding("FAIL", str(error))
    launched = {card.name: card for card in cards if card.launch}
    for name, engine in running_engines(config).items():
        card = launched.get(name)
        if not card or card.up:  # else it is not meant to answer now
            yield from check_engine(engine, config, card.launch if card else None)
    yield from check_plan(config)
    yield from doctor.check_sign_in(config)
    yield from doctor.check_port(config)
    if config.public_url:
        yield from doctor.check_public(config.public_url)


def running_engines(config: Config) -> dict[str, EngineSettings]:
    engines = dict(config.engines)
    with suppress(ConfigError):  # only a running `serve` knows where it launched its engines
        running = ResolvedSource(resolved_path(config)).load().engines
        engines |= {name: one for name, one in running.items() if one.launch or not config.engines}
    return {name: engine for name, engine in engines.items() if name == engine.name}
