"""The pacer's decisions, without vLLM. tests/real/scheduler/ has it on vLLM's scheduler."""

import random

import pytest

from bench.timed_gpu.gpus import GPUS
from llm_server.standalone.pacer import plan as rules
from llm_server.standalone.pacer.contract import LONGEST_REST
from llm_server.standalone.pacer.pacer import Pacer
from llm_server.standalone.pacer.plan import Balance, Demand, Limits, after_step, plan_step
from llm_server.standalone.pacer.prompts import (
    CHAT,
    HEAVY,
    IDLE,
    Holder,
    Prompt,
    readable,
    retry_at,
    seconds_to_read,
    to_preempt,
)
from llm_server.standalone.pacer.step_cost import CostFit, StepCost, Work, chunk_work

# 10 ms a step, and 50 ms for a thousand tokens.
COST = StepCost(step=0.01, thousand_tokens=0.05, context=0.01, trusted_tokens=100_000)
LIMITS = Limits(8192, 8192)
NONE, ONE = Work(), Work(1, 0)


def prompt(priority=HEAVY, left=50_000, **fields):
    return Prompt(**{"name": "p", "arrived": 0, **fields}, priority=priority, left=left)


def demand(*prompts, chat=NONE, heavy=NONE, idle=NONE, **fields):
    by_priority = [[one for one in prompts if one.priority == level] for level in range(3)]
    return Demand([chat, heavy, idle], by_priority, **fields)


def planned(wanted, cost=COST, limits=LIMITS, **balance):
    return plan_step(cost, limits, wanted, Balance(**balance))


def tokens(plan):
    return [count for _, count in plan.chunks]


def play(wanted, seconds=120, cost=COST, **balance):
    """The same demand in every step. Returns each step's plan and its end."""
    balance, now, steps = Balance(**balance), 0, []
    while now < seconds:
        plan = plan_step(cost, LIMITS, wanted, balance)
        now += cost.seconds(plan.work)
        balance = after_step(balance, cost, plan, cost.seconds(plan.work))
        steps.append((plan, now))
    return steps


def train(fit, gpu, steps=600, slower=1):
    chance = random.Random(0)
    for number in range(steps):
        work = [(chance.randrange(8000), 1) for _ in range(chance.randrange(1, 12))]
        size = Work(len(work), sum(done for done, _ in work))
        if number % 5 == 0:
            chunk = chance.randrange(20_000), chance.randrange(16, fit.cost.trusted_tokens) % 3000
            work, size = [*work, chunk], size.plus(chunk_work(*chunk))
        fit.learn(size, slower * GPUS[gpu].step_seconds(work, chance))
    return fit


def error(fit, gpu, slower=1):
    """The worst, over a bare step and two chunks."""
    return max(
        abs(fit.cost.seconds(chunk_work(*one) if one[1] > 1 else Work(1, one[0])) / real - 1)
        for one in [(300, 1), (0, 1000), (16_000, 500)]
        if (real := slower * GPUS[gpu].step_seconds([one], random.Random(0)))
    )


@pytest.mark.parametrize("gpu", GPUS)
def test_the_cost_of_a_step_is_learnt_on_every_card(gpu):
    assert error(train(CostFit(), gpu), gpu) < (0.2 if "moe" in gpu or "rough" in gpu else 0.05)


@pytest.mark.parametrize("seconds", [30, 1e-5])
@pytest.mark.parametrize("work", [Work(1, 300), chunk_work(0, 1000), chunk_work(0, 5000)])
def test_one_freak_step_does_not_spoil_it(seconds, work):
    fit = train(CostFit(), "4090-8b")
    fit.learn(work, seconds)
    assert error(fit, "4090-8b") < 0.2


def test_a_compile_in_the_very_first_step_is_soon_forgotten():
    fit = CostFit()
    fit.learn(Work(16), 60)
    assert error(train(fit, "4090-8b", 400), "4090-8b") < 0.1


def test_a_card_that_slows_down_is_followed():
    fit = train(train(CostFit(), "4090-8b"), "4090-8b", 3000, slower=3)
    assert error(fit, "4090-8b", slower=3) < 0.1


def test_an_hour_of_short_steps_does_not_erase_what_long_ones_showed():
    fit, chance = train(CostFit(), "4090-8b"), random.Random(0)
    for _ in range(20_000):
        fit.learn(Work(1, 300), 0.0119 * chance.uniform(0.9, 1.1))
    assert error(fit, "4090-8b") < 0.1


def test_no_term_is_negative():
    fit = CostFit()
    for count in [4, 16, 4, 16] * 10:
        fit.learn(Work(count), 1 / count)
    assert fit.cost.seconds(Work(1000)) >= fit.cost.seconds(Work(4)) > 0


def test_chunks_begin_small_and_at_most_double():
    assert tokens(planned(demand(prompt()), StepCost())) == [32]


@pytest.mark.parametrize("done", [0, 30_000])
def test_a_turn_is_as_long_as_a_step_may_be(done):
    cost = StepCost(0.002, 0.04, 0.012, 0.007, 0.04, 100_000)
    alone = planned(demand(prompt(done=done)), cost)
    watched = planned(demand(prompt(done=done), chat=ONE), cost, credit=1)
    assert 0.13 < cost.seconds(alone.work) <= 0.14 and 0.1 < cost.seconds(watched.work) <= 0.115


def test_a_very_slow_engine_still_reads_prompts_at_most_of_its_speed():
    cost = StepCost(step=0.2, thousand_tokens=2, trusted_tokens=100_000)
    assert tokens(planned(demand(prompt()), cost))[0] >= 300


def test_chats_prompts_are_read_first_and_without_others():
    plan = planned(demand(prompt(), prompt(CHAT, 300), heavy=Work(8, 80_000)))
    assert (tokens(plan), plan.replies) == ([300], (CHAT,))


def test_a_long_chat_prompt_does_not_make_a_short_one_wait_for_a_long_step():
    plan = planned(demand(prompt(CHAT, 300), prompt(CHAT, 9000)))
    assert tokens(plan)[0] == 300 and COST.seconds(plan.work) <= 0.14
    assert COST.seconds(planned(demand(prompt(CHAT, 8000))).work) > 0.2


@pytest.mark.parametrize(
    ("step", "given", "speed"),
    [(0.012, None, 31), (0.004, None, 83), (0.025, None, 20), (0.012, 15, 15), (0.012, 50, 50)],
)
def test_chat_reads_at_its_speed_beside_an_endless_prompt(step, given, speed):
    cost = StepCost(step=step, thousand_tokens=0.05, trusted_tokens=100_000)
    steps = play(demand(prompt(), chat=ONE, chat_speed=given), cost=cost, busy=1)
    assert len(steps) / 120 == pytest.approx(speed, rel=0.03)
    assert min(sum(tokens(plan)) for plan, _ in steps if plan.chunks) > 1500  # whole turns only


def test_chat_that_is_rare_gets_half_of_its_speed_alone():
    assert len(play(demand(prompt(), chat=ONE), seconds=2)) / 2 == pytest.approx(50, rel=0.08)


def test_drafts_that_are_accepted_count_towards_the_speed():
    steps = play(demand(prompt(), chat=Work(4), chat_speed=30, tokens_per_step=2))
    assert len(steps) / 120 == pytest.approx(15, rel=0.03)


def test_heavy_replies_go_along_if_they_are_cheap_and_else_take_turns():
    cheap, costly = (play(demand(chat=ONE, heavy=Work(8, n)), busy=1) for n in (8000, 500_000))
    assert all(HEAVY in plan.replies for plan, _ in cheap)
    assert 0.2 < sum(HEAVY in plan.replies for plan, _ in costly) / len(costly) < 0.6
    assert len(costly) / 120 == pytest.approx(34, rel=0.03)


def test_no_reply_rests_where_that_is_not_allowed():
    wanted = demand(prompt(CHAT), chat=ONE, heavy=Work(8, 500_000), idle=ONE)
    assert planned(wanted, limits=Limits(8192, 8192, 1, False)).replies == (CHAT, HEAVY, IDLE)


@pytest.mark.parametrize("chat", [demand(prompt(CHAT)), demand(chat=ONE, chat_speed=1000)])
def test_heavy_work_keeps_its_share_under_any_amount_of_chat(chat):
    steps = play(chat._replace(prompts=[chat.prompts[CHAT], [prompt()], []]), seconds=300)
    read = sum(count for plan, _ in steps for one, count in plan.chunks if one.priority == HEAVY)
    assert read * 0.05 / 1000 / 300 == pytest.approx(rules.HEAVY_SHARE, rel=0.15)


@pytest.mark.parametrize("beside", [(), (prompt(CHAT),)])
def test_the_idle_lane_gives_way_but_is_never_left_out_for_long(beside):
    steps = play(demand(prompt(), prompt(IDLE), *beside, idle=ONE, heavy=ONE))
    turns = [0, *(now for plan, now in steps if IDLE in plan.replies), 120]
    assert len(turns) < len(steps) / 30
    assert max(map(float.__sub__, map(float, turns[1:]), turns)) <= LONGEST_REST


def test_the_idle_lane_alone_is_served_as_heavy_work_is():
    assert tokens(planned(demand(prompt(IDLE)))) == tokens(planned(demand(prompt())))


def test_a_pause_neither_starves_heavy_work_nor_chat_afterwards():
    plan = planned(demand(prompt(), chat=ONE))
    balance = after_step(Balance(), COST, plan, 600)
    assert balance.credit >= -2 and balance.owed < 0.01


def test_an_image_is_read_whole_even_if_that_makes_a_long_step():
    assert tokens(planned(demand(prompt(least=5000)))) == [5000]
    assert tokens(planned(demand(prompt(left=100), prompt(least=5000)))) == [100]
    steps = play(demand(prompt(least=9000), chat=ONE), seconds=5)
    assert sum(bool(plan.chunks) for plan, _ in steps) >= 5


@pytest.mark.parametrize(("block", "least", "most"), [(2500, 2500, 2500), (4000, 2000, 2499)])
def test_a_chunk_is_a_whole_mamba_block_if_the_step_is_that_large(block, least, most):
    plan = planned(demand(prompt(), heavy=Work(200)), limits=Limits(8192, 8192, block))
    assert least <= tokens(plan)[0] <= most


def test_an_admitted_prompt_is_not_cut_behind_a_newcomer_whose_tokens_it_would_take():
    assert tokens(planned(demand(prompt(left=100), prompt(admitted=True)))) == [100]


def test_the_operators_own_chunk_is_kept():
    assert tokens(planned(demand(prompt(), prompt()), limits=Limits(8192, 256))) == [256, 256]


def test_no_long_step_is_planned_behind_another_unless_a_chat_has_come():
    pacer = Pacer(LIMITS)
    pacer.fit.cost = COST
    first = pacer.plan(demand(prompt()))
    pacer.begin_step(first, first.work, True, 0)
    assert not pacer.plan(demand(prompt())).chunks
    assert tokens(pacer.plan(demand(prompt(), prompt(CHAT, 3000)))) == [3000]
    pacer.end_step(0.14)
    assert pacer.plan(demand(prompt())).chunks


def names(prompts, adapters=(), now=1, turns=1):
    chosen = readable(prompts, adapters, 1, 10**6, now, turns)
    return ["".join(one.name for one in ready) for ready in chosen]


def test_short_prompts_go_first_and_the_oldest_has_every_third_turn():
    def order(priority, now, turns, **fields):
        long = prompt(priority, name="L", seconds=2, **fields)
        return names([long, prompt(priority, name="s", arrived=now, seconds=0.1)], (), now, turns)

    assert [order(HEAVY, 5, turns)[HEAVY] for turns in range(4)] == ["Ls", "sL", "sL", "Ls"]
    assert order(HEAVY, 5, 1, lacks_room=True)[HEAVY] == "L"
    assert order(CHAT, 20, 0) == ["sL", "", ""]
    assert order(CHAT, 31, 0) == ["sL", "L", ""]


def test_a_prompt_that_may_be_in_ram_counts_as_short():
    assert seconds_to_read(prompt(may_be_in_ram=True), COST) < 0.12
    assert seconds_to_read(prompt(), COST) > 2.5


def test_a_prompt_that_is_loaded_from_ram_has_its_room_already():
    blocked = prompt(CHAT, name="b", lacks_room=True, retry_at=2)
    assert names([blocked, prompt(name="n"), prompt(name="l", is_loaded=True)]) == ["", "l", ""]


def test_a_long_prompt_of_chats_gets_usual_steps_and_a_slow_card_longer_ones():
    question, turn = (planned(demand(prompt(CHAT, 8000, done=done))) for done in (0, 60_000))
    assert COST.seconds(turn.work) <= 0.14 < COST.seconds(question.work)
    slow = StepCost(step=0.02, thousand_tokens=0.55, trusted_tokens=100_000)
    assert slow.seconds(planned(demand(prompt()), slow).work) == pytest.approx(0.45, abs=0.01)


def test_chat_is_not_slowed_for_the_cost_of_its_own_history():
    cost = StepCost(step=0.005, context=0.008, trusted_tokens=100_000)
    short, long = (Demand([Work(1, context), Work(), Work()], []) for context in (0, 100_000))
    assert rules.chat_interval(cost, short, busy=0) == pytest.approx(0.010)
    assert rules.chat_interval(cost, long, busy=0) == pytest.approx(0.010 + 0.008)


def test_a_prompt_that_lacks_room_stops_later_newcomers_but_no_admitted_prompt():
    blocked = prompt(CHAT, name="b", seconds=1, lacks_room=True, retry_at=2)
    others = [prompt(CHAT, name="s"), prompt(name="n"), prompt(name="a", admitted=True)]
    assert names([blocked, *others]) == ["s", "a", ""]
    assert [retry_at(10, now) - now for now in (10, 10.25, 60)] == [0, 0.25, 0.5]


def test_a_prompt_waits_for_an_adapters_place_and_in_time_has_it_saved():
    prompts = [
        prompt(name="x", adapter=2),
        prompt(name="y", adapter=1, seconds=1),
        prompt(seconds=2),
    ]
    assert (names(prompts, {1})[1], names(prompts, {1}, now=11)[1]) == ("yp", "p")
    assert names(prompts)[1] == "xp"


def test_the_lowest_priority_and_the_newest_make_room_and_only_if_that_helps():
    holders = [Holder("chat", CHAT, 9, 9000), Holder("idle", IDLE, 0, 1000)]
    holders += [Holder("old", HEAVY, 1, 1000), Holder("new", HEAVY, 2, 1000)]
    assert to_preempt(prompt(CHAT, 2400), holders, 500) == ["idle", "new"]
    assert to_preempt(prompt(CHAT, 100), holders, 500) == ["idle"]  # it lacks a slot
    assert to_preempt(prompt(HEAVY, 2400), holders, 500) == []


@pytest.mark.parametrize(
    ("priority", "chat", "under_way", "waits"),
    [
        (HEAVY, NONE, 0.05, False),
        (HEAVY, NONE, 0.1, True),
        (IDLE, NONE, 0.1, False),
        (IDLE, NONE, 0.14, True),
        (IDLE, ONE, 0.1, True),
    ],
)
def test_a_long_step_is_planned_ahead_only_if_a_newcomer_can_bear_both(
    priority, chat, under_way, waits
):
    plan = planned(demand(prompt(priority, left=1700), chat=chat), credit=1)
    assert tokens(plan) == [1700]
    assert rules.holds_up_newcomers(COST, plan, under_way) == waits


@pytest.mark.parametrize("priority", [CHAT, HEAVY, IDLE])
def test_however_slow_a_step_is_it_does_not_wait_while_none_is_under_way(priority):
    slow = StepCost(step=1, thousand_tokens=10, context=0, trusted_tokens=100_000)
    plan = planned(demand(prompt(priority)), slow)
    assert plan.chunks and not rules.holds_up_newcomers(slow, plan, 0)


@pytest.mark.parametrize(("token_seconds", "is_priced"), [(0.004, True), (0.0001, False)])
def test_an_engine_too_slow_for_large_steps_has_prices_too(token_seconds, is_priced):
    pacer = Pacer(Limits(2048, 2048))
    for tokens in (1, 20, 40) * 20:
        pacer.fit.learn(Work(tokens), 0.02 + tokens * token_seconds)
    assert bool(pacer.prices()) == is_priced
    assert not is_priced or token_seconds <= pacer.prices()["read"] <= 1.5 * token_seconds
