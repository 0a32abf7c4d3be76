"""Launched engines that are added, removed, restarted and swapped while we serve."""

import threading
import time

import pytest

from tests.support.client import chat_body, error_of, read_until, samples, script, streamed_text
from tests.support.launched import engine_processes, failing, launch, statuses
from tests.support.processes import alive, wait_for

TOO_LARGE = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


@pytest.mark.slow
def test_an_engine_is_added_and_removed_live(stack, member, background):
    first = {"one": {"launch": launch("a")}}
    server = stack.server(engines=first)
    client, stays = member(server), engine_processes(server)["a"]
    server.write(engines=first | {"two": {"launch": launch("b"), "slots": 1}})
    wait_for(lambda: client.chat(model="b").ok)
    fields = {"model": "b", "max_tokens": 20, "stream": True}
    streams = [background.submit(client.chat, script(pause=0.1), **fields) for _ in range(2)]
    server.wait_for_queue(1, 1)
    server.write(engines=first)
    assert all(streamed_text(stream.result()).endswith("w19") for stream in streams)
    wait_for(lambda: engine_processes(server) == {"a": stays} and statuses(server) == {"one": "up"})
    assert "No engine serves" in error_of(client.chat(model="b"), 503)["message"]


@pytest.mark.slow
def test_a_model_swap_is_an_edit_and_one_command(stack, member, background):
    server = stack.server(engines={"main": {"launch": launch("old")}})
    client, old = member(server), engine_processes(server)["old"]
    server.write(engines={"main": {"launch": launch("new", load=1)}})
    wait_for(
        lambda: server.admin("engines/list")[0]["pending"] == ["launch.command", "launch.model"]
    )
    assert "pending changes: launch.command, launch.model" in server.cli("doctor").stdout
    assert client.chat().json()["model"] == "old"
    running = background.submit(client.chat, script(pause=0.1), max_tokens=50, stream=True)
    server.wait_for_queue(1)
    restart = background.submit(server.cli, "engines", "restart", "main")
    wait_for(lambda: [one["id"] for one in client.get("/v1/models").json()["data"]] == ["new"])
    assert list(engine_processes(server)) == ["old"]  # the two would not fit one GPU
    assert client.get("/readyz?model=new").status_code == 503
    assert "no longer offered" in error_of(client.chat(model="old"), 503)["message"]
    assert client.chat().json()["model"] == "new"
    assert streamed_text(running.result()).endswith("w49") and not alive(old)
    assert "new" in restart.result().stdout and client.get("/readyz?model=new").ok
    assert client.usage()["recent"][0]["waited_for"] == "loading"
    assert [row["pending"] for row in server.admin("engines/list")] == [[]]
    assert client.get("/readyz?model=old").status_code == 503


@pytest.mark.slow
def test_no_request_fails_while_an_engine_gets_new_flags(stack, member, background):
    server = stack.server(engines={"main": {"launch": launch()}})
    client, done = member(server), threading.Event()

    def keep_asking():
        while not done.is_set():
            assert (reply := client.chat(script(pause=0.02))).ok, reply.text

    askers = [background.submit(keep_asking) for _ in range(3)]
    try:
        server.write(engines={"main": {"launch": launch("tiny", "--context", "999")}})
        server.cli("engines", "restart", "main")
        server.write(engines={"main": {"launch": failing("tiny", TOO_LARGE)}})
        assert server.cli("engines", "restart", "main", check=False).returncode == 1
    finally:
        done.set()
    for asker in askers:
        asker.result()
    assert client.get("/v1/models/tiny").json()["max_model_len"] == 999


@pytest.mark.slow
def test_the_old_model_comes_back_if_the_new_one_fails(stack, member):
    server = stack.server(engines={"main": {"launch": launch("old")}})
    client = member(server)
    server.write(engines={"main": {"launch": failing("huge", TOO_LARGE)}})
    failed = server.cli("engines", "restart", "main", check=False)
    assert failed.returncode == 1 and TOO_LARGE in failed.stderr and "quantized" in failed.stderr
    assert client.chat().json()["model"] == "old"
    server.write(engines={"main": {"launch": {"model": "m", "python": "/no/such/python"}}})
    assert "cannot run" in server.cli("engines", "restart", "main", check=False).stderr
    server.path.write_text("engines: {main: {launch: {modell: m}}}\n")
    server.admin("engines/restart", engine="main")
    wait_for(lambda: "modell" in server.admin("engines/list")[0]["last_failure"])
    assert client.chat().json()["model"] == "old"


@pytest.mark.slow
def test_only_a_launched_engine_can_be_restarted(stack):
    server = stack.server(stack.engine())
    assert "does not launch it" in server.cli("engines", "restart", "main", check=False).stderr
    assert "no engine 'mian'" in server.cli("engines", "restart", "mian", check=False).stderr


def group(stack, load=0.5, stay=2, tiers=None, **config):
    settings = {"swap_group": "gpu0", "min_stay_seconds": stay}
    engines = {name: {"launch": launch(name, load=load), **settings} for name in "abc"}
    return stack.server(engines=engines, tiers=tiers or {"default": {}}, **config)


@pytest.mark.slow
def test_a_stream_waits_for_a_load_beyond_its_limit_and_is_told(stack, member):
    server = group(stack, load=11, queue={"max_wait_seconds": 1})
    client = member(server)
    with client.open(chat_body(model="b", stream=True)) as stream:
        assert error_of(client.chat(model="b"), 503)["code"] == "model_loading"
        assert ": queued, loading the model" in read_until(stream, b"[DONE]").decode()


@pytest.mark.slow
def test_models_of_a_group_start_on_demand_and_a_tier_may_be_barred(stack, member):
    server = group(stack, tiers={"default": {}, "guest": {"may_swap": False}})
    client, guest = member(server), member(server, tier="guest")
    assert [one["id"] for one in client.get("/v1/models").json()["data"]] == ["a", "b", "c"]
    assert not engine_processes(server) and client.get("/readyz").ok
    assert guest.chat(model="b").json()["model"] == "b"  # that displaced nothing
    wait_for(lambda: ">loaded<" in client.get("/").text)
    assert client.get("/").text.count(">on demand<") == 2
    assert error_of(guest.chat(model="a"), 503)["code"] == "model_not_loaded"
    assert client.chat(model="a").ok and guest.chat(model="a").ok
    assert list(engine_processes(server)) == ["a"]
    wait_for(lambda: statuses(server) == {"a": "up", "b": "asleep", "c": "asleep"})
    assert {up for name, up in samples(client).items() if name[0] == "engine_up"} == {1}
    assert "starts on demand" in server.cli("doctor").stdout


@pytest.mark.slow
def test_steady_traffic_starves_no_model_and_each_stays_its_time(stack, member, background):
    server, answers, end = group(stack), [], time.monotonic() + 14

    def keep_asking(client, model):
        while time.monotonic() < end:
            reply = client.chat(script(pause=0.05), model=model)
            assert reply.ok, reply.text
            answers.append(model)

    askers = [background.submit(keep_asking, member(server), model) for model in "aabbc"]
    while not all(asker.done() for asker in askers):
        assert len(engine_processes(server)) <= 1
        time.sleep(0.05)
    for asker in askers:
        asker.result()
    turns = [model for at, model in enumerate(answers) if answers[at - 1 : at] != [model]]
    assert sorted(turns[:3]) == ["a", "b", "c"] and turns[3] == turns[0]
    assert len(turns) <= 14 / 2 + 3


@pytest.mark.slow
def test_a_model_that_cannot_load_is_refused_at_once_and_blocks_no_other(stack, member):
    engines = {"a": {"launch": launch("a")}, "b": {"launch": failing("b", TOO_LARGE)}}
    server = stack.server(
        engines={name: one | {"swap_group": "g"} for name, one in engines.items()}
    )
    client = member(server)
    assert "could not be loaded" in error_of(client.chat(model="b"), 503)["message"]
    assert client.chat(model="a").ok and client.chat(model="b").status_code == 503
    assert TOO_LARGE in server.cli("doctor", check=False).stdout
    server.write(
        engines=server.config["engines"] | {"b": {"launch": launch("b"), "swap_group": "g"}}
    )
    wait_for(lambda: client.chat(model="b").ok, 30)


@pytest.mark.slow
def test_the_old_model_comes_back_also_across_a_reload(stack, member):
    server = stack.server(engines={"main": {"launch": launch("old")}})
    client = member(server)
    with client.hold() as stream:
        read_until(stream, b"w0")
        server.write(
            engines={"main": {"launch": failing("huge", TOO_LARGE)}}, catch_all_model="huge"
        )
        server.admin("engines/restart", engine="main")
        wait_for(lambda: len(server.admin("engines/list")) == 2)
        server.cli("reload")
    wait_for(lambda: client.chat(model="a saved preset").json().get("model") == "old")


@pytest.mark.slow
def test_a_request_for_a_model_that_is_gone_does_not_wait_on(stack, member, background):
    server = stack.server(engines={"main": {"launch": launch("old"), "slots": 1}})
    client = member(server)
    with client.hold():
        server.wait_for_queue(1)
        waiting = background.submit(client.chat)
        server.wait_for_queue(1, 1)
        server.admin("engines/pause", engine="main")
    server.write(engines={"main": {"launch": launch("new")}})
    server.cli("engines", "restart", "main")
    assert "no longer offered" in error_of(waiting.result(10), 503)["message"]


def test_one_engine_that_fails_does_not_keep_the_others_from_serving(stack, member):
    engines = {"bad": {"launch": failing("huge", TOO_LARGE)}, "good": {"launch": launch(load=1)}}
    assert member(stack.server(engines=engines)).chat(model="tiny").ok
