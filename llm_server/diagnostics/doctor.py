"""Checks an installation, and says how to mend what is wrong."""

import shlex
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec

import requests

from llm_server import standalone
from llm_server.accounts.providers import ProviderError, provider_for
from llm_server.config.settings import MIB, Config, EngineSettings
from llm_server.diagnostics import vllm_flags
from llm_server.engines import ABILITIES, KINDS
from llm_server.engines.base import Engine
from llm_server.engines.vllm import PACER_FLAGS, SCHEDULING_FLAGS, is_too_old
from llm_server.fleet.capacity import capacity
from llm_server.policy.catalog import Catalog, EngineCard, generates
from llm_server.policy.launch_status import Phase
from llm_server.store.accounts import Accounts
from llm_server.store.connection import is_full
from llm_server.store.core import Store
from llm_server.store.health import check_writable, server_facts
from llm_server.store.queue import Queue
from llm_server.store.registry import Registry

_TOOL_FLAGS = (
    "start vLLM with --enable-auto-tool-choice and --tool-call-parser NAME (such as hermes)"
)
_PACER_REMEDY = (
    "report this, with its log and vLLM's version; `llm-server engines restart {}` tries it again"
)
_PROBE_TOOL = {"type": "function", "function": {"name": "probe", "parameters": {"type": "object"}}}


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's report."""

    level: str  # ok, warn or FAIL
    text: str
    remedy: str = ""


def _judge(good: object, fine: str, level: str, trouble: str, remedy: str) -> Finding:
    return Finding("ok", fine) if good else Finding(level, trouble, remedy)


def check_disk(config: Config) -> Iterator[Finding]:
    with suppress(FileNotFoundError):
        free = shutil.disk_usage(config.data_dir).free
        text = f"the disk of {config.data_dir} has {free // MIB:,} MiB free"
        level = "warn" if free > MIB else "FAIL"
        yield _judge(
            free >= config.alerts.min_free_disk_bytes, text, level, text, "free some space"
        )


def store_failure(cause: str) -> Finding:
    if not is_full(cause):
        return Finding("FAIL", f"Redis does not answer: {cause}", "start it, or correct `redis:`")
    remedy = "raise its `maxmemory`" if "maxmemory" in cause else "free some space on its disk"
    return Finding("FAIL", f"Redis takes no writes, so all requests fail: {cause}", remedy)


def check_launches(cards: list[EngineCard]) -> Iterator[Finding]:
    for card in cards:
        if not (launch := card.launch):
            continue
        name = f"engine {card.name}"
        cause, _, remedy = launch.failure.partition("\nTo mend: ")
        if card.phase is Phase.FAILED:
            yield Finding("FAIL", f"{name} does not start: {cause}", remedy or "see its log")
        elif cause:
            yield Finding("warn", f"{name} last failed with: {cause}", remedy)
        if card.asleep:
            yield Finding("ok", f"{name} starts on demand, in swap group {launch.swap_group}")
        elif card.coming:
            yield Finding("warn", f"{name} is loading", "run this again when it is up")
        if launch.pacer_failure:
            text = f"{name} was started again without the pacer: {launch.pacer_failure}"
            yield Finding("warn", text, _PACER_REMEDY.format(card.name))
        if launch.pending:
            text = f"{name} has pending changes: {', '.join(launch.pending)}"
            yield Finding("warn", text, f"run `llm-server engines restart {card.name}`")


def check_store(store: Store, config: Config) -> Iterator[Finding]:
    check_writable(store)
    facts = server_facts(store)
    yield _judge(
        int(facts["redis_version"].split(".")[0]) >= 6,
        f"Redis {facts['redis_version']} answers",
        "FAIL",
        f"Redis {facts['redis_version']} is too old",
        "install Redis 6 or later, or Valkey",
    )
    yield _judge(
        facts.get("aof_enabled") == "1",
        "Redis keeps an append-only file",
        "FAIL",
        "Redis persistence is off: a restart can lose keys and usage",
        "set `appendonly yes` in redis.conf",
    )
    yield _judge(
        facts.get("maxmemory_policy") == "noeviction",
        "Redis evicts nothing",
        "FAIL",
        f"Redis's eviction policy is {facts.get('maxmemory_policy')}: it may drop keys and tickets",
        "set `maxmemory-policy noeviction` in redis.conf",
    )
    if gone := {user.tier for user in Accounts(store).users()} - config.tiers.keys():
        text = f"users of the unknown tiers {sorted(gone)} get the tier '{config.default_tier}'"
        yield Finding("warn", text, "move them with `llm-server users tier`")
    if (
        lost := {user.group for user in Accounts(store).users() if user.group}
        - config.groups.keys()
    ):
        text = f"users of the unknown groups {sorted(lost)} have no shared budget"
        yield Finding("warn", text, "move them with `llm-server users group`")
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
        yield _judge(card.up, f"{name} is served by a worker", "warn", f"{name} is away", remedy)


def check_engine(settings: EngineSettings, config: Config) -> Iterator[Finding]:
    name = f"engine {settings.name}"
    if not settings.url:
        yield Finding("warn", f"{name} is launched by `serve`, which is not running", "start it")
        return
    if settings.protocol == "petals" and find_spec("tokenizers") is None:
        yield Finding(
            "FAIL", f"{name} needs a tokenizer", "install llm-server's `tokenizers` extra"
        )
    engine = KINDS[settings.protocol](settings)
    try:
        engine.check_health()
        models, task = engine.discover()
        yield Finding("ok", f"{name} serves {', '.join(models)}")
        if models and generates(task) and engine.abilities.takes("tools"):
            yield _check_tools(engine, name, next(iter(models)))
            yield from _check_reasoning(engine, name, next(iter(models)))
        if settings.kind == "vllm" and not settings.launch:
            yield from _check_version(engine, name)
        if models and generates(task) and settings.kind == "vllm":
            yield from _check_scheduling(engine, name, next(iter(models)))
        if settings.kind == "vllm" and any(model.adapter for model in config.models.values()):
            yield _judge(
                engine.request("GET", "/v1/load_lora_adapter").status_code != 404,
                f"{name} loads adapters",
                "warn",
                f"{name} cannot load adapters",
                "start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
            )
    except (requests.RequestException, LookupError, TypeError, ValueError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        remedy = "set its `api_key`" if status in (401, 403) else "start it, or correct its `url`"
        cause = f"status {status}" if status else type(error).__name__
        cause = str(error) if type(error) is ValueError else cause
        yield Finding("FAIL", f"{name} does not answer at {settings.url} ({cause})", remedy)


def _check_scheduling(engine: Engine, name: str, model: str) -> Iterator[Finding]:
    engine.observe()
    size = capacity(engine.settings, engine.vitals.kv_tokens if engine.vitals else None)
    if not size.kv_tokens:
        text = f"{name} is scheduled by its {size.slots} slots alone, so long prompts can slow chat"
        remedy = "let us reach its /metrics, or set its `kv_tokens`"
        yield _judge(engine.settings.kv_tokens == 0, text, "warn", text, remedy)
        return
    yield Finding("ok", f"{name} has {size.kv_tokens:,} tokens of KV cache, and {size.slots} slots")
    is_ours = bool(engine.settings.launch and not engine.settings.launch.command)
    yield _check_pacer(engine, name, is_ours)
    if is_ours:
        return
    policy, threshold, budget = (" ".join(pair) for pair in SCHEDULING_FLAGS.items())
    trials = [
        (
            vllm_flags.reports_cached_tokens,
            "report cached tokens",
            "--enable-prompt-tokens-details",
        ),
        (vllm_flags.reads_in_chunks, "read long prompts in chunks", f"{threshold} {budget}"),
        (vllm_flags.honours_priority, "put chat first", f"{policy} {budget}"),
    ]
    # The last two are the second best to the pacer, for an operator who has chosen to go without.
    for trial, does, flags in trials if engine.settings.pacing is False else trials[:1]:
        found = trial(engine, model)
        trouble = f"{name} {'could not be shown to' if found is None else 'does not'} {does}"
        yield _judge(found, f"{name} does {does}", "warn", trouble, f"start vLLM with {flags}")


def _check_pacer(engine: Engine, name: str, is_ours: bool) -> Finding:
    settings, reported = engine.settings, engine.vitals and engine.vitals.pacer
    if reported == "on":
        return Finding("ok", f"{name} has the pacer, which keeps chat fast")
    if reported == "unsuited":
        return Finding("ok", f"{name} leaves its steps to vLLM: the pacer does not suit its set-up")
    if reported == "failed":
        text = f"{name}'s pacer has failed, so it reads prompts in chunks of a fixed size"
        remedy = _PACER_REMEDY.format(settings.name) if is_ours else "report this, and restart it"
        return Finding("warn", text, remedy)
    if settings.pacing is False:
        return Finding("ok", f"{name} has no pacer, as its `pacing: false` says")
    text = f"{name} has no pacer, so long prompts slow chat and chat slows scripts"
    if is_ours:
        remedy = f"`llm-server engines restart {settings.name}` adds it, unless `launch.args` has "
        return Finding("warn", text, remedy + "another --scheduler-cls or --scheduling-policy")
    if settings.pacing:
        text = f"{name} has `pacing: true`, but its /metrics show no pacer"
    folder, flags = standalone.__path__[0], " ".join(map(" ".join, PACER_FLAGS.items()))
    remedy = (
        "start vLLM like this, without --long-prefill-token-threshold and --max-num-batched-tokens "
        "(on another host, copy that folder first):\n"
        f'  export PYTHONPATH={shlex.quote(folder)} PROMETHEUS_MULTIPROC_DIR="$(mktemp -d)"\n'
        f"  vllm serve MODEL {flags} --enable-prompt-tokens-details"
    )
    return Finding("warn", text, remedy)


def _check_version(engine: Engine, name: str) -> Iterator[Finding]:
    answer = engine.request("GET", "/version")
    if answer.ok and is_too_old(version := str(answer.json()["version"])):
        text = f"{name} is vLLM {version}, which does not bound /tokenize and image decoding"
        yield Finding("warn", text, "upgrade to 0.35 or later")


def _check_reasoning(engine: Engine, name: str, model: str) -> Iterator[Finding]:
    # Some templates open the tag themselves, so the reply must be long enough to close it.
    messages = [{"role": "user", "content": "Say OK."}]
    body = {"model": model, "max_tokens": 300, "temperature": 0, "messages": messages}
    answer = engine.request("POST", "/v1/chat/completions", 120, json=body)
    if answer.ok and "think>" in (answer.json()["choices"][0]["message"].get("content") or ""):
        remedy = "start vLLM with --reasoning-parser NAME (such as qwen3 or deepseek_r1)"
        yield Finding("warn", f"{name} leaves raw <think> text in its replies", remedy)


def _check_tools(engine: Engine, name: str, model: str) -> Finding:
    body = {"model": model, "max_tokens": 1, "messages": [{"role": "user", "content": "Hello"}]}
    body |= {"tools": [_PROBE_TOOL], "tool_choice": "auto"}
    answer = engine.request("POST", "/v1/chat/completions", 120, json=body)
    remedy = _TOOL_FLAGS if engine.settings.kind == "vllm" else "see the engine's documentation"
    return _judge(
        answer.ok, f"{name} takes tool calls", "warn", f"{name} refuses tool calls", remedy
    )


def check_sign_in(config: Config) -> Iterator[Finding]:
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
        yield _judge(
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
    yield _judge(
        arrivals and arrivals[-1] - arrivals[0] > 0.5,
        f"streams from {url} arrive unbuffered",
        "FAIL",
        f"streams from {url} are buffered: tokens will arrive all at once",
        "set `proxy_buffering off` and `gzip off` in nginx, and switch off buffering in any CDN",
    )
    yield _judge(
        not opened,
        "/admin and /metrics are closed to the public",
        "warn",
        f"{' and '.join(opened)} can be reached at {url}",
        "close them as the nginx site in deploy/ does",
    )
