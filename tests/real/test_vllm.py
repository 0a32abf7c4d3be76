"""A chat model on real vLLM."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from bench.members import prose
from llm_server.engines.vllm import parse_vitals
from tests.support import batch_clients, spec
from tests.support.batches import charged, ended, lines, results, start, used
from tests.support.client import CHAT, Client, chat_body, error_of, events, streamed_text
from tests.support.processes import wait_for
from tests.support.real_engines import CHAT_MODEL, START_SECONDS, direct, serve_model

pytestmark = pytest.mark.timeout(START_SECONDS + 300)

CONTEXT = 2048
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SHAPE = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"name": "visit", "parameters": SHAPE, "strict": True}  # else vLLM lets it ramble


@pytest.fixture(scope="module")
def server(module_stack):
    arguments = ["--max-model-len", CONTEXT, "--max-num-seqs", 8]
    arguments += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    tiers = {"default": {"max_output_tokens": 80}, "brief": {"max_output_tokens": 3}, "long": {}}
    return serve_model(module_stack, CHAT_MODEL, *arguments, tiers=tiers, batches={})


@pytest.fixture
def client(server, member):
    return member(server)


@pytest.fixture
def sdk(client):
    return openai.OpenAI(base_url=f"{client.url}/v1", api_key=client.key, max_retries=0)


def test_the_openai_sdk_gets_the_engines_own_answer_plain_and_streamed(server, client, sdk):
    request = {"model": CHAT_MODEL, "messages": QUESTION, "temperature": 0, "max_tokens": 12}
    own = direct(server).post(CHAT, request).json()
    reply = sdk.chat.completions.create(**request)
    usage = {"include_usage": True}
    *chunks, last = sdk.chat.completions.create(**request, stream=True, stream_options=usage)
    text = own["choices"][0]["message"]["content"]
    assert "Paris" in text and reply.choices[0].message.content == text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert reply.choices[0].finish_reason == own["choices"][0]["finish_reason"]
    assert reply.usage.total_tokens == last.usage.total_tokens == own["usage"]["total_tokens"]
    assert client.usage()["today"]["prompt_tokens"] == 2 * own["usage"]["prompt_tokens"]


def test_replies_and_chunks_fit_the_spec(client):
    fields = {"n": 2, "logprobs": True, "top_logprobs": 2, "temperature": 0}
    reply = client.chat(**fields)
    assert len(spec.check("CreateChatCompletionResponse", reply.json())["choices"]) == 2
    assert not re.search("vllm|token_ids|stop_reason", reply.text)
    for chunk in events(client.chat(stream=True, **fields))[:-1]:
        spec.check("CreateChatCompletionStreamResponse", chunk)


def test_scoring_token_ids_with_echo(client):
    reply = client.complete([[504, 3575, 282], [57, 744]], echo=True, logprobs=1, max_tokens=0)
    choices = spec.check("CreateCompletionResponse", reply.json())["choices"]
    for choice, count in zip(choices, (3, 2), strict=True):
        logprobs = choice["logprobs"]
        assert [len(column) for column in logprobs.values()] == [count] * 4
        assert "".join(logprobs["tokens"]) == choice["text"] and logprobs["token_logprobs"][1] < 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_fifth_stop_gives_what_the_engines_own_stop_gives(client, stream):
    def text(*stops):
        reply = client.chat(
            messages=QUESTION, temperature=0, max_tokens=20, stop=stops, stream=stream
        )
        return streamed_text(reply) if stream else reply.json()["choices"][0]["message"]["content"]

    assert text("1a", "2a", "3a", "4a", "ce is") == text("ce is") == "The capital of Fran"


def test_json_schema_and_a_tool_call(sdk):
    request = {"model": CHAT_MODEL, "messages": QUESTION, "temperature": 0}
    layout = {"type": "json_schema", "json_schema": {"name": "a", "schema": SHAPE}}
    reply = sdk.chat.completions.create(**request, response_format=layout)
    assert json.loads(reply.choices[0].message.content).keys() == {"city"}
    request["tools"] = [{"type": "function", "function": TOOL}]
    request["tool_choice"] = {"type": "function", "function": {"name": "visit"}}
    with sdk.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for (choice,) in (streamed.choices, sdk.chat.completions.create(**request).choices):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "visit")
        assert json.loads(call.function.arguments).keys() == {"city"}


def test_responses(client, sdk):
    request = {"model": CHAT_MODEL, "input": QUESTION, "temperature": 0}
    assert "Paris" in sdk.responses.create(**request, instructions="Be brief.").output_text
    request["tools"] = [{"type": "function", **TOOL}]
    forced = {**request, "tool_choice": {"type": "function", "name": "visit"}}
    for event in events(client.post("/v1/responses", {**forced, "stream": True})):
        spec.check("ResponseStreamEvent", event)
    with sdk.responses.stream(**forced) as stream:
        (call,) = stream.get_final_response().output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    request["input"] = [*QUESTION, call.model_dump(exclude_none=True), result]
    assert spec.check("Response", client.post("/v1/responses", request).json())["output"]


def test_messages(client):
    messages = anthropic.Anthropic(base_url=client.url, api_key=client.key, max_retries=0).messages
    request = {"model": CHAT_MODEL, "messages": QUESTION}
    request["system"] = [{"type": "text", "text": "Be brief."}]
    with messages.stream(**request, max_tokens=12, extra_body={"temperature": 0}) as stream:
        reply = stream.get_final_message()
    assert "Paris" in reply.content[0].text
    assert reply.usage.input_tokens == messages.count_tokens(**request).input_tokens
    tools = [{"name": "visit", "input_schema": SHAPE, "strict": True}]
    choice = {"type": "tool", "name": "visit"}
    called = messages.create(
        **request, max_tokens=80, tools=tools, tool_choice=choice, extra_body={"temperature": 0}
    )
    assert (called.stop_reason, called.content[-1].input.keys()) == ("tool_use", {"city"})


def test_the_prefix_cache_is_cheaper_and_is_not_shared(server, client, member):
    def cached(caller):
        usage = caller.chat("a long story " * 100, max_tokens=1).json()["usage"]
        return usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)

    assert [bool(cached(one)) for one in (client, client, member(server))] == [False, True, False]
    second, first = client.usage()["recent"]
    assert second["charged_tokens"] < first["charged_tokens"] / 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_engine(server, member, stream):
    def running():
        metrics = direct(server).get("/metrics").text
        return float(re.search(r"(?m)^vllm:num_requests_running\S* (.*)", metrics)[1])

    client = member(server, tier="long")
    with client.open(chat_body(max_tokens=1900, ignore_eos=True, stream=stream)):
        wait_for(running)
    wait_for(lambda: not running(), 5)
    assert wait_for(lambda: client.usage()["recent"])[0]["charged_tokens"] > 0


@pytest.mark.parametrize("stream", [False, True])
def test_the_engines_refusals_are_real_400s(client, stream):
    too_long = client.chat("word " * CONTEXT, stream=stream)
    assert error_of(too_long, 400)["code"] == "context_length_exceeded"
    assert error_of(client.chat(logit_bias={"999999": 1}, stream=stream), 400)["param"]
    assert client.usage()["today"]["requests"] == 0


@pytest.mark.parametrize(
    "case",
    [case for case in spec.CLIENT_CASES if "embeddings" not in case["path"]],
    ids=lambda case: case["name"],
)
def test_what_real_clients_send(server, member, case):
    body = json.dumps(case["body"]).replace("MODEL", CHAT_MODEL).encode()
    path = case["path"].replace("MODEL", CHAT_MODEL)
    response = member(server, tier="brief").post(path, body, case.get("headers"))
    assert response.status_code == case["status"], response.text
    if response.ok and case["body"].get("stream"):
        assert not any("error" in event for event in events(response))


def outline(response):
    """The status, and for a reply, the parts that llm-server reads."""
    if not response.ok:
        return response.status_code, sorted(response.json()["error"])
    is_stream = "event-stream" in response.headers["Content-Type"]
    parts = events(response)[:-1] if is_stream else [response.json()]
    choices = [choice for part in parts for choice in part.get("choices", ())]
    return {
        "error": any("error" in part for part in parts),
        "ends": sorted(
            (one["index"], one["finish_reason"]) for one in choices if one["finish_reason"]
        ),
        "roles": sum("role" in (one.get("delta") or one.get("message")) for one in choices),
        "made": {part["usage"]["completion_tokens"] for part in parts if part.get("usage")},
    }


LIVE_USAGE = {"include_usage": True, "continuous_usage_stats": True}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"n": 2, "stream": True},
        {"n": 2, "stream": True, "stream_options": LIVE_USAGE},
        {"stop": list("abcde")},
        {"stop": [""]},
        {"top_p": 0},
        {"tools": []},
        {"tool_choice": "auto"},
        {"top_logprobs": 2},
        {"n": 2, "temperature": 0},
        {"repetition_penalty": 0},
        {"frequency_penalty": 3},
        {"max_tokens": 0},
        {"min_tokens": 9},
        {"stream_options": LIVE_USAGE},
        {"model": "other"},
        {"logit_bias": {"999999": 1}},
        {"logit_bias": {"999999": 1}, "stream": True},
        {"messages": [{"role": "user", "content": "word " * CONTEXT}]},
    ],
    ids=lambda fields: str(fields)[:50],
)
def test_the_scripted_engine_refuses_and_answers_as_vllm_does(server, stack, fields):
    scripted = Client(stack.engine("--context", CONTEXT).url, "")
    body = chat_body(ignore_eos=True, max_tokens=2) | fields
    assert outline(scripted.post(CHAT, body)) == outline(direct(server).post(CHAT, body))


@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_a_long_plain_reply_is_the_engines_own_though_we_stream_it(server, client, path):
    text = "The river runs past the old mill. " * 80
    request = {"model": CHAT_MODEL, "temperature": 0, "max_tokens": 20}
    if path == CHAT:
        request |= {"messages": [{"role": "user", "content": text}], "logprobs": True}
        request["top_logprobs"] = 2
    else:
        request |= {"prompt": text, "logprobs": 2, "echo": True}
    own, ours = (one.post(path, request).json() for one in (direct(server), client))
    assert "first_token_ms" in client.usage()["recent"][0]
    assert ours["usage"]["total_tokens"] == own["usage"]["total_tokens"]

    def rounded(reply):
        choice = reply["choices"][0]
        logprobs = {name: value for name, value in choice["logprobs"].items() if value}
        said = choice.get("text") or choice["message"]["content"]
        return (
            said,
            choice["finish_reason"],
            re.sub(r"-?\d+\.\d+(e-\d+)?", "0", json.dumps(logprobs, sort_keys=True)),
        )

    assert rounded(ours) == rounded(own)


def test_greedy_text_under_load_is_the_same_as_without_the_pacer(server, stack):
    prompts = [
        f"{prose(random.Random(size), size)}\nThat story is about" for size in (900, 700, 500)
    ]
    prompts += ["The capital of France is", "One, two, three,", "def fibonacci(n):"]
    fields = {"model": CHAT_MODEL, "temperature": 0, "max_tokens": 16}

    def texts(one):
        def ask(prompt, priority):
            body = {"prompt": prompt, "priority": priority, **fields}
            reply = direct(one).post("/v1/completions", body, timeout=600)
            return reply.json()["choices"][0]["text"]

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(ask, prompts, [2, 1, 1, 0, 0, 0]))

    plain = serve_model(stack, CHAT_MODEL, "--max-model-len", CONTEXT, engine={"pacing": False})
    assert [one.admin("engines/list")[0]["pacer"] for one in (server, plain)] == ["on", "off"]
    assert texts(server) == texts(plain)
    assert parse_vitals(direct(server).get("/metrics").text).pacer == "on"


@pytest.mark.parametrize("stream", [False, True])
def test_the_schemas_and_histories_that_tools_send(client, stream):
    for case in spec.REQUEST_CASES:
        if case["name"].startswith(("chat-", "responses-")) and "image" not in case["name"]:
            reply = client.post(
                case["path"], case["body"] | {"model": CHAT_MODEL, "stream": stream}
            )
            assert reply.ok and '"error":{' not in reply.text, (case["name"], reply.text)
    shape = {
        "properties": {"a": {"$ref": "City"}},
        "required": ["a"],
        "$defs": {"city": SHAPE | {"$id": "City"}},
    }
    wanted = {
        "type": "json_schema",
        "json_schema": {"schema": shape | {"type": "object", "additionalProperties": False}},
    }
    reply = client.chat(response_format=wanted, max_tokens=60, temperature=0, stream=stream)
    text = streamed_text(reply) if stream else reply.json()["choices"][0]["message"]["content"]
    assert json.loads(text)["a"]["city"] in ("Paris", "Rome")
    # The empty prompt has passed. This model then has no marks for a suffix.
    assert "FIM" in error_of(client.complete("", suffix="x", stream=stream), 400)["message"]


def test_a_batch_is_charged_what_the_engine_counted(server, member):
    client = member(server, "batcher")
    body = {"messages": QUESTION, "temperature": 0, "max_tokens": 12}
    output, errors = results(client, ended(client, start(client, lines(10, body)), 200))
    assert not errors and all("Paris" in str(one["response"]["body"]) for one in output)
    assert charged(server, "batcher") == used(output)


@pytest.mark.parametrize("run", [batch_clients.inspect_ai, batch_clients.curator])
def test_a_real_client_of_batches(client, run, tmp_path):
    answers = run(f"{client.url}/v1", client.key, CHAT_MODEL, tmp_path)
    assert len(answers) == 2 and "Paris" in answers[0] and "Rome" in answers[1]
    assert [one["status"] for one in client.get("/v1/batches").json()["data"]] == ["completed"]
