from collections import Counter

import pytest

from llm_server.policy.costs import FIXED_PRICES
from llm_server.policy.prompt_size import prefix_hashes
from tests.queue.helpers import make_heavy


def service(tickets):
    totals = Counter()
    for ticket in tickets:
        totals[ticket.user] += FIXED_PRICES.seconds(ticket.prompt, 0, ticket.output)
    return totals


def test_users_get_equal_service_whatever_their_sizes_and_keys(make_queue):
    queue = make_queue()
    for key in "abc":
        queue.add("small", 200, key=key)
    queue.add("large", 70, prompt=300, output=100)
    totals = service(queue.serve(440))
    assert totals["small"] == pytest.approx(totals["large"], rel=0.05)


def test_weights_hold(make_queue):
    queue = make_queue()
    for _ in range(250):
        for weight in (1, 2, 3, 4):
            queue.add(str(weight), weight=weight)
    counts = Counter(ticket.user for ticket in queue.serve(500))
    assert [counts[user] for user in "1234"] == pytest.approx([50, 100, 150, 200], rel=0.05)


def test_a_users_own_tickets_go_oldest_first(make_queue):
    queue = make_queue(slots=1)
    tickets = queue.add("ann", 12)
    assert [ticket.id for ticket in queue.serve(12)] == tickets


def test_idle_time_earns_no_credit(make_queue):
    queue = make_queue(slots=1)
    queue.add("idle")
    queue.add("busy", 100)
    queue.serve(60)
    queue.add("idle", 20)
    assert 9 <= [ticket.user for ticket in queue.serve(20)].count("idle") <= 11


def test_time_at_the_concurrent_cap_earns_no_credit(make_queue):
    queue = make_queue(slots=2)
    long, *_ = queue.add("capped", 20, limits={"concurrent": 1})
    queue.add("busy", 100)
    for _ in range(50):
        queue.end(next(ticket for ticket in queue.running if ticket != long))
    assert [ticket.user for ticket in queue.serve(20)].count("capped") <= 11


def test_a_slot_that_makes_nothing_is_charged_by_time(make_queue):
    queue = make_queue(slots=1)
    stalled, *_ = queue.add("staller", 3, prompt=1, output=1)
    queue.add("honest", 30)
    queue.advance(10)  # worth 2 x 20 x 10, or eight honest requests
    queue.end(stalled, "aborted", completion=0)
    assert [ticket.user for ticket in queue.serve(8)] == ["honest"] * 8


def test_streams_in_the_idle_lane_take_at_most_half_and_yield_to_anyone(make_queue):
    queue = make_queue(slots=4)
    flex = queue.add("batch", 10, lane="idle", limits={"tokens_per_day": 1})
    assert list(queue.running) == flex[:2]
    queue.add("ann", 4)
    queue.serve(2)
    assert {queue.tickets[ticket].user for ticket in queue.running} == {"ann"}
    queue.serve(1)
    assert queue.granted[-1] == flex[2]


def test_a_ticket_that_its_engine_failed_keeps_its_place(make_queue):
    queue = make_queue(slots=1)
    first, _ = queue.add("ann", 2)
    queue.publish("one", 1, up=False)
    del queue.running[first]
    for _ in range(2):
        queue.queue.requeue(first, 1)
    assert queue.ask("bob")[1].refused.cause == "no_engine"
    queue.publish("one", 1)
    assert list(queue.running) == [first]


@pytest.mark.parametrize("up", [True, False])
def test_a_ticket_for_one_engine_does_not_block_the_others(make_queue, up):
    queue = make_queue(slots=2, engines=("one", "two"))
    queue.end(queue.add("bob", prompt=6000)[0])
    queue.add("ann", 3, only=["two"])
    queue.publish("two", 2, up=up)
    assert [queue.running.get(ticket) for ticket in queue.add("bob", 3)] == ["one", "one", None]


def test_a_wide_ticket_that_gives_up_pays_for_the_slots_that_were_held(make_queue):
    queue = make_queue(slots=4)
    queue.add("long", 2)
    (wide,) = queue.add("wide", width=3)
    queue.advance(80)
    queue.end(wide, "failed")
    queue.add("wide", width=3)
    assert queue.add("chat")[0] in queue.running


def test_a_grant_that_redis_lost_is_restored(make_queue):
    queue = make_queue(slots=1)
    first, second = queue.add("ann", 2)
    assert queue.queue.heartbeat({first: 0, second: 5})[0] == [second]
    queue.queue.restore(queue.tickets[second], "one")
    pool = queue.queue.snapshot()["pools"]["m"]
    assert (pool["waiting"], pool["engines"]["one"]["used"]) == (0, 2)


def test_the_forecast_learns_how_often_newcomers_pass_a_heavy_user(make_queue):
    queue = make_queue(slots=1)
    queue.add("heavy", 40)
    for turn in range(100):
        if turn % 4:
            queue.add(f"newcomer{turn}")
        queue.advance(1)
        queue.serve(1)
    ticket, admission = queue.ask("heavy")
    place = queue.queue.place(ticket).place
    assert admission.forecast == pytest.approx(4 * place, rel=0.2)
    queue.serve(len(queue.tickets))
    queue.advance(60)
    queue.add("other")
    assert queue.ask("heavy")[1].forecast < 2


def serve_slowly(queue, user, count, seconds):
    """One at a time, so that the user's line never has a pace."""
    for _ in range(count):
        queue.add(user)
        queue.advance(seconds)
        queue.serve(1)


def test_the_forecast_forgets_how_slow_requests_were_some_minutes_ago(make_queue):
    queue = make_queue(slots=1)
    serve_slowly(queue, "slow", 10, 60)
    serve_slowly(queue, "quick", 300, 1)
    queue.add("runs")
    assert queue.ask("waits")[1].forecast == pytest.approx(1, abs=0.2)


def test_the_forecast_forgets_the_pace_of_a_line_that_has_been_empty(make_queue):
    queue = make_queue(slots=1)
    queue.add("heavy", 10)
    for _ in range(10):
        queue.advance(20)
        queue.serve(1)
    serve_slowly(queue, "quick", 400, 1)
    make_heavy(queue, "heavy")
    queue.add("runs")
    assert queue.ask("heavy")[1].forecast < 2


def test_a_new_engine_is_not_expected_to_be_instant(make_queue):
    queue = make_queue(slots=1)
    queue.add("runs")
    assert queue.ask("waits")[1].forecast == 5


def test_long_replies_leave_reserved_slots_for_newcomers(make_queue):
    queue = make_queue(slots=6, reserved=2)
    queue.add("flood", 20)
    assert queue.add("forced", output=4000, least_output=4000)[0] not in queue.running
    maybe_long = [queue.add(user, output=4000)[0] in queue.running for user in ("ann", "bob")]
    assert maybe_long == [True, False]
    assert queue.add("newcomer")[0] in queue.running


def test_a_list_takes_what_is_free_and_then_goes_to_the_back(make_queue):
    queue = make_queue(slots=4)
    queue.add("long")
    (listed,) = queue.add("script", parts=20)
    assert queue.grants[listed].parts == 3
    others = [queue.add(user)[0] for user in ("ann", "bob")]
    queue.next_slice(listed, 17, prompt=30, completion=60)
    assert set(others) < set(queue.running) and queue.grants[listed].parts == 1


def test_embedding_inputs_take_slots_but_count_once_against_their_user(make_queue):
    queue, fields = make_queue(slots=16), {"limits": {"concurrent": 2}, "parts": 10, "output": 0}
    tickets = queue.add("ann", 3, counts_as_one=True, **fields)
    assert [queue.grants[ticket].parts for ticket in queue.running] == [10, 6]
    assert tickets[2] not in queue.running


def test_a_token_count_needs_no_slot(make_queue):
    queue, limits = make_queue(slots=1), {"concurrent": 1}
    queue.add("ann", 3, limits=limits)
    (count,) = queue.add("ann", prompt=0, output=0, width=0, limits=limits)
    assert count in queue.running and queue.pool["engines"]["one"]["used"] == 1


def test_a_reserved_slot_goes_to_chat_with_nothing_running(make_queue):
    queue = make_queue(slots=4, reserved=1)
    queue.add("flood", 20)
    assert len(queue.running) == 3
    first, second = queue.add("light", 2)
    assert first in queue.running
    queue.end(first)
    assert second in queue.running
    queue.end(second)
    assert queue.add("large", prompt=20_000)[0] not in queue.running
    assert queue.add("newcomer")[0] in queue.running


def test_a_newcomer_does_not_wait_behind_chat_that_may_not_use_the_reserve(make_queue):
    queue = make_queue(slots=4, reserved=1)
    queue.add("flood", 20)
    for number in range(5):
        queue.add(f"long{number}", output=4000, least_output=4000)
    assert queue.add("newcomer")[0] in queue.running


def test_freed_slots_are_saved_for_a_wide_ticket_but_for_those_that_it_leaves(make_queue):
    queue = make_queue(slots=7, reserved=1)
    make_heavy(queue, "flood", "wide")
    earlier = queue.add("flood", 20)[:6]
    (wide,) = queue.add("wide", width=5)
    for ticket in earlier[:5]:
        queue.end(ticket)
    assert len(queue.running) == 2  # the last of the earlier ones, and one that has passed
    queue.end(earlier[5])
    assert wide in queue.running


def test_a_conversation_returns_to_its_engine_while_that_has_room(make_queue):
    queue = make_queue(slots=2, engines=("one", "two"))
    talk = {"prompt": 1000, "prefix_hashes": prefix_hashes(b"x" * 4000, b"ann")}
    (opening,) = queue.add("ann", **talk)
    queue.end(opening)
    engines = [queue.running[ticket] for ticket in queue.add("ann", 3, **talk)]
    assert [name == queue.grants[opening].engine for name in engines] == [True, True, False]


def turns_before(queue, user):
    """How many of the flood's tickets start before one of this user's that is not light."""
    (ticket,) = queue.add(user, prompt=70_000)
    for turns in range(30):
        if ticket in queue.running:
            return turns
        queue.serve(1)
    return 30


def test_work_that_kept_nobody_waiting_leaves_no_lead(make_queue):
    queue = make_queue(slots=1)
    queue.end(queue.add("ann", prompt=60_000)[0])
    queue.add("flood", 40, prompt=1000)
    assert turns_before(queue, "ann") == 1


def test_a_front_ends_people_share_by_tokens_not_by_requests(make_queue):
    queue, sizes = make_queue(slots=1), {"small": (10, 20), "reads": (460, 20), "writes": (10, 245)}
    served = Counter()

    def ask(name):
        queue.ask("webui", *sizes[name], **queue.person(name))

    for name in [*sizes] * 4:
        ask(name)
    for _ in range(600):
        (ticket,) = queue.serve(1)
        served[name := ticket.person[7:]] += FIXED_PRICES.seconds(ticket.prompt, 0, ticket.output)
        ask(name)
    assert list(served.values()) == pytest.approx([served["small"]] * 3, rel=0.1)


def test_a_person_who_comes_late_gets_no_credit_for_that(make_queue):
    queue = make_queue(slots=1)
    queue.add("webui", 60, **queue.person("early"), prompt=1000)
    queue.serve(40)
    queue.add("webui", 20, **queue.person("late"), prompt=1000)
    assert 4 <= [ticket.person for ticket in queue.serve(12)].count("person:late") <= 7


def test_people_who_are_held_by_their_front_ends_limit_hide_nobodys_chat(make_queue):
    queue, limits = make_queue(slots=8, reserved=2), {"concurrent": 1}
    for number in range(40):
        queue.add("webui", limits=limits, **queue.person(number))
    queue.add("flood", 20)
    assert queue.add("newcomer")[0] in queue.running


def test_tickets_at_a_keys_limit_hide_no_others_and_keep_their_order(make_queue):
    queue = make_queue(slots=8)
    held = queue.add("ann", 150, key="capped", key_limits={"concurrent": 2})
    (other,) = queue.add("ann")
    assert list(queue.running) == [*held[:2], other]
    queue.end(other)
    queue.end(held.pop(2), "aborted")
    assert [ticket.id for ticket in queue.serve(149)] == held


def test_all_the_room_that_a_wide_ticket_leaves_under_a_keys_limit_is_used(make_queue):
    queue, capped = make_queue(slots=8), {"key": "capped", "key_limits": {"concurrent": 4}}
    (wide,) = queue.add("ann", width=4, **capped)
    held = queue.add("ann", 30, **capped)
    queue.end(wide)
    assert sorted(queue.running) == held[:4]


def test_room_under_a_keys_limit_goes_to_a_person_who_can_use_it(make_queue):
    queue = make_queue(slots=8)
    _, other, _, waiting = (
        queue.ask("webui", key_limits={"concurrent": 2}, **queue.person(name, concurrent=1))[0]
        for name in ("ann", "cai", "ann", "bob")
    )
    queue.end(other)
    assert waiting in queue.running


def test_a_chat_that_its_own_limit_held_goes_first_again_when_that_lets_it(make_queue):
    queue = make_queue(slots=4, reserved=1)
    for number in range(8):
        queue.add(f"flood{number}", 2, prompt=20_000)
    first, second = queue.add("person", 2, limits={"concurrent": 1})
    queue.end(first)
    assert second in queue.running


def test_a_ticket_that_is_wider_than_its_engine_has_become_starts_when_that_is_empty(make_queue):
    queue = make_queue(slots=4)
    queue.add("other")
    (wide,) = queue.add("ann", width=4)
    queue.publish("one", 2)
    queue.serve(1)
    assert wide in queue.running
