"""The rules for an engine that tells its cache's size."""

import pytest

from llm_server.policy.costs import FIXED_PRICES
from llm_server.policy.engine_card import CacheLayout
from tests.queue.helpers import CACHE, chats, engine, make_heavy, read_all, turn


def test_heavy_users_fill_the_cache_but_for_the_room_of_chat(queue):
    documents = queue.add("script", 20, prompt=7980)
    read_all(queue)
    assert sorted(queue.running) == documents[:11] and engine(queue)["memory"] == 88_000
    assert queue.record(documents[11])["waited_for"] == "memory"
    assert queue.grants[documents[10]].priority == 1
    chats(queue)


def test_a_reply_that_outgrows_its_estimate_is_counted(queue):
    queue.end(queue.add("ann", output=9000)[0], completion=50)
    (ticket,) = queue.add("ann", output=9000)
    assert engine(queue)["memory"] == 10 + 256
    queue.queue.heartbeat({ticket: 5000})
    assert engine(queue)["memory"] == 10 + 5000 + 256


@pytest.mark.parametrize("at_once", [1, 2])
def test_while_somebody_chats_long_prompts_take_turns(make_queue, at_once):
    queue = make_queue(slots=64, kv_tokens=CACHE, long_prompts=at_once)
    make_heavy(queue, "script")
    chats(queue)
    documents = queue.add("script", 5, prompt=8000)
    assert list(queue.running) == documents[:at_once]
    assert queue.record(documents[at_once])["waited_for"] == "prompt_lane"
    queue.first_token(documents[0])
    assert list(queue.running) == documents[: at_once + 1]


def test_a_heartbeat_frees_the_lane_of_a_lost_first_token(queue):
    chats(queue)
    first, second = queue.add("script", 2, prompt=20_000)
    queue.queue.heartbeat({first: 1, second: None})
    assert second in queue.running


def test_dense_text_is_believed_after_one_request(queue):
    (first,) = queue.add("script", prompt=400)
    queue.end(first, prompt=2000)
    (second,) = queue.add("script", prompt=1000)
    assert queue.record(second)["tokens"] == 4000
    assert queue.record(queue.add("script", prompt=100, exact_size=True)[0])["tokens"] == 100


def test_the_first_token_corrects_the_memory(queue):
    (ticket,) = queue.add("ann", prompt=3000)
    queue.first_token(ticket, prompt=9000)
    assert engine(queue)["memory"] == 9020


def test_a_lost_ticket_is_restored_with_its_memory_and_lane(queue):
    make_heavy(queue, "ann")
    (ticket,) = queue.add("ann", prompt=20_000)
    before = engine(queue)
    queue.queue.heartbeat({})
    assert engine(queue)["memory"] == 0
    queue.queue.restore(queue.tickets[ticket], "one")
    assert [engine(queue)[name] for name in ("memory", "long_readers")] == [before["memory"], 1]


def test_the_forecast_knows_that_memory_is_short(queue):
    queue.add("script", 4, prompt=40_000)
    read_all(queue)
    assert queue.ask("script", prompt=40_000)[1].forecast > 5
    assert (queue.pool["wait_seconds"], queue.pool["long_wait_seconds"] > 1) == (0, True)


def test_a_large_chat_that_is_blocked_does_not_hold_up_a_small_one(queue):
    queue.add("script", prompt=90_000)
    (large,) = queue.add("greedy", output=4096, least_output=4096, width=2)
    assert queue.record(large)["light"] and large not in queue.running
    chats(queue)


def test_a_question_that_does_not_fit_the_reserve_does_not_hold_up_one_that_does(queue):
    queue.end(queue.add("dee", prompt=20_000)[0])  # so that her debt puts her behind Bob
    queue.add("script", prompt=91_000)
    queue.add("ann", prompt=4000)
    (waiting,) = queue.add("bob", prompt=6000)
    queue.add("cai", prompt=20_000)
    (small,) = queue.add("dee", prompt=300)
    assert waiting not in queue.running and small in queue.running


def test_heavy_replies_that_outgrow_the_cache_do_not_keep_chat_out(queue):
    make_heavy(queue, "script")
    queue.end(queue.add("script", output=9000)[0], completion=20)
    tickets = queue.add("script", 20, prompt=400, output=9000)
    queue.queue.heartbeat(dict.fromkeys(tickets, 5000))
    assert engine(queue)["memory"] > CACHE
    chats(queue)


def test_a_templates_own_tokens_are_not_taken_for_dense_text(queue):
    for estimated, counted in ((10, 260), (200, 560)):
        queue.end(queue.add("ann", prompt=estimated)[0], prompt=counted)
    assert queue.record(queue.add("ann", prompt=6000)[0])["tokens"] == 6000


def test_one_prompt_of_prose_does_not_hide_a_users_dense_text(queue):
    for counted in (4384, 1000):
        queue.end(queue.add("script", prompt=1000)[0], prompt=counted)
    assert queue.record(queue.add("script", prompt=1000)[0])["tokens"] > 3000


def test_one_short_reply_does_not_hide_a_users_long_ones(queue):
    make_heavy(queue, "script")
    for made in (2000, 10):
        queue.end(queue.add("script", output=30_000)[0], completion=made)
    assert queue.record(queue.add("script", output=30_000)[0])["memory"] > 3000


def test_the_reserve_takes_only_a_part_of_a_small_cache(make_queue):
    queue = make_queue(slots=64, kv_tokens=16_000, pacer="on")
    make_heavy(queue, "script")
    queue.add("script", 20, prompt=980)
    assert len(queue.running) == 14


def test_only_the_user_next_in_fair_order_may_pass_the_first(paced):
    make_heavy(paced, "runs", "first", "second")
    paced.add("runs", prompt=60_000)
    (first,), (second,) = (paced.add(user, prompt=50_000) for user in ("first", "second"))
    make_heavy(paced, "third")
    (third,) = paced.add("third", prompt=100)
    assert not paced.running.keys() & {first, second, third}
    paced.end(second, "aborted")
    assert third in paced.running


def test_a_user_with_no_replies_yet_is_counted_at_a_usual_reply_not_at_the_limit(queue):
    make_heavy(queue, "script")
    queue.add("script", output=30_000, width=8)
    assert engine(queue)["memory"] == 10 + 8 * 1000


def test_a_long_reply_that_is_still_running_raises_the_next_estimates(queue):
    make_heavy(queue, "script")
    (first,) = queue.add("script", output=30_000)
    queue.queue.heartbeat({first: 4000})
    assert queue.record(queue.add("script", output=30_000)[0])["memory"] == 10 + 8000


@pytest.mark.parametrize(("prompt", "at_once"), [(500, 30), (2000, 4), (3000, 4)])
def test_without_a_pacer_a_few_prompts_are_read_while_nobody_chats(queue, prompt, at_once):
    make_heavy(queue, "script")
    queue.add("script", 30, prompt=prompt)
    assert len(queue.running) == at_once


def test_without_a_pacer_small_prompts_go_one_by_one_while_somebody_chats(queue):
    make_heavy(queue, "script")
    chats(queue)
    first, second, _ = queue.add("script", 3, prompt=100, output=1)
    (listed,) = queue.add("script", prompt=50, parts=40)
    assert list(queue.running) == [first]
    queue.first_token(first)
    assert list(queue.running) == [first, second]
    queue.serve(3)
    assert queue.grants[listed].parts == 512 // 50


@pytest.mark.parametrize(("given", "at_once"), [(1, 2), (3, 3)])
def test_beside_a_pacer_only_long_heavy_prompts_take_turns(make_queue, given, at_once):
    queue = make_queue(slots=64, kv_tokens=CACHE, pacer="on", long_prompts=given)
    make_heavy(queue, "script", "labels")
    chats(queue)
    labels = queue.add("labels", 10, prompt=2048)
    documents = queue.add("script", 5, prompt=2049)
    (story,) = queue.add("player", prompt=6000)
    assert list(queue.running) == [*labels, *documents[:at_once], story]
    assert queue.grants[story].paced and queue.grants[story].priority == 0


def test_a_stuck_prompt_stops_counting_as_a_reader(queue):
    make_heavy(queue, "script")
    (stuck,) = queue.add("script", prompt=20_000)
    readers = []
    for seconds in (29, 2):
        queue.advance(seconds)
        queue.queue.heartbeat({stuck: 0})
        readers.append(engine(queue)["long_readers"])
    assert readers == [1, 0]


@pytest.mark.parametrize(
    ("pacer", "service"), [(None, 100 / 4), ("on", FIXED_PRICES.seconds(10, 0, 5))]
)
def test_a_request_that_a_pacer_may_rest_is_not_charged_for_its_time(make_queue, pacer, service):
    queue = make_queue(kv_tokens=CACHE, pacer=pacer)
    (ticket,) = queue.add("ann", output=5)
    queue.advance(100)
    queue.queue.heartbeat({ticket: 1})
    assert queue.record(ticket)["service"] == pytest.approx(service)


def test_a_grant_names_what_the_ticket_waited_for_longest(queue):
    make_heavy(queue, "script")
    chats(queue)
    _, reading, waiting = queue.add("script", 3, prompt=45_000)
    queue.first_token(next(iter(queue.running)))
    queue.advance(20)
    queue.serve(1)
    assert queue.record(waiting)["waited_for"] == "prompt_lane"
    queue.advance(1)
    queue.first_token(reading)
    assert queue.grants[waiting].waited_for == "memory"


def test_others_start_beside_a_large_request_and_do_not_delay_it(paced):
    make_heavy(paced, "early", "large", "small")
    (early,) = paced.add("early", prompt=30_000)
    paced.first_token(early)
    (large,) = paced.add("large", prompt=79_980)
    small = paced.add("small", 10, prompt=1980)
    assert list(paced.running) == [early, *small[:5]]  # 100,000 less the reserve and 80,000
    paced.end(small[0])
    assert small[5] in paced.running
    chats(paced)
    paced.end(early)
    assert large in paced.running


def test_those_who_pass_the_first_hold_no_larger_share_than_it_needs(paced):
    make_heavy(paced, "script", weight=100)
    make_heavy(paced, "small", weight=0.01)
    documents = paced.add("script", 3, prompt=7980, weight=100)
    small = paced.add("small", 20, prompt=1980, weight=0.01)
    assert list(paced.running) == [*documents[:2], *small[:5]]  # one in fair order, and 8,000


def test_chat_fills_the_reserve_and_no_more_while_a_request_waits_for_the_whole_engine(queue):
    make_heavy(queue, "early", "large")
    (early,) = queue.add("early", prompt=1000)
    (large,) = queue.add("large", prompt=99_000)
    people = [queue.add(f"person{number}", prompt=1980)[0] for number in range(6)]
    assert list(queue.running) == [early, *people[:4]]
    queue.end(early)
    assert large in queue.running


@pytest.mark.parametrize(
    ("fields", "fits"),
    [
        ({"prompt": 100_001, "exact_size": True}, False),
        ({"prompt": 120_000}, True),  # an estimate may be too high
        ({"prompt": 140_000}, False),
        ({"prompt": 90_000, "exact_size": True, "output": 20_000, "least_output": 20_000}, False),
    ],
)
def test_a_request_that_can_never_fit_is_refused_at_once(queue, fields, fits):
    ticket, admission = queue.ask("ann", options={"over_quota": "idle"}, **fields)
    assert (ticket in queue.running) == fits
    assert fits or (admission.refused.cause, admission.refused.limit) == ("never_fits", CACHE)


def test_a_large_request_that_gives_up_pays_for_the_memory_that_stood_empty(queue):
    make_heavy(queue, "early", "large", "other")
    queue.add("early", prompt=1000)
    (large,) = queue.add("large", prompt=99_000)
    queue.advance(60)
    queue.end(large, "aborted")
    queue.add("large", prompt=99_000)
    assert queue.add("other", prompt=20_000)[0] in queue.running


def test_beside_a_pacer_the_idle_lane_fills_the_engine_and_is_in_nobodys_way(paced):
    flex = paced.add("batch", 12, prompt=8980, lane="idle")
    assert list(paced.running) == flex[:10]
    assert set(paced.add("script", 2, prompt=40_000)) < set(paced.running)
    paced.add("script", prompt=40_000)
    paced.beat()
    assert len(paced.running) == 12


@pytest.mark.parametrize(("pacer", "at_once"), [("on", 40), (None, 14)])
def test_beside_a_pacer_the_idle_lane_has_more_slots_and_others_keep_theirs(
    make_queue, pacer, at_once
):
    queue = make_queue(slots=16, reserved=2, kv_tokens=CACHE, idle_slots=40, pacer=pacer)
    queue.add("batch", 50, lane="idle", stoppable=True)
    assert len(queue.running) == at_once
    assert queue.pool["wait_seconds"] == 0
    make_heavy(queue, "script")
    script = queue.add("script", 20)
    queue.beat()
    assert len(queue.running.keys() & script) == 14


def test_without_a_pacer_streams_in_the_idle_lane_take_half_of_the_memory(queue):
    queue.add("batch", 12, prompt=8980, lane="idle")
    read_all(queue)
    assert len(queue.running) == 5


def test_without_a_pacer_the_idle_lane_is_stopped_as_far_as_needed_and_uncharged(queue):
    make_heavy(queue, "script")
    flex = queue.add("batch", 10, prompt=8980, lane="idle", stoppable=True)
    read_all(queue)
    (document,) = queue.add("script", prompt=20_000)
    assert list(queue.running) == flex
    queue.beat()
    assert list(queue.running) == [*flex[:7], document]
    assert "service" not in queue.record(flex[-1])
    queue.end(document)
    assert [queue.grants[ticket].attempt for ticket in flex[6:]] == [0, 1, 1, 1]


def test_the_idle_lane_is_not_stopped_where_that_would_not_help(queue):
    make_heavy(queue, "script")
    chats(queue)
    flex = queue.add("batch", 5, prompt=100, lane="idle", stoppable=True)
    read_all(queue)
    reading, _ = queue.add("script", 2, prompt=20_000)
    queue.beat()
    assert list(queue.running) == [*flex, reading]


def test_a_stream_in_the_idle_lane_that_needs_over_half_starts_on_an_empty_engine(queue):
    assert queue.add("batch", prompt=60_000, lane="idle")[0] in queue.running


def test_heavy_work_and_long_chat_that_have_passed_do_not_crowd_out_short_chat(paced):
    make_heavy(paced, "early", "large", "small")
    paced.add("early", prompt=30_000)
    paced.add("large", prompt=79_980)
    paced.add("small", 10, prompt=1980)
    stories = [paced.add(f"player{number}", prompt=6500)[0] for number in range(4)]
    assert [story in paced.running for story in stories] == [True, True, True, False]
    assert paced.add("person", prompt=1000)[0] in paced.running


def test_long_replies_that_have_passed_do_not_end_all_passing(paced):
    make_heavy(paced, "script", weight=100)
    make_heavy(paced, "small", weight=0.01)
    documents = paced.add("script", 9, prompt=7980, weight=100)
    small = paced.add("small", 20, prompt=1980, weight=0.01)
    paced.advance(61)
    paced.first_token(documents[0])
    assert sum(ticket in paced.running for ticket in small) == 9


def test_a_chat_that_does_not_fit_hides_no_later_one_that_does(queue):
    queue.add("script", prompt=90_000)
    for number in range(8):
        make_heavy(queue, f"a{number}")
        queue.add(f"a{number}", prompt=20_000)
    queue.add("player", prompt=12_000)
    assert queue.add("writer", prompt=1000)[0] in queue.running
    for number in range(4):
        queue.add(f"player{number}", prompt=12_000)
    chats(queue)


def test_a_chat_is_counted_at_a_short_reply_until_it_outgrows_that(queue):
    queue.add("ann", prompt=300, output=900)
    assert engine(queue)["memory"] == 300 + 256


def test_a_hybrid_model_costs_a_fixed_amount_and_hits_the_cache_in_whole_blocks(make_queue):
    queue = make_queue(slots=64, kv_tokens=CACHE, layout=CacheLayout(3000, 1, 800))
    (ticket,) = queue.add("ann", prompt=300)
    assert engine(queue)["memory"] == 300 + 20 + 3000
    queue.end(ticket)
    turn(queue, "bob", "a", 5000)
    assert turn(queue, "bob", "a", 5100).cached == 4800


def test_those_who_pass_the_first_hold_no_more_slots_than_its_share(make_queue):
    queue = make_queue(slots=40, kv_tokens=CACHE, pacer="on")
    make_heavy(queue, "a", "first", "small")
    queue.add("a", prompt=75_000)
    (first,) = queue.add("first", prompt=20_000)
    small = queue.add("small", 30, prompt=10)
    assert first not in queue.running and 0 < len(queue.running.keys() & small) <= 10


def test_a_single_reserved_slot_is_not_for_a_second_request(make_queue):
    queue = make_queue(slots=3, reserved=1)
    make_heavy(queue, "script")
    queue.add("script")
    _, second = queue.add("ann", 2)
    assert second not in queue.running and queue.add("bob")[0] in queue.running


def test_each_engine_has_its_own_first_in_fair_order(make_queue):
    queue = make_queue(slots=1, engines=("one", "two"))
    make_heavy(queue, *"abcdefg")
    queue.add("a", only=["one"])
    for user in "bcdef":
        queue.add(user, only=["one"])
    assert queue.add("g", only=["two"])[0] in queue.running


def test_a_line_of_a_batch_is_not_held_by_its_users_limit(queue):
    fields = {"lane": "idle", "stoppable": True, "limits": {"concurrent": 1}}
    queue.add("ann", **fields)
    assert queue.add("ann", in_batch=True, **fields)[0] in queue.running


def test_a_chat_that_its_limit_holds_keeps_no_other_chat_waiting(make_queue):
    queue = make_queue(slots=2, kv_tokens=CACHE)
    make_heavy(queue, "ben")
    (blocker,) = queue.add("other", width=2)
    first, _ = queue.add("ann", 2, limits={"concurrent": 1})
    queue.add("ben")
    (later,) = queue.add("bob", prompt=3000)
    queue.end(blocker, "failed")
    assert set(queue.running) == {first, later}
