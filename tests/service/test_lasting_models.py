"""A model outlasts its engines, and a request goes only to an engine that can serve it."""

import signal
import time

import pytest

from tests.support import batches
from tests.support.client import CHAT, chat_body, error_of, read_until, script
from tests.support.launched import statuses
from tests.support.processes import free_port, wait_for

pytestmark = pytest.mark.slow

TOOLS = [{"type": "function", "function": {"name": "run"}}]
IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
NO_PARSER = ["tools", None, '"auto" tool choice requires --tool-call-parser to be set']


def urls(**engines):
    return {name: {"url": engine.url} for name, engine in engines.items()}


def test_each_request_finds_the_engine_that_can_serve_it(stack, member, background):
    small = stack.engine("--context", 8192, sees_images=False, refuses=[NO_PARSER], pause=0.02)
    large = stack.engine("--context", 131_072, pause=0.02)
    server = stack.server(engines=urls(small=small, large=large))
    client = member(server)
    assert client.get("/v1/models/tiny").json()["context_length"] == 131_072
    kinds = [
        ("word " * 8000, {}),
        (script(prompt_tokens=10_000), {}),
        (IMAGE, {}),
        ("Hi", {"tools": TOOLS}),
    ]
    for _ in range(2):
        before = len(small.bodies)
        replies = [background.submit(client.chat, text, **more) for text, more in kinds * 4]
        assert all(
            one.result().ok and "X-Changed-Fields" not in one.result().headers for one in replies
        )
    # Only the size of the dense prompt cannot be known beforehand.
    assert all("prompt_tokens" in str(body) for body in small.bodies[before:])
    assert all(one.result().ok for one in [background.submit(client.chat) for _ in range(8)])
    assert small.state()["served"]
    large.stop()
    wait_for(lambda: statuses(server)["large"] == "down")
    assert client.chat("word " * 8000).status_code == 503 and client.chat().ok


def test_the_list_promises_nothing_that_only_an_optional_engine_has(stack, member):
    pc = stack.engine("--context", 50_000)
    server = stack.server(
        engines={"main": {"url": stack.engine().url}, "pc": {"url": pc.url, "optional": True}}
    )
    client = member(server)
    assert client.get("/v1/models/tiny").json()["context_length"] == 4096
    assert client.chat("word " * 8000).ok
    pc.stop()
    wait_for(lambda: statuses(server)["pc"] == "down")
    assert error_of(client.chat("word " * 8000), 400)["code"] == "context_length_exceeded"


def test_the_default_model_does_not_change_by_itself(stack, member):
    first, paid = stack.engine(), stack.engine("--model", "paid")
    first.stop()
    server = stack.server(engines=urls(first=first, paid=paid), options={"role": "worker"})
    client = member(stack.server(None, "--no-workers"))
    assert "first has not answered" in error_of(client.chat(), 503)["message"]
    first.start()
    assert wait_for(client.chat).json()["model"] == "tiny"
    server.write(engines=urls(paid=paid))  # now it is the operator's doing
    wait_for(lambda: client.chat().json().get("model") == "paid")
    assert (
        "No engine serves the model `tiny`" in error_of(client.chat(model="tiny"), 503)["message"]
    )
    assert client.chat(model="never seen").status_code == 404


@pytest.mark.parametrize(
    ("model", "taken_over"),
    [
        ({"model": "tiny"}, "alias"),
        ({"model": "alias"}, "alias"),
        ({}, "tiny"),
        ({"model": "tiny"}, "tiny"),
    ],
)
def test_a_batch_waits_for_its_own_model_and_its_other_rows_go_on(stack, member, model, taken_over):
    own, other = stack.engine(pause=0.02), stack.engine("--model", "other")
    config = {"batches": {}, "models": {"tiny": {"aliases": ["alias"]}}}
    engines = urls(own=own, other=other)
    engines["own"]["slots"] = 1  # so that the batch is not over before the edit
    server = stack.server(engines=engines, **config)
    client = member(server)
    text = batches.lines(300, chat_body(**model)) + batches.line("last", chat_body(model="other"))
    batch = batches.start(client, text)
    wait_for(lambda: batches.done(client, batch))
    server.write(
        engines=urls(other=other),
        models={"other": {"aliases": [taken_over]}},
        catch_all_model="other",
    )
    wait_for(lambda: "`tiny`" in (batches.state(client, batch)["paused"] or ""))
    wait_for(lambda: other.state()["served"])
    server.write(engines=urls(other=other, own=own), models={})
    output, errors = batches.results(client, batches.ended(client, batch))
    assert not errors and [one["response"]["body"]["model"] for one in output].count("tiny") == 300


@pytest.fixture
def pair(stack):
    own, paid = stack.engine("--context", 9000), stack.engine("--model", "paid", "--context", 2000)
    engines = {"main": {"url": own.url, "slots": 1}, "api": {"url": paid.url}}
    return (
        own,
        paid,
        lambda **settings: stack.server(
            engines=engines, models={"tiny": {"fallback": "paid", **settings}}
        ),
    )


@pytest.mark.parametrize("limits", [{"tokens_per_day": 1000}, {"requests_per_minute": 1}])
def test_a_move_keeps_its_reservation(pair, member, limits):
    server = pair[2](fallback_after_seconds=0.5)
    client = member(server, limits=limits)
    with member(server).hold() as held:
        read_until(held, b"w0")
        reply = client.chat(max_tokens=800).json()
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("paid", 800)
    assert client.usage()["today"]["charged_tokens"] == reply["usage"]["total_tokens"]


def test_a_move_that_was_refused_is_tried_again(pair, member, background):
    server = pair[2](fallback_after_seconds=0.2)
    server.admin("engines/pause", engine="api")
    with member(server).hold() as held:
        read_until(held, b"w0")
        waiting = background.submit(member(server).chat)
        time.sleep(2)
        server.admin("engines/resume", engine="api")
        assert waiting.result(10).json()["model"] == "paid"


@pytest.mark.parametrize(
    "prompt", ["word " * 4000, script(prompt_tokens=5000)], ids=["long", "dense"]
)
def test_a_prompt_that_fits_only_its_own_model_is_not_called_too_long(
    pair, member, background, prompt
):
    own, _, start = pair
    server = start(fallback_after_seconds=0.2)
    client = member(server)
    with member(server).hold() as held:
        read_until(held, b"w0")
        waiting = background.submit(client.chat, prompt)
        time.sleep(2)
    assert waiting.result().json()["model"] == "tiny"
    own.stop(signal.SIGKILL)
    wait_for(lambda: statuses(server)["main"] == "down")
    reply = client.post("/v1/messages", chat_body(prompt))
    assert reply.status_code == 503 and "too long" not in reply.text


@pytest.mark.parametrize("status", [429, 503])
def test_the_fallback_answers_for_an_engine_that_is_well_but_turns_all_away(pair, member, status):
    own, _, start = pair
    own.set(status=status)
    assert member(start()).post(CHAT, chat_body(), timeout=15).json()["model"] == "paid"


def test_a_declared_model_that_was_never_seen_is_away_and_not_unknown(stack, member):
    engines = {
        "main": {"url": stack.engine().url},
        "pc": {"url": f"http://127.0.0.1:{free_port()}", "optional": True, "models": ["small"]},
    }
    assert member(stack.server(engines=engines)).chat(model="small").status_code == 503


def test_an_engine_of_a_plainer_kind_takes_nothing_from_the_others(stack, member):
    own, plain = stack.engine(), stack.engine()
    engines = {"plain": {"url": plain.url, "kind": "openai", "slots": 4}, "own": {"url": own.url}}
    server = stack.server(engines=engines, tiers={"default": {"concurrent": 16}})
    server.wait_for_engines("up", "up")
    client = member(server)
    for fields in ({"top_k": 5}, {"n": 8}, {"min_tokens": 2}):
        reply = client.chat(**fields)
        assert reply.ok and "X-Changed-Fields" not in reply.headers
        assert own.bodies[-1].items() >= fields.items()
    assert client.post("/tokenize", {"prompt": "a b"}).ok
    server.admin("engines/pause", engine="plain")
    wait_for(lambda: client.chat("salted").ok and "salted" in str(own.bodies[-1]))
    assert own.bodies[-1]["cache_salt"]
    server.admin("engines/resume", engine="plain")
    server.admin("engines/pause", engine="own")
    wait_for(lambda: "top_k" in client.chat(top_k=5).headers.get("X-Changed-Fields", ""))
    assert not plain.bodies[-1].keys() & {"cache_salt", "top_k"}


def test_a_field_is_dropped_sooner_than_a_prompt_is_refused(stack, member):
    large = stack.engine("--context", "50000")
    engines = {"own": {"url": stack.engine().url}, "large": {"url": large.url, "kind": "openai"}}
    server = stack.server(engines=engines)
    server.wait_for_engines("up", "up")
    reply = member(server).chat("word " * 9000, top_k=5)
    assert reply.ok and "top_k" in reply.headers["X-Changed-Fields"]


def test_a_choice_of_one_tool_reaches_a_plain_engine_in_a_form_that_all_obey(stack, member):
    engine = stack.engine()
    server = stack.server(engines={"main": {"url": engine.url, "kind": "openai"}})
    tools = [{"type": "function", "function": {"name": name}} for name in ("read", "remove")]
    assert member(server).chat(tools=tools, tool_choice=tools[0]).ok
    assert (engine.bodies[-1]["tools"], engine.bodies[-1]["tool_choice"]) == (tools[:1], "required")


def test_batches_that_wait_for_one_model_hold_up_none_for_another(stack, member):
    engines = {name: {"url": stack.engine("--model", name).url} for name in "ab"}
    server = stack.server(engines=engines, batches={})
    server.wait_for_engines("up", "up")
    client = member(server)
    server.admin("engines/pause", engine="a")
    wait_for(lambda: client.chat(model="a", service_tier="flex").status_code == 503)
    waiting = [batches.start(client, batches.lines(1, chat_body(model="a"))) for _ in range(4)]
    other = batches.start(client, batches.lines(1, chat_body(model="b")))
    assert batches.ended(client, other)["request_counts"]["completed"] == 1
    server.admin("engines/resume", engine="a")
    # The time for which the operator kept their model away is added to their window.
    first = batches.ended(client, waiting[0])
    assert first["status"] == "completed" and first["expires_at"] > first["created_at"] + 86400
