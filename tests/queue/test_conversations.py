"""Which prompts continue a conversation, and whose conversations stay cached."""

import pytest

from llm_server.policy.costs import Prices
from llm_server.policy.prompt_size import prefix_hashes
from tests.queue.helpers import CACHE, engine, make_heavy, talk, turn


@pytest.fixture
def with_ram(make_queue):
    return make_queue(slots=64, reserved=8, kv_tokens=CACHE, pacer="on", ram_tokens=3 * CACHE)


def test_a_user_whose_turns_miss_the_cache_is_no_longer_believed(queue):
    expected = [turn(queue, "a", "a", 20_000 + step, cached=0).cached for step in range(4)]
    assert expected == [0, 20_000, 20_001, 0]


def test_an_evicted_conversation_is_cold(queue):
    turn(queue, "a", "a", 20_000)
    queue.advance(10)
    for name in "bcd":
        turn(queue, "b", name, 40_000)
    assert turn(queue, "a", "a", 21_000).cached == 0


def test_a_conversation_outlives_its_engine(queue):
    turn(queue, "a", "a", 5000)
    queue.publish("two", 64)
    queue.registry.unpublish("one", forget=True)
    assert turn(queue, "a", "a", 6000).engine == "two"


def test_a_turn_takes_the_place_of_the_one_before_so_that_other_conversations_stay_known(queue):
    turn(queue, "ann", "slow", 1000)
    for step in range(20):
        turn(queue, "ann", "quick", 1000 + 50 * step, cached=1000)
    assert turn(queue, "ann", "slow", 1100).cached == 1000


def test_a_prompt_continues_the_longest_turn_that_it_starts_with(queue):
    for tokens in (9000, 3000):
        turn(queue, "ann", "a", tokens)
    assert turn(queue, "ann", "a", 10_000).cached == 9000


def test_only_so_many_of_a_users_conversations_are_remembered(queue):
    for name in range(17):
        turn(queue, "ann", str(name), 1000, cached=1000)
    assert [turn(queue, "ann", name, 1100).cached for name in ("1", "0")] == [1000, 0]


@pytest.mark.parametrize(("same", "is_cached"), [(0.98, True), (0.8, False)])
def test_a_turn_may_rewrite_the_end_of_the_one_before(queue, same, is_cached):
    turn(queue, "ann", "a", 20_000)
    text = (b"x" * int(80_000 * same)).ljust(84_000, b"y")
    (ticket,) = queue.add("ann", prompt=21_000, prefix_hashes=prefix_hashes(text, b"a"))
    assert (18_000 < queue.grants[ticket].cached <= 20_000 * same) == is_cached


def test_a_conversation_comes_back_from_ram_after_a_script_has_flushed_the_gpu(with_ram):
    turn(with_ram, "ann", "a", 20_000)
    skips = []
    for number in range(20):
        with_ram.advance(1)
        skips.append(turn(with_ram, "script", str(number), 40_000).skips_ram)
    assert skips == [False] * 3 + [True] * 17
    grant = turn(with_ram, "ann", "a", 21_000)
    assert (grant.cached, grant.skips_ram) == (20_000, False)


@pytest.mark.parametrize(("fields", "tokens"), [({}, 2000), ({"lane": "idle"}, 20_000)])
def test_a_short_prompt_and_the_idle_lane_stay_out_of_ram(with_ram, fields, tokens):
    (ticket,) = with_ram.add("a", **talk("a", tokens), **fields)
    with_ram.end(ticket)
    assert with_ram.grants[ticket].skips_ram and engine(with_ram)["kept_memory"] == 0


def test_an_engine_without_ram_is_told_nothing_about_it(paced):
    assert not turn(paced, "a", "a", 1000).skips_ram


def test_an_engine_that_was_down_has_nothing_cached(with_ram):
    turn(with_ram, "ann", "a", 20_000)
    with_ram.advance(1)
    for up in (False, True):
        with_ram.publish("one", 64, 8, up)
    assert turn(with_ram, "ann", "a", 21_000).cached == 0


def crowd(queue, users, tokens=40_000):
    """Each has had a turn. The last one's next is running, and the first was just read anew."""
    for user in users:
        turn(queue, user, user, tokens)
        queue.advance(1)
    (running,) = queue.add(users[-1], **talk(users[-1], tokens + 100))
    turn(queue, users[0], users[0], tokens + 100)
    queue.advance(1)
    return running


def test_a_conversation_that_was_crowded_out_waits_while_those_that_fit_go_on(paced):
    crowd(paced, "abcd")
    (evicted,) = paced.add("b", **talk("b", 40_100))
    assert paced.record(evicted)["waited_for"] == "cache"
    assert turn(paced, "a", "a", 40_200, cached=40_100).cached == 40_100
    assert evicted not in paced.running


def test_it_is_read_again_when_the_last_such_reading_has_had_only_its_share(paced):
    crowd(paced, "abcd")
    evicted, admission = paced.ask("b", **talk("b", 40_100))
    assert paced.wake_in == pytest.approx(5 * 6.7 - 1, abs=1)
    assert admission.forecast == pytest.approx(paced.wake_in, abs=3)
    paced.advance(paced.wake_in)
    paced.queue.dispatch()
    assert evicted in paced.running


def test_it_waits_for_five_minutes_at_most(make_queue):
    slow = Prices(read=0.01, pair=0, write=0.001, context=0)
    queue = make_queue(slots=64, reserved=8, kv_tokens=CACHE, pacer="on", prices=slow)
    crowd(queue, "abcd")
    queue.add("b", **talk("b", 40_100))
    assert queue.wake_in == pytest.approx(300, abs=1)


def test_it_waits_for_half_of_its_limit_at_most_whoever_comes_later(make_queue):
    slow = Prices(read=0.01, pair=0, write=0.001, context=0)
    queue = make_queue(slots=64, reserved=8, kv_tokens=CACHE, pacer="on", prices=slow)
    turn(queue, "late", "late", 10_000)
    crowd(queue, "abcd")
    (first,) = queue.add("b", wait_limit=80, **talk("b", 40_100))
    queue.advance(20)
    (later,) = queue.add("late", **talk("late", 10_100))
    queue.advance(20)
    queue.beat()
    queue.queue.dispatch()
    assert [queue.record(one).get("is_aside") for one in (first, later)] == [None, True]


def test_conversations_that_have_long_paused_crowd_nobody_out(paced):
    for user in "abc":
        turn(paced, user, user, 40_000)
        paced.advance(1)
    paced.advance(200)
    assert paced.add("a", **talk("a", 40_100))[0] in paced.running
    assert paced.add("b", **talk("b", 40_100))[0] in paced.running


def test_only_so_many_conversations_are_listed_for_an_engine(paced):
    for user in map(str, range(510)):
        turn(paced, user, user, 2100)
    assert paced.redis.client.zcard(f"{paced.prefix}cached:one") == 500


def test_it_does_not_wait_while_no_other_conversation_has_a_turn(paced):
    running = crowd(paced, "abcd")
    (evicted,) = paced.add("b", **talk("b", 40_100))
    paced.end(running, cached=40_000)
    assert evicted in paced.running


def test_it_does_not_wait_where_ram_holds_them_all(with_ram):
    crowd(with_ram, "abcd")
    assert turn(with_ram, "b", "b", 40_100).cached == 40_000


def test_a_light_users_small_conversation_is_read_again_at_once(paced):
    for user in ("light", "heavy"):
        turn(paced, user, user, 9000)
    paced.advance(1)
    crowd(paced, "abcd")
    make_heavy(paced, "heavy")
    assert paced.add("heavy", **talk("heavy", 9100))[0] not in paced.running
    assert paced.add("light", **talk("light", 9100))[0] in paced.running


def test_a_users_other_requests_do_not_wait_behind_their_evicted_conversation(paced):
    crowd(paced, "abcd")
    evicted, other = (paced.add("b", **one)[0] for one in (talk("b", 40_100), {}))
    assert other in paced.running and evicted not in paced.running
    paced.end(evicted, "aborted")
    assert (paced.pool["waiting"], paced.pool["evicted"]) == (0, 0)


def test_a_next_turn_is_reserved_at_its_cached_price(paced):
    limits = {"tokens_per_minute": 100_000}
    for step in range(6):
        ticket, admission = paced.ask("ann", output=8192, limits=limits, **talk("a", 60_000 + step))
        assert admission.prompt == pytest.approx(6000 if step else 60_000, abs=5)
        assert admission.output == 8192
        paced.end(ticket, completion=200, cached=60_000 * bool(step))
