"""The six guarantees at the top of docs/fairness.md, under random members and faults."""

import random
from collections import Counter

import pytest

from tests.support.queue_model import Member, Model, service

SECONDS, WINDOW = 180, 120
ENGINES = {
    "by slots": {"slots": 8, "reserved": 1},
    "small cache": {"slots": 34, "reserved": 4, "kv_tokens": 35_000},
    "small cache, paced": {"slots": 34, "reserved": 4, "kv_tokens": 35_000, "pacer": "on"},
    "large cache, paced": {"slots": 64, "reserved": 8, "kv_tokens": 120_000, "pacer": "on"},
}
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]


def people(count, pause=12):
    return [Member(f"person{number}", 300, 80, pause=pause) for number in range(count)]


def random_members(chance):
    """Those with a backlog, and the others."""
    pick = chance.choice
    backlogs = [
        Member(
            f"script{number}",
            pick([200, 1500, 3000, 8000]),
            pick([40, 120, 400]),
            connections=40,
            fields={"weight": pick([1, 1, 2, 3]), "width": pick([1, 1, 1, 2])},
        )
        for number in range(pick([1, 2, 3]))
    ]
    others = [
        people(14, pause=0),
        [Member("webui", pick([300, 3000]), 80, 24, new_person_each_time=True)],
        [Member("capped", 300, 80, 20, fields={"limits": {"concurrent": 1}})],
        [Member(f"agent{number}", 9000, 120, 2, 1, continues=True) for number in range(2)],
        [Member("large", 24_000, 200, pause=40)],
        [Member("flex", 1000, 400, 10, fields={"lane": "idle", "stoppable": True})],
    ]
    return backlogs, people(3) + [one for kind in chance.sample(others, 3) for one in kind]


class Checks:
    """What must hold after each admission, and after each heartbeat."""

    def __init__(self, model, engine):
        self.model, self.queue, self.engine = model, model.queue, engine
        self.chats_checked = 0
        model.on_admission, model.on_heartbeat = self.chat_starts_at_once, self.after_heartbeat

    def running(self, lane):
        return [name for name in self.queue.running if self.queue.tickets[name].lane == lane]

    def chat_starts_at_once(self, name):
        """Guarantee 2: a person waits only if other light work has taken the reserve."""
        records = self.queue.queue.snapshot(10_000)["tickets"] if name.startswith("person") else {}
        tickets = self.queue.tickets
        if records.get(name, {}).get("light"):
            others = [tickets[one] for one in records.keys() - {name} if "is_short" in records[one]]
            memory = sum(one.prompt + 256 for one in [*others, tickets[name]])
            if len(others) < self.engine["reserved"] and memory <= 35_000 / 8:
                self.chats_checked += 1
                assert name in self.queue.running

    def after_heartbeat(self):
        tickets, running = self.queue.tickets.values(), self.queue.running
        may_start = [one for one in tickets if one.id not in running and not one.limits]
        assert running or not may_start  # guarantee 4
        if any(one.lane == "main" for one in may_start):  # guarantee 5
            assert self.running("main")
            if self.running("idle") and not self.engine.get("pacer"):
                assert self.queue.pool["shortage"] == "prompt_lane" or self.queue.pool["evicted"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("engine", ENGINES)
def test_the_guarantees_hold_for_random_members_and_faults(make_queue, engine, seed):
    chance = random.Random(f"{engine} {seed}")
    backlogs, others = random_members(chance)
    model = Model(make_queue(**ENGINES[engine]), backlogs + others, chance, faults=0.05)
    Checks(model, ENGINES[engine])
    model.run(SECONDS)
    weights = {one.user: one.fields.get("weight", 1) for one in backlogs + others}
    for start in range(0, SECONDS - WINDOW + 1, 10):  # guarantee 1
        served = sum(model.service[start : start + WINDOW], Counter())
        slot_time = sum(model.slot_time[start : start + WINDOW], Counter())
        for member in backlogs:
            share = weights[member.user] / sum(weights[user] for user in weights if user != "flex")
            one_request = service(member.prompt, member.output * member.fields["width"])
            had_service = served[member.user] >= served.total() * share / 2 - one_request
            # Without a pacer, the time for which a request holds its slots is service too.
            had_slots = slot_time[member.user] >= ENGINES[engine]["slots"] * WINDOW * share / 2
            assert had_service or (had_slots and "pacer" not in ENGINES[engine]), served
    for member in others:  # guarantee 3, for those who do not queue behind themselves
        # It counts from when they are first in fair order. After a large request, that is once the
        # others have had as much.
        each_a_second = served.total() / WINDOW / sum(weights.values())
        patience = max(90, 30 + service(member.prompt, member.output) / each_a_second / 2)
        assert member.connections > 1 or model.longest_wait(member.user) < patience, member


@pytest.mark.parametrize("engine", ENGINES)
def test_people_start_at_once_beside_any_backlog(make_queue, engine):
    chance = random.Random(engine)
    members = [*people(3), Member("large", 24_000, 200, pause=10), *random_members(chance)[0]]
    model = Model(make_queue(**ENGINES[engine]), members, chance, faults=0.05)
    checks = Checks(model, ENGINES[engine])
    model.run(WINDOW)
    assert checks.chats_checked > 10


@pytest.mark.parametrize("engine", ["small cache", "small cache, paced"])
@pytest.mark.parametrize(("prompt", "width"), [(24_000, 1), (100, 8)])
def test_a_large_request_starts_soon_and_the_others_go_on(make_queue, engine, prompt, width):
    scripts = [Member(f"script{number}", 1000, 200, 8) for number in range(2)]
    model = Model(make_queue(**ENGINES[engine]), people(3, pause=2) + scripts, random.Random(1))
    model.run(30)
    model.send_one(Member("newcomer", prompt, 300), 30_000, width)
    model.run(30)
    assert model.replies["newcomer"] == 1 and model.longest_wait("newcomer") < 10
    for start in range(30, 55):
        assert any(
            "script0" in second or "script1" in second for second in model.service[start:][:5]
        )


def test_people_who_chat_back_to_back_leave_a_script_its_share(make_queue):
    members = [*people(14, pause=0), Member("script", 300, 80, 16)]
    model = Model(make_queue(slots=8, reserved=1, kv_tokens=100_000), members, random.Random(1))
    assert model.run(WINDOW).replies["script"] >= 0.9 * model.replies.total() / 15


@pytest.mark.parametrize("engine", ENGINES)
def test_a_front_end_that_names_a_new_person_each_time_has_one_users_share(make_queue, engine):
    members = [Member("webui", 300, 80, 80, new_person_each_time=True), Member("ann", 300, 80, 80)]
    model = Model(make_queue(**ENGINES[engine]), members, random.Random(1)).run(60)
    assert model.replies["ann"] >= 0.35 * model.replies.total()


@pytest.mark.parametrize("engine", ENGINES)
def test_the_idle_lane_fills_an_engine_and_gives_way_within_a_heartbeat(make_queue, engine):
    size, flex = ENGINES[engine], {"lane": "idle", "stoppable": True}
    members = [Member("flex", 100, 400, 80, fields=flex), Member("script", 17_000, 40, pause=15)]
    model = Model(make_queue(**size), members, random.Random(1))
    checks, most = Checks(model, size), 0
    for _ in range(60):
        most = max(most, len(model.run(1) and checks.running("idle")))
    assert most == size["slots"] - size["reserved"]
    assert model.replies["script"] >= 2 and model.longest_wait("script") <= 1


def commands_for_a_grant(queue, crowd, count):
    for number in range(count):
        if crowd == "waiting users":
            queue.add(f"user{number}", prompt=20_000)
        elif crowd == "users at their limit":
            queue.add(f"user{number}", 2, limits={"concurrent": 1}, only=["two"])
        else:
            queue.add("webui", **queue.person("greedy", concurrent=1))
    queue.add("webui", 10, **queue.person("other"))

    def commands():
        return queue.redis.client.info("stats")["total_commands_processed"]

    before = commands()
    for _ in range(10):
        queue.end(next(reversed(queue.running)))
        queue.add("webui", **queue.person("other"))
    return commands() - before


@pytest.mark.parametrize("crowd", ["waiting users", "users at their limit", "a person at a limit"])
def test_a_grant_takes_as_many_commands_however_many_wait(make_queue, crowd):
    """Guarantee 6. Each of those commands is O(log n)."""
    counts = []
    for count in (30, 400):
        queue = make_queue(slots=6, kv_tokens=100_000, pacer="on")
        queue.publish("two", 1000 * (crowd == "users at their limit") + 1)
        counts.append(commands_for_a_grant(queue, crowd, count))
    assert counts[1] <= 1.1 * counts[0]


@pytest.mark.parametrize("ram_tokens", [None, 200_000])
def test_conversations_that_outgrow_the_cache_take_turns_and_get_more_done(make_queue, ram_tokens):
    """Guarantee 7."""
    queue = make_queue(**ENGINES["large cache, paced"], ram_tokens=ram_tokens)
    agents = [Member(f"agent{one}", 25_000, 80, pause=3, continues=True) for one in range(12)]
    model = Model(queue, agents, random.Random(1)).run(400)
    all_read_anew = 400 / service(25_000, 0)
    assert model.replies.total() > 2 * all_read_anew
    assert all(model.replies[one.user] > 2 and model.longest_wait(one.user) < 330 for one in agents)
