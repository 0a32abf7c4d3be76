"""Runs `doctor --load` on an installation, and says what its figures mean."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version

from llm_server.admin.operations import Admin
from llm_server.config.engine_settings import EngineSettings
from llm_server.config.settings import Config
from llm_server.diagnostics.checkup import running_engines
from llm_server.diagnostics.doctor import is_serving, local_url
from llm_server.diagnostics.load import (
    AGENT_HISTORY,
    SCRIPT_CONNECTIONS,
    SCRIPT_PROMPT,
    Measurement,
    Target,
    measure,
    new_text,
    read_history,
)
from llm_server.engines import KINDS
from llm_server.launch.children import LaunchError
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.model import generates
from llm_server.store.core import Store
from llm_server.store.ledger import Ledger
from llm_server.store.queue import Queue
from llm_server.store.registry import Registry

IDLE_SHARE = 0.05  # of the time, for each of the two measurements without the script
_NO_LIMIT = 10**12


@dataclass(frozen=True)
class LoadReport:
    """The four measurements, and the engine that they are of."""

    engine: str
    card: EngineCard
    direct_idle: Measurement
    direct: Measurement
    idle: Measurement
    ours: Measurement

    def table(self) -> str:
        """In Markdown, for a bug report."""
        rows = {
            "The engine directly, idle": self.direct_idle,
            "Through llm-server, idle": self.idle,
            "The engine directly, beside a script": self.direct,
            "Through llm-server, beside a script": self.ours,
        }
        lines = [
            self.engine,
            "",
            f"| {'':36} | chat: worst first token | tokens/s | agent: a turn | script: tokens/s |",
        ]
        lines.append(f"|{'-' * 38}|{'-' * 24}:|{'-' * 9}:|{'-' * 14}:|{'-' * 17}:|")
        for name, one in rows.items():
            work = f"{one.work:,.0f}" if "script" in name else ""
            chat = f"{one.first_token:21.2f} s | {one.speed:8.1f}"
            lines.append(f"| {name:36} | {chat} | {one.turn:11.1f} s | {work:>16} |")
        return "\n".join(lines)

    def advice(self) -> list[str]:
        idle, ours, said = self.idle, self.ours, []
        if errors := ours.errors + idle.errors + self.direct.errors:
            said.append(f"{len(errors)} requests failed, so the figures may be off: {errors[0]}")
        if self.card.pacer != "on":
            said.append("The pacer is not on. `llm-server doctor` tells why, and how to add it.")
        elif ours.first_token > 2 * idle.first_token + 0.5:
            said.append("Chat starts late beside a script. Please report this table.")
        if ours.turn > 4 * idle.turn + 2 and not self.card.ram_tokens:
            said.append("An agent's turns are slow beside a script. `ram_cache: auto` may help.")
        if idle.speed < 20:
            said.append("Chat is slow even alone. A smaller or quantized model would be faster.")
        elif self.card.pacer == "on" and ours.speed < 20:
            said.append(f"For faster chat, set `chat_speed: {min(idle.speed * 0.7, 30):.0f}`.")
        if self.card.pacer == "on" and ours.work < 0.7 * self.direct.work:
            lower = f"`chat_speed: {max(ours.speed * 0.6, 1):.0f}`"
            said.append(
                f"Scripts pay much for chat that never pauses. {lower} would give them more."
            )
        return said or ["Nothing needs to change."]


def members_are_active(store: Store) -> bool:
    """Now, or within the last minute."""
    state = Queue(store).snapshot(1)
    pools = state["pools"].values()
    was_used = bool(Ledger(store).counts().keys() & {"queue_wait_seconds\tsum"})
    recent = any(state["now"] - pool["granted_at"] < 60_000 for pool in pools)
    return bool(state["tickets"]) or (was_used and recent)


def run_load(
    store: Store, config: Config, seconds: float, on_progress: Callable[[float], None]
) -> LoadReport:
    card, settings = _choose_engine(store, config)
    half_context = (card.models[card.pool] or 2 * SCRIPT_PROMPT) // 2
    history = min(AGENT_HISTORY, half_context, (card.kv_tokens or 4 * SCRIPT_PROMPT) // 4)
    prompts = min(SCRIPT_PROMPT, half_context), new_text(history)
    short, long = seconds * IDLE_SHARE, seconds * (0.5 - IDLE_SHARE)
    key = settings.api_key or "none"
    direct = Target(settings.url, card.pool, key, key, key, *prompts)
    with ExitStack() as members:
        chat, script, agent = (
            members.enter_context(_passing_member(store, config)) for _ in range(3)
        )
        ours = Target(local_url(config.listen), card.pool, chat, script, agent, *prompts)
        for target in (direct, ours):
            read_history(target)
        idle = [measure(target, short, False, on_progress) for target in (direct, ours)]
        beside = measure(direct, long, True, on_progress)
        time.sleep(1)  # until the engine has dropped what was cut off
        read_history(ours)  # the script may have pushed it out of the cache
        through_us = measure(ours, long, True, on_progress)
    described = f"{_describe(card, settings)}, an agent's history of {history:,} tokens"
    return LoadReport(described, card, idle[0], beside, idle[1], through_us)


def _choose_engine(store: Store, config: Config) -> tuple[EngineCard, EngineSettings]:
    """The default model's, if that is served from this host."""
    if not is_serving(config.listen):
        raise LaunchError("--load needs a running `llm-server serve`.")
    engines, cards = running_engines(config), Registry(Queue(store)).read()[0]
    paid = {model.fallback for model in config.models.values()}
    usable = [one for one in cards if one.name in engines and one.serving and generates(one.task)]
    usable = [one for one in usable if one.launch or paid.isdisjoint(one.models)]
    if not usable:
        raise LaunchError("--load needs an engine in this config that is up and writes text.")
    order = list(engines)
    card = min(
        usable, key=lambda one: (config.default_model not in one.models, order.index(one.name))
    )
    return card, engines[card.name]


@contextmanager
def _passing_member(store: Store, config: Config) -> Iterator[str]:
    """The key of a user who exists only for this test, and whom no limit holds back."""
    admin, user = Admin(store, config), {"user": f"doctor {secrets.token_hex(3)}"}
    tier = min(config.tiers, key=lambda name: config.tiers[name].models is not None)
    made = admin.perform("keys/create", user | {"tier": tier, "expires": "1h"}, "doctor")
    try:
        limits = config.tiers[tier].numbers
        raised = {name: _NO_LIMIT for name, value in limits.items() if value < _NO_LIMIT}
        if raised:
            admin.perform("users/boost", user | {"limits": raised, "until": "1h"}, "doctor")
        yield made["key"]
    finally:
        admin.perform("users/delete", user, "doctor")


def _describe(card: EngineCard, settings: EngineSettings) -> str:
    told = KINDS[settings.protocol](settings).request("GET", "/version")
    engine = f"vLLM {told.json().get('version')}" if told.ok and card.kind == "vllm" else card.kind
    return (
        f"llm-server {version('llm-server')}, {engine}, {card.pool}; pacer {card.pacer_status}, "
        f"{card.kv_tokens or 0:,} tokens of cache and {card.ram_tokens or 0:,} in RAM, "
        f"{card.slots} slots, "
        f"chat_speed {settings.chat_speed or 'not set'}; {SCRIPT_CONNECTIONS} connections"
    )
