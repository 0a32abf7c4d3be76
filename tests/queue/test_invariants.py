"""Random histories against a model that only keeps lists."""

import random

import pytest

from tests.support.processes import leaks

SLOTS, RESERVED = 5, 1
LIMITS = {
    "ann": {},
    "bob": {"concurrent": 2, "queued": 4},
    "cai": {"concurrent": 1, "requests_per_minute": 5},
    "dee": {"tokens_per_day": 3000, "concurrent": 3},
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
        sizes = pick([1, 50]), pick([1, 100]), slots
        ticket, admission = self.queue.ask(user, *sizes, process, limits=LIMITS[user], lane=lane)
        if not admission.refused:
            self.queue.tickets[ticket].output = admission.output
            self.owner[ticket], self.admitted_at[ticket] = process, self.queue.now
            self.reserved[ticket] = (sizes[0] + admission.output * slots) * (lane == "main")

    def leave(self):
        if tickets := list(self.random.choice([self.queue.running] * 3 + [self.queue.tickets])):
            ticket, end = self.random.choice(tickets), self.random.choice(["done", "failed"])
            if end == "failed":
                del self.admitted_at[ticket]
            elif ticket in self.queue.running:
                self.paid[ticket[:3]] += self.reserved[ticket]
            self.queue.end(ticket, end, via=self.owner.pop(ticket))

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
            live = {ticket: 0 if ticket in self.queue.running else -1 for ticket in own}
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
            assert engine["used"] == sum(ticket.slots for ticket in here) <= SLOTS
            assert sum(ticket.slots for ticket in here if ticket.lane == "idle") <= SLOTS / 2
        room = any(self.up[name] and one["used"] <= 2 for name, one in pool["engines"].items())
        for user, limits in LIMITS.items():
            held = sum(ticket.slots for ticket in running if ticket.user == user)
            line = [ticket for ticket in waiting if ticket.user == user and ticket.lane == "main"]
            assert held <= limits.get("concurrent", 99)
            if line and room:  # nobody waits for a free slot without a cause
                assert held + line[0].slots > limits.get("concurrent", 99)
            self.check_meters(user, limits, held)

    def check_meters(self, user, limits, held):
        state = self.queue.queue.allowance(user, user, {"tokens_per_day": 10**9}, None)
        spent = self.paid[user] + sum(self.reserved[one] for one in self.owner if one[:3] == user)
        assert (state["running"], 10**9 - state["left"]["day"][1]) == (held, spent)
        assert spent <= limits.get("tokens_per_day", spent)
        times = [at for ticket, at in self.admitted_at.items() if ticket[:3] == user]
        recent = sum(self.queue.now - at < 60 for at in times)
        assert recent <= limits.get("requests_per_minute", recent)


@pytest.mark.parametrize("seed", range(8))
def test_slots_lines_and_meters_always_match_the_tickets(make_queue, shared_redis, seed):
    queue = make_queue(slots=SLOTS, reserved=RESERVED, engines=("one", "two"))
    history = History(queue, seed)
    steps = {"arrive": 45, "leave": 32, "tick": 14, "flip_engine": 4, "retry": 4, "crash": 1}
    for step in history.random.choices(list(steps), steps.values(), k=400):
        getattr(history, step)()
        history.check()
    assert len(queue.granted) > 60
    for ticket in list(queue.tickets):
        queue.end(ticket, "failed", via=history.owner[ticket])
    assert leaks(shared_redis.client, queue.prefix) == []
