"""What today's agents send: tools that change in mid-conversation, efforts, and truncation."""

import json

import pytest

from tests.support.client import events, script
from tests.support.spec import DATA

CASES = json.loads((DATA / "agent-cases.json").read_text())
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def engine(module_stack):
    return module_stack.engine()


@pytest.fixture(scope="module")
def server(module_stack, engine):
    return module_stack.server(engine)


def offered(engine):
    return [tool["function"]["name"] for tool in engine.last.get("tools", ())]


def function(name, **more):
    return {"type": "function", "name": name, **more}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_reported_request(server, engine, member, case):
    body = case.get("body") and json.dumps(case["body"] | {"model": "tiny"})
    reply = member(server).request(
        case.get("method", "POST"), case["path"], case.get("headers"), data=body
    )
    assert reply.status_code == case["status"], reply.text
    seen = body and json.dumps(engine.last, separators=(",", ":"))
    assert all(words in seen for words in case.get("engine_sees", ()))
    assert not any(words in seen for words in case.get("engine_never_sees", ()))


def test_a_get_that_is_no_websocket_probe_stays_a_405(server, member):
    assert member(server).get("/v1/responses").status_code == 405


@pytest.mark.parametrize("stream", [False, True])
def test_a_clients_tool_search_comes_back_as_one_and_loads_what_it_found(
    server, engine, member, stream
):
    client, tools = member(server), [SEARCH, function("tide", defer_loading=True), function("sh")]
    question = {"role": "user", "content": script(say=[], calls=[["tool_search", ['{"q":', "1}"]]])}
    reply = client.post("/v1/responses", {"input": [question], "tools": tools, "stream": stream})
    (call,) = (events(reply)[-1]["response"] if stream else reply.json())["output"]
    assert (call["type"], call["execution"], call["arguments"]) == (
        "tool_search_call",
        "client",
        {"q": 1},
    )
    assert offered(engine) == ["tool_search", "sh"]
    found = {"type": "tool_search_output", "execution": "client", "tools": [tools[1]]}
    history = [question, call, found | {"call_id": call["call_id"]}]
    assert client.post("/v1/responses", {"input": history, "tools": tools}).ok
    assert offered(engine) == ["tool_search", "sh", "tide"]
    assert [one["role"] for one in engine.last["messages"]] == ["user", "assistant", "tool"]


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        ({"add": [{"definition": function("c")}]}, ["a", "ns__b", "c"]),
        ({"remove": [{"type": "namespace", "name": "ns"}]}, ["a"]),
        ({"replace": [{"reference": function("b", namespace="ns")}]}, ["ns__b"]),
        ({"replace": []}, []),
    ],
)
def test_a_configuration_update_changes_the_tools(server, engine, member, update, expected):
    tools = [function("a"), {"type": "namespace", "name": "ns", "tools": [function("b")]}]
    change = {
        "type": "configuration_update",
        "tools": update,
        "text": {"format": {"type": "json_object"}},
    }
    history = [{"role": "user", "content": "Hi"}, change]
    assert member(server).post("/v1/responses", {"input": history, "tools": tools}).ok
    assert offered(engine) == expected and engine.last["response_format"]["type"] == "json_object"


def test_messages_load_a_deferred_tool_by_reference_and_change_their_effort(server, engine, member):
    tools = [{"name": "late", "defer_loading": True}, {"name": "find"}]
    found = [{"type": "tool_reference", "tool_name": "late"}]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "system", "content": "For one turn.", "clear_at": "next_user_message"},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "find", "input": {}}],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}],
        },
        {"role": "system", "output_config": {"effort": "low"}},
    ]
    assert member(server).post("/v1/messages", {"messages": messages, "tools": tools}).ok
    assert (offered(engine), engine.last["reasoning_effort"]) == (["find", "late"], "low")
    assert [one["role"] for one in engine.last["messages"]] == ["user", "assistant", "tool"]


def test_deferred_tools_that_only_a_provider_could_search_are_all_offered(server, engine, member):
    tools = [{"type": "tool_search_tool_bm25_20251119"}, {"name": "late", "defer_loading": True}]
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "max_tokens": 2}
    assert "tools" in member(server).post("/v1/messages", body).headers["X-Changed-Fields"]
    assert offered(engine) == ["late"]


def test_truncation_cuts_in_large_steps_and_keeps_the_instructions(server, engine, member):
    client, history, starts = member(server), [], []
    for turn in range(60):
        history.append({"role": "user", "content": f"turn {turn} " + "moss " * 100})
        body = {"instructions": "Be brief.", "input": history, "truncation": "auto"}
        reply = client.post("/v1/responses", body | {"max_output_tokens": 2})
        system, first, *_ = engine.last["messages"]
        assert reply.ok and system["content"] == "Be brief." and first["role"] == "user"
        starts.append(first["content"])
        history.append({"role": "assistant", "content": "Noted."})
    assert "input" in reply.headers["X-Changed-Fields"] and 2 <= len(set(starts)) <= 8


def test_truncation_goes_on_if_the_engine_counts_more_than_we_did(stack, member):
    engine = stack.engine("--context", 300, models=[{"id": "tiny", "max_model_len": 4096}])
    history = [{"role": role, "content": "moss " * 200} for role in ("user", "assistant", "user")]
    reply = member(stack.server(engine)).post(
        "/v1/responses", {"input": history, "truncation": "auto"}
    )
    assert reply.ok and "input" in reply.headers["X-Changed-Fields"]
