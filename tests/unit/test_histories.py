"""Whatever a client or we put in a history is taken."""

import json
import typing
from base64 import b64encode

import pytest
import typing_extensions
from anthropic.types.beta import BetaContentBlockParam
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import ResponseInputItemParam

from llm_server.engines.choices import ChoiceReader
from llm_server.policy.quirks import Quirk, adapt
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Usage, join_choices
from llm_server.protocol.replies.base import ReplyOptions
from llm_server.protocol.replies.messages import MessagesReply
from llm_server.protocol.replies.openai import ChatReply
from llm_server.protocol.replies.responses import ResponsesReply
from tests.support.policy import HELLO, chat, plan

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ANSWER = [{"role": "assistant", "content": "Hm."}]
PDF = b64encode(b"%PDF-1.4").decode()
UNREADABLE = [
    (CHAT, {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{PDF}"}}),
    (CHAT, {"type": "input_audio", "input_audio": {"data": PDF, "format": "wav"}}),
    (CHAT, {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}),
    (RESPONSES, {"type": "input_file", "file_data": PDF}),
    (RESPONSES, {"type": "input_image", "file_id": "file-1"}),
    (MESSAGES, {"type": "document", "source": {"type": "url", "url": "https://example.invalid"}}),
    (MESSAGES, {"type": "image", "source": {"type": "file", "file_id": "file-1"}}),
    *((path, {"type": "hologram", "frames": PDF}) for path in (CHAT, RESPONSES, MESSAGES)),
]


def send(path, history, strict=False, **fields):
    return plan({"input" if path == RESPONSES else "messages": history, **fields}, path, strict)


def refusal(*arguments, **fields):
    with pytest.raises(ApiError) as caught:
        send(*arguments, **fields)
    assert caught.value.status == 400
    return caught.value


@pytest.mark.parametrize(("path", "part"), UNREADABLE)
def test_what_cannot_be_read_is_an_error_when_new_and_a_note_ever_after(path, part):
    first = [{"role": "user", "content": [part]}]
    refusal(path, first)
    for history in ([*first, *HELLO], [*first, *ANSWER, *HELLO]):
        outcome = send(path, history)
        assert "cannot read.]" in json.dumps(outcome.sent) and PDF not in json.dumps(outcome.sent)
        assert outcome.changed and "X-Strict" in refusal(path, history, strict=True).message
    later = send(path, [*history, *ANSWER, *HELLO])
    assert later.sent["messages"][:3] == outcome.sent["messages"]


def example(kind):
    """The smallest value of one of the SDKs' types."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True).items()
        needed = typing_extensions.Required
        return {
            name: example(hint)
            for name, hint in hints
            if name == "type" or typing.get_origin(hint) is needed
        }
    if origin is typing.Literal:
        return arguments[0]
    if origin in (typing_extensions.Required, typing.Union, typing.Annotated, type(int | str)):
        return example(arguments[0])
    if origin is dict or kind is object:
        return {}
    return [example(arguments[0])] if origin else {str: "a", bool: True}.get(kind, 1)


def examples(union):
    found = map(example, typing.get_args(union))
    return [one for one in found if isinstance(one, dict) and one.get("type") != "item_reference"]


@pytest.mark.parametrize("item", examples(ResponseInputItemParam), ids=lambda one: one["type"])
def test_every_input_item_of_openais_sdk_is_taken(item):
    assert send(RESPONSES, [*HELLO, item, *ANSWER, *HELLO]).sent["messages"][-1] == HELLO[0]


@pytest.mark.parametrize("block", examples(BetaContentBlockParam), ids=lambda one: one["type"])
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_every_block_of_anthropics_sdk_is_taken(block, role):
    history = [*HELLO, {"role": role, "content": [block]}, *ANSWER, *HELLO]
    assert send(MESSAGES, history).sent["messages"][-1] == HELLO[0]


JUNK = st.recursive(
    st.sampled_from([None, True, 1, "", "a", "text", "data:text/plain;base64,="]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["type", "text", "content", "source", "file", "data"]), inner
        )
    ),
    max_leaves=5,
)
KINDS = [
    "later",
    "x_call",
    "x_call_output",
    "file",
    "document",
    "search_result",
    "compaction",
    "image",
]


@settings(max_examples=400)
@given(
    st.sampled_from([CHAT, RESPONSES, MESSAGES]),
    st.sampled_from(KINDS),
    st.dictionaries(
        st.sampled_from(["content", "source", "file", "output", "call_id", "text"]), JUNK
    ),
    st.booleans(),
)
def test_no_shape_of_a_past_item_is_a_crash(path, kind, fields, as_item):
    part = {**fields, "type": kind}
    past = part if as_item and path == RESPONSES else {"role": "user", "content": [part]}
    try:
        sent = send(path, [past, *ANSWER, *HELLO]).sent
    except ApiError as error:
        assert (path, kind in ("document", "image"), error.status) == (MESSAGES, True, 400)
    else:
        assert sent["messages"][-1] == HELLO[0]


def call(name):
    return {"role": "assistant", "tool_calls": [{"id": name, "function": {"name": "f"}}]}


def result(name, **fields):
    return {"role": "tool", "tool_call_id": name, "content": f"of {name}", **fields}


def test_results_follow_their_calls_and_say_when_they_failed():
    history = [
        call("a"),
        *HELLO,
        call("b"),
        result("b"),
        result("a", is_error=True),
        *HELLO,
        result("c"),
    ]
    assert [one["content"] for one in send(CHAT, history).sent["messages"]] == [
        *("", "Error:\n\nof a", "Hello", "", "of b", "Hello"),
        "[Result of the tool call]\nof c",
    ]
    assert send(CHAT, [call("a"), result(None)]).sent["messages"][1]["tool_call_id"] == "a"
    failed = {"type": "function_call_output", "call_id": "a", "output": "no", "status": "failed"}
    assert "Error:" in send(RESPONSES, [failed]).sent["messages"][0]["content"]


@pytest.mark.parametrize(
    ("quirk", "expected"),
    [
        (Quirk.ONE_SYSTEM, [("system", "1\n\n2"), ("user", "3\n\n4\n\n5"), ("assistant", "6")]),
        (Quirk.NO_SYSTEM, [("user", "1\n\n2\n\n3\n\n4\n\n5"), ("assistant", "6")]),
    ],
)
def test_system_messages_are_recast_so_that_roles_alternate(quirk, expected):
    roles = ["system", "system", "user", "system", "user", "assistant"]
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles, 1)]
    recast = adapt(quirk, {"messages": messages}, 0)["messages"]
    assert [(one["role"], one["content"]) for one in recast] == expected


@pytest.mark.parametrize("after", ["\n", " ", ""])
def test_only_the_billing_line_is_stripped(after):
    line = "x-anthropic-billing-header: cc_version=1.2; cch=0b;"
    assert (
        send(MESSAGES, HELLO, system=f"{line}{after}Rule.").sent["messages"][0]["content"]
        == "Rule."
    )
    assert send(MESSAGES, HELLO, system=line).sent["messages"] == HELLO
    assert refusal(MESSAGES, HELLO, strict=True, system=line).param == "system"


SCHEMA = {"type": "object", "required": ["colour"]}


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": json.dumps(SCHEMA)},
        {"json_schema": SCHEMA},
        {"guided_regex": "colour"},
        {"guided_choice": ["colour"]},
        {"structured_outputs": {"json": SCHEMA}},
        {"output_format": {"type": "json_schema", "schema": SCHEMA}},
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_every_spelling_of_an_output_format_is_applied(path, fields):
    sent = send(path, HELLO, strict=True, **fields).sent
    assert "colour" in json.dumps(sent.get("response_format") or sent["structured_outputs"])


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_grammar": "root"},
        {"structured_outputs": {"structural_tag": "{}"}},
        {"guided_json": "not JSON"},
        {"guided_regex": 5},
        {"guided_json": SCHEMA, "response_format": {"type": "json_object"}},
    ],
)
def test_an_output_format_that_cannot_be_applied_is_refused_by_its_name(fields):
    assert refusal(CHAT, HELLO, **fields).param.startswith(next(iter(fields)))


def test_only_allowed_and_boolean_template_switches_go_through():
    switches = {"clear_thinking": False, "terse": True}
    assert chat(chat_template_kwargs=switches).sent["chat_template_kwargs"] == {
        "clear_thinking": False
    }
    config = {"kind": "openai", "models": {"tiny": {"template_switches": ["terse"]}}}
    assert chat(config, chat_template_kwargs=switches).sent["chat_template_kwargs"] == switches
    refusal(CHAT, HELLO, chat_template_kwargs={"preserve_thinking": "{{ 7 * 7 }}"})


def test_a_name_in_another_case_is_the_same_model_even_for_a_strict_client():
    assert chat(model="TINY[1M]", strict=True).sent["model"] == "tiny"


def test_tokenize_never_holds_the_operators_words():
    private = {"models": {"tiny": {"system_prompt": "Secret."}}}
    assert plan({"messages": HELLO}, "/tokenize", **private).sent["messages"] == HELLO
    private["models"]["tiny"]["prompt_format"] = {"opening": "Secret."}
    with pytest.raises(ApiError, match="private"):
        plan({"messages": HELLO}, "/tokenize", **private)


def read(*pieces):
    reader = ChoiceReader()
    choices = [{"delta": {"content": "", "tool_calls": [piece]}} for piece in pieces]
    return [reader.read(one) for one in [*choices, {"delta": {}, "finish_reason": "stop"}]]


def piece(name=None, arguments=None, **fields):
    return {"index": 0, "function": {"name": name, "arguments": arguments}, **fields}


@pytest.mark.parametrize(
    ("pieces", "calls"),
    [
        ([piece("", '{"a"'), piece("late", ":1}")], [("late", '{"a":1}')]),
        ([piece("ge"), piece("t"), piece("get", "{}")], [("get", "{}")]),
        ([piece("", "{}")], [("unnamed_tool", "{}")]),
        ([piece("x" * 999, {"a": 1})], [("x" * 256, '{"a":1}')]),
        ([piece("f", "{}", id="1"), piece("g", "{}", id="2")], [("f", "{}"), ("g", "{}")]),
        ([piece("f", "{", id="1"), piece("f", "}", id="2"), piece(id="3")], [("f", "{}")]),
        ([piece("f", "{}"), piece("g", "{}")], [("f", "{}"), ("g", "{}")]),
        ([piece("f", '{"s":"}', id="1"), piece(None, '{"}', id="2")], [("f", '{"s":"}{"}')]),
    ],
)
def test_an_engines_calls_come_out_well_formed(pieces, calls):
    found = join_choices(read(*pieces))[0].tool_calls
    assert [(one["name"], one["arguments"]) for one in found] == calls
    assert len({one["id"] for one in found}) == len(calls)


PIECES = st.builds(
    piece,
    st.sampled_from([None, "", " ", "f", "a b" * 200]),
    st.sampled_from([None, "{", "}", "{}", "[1]", '{"a":' * 62 + "1" + "}" * 62]),
    id=st.sampled_from([None, "", "1", "2", "i" * 600]),
    index=st.sampled_from([0, 1, 7]),
)


@settings(max_examples=300)
@given(st.lists(PIECES, max_size=5), st.sampled_from(["", " ", "Hi"]), st.sampled_from(["", "Hm"]))
def test_any_reply_of_ours_is_taken_back_as_history(pieces, text, reasoning):
    (choice,) = join_choices(read(*pieces))
    choice.text, choice.reasoning = text, reasoning

    def whole(kind):
        return kind("id", 0, ReplyOptions("tiny"), Usage()).whole([choice])

    for path, said in (
        (CHAT, [whole(ChatReply)["choices"][0]["message"]]),
        (RESPONSES, whole(ResponsesReply)["output"]),
        (MESSAGES, [{"role": "assistant", "content": whole(MessagesReply)["content"]}]),
    ):
        sent = send(path, [*HELLO, *said, *HELLO]).sent["messages"]
        names = [
            one["function"]["name"] for message in sent for one in message.get("tool_calls", ())
        ]
        assert names == [one["name"] for one in choice.tool_calls or ()]


@pytest.mark.parametrize(
    "output", [[{"id": 7, "type": "order"}], 42, {"content": "a", "title": "b"}, {"type": "rain"}]
)
def test_a_tools_own_data_arrives_whole(output):
    item = {"type": "function_call_output", "call_id": "a", "output": output}
    asked = {"type": "function_call", "call_id": "a", "name": "f"}
    assert json.loads(send(RESPONSES, [asked, item]).sent["messages"][1]["content"]) == output
    (part,) = send(CHAT, [call("a"), result("a", content=output)]).sent["messages"][1]["content"]
    assert json.loads(part["text"]) == output


def test_a_built_in_tools_call_keeps_what_it_did():
    item = {"type": "apply_patch_call", "call_id": "a", "operation": {"type": "delete_file"}}
    assert "delete_file" in json.dumps(send(RESPONSES, [item, *HELLO]).sent)


def test_a_file_that_an_agent_puts_after_a_result_is_the_tools():
    file = {"role": "user", "content": [UNREADABLE[0][1]]}
    assert "a PDF" in json.dumps(send(CHAT, [call("a"), result("a"), file]).sent)


@pytest.mark.parametrize("start", ["data:application/x-python;base64,", "data:;base64,", ""])
def test_a_text_file_is_known_by_its_bytes(start):
    part = {"type": "input_file", "file_data": start + b64encode(b"plum").decode().rstrip("=")}
    sent = send(RESPONSES, [{"role": "user", "content": [part]}]).sent
    assert sent["messages"][0]["content"] == [{"type": "text", "text": "plum"}]


def test_an_overlong_call_id_is_shortened_alike_in_call_and_result():
    asked, answered = send(CHAT, [call("i" * 900), result("i" * 900)]).sent["messages"]
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"] != "i" * 900


@pytest.mark.parametrize(
    ("fields", "switches", "budget"),
    [
        (
            {"thinking": {"clear_thinking": False}, "thinking_budget": 9},
            {"enable_thinking": True, "clear_thinking": False},
            9,
        ),
        ({"enable_thinking": "false", "thinking_budget": -1}, {"enable_thinking": False}, None),
        ({"reasoning": {"enabled": True, "max_tokens": 0}}, {"enable_thinking": True}, 0),
    ],
)
@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_every_spelling_of_thinking_goes_through(path, fields, switches, budget):
    sent = send(path, HELLO, strict=True, **fields).sent
    assert (sent["chat_template_kwargs"], sent.get("thinking_token_budget")) == (switches, budget)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "f", "namespace": "n"},
        {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "n"}]},
    ],
)
def test_a_namespaced_tool_can_be_chosen(choice):
    tools = [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}]
    sent = send(RESPONSES, HELLO, tools=tools, tool_choice=choice).sent
    assert [tool["function"]["name"] for tool in sent["tools"]] == ["n__f"]


def test_at_most_256_images_of_a_history_are_sent():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    many = [{"role": "user", "content": [image] * 300}]
    parts = send(CHAT, [*many, *ANSWER, *HELLO]).sent["messages"][0]["content"]
    assert [part["type"] for part in parts] == ["text"] * 128 + ["image_url"] * 172
    assert "at most 256 images" in refusal(CHAT, many).message


@pytest.mark.parametrize("content", [b"PK\x03\x04\x00\x00\x08a", b"abc\xff"])
def test_a_binary_file_is_not_taken_for_text(content):
    part = {"type": "input_file", "file_data": b64encode(content).decode()}
    assert "only text files" in refusal(RESPONSES, [{"role": "user", "content": [part]}]).message


def test_a_documents_own_blocks_and_title_reach_the_model():
    source = {"type": "content", "content": [{"type": "text", "text": "Plums."}]}
    history = [
        {"role": "user", "content": [{"type": "document", "title": "Fruit", "source": source}]}
    ]
    assert send(MESSAGES, history).sent["messages"][0]["content"][0]["text"] == "Fruit\nPlums."
