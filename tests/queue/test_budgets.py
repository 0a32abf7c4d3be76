"""Weeks, months, groups, and the people behind a front end."""

from collections import Counter
from datetime import UTC, date, datetime, timedelta

import pytest

from llm_server.store.queue import Scope

DAY = 86400


def go_to(queue, day):
    queue.advance(datetime(day.year, day.month, day.day, 12, tzinfo=UTC).timestamp() - queue.now)


def spend(queue, user, tokens, **fields):
    """The refusal, if there is one."""
    ticket, admission = queue.ask(
        user, prompt=tokens - 20, output=20, options={"strict": True}, **fields
    )
    if not admission.refused:
        queue.end(ticket)
    return admission.refused


@pytest.mark.parametrize(
    ("limit", "first", "next_first"),
    [
        ("tokens_per_week", date(2026, 12, 28), date(2027, 1, 4)),
        ("tokens_per_month", date(2028, 2, 1), date(2028, 3, 1)),
        ("tokens_per_month", date(2026, 12, 1), date(2027, 1, 1)),
    ],
)
@pytest.mark.parametrize("whose", ["limits", "key_limits"])
def test_a_period_holds_from_its_first_day_to_its_last(make_queue, limit, first, next_first, whose):
    queue, limits = make_queue(), {whose: {limit: 1000}}
    for day, tokens in (
        (first - timedelta(1), 900),
        (first, 600),
        (next_first - timedelta(1), 400),
    ):
        go_to(queue, day)
        assert not spend(queue, "ann", tokens, **limits)
    refusal = spend(queue, "ann", 30, **limits)
    assert (refusal.cause, refusal.wait) == (limit, 12 * 3600 * 1000)
    go_to(queue, next_first)
    assert not spend(queue, "ann", 1000, **limits)


def test_a_new_limit_counts_earlier_use_also_when_the_meter_is_lost(make_queue):
    queue = make_queue()
    for day in (1, 20):
        go_to(queue, date(2027, 1, day))
        spend(queue, "ann", 400)
    queue.redis.client.delete(f"{queue.prefix}state:ann")
    for whose in ("limits", "key_limits"):
        assert spend(queue, "ann", 300, **{whose: {"tokens_per_month": 1000}}).left == 200


def test_one_person_cannot_fill_a_front_ends_line_for_the_others(make_queue):
    queue, limits = make_queue(slots=1), {"queued": 3}
    refusals = [queue.ask("front", limits=limits, **person(name))[1].refused for name in "aaaaab"]
    assert [bool(refusal) for refusal in refusals] == [False] * 4 + [True, False]


def test_a_groups_budget_is_shared_and_holds_in_the_idle_lane(make_queue):
    queue = make_queue()
    group = {"scopes": [Scope("group:class", "group", {"tokens_per_week": 1000})]}
    running, _ = queue.ask("ann", prompt=580, **group)
    assert spend(queue, "bob", 600, **group).cause == "week_tokens_held"
    queue.end(running, "failed")
    assert not spend(queue, "bob", 600, **group)
    assert not spend(queue, "cai", 400, lane="idle", **group)
    queue.advance(DAY)
    assert spend(queue, "ann", 30, **group).scope == "group"
    assert not spend(queue, "dee", 30)


def test_a_spent_week_moves_a_script_to_the_idle_lane(make_queue):
    queue, limits = make_queue(), {"tokens_per_week": 100}
    spend(queue, "ann", 100, limits=limits)
    assert queue.ask("ann", limits=limits, options={"over_quota": "idle"})[1].lane == "idle"


def person(name, **limits):
    return {"scopes": [Scope(f"person:{name}", "person", limits)], "person": f"person:{name}"}


def test_a_front_ends_people_take_turns_inside_its_one_share(make_queue):
    queue = make_queue(slots=1)
    queue.add("alone", 40)
    queue.add("front", 30, **person("flood"))
    for name in range(9):
        queue.add("front", 2, **person(name))
    served = queue.serve(40)
    assert abs(Counter(ticket.user for ticket in served)["front"] - 20) <= 1
    people = [ticket.person for ticket in served if ticket.person]
    assert len(set(people[:11])) == 10 and people.count("person:flood") <= 3


def test_a_person_at_their_own_limit_holds_up_no_other(make_queue):
    queue = make_queue(slots=4)
    queue.add("front", 200, **person("flood", concurrent=1))
    assert len(queue.running) == 1
    assert queue.add("front", **person("ann", concurrent=1))[0] in queue.running
    assert not spend(queue, "front", 100, **person("bob", tokens_per_day=100))
    assert spend(queue, "front", 100, **person("bob", tokens_per_day=100)).scope == "person"
    assert not spend(queue, "front", 100, **person("cai", tokens_per_day=100))
