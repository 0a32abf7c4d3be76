"""Looks for trouble, and tells the operator's webhooks.

Every host looks. A set in Redis holds what has been told, and whoever changes it sends the message.
"""

import os
import re
import shutil
import socket
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from llm_server.config.settings import MIB, Config
from llm_server.config.source import ConfigSource
from llm_server.policy.engine_card import EngineCard
from llm_server.runtime.folding import Trouble
from llm_server.runtime.webhooks import Alert, post_in_background
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.core import Store
from llm_server.store.health import check_writable
from llm_server.store.queue import Queue
from llm_server.store.registry import Registry
from llm_server.store.scopes import budget_scope

LOOK_SECONDS = 1.0
PATIENCE_SECONDS = 4.0  # anything shorter is a blip, such as a restart of Redis
SENDER_SECONDS = 15
SAMPLED_TICKETS = 200
BUDGET_ALERT = 0.8  # of a month's budget


@dataclass(frozen=True)
class Condition:
    """How one thing is now, in words for the operator."""

    event: str
    subject: str
    bad: bool
    text: str
    patience: float = PATIENCE_SECONDS


class AlertWatch:
    """Checks this host, Redis and the engines for problems, and sends alerts about them."""

    def __init__(self, store: Store, source: ConfigSource) -> None:
        self._store = store
        self._queue = Queue(store)
        self._source = source
        self._host = socket.gethostname()
        self._troubles: defaultdict[str, Trouble] = defaultdict(Trouble)
        self.told_alone: set[str] = set()  # while Redis could not say whose turn it was
        self._sends_alone = True
        self._looked_at = 0.0

    def look(self, config: Config) -> None:
        if not config.alerts.webhooks or time.monotonic() - self._looked_at < LOOK_SECONDS:
            return
        now = self._looked_at = time.monotonic()
        for condition in [*self._on_this_host(config), *self._in_the_store(config)]:
            key = f"{condition.event} {condition.subject}"
            repeats = self._troubles[key].note(condition.bad, now, condition.patience)
            if repeats is not None and self._is_ours_to_tell(key, condition, repeats):
                text = condition.text + (f" It came and went {repeats} more times." * (repeats > 0))
                status = "firing" if condition.bad else "resolved"
                alert = Alert(config.site.name, condition.event, status, text)
                post_in_background(config.alerts.webhooks, alert)

    def _is_ours_to_tell(self, key: str, condition: Condition, repeats: int) -> bool:
        if key in self.told_alone:
            self.told_alone -= set() if condition.bad else {key}
            return not condition.bad
        with suppress(StoreUnavailableError):
            if condition.event != "redis":
                command = "SADD" if condition.bad else "SREM"
                if self._store.call(command, f"{self._store.prefix}alerts", key):
                    return True
            if not condition.bad:
                return repeats > 0 and self._sends_alone
            if condition.event != "redis":
                return False
        tells = condition.bad and (self._sends_alone or condition.event != "redis")
        if tells:
            self.told_alone.add(key)
        return tells

    def _on_this_host(self, config: Config) -> Iterator[Condition]:
        where = f"{self._host} {self._source.path}"
        if refusal := self._source.refusal:
            # Only the line: the cause may quote a secret of the file.
            line = "".join(f", at line {one}" for one in re.findall(r":(\d+): ", refusal)[:1])
            text = f"An edit of the config on {self._host} was refused{line}; the old one stays."
            yield Condition("config", where, True, f"{text} Run `llm-server config check`.", 0)
        else:
            yield Condition("config", where, False, f"The config on {self._host} is applied.", 0)
        with suppress(OSError):
            free = shutil.disk_usage(config.data_dir).free
            low = free < config.alerts.min_free_disk_bytes
            text = f"The disk of {config.data_dir} on {self._host} has {free // MIB:,} MiB free."
            text += " When it is full, all requests fail." * low
            yield Condition("disk", f"{self._host} {config.data_dir}", low, text)

    def _in_the_store(self, config: Config) -> list[Condition]:
        try:
            check_writable(self._store)
            sender = f"{self._host} {os.getpid()}"  # the same after a reload
            lock = {"name": "alerts:sender", "token": sender, "step": "take"}
            taken = self._store.run("lock", lock | {"milliseconds": SENDER_SECONDS * 1000})
            self._sends_alone = taken["owned"]
            cards = Registry(self._queue).read()[0]
            told = self._store.call("SMEMBERS", f"{self._store.prefix}alerts")
            waits = self._waits(config.alerts.long_wait_seconds, cards)
            budgets = list(self._budgets(config))
        except StoreUnavailableError as error:
            text = f"Redis fails, so new requests are refused: {error.cause}"
            return [Condition("redis", "", True, text)]
        watched = [card for card in cards if not card.optional]
        engines = [*_engines(watched), *_removed_engines(map(bytes.decode, told), watched)]
        engines += [*_ram_caches(cards), *_gpu_memory(cards)]
        return [Condition("redis", "", False, "Redis works again."), *engines, waits, *budgets]

    def _budgets(self, config: Config) -> Iterator[Condition]:
        for name, model in config.models.items():
            if budget := model.budget_per_month:
                scope = budget_scope(name, model)
                state = self._queue.allowance(scope.id, "", {}, None, [scope])
                limit, left, _ = state["left"]["money"]
                spent = 1 - left / limit
                text = f"{spent:.0%} of this month's budget of {budget:g} for {name} is spent."
                yield Condition("budget", name, spent >= BUDGET_ALERT, text, 0)

    def _waits(self, limit: float, cards: list[EngineCard]) -> Condition:
        snapshot = self._queue.snapshot(SAMPLED_TICKETS)
        serving = {card.pool for card in cards if card.serving}
        waits = [
            ((snapshot["now"] - ticket["admitted"]) / 1000, ticket["model"])
            for ticket in snapshot["tickets"].values()
            if ticket["pool"] in serving
            and ticket["lane"] == "main"
            and not ticket.keys() & {"engine", "earlier"}
            and ticket.get("waited_for") != "own_limit"
        ]
        seconds, model = max(waits, default=(0, ""))
        if seconds <= limit:
            return Condition("waits", "", False, "Waits are short again.", limit)
        text = f"A request for {model} has waited {seconds:.0f} s. See `llm-server queue`."
        return Condition("waits", "", True, text, 0)


def _removed_engines(told: Iterable[str], cards: list[EngineCard]) -> Iterator[Condition]:
    for event, _, name in (key.partition(" ") for key in told):
        if event == "engine" and all(card.name != name for card in cards):
            text = f"The engine {name} was removed, or made optional."
            yield Condition("engine", name, False, text)


def _engines(cards: list[EngineCard]) -> Iterator[Condition]:
    """An engine that the operator holds, or that its supervisor stops or loads, is not trouble."""
    for name, group in groupby(sorted(cards, key=lambda card: card.name), lambda card: card.name):
        own = [card for card in group if not card.absence]
        own = [card for card in own if card.workers] or own
        crashes = [card.launch.failure for card in own if card.launch and card.launch.crashed]
        if crashes:
            yield Condition("engine", name, True, f"The engine {name} is down. {crashes[0]}", 0)
        elif any(not (card.up or card.coming or card.stopping) or not card.workers for card in own):
            why = "It does not answer." if own[0].workers else "It has no worker."
            yield Condition("engine", name, True, f"The engine {name} is down. {why}")
        elif any(card.serving for card in own):
            yield Condition("engine", name, False, f"The engine {name} is up again.")


def _ram_caches(cards: list[EngineCard]) -> Iterator[Condition]:
    for card in cards:
        if card.launch and card.serving:
            name, failure = f"The engine {card.name}", card.ram_failure
            trouble = f"{name} runs without its cache in RAM, so agents are slower. {failure}"
            text = trouble if failure else f"{name} has no trouble with its cache in RAM now."
            yield Condition("ram_cache", card.name, bool(failure), text, 0)


def _gpu_memory(cards: list[EngineCard]) -> Iterator[Condition]:
    for card in cards:
        if card.launch and card.serving:
            name, cause = f"The engine {card.name}", card.launch.short_of_memory
            trouble = f"{name} has less cache than planned, and perhaps a shorter context. {cause}"
            text = trouble if cause else f"{name} has all of its GPU memory now."
            yield Condition("gpu_memory", card.name, bool(cause), text, 0)
