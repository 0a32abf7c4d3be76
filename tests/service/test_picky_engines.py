"""Models and hosted APIs that refuse a field or a value, in their own words, or that ignore one."""

import time

import pytest

from tests.support.client import error_of, script
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow

EFFORT = "reasoning_effort"
MISTRAL = [
    ["chat_template_kwargs", None, "chat_template is not supported for Mistral tokenizers."],
    [
        EFFORT,
        ["minimal", "low", "medium", "xhigh", "max"],
        "reasoning_effort=VALUE is not supported by Mistral models. "
        "Supported values are: ['none', 'high'].",
    ],
    [EFFORT, None, "reasoning_effort='VALUE' is not supported for this model"],
]
HARMONY = (
    "reasoning_effort='VALUE' is not supported by Harmony. Supported values are: high, medium, low."
)
QWEN = "Unexpected reasoning effort VALUE. Supported types are xhigh (default), medium, and low."
OPENAI = [
    ["max_tokens", None, "Unsupported parameter: 'max_tokens' is not supported with this model."],
    ["stop", None, "Unsupported parameter: 'stop' is not supported with this model."],
    ["chat_template_kwargs", None, "Unrecognized request argument supplied: chat_template_kwargs"],
    [
        "temperature",
        None,
        "Unsupported value: 'temperature' does not support VALUE with this model.",
    ],
]


def claude_codes_turn(client, effort="high"):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4}
    return client.post(
        "/v1/messages",
        body | {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}},
    )


def test_mistral_gets_neither_switches_nor_an_effort_and_that_is_remembered(stack, member):
    engine = stack.engine(refuses=MISTRAL)
    client = member(stack.server(engine))
    assert claude_codes_turn(client, "low").ok
    before, reply = len(engine.bodies), claude_codes_turn(client, "low")
    assert reply.headers["X-Changed-Fields"] == "thinking, output_config.effort"
    assert len(engine.bodies) == before + 1 and EFFORT not in engine.last
    assert (
        error_of(client.chat(reasoning_effort="low", headers={"X-Strict": "1"}), 400)["param"]
        == EFFORT
    )


@pytest.mark.parametrize(
    ("message", "sent"),
    [
        (HARMONY, {"none": "low", "minimal": "low", "xhigh": "high", "max": "high", "low": "low"}),
        (QWEN, {"high": "xhigh", "low": "low", "medium": "medium"}),
        ("Bad reasoning effort.", {"high": "xhigh", "max": "xhigh", "low": "low"}),
    ],
)
def test_a_refused_effort_becomes_the_nearest_and_costs_no_other(stack, member, message, sent):
    engine = stack.engine(refuses=[[EFFORT, [one for one in sent if sent[one] != one], message]])
    client = member(stack.server(engine))
    for is_known in (False, True):
        for asked, expected in sent.items():
            before, reply = len(engine.bodies), client.chat(reasoning_effort=asked)
            assert reply.ok and engine.last[EFFORT] == expected
            assert ("X-Changed-Fields" in reply.headers) == (asked != expected)
            assert not is_known or len(engine.bodies) == before + 1


def test_what_one_engine_refuses_is_still_sent_to_another(stack, member):
    picky, plain = stack.engine(refuses=OPENAI), stack.engine()
    engines = {"picky": {"url": picky.url, "kind": "openai"}, "plain": {"url": plain.url}}
    server = stack.server(engines=engines)
    client, asked = member(server), {"temperature": 0.5, "stop": " w2", "enable_thinking": False}
    for paused in ("plain", "picky"):
        server.admin("engines/pause", engine=paused)
        assert (
            client.chat(max_tokens=9, **asked).json()["choices"][0]["message"]["content"] == "w0 w1"
        )
        server.admin("engines/resume", engine=paused)
    assert picky.last["max_completion_tokens"] == plain.last["max_tokens"] == 9
    assert "temperature" in plain.last and "temperature" not in picky.last


@pytest.mark.parametrize("root", ["/api/v1", "/v1beta/openai"])
def test_a_hosted_apis_root_and_list_and_how_often_it_is_asked(stack, member, root):
    engine = stack.engine(
        root=root, bare_list=True, models=[{"id": "tiny", "context_length": 3000}]
    )
    server = stack.server(engines={"api": {"url": f"{engine.url}{root}/", "kind": "openai"}})
    client, listings = member(server), engine.state()["listings"]
    assert client.chat().ok and client.get("/v1/models/tiny").json()["context_length"] == 3000
    time.sleep(3)
    assert engine.state()["listings"] == listings
    engine.set(list_status=429)  # a failure makes us ask again, and a limit on that is no fault
    assert client.chat(script(status=500, failures=1)).ok
    assert engine.state()["listings"] > listings
    wait_for(lambda: server.admin("engines/list")[0]["status"] == "up")


@pytest.mark.parametrize(
    "fields", [{"echo": True}, {"suffix": "end"}, {"response_format": {"type": "json_object"}}]
)
def test_a_field_that_the_engine_ignores_is_refused_unless_the_operator_vouches(
    stack, member, fields
):
    (name,), engines = fields, {}
    for model, ignores in (("obeys", []), ("ignores", [name]), ("vouched", [name])):
        engine = stack.engine("--model", model, ignores=ignores)
        engines[model] = {"url": engine.url, "kind": "openai"}
    engines["vouched"]["supported_fields"] = [name]
    client = member(stack.server(engines=engines))
    assert (
        client.complete(model="obeys", **fields).ok
        and client.complete(model="vouched", **fields).ok
    )
    assert error_of(client.complete(model="ignores", **fields), 400)["param"] == name
