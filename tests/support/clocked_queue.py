"""The real scripts on a real Redis, with a clock that the test moves."""

import itertools
import secrets

import orjson

from llm_server.policy.engine_card import EngineCard
from llm_server.protocol.events import Usage
from llm_server.scheduling.billing import EngineCall, bill
from llm_server.store.core import Store
from llm_server.store.queue import Grant, NextSlice, Queue, Scope, Settlement, TicketSpec
from llm_server.store.registry import Registry

NOON = 20000 * 86400 + 43200


class ClockedQueue:
    def __init__(self, redis, slots=4, reserved=0, engines=("one",), **capacity):
        self.redis, self.prefix, self.now = redis, f"{secrets.token_hex(4)}:", NOON
        self.tickets, self.running, self.grants, self.granted = {}, {}, {}, []
        self.capacity, self.wake_in = capacity, None
        self._numbers, self.stores = itertools.count(), []
        self.queue = self.process()
        self.registry = Registry(self.queue)
        self.advance(0)
        for name in engines:
            self.publish(name, slots, reserved)

    def process(self, scripts=None):
        self.stores.append(Store(self.redis.url, self.prefix, scripts, f"{self.prefix}clock"))
        return Queue(self.stores[-1], self._on_grant, self._on_wake, self._on_stop)

    def close(self):
        for store in self.stores:
            store.close()

    def publish(self, name, slots, reserved=0, up=True):
        card = EngineCard(
            name, name, "vllm", slots, reserved, "m", {"m": 1}, up=up, **self.capacity
        )
        self.registry.publish(card)

    def publish_again(self, **changes):
        self.capacity |= changes
        for card in self.registry.read()[0]:
            self.publish(card.id, card.slots, card.reserved, card.up)

    def advance(self, seconds):
        self.now += seconds
        clock = [int(self.now), round(self.now % 1 * 1e6)]
        self.redis.client.set(f"{self.prefix}clock", orjson.dumps(clock))

    def ask(self, user, prompt=10, output=20, width=1, via=None, options=None, **fields):
        """The ticket's id and its admission."""
        identifier, parts = f"{user}-{next(self._numbers):06}", fields.get("parts", 1)
        sizes = {"prompt": prompt * parts, "size": prompt, "output": output, "width": width}
        fields = {"limits": {}, "key": user, "sequences": width * parts, **sizes, **fields}
        ticket = TicketSpec(identifier, user, version=None, model="m", pool="m", **fields)
        self.tickets[identifier] = ticket
        options = {"max_size": 10**6, "cached_weight": 0.1, **(options or {})}
        admission = (via or self.queue).admit(ticket, **options)
        if admission.refused:
            del self.tickets[identifier]
        else:
            ticket.lane, ticket.output = admission.lane, admission.output
        return identifier, admission

    def person(self, name, **limits):
        """The fields of a ticket that a front end sends for this person."""
        scope = Scope(f"person:{name}", "person", limits)
        return {"scopes": [scope], "person": scope.id}

    def beat(self, via=None):
        """A heartbeat of the process that has all tickets."""
        live = {name: 0 if name in self.running else None for name in self.tickets}
        return (via or self.queue).heartbeat(live)

    def add(self, user, count=1, **fields):
        return [self.ask(user, **fields)[0] for _ in range(count)]

    def first_token(self, identifier, prompt=None, via=None):
        ticket = self.tickets[identifier]
        arguments = {"id": identifier, "attempt": ticket.attempt, "prompt": prompt or ticket.size}
        (via or self.queue).run("first_token", arguments)

    def next_slice(self, identifier, parts, prompt, completion=0, via=None):
        """`prompt` and `completion` are the tokens of all its batches so far."""
        ticket, counts = (
            self.tickets[identifier],
            Settlement(identifier, "done", prompt, completion),
        )
        ticket.attempt, ticket.parts = ticket.attempt + 1, parts
        del self.running[identifier]
        (via or self.queue).requeue(
            identifier, ticket.attempt, NextSlice(counts, parts, ticket.size)
        )

    def end(self, identifier, end="done", completion=None, via=None, prompt=None, cached=None):
        ticket, ran = self.tickets.pop(identifier), self.running.pop(identifier, None)
        made = ticket.output * ticket.sequences if completion is None else completion
        usage = Usage(
            prompt or ticket.prompt, made, cached or 0, cached_is_known=cached is not None
        )
        calls = [EngineCall(usage)] if ran and end in ("done", "aborted") else []
        settlement = bill(ticket, end, calls, 0.1)
        receipt = {"id": identifier, "time": int(self.now), "outcome": end}
        return (via or self.queue).settle(settlement, orjson.dumps(receipt))

    def serve(self, count):
        """Ends the oldest running ticket, `count` times; returns those tickets."""
        served = []
        for _ in range(count):
            served.append(self.tickets[next(iter(self.running))])
            self.end(served[-1].id)
        return served

    @property
    def pool(self):
        return self.queue.snapshot()["pools"]["m"]

    def record(self, identifier):
        return self.queue.snapshot(10_000)["tickets"][identifier]

    def _on_grant(self, identifier, text):
        self.grants[identifier] = grant = Grant.parse(text)
        self.running[identifier] = grant.engine
        self.granted.append(identifier)

    def _on_stop(self, identifier, attempt):
        self.tickets[identifier].attempt = attempt
        del self.running[identifier]

    def _on_wake(self, seconds):
        self.wake_in = seconds
