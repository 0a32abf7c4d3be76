"""The catalog, models without a template, adapters, other kinds of engine, embeddings."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests

from tests.support import spec
from tests.support.client import error_of, events, script, streamed_text
from tests.support.tools import python_tool

OLD_CLIENT = """
import sys, openai
openai.api_base, openai.api_key, call = sys.argv[1:]
ask = dict(model="gpt-4o-mini", max_tokens=2, temperature=None)
hello = [{"role": "user", "content": "Hello"}]
assert openai.ChatCompletion.create(messages=hello, **ask).choices[0].message.content == "w0 w1"
chunks = openai.Completion.create(prompt="a", stream=True, **ask)
assert "".join(chunk.choices[0].text for chunk in chunks) == "w0 w1"
ask["functions"] = [{"name": "depth", "parameters": {"type": "object"}}]
asked = [{"role": "user", "content": call}]
chat = openai.ChatCompletion.create
choice = chat(messages=asked, function_call={"name": "depth"}, **ask).choices[0]
assert choice.finish_reason == "function_call"
assert dict(choice.message.function_call) == {"name": "depth", "arguments": "{}"}
result = {"role": "function", "name": "depth", "content": "12"}
assert chat(messages=[*asked, choice.message, result], **ask).choices[0].message.content
try:
    openai.Completion.create(model="nope", prompt="a")
except openai.error.InvalidRequestError as error:
    print(error)
"""


def listed(client):
    return [
        card["id"]
        for card in spec.check("ListModelsResponse", client.get("/v1/models").json())["data"]
    ]


def test_the_list_shows_what_the_caller_may_use(site, client, member):
    assert listed(client)[0] == "tiny"
    assert set(listed(client)) == {
        "tiny",
        "gpt-4o-mini",
        "base",
        "embedder",
        "llama",
        "bloom",
        "poet",
        "cook",
    }
    assert client.get("/v1/models/tiny").json()["max_model_len"] == 4096
    restricted = member(site.server, tier="restricted")
    assert listed(restricted) == ["tiny", "embedder", "gpt-4o-mini"]
    assert (
        error_of(restricted.chat(model="base"), 404)["message"] == "The model `base` does not exist"
    )
    error_of(restricted.get("/v1/models/base"), 404)
    assert error_of(restricted.chat("x" * 500), 400)["code"] == "context_length_exceeded"
    assert listed(member(site.server, limits={"models": ["base"]})) == ["base"]


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_openai_0_28(client, engine):
    python = python_tool("openai-0.28", "openai==0.28.1") / "python"
    call = script(say=[], calls=[["depth", ["{}"]]])
    done = subprocess.run(
        [python, "-c", OLD_CLIENT, f"{client.url}/v1/", client.key, call],
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == "The model `nope` does not exist", done.stderr
    asked, result = engine.last["messages"][1:]
    assert result["tool_call_id"] == asked["tool_calls"][0]["id"]


def test_chat_on_a_model_without_a_template(site, client):
    content = script(say=[" ", " Hi", " there\nUS", "ER: more", "x"])
    fields = {"model": "base", "max_tokens": 9, "logprobs": True, "top_logprobs": 1}
    reply = spec.check("CreateChatCompletionResponse", client.chat(content, **fields).json())
    choice = reply["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Hi there", "stop")
    assert choice["logprobs"]["content"][1]["top_logprobs"][0]["token"] == " Hi"
    assert reply["usage"]["completion_tokens"] == 4
    assert site.base.last["prompt"] == f"User: {content}\nAssistant:"
    stream = client.chat(content, stream=True, **fields)
    assert streamed_text(stream) == "Hi there"
    for chunk in events(stream)[:-1]:
        spec.check("CreateChatCompletionStreamResponse", chunk)


def test_adapters_load_once_reload_and_make_room(site, member, engine):
    clients = [member(site.server) for _ in range(6)]
    for name in list(engine.state()["adapters"]):  # as after a restart
        requests.post(f"{engine.url}/v1/unload_lora_adapter", json={"lora_name": name})
    loads = engine.state()["loads"]
    with ThreadPoolExecutor(6) as pool:
        assert {
            reply.json()["model"] for reply in pool.map(lambda one: one.chat(model="cook"), clients)
        } == {"cook"}
    assert engine.state()["loads"] == loads + 1
    assert "chat_template" not in engine.last
    for name in ("poet", "cook", "judge"):
        assert clients[0].complete(model=name).status_code == 200
    assert engine.state()["adapters"] == {
        name: str(site.folder / name) for name in ("cook", "judge")
    }
    requests.post(f"{engine.url}/v1/unload_lora_adapter", json={"lora_name": "cook"})
    assert clients[0].chat(model="cook", stream=True).status_code == 200
    assert clients[0].chat(model="").json()["model"] == "tiny"
    error_of(clients[0].chat(model=str(site.folder / "cook")), 404)


def test_an_adapter_is_prompted_with_its_own_template(client, engine):
    assert client.chat(model="poet", chat_template="{{ evil }}").status_code == 200
    assert engine.last["chat_template"].endswith("<poem>")
    engine.set(trust_templates=False)
    try:
        assert client.chat("{{ 7 * 7 }}", model="poet").json()["choices"][0]["message"]["content"]
    finally:
        engine.set(trust_templates=True)
    assert engine.last["prompt"] == "<s><user>{{ 7 * 7 }}\n<poem>"


def test_the_openai_kind_gets_no_vllm_fields(site, client):
    response = client.chat(model="llama", top_k=5, min_tokens=2, seed=1, stream=True)
    assert streamed_text(response) == "w0 w1 w2 w3"
    assert response.headers["X-Changed-Fields"] == "min_tokens, top_k"
    assert set(site.other.last) == {
        "model",
        "messages",
        "seed",
        "max_tokens",
        "stream",
        "stream_options",
    }
    assert site.other.last["stream_options"] == {"include_usage": True}
    assert client.usage()["today"]["completion_tokens"] == 4


def test_petals(site, client):
    reply = spec.check(
        "CreateChatCompletionResponse", client.chat(model="bloom", temperature=0.5, top_k=9).json()
    )
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (
        "w0 w1 w2 w3",
        "length",
    )
    assert reply["usage"] == {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}
    assert site.other.last == {
        "model": "bloom",
        "inputs": "User: Hello\nAssistant:",
        "max_new_tokens": "4",
        "do_sample": "1",
        "temperature": "0.5",
        "top_k": "9",
    }
    assert (
        streamed_text(client.chat(script(say=[" Hi", "\nUser: no"]), model="bloom", stream=True))
        == "Hi"
    )
    ended = client.complete(
        [script(say=["end", "</s>"]), "b"], model="bloom", temperature=0
    ).json()["choices"]
    assert [(one["text"], one["finish_reason"]) for one in ended] == [
        ("end", "stop"),
        ("w0 w1 w2 w3", "length"),
    ]
    assert site.other.last["do_sample"] == "0"
    assert (
        "http_api" not in error_of(client.chat(script(status=500), model="bloom"), 502)["message"]
    )
    assert error_of(client.complete([1, 2], model="bloom"), 400)["param"] == "prompt"


@pytest.mark.parametrize(
    ("given", "sizes"),
    [("abcd", [2]), (["a", "b" * 8], [1, 3]), ([5, 6], [2]), ([[5], [6, 7]], [1, 2])],
)
@pytest.mark.parametrize("encoding", ["float", "base64"])
def test_embeddings(client, given, sizes, encoding):
    own = {"own_token_ids": True}
    body = {"input": given, "encoding_format": encoding, **own}
    reply = client.post("/v1/embeddings", body).json()
    spec.check("CreateEmbeddingResponse", reply)
    assert isinstance(reply["data"][0]["embedding"], str) == (encoding == "base64")
    assert client.usage()["today"]["charged_tokens"] == sum(sizes)
    sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key=client.key)
    made = sdk.embeddings.create(model="embedder", input=given, extra_body=own)
    assert [item.embedding[0] for item in made.data] == sizes


def test_a_model_on_the_wrong_route_names_the_right_ones(client):
    assert "it serves /v1/embeddings" in error_of(client.chat(model="embedder"), 400)["message"]
    for model in ("tiny", "bloom"):
        response = client.post("/v1/embeddings", {"model": model, "input": "a"})
        assert "it serves /v1/chat/completions" in error_of(response, 400)["message"]
    assert (
        error_of(client.post("/v1/embeddings", {"model": "llama", "input": "a"}), 400)["param"]
        == "model"
    )


def test_token_counts_are_rate_limited_and_cost_no_tokens(site, member):
    client = member(site.server, limits={"requests_per_minute": 4})
    hello = [{"role": "user", "content": "Hello there"}]
    for body, count in (
        ({"prompt": "x" * 40}, 11),
        ({"messages": hello}, 3),
        ({"model": "bloom", "messages": hello}, 4),
        ({"model": "llama", "prompt": "a b"}, 2),
    ):
        assert client.post("/v1/token_count", body).json()["input_tokens"] == count
    error_of(client.post("/v1/token_count", {"prompt": "a"}), 429)
    assert client.usage()["today"]["charged_tokens"] == 0


@pytest.mark.parametrize("model", ["base", "bloom"])
def test_a_rendered_chat_goes_on_with_a_prefilled_answer(site, client, model):
    messages = [{"role": "user", "content": script(say=[" two"])}]
    messages += [{"role": "assistant", "content": "One,"}]
    reply = client.post("/v1/messages", {"model": model, "messages": messages, "max_tokens": 4})
    assert reply.json()["content"][0]["text"] == " two"
    sent = site.base.last["prompt"] if model == "base" else site.other.last["inputs"]
    assert sent.endswith("\nAssistant: One,")


def test_a_text_longer_than_one_piece_is_counted_exactly(client):
    body = {"model": "llama", "prompt": "word " * 50_000}
    assert client.post("/v1/token_count", body).json()["input_tokens"] == 50_000


def test_the_tokenizer_counts_a_prompt_whose_reply_we_cut_short(client):
    reply = client.complete(f"a b {script(pause=0.5)}", model="llama", stop=[*"ABCD", "w1"])
    assert reply.json()["usage"]["prompt_tokens"] == 5
