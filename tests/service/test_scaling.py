import signal
import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from tests.support.client import error_of, events, read_until, script, streamed_text
from tests.support.processes import free_port, wait_for
from tests.support.redis_layouts import replicated, tls_arguments

WHOLE = " ".join(f"w{i}" for i in range(10))


@contextmanager
def load(client, background, streams=6, most=2000):
    """Streams without a pause, and counts how they end. A gap in a text is an outcome too."""
    outcomes, over = Counter(), threading.Event()

    def stream(number):
        for turn in range(most):
            reply = client.chat(f"{number} {turn} {script(pause=0.02)}", max_tokens=10, stream=True)
            last = events(reply)[-1] if reply.ok else reply.json()
            outcomes[streamed_text(reply) if last == "[DONE]" else last["error"]["code"]] += 1
            if over.wait(0 if reply.ok else 0.1):
                return

    def more(count=20):
        target = outcomes[WHOLE] + count
        wait_for(lambda: outcomes[WHOLE] >= target, 40, lambda: outcomes)

    running = [background.submit(stream, number) for number in range(streams)]
    try:
        yield outcomes, more
    finally:
        over.set()
        for one in running:
            one.result()


def worker(stack, name, engine, **config):
    return stack.worker(None, engines={name: {"url": engine.url, "slots": 2}}, **config)


@pytest.mark.slow
def test_workers_join_drain_and_leave_under_load(stack, member, background):
    engines = [stack.engine(), stack.engine()]
    front = stack.server(None, "--no-workers")
    client = member(front)
    assert error_of(client.chat(), 503)["code"] == "engine_unavailable"
    first = worker(stack, "one", engines[0])
    wait_for(lambda: client.get("/readyz").ok)
    with load(client, background) as (outcomes, more):
        more()
        worker(stack, "two", engines[1])
        more()
        front.cli("engines", "drain", "two", "--wait")
        served = engines[1].state()["served"]
        more()
        assert engines[1].state()["served"] == served > 0
        front.admin("engines/resume", engine="two")
        first.stop()
        more()
    assert outcomes.keys() == {WHOLE}
    assert [engine.state()["peak"] for engine in engines] == [2, 2]
    assert client.usage()["today"]["requests"] == outcomes[WHOLE]


@pytest.mark.parametrize("fault", ["worker dies", "events are lost"])
@pytest.mark.slow
def test_a_broken_relay_is_an_error_never_a_gap(stack, member, fault):
    redis, engine = stack.own_redis(), stack.engine()
    remote = worker(stack, "one", engine, redis=redis.url)
    client = member(stack.server(None, "--no-workers", redis=redis.url))
    body = {"prompt": script(pause=0.01), "max_tokens": 3000, "stream": True}
    with client.open(body, "/v1/completions") as stream:
        received = read_until(stream, b"w3")
        assert not redis.client.keys("*job:*")
        if fault == "worker dies":
            remote.child("llm_server.worker").kill()
        else:
            redis.client.client_kill_filter(_type="pubsub")
        received += read_until(stream, b"engine_error")
    words = [part.partition(b'"')[0].strip() for part in received.split(b'"text":"')[1:]]
    assert words == [b"w%d" % number for number in range(len(words))]
    wait_for(lambda: engine.state()["running"] == 0)
    assert wait_for(lambda: client.chat().ok)


def test_a_dead_front_stops_its_remote_jobs(stack, member):
    engine = stack.engine()
    worker(stack, "one", engine)
    front = stack.server(None, "--no-workers")
    with member(front).hold() as stream:
        read_until(stream, b"w1")
        front.web_processes()[0].kill()
        wait_for(lambda: engine.state()["aborted"] == 1)


def test_each_turn_of_a_conversation_goes_to_one_engine(stack, member):
    engines = [stack.engine(), stack.engine()]
    server = stack.server(engines={f"e{i}": {"url": one.url} for i, one in enumerate(engines)})
    server.wait_for_engines("up", "up")
    client, talk = member(server), [{"role": "user", "content": "Once upon a time. " * 200}]
    assert client.chat(messages=talk).ok
    home = next(engine for engine in engines if engine.bodies)
    with client.hold(messages=[*talk, {"role": "user", "content": script(pause=1)}]):
        wait_for(lambda: home.state()["running"])
        assert client.chat(messages=[*talk, *talk]).ok and client.chat("Another").ok
    assert sorted(len(engine.bodies) for engine in engines) == [1, 3] and len(home.bodies) == 3


@pytest.mark.slow
def test_redis_with_tls_and_a_password(stack, member, tmp_path):
    arguments, certificate = tls_arguments(tmp_path, port := free_port())
    stack.own_redis(*arguments, "--requirepass", "secret")
    url = f"rediss://:secret@127.0.0.1:{port}/0"
    worker(stack, "one", stack.engine(), redis=f"{url}?ssl_ca_certs={certificate}")
    server = stack.server(None, "--no-workers", redis=f"{url}?ssl_ca_certs={certificate}")
    assert streamed_text(member(server).chat(stream=True)) == "w0 w1 w2 w3"
    untrusting = stack.server(redis=url, options={"start": False})
    complaint = untrusting.cli("keys", "list", check=False).stderr
    assert "CERTIFICATE_VERIFY_FAILED" in complaint and "secret" not in complaint


@pytest.mark.parametrize("how", ["crash", "planned"])
@pytest.mark.slow
def test_a_sentinel_failover_under_load(stack, member, background, how):
    master, sentinels, url = replicated(stack)
    engine = stack.engine()
    server = stack.server(engine, slots=4, processes=2, redis=url)
    client = member(server)
    with load(client, background) as (outcomes, more):
        more()
        if how == "crash":
            master.stop(signal.SIGKILL)
        else:
            sentinels[0].client.execute_command("SENTINEL", "FAILOVER", "llm")
        wait_for(lambda: all(one.master["port"] != master.port for one in sentinels), 40)
        newcomer = member(server)  # known to the new master only
        wait_for(lambda: all(background.map(lambda _: newcomer.chat().ok, range(8))), 5)
        more(60)
    assert outcomes.keys() <= {WHOLE, "store_unavailable"}
    server.wait_for_queue(0)
    assert outcomes[WHOLE] - 60 <= client.usage()["today"]["requests"] <= outcomes[WHOLE]


@pytest.mark.slow
def test_a_host_that_cannot_use_a_shared_engine_goes_through_one_that_can(stack, member):
    engine = stack.engine(env={"VLLM_API_KEY": "right"})
    good = stack.server(engine, engine_options={"api_key": "right"})
    bad = stack.server(engine, engine_options={"api_key": "wrong"})
    clients = [member(good), member(bad)]
    wait_for(lambda: clients[1].chat().ok)
    for _ in range(30):
        assert all(client.chat(script(first=0.05)).ok for client in clients)
    assert "engine main is down: 401" in bad.log
