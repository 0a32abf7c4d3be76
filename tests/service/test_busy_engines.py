"""Busy is not dead; and what an engine that tells its cache's size is sent."""

import time

import pytest

from tests.support.client import chat_body, error_of, read_until, samples, script, streamed_text
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow

IMPATIENT = {"first_token_timeout_seconds": 1, "between_tokens_timeout_seconds": 1}
LONG = "word " * 3000


def test_a_full_engine_is_judged_by_its_counters(stack, member, background):
    engine = stack.engine(kv_tokens=100_000, one_at_a_time=True)
    server = stack.server(engine, engine_options=IMPATIENT)
    client = member(server)
    plain = background.submit(client.chat, script(pause=0.05), max_tokens=160)
    wait_for(lambda: engine.state()["running"])
    queued = [
        background.submit(client.chat, stream=stream, max_tokens=1) for stream in (False, True)
    ]
    assert plain.result().ok and queued[0].result().ok and streamed_text(queued[1].result()) == "w0"
    assert len(engine.bodies) == 3 and "is down" not in server.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_is_still_caught_when_the_counters_stand_still(stack, member, stream):
    server = stack.server(stack.engine(kv_tokens=100_000, hang_after=0), engine_options=IMPATIENT)
    error_of(member(server).chat(stream=stream, max_tokens=4000), 502)
    server.wait_for_engines("down")


@pytest.mark.parametrize("status", [429, 503])
def test_an_engine_that_says_busy_is_waited_for(stack, member, status):
    client = member(stack.server(stack.engine(), queue={"max_plain_wait_seconds": 4}))
    assert client.chat(script(status=status, failures=3)).ok
    assert client.usage()["recent"][0]["waited_for"] == "engine"
    refusal = client.chat(script(status=status), headers={"X-Max-Wait": "1"})
    assert error_of(refusal, 503)["code"] == "queue_timeout"


def test_after_all_that_fits_a_plain_reply_has_its_full_time(stack, member):
    engine = stack.engine()
    client = member(stack.server(engine, engine_options=IMPATIENT))
    content = script(old_context_rule="vague", prompt_tokens=4000, length=40, pause=0.1)
    assert client.chat(content, max_tokens=500).json()["usage"]["completion_tokens"] == 40
    limits = [body.get("max_tokens") for body in engine.bodies if "messages" in body]
    assert limits == [500, None]


def test_the_monitor_outlives_a_malformed_list_of_models(stack, member):
    engine = stack.engine()
    server = stack.server(engine)
    engine.set(models=["x"], healthy=False)
    server.wait_for_engines("down")
    engine.set(healthy=True)
    wait_for(lambda: "its list of models is malformed" in server.cli("doctor", check=False).stdout)
    time.sleep(1.5)
    server.wait_for_engines("down")
    engine.set(models=None)
    server.wait_for_engines("up")


def test_the_listener_outlives_a_message_that_it_cannot_read(stack, member):
    stack.worker(stack.engine())
    front = stack.server(None, "--no-workers")
    for channel in stack.redis.client.pubsub_channels(f"{stack.prefix}inbox:*"):
        stack.redis.client.publish(channel, b"frames sender x")
    assert member(front).chat().ok
    for server in stack.servers:
        wait_for(lambda server=server: "the handler of a message crashed" in server.log)
        stack.checked[server] = len(server.log)


@pytest.mark.parametrize("relayed", [False, True])
def test_a_long_plain_request_is_streamed_from_the_engine_and_frees_its_lane(
    stack, member, background, relayed
):
    engine = stack.engine("--context", 32768, kv_tokens=100_000)
    engines = {"main": {"url": engine.url}}
    if relayed:
        stack.worker(None, engines=engines)
    server = stack.server(None, "--no-workers") if relayed else stack.server(engines=engines)
    client = member(server)
    fields = {"logprobs": True, "top_logprobs": 1, "n": 2}
    short = client.chat(**fields).json()
    assert (engine.last["stream"], engine.last["priority"]) == (False, 0)
    assert client.chat(LONG, **fields).json()["choices"] == short["choices"]
    assert engine.last["stream"] and "first_token_ms" in client.usage()["recent"][0]

    script_user = member(server)
    replies = [
        background.submit(script_user.chat, f"{i} {LONG * 6} {script(first=2, pause=1)}")
        for i in range(3)  # the first is light, and is no reader
    ]
    wait_for(lambda: {row["waits_for"] for row in server.admin("queue")} == {None, "prompt_lane"})
    assert samples(client)["long_prompts", *labels(client)] == 1
    wait_for(lambda: engine.state()["running"] == 3)
    assert all(reply.result().ok for reply in replies) and engine.last["priority"] == 1
    assert script_user.usage()["recent"][0]["waited_for"] == "prompt_lane"
    (row,) = server.admin("engines/list")
    assert (row["kv_tokens"], row["slots"]) == (100_000, 97)


def labels(client):
    return next(key[1:] for key in samples(client) if key[0] == "slots")


def test_a_small_request_costs_two_scripts_even_for_a_heavy_user(stack, member):
    redis = stack.own_redis()
    client = member(stack.server(stack.engine(kv_tokens=100_000), redis=redis.url))
    assert all(client.chat().ok for _ in range(70))
    with redis.client.monitor() as monitor:
        request_id = client.chat().headers["X-Request-Id"]
        redis.client.echo("over")
        commands = []
        while (command := monitor.next_command()["command"]) != "ECHO over":
            commands.append(command)
    own = [
        one
        for one in commands
        if one.startswith("EVALSHA") and f'"id":"{request_id}' in one.replace("\\", "")
    ]
    assert len(own) == 2


def test_a_list_neither_stalls_others_nor_waits_for_every_slot(stack, member, background):
    engine = stack.engine()
    server = stack.server(engine, slots=4)
    with member(server).hold() as running:
        read_until(running, b"w0")
        listed = background.submit(member(server).complete, [script(first=0.3)] * 20, max_tokens=1)
        wait_for(lambda: engine.state()["running"] == 4)
        assert member(server).post("/v1/token_count", {"prompt": "a"}).ok
        assert member(server).post("/v1/chat/completions", chat_body()).ok and not listed.done()
        assert [choice["index"] for choice in listed.result().json()["choices"]] == list(range(20))
    assert engine.state()["peak"] == 4


def test_embedding_inputs_run_in_batches_of_free_slots(stack, member):
    engine = stack.engine("--embed")
    client = member(stack.server(engine, slots=4))
    reply = client.post(
        "/v1/embeddings", {"input": ["x" * 4 * size for size in range(1, 11)]}
    ).json()
    assert [(one["index"], one["embedding"][0]) for one in reply["data"]] == [
        (i, i + 2) for i in range(10)
    ]
    assert [len(body["input"]) for body in engine.bodies] == [4, 4, 2]
    assert reply["usage"]["prompt_tokens"] == client.usage()["today"]["charged_tokens"] == 65


def test_one_stream_that_stops_is_caught_while_the_engine_serves_others(stack, member):
    server = stack.server(stack.engine(kv_tokens=100_000), engine_options=IMPATIENT)
    with member(server).hold():
        stuck = member(server).chat(script(hang_after=1), stream=True, max_tokens=2)
    assert "engine_error" in stuck.text and "is down" not in server.log
