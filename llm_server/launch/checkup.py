"""Runs the doctor's checks on an installation, running or not."""

from collections.abc import Iterator
from contextlib import suppress

from llm_server.admin import doctor
from llm_server.admin.doctor import Finding
from llm_server.config.problems import ConfigError
from llm_server.config.settings import Config
from llm_server.config.source import ResolvedSource
from llm_server.launch.children import LaunchError
from llm_server.launch.private_redis import open_store
from llm_server.launch.supervisor import resolved_path
from llm_server.store.connection import StoreUnavailableError


def findings(config: Config) -> Iterator[Finding]:
    try:
        with open_store(config) as store:
            about_store = list(doctor.check_store(store, config))
        yield from about_store
    except StoreUnavailableError as error:
        yield Finding(
            "FAIL", f"Redis does not answer: {error.cause}", "start it, or correct `redis:`"
        )
    except LaunchError as error:
        yield Finding("FAIL", str(error))
    engines = dict(config.engines)
    with suppress(ConfigError):  # only a running `serve` knows where it launched its engines
        running = ResolvedSource(resolved_path(config)).load().engines
        engines |= {name: one for name, one in running.items() if one.launch or not config.engines}
    for engine in engines.values():
        yield from doctor.check_engine(engine, config)
    yield from doctor.check_port(config)
    if config.public_url:
        yield from doctor.check_public(config.public_url)
