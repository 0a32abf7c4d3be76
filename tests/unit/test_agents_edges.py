"""What agents and hosted APIs do seldom, and must not be answered wrongly in silence."""

import json
from types import SimpleNamespace

import pytest

from llm_server.engines.choices import ChoiceReader
from llm_server.engines.trials import is_obeyed
from llm_server.policy.changes import Changes
from llm_server.policy.field_quirks import remedies, with_known_changes
from llm_server.policy.truncation import without_oldest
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
