"""The real scripts on a real Redis, with a clock that the test moves."""

import itertools
import secrets

import orjson

from llm_server.policy.catalog import EngineCard
from llm_server.store.core import Store, read_scripts
from llm_server.store.queue import Queue, Settlement, TicketSpec
from llm_server.store.registry import Registry

NOON = 20000 * 86400 + 43200
_CLOCK = "cjson.decode(redis.call('GET', prefix .. 'clock'))"


class ClockedQueue:
    def __init__(self, redis, slots=4, reserved=0, engines=("one",)):
        self.redis, self.prefix, self.now = redis, f"{secrets.token_hex(4)}:", NOON
        self.tickets, self.running, self.granted = {}, {}, []
        self._numbers, self._stores = itertools.count(), []
        self.queue = self.process()
        self.registry = Registry(self.queue)
        self.advance(0)
        for name in engines:
            self.publish(name, slots, reserved)

    def process(self):
        scripts = read_scripts().items()
        scripts = {name: text.replace("redis.call('TIME')", _CLOCK) for name, text in scripts}
        self._stores.append(Store(self.redis.url, self.prefix, scripts))
        return Queue(self._stores[-1], self._on_grant)

    def close(self):
        for store in self._stores:
            store.close()

    def publish(self, name, slots, reserved=0, up=True):
        self.registry.publish(EngineCard(name, name, "vllm", slots, reserved, "m", {"m": 1}, up=up))

    def advance(self, seconds):
        self.now += seconds
        clock = [int(self.now), round(self.now % 1 * 1e6)]
        self.redis.client.set(f"{self.prefix}clock", orjson.dumps(clock))

    def ask(self, user, prompt=10, output=20, slots=1, via=None, options=None, **fields):
        """The ticket's id and its admission."""
        identifier = f"{user}-{next(self._numbers):06}"
        fields = {"limits": {}, "key": user, **fields}
        sizes = {"prompt": prompt, "output": output, "sequences": slots, "slots": slots}
        ticket = TicketSpec(identifier, user, version=None, model="m", pool="m", **sizes, **fields)
        self.tickets[identifier] = ticket
        admission = (via or self.queue).admit(ticket, **{"max_size": 10**6, **(options or {})})
        if admission.refused:
            del self.tickets[identifier]
        return identifier, admission

    def add(self, user, count=1, **fields):
        return [self.ask(user, **fields)[0] for _ in range(count)]

    def end(self, identifier, end="done", completion=None, via=None):
        ticket, ran = self.tickets.pop(identifier), self.running.pop(identifier, None)
        settlement = Settlement(identifier, end)
        if ran and end in ("done", "aborted"):
            made = ticket.output * ticket.sequences if completion is None else completion
            settlement.prompt, settlement.completion = ticket.prompt, made
            settlement.charged = ticket.prompt + made if ticket.lane == "main" else 0
            settlement.service = ticket.prompt + 2 * made
        return (via or self.queue).settle(settlement, orjson.dumps({"id": identifier}))

    def serve(self, count):
        """Ends the oldest running ticket, `count` times; returns those tickets."""
        served = []
        for _ in range(count):
            served.append(self.tickets[next(iter(self.running))])
            self.end(served[-1].id)
        return served

    def _on_grant(self, identifier, grant):
        self.running[identifier] = grant.split()[1]
        self.granted.append(identifier)
