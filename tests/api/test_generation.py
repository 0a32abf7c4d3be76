import json
import time

import openai
import pytest

from tests.support import spec
from tests.support.client import CHAT, chat_body, error_of, events, script, streamed_text
from tests.support.processes import wait_for

TOOLS = [{"type": "function", "function": {"name": "depth", "parameters": {"type": "object"}}}]
FOUR_STOPS = ["a1", "a2", "a3", "a4"]


@pytest.mark.parametrize("case", spec.CLIENT_CASES, ids=lambda case: case["name"])
def test_what_real_clients_send(client, case):
    model = "embedder" if "embeddings" in case["path"] else "tiny"
    body = json.dumps(case["body"]).replace('"MODEL"', f'"{model}"').encode()
    response = client.post(case["path"].replace("MODEL", model), body, case.get("headers"))
    assert response.status_code == case["status"], response.text
    assert response.headers["Access-Control-Allow-Origin"] == "*"
    if case["status"] != 200:
        spec.check("ErrorResponse", response.json())
    elif case["body"].get("stream"):
        assert not any("error" in event for event in events(response))


def test_the_openai_sdk_plain_and_streamed(client):
    sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key=client.key)
    request = {"model": "gpt-4o-mini", **chat_body()}
    reply = sdk.chat.completions.create(**request)
    assert (reply.model, reply.choices[0].message.content) == ("tiny", "w0 w1 w2 w3")
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 4)
    with sdk.chat.completions.stream(**request) as stream:
        assert (
            "".join(event.delta for event in stream if event.type == "content.delta")
            == "w0 w1 w2 w3"
        )


@pytest.mark.parametrize(
    "fields", [{}, {"n": 2, "logprobs": True, "top_logprobs": 1}, {"tools": TOOLS}]
)
def test_chat_fits_the_spec_and_hides_the_engine(client, fields):
    content = script(
        say=["a", "b"], reasoning=["hm"], calls=[["depth", ["{", "}"]]] if "tools" in fields else []
    )
    plain = client.chat(content, **fields)
    spec.check("CreateChatCompletionResponse", plain.json())
    stream = client.chat(content, stream=True, stream_options={"include_usage": True}, **fields)
    *chunks, usage, _ = events(stream)
    for chunk in [*chunks, usage]:
        spec.check("CreateChatCompletionStreamResponse", chunk)
    assert usage["choices"] == []
    assert usage["usage"] == plain.json()["usage"]
    for private in ("vllm", "token_ids", "stop_reason", "engine-id", "/srv"):
        assert private not in plain.text + stream.text + client.get("/v1/models").text


def test_tool_calls_and_reasoning_arrive_whole(client):
    content = script(
        say=[], reasoning=["Let ", "me"], calls=[["depth", ['{"at":', "1}"]], ["depth", ["{}"]]]
    )
    calls = [("call0", '{"at":1}'), ("call1", "{}")]
    sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key=client.key)
    request = {"model": "", **chat_body(content, tools=TOOLS)}
    with sdk.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    # With a fifth stop, a plain reply is put together from the engine's stream.
    joined = sdk.chat.completions.create(**request, stop=[*FOUR_STOPS, "a5"])
    for reply in (sdk.chat.completions.create(**request), streamed, joined):
        choice = reply.choices[0]
        assert [(call.id, call.function.arguments) for call in choice.message.tool_calls] == calls
        assert (choice.finish_reason, choice.message.reasoning) == ("tool_calls", "Let me")


def test_chunks_have_no_usage_unless_asked(client):
    *chunks, done = events(client.chat(stream=True))
    assert done == "[DONE]"
    assert all("usage" not in chunk and chunk["choices"] for chunk in chunks)
    assert client.usage()["today"]["completion_tokens"] == 4


def test_text_survives_any_framing(client):
    said = ["café ", "海\u2028", "🌊\x85\r\n"]
    response = client.chat(script(say=said, bytewise=True), stream=True)
    assert streamed_text(response) == "".join(said)
    assert all(line.startswith("data: ") for line in response.text.splitlines() if line)


def test_each_token_is_passed_on_before_the_next_exists(client, engine):
    body = chat_body(script(say=["first", "never"], hang_after=1), stream=True)
    with client.post(CHAT, body, stream=True) as response:
        lines = response.iter_lines(None)
        assert any(b"first" in line for line in lines)
        assert engine.state()["running"] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_list_of_prompts_runs_in_batches_and_keeps_its_order(client, engine, stream):
    engine.set()
    prompts = [f"p{i}" for i in range(5)]
    response = client.complete(prompts, n=2, echo=True, max_tokens=1, logprobs=1, stream=stream)
    replies = events(response)[:-1] if stream else [response.json()]
    choices = [
        choice
        for reply in replies
        for choice in spec.check("CreateCompletionResponse", reply)["choices"]
    ]
    assert {choice["index"]: choice["text"] for choice in choices} == {
        i: f"p{i // 2}w0" for i in range(10)
    }
    assert set(choices[0]["logprobs"]) == {
        "tokens",
        "token_logprobs",
        "top_logprobs",
        "text_offset",
    }
    assert engine.state()["peak"] == 4
    today = client.usage()["today"]
    assert (today["requests"], today["prompt_tokens"], today["completion_tokens"]) == (1, 5, 10)


def test_n_beyond_the_callers_slots_is_refused(client):
    assert error_of(client.chat(n=5), 400)["message"] == "5 is greater than the maximum of 4 - 'n'"


@pytest.mark.parametrize("stream", [False, True])
def test_a_fifth_stop_holds_across_chunks_and_stops_the_engine(client, engine, stream):
    aborted = engine.state()["aborted"]
    content = script(say=["one E", "ND", " two", "x"], hang_after=3)
    response = client.chat(content, stop=[*FOUR_STOPS, "", "END"], stream=stream)
    text = (
        streamed_text(response) if stream else response.json()["choices"][0]["message"]["content"]
    )
    assert text == "one "
    assert '"finish_reason":"stop"' in response.text
    assert engine.last["stop"] == FOUR_STOPS
    assert client.usage()["today"]["completion_tokens"] == 2
    wait_for(lambda: engine.state()["aborted"] == aborted + 1)


def test_a_fifth_stop_ignores_the_echoed_prompt(client):
    reply = client.complete("say w1 ", echo=True, stop=[*FOUR_STOPS, "w1"]).json()
    assert reply["choices"][0]["text"] == "say w1 w0 "


def test_an_engines_refusal_is_a_real_400_on_a_stream_and_costs_nothing(client):
    assert (
        error_of(client.chat(logit_bias={"9999999": 1}, stream=True), 400)["param"] == "logit_bias"
    )
    assert error_of(client.chat("x" * 20000, stream=True), 400)["code"] == "context_length_exceeded"
    assert "/opt" not in error_of(client.chat(script(status=400)), 400)["message"]
    assert client.usage()["today"]["requests"] == 0


def test_an_engine_that_refuses_prompt_plus_limit_gets_what_fits(client, engine):
    content = script(old_context_rule=True, prompt_tokens=4000, length=2)
    assert client.chat(content, max_tokens=500).status_code == 200
    assert [body["max_tokens"] for body in engine.bodies[-2:]] == [500, 96]


@pytest.mark.parametrize("stream", [False, True])
def test_a_strict_client_is_told_when_the_context_would_lower_its_limit(client, stream):
    options = {"headers": {"X-Strict": "1"}, "max_tokens": 500, "stream": stream}
    for response in (
        client.chat(script(prompt_tokens=4000), **options),
        client.complete(["a", "x" * 16_000], **options),
        client.complete([[1], [1] * 4000], **options),
    ):
        assert error_of(response, 400)["code"] == "context_length_exceeded"
    assert client.usage()["today"]["requests"] == 0
    assert client.complete(["a", "x" * 8000], **options).ok


@pytest.mark.parametrize("fault", ["cut_after", "error_after"])
def test_a_stream_that_breaks_ends_in_an_error_and_is_refunded(client, fault):
    *chunks, last = events(client.chat(script(**{fault: 2}, pause=0.05), stream=True))
    assert len(chunks) == 3
    assert last["error"]["code"] == "engine_error"
    usage = client.usage()
    assert (usage["today"]["charged_tokens"], usage["recent"][0]["outcome"]) == (0, "engine_error")


def test_a_failure_before_any_output_is_retried_once(client, engine):
    assert client.chat(client.key[-8:] + script(status=500, failures=1)).status_code == 200
    before = len(engine.bodies)
    error = error_of(client.chat(script(status=500)), 502)
    assert (error["code"], len(engine.bodies) - before) == ("engine_error", 2)
    assert "/opt" not in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_and_stops_the_engine(site, member, engine, stream):
    client = member(site.server, tier="single")
    running = client.hold(stream=stream)
    wait_for(lambda: engine.state()["running"] == 1)
    waiting = client.hold(stream=stream)
    wait_for(lambda: client.usage()["waiting"] == 1)
    waiting.close()
    wait_for(lambda: client.usage()["waiting"] == 0, 1)
    time.sleep(0.3)
    running.close()
    wait_for(lambda: engine.state()["running"] == 0, 1)
    usage = wait_for(lambda: (found := client.usage())["running"] == 0 and found, 1)
    ran, waited = usage["recent"]
    assert (ran["outcome"], waited["outcome"], waited["charged_tokens"]) == (
        "aborted",
        "aborted",
        0,
    )
    assert ran["prompt_tokens"] > 0
    assert ran["completion_tokens"] > 0


def test_only_allowed_fields_and_no_headers_reach_the_engine(client, member, site, engine):
    body = chat_body(priority=-1, cache_salt="mine", temperature=None, top_k=5)
    response = client.post(CHAT, body, {"X-Vllm-Priority": "-9", "X-Request-Id": "mine"})
    assert response.headers["X-Changed-Fields"] == "priority, cache_salt"
    request = engine.state()["requests"][-1]
    assert set(request["headers"]) == {"host", "content-type", "content-length"}
    assert set(request["body"]) == {
        "model",
        "messages",
        "max_tokens",
        "stream",
        "top_k",
        "cache_salt",
    }
    client.chat()
    member(site.server).chat()
    salts = [body["cache_salt"] for body in engine.bodies[-3:]]
    assert salts[0] == salts[1] != salts[2]


def test_receipts(client):
    served = client.chat(script(prompt_tokens=110, cached=100), frequency_penalty=9)
    refused = client.chat(temperature=3)
    assert int(served.headers["X-Queue-Time-Ms"]) >= 0
    second, first = client.usage()["recent"]
    assert (first["id"], second["id"]) == (
        served.headers["X-Request-Id"],
        refused.headers["X-Request-Id"],
    )
    assert (first["charged_tokens"], first["changed"]) == (
        10 + 10 + 4,
        {"frequency_penalty": "clamped to 2"},
    )
    assert second["cause"] == "3 is greater than the maximum of 2 - 'temperature'"


def test_a_large_reply_arrives_whole(client):
    reply = client.complete("x" * 12000, echo=True, n=4, logprobs=1, max_tokens=1000).json()
    assert [choice["text"][-5:] for choice in reply["choices"]] == [" w999"] * 4


def test_batches_that_ran_before_a_refusal_are_paid_for(client):
    error_of(client.complete(["a"] * 4 + ["x" * 20_000]), 400)
    assert client.usage()["today"]["completion_tokens"] == 16
