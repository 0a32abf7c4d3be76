import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_server.config.bundled import bundled_schema
from llm_server.protocol.errors import ApiError
from tests.support.policy import CAP, CONTEXT, HELLO, chat, plan
from tests.support.scripted_engine import check_like_vllm

NEVER_SENT = [
    *("priority", "request_id", "session_id", "chat_template", "kv_transfer_params"),
    *("ec_transfer_params", "vllm_xargs", "prompt_embeds", "mm_processor_kwargs"),
    *("media_io_kwargs", "truncate_prompt_tokens", "truncation_side", "return_prompt_text"),
    *("return_token_ids", "stream_interval", "prompt_logprobs", "repetition_detection", "best_of"),
    *("logprob_token_ids", "padding", "max_new_tokens", "max_completion_tokens", "n_predict"),
]
FOR_POOLING = {"truncate_prompt_tokens", "truncation_side", "padding"}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def refusal(make):
    with pytest.raises(ApiError) as caught:
        make()
    return caught.value


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": 3}, "3 is greater than the maximum of 2 - 'temperature'"),
        ({"temperature": -1}, "-1 is less than the minimum of 0 - 'temperature'"),
        ({"top_p": 1.5}, "1.5 is greater than the maximum of 1 - 'top_p'"),
        ({"presence_penalty": 3}, "3 is greater than the maximum of 2 - 'presence_penalty'"),
        ({"max_tokens": 0}, "0 is less than the minimum of 1 - 'max_tokens'"),
        ({"n": 5}, "5 is greater than the maximum of 4 - 'n'"),
        ({"use_beam_search": True}, "beam search is not offered - 'use_beam_search'"),
    ],
)
def test_a_refusal_names_the_field_and_the_bound(fields, message):
    error = refusal(lambda: chat(**fields))
    assert (error.status, error.param, error.message) == (400, next(iter(fields)), message)


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": dict.fromkeys(map(str, range(1025)), 1)},
        {"allowed_token_ids": list(range(1025))},
        {"stop_token_ids": list(range(128)), "min_tokens": 1},
        {"bad_words": ["x" * 100] * 11},
        {"top_logprobs": -1, "logprobs": True},
        {"max_tokens": "5"},
        {"seed": 2**70},
    ],
)
def test_what_could_crash_the_engine_is_refused(fields):
    assert refusal(lambda: chat(**fields)).param.startswith(next(iter(fields)))


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}},
        {"type": "image_url", "image_url": "file:///a.png"},
        {"type": "video_url", "video_url": {"url": "http://127.0.0.1/a"}},
        {"image_url": {"url": "http://127.0.0.1/a.png"}},
    ],
)
def test_no_request_makes_the_engine_fetch_a_url(part):
    error = refusal(lambda: chat(messages=[{"role": "user", "content": [part]}]))
    assert error.param.startswith("messages[0].content")


def test_parts_are_rebuilt_from_their_type_alone():
    part = {"type": "text", "text": "a", "uuid": "1", "image_url": {"url": "http://127.0.0.1/"}}
    sent = chat(messages=[{"role": "user", "content": [part], "tools": [TOOL]}]).sent
    assert not {"uuid", "image_url", "tools"} & set(json.dumps(sent).split('"'))


@pytest.mark.parametrize(
    ("role", "sent"), [("USER", "user"), ("Assistant", "assistant"), ("developer", "system")]
)
def test_roles(role, sent):
    assert chat(messages=[{"role": role, "content": "a"}]).sent["messages"][0]["role"] == sent
    unknown = refusal(lambda: chat(messages=[{"role": f"{role}s", "content": "a"}]))
    assert unknown.param == "messages[0].role"


@pytest.mark.parametrize(
    ("field", "given_value", "sent"),
    [
        ("top_p", 0, 0.01),
        ("frequency_penalty", 9, 2),
        ("frequency_penalty", -9, -2),
        ("x", 1, None),
    ],
)
def test_a_change_is_listed_and_refused_to_a_strict_client(field, given_value, sent):
    outcome = chat(**{field: given_value})
    assert (outcome.sent.get(field), list(outcome.changed)) == (sent, [field])
    assert refusal(lambda: chat(strict=True, **{field: given_value})).param == field


def test_out_of_range_switches_both_ways():
    config = {"out_of_range": {"temperature": "clamp", "frequency_penalty": "reject"}}
    assert chat(config, temperature=3).sent["temperature"] == 2
    assert refusal(lambda: chat(config, frequency_penalty=3)).param == "frequency_penalty"


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({}, CAP),
        ({"max_tokens": None}, CAP),
        ({"max_tokens": 5, "max_new_tokens": 9}, 9),
        ({"max_tokens": 50, "max_new_tokens": 9}, 50),
        ({"max_tokens": 50, "max_completion_tokens": 7}, 7),
        ({"max_tokens": 50, "max_completion_tokens": -1}, 50),
        ({"max_new_tokens": 10**6}, CAP),
        ({"max_completion_tokens": 10**6}, CAP),
    ],
)
def test_the_output_limit(fields, limit):
    assert chat(**fields).job.max_tokens == limit


def test_the_context_caps_a_tier_without_a_limit_and_echo_may_ask_for_nothing():
    assert chat({"tiers": {"default": {}}}, max_tokens=10**6).job.max_tokens == CONTEXT
    scoring = {"prompt": [[1, 2]], "echo": True, "max_tokens": 0}
    assert plan(scoring, "/v1/completions", strict=True).job.max_tokens == 0


def test_stops_are_cleaned_and_joined_by_the_models():
    config = {"models": {"tiny": {"stop": ["END"], "stop_sets": ["any_hashes"]}}}
    assert chat(config, stop=["a", "", "a"]).job.stops == ["a", "END", "###"]
    assert chat(stop="a").job.stops == ["a"]


VALUES = st.recursive(
    st.sampled_from([None, True, False, -1, 0, 1, 2, 3, 0.5, 1.0, 5000, 2**62, 1e300, "", "a"])
    | st.sampled_from(
        ["none", "auto", "required", "text", "function", "json_schema", TOOL, [TOOL]]
    ),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "name", "1", "function", "text"]), inner)
    ),
    max_leaves=4,
)
ROUTES = {
    "/v1/chat/completions": ("chat", {"messages": HELLO}),
    "/v1/completions": ("completions", {"prompt": "a"}),
    "/v1/responses": ("responses", {"input": "a"}),
    "/v1/messages": ("messages", {"messages": HELLO, "max_tokens": 5}),
    "/v1/embeddings": ("embeddings", {"input": "a"}),
}


def valid_values(rules):
    """Values that a field's own schema allows, so that most requests get past it."""
    kinds = rules.get("type", [])
    choices = list(rules.get("enum", ()))
    if "maximum" in rules:
        choices += [rules["minimum"], rules["maximum"], min(1, rules["maximum"])]
    choices += [True, False] if "boolean" in kinds else []
    choices += [["a", ""], list("abcdef")] if rules.get("maxItems") == 256 else []
    return choices


def check_accepted(outcome):
    job, sent = outcome.job, outcome.sent
    allowed = set() if job.operation.generates else FOR_POOLING
    assert sent.keys() & NEVER_SENT <= allowed and None not in sent.values()
    assert sent["cache_salt"] == "salt"
    assert job.min_tokens <= job.max_tokens <= CAP and 1 <= outcome.plan.width <= 4
    if job.operation.generates:
        full = {**sent, "max_tokens": job.max_tokens, "stop": job.stops[:4]}
        check_like_vllm(full, job.operation.takes_messages)


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("with_junk", [False, True])
def test_any_request_is_refused_or_becomes_one_that_vllm_takes(path, with_junk):
    schema, required = ROUTES[path]
    fields = bundled_schema(schema)["properties"]
    valid = {name: valid_values(rules) for name, rules in fields.items() if name not in required}
    valid = {name: st.sampled_from(values) for name, values in valid.items() if values}
    accepted = []

    @settings(max_examples=250)
    @given(st.data())
    def check(data):
        names = data.draw(st.lists(st.sampled_from(list(valid)), max_size=4, unique=True))
        body = {**required, **{name: data.draw(valid[name]) for name in names}}
        if with_junk:
            body[data.draw(st.sampled_from(list(fields)))] = data.draw(VALUES)
        body |= dict.fromkeys(data.draw(st.lists(st.sampled_from(NEVER_SENT), max_size=2)), 7)
        try:
            outcome = plan({**body, "cache_salt": "mine"}, path)
        except ApiError as error:
            assert error.status in (400, 404) and error.param, error.message
            accepted.append(False)
        else:
            check_accepted(outcome)
            accepted.append(True)

    check()
    # A policy that refused everything would have passed so far.
    assert sum(accepted) / len(accepted) > (0.05 if with_junk else 0.7)


def test_n_can_be_clamped_to_the_tiers_limit():
    outcome = chat({"out_of_range": {"n": "clamp"}}, n=8)
    assert (outcome.sent["n"], outcome.plan.width, list(outcome.changed)) == (4, 4, ["n"])


def test_nested_fields_that_are_dropped_are_named():
    tool = {"type": "function", "function": {"name": "f", "x": 1}}
    outcome = chat(tools=[tool], functions=[{"name": "g"}], stream=True, stream_options={"y": 1})
    assert set(outcome.changed) == {"functions", "tools[].function.x", "stream_options.y"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "http://127.0.0.1/a"}, "may only point into"),
        ({"title": "x" * 200_000}, "bytes is greater"),
    ],
)
def test_a_schema_may_neither_point_outside_nor_be_huge(schema, cause):
    assert cause in refusal(lambda: chat(structured_outputs={"json": schema})).message
