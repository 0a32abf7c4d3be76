"""Random histories against a model that only keeps lists."""

import random

import pytest

from llm_server.policy.prompt_size import prefix_hashes
from tests.support.processes import leaks

SLOTS, RESERVED, CACHE = 5, 1, 24_000
LIMITS = {
    "ann": {},
    "bob": {"concurrent": 2, "queued": 4},
    "cai": {"concurrent": 1, "requests_per_minute": 5},
    "dee": {"tokens_per_day": 90_000, "concurrent": 3},
}


class History:
    def __init__(self, queue, seed):
        self.queue, self.random = queue, random.Random(seed)
        self.processes = [queue.queue, queue.process()]
        self.owner, self.admitted_at, self.paid = {}, {}, dict.fromkeys(LIMITS, 0)
        self.reserved, self.virtual_time, self.up = {}, 0, {"one": True, "two": True}

    def arrive(self):
        user, pick = self.random.choice(list(LIMITS)), self.random.choice
        slots = min(pick([1, 1, 1, 2]), LIMITS[user].get("concurrent", 2))
        process, lane = pick(self.processes), pick(["main"] * 5 + ["idle"])
        prompt, parts = pick([1, 50, 900, 5000, 5200, 11_000]), pick([1, 1, 1, 3])
        fields = {"limits": LIMITS[user], "lane": lane, "parts": parts, "exact_size": True}
        fields["prefix_hashes"] = (
            prefix_hashes(b"x" * 4 * prompt, user.encode()) if parts == 1 else None
        )
        if self.random.random() < 0.3:
            fields |= self.queue.person(f"{user} {pick(range(2))}", concurrent=2)
        ticket, admission = self.queue.ask(user, prompt, pick([1, 100]), slots, process, **fields)
        if not admission.refused:
            self.owner[ticket], self.admitted_at[ticket] = process, self.queue.now
            self.reserved[ticket] = (prompt + admission.output * slots) * parts * (lane == "main")

    def leave(self):
        if tickets := list(self.random.choice([self.queue.running] * 3 + [self.queue.tickets])):
            ticket, end = self.random.choice(tickets), self.random.choice(["done", "failed"])
            if end == "failed":
                del self.admitted_at[ticket]
            elif ticket in self.queue.running:
                self.paid[ticket[:3]] += self.reserved[ticket]
            self.queue.end(ticket, end, via=self.owner.pop(ticket))

    def read_a_prompt(self):
        if self.queue.running:
            ticket = self.random.choice(list(self.queue.running))
            self.queue.first_token(ticket, via=self.owner[ticket])

    def end_a_batch(self):
        for ticket in list(self.queue.running)[:1]:
            if rest := self.queue.tickets[ticket].parts - self.queue.grants[ticket].parts:
                self.queue.next_slice(ticket, rest, 100, via=self.owner[ticket])

    def flip_engine(self):
        name = self.random.choice(list(self.up))
        self.up[name] = self.random.random() < 0.8
        self.queue.publish(name, SLOTS, RESERVED, self.up[name])

    def retry(self):
        if self.queue.running:
            ticket = self.queue.tickets[self.random.choice(list(self.queue.running))]
            del self.queue.running[ticket.id]
            ticket.attempt += 1
            self.owner[ticket.id].requeue(ticket.id, ticket.attempt)

    def crash(self):
        for ticket in [one for one, owner in self.owner.items() if owner is self.processes[1]]:
            del self.owner[ticket], self.queue.tickets[ticket], self.admitted_at[ticket]
            self.queue.running.pop(ticket, None)
        self.processes[1] = self.queue.process()
        for _ in range(9):
            self.tick()

    def tick(self):
        self.queue.advance(1)
        self.beat()

    def beat(self):
        """No process listens here, so each grant to another one is a lost message."""
        for process in self.processes * 2:
            own = [ticket for ticket, owner in self.owner.items() if owner is process]
            live = {ticket: 0 if ticket in self.queue.running else None for ticket in own}
            assert process.heartbeat(live)[0] == []

    def check(self):
        self.beat()
        queue, snapshot = self.queue, self.queue.queue.snapshot(10_000)
        pool, running = snapshot["pools"]["m"], [queue.tickets[one] for one in queue.running]
        waiting = [ticket for ticket in queue.tickets.values() if ticket.id not in queue.running]
        engines = {name: one.get("engine") for name, one in snapshot["tickets"].items()}
        assert engines == {ticket: queue.running.get(ticket) for ticket in queue.tickets}
        assert pool["waiting"] == len(waiting)
        assert pool["virtual_time"]["main"] >= self.virtual_time
        self.virtual_time = pool["virtual_time"]["main"]
        for name, engine in pool["engines"].items():
            here = [ticket for ticket in running if queue.running[ticket.id] == name]
            assert engine["used"] == self.taken(here) <= SLOTS
            assert self.taken(here, "idle") <= SLOTS / 2
            self.check_resources(engine, [snapshot["tickets"][ticket.id] for ticket in here])
        up = [engine for name, engine in pool["engines"].items() if self.up[name]]
        for user, limits in LIMITS.items():
            own, cap = [one for one in running if one.user == user], limits.get("concurrent", 99)
            line = [ticket for ticket in waiting if ticket.user == user and ticket.lane == "main"]
            assert max(self.taken(own, "main"), self.taken(own, "idle")) <= cap
            if line and any(map(self.has_room, up)):  # nobody waits without a cause
                oldest = min(line, key=lambda one: snapshot["tickets"][one.id]["sequence"])
                same = [one for one in own if one.person and one.person == oldest.person]
                is_held = self.taken(same, "main") + oldest.width > 2
                assert is_held or self.taken(own, "main") + max(one.width for one in line) > cap
            self.check_meters(user, limits, self.taken(own))

    def taken(self, tickets, lane=None):
        chosen = (ticket for ticket in tickets if lane in (None, ticket.lane))
        return sum(ticket.width * self.queue.grants[ticket.id].parts for ticket in chosen)

    def has_room(self, engine):
        """For any ticket. An engine that is scheduled by memory must at least not stand idle."""
        if "kv_tokens" not in engine:
            return engine["used"] <= 2
        return engine["used"] == 0

    def check_resources(self, engine, records):
        assert engine["memory"] == sum(record.get("memory", 0) for record in records) <= CACHE
        for kind in ("long_readers", "short_readers"):
            lanes = [one["readers"] for one in records if one.get("reader_kind") == kind]
            assert engine[kind] == sum(lanes) <= 4
        if "kv_tokens" in engine:
            assert engine["large"] == sum(not record.get("is_short") for record in records)
            assert engine["turn_memory"] == sum(
                one["memory"] for one in records if "returns" in one
            )
            assert all(one["memory"] >= one["size"] * one["slice"] for one in records)

    def check_meters(self, user, limits, slots):
        state = self.queue.queue.allowance(user, user, {"tokens_per_day": 10**9}, None)
        spent = self.paid[user] + sum(self.reserved[one] for one in self.owner if one[:3] == user)
        assert (state["running"], 10**9 - state["left"]["day"][1]) == (slots, spent)
        assert spent <= limits.get("tokens_per_day", spent)
        times = [at for ticket, at in self.admitted_at.items() if ticket[:3] == user]
        recent = sum(self.queue.now - at < 60 for at in times)
        assert recent <= limits.get("requests_per_minute", recent)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("cache", [None, CACHE])
def test_resources_lines_and_meters_always_match_the_tickets(make_queue, shared_redis, seed, cache):
    queue = make_queue(slots=SLOTS, reserved=RESERVED, engines=("one", "two"), kv_tokens=cache)
    history = History(queue, seed)
    steps = {"arrive": 45, "leave": 32, "tick": 14, "flip_engine": 4, "retry": 4, "crash": 1}
    steps |= {"read_a_prompt": 15, "end_a_batch": 8}
    for step in history.random.choices(list(steps), steps.values(), k=400):
        getattr(history, step)()
        history.check()
    assert len(queue.granted) > 60
    for ticket in list(queue.tickets):
        queue.end(ticket, "failed", via=history.owner[ticket])
    assert leaks(shared_redis.client, queue.prefix) == []
