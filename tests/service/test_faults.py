"""The `stack` fixture ends each test by checking that no slot, ticket or reservation is left."""

import signal
import time

import pytest
import requests

from tests.support.client import chat_body, error_of, events, read_until, script, streamed_text
from tests.support.processes import wait_for

TIERS = {"default": {"tokens_per_day": 10**6}}


def spent(client):
    return 10**6 - client.usage()["remaining"]["tokens_per_day"]["remaining"]


@pytest.mark.slow
def test_a_killed_web_process_frees_its_slots_and_places(stack, member):
    engine = stack.engine()
    doomed, other = (stack.server(engine, slots=2, tiers=TIERS) for _ in range(2))
    client = member(doomed)
    with client.hold(), client.hold(), client.hold():
        doomed.wait_for_queue(2, 1)
        doomed.web_processes()[0].kill()
        assert member(other).chat(headers={"X-Max-Wait": "10"}).ok
    other.wait_for_queue(0)
    assert (spent(client), engine.state()["running"]) == (0, 0)


@pytest.mark.slow
def test_a_process_that_stalled_past_its_lease_still_books_its_usage(stack, member, background):
    engine = stack.engine()
    stalled, other = (stack.server(engine, tiers=TIERS) for _ in range(2))
    client = member(stalled)
    reply = background.submit(client.chat, script(first=2))
    other.wait_for_queue(1)
    stalled.web_processes()[0].suspend()
    other.wait_for_queue(0)
    stalled.web_processes()[0].resume()
    total = reply.result().json()["usage"]["total_tokens"]
    wait_for(lambda: spent(client) == total)


def test_when_the_engine_dies_the_waiting_keep_their_place(stack, member, background):
    engine = stack.engine()
    server = stack.server(engine, slots=1, tiers=TIERS)
    running, waiting = member(server), member(server)
    with running.hold() as stream:
        read_until(stream, b"w1")
        replies = []
        for number in range(3):
            replies.append(background.submit(waiting.chat, str(number)))
            server.wait_for_queue(1, number + 1)
        engine.stop(signal.SIGKILL)
        assert b"[DONE]" not in read_until(stream, b"engine_error")
    server.wait_for_queue(0, 3)
    assert wait_for(lambda: running.get("/readyz").status_code == 503)
    assert error_of(running.chat(), 503)["code"] == "engine_unavailable"
    engine.start()
    assert all(reply.result().ok for reply in replies)
    assert [body["messages"][0]["content"] for body in engine.bodies] == ["0", "1", "2"]
    assert spent(running) == 0


@pytest.mark.parametrize(("stream", "after"), [(False, 0), (True, 0), (True, 2)])
@pytest.mark.slow
def test_an_engine_that_hangs_gives_an_error_and_a_refund(stack, member, stream, after):
    engine = stack.engine(hang_after=after)
    timeouts = {"first_token_timeout_seconds": 1, "between_tokens_timeout_seconds": 1}
    client = member(stack.server(engine, tiers=TIERS, engine_options=timeouts))
    response = client.chat(stream=stream)
    error = events(response)[-1]["error"] if after else error_of(response, 502)
    assert (error["code"], spent(client)) == ("engine_error", 0)
    engine.set(hang_after=None)
    assert wait_for(lambda: client.chat().ok)


@pytest.mark.slow
def test_a_failed_engine_is_left_out_until_it_is_healthy(stack, member, background):
    engines = [stack.engine(), stack.engine()]
    server = stack.server(engines={f"e{i}": {"url": one.url} for i, one in enumerate(engines)})
    server.wait_for_engines("up", "up")
    client = member(server)
    replies = [background.submit(client.chat, f"{i} {script(first=2)}") for i in range(6)]
    wait_for(lambda: [engine.state()["running"] for engine in engines] == [3, 3])
    engines[0].stop(signal.SIGKILL)
    assert all(reply.result().ok for reply in replies)
    server.wait_for_engines("down", "up")
    engines[0].start()
    server.wait_for_engines("up", "up")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_streams_outlive_redis_and_service_returns(stack, member, background, fault):
    redis = stack.own_redis("--appendfsync", "always")
    server = stack.server(stack.engine(), slots=1, redis=redis.url, tiers=TIERS)
    client = member(server)
    assert client.chat().ok
    stream = background.submit(client.chat, script(pause=0.5), stream=True)
    server.wait_for_queue(1)
    waiting = background.submit(client.chat)
    server.wait_for_queue(1, 1)
    redis.process.send_signal(fault)
    assert error_of(client.chat(), 503)["code"] == "store_unavailable"
    assert streamed_text(stream.result()) == "w0 w1 w2 w3"
    assert client.get("/readyz").status_code == 503 and client.get("/healthz").ok
    assert "llm_server_store_up 0.0" in client.get("/metrics").text and client.get("/").ok
    if fault == signal.SIGKILL:
        redis.process.wait()
        redis.start()
    redis.process.resume()
    assert waiting.result().ok
    assert client.usage()["today"]["requests"] == 3


@pytest.mark.slow
def test_sigterm_lets_running_requests_finish_within_the_grace(stack, member, background):
    server = stack.server(stack.engine(), slots=2, shutdown_grace_seconds=4)
    client = member(server)
    short = background.submit(client.chat, script(pause=0.8), stream=True)
    endless = background.submit(client.chat, script(pause=0.2), stream=True, max_tokens=999)
    server.wait_for_queue(2)
    waiting = background.submit(client.chat)
    server.wait_for_queue(2, 1)
    server.stop()
    assert server.process.returncode == 0
    assert streamed_text(short.result()) == "w0 w1 w2 w3"
    assert events(endless.result())[-1]["error"]["code"] == "overloaded"
    assert error_of(waiting.result(), 503)["code"] == "overloaded"
    assert server.leaks() == []
    with pytest.raises(requests.ConnectionError):
        client.chat()


@pytest.mark.parametrize("relayed", [False, True])
@pytest.mark.slow
def test_a_client_that_never_reads_is_cut_off_in_bounded_memory(stack, member, relayed):
    engine, http = stack.engine(width=50_000), {"write_timeout_seconds": 2}
    if relayed:
        stack.worker(engine)
    server = stack.server(*([None, "--no-workers"] if relayed else [engine]), http=http)
    client, (web,) = member(server), server.web_processes()
    before = web.memory_info().rss
    with client.open(chat_body(stream=True, max_tokens=4000), receive_buffer=4096):
        wait_for(lambda: engine.state()["aborted"])
        server.wait_for_queue(0)
    assert engine.state()["tokens"] < 1000  # of 200 MB, only what the sockets hold was made
    assert web.memory_info().rss - before < 20_000_000


def test_a_client_that_sends_slowly_holds_no_slot_and_is_cut_off(stack, member):
    server = stack.server(stack.engine(), slots=1, http={"read_timeout_seconds": 1})
    client = member(server)
    with client.open(chat_body(), length=10_000) as slow:
        time.sleep(0.2)
        slow.sendall(b" ")
        assert client.chat().ok
        assert read_until(slow, b"request_timeout").startswith(b"HTTP/1.1 408")
        assert slow.recv(1) == b""


def test_a_hang_is_found_although_every_client_gives_up_first(stack, member):
    engine = stack.engine(hang_after=0)
    timeouts = {"first_token_timeout_seconds": 2, "between_tokens_timeout_seconds": 1}
    server = stack.server(engine, engine_options=timeouts)
    with member(server).open(chat_body()):
        wait_for(lambda: engine.state()["running"])
    server.wait_for_engines("down")
