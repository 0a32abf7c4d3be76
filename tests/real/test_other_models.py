"""Adapters, a model without a chat template and embeddings on real vLLM, and real llama.cpp."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support import spec
from tests.support.client import CHAT, chat_body, error_of, events, streamed_text
from tests.support.launched import statuses
from tests.support.processes import wait_for
from tests.support.real_engines import (
    BASE_MODEL,
    CHAT_MODEL,
    EMBEDDING_MODEL,
    RERANK_MODEL,
    START_SECONDS,
    direct,
    launch_of,
    make_model_file,
    serve_model,
)

pytestmark = pytest.mark.timeout(START_SECONDS + 300)


def test_lora_adapters_on_a_model_from_a_folder(stack, member, tmp_path):
    folder = make_model_file("folder", tmp_path / "smol")
    plain = make_model_file("adapter", tmp_path / "plain")
    templated = shutil.copytree(plain, tmp_path / "templated")
    (templated / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    models = {
        "odd": {"adapter": {"path": plain, "base": "smol"}},
        "bare": {"adapter": {"path": str(templated), "base": "smol"}},
    }
    arguments = ["--max-model-len", 512, "--max-num-seqs", 8]
    server = serve_model(stack, folder, *arguments, engine={"max_adapters": 1}, models=models)
    client, engine = member(server), direct(server)

    def ask(model):
        reply = client.chat("Hello", model=model, temperature=0, logprobs=True).json()
        assert reply.get("model") == (model or "smol"), reply
        return reply["usage"]["prompt_tokens"], reply["choices"][0]["logprobs"]["content"][0]

    def loaded():
        return [card["id"] for card in engine.get("/v1/models").json()["data"][1:]]

    base = ask("")
    with ThreadPoolExecutor() as pool:
        adapted, *_ = pool.map(ask, ["odd"] * 4)
    assert adapted[0] == base[0] and abs(adapted[1]["logprob"] - base[1]["logprob"]) > 0.01
    assert loaded() == ["odd"]
    assert (ask("bare")[0], loaded()) == (1, ["bare"])
    engine.post("/v1/unload_lora_adapter", {"lora_name": "bare"})  # as after a restart
    assert (ask("bare")[0], loaded()) == (1, ["bare"])
    assert client.chat(model="bare", headers={"X-Strict": "1"}, max_tokens=511).ok
    assert error_of(client.chat(headers={"X-Strict": "1"}, max_tokens=511), 400)
    assert str(tmp_path) not in client.get("/v1/models").text
    assert error_of(client.chat(model=plain), 404)["code"] == "model_not_found"


def test_chat_on_a_model_without_a_template(stack, member):
    server = serve_model(stack, BASE_MODEL, "--max-num-seqs", 8)
    client, fields = member(server), {"temperature": 0, "max_tokens": 8, "repetition_penalty": 2}
    completed = client.complete("User: Hello\nAssistant:", **fields).json()["choices"][0]["text"]
    reply = spec.check("CreateChatCompletionResponse", client.chat(logprobs=True, **fields).json())
    text = reply["choices"][0]["message"]["content"]
    assert text and not text[0].isspace() and completed.lstrip().startswith(text)
    assert reply["choices"][0]["logprobs"]["content"] and reply["usage"]["prompt_tokens"] == 6
    assert streamed_text(client.chat(stream=True, **fields)) == text
    assert client.chat(max_tokens=None, stop=list("aeiou \n")).ok


def test_two_models_take_turns_and_an_edit_swaps_one(stack, member, background):
    small = ["--max-num-seqs", 8]
    launches = {"chat": CHAT_MODEL, "base": BASE_MODEL}
    engines = {
        name: {"launch": launch_of(model, *small), "swap_group": "g", "min_stay_seconds": 1}
        for name, model in launches.items()
    }
    server = stack.server(engines=engines)
    client = member(server)
    assert [one["id"] for one in client.get("/v1/models").json()["data"]] == [*launches.values()]

    def ask(model, tokens):
        body = chat_body(model=model, stream=True, max_tokens=tokens, ignore_eos=True)
        *_, last, done = events(client.post(CHAT, body))
        assert (last["model"], last["choices"][0]["finish_reason"]) == (model, "length"), last
        return done

    first = background.submit(ask, CHAT_MODEL, 100)
    wait_for(
        lambda: first.done() or any(row["status"] == "running" for row in server.admin("queue")),
        START_SECONDS,
    )
    assert not first.done(), first.result()  # shows at once why a model did not load
    second = background.submit(ask, BASE_MODEL, 4)
    most_at_once = 0
    while not second.done():
        # By a flag of the server, since vLLM's Python also runs to read a model's files.
        most_at_once = max(most_at_once, len(server.children("key_guard.KeyGuard")))
        time.sleep(0.5)
    assert most_at_once == 1
    assert first.result() == second.result() == "[DONE]"
    assert statuses(server) == {"chat": "asleep", "base": "up"}

    engines["base"]["launch"] = launch_of(BASE_MODEL, "--max-model-len", 100000)
    server.write(engines=engines)
    wait_for(lambda: any(row["pending"] for row in server.admin("engines/list")))
    refused = server.cli("engines", "restart", "base", check=False, timeout=START_SECONDS)
    assert refused.returncode and "lower --max-model-len" in refused.stderr
    assert ask(BASE_MODEL, 4) == "[DONE]"


def test_embeddings(stack, member):
    model = EMBEDDING_MODEL
    client = member(serve_model(stack, model))
    sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key=client.key)
    texts = ["a cat", "a kitten", "tax law"]
    cat, kitten, tax = (
        one.embedding for one in sdk.embeddings.create(model=model, input=texts).data
    )
    assert sum(map(float.__mul__, cat, kitten)) > sum(map(float.__mul__, cat, tax)) + 0.3
    ids = {"input": [[101, 1037, 4937, 102]], "own_token_ids": True}
    by_ids = client.post("/v1/embeddings", ids).json()
    spec.check("CreateEmbeddingResponse", by_ids)
    assert by_ids["data"][0]["embedding"] == pytest.approx(cat, abs=1e-3)
    assert client.post("/v1/token_count", {"prompt": "a cat"}).json()["input_tokens"] == 4
    assert "/v1/embeddings" in error_of(client.chat(), 400)["message"]
    own_size = sdk.embeddings.create(model=model, input=["", "a cat"], dimensions=384)
    assert own_size.data[1].embedding == pytest.approx(cat, abs=1e-3)
    other_size = client.post("/v1/embeddings", {"input": "a", "dimensions": 3})
    assert "always have 384" in error_of(other_size, 400)["message"]
    assert client.post("/v1/embeddings", {"input": "a " * 900, "truncate_prompt_tokens": 8191}).ok
    for case in spec.CLIENT_CASES:
        if "embeddings" in case["path"]:
            response = client.post(case["path"], {**case["body"], "model": model})
            assert response.status_code == case["status"], response.text


def test_llama_cpp_as_the_openai_kind(stack, member, tmp_path):
    if not (program := shutil.which("llama-server")):
        pytest.skip("llama.cpp is not installed")
    command = [program, "--model", "{model}", "--port", "{port}", "--alias", "smol", "-np", "2"]
    launch = {"model": make_model_file("gguf", tmp_path / "smol.gguf"), "command": command}
    engine = {"launch": launch, "kind": "openai", "slots": 2}
    server = serve_model(stack, launch["model"], engine=engine)
    client, fields = member(server), {"temperature": 0, "max_tokens": 12, "min_p": 0.1}
    reply = client.chat("What is the capital of France?", logprobs=True, **fields)
    whole = spec.check("CreateChatCompletionResponse", reply.json())
    text = whole["choices"][0]["message"]["content"]
    assert "Paris" in text and reply.headers["X-Changed-Fields"] == "min_p"
    assert (
        streamed_text(client.chat("What is the capital of France?", stream=True, **fields)) == text
    )
    assert client.usage()["today"]["prompt_tokens"] == 2 * whole["usage"]["prompt_tokens"]
    completions = client.complete(["One, two,", "A, B,"], logprobs=1).json()
    assert len(spec.check("CreateCompletionResponse", completions)["choices"]) == 2
    assert error_of(client.chat("word " * 3000), 400)["code"] == "context_length_exceeded"
    assert client.post("/v1/responses", {"input": "Hi", "max_output_tokens": 4}).json()["output"]


def test_rerank_with_a_cross_encoder(stack, member):
    server = serve_model(stack, RERANK_MODEL, "--max-num-seqs", 8)
    client, query = member(server), "What is the capital of France?"
    documents = ["Bread needs flour. " * 90, *["Cats sleep."] * 10, "Paris is France's capital."]
    body = {"query": query, "documents": documents}
    ours, own = (one.post("/v1/rerank", body).json() for one in (client, direct(server)))
    assert ours["results"][0]["document"]["text"] == documents[-1]
    scores = [
        {one["index"]: one["relevance_score"] for one in reply["results"]} for reply in (ours, own)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
    assert client.usage()["today"]["charged_tokens"] == own["usage"]["total_tokens"]
    assert "it serves" in error_of(client.chat(), 400)["message"]
    cut = client.post("/v1/rerank", {"query": query, "documents": ["", documents[-1] * 200]}).json()
    assert [one["index"] for one in cut["results"]] == [1, 0]
    raw = body | {"use_activation": True, "max_tokens_per_query": 3}
    ours, own = (
        one.post("/v1/rerank", raw).json()["results"][0] for one in (client, direct(server))
    )
    assert ours["relevance_score"] == pytest.approx(own["relevance_score"], abs=1e-3)
    for case in spec.REQUEST_CASES:
        if "rerank" in case["path"]:
            response = client.post(case["path"], {**case["body"], "model": RERANK_MODEL})
            assert response.status_code == case["status"], response.text
