"""Prompt sizes and prefix_hashes, and what an engine tells of itself."""

import pytest

from llm_server.config.settings import from_document
from llm_server.engines.vllm import parse_vitals
from llm_server.fleet.capacity import Capacity, capacity
from llm_server.policy.prompt_size import likely_tokens, prefix_hashes
from tests.support.policy import chat, plan

STORY = "Once upon a time there was a river. " * 200


@pytest.mark.parametrize(("text", "least", "most"), [("word ", 1, 1.3), ("7", 1, 1), ("海", 1, 2)])
@pytest.mark.parametrize("times", [1000, 130_000])
def test_dense_text_is_not_taken_for_prose(text, least, most, times):
    assert least <= likely_tokens(text.encode() * times) / times <= most * 1.001


def test_token_ids_are_counted_exactly():
    made = plan({"prompt": [[1] * 900, [2] * 5]}, "/v1/completions").plan
    assert (made.sizes, made.exact_sizes) == ([900, 5], True)


def test_a_next_turn_starts_with_the_marks_of_the_last_and_nothing_else_does():
    first = [{"role": "user", "content": STORY}]
    grown = [*first, {"role": "assistant", "content": "Go on."}, *first]
    before = chat(messages=first).plan.prefix_hashes
    assert chat(messages=grown).plan.prefix_hashes.startswith(before)
    edited = [{"role": "user", "content": f"A{STORY}"}, *grown[1:]]
    switched = chat(messages=grown, chat_template_kwargs={"thinking": True})
    for other in (chat(messages=edited), switched):
        assert other.plan.prefix_hashes[:8] != before[:8]
    assert prefix_hashes(b"a" * 2000, b"ann")[:8] != prefix_hashes(b"a" * 2000, b"bob")[:8]


def config_with(**engine):
    return from_document({"data_dir": "", "engines": {"main": engine}})


@pytest.mark.parametrize(
    ("settings", "told", "expected"),
    [
        ({}, None, (32, 2, None)),
        ({}, 126_256, (123, 15, 126_256, None, 256)),
        ({}, 2_000_000, (128, 16, 2_000_000, None, 256)),
        ({"slots": 16, "reserved_slots": 0}, 126_256, (16, 0, 126_256)),
        ({"kv_tokens": 40_960}, 126_256, (40, 5, 40_960, None, 256)),
        ({"kv_tokens": 0}, 126_256, (32, 2, None)),
        (
            {"launch": {"model": "m", "args": ["--max-num-seqs=8"]}},
            126_256,
            (8, 1, 126_256, None, 8),
        ),
    ],
)
def test_slots_follow_the_cache_unless_the_operator_says_otherwise(settings, told, expected):
    assert capacity(config_with(**settings).engines["main"], told) == Capacity(*expected)


def test_metrics_that_tell_nothing_or_nonsense_are_harmless():
    assert parse_vitals('vllm:cache_config_info{kv_cache_size_tokens="None"} 1').kv_tokens is None
    assert parse_vitals("vllm:generation_tokens_total many") is None


@pytest.mark.parametrize(
    ("values", "pacer"), [([], None), ([1], "on"), ([0], "unsuited"), ([1, -1], "failed")]
)
def test_the_pacer_is_as_its_worst_rank_says(values, pacer):
    lines = [f'llm_server_pacer{{engine="{rank}"}} {one:.1f}' for rank, one in enumerate(values)]
    assert parse_vitals("\n".join(lines)).pacer == pacer
