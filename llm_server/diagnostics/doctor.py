"""Checks an installation, and says how to mend what is wrong."""

import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import suppress

import requests

from llm_server.accounts.orphans import orphans
from llm_server.accounts.providers import ProviderError, provider_for
from llm_server.batches.keeper import Keeper
from llm_server.config.settings import MIB, Config
from llm_server.diagnostics.findings import Finding, judge
from llm_server.engines import ABILITIES
from llm_server.policy.catalog import Catalog
from llm_server.policy.engine_card import EngineCard
from llm_server.store.accounts import Accounts
from llm_server.store.connection import is_full
from llm_server.store.core import Store
from llm_server.store.health import check_writable, server_facts, ways_to_lose_data
from llm_server.store.queue import Queue
from llm_server.store.registry import Registry


def check_disk(config: Config) -> Iterator[Finding]:
    with suppress(FileNotFoundError):
        free = shutil.disk_usage(config.data_dir).free
        text = f"the disk of {config.data_dir} has {free // MIB:,} MiB free"
        level = "warn" if free > MIB else "FAIL"
        yield judge(free >= config.alerts.min_free_disk_bytes, text, level, text, "free some space")


def store_failure(cause: str) -> Finding:
    if not is_full(cause):
        return Finding("FAIL", f"Redis does not answer: {cause}", "start it, or correct `redis:`")
    remedy = "raise its `maxmemory`" if "maxmemory" in cause else "free some space on its disk"
    return Finding("FAIL", f"Redis takes no writes, so all requests fail: {cause}", remedy)


def check_store(store: Store, config: Config) -> Iterator[Finding]:
    check_writable(store)
    facts = server_facts(store)
    yield judge(
        int(facts["redis_version"].split(".")[0]) >= 6,
        f"Redis {facts['redis_version']} answers",
        "FAIL",
        f"Redis {facts['redis_version']} is too old",
        "install Redis 6 or later, or Valkey",
    )
    level = "warn" if config.redis_may_lose_data else "FAIL"
    for way, line in (ways := ways_to_lose_data(store)).items():
        yield Finding(level, way, f"set `{line}` in redis.conf")
    if not ways:
        yield Finding("ok", "Redis keeps an append-only file, and evicts nothing")
    for text in orphans(Accounts(store), config, time.time()).values():
        yield Finding("warn", text, "until then, they get the tightest one")
    if config.batches:
        other = Keeper(store, config.data_dir).other_host()
        remedy = (
            "send /v1/files and /v1/batches there, and take `batches:` out of this config; "
            "or run `llm-server batches move-here`"
        )
        yield judge(
            not other, "this host serves batches", "FAIL", f"{other} serves batches", remedy
        )
    cards, _ = Registry(Queue(store)).read()
    yield from _check_remote_engines(cards, config)
    catalog = Catalog(config, cards, ABILITIES)
    for place, cause in catalog.unserved() if catalog.complete else ():
        text = f"{'.'.join(map(str, place))}: {cause}"
        yield Finding("warn", text, "compare with `llm-server engines list`")


def _check_remote_engines(cards: list[EngineCard], config: Config) -> Iterator[Finding]:
    remedy = "on its host, start `llm-server worker` and run `llm-server doctor`"
    remote = [card for card in cards if card.name not in config.engines]
    if not config.engines and not any(card.up for card in remote):
        yield Finding("FAIL", "the config names no engine, and no worker offers one", remedy)
    for card in remote:
        name = f"engine {card.name}"
        yield judge(card.up, f"{name} is served by a worker", "warn", f"{name} is away", remedy)


def check_open_doors(config: Config) -> Iterator[Finding]:
    for name, settings in config.sign_in.items():
        if settings.admits_anyone:
            text = f'sign-in {name} admits the whole world, since its `tiers` has "*"'
            yield Finding(
                "warn",
                text,
                "name groups in its `tiers`; for Google, a domain, with `groups_claim: hd`",
            )


def check_sign_in(config: Config) -> Iterator[Finding]:
    yield from check_open_doors(config)
    for name, settings in config.sign_in.items():
        callback = f"{config.public_url or local_url(config.listen)}/member/callback/{name}"
        try:
            provider_for(settings).begin(callback)
            yield Finding(
                "ok", f"sign-in {name} must have this redirect URI registered: {callback}"
            )
        except ProviderError as error:
            yield Finding(
                "FAIL", f"sign-in {name} does not answer: {error}", "correct its `issuer`"
            )


def check_port(config: Config) -> Iterator[Finding]:
    host, _, port = config.listen.rpartition(":")
    if host in ("0.0.0.0", "[::]"):
        text = (
            f"{config.listen} is open to every network, with /admin and /metrics, and without TLS"
        )
        yield Finding("warn", text, "listen on 127.0.0.1, behind the nginx site in deploy/")
    if config.public_url and not config.trusted_proxies:
        text = "`trusted_proxies` is empty, so everyone behind a proxy counts as one address"
        yield Finding("warn", text, "add the proxy's address, usually 127.0.0.1")
    if (taken := port_problem(config.listen)) is None:
        yield Finding("ok", f"port {port} is free; llm-server is not running")
    else:
        yield judge(
            is_serving(config.listen),
            f"llm-server answers on {config.listen}",
            "FAIL",
            f"cannot listen on {config.listen}: {taken}",
            "stop the program that uses it, or change `listen`",
        )


def port_problem(listen: str) -> str | None:
    host, _, port = listen.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except OSError as error:
        return str(error.strerror).partition(" (while")[0]
    return None


def local_url(listen: str) -> str:
    return "http://" + listen.replace("0.0.0.0", "127.0.0.1").replace("[::]", "[::1]")


def is_serving(listen: str) -> bool:
    with requests.Session() as session:
        session.trust_env = False
        try:
            return bool(
                session.get(f"{local_url(listen)}/healthz", timeout=2).json() == {"status": "ok"}
            )
        except requests.RequestException:
            return False


def check_public(url: str) -> Iterator[Finding]:
    try:
        with requests.get(f"{url}/v1/stream_check", stream=True, timeout=15) as response:
            response.raise_for_status()
            arrivals = [
                time.monotonic() for line in response.iter_lines(1) if line.startswith(b"data")
            ]
        opened = [
            path
            for path in ("/metrics", "/admin")
            if requests.get(url + path, timeout=15).status_code == 200
        ]
    except requests.RequestException as error:
        yield Finding(
            "FAIL", f"{url} does not answer: {error}", "check DNS, the certificate and nginx"
        )
        return
    yield judge(
        arrivals and arrivals[-1] - arrivals[0] > 0.5,
        f"streams from {url} arrive unbuffered",
        "FAIL",
        f"streams from {url} are buffered: tokens will arrive all at once",
        "set `proxy_buffering off` and `gzip off` in nginx, and switch off buffering in any CDN",
    )
    yield judge(
        not opened,
        "/admin and /metrics are closed to the public",
        "warn",
        f"{' and '.join(opened)} can be reached at {url}",
        "close them as the nginx site in deploy/ does",
    )
