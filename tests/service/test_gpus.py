"""Engines on cards: placed by memory, loaded on demand, stopped, and moved for a loan."""

import json
import time
from datetime import UTC, datetime
from itertools import pairwise

import pytest

from tests.support import batches
from tests.support.client import chat_body, error_of, read_until, script, streamed_text
from tests.support.gpu_host import ENCODER, GIB, GpuHost
from tests.support.launched import engine_processes, launch, statuses
from tests.support.processes import alive, wait_for

pytestmark = pytest.mark.slow

# It has a cache, as Whisper has too, so no two of its starts measure quite the same.
SMALL_DECODER = {"architectures": ["Qwen3Model"], "context": 512, "layers": 4, "activations": 0.4}


@pytest.fixture
def host(tmp_path):
    host = GpuHost(tmp_path / "host", 48, 48)
    yield host
    assert not host.events("out of memory")


def wait_until(server, **expected):
    wait_for(lambda: statuses(server).items() >= expected.items(), 90, lambda: server.log)


def in_seconds(seconds):
    return datetime.fromtimestamp(time.time() + seconds, UTC).isoformat()


def test_six_models_by_name_run_on_two_cards_one_start_at_a_time(host, stack, member):
    engines = {
        "big": host.engine("big", 18, {"layers": 64}),
        "code": host.engine("code", 16),
        "eyes": host.engine("eyes", 9),
        "small": host.engine("small", 3, {"kv_heads": 2}),
        "embed": host.engine("embed", 1, ENCODER),
        "rank": host.engine("rank", 1.111, SMALL_DECODER),
    }
    server = host.serve(stack, engines)
    wait_until(server, **dict.fromkeys(engines, "up"))
    client = member(server)
    assert all(client.chat(model=name).ok for name in ("big", "code", "eyes", "small"))
    time.sleep(3)  # for a start that should not come
    assert len(host.events("starts")) == 6
    for card in (0, 1):
        here = [one for one in host.events() if card in one["cards"]]
        assert all(one["event"] != after["event"] for one, after in pairwise(here))
    cards = json.loads(server.cli("gpus", "list", "--json").stdout)
    assert sorted(name for card in cards for name in card["engines"]) == sorted(engines)
    assert all(not card["others"] for card in cards)
    wait_for(lambda: all(card["free"] < 4 * GIB for card in server.admin("gpus/list")))
    # What was measured makes the next plan right, to within the last start's margin.
    server.stop()
    planned = json.loads(server.cli("gpus", "plan", "--json", env=host.env).stdout)
    server.start(60)
    wait_for(lambda: len(host.events("up")) == 12, 60)
    for row in planned:
        start = host.last_start(row["engine"])
        assert row["size"] == "measured" and row["gpus"] == start["cards"]
        assert row["kv_tokens"] == pytest.approx(start["tokens"], rel=0.02)


def test_one_engine_gets_no_flags_and_one_too_large_for_a_card_is_spread(host, stack):
    server = host.serve(stack, {"main": host.engine("main", 30)})
    start = host.events("starts")[0]
    assert start["visible"] is None and "--gpu-memory-utilization" not in start["flags"]
    server.write(engines={"main": host.engine("large", 61)})
    server.cli("engines", "restart", "main")
    assert host.last_start("large")["cards"] == [0, 1]


def test_a_model_on_two_cards_displaces_two_and_they_come_back(host, stack, member, background):
    sizes = {"a": 30, "b": 30, "c": 30, "wide": 61}
    settings = {"on_demand": True, "min_stay_seconds": 1}
    engines = {name: host.engine(name, size, **settings) for name, size in sizes.items()}
    server = host.serve(stack, engines, tiers={"default": {}, "guest": {"may_swap": False}})
    client, guest = member(server), member(server, tier="guest")
    assert not host.events() and guest.chat(model="a").ok and guest.chat(model="c").ok
    wait_until(server, a="up", c="up")  # whichever card is their own, the second took the free one
    wait_for(lambda: guest.chat(model="b").status_code == 503)
    running = background.submit(client.chat, script(pause=0.1), model="a", stream=True)
    assert client.chat(model="wide").ok and streamed_text(running.result())
    wait_until(server, a="asleep", b="asleep", c="asleep", wide="up")
    assert client.chat(model="b").ok and list(engine_processes(server)) == ["b"]


def test_a_wrong_estimate_is_mended_by_the_failed_start(host, stack, member):
    engines = {
        "main": host.engine("main", 20, launch={"gpus": [0]}),
        "hungry": host.engine("hungry", 2, {"kv_heads": 1, "activations": 9}, {"gpus": [0]}),
    }
    server = host.serve(stack, engines)
    wait_until(server, main="up", hungry="up")
    assert len(host.events("no cache")) == 1 and member(server).chat(model="hungry").ok


def test_a_new_engine_restarts_only_those_whose_memory_it_needs(host, stack, member):
    engines = {name: host.engine(name, 20) for name in "ab"}
    server = host.serve(stack, engines)
    wait_until(server, a="up", b="up")
    before = engine_processes(server)
    server.write(engines=engines | {"c": host.engine("c", 8), "huge": host.engine("huge", 70)})
    wait_until(server, a="up", b="up", c="up", huge="failed")
    wait_for(lambda: len(engine_processes(server)) == 3)
    assert sum(map(alive, before.values())) == 1
    assert "huge 74.5 GiB + " in server.cli("doctor", check=False, env=host.env).stdout


def test_we_wait_for_another_program_and_say_who_it_is(host, stack, member):
    with host.other_program(0, 40) as other:
        server = host.serve(stack, {"main": host.engine("main", 20)})
        wait_until(server, main="waiting")
        assert f"(pid {other.pid} of " in server.cli("doctor", check=False, env=host.env).stdout
        assert f"(pid {other.pid} of " in server.cli("gpus", "list").stdout
        assert member(server).chat().status_code == 503
        assert not host.events() and other.poll() is None
    wait_until(server, main="up")


def test_a_partly_taken_card_is_told_of_and_regained(host, stack):
    with host.other_program(0, 20):
        server = host.serve(stack, {"main": host.engine("main", 20)})
        wait_until(server, main="up")
        assert host.last_start("main")["context"] < 50_000
        assert "perhaps a shorter context" in server.log
        assert "less cache than planned" in server.cli("doctor", check=False, env=host.env).stdout
    wait_for(lambda: host.last_start("main")["context"] == 131_072, 30)
    wait_for(lambda: not server.admin("engines/list")[0]["short_of_memory"])


def test_a_stop_drains_outlasts_a_restart_and_ends_at_its_time(stack, member, background):
    server = stack.server(engines={"main": {"launch": launch()}})
    client = member(server)
    assert "engines stop main" in server.cli("engines", "drain", "main").stderr
    server.cli("engines", "resume", "main")
    wait_for(lambda: client.chat().ok)
    running = background.submit(client.chat, script(pause=0.1), max_tokens=30, stream=True)
    server.wait_for_queue(1)
    server.cli("engines", "stop", "main", "--wait", "--message", "New fans.", "--until", "2h")
    assert streamed_text(running.result()).endswith("w29") and not engine_processes(server)
    server.stop()
    server.start()
    wait_until(server, main="stopped")
    refused = client.chat()
    assert "until" in error_of(refused, 503)["message"] and "New fans." in refused.text
    assert 7000 < int(refused.headers["Retry-After"]) <= 7200 and not engine_processes(server)
    server.admin("engines/stop", engine="main", until="2s")
    wait_for(lambda: client.chat().ok, 30)


def test_a_loan_moves_what_fits_and_frees_the_card_in_time(host, stack, member):
    engines = {
        "home": host.engine("home", 10, launch={"gpus": [0]}),
        "large": host.engine("large", 36),
        "embed": host.engine("embed", 1, ENCODER, {"gpus": [0]}),
    }
    models = {"large": {"fallback": "home"}}
    server = host.serve(stack, engines, models=models, batches={})
    wait_until(server, **dict.fromkeys(engines, "up"))
    client = member(server)
    server.cli("gpus", "lend", "1", "--from", "3h", "--until", "9h", "--message", "For Ada.")
    wait_for(lambda: "will be away from" in client.get("/").text)
    assert client.get("/").text.count("For Ada.") == 1

    with client.hold(model="large") as stream:
        read_until(stream, b"w0")
        free_by = time.time() + 16
        server.admin("gpus/lend", gpu=1, start=in_seconds(16), until="2h")
        wait_for(lambda: not host.holders(1), 20)
        assert time.time() < free_by
    assert client.chat(model="large").json()["model"] == "home"
    refused = client.chat(model="large", headers={"X-Strict": "true"})
    assert "until" in error_of(refused, 503)["message"]
    batch = batches.start(client, batches.lines(3, chat_body(model="large")))

    server.stop()
    server.start(60)
    wait_until(server, home="up", embed="up", large="lent")
    assert not host.holders(1) and batches.state(client, batch)["status"] == "in_progress"
    server.cli("gpus", "reclaim", "1")
    assert batches.ended(client, batch, 60)["request_counts"]["completed"] == 3


def test_a_model_moves_for_a_loan_and_back_with_no_request_lost(host, stack, member):
    server = host.serve(stack, {name: host.engine(name, 8) for name in "ab"})
    wait_until(server, a="up", b="up")
    client, guest = member(server), "a" if host.last_start("a")["cards"] == [1] else "b"

    def both_answer_until(card):
        has_moved = False
        while not has_moved:
            has_moved = host.last_start(guest)["cards"] == [card]
            for name in "ab":
                assert (reply := client.chat(model=name)).ok, reply.text

    server.cli("gpus", "lend", "1")
    both_answer_until(0)
    assert not host.holders(1) and "away" not in client.get("/").text
    time.sleep(3)  # for a start that should not come
    assert len(host.events("starts")) == 4
    server.cli("gpus", "reclaim", "1")
    both_answer_until(1)
    wait_for(lambda: all(host.last_start(name)["tokens"] > 250_000 for name in "ab"), 30)


def test_rows_that_need_the_usual_context_wait_for_the_end_of_a_loan(host, stack, member):
    engines = {name: host.engine(name, 8, {"context": 200_000}) for name in "ab"}
    server = host.serve(stack, engines, batches={})
    wait_until(server, a="up", b="up")
    client = member(server)

    def context():
        return client.get("/v1/models/a").json().get("context_length")

    assert context() == 200_000
    server.cli("gpus", "lend", "1")
    wait_for(lambda: context() < 150_000 and statuses(server) == {"a": "up", "b": "up"}, 60)
    bodies = [chat_body(text, model="a") for text in ("word " * 128_000, "Hello")]
    batch = batches.start(client, "\n".join(map(batches.line, "12", bodies)))
    wait_for(lambda: "less memory" in (batches.state(client, batch)["paused"] or ""))
    wait_for(lambda: batches.done(client, batch) == 1)
    server.cli("gpus", "reclaim", "1")
    assert batches.ended(client, batch, 60)["request_counts"]["completed"] == 2


def test_what_a_model_does_is_known_before_its_first_start(host, stack, member):
    whisper = {"architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper"}
    engines = {
        "chat": host.engine("chat", 8, on_demand=True),
        "embed": host.engine("embed", 1, ENCODER, on_demand=True),
        "speech": host.engine("speech", 1, whisper | {"context": 448}, on_demand=True),
    }
    client = member(host.serve(stack, engines))

    def can():
        listed = client.get("/v1/models").json()["data"]
        kinds = ("chat", "embeddings", "transcription")
        return {one["id"]: [kind for kind in kinds if one["capabilities"][kind]] for one in listed}

    expected = {"chat": ["chat"], "embed": ["embeddings"], "speech": ["transcription"]}
    wait_for(lambda: can() == expected, 30, can)
    assert not host.events()
    assert client.post("/v1/embeddings", {"input": "a"}).json()["model"] == "embed"


def test_an_engine_that_was_removed_while_serve_was_stopped_is_forgotten(stack):
    engines = {"one": {"launch": launch("a")}, "two": {"launch": launch("b")}}
    server = stack.server(engines=engines)
    wait_until(server, one="up", two="up")
    server.stop()
    server.write(engines={"one": engines["one"]})
    server.start()
    assert list(statuses(server)) == ["one"]
