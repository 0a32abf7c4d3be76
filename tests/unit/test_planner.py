"""The planner's properties, its rules by example, and whose turn it is."""

from collections import defaultdict
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import memory_estimates
from llm_server.config.engine_settings import Launch
from llm_server.gpus.flags import place_variables
from llm_server.gpus.gpu import Gpu, Place
from llm_server.gpus.needs import AGENT_TOKENS, Need
from llm_server.gpus.planner import plan, plan_without
from llm_server.gpus.sizes import ModelSize, corrected
from llm_server.gpus.turns import Holder, Stay, Waiter, stay_seconds, take_turns

GIB = 2**30


def cards(*sizes):
    return [Gpu(index, size * GIB) for index, size in enumerate(sizes)]


def need(name, weights, generates=True, token_kib=128, **more):
    size = ModelSize(int(weights * GIB), generates_text=generates, token_cache=token_kib * 1024)
    return Need(name, size, **more)


@st.composite
def labs(draw):
    gpus = cards(*draw(st.lists(st.sampled_from([24, 48, 48, 80]), min_size=1, max_size=4)))
    choices = [{}, {}, {"on_demand": True}, {"swap_group": "g", "takes_defaults": True}]
    pins = [{}, {}, {}, {"gpus": (0,), "width": 1}, {"gpus": (0, 1), "width": 2}]
    sizes = [{}, {}, {}, {"memory": 20 * GIB}, {"share": 0.5}]
    needs = [
        need(
            f"e{index}",
            draw(st.sampled_from([0.5, 3, 8, 15, 18, 30, 61])),
            draw(st.sampled_from([True, True, False])),
            draw(st.sampled_from([0, 24, 128, 256])),
            **draw(st.sampled_from(choices)),
            **draw(st.sampled_from(pins)),
            **draw(st.sampled_from(sizes)),
        )
        for index in range(draw(st.integers(1, 7)))
    ]
    return gpus, needs


def assert_is_sound(gpus, needs, found):
    """Every engine runs or has a reason, and any one on-demand engine fits beside all others."""
    assert sorted([*found.places, *found.refused]) == sorted(one.name for one in needs)
    placed = [one for one in needs if one.name in found.places]
    for gpu in gpus:
        rooms = defaultdict(int)
        for one in placed:
            room = one.swap_group or ("on demand" if one.on_demand else one.name)
            for place in found.choices[one.name]:
                if gpu.index in place.gpus:
                    rooms[room] = max(rooms[room], place.memory)
        assert sum(rooms.values()) <= gpu.total
    by_index = {gpu.index: gpu for gpu in gpus}
    for one in placed:
        for place in found.choices[one.name]:
            assert place.memory >= one.least(len(place.gpus))
            assert place.gpus == (one.gpus or place.gpus)
            assert place.memory == (one.fixed_on(by_index[place.gpus[0]]) or place.memory)


@settings(max_examples=150)
@given(labs())
def test_no_card_is_over_its_memory_and_each_engine_runs_or_has_a_reason(lab):
    assert_is_sound(*lab, found := plan(*lab))
    assert all("GiB" in reason or "asks for" in reason for reason in found.refused.values())


@settings(max_examples=150)
@given(labs())
def test_a_plan_moves_nothing_that_need_not_move(lab):
    gpus, needs = lab
    first = plan(gpus, needs)
    assert plan(gpus, needs, first.places).places == first.places
    fewer = plan(gpus, [one for one in needs[1:] if one.name in first.places], first.places)
    assert all(place.gpus == first.places[name].gpus for name, place in fewer.places.items())
    before = plan(gpus, needs[:-1])
    assert_is_sound(gpus, needs, more := plan(gpus, needs, before.places))
    assert before.places.keys() <= more.places.keys()
    pinned = [
        replace(one, gpus=before.places[one.name].gpus)
        for one in needs
        if one.name in before.places
    ]
    if not any(one.on_demand for one in needs) and not plan(gpus, [*pinned, needs[-1]]).refused:
        assert all(more.places[name].gpus == place.gpus for name, place in before.places.items())


@settings(max_examples=100)
@given(labs())
def test_a_loan_empties_its_card_and_costs_the_others_no_agent(lab):
    gpus, needs = lab
    usual = plan(gpus, needs)
    night = plan_without({0}, gpus, needs, usual)
    assert_is_sound(gpus[1:], [one for one in needs if one.name in usual.places], night)
    assert all(0 not in place.gpus for places in night.choices.values() for place in places)
    for one in needs:
        if (day := usual.places.get(one.name)) and 0 not in day.gpus:
            enough = min(day.memory, one.memory_for(AGENT_TOKENS, len(day.gpus)))
            assert night.places[one.name].gpus == day.gpus
            assert night.places[one.name].memory >= enough


@settings(max_examples=100)
@given(labs(), st.randoms())
def test_every_engine_that_is_wanted_gets_its_turn_and_overfills_no_card(lab, random):
    gpus, needs = lab
    found, sizes = plan(gpus, needs), {gpu.index: gpu.total for gpu in gpus}
    placed = [one for one in needs if one.name in found.places]
    sleepers = {one.name: one for one in placed if one.on_demand or one.swap_group}
    lasting = [
        Holder(one.name, found.places[one.name]) for one in placed if one.name not in sleepers
    ]
    asked_at, loaded, served = {name: -random.random() for name in sleepers}, {}, set()
    for now in range(4 * len(sleepers)):  # all are wanted all the time, and each stays for 2
        holders = [
            Holder(name, place, one.swap_group, one.on_demand, Stay(now - since, 0, 2))
            for name, (place, since) in loaded.items()
            for one in [sleepers[name]]
        ]
        waiters = [
            Waiter(name, found.choices[name], sleepers[name].swap_group, now - since)
            for name, since in asked_at.items()
            if name not in loaded
        ]
        turns = take_turns(sizes, lasting + holders, waiters)
        loaded |= {name: (place, now) for name, place in turns.starts.items()}
        places = [one.place for one in lasting] + [place for place, _ in loaded.values()]
        assert all(sum(one.memory for one in places if at in one.gpus) <= sizes[at] for at in sizes)
        served |= turns.starts.keys()
        for name in turns.ends:
            del loaded[name]
            asked_at[name] = now
    assert served == sleepers.keys()


def test_small_models_get_what_they_need_and_the_others_hold_as_many_conversations():
    needs = [need("a", 15), need("b", 3, token_kib=32), need("embed", 1, False, 0)]
    places = plan(cards(48), needs).places
    assert places["embed"].memory == 3 * GIB
    a, b = (one.conversations(AGENT_TOKENS, places[one.name].memory, 1) for one in needs[:2])
    assert a == pytest.approx(b, rel=0.01) and a > 1


def test_a_model_is_spread_only_if_it_fits_no_card():
    assert plan(cards(48, 48), [need("a", 40)]).places["a"].gpus == (0,)
    assert plan(cards(48, 48, 48, 48), [need("a", 61)]).places["a"].gpus == (0, 1)
    assert plan(cards(48, 48, 48, 48), [need("a", 120)]).places["a"].gpus == (0, 1, 2, 3)
    assert plan(cards(48, 48, 48), [need("a", 120)]).places["a"].gpus == (0, 1, 2)


def test_a_packing_is_found_where_the_greedy_one_fails():
    needs = [need(f"e{at}", 1, memory=size * GIB) for at, size in enumerate([24, 24, 16, 16, 16])]
    assert not plan(cards(48, 48), needs).refused


def test_a_running_engine_keeps_its_memory_unless_a_newcomer_needs_it():
    needs = [need("a", 15), need("b", 15), need("embed", 1, False, 0)]
    before = plan(cards(80), needs).places
    assert plan(cards(80), needs[:1], before).places["a"] == before["a"]
    assert plan(cards(80), [needs[0], need("c", 8)], before).places["a"] == before["a"]
    assert plan(cards(80), [*needs, need("c", 8)], before).places["a"].memory < before["a"].memory


def test_a_model_is_away_for_a_loan_rather_than_short_of_context():
    needs = [need("big", 18, token_kib=256), need("small", 7.5)]
    usual = plan(cards(48, 48), needs)
    night = plan_without(usual.places["big"].gpus, cards(48, 48), needs, usual)
    assert list(night.refused) == ["big"] and not plan(cards(48), needs).refused


@pytest.mark.parametrize("env", [{}, {"CUDA_VISIBLE_DEVICES": "0"}])
def test_an_engine_that_chooses_its_card_numbers_the_cards_as_we_do(env):
    alone, place = need("main", 8, takes_defaults=True), Place((0,), 20 * GIB)
    variables = place_variables(Launch(model="m", env=env), alone, place, cards(24, 48))
    assert variables == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def test_on_demand_engines_share_a_card_only_with_room_for_each():
    def memory(*weights):
        needs = [need(f"e{at}", size, on_demand=True) for at, size in enumerate(weights)]
        return sorted(round(one.memory / GIB) for one in plan(cards(48), needs).places.values())

    assert memory(8, 8) == [23, 23]
    assert memory(20, 20) == [46, 46]
    assert memory(8, 8, 8, 36) == [16, 16, 16, 46]


@pytest.mark.parametrize(
    ("needs", "words"),
    [
        ([need("a", 1, gpus=(7,))], "asks for card 7, and there are only cards 0 and 1"),
        ([need("a", 140)], "needs 73.8 GiB on each of 2 cards, for 140.0 GiB of weights"),
        ([need("a", 30, memory=20 * GIB, width=1)], "`launch.gpu_memory` gives it 20.0 GiB"),
        (
            [need(name, 30) for name in "abc"],
            "+ c 32.5 GiB + 3.5 GiB kept free = 101.0 GiB, of 96.0 GiB",
        ),
        ([need(name, 25) for name in "abc"], "cannot be divided among the cards"),
        (
            [need("a", 1, gpus=(0,), share=0.9), need("b", 1, gpus=(0,), share=0.5)],
            "card 0: a 43.2 GiB (a share of 0.9) + b 24.0 GiB (a share of 0.5) = 67.2 GiB, of 48.0",
        ),
    ],
)
def test_a_refusal_gives_the_sum(needs, words):
    assert words in plan(cards(48, 48), needs).refused[needs[-1].name]


def test_whose_turn_it_is():
    def turn(stay, *waiters):
        holders = [Holder("loaded", None, "g", stay=Stay(*stay, stay_seconds(50)))] if stay else []
        turns = take_turns({}, holders, waiters)
        return [*turns.starts, *turns.ends]

    old, new = Waiter("old", [None], "g", 9), Waiter("new", [None], "g", 1)
    flex = Waiter("flex", [None], "g", 99, idle_lane_only=True)
    assert turn(None, new, old, flex) == ["old"]
    assert turn((99, 0), old) == turn((999, 0), flex) == turn((999, 999)) == []
    assert turn((100, 0), old) == turn((60, 50), old) == turn((999, 50), flex) == ["loaded"]


def test_the_idlest_is_displaced_and_no_more_than_is_needed():
    def holder(name, idle):
        return Holder(name, Place((0,), 16), on_demand=True, stay=Stay(99, idle, 5))

    holders = [holder("busy", 0), holder("idle", 60), holder("slow", 9)]
    assert take_turns({0: 48}, holders, [Waiter("w", [Place((0,), 16)])]).ends == {"idle"}
    assert take_turns({0: 48}, holders, [Waiter("w", [Place((0,), 30)])]).ends == {"idle", "slow"}


def test_a_log_corrects_an_estimate():
    log = """Model loading took 14.99 GiB memory and 3.2 seconds
    Available KV cache memory: 19.28 GiB
    Maximum concurrency for 131,072 tokens per request: 1.20x"""
    size = corrected(ModelSize(token_cache=1000), log, 1, 38 * GIB)
    assert size.is_measured and size.weights / GIB == pytest.approx(14.99)
    assert size.working_space / GIB == pytest.approx(3.73)
    assert size.token_cache == pytest.approx(128 * 1024, rel=0.01)
    assert corrected(ModelSize(), "it failed early", 1, GIB) == ModelSize()


def test_estimates_agree_with_published_starts():
    rows = list(memory_estimates.errors())
    assert len(rows) >= 10
    for row in rows:
        assert abs(row["weights"] or 0) < 0.09, row
        assert abs(row["cache"] or 0) < (0.25 if "whisper" in row["kinds"] else 0.09), row
