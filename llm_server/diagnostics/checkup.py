"""Runs the doctor's checks on an installation, running or not."""

from collections.abc import Iterator
from contextlib import suppress

from llm_server.config.problems import ConfigError
from llm_server.config.settings import Config
from llm_server.config.source import ResolvedSource
from llm_server.diagnostics import doctor
from llm_server.diagnostics.doctor import Finding
from llm_server.launch.children import LaunchError
from llm_server.launch.redis.private import open_store
from llm_server.launch.supervisor import resolved_path
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.queue import Queue
from llm_server.store.registry import Registry


def findings(config: Config) -> Iterator[Finding]:
    yield from doctor.check_disk(config)
    resting = set()  # launched engines that are not meant to answer now
    try:
        with open_store(config) as store:
            about_store = list(doctor.check_store(store, config))
            cards = [card for card in Registry(Queue(store)).read()[0] if card.workers]
        yield from about_store
        yield from doctor.check_launches(cards)
        resting = {card.name for card in cards if card.launch and not card.up}
    except StoreUnavailableError as error:
        yield doctor.store_failure(error.cause)
    except LaunchError as error:
        yield Finding("FAIL", str(error))
    engines = dict(config.engines)
    with suppress(ConfigError):  # only a running `serve` knows where it launched its engines
        running = ResolvedSource(resolved_path(config)).load().engines
        engines |= {name: one for name, one in running.items() if one.launch or not config.engines}
    for name, engine in engines.items():
        if name in resting or name != engine.name:
            continue
        yield from doctor.check_engine(engine, config)
    yield from doctor.check_sign_in(config)
    yield from doctor.check_port(config)
    if config.public_url:
        yield from doctor.check_public(config.public_url)
