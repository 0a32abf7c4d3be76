"""Who is light, and what requests cost."""

import pytest

from llm_server.policy.costs import FIXED_PRICES, Prices
from tests.queue.helpers import CACHE, chats, make_heavy, talk, turn


def is_light(queue, user, **fields):
    """Of one request, which then ends."""
    (ticket,) = queue.add(user, **fields)
    queue.end(ticket)
    return queue.grants[ticket].priority == 0


def test_a_script_is_found_out_by_its_gpu_time_and_is_forgiven_in_time(paced):
    found = [is_light(paced, "script", prompt=8000) for _ in range(40)]
    assert found == [True] * 11 + [False] * 29 and paced.pool["chatting"] == 0
    paced.advance(15)
    assert not is_light(paced, "script", prompt=8000)
    paced.advance(5)
    chats(paced, "script")


def test_a_script_with_many_connections_is_found_out_by_its_first_few(paced):
    tickets = paced.add("script", 8, prompt=8000)
    assert [bool(paced.record(one).get("light")) for one in tickets] == [True] * 3 + [False] * 5


def test_any_number_of_tiny_requests_is_light(paced):
    for _ in range(200):
        assert is_light(paced, "editor", prompt=200, output=10)
        paced.advance(0.1)


def test_a_long_history_is_light_once_it_is_cached(paced):
    priorities = []
    for step in range(10):
        priorities.append(turn(paced, "ann", "a", 60_000 + step, 60_000 * bool(step)).priority)
        paced.advance(20)
    assert priorities == [1] + [0] * 9


def test_a_pause_earns_nothing(paced):
    chats(paced, "script")
    paced.advance(3600)
    assert sum(is_light(paced, "script", prompt=8000) for _ in range(20)) == 11


def test_a_front_ends_people_together_get_no_more_than_one_user(paced):
    found = [is_light(paced, "webui", prompt=8000, **paced.person(one)) for one in range(20)]
    assert found == [True] * 11 + [False] * 9


def test_one_heavy_person_does_not_make_a_front_ends_others_heavy(paced):
    assert not is_light(paced, "webui", prompt=70_000, **paced.person("script"))
    assert is_light(paced, "webui", **paced.person("ann"))


def test_debts_are_paid_by_weight_and_what_one_leaves_goes_to_the_others(paced):
    make_heavy(paced, "ann")
    paced.end(paced.add("bob", weight=3, output=0, exact_size=True)[0], prompt=70_000)
    paced.advance(22)  # bob gets three quarters of half of that, which is over 8 s
    assert is_light(paced, "bob", weight=3) and not is_light(paced, "ann")
    paced.advance(27)  # his debt is gone after 43 s
    assert is_light(paced, "ann")


def test_a_request_that_was_priced_too_high_wipes_out_no_other_debt(paced):
    make_heavy(paced, "ann")
    paced.end(paced.add("ann", prompt=70_000)[0], "failed")
    assert not is_light(paced, "ann")


def test_light_tickets_that_wait_count_as_use_until_they_give_up(make_queue):
    queue = make_queue(slots=1, kv_tokens=CACHE, pacer="on")
    queue.add("other")
    waiting = [queue.add("webui", prompt=8000, **queue.person(one))[0] for one in range(20)]
    assert sum("light" in queue.record(one) for one in waiting) == 11
    for ticket in waiting:
        queue.end(ticket, "aborted")
    assert queue.record(queue.add("webui", prompt=8000, **queue.person(0))[0])["light"]


def test_a_short_question_passes_a_light_users_long_prompt(make_queue):
    queue = make_queue(slots=2, kv_tokens=CACHE, pacer="on")
    queue.add("first", 2)
    (long,) = queue.add("ann", prompt=20_000)
    (short,) = queue.add("bob", prompt=300)
    queue.serve(1)
    assert queue.record(long)["light"] and short in queue.running and long not in queue.running


@pytest.mark.parametrize("prices", [None, Prices(1e-5, 1e-9, 2e-4, 3e-8)])
def test_a_request_costs_what_its_engines_pacer_has_learnt(make_queue, prices):
    queue = make_queue(kv_tokens=CACHE, pacer="on", prices=prices)
    turn(queue, "ann", "a", 30_000)
    (ticket,) = queue.add("ann", output=100, **talk("a", 32_000))
    expected = (prices or FIXED_PRICES).seconds(32_000, 30_000, 100)
    assert queue.record(ticket)["service"] == pytest.approx(expected)


@pytest.mark.parametrize(("tokens", "starts"), [(30_000, True), (40_000, False)])
def test_beside_a_pacer_a_light_turn_takes_some_of_a_scripts_memory(paced, tokens, starts):
    turn(paced, "ann", "a", tokens)
    paced.advance(60)
    make_heavy(paced, "script")
    paced.add("script", 40, prompt=1980)
    (ticket,) = paced.add("ann", **talk("a", tokens + 10))
    assert (ticket in paced.running) == starts
