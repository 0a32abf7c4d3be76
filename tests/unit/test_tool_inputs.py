"""Schemas, image URLs and search inputs, as tools and libraries write them."""

import pytest

from llm_server.protocol.errors import ApiError
from tests.support.policy import HELLO, chat, plan

SLOW = {"type": "object", "properties": {"a": {"type": "string", "pattern": "^.{1,800}$"}}}
PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("strict", "choice", "counts"),
    [
        (None, "auto", False),
        (None, "required", True),
        (None, {"function": {"name": "slow"}}, True),
        (True, "auto", True),
        (True, "none", False),
        (True, {"function": {"name": "quick"}}, False),
    ],
)
def test_only_what_vllm_compiles_counts(strict, choice, counts):
    tools = [tool("quick", {"type": "object"}, strict=True), tool("slow", SLOW, strict=strict)]
    if counts:
        with pytest.raises(ApiError, match="too slow"):
            chat(tools=tools, tool_choice=choice)
    else:
        assert len(chat(tools=tools, tool_choice=choice).sent["tools"]) == 2


def test_a_pattern_counts_unless_the_grammar_knows_its_format():
    slow = SLOW["properties"]["a"]
    assert chat(**formatted(slow | {"format": "email"})).plan.grammar_ms < 1
    with pytest.raises(ApiError, match="too slow"):
        chat(**formatted(slow | {"format": "cuid"}))


def test_a_tier_can_raise_the_bound():
    assert (
        chat({"tiers": {"default": {"grammar_factor": 10}}}, **formatted(SLOW)).plan.grammar_ms
        > 120
    )


@pytest.mark.parametrize(
    ("own", "reference", "path"),
    [("Node", "Node", ""), ("node.json", "https://a.example/node.json#/items", "/items")],
)
def test_a_reference_to_an_id_becomes_a_path(own, reference, path):
    node = {"$id": own, "type": "array", "items": {"anyOf": [{"$ref": reference}]}}
    schema = {"$id": "https://a.example/root.json", "properties": {"a/b": node}}
    expected = {"type": "array", "items": {"anyOf": [{"$ref": f"#/properties/a~1b{path}"}]}}
    for sent in (
        chat(tools=[tool("a", schema)]).sent["tools"][0]["function"]["parameters"],
        chat(**formatted(schema)).sent["response_format"]["json_schema"]["schema"],
        chat(structured_outputs={"json": schema}).sent["structured_outputs"]["json"],
    ):
        assert sent == {"properties": {"a/b": expected}}


def test_an_id_in_another_schema_does_not_count_and_one_in_its_own_hides_no_cost():
    tools = [tool("a", {"$id": "http://b.example/"}), tool("b", {"$ref": "http://b.example/"})]
    with pytest.raises(ApiError, match="into its own schema"):
        chat(tools=tools)
    with pytest.raises(ApiError, match="too slow"):
        chat(**formatted({"$ref": "Slow", "elsewhere": SLOW | {"$id": "Slow"}}))


@pytest.mark.parametrize(
    "start",
    [
        "data:image;base64",
        "data:image/png;name=a.png;base64",
        "DATA:IMAGE/PNG;BASE64",
        "data:image/*;base64",
        "data:application/octet-stream;base64",
    ],
)
def test_image_urls_in_each_dialect(start):
    url = f"{start},{PIXEL}"
    source = {"type": "base64", "media_type": start[5:-7], "data": PIXEL}
    for path, field, part in (
        ("/v1/chat/completions", "messages", {"type": "image_url", "image_url": {"url": url}}),
        ("/v1/responses", "input", {"type": "input_image", "image_url": url}),
        ("/v1/messages", "messages", {"type": "image", "source": source}),
    ):
        sent = plan({field: [{"role": "user", "content": [part]}]}, path).sent
        assert (
            sent["messages"][0]["content"][0]["image_url"]["url"]
            == f"data:image/png;base64,{PIXEL}"
        )


def test_an_empty_prompt_needs_a_suffix():
    assert plan({"prompt": "", "suffix": "x"}, "/v1/completions").sent["prompt"] == [""]
    with pytest.raises(ApiError, match="empty only beside"):
        plan({"prompt": ["a", ""]}, "/v1/completions")


@pytest.mark.parametrize(("text", "is_kept"), [("Sort the socks.", True), ("gAAAAABo1x_Zq", False)])
def test_plain_text_in_encrypted_content_is_kept(text, is_kept):
    parts = [
        {"type": "input_text", "text": "Task:"},
        {"type": "encrypted_content", "encrypted_content": text},
    ]
    call = {"type": "function_call", "call_id": "c", "name": "wait", "arguments": "{}"}
    for items in (
        [{"type": "agent_message", "content": parts}],
        [*HELLO, call, {"type": "function_call_output", "call_id": "c", "output": parts}],
    ):
        assert (text in str(plan({"input": items}, "/v1/responses").sent)) == is_kept


def test_rerank_passes_on_what_changes_scores():
    fields = {"max_tokens_per_query": 9, "use_activation": False, "truncation_side": "left"}
    body = {
        "query": "",
        "documents": ["a", {"text": ""}],
        "chat_template_kwargs": {"instruction": "Be fair.", "tokenize": 1},
    }
    made = plan(body | fields | {"truncate_prompt_tokens": 10**6}, "/v1/rerank")
    assert (
        made.sent.items()
        >= (fields | {"instruction": "Be fair.", "truncate_prompt_tokens": 4096}).items()
    )
    assert (made.sent["query"], made.sent["documents"]) == (" ", ["a", " "])
    assert "tokenize" not in str(made.sent)


def test_a_long_document_is_cut_and_charged_as_cut_unless_the_request_is_strict():
    body = {"query": "pear", "documents": ["pear " * 9000]}
    made = plan(body, "/v1/rerank")
    assert 3900 < made.sent["max_tokens_per_doc"] < 4000 and made.job.prompt_estimate == 4096
    assert "documents" in made.changed
    assert "max_tokens_per_doc" not in plan(body, "/v1/rerank", strict=True).sent
