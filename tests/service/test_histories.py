"""Histories that once ended a conversation, and models that refuse what others take."""

import json

import pytest

from tests.support.client import CHAT, error_of
from tests.support.processes import wait_for
from tests.support.spec import DATA

CASES = json.loads((DATA / "history-cases.json").read_text())
STRICT = {"X-Strict": "1"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
LATE_SYSTEM = [
    {"role": "user", "content": "Hi."},
    {"role": "assistant", "content": "Hello."},
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Well?"},
]


@pytest.fixture(scope="module")
def site(module_stack):
    picky = {"one_system": True, "sees_images": False}
    engines = {
        "tiny": module_stack.engine(),
        "picky": module_stack.engine("--model", "picky", **picky),
        "embedder": module_stack.engine("--model", "embedder", "--embed"),
    }
    settings = {name: {"url": engine.url} for name, engine in engines.items()}
    server = module_stack.server(engines=settings, tiers={"default": {"max_output_tokens": 4}})
    server.wait_for_engines("up", "up", "up")
    return server, engines


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_reported_case(site, member, case):
    model = "embedder" if "embeddings" in case["path"] else "picky" if "engine" in case else "tiny"
    body = json.dumps(case["body"]).replace("MODEL", model) if case["body"] else None
    method = case.get("method", "POST")
    response = member(site[0]).request(method, case["path"], case.get("headers"), data=body)
    assert response.status_code == case["status"], response.text
    assert all(text in response.text for text in case.get("reply_has", ()))
    seen = json.dumps(site[1][model].bodies[-1:], separators=(",", ":"))
    assert all(text in seen for text in case.get("engine_sees", ()))
    assert not any(text in seen for text in case.get("engine_never_sees", ()))


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
def test_a_late_system_message_stays_where_the_template_takes_it(site, member, path):
    assert member(site[0]).post(path, {"input" if "resp" in path else "messages": LATE_SYSTEM}).ok
    assert site[1]["tiny"].last["messages"] == LATE_SYSTEM


@pytest.mark.parametrize("relayed", [False, True])
@pytest.mark.slow
def test_a_strict_template_is_found_once_for_all_hosts(stack, member, relayed):
    engine = stack.engine(one_system=True)
    other = stack.server(engine)
    client = member(stack.server(*([None, "--no-workers"] if relayed else [engine])))
    first = client.chat(messages=LATE_SYSTEM, stream=True)
    assert first.headers["X-Changed-Fields"] == "messages[].role"
    assert engine.last["messages"][2] == {"role": "user", "content": "Be brief.\n\nWell?"}
    wait_for(lambda: member(other).chat(messages=LATE_SYSTEM).ok)
    assert [len(body["messages"]) for body in engine.bodies] == [4, 3, 3]
    assert "X-Strict" in error_of(client.chat(messages=LATE_SYSTEM, headers=STRICT), 400)["message"]


def test_a_refusal_for_another_reason_teaches_nothing(stack, member):
    engine = stack.engine()
    client = member(stack.server(engine))
    error_of(client.chat(messages=LATE_SYSTEM, logit_bias={"9999999": 1}), 400)
    assert client.chat(messages=LATE_SYSTEM).ok and engine.last["messages"] == LATE_SYSTEM


def test_a_text_only_model_refuses_only_a_new_image(stack, member):
    engine = stack.engine(sees_images=False, one_system=True)
    client, shown = member(stack.server(engine)), [{"role": "user", "content": [IMAGE]}]
    for _ in range(2):  # before we know this of the model, and after
        assert "takes text only" in error_of(client.chat(messages=shown), 400)["message"]
        assert client.chat(messages=[*shown, *LATE_SYSTEM[1:]]).ok
        assert "an image here" in engine.last["messages"][0]["content"][0]["text"]


def test_a_thinking_budget_does_not_fail_a_model_that_cannot_think(stack, member):
    client = member(stack.server(stack.engine(reasoning_parser=False)))
    thinking = {"type": "enabled", "budget_tokens": 1024}
    reply = client.post(
        "/v1/messages", {"messages": LATE_SYSTEM[:1], "max_tokens": 4, "thinking": thinking}
    )
    assert reply.ok and reply.headers["X-Changed-Fields"] == "thinking.budget_tokens"
