"""What agents and hosted APIs do seldom, and must not be answered wrongly in silence."""

import json
from types import SimpleNamespace

import pytest

from llm_server.engines.choices import ChoiceReader
from llm_server.engines.trials import is_obeyed
from llm_server.policy.changes import Changes
from llm_server.policy.field_quirks import remedies, with_known_changes
from llm_server.policy.quirks import images_to_keep
from llm_server.policy.truncation import without_oldest
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Usage
from llm_server.protocol.replies.base import ReplyOptions
from llm_server.protocol.replies.responses import ResponsesReply
from tests.support.policy import HELLO, chat, plan

TOOLS = [{"type": "function", "function": {"name": name}} for name in "ab"]
NO_REASONING_BESIDE_TOOLS = (
    "Function tools with reasoning_effort are not supported here. Set reasoning_effort to 'none'."
)


def test_a_follow_up_to_a_long_task_is_cut_where_the_task_was():
    run = [{"role": role, "content": "word " * 400} for role in ("assistant", "tool")]
    task = [{"role": "user", "content": "Fix it."}, *run * 20]
    follow_up = [{"role": "assistant", "content": "Commit?"}, {"role": "user", "content": "Yes"}]
    kept = without_oldest(task, 4000, 5000)
    assert kept[0] == task[0] and 25 < len(kept) < 35
    assert without_oldest(task + follow_up, 4100, 5000) == kept + follow_up


@pytest.mark.parametrize("effort", [{"reasoning_effort": "high"}, {}])
def test_a_refusal_to_reason_beside_tools_changes_only_requests_with_tools(effort):
    def sent(**fields):
        job = with_known_changes(chat(**effort, **fields).job, [learnt], Changes())
        return json.loads(job.body).get("reasoning_effort")

    refused = chat(tools=TOOLS, **effort).job
    learnt = str(next(remedies(NO_REASONING_BESIDE_TOOLS, refused, ())))
    assert (sent(tools=TOOLS), sent()) == ("none", effort.get("reasoning_effort"))


@pytest.mark.parametrize(("answer", "obeys"), [("{}", True), ("Hello", False)])
def test_a_trial_outlasts_a_models_thinking(answer, obeys):
    def post(path, body):
        reply = {
            "choices": [{"message": {"content": answer if body["max_tokens"] > 900 else None}}]
        }
        return SimpleNamespace(status_code=200, raise_for_status=lambda: None, json=lambda: reply)

    assert is_obeyed("response_format.json_object", chat().job, post) == obeys


def test_a_models_refusal_is_passed_on_and_is_no_complete_answer():
    choice = {"message": {"content": None, "refusal": "I cannot."}, "finish_reason": "stop"}
    reply = ResponsesReply("id", 0, ReplyOptions("tiny"), Usage())
    whole = reply.whole([ChoiceReader().read(choice)])
    assert whole["incomplete_details"] == {"reason": "content_filter"}
    assert whole["output"][0]["content"][0]["text"] == "I cannot."


@pytest.mark.parametrize(("mode", "offered"), [("required", 2), ("auto", 1)])
def test_allowed_tools_keeps_the_prompt_or_says_that_it_did_not(mode, offered):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}
    made = chat(tools=TOOLS, tool_choice=choice)
    assert (len(made.sent["tools"]), "tools" in made.changed) == (offered, offered == 1)
    assert made.sent["tool_choice"] == ("auto" if mode == "auto" else TOOLS[1])


CITED = {
    "type": "document",
    "source": {"type": "text", "data": "A"},
    "citations": {"enabled": True},
}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"input": [*HELLO, {"role": "assistant", "content": "A", "phase": "x"}]}, "input[].phase"),
        ({"thinking": {"type": "adaptive", "display": "omitted"}}, "thinking.display"),
        ({"tools": [{"name": "a", "allowed_callers": ["x"]}]}, "tools[].allowed_callers"),
        ({"messages": [{"role": "user", "content": [CITED]}]}, "messages[].content"),
    ],
)
def test_a_nested_field_that_is_dropped_is_named(fields, named):
    if "input" in fields:
        assert named in plan(fields, "/v1/responses").changed
    else:
        assert named in plan({"messages": HELLO, **fields}, "/v1/messages").changed


RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
FUNCTION = {"type": "function", "name": "f", "parameters": {"type": "object"}}
CLIENTS_SEARCH = {"type": "tool_search", "execution": "client"}


def said(role, content):
    return {"role": role, "content": content}


def called(call_id, output=None):
    call = {"type": "function_call", "call_id": call_id, "name": "f", "arguments": "{}"}
    return [call, {"type": "function_call_output", "call_id": call_id, "output": output}]


def test_a_reminder_inside_a_task_does_not_push_the_task_out():
    run = [item for at in range(20) for item in called(f"c{at}", "word " * 200)]
    items = [said("user", "TASK"), *run[:2], said("user", "It is noon."), *run[2:]]
    kept = plan({"input": items, "truncation": "auto"}, RESPONSES).sent["messages"]
    assert len(kept) < 40 and kept[0] == said("user", "TASK\n\nIt is noon.")


def test_a_result_that_comes_after_the_model_has_gone_on_stays_in_its_place():
    call, result = called("c", "The build failed.")
    before = [said("user", "Build."), call, said("user", "2+2?")]
    earlier = plan({"input": before}, RESPONSES).sent["messages"]
    later = plan({"input": [*before, said("assistant", "4"), result]}, RESPONSES).sent["messages"]
    assert later[:3] == earlier
    assert later[-1]["role"] == "user" and "The build failed." in later[-1]["content"]


def test_a_thread_that_only_another_server_has_is_refused():
    thread = {"type": "continue", "previous_message_id": "msg_1"}
    with pytest.raises(ApiError, match="send the whole conversation"):
        plan({"messages": HELLO, "thread": thread}, MESSAGES)


@pytest.mark.parametrize(("status", "start"), [("failed", "Error"), ("running", "[The tool is")])
def test_a_results_status_reaches_the_model(status, start):
    use = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "x", "status": status}
    messages = [*HELLO, said("assistant", [use]), said("user", [result])]
    assert plan({"messages": messages}, MESSAGES).sent["messages"][-1]["content"].startswith(start)


def test_old_images_go_many_at_a_time():
    def dropped(old, new):
        image = {"type": "image_url"}
        messages = [said("tool", [image] * old), said("assistant", ""), said("tool", [image] * new)]
        return old + new - images_to_keep(messages, 8)

    assert [dropped(old, 1) for old in range(7, 13)] == [0, 4, 4, 4, 4, 8]
    assert dropped(1, 8) == 1


def test_a_tool_in_a_namespace_can_be_chosen_and_its_namespace_is_described():
    space = {"type": "namespace", "name": "crm", "description": "In cents.", "tools": [FUNCTION]}
    choice = {"type": "function", "name": "f"}
    sent = plan({"input": "Hi", "tools": [space], "tool_choice": choice}, RESPONSES).sent
    assert sent["tool_choice"]["function"]["name"] == "crm__f"
    assert "In cents." in sent["tools"][0]["function"]["description"]


def test_a_deferred_tool_that_was_chosen_stays_on_offer():
    first = {"input": HELLO, "tools": [CLIENTS_SEARCH, FUNCTION | {"defer_loading": True}]}
    chosen = plan(first | {"tool_choice": {"type": "function", "name": "f"}}, RESPONSES)
    after = plan(first | {"input": [*HELLO, *called("c", "x")]}, RESPONSES)
    assert len(chosen.sent["tools"]) == 2 and after.sent["tools"] == chosen.sent["tools"]


def test_a_clients_search_gets_its_result_without_execution():
    search = {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {}}
    found = {"type": "tool_search_output", "call_id": "c", "tools": [FUNCTION]}
    sent = plan({"input": [*HELLO, search, found], "tools": [CLIENTS_SEARCH]}, RESPONSES).sent
    assert sent["messages"][-1]["content"] == "You can now call: f."


def test_what_no_engine_can_use_is_named():
    thought = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}
    body = {"input": [thought, *HELLO], "tools": [FUNCTION | {"output_schema": {"type": "object"}}]}
    assert plan(body, RESPONSES).changed.keys() == {
        "input[].encrypted_content",
        "tools[].output_schema",
    }
