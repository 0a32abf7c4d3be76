import json
import secrets
from itertools import pairwise

import pytest

from tests.support.client import script
from tests.support.coding_agents import ClaudeCode, Codex, Opencode

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CONTEXT = 200_000
PDF = b"""%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]>>endobj
trailer<</Root 1 0 R>>
%%EOF
"""


@pytest.fixture
def site(stack, member, need):
    """A model with a picky template: no late system message, and no effort called `high`."""
    need("npm")
    refusal = "Unexpected reasoning effort VALUE. Supported types are xhigh, medium, and low."
    engine = stack.engine(
        *("--context", CONTEXT),
        say=["It is ", "done."],
        one_system=True,
        sees_images=False,
        reasoning_parser=False,
        refuses=[["reasoning_effort", ["high"], refusal]],
    )
    return engine, member(stack.server(engine))


def answered_turns(engine):
    """The conversation's requests. Agents also ask for titles, with no tools."""
    bodies = [one["body"] for one in engine.state()["requests"] if one["body"].get("tools")]
    return [
        body
        for body in bodies
        if body.get("reasoning_effort") != "high"
        and "thinking_token_budget" not in body
        and all(message["role"] != "system" for message in body["messages"][1:])
    ]


def offered_tools(engine):
    return [one["function"]["name"] for one in answered_turns(engine)[-1]["tools"]]


def result_of_a_call(agent, engine, name, **arguments):
    call_id = secrets.token_hex(4)
    engine.set(next={"say": [], "call_id": call_id, "calls": [[name, [json.dumps(arguments)]]]})
    assert agent.turn("Please use a tool.") == "It is done."
    results = [one for one in answered_turns(engine)[-1]["messages"] if one["role"] == "tool"]
    return json.dumps(results[-1]["content"])


def as_a_template_sees(body):
    """Tools first, and then the messages' texts."""
    pieces = [json.dumps(body["tools"])]
    for message in body["messages"]:
        content = message["content"] or ""
        text = content if isinstance(content, str) else "\n".join(one["text"] for one in content)
        pieces += [message["role"], text, json.dumps(message.get("tool_calls"))]
    return "\n".join(pieces)


def assert_each_begins_with_the_one_before(turns):
    assert len(turns) > 1
    for before, after in pairwise(map(as_a_template_sees, turns)):
        assert after[: len(before)].split("\n") == before.split("\n")


@pytest.mark.parametrize("kind", [ClaudeCode, Codex, Opencode])
def test_an_agent_calls_mcp_tools_keeps_its_prompts_start_and_compacts(kind, site, tmp_path):
    engine, client = site
    agent = kind(client, tmp_path)

    def call(tool, word):
        (name,) = (one for one in offered_tools(engine) if one.endswith(tool))
        return result_of_a_call(agent, engine, name, word=word)

    assert agent.turn("Remember the first words.") == "It is done."
    assert "PLUMS" in call("shout", "plums")
    assert "sraep" in call("reverse", "pears")
    engine.set(next={"prompt_tokens": CONTEXT - 1000})
    agent.turn("The context is nearly full now.")
    assert_each_begins_with_the_one_before(answered_turns(engine)[:6])

    agent.turn("Go on.")
    compacted = len(answered_turns(engine)) - 1
    assert "PLUMS" not in as_a_template_sees(answered_turns(engine)[-1])
    assert "FIGS" in call("shout", "figs")
    assert_each_begins_with_the_one_before(answered_turns(engine)[compacted:])
    assert {receipt["outcome"] for receipt in client.usage()["recent"]} == {"ok"}


def test_claude_code_finds_a_deferred_tool_if_its_search_is_left_on(site, tmp_path):
    engine, client = site
    agent, shout = ClaudeCode(client, tmp_path), "mcp__words__shout"
    agent.settings += "\nunset ENABLE_TOOL_SEARCH"
    agent.turn("Hello")
    before = offered_tools(engine)
    result_of_a_call(agent, engine, "ToolSearch", query=f"select:{shout}", max_results=1)
    assert offered_tools(engine) == [*before, shout]
    assert "PLUMS" in result_of_a_call(agent, engine, shout, word="plums")


def test_claude_code_reads_a_file_and_a_pdf_and_goes_on(site, tmp_path):
    engine, client = site
    agent = ClaudeCode(client, tmp_path)
    (agent.work / "a.txt").write_text("nine plums")
    (agent.work / "a.pdf").write_bytes(PDF)

    def turn(prompt):
        assert agent.turn(prompt) == "It is done."
        return json.dumps(engine.last["messages"])

    def reading(name):
        arguments = json.dumps({"file_path": str(agent.work / name)})
        return script(say=[], call_id=name[-3:], calls=[["Read", [arguments]]])

    assert "nine plums" in turn(reading("a.txt"))
    assert "There was a PDF here" in turn(reading("a.pdf"))
    last = turn("And now?")
    assert "There was a PDF here" in last and "billing-header" not in last
    assert {receipt["outcome"] for receipt in client.usage()["recent"]} == {"ok"}


def test_codex_runs_a_command_whose_arguments_come_in_pieces(site, tmp_path):
    engine, client = site
    arguments = json.dumps({"cmd": "echo $((6 * 7))x"})
    prompt = script(say=[], calls=[["exec_command", [arguments[:9], arguments[9:]]]])
    assert Codex(client, tmp_path).turn(prompt) == "It is done."
    *_, call, result = engine.last["messages"]
    assert json.loads(call["tool_calls"][0]["function"]["arguments"]) == json.loads(arguments)
    assert (result["role"], result["tool_call_id"]) == ("tool", call["tool_calls"][0]["id"])
    assert "42x" in result["content"]
    assert [receipt["outcome"] for receipt in client.usage()["recent"]] == ["ok", "ok"]
