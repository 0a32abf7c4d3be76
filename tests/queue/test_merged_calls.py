"""Admissions and settlements of one turn of the loop go to Redis as one script."""

import gevent

from llm_server.store.connection import StoreUnavailableError


def together(*calls):
    def attempt(call):
        try:
            return call()
        except StoreUnavailableError as error:
            return error

    return [one.get() for one in [gevent.spawn(attempt, call) for call in calls]]


def scripts_run(queue):
    return queue.redis.client.info("commandstats")["cmdstat_evalsha"]["calls"]


def test_they_keep_their_order_and_their_limits(make_queue):
    queue = make_queue(slots=3)
    before, limits = scripts_run(queue), {"requests_per_minute": 35}
    asked = together(*[lambda: queue.ask("ann", limits=limits)] * 40)
    assert scripts_run(queue) - before == 2
    assert [bool(admission.refused) for _, admission in asked] == [False] * 35 + [True] * 5
    assert sorted(queue.running) == [ticket for ticket, _ in asked[:3]]


def test_a_ticket_may_be_granted_and_settled_in_one_script(make_queue):
    queue = make_queue(slots=1)
    first, second, third = (queue.add(user)[0] for user in "abc")
    together(lambda: queue.end(first), lambda: queue.end(second, "aborted"))
    assert list(queue.running) == [third]


def test_a_call_that_fails_does_not_undo_those_before_it(make_queue):
    queue = make_queue()
    (ticket,) = queue.add("ann")
    settled, broken, later = together(
        lambda: queue.end(ticket), lambda: queue.queue.run("admit", {}), lambda: queue.ask("bob")
    )
    assert settled == {} and type(broken) is type(later) is StoreUnavailableError
    assert queue.pool["engines"]["one"]["used"] == 0


def test_settlements_of_one_script_are_all_booked_and_count_for_a_new_limit(make_queue):
    queue = make_queue()
    tickets = queue.add("ann", 3, details="default\t\t")
    capped = {"key_limits": {"tokens_per_day": 1000}}
    *_, (_, admission) = together(
        *(lambda one=one: queue.end(one) for one in tickets), lambda: queue.ask("ann", **capped)
    )
    assert admission.left["day"][1] == 1000 - 4 * 30
    for kind in ("usage", "usage_details"):
        (key,) = queue.redis.client.keys(f"{queue.prefix}{kind}:*")
        assert sorted(map(int, queue.redis.client.hvals(key))) == [3, 30, 60, 90]
