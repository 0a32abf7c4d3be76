"""Members and a plain model of an engine around the real scripts, in steps of a quarter second."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from llm_server.policy.costs import Prices
from llm_server.policy.prompt_size import prefix_hashes

TICK = 0.25
READING_RATE, TOKEN_RATE = 8000, 40  # tokens a second: of all prompts together, and of each reply
HEAVY_SHARE = 0.25  # of the reading, as the pacer gives it
PRICES = Prices(read=1 / READING_RATE, pair=0, write=2 / READING_RATE, context=0)


def service(prompt, output):
    return PRICES.seconds(prompt, 0, output)


@dataclass
class Member:
    """Keeps `connections` requests open, with `pause` seconds after each."""

    user: str
    prompt: int
    output: int
    connections: int = 1
    pause: float = 0
    fields: dict = field(default_factory=dict)
    new_person_each_time: bool = False
    continues: bool = False  # each connection is one conversation
    requests: float = float("inf")


@dataclass
class Call:
    member: Member
    connection: int
    sent: float
    started: float | None = None
    unread: float = 0
    made: float = 0
    told: bool = False  # of its first token


class Model:
    """`faults` is the chance of each kind of fault in a second."""

    def __init__(self, queue, members, chance, faults=0.0):
        self.queue, self.chance, self.faults, self.now = queue, chance, faults, 0.0
        queue.publish_again(prices=PRICES)
        self.calls, self.waits, self.replies = {}, defaultdict(list), Counter()
        self.service, self.slot_time = [], []  # for each second, by user
        self.on_admission = self.on_heartbeat = lambda *_: None
        self._people = itertools.count()
        self._due = [
            (chance.uniform(0, member.pause or 1), member, connection)
            for member in members
            for connection in range(member.connections)
        ]

    def run(self, seconds):
        for _ in range(seconds):
            self.service.append(Counter())
            self.slot_time.append(Counter())
            for _ in range(round(1 / TICK)):
                self.now += TICK
                self.queue.advance(TICK)
                self._work()
                self._send()
            self._cause_faults()
            self._heartbeat()
        return self

    def send_one(self, member, limit, width):
        """Once, with an output limit that its reply does not reach."""
        name, _ = self.queue.ask(member.user, member.prompt, limit, width)
        self.calls[name], member.requests = Call(member, 0, self.now), 0

    def longest_wait(self, user):
        """A request that still waits counts with its wait so far."""
        calls = [call for call in self.calls.values() if call.member.user == user]
        return max(self.waits[user] + [self.now - one.sent for one in calls if one.started is None])

    def _send(self):
        due = [one for one in self._due if one[0] <= self.now]
        self._due = [one for one in self._due if one[0] > self.now]
        for _, member, connection in due:
            fields = dict(member.fields, exact_size=True)
            if member.new_person_each_time:
                fields |= self.queue.person(next(self._people))
            if member.continues:
                fields["prefix_hashes"] = prefix_hashes(
                    b"x" * member.prompt, f"{member.user}{connection}".encode()
                )
            name, admission = self.queue.ask(member.user, member.prompt, member.output, **fields)
            assert not admission.refused
            member.requests -= 1
            self.calls[name] = Call(member, connection, self.now)
            self.on_admission(name)

    def _work(self):
        running, reading = self.queue.running, [[], [], []]
        for name, call in self.calls.items():
            if name not in running:
                call.started = None
            elif call.started is None:
                self.waits[call.member.user].append(self.now - TICK - call.sent)
                call.started, call.made, call.told = self.now, 0, False
                call.unread = call.member.prompt - self.queue.grants[name].cached
        for name in running:
            self.slot_time[-1][self.calls[name].member.user] += (
                TICK * self.queue.tickets[name].width
            )
            if self.calls[name].unread > 0:
                reading[self.queue.grants[name].priority or 0].append(self.calls[name])
        replying = [name for name in running if self.calls[name].unread <= 0]
        left = self._read(reading[0], READING_RATE * TICK * (1 - HEAVY_SHARE))
        self._read(reading[1] + reading[0] + reading[2], left + READING_RATE * TICK * HEAVY_SHARE)
        for name in replying:
            self._reply(name, self.calls[name])

    def _read(self, calls, budget):
        for call in calls:
            tokens = min(call.unread, budget)
            call.unread, budget = call.unread - tokens, budget - tokens
            self.service[-1][call.member.user] += service(tokens, 0)
        return budget

    def _reply(self, name, call):
        member, queue = call.member, self.queue
        is_lost = self.chance.random() < self.faults
        if not call.told and queue.grants[name].reports_first_token and not is_lost:
            queue.first_token(name)
        tokens = min(TOKEN_RATE * TICK, member.output - call.made)
        call.made, call.told = call.made + tokens, True
        self.service[-1][member.user] += service(0, tokens * queue.tickets[name].width)
        if call.made >= member.output:
            self.replies[member.user] += 1
            made = member.output * queue.tickets[name].width
            self._end(name, "done", completion=made, cached=queue.grants[name].cached)

    def _end(self, name, end, **counts):
        call = self.calls.pop(name)
        self.queue.end(name, end, **counts)
        if call.member.requests > 0:
            pause = self.chance.uniform(0.5, 1.5) * call.member.pause
            self._due.append((self.now + pause, call.member, call.connection))

    def _cause_faults(self):
        queue = self.queue
        if queue.running and self.chance.random() < self.faults:  # the engine fails a request
            ticket = queue.tickets[self.chance.choice(list(queue.running))]
            del queue.running[ticket.id]
            ticket.attempt += 1
            self.calls[ticket.id].started, self.calls[ticket.id].sent = None, self.now
            queue.queue.requeue(ticket.id, ticket.attempt)
        if self.calls and self.chance.random() < self.faults:  # a client leaves
            name = self.chance.choice(list(self.calls))
            self._end(name, "aborted", completion=int(self.calls[name].made))

    def _heartbeat(self):
        made = {name: int(self.calls[name].made) for name in self.queue.running}
        self.queue.queue.heartbeat(dict.fromkeys(self.calls) | made)
        self.on_heartbeat()
