"""What RAG tools, editors and schema libraries send. tests/real sends the same to vLLM."""

import json

import pytest

from tests.support.client import CHAT, error_of
from tests.support.spec import REQUEST_CASES


@pytest.fixture(scope="module")
def engines(module_stack):
    embedder = module_stack.engine(
        "--model", "embedder", "--embed", "--context", "512", matryoshka=False
    )
    return {"tiny": module_stack.engine(), "embedder": embedder}


@pytest.fixture(scope="module")
def server(module_stack, engines):
    limits = {"requests_per_minute": 60, "tokens_per_minute": 90_000, "max_output_tokens": 50}
    server = module_stack.server(
        engines={name: {"url": engine.url} for name, engine in engines.items()},
        models={"tiny": {"capabilities": {"tools": True, "images": True}}},
        tiers={"default": limits},
    )
    server.wait_for_engines("up", "up")
    return server


@pytest.mark.parametrize("case", REQUEST_CASES, ids=lambda case: case["name"])
def test_a_reported_request(server, engines, member, case):
    model = "embedder" if case["name"].startswith(("rerank", "embeddings")) else "tiny"
    body = case["body"] and json.dumps(case["body"] | {"model": model})
    reply = member(server).request(case.get("method", "POST"), case["path"], data=body)
    assert reply.status_code == case["status"], reply.text
    assert all(words in reply.text for words in case.get("reply_has", ()))
    seen = body and json.dumps(engines[model].last, separators=(",", ":"))
    assert all(words in seen for words in case.get("engine_sees", ()))
    assert not any(words in seen for words in case.get("engine_never_sees", ()))


def test_other_dimensions_are_refused_with_the_models_own(server, member):
    reply = member(server).post("/v1/embeddings", {"input": "a", "dimensions": 2})
    assert "always have 3 dimensions" in error_of(reply, 400)["message"]


def test_the_model_list_tells_limits_and_capabilities(server, member):
    chat, embedder = member(server).get("/v1/models").json()["data"]
    assert (chat["context_length"], chat["max_output_tokens"], chat["supports_vision"]) == (
        4096,
        50,
        True,
    )
    assert "tools" in chat["supported_parameters"] and "reasoning" not in chat["capabilities"]
    assert chat["architecture"]["input_modalities"] == ["text", "image"]
    can = embedder["capabilities"]
    assert (can["embeddings"], can["tools"], embedder["max_output_tokens"]) == (True, False, None)


@pytest.mark.parametrize(
    "body",
    [{"messages": []}, b"{", {"model": "none", "messages": [{"role": "user", "content": "a"}]}],
)
def test_a_refusal_has_the_rate_limit_headers(server, member, body):
    reply = member(server, limits={"requests_per_minute": 7}).post(CHAT, body)
    assert reply.status_code in (400, 404)
    assert [reply.headers[f"x-ratelimit-limit-{one}"] for one in ("requests", "tokens")] == [
        "7",
        "90000",
    ]
