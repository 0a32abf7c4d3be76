"""Fallback models, engines that come and go, and engines that unload."""

import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from llm_server.config.problems import ConfigError
from tests.support.client import CHAT, Client, chat_body, error_of, events, read_until, script
from tests.support.launched import engine_processes, failing, launch, statuses
from tests.support.processes import free_port, wait_for

pytestmark = pytest.mark.slow

TIERS = {"default": {}, "local": {"models": ["tiny", "never"]}}


@pytest.fixture(scope="module")
def site(module_stack):
    own, paid = module_stack.engine(), module_stack.engine("--model", "paid")
    engines = {
        "main": {"url": own.url, "slots": 1},
        "api": {"url": paid.url, "kind": "openai"},
        "pc": {"url": f"http://127.0.0.1:{free_port()}", "optional": True},
    }
    models = {
        "tiny": {"fallback": "paid", "fallback_after_seconds": 1},
        "never": {"fallback": "paid"},
        "paid": {"tokens_per_day": 3000},
    }
    server = module_stack.server(engines=engines, models=models, tiers=TIERS)
    wait_for(lambda: statuses(server) == {"main": "up", "api": "up", "pc": "down"})
    return server, own


def test_a_model_that_is_down_is_answered_by_its_fallback_unless_that_is_ruled_out(site, member):
    server, own = site
    client = member(server)
    assert client.chat().json()["model"] == "tiny"
    assert client.chat(model="never").json()["model"] == "paid"
    own.set(healthy=False)
    wait_for(lambda: statuses(server)["main"] == "down")
    reply = client.chat()
    assert reply.json()["model"] == "paid" and "model" in reply.headers["X-Changed-Fields"]
    assert [one["model"] for one in client.usage()["recent"]] == ["paid", "paid", "tiny"]
    assert client.chat(headers={"X-Strict": "1"}).status_code == 503
    assert client.chat(service_tier="flex").status_code == 503
    assert member(server, tier="local").chat().status_code == 503
    assert "may then leave this site" in client.get("/").text
    own.set(healthy=True)
    wait_for(lambda: statuses(server)["main"] == "up")


@pytest.mark.parametrize("path", [CHAT, "/v1/messages"])
def test_a_request_moves_after_its_wait_and_pays_once(site, member, path):
    server, _ = site
    client = member(server)
    with member(server).hold() as held:
        read_until(held, b"w0")
        first = events(client.post(path, chat_body(stream=True)))[0]
        assert first.get("message", first)["model"] == "paid"
    (receipt,) = client.usage()["recent"]
    assert (receipt["model"], receipt["completion_tokens"]) == ("paid", 4)
    assert receipt["waited_for"] == "slots"

    def waits():
        return {
            row["model"]: row["wait_seconds"].get("slots", 0) for row in server.admin("history")
        }

    wait_for(lambda: waits().get("tiny", 0) >= 1, 20, waits)
    assert waits().get("paid", 0) < 0.5


def test_a_stream_that_has_begun_is_not_moved(site, member):
    *chunks, last = events(member(site[0]).chat(script(cut_after=2), stream=True))
    assert {one["model"] for one in chunks} == {"tiny"} and last["error"]["code"] == "engine_error"


def test_a_models_tokens_bound_the_bill_and_a_refused_move_keeps_its_place(
    site, member, background
):
    server, _ = site
    assert member(server).chat(script(prompt_tokens=3000), model="paid").ok
    assert "on this model" in error_of(member(server).chat(model="paid"), 429)["message"]
    with member(server).hold() as held:
        read_until(held, b"w0")
        waiting = background.submit(member(server).chat)
        time.sleep(2.5)
    assert waiting.result().json()["model"] == "tiny"


def test_an_optional_engine_is_no_trouble(stack):
    engines = {"pc": {"url": f"http://127.0.0.1:{free_port()}", "optional": True}}
    server = stack.server(engines=engines)
    assert Client(server.url, "").get("/readyz").ok and "FAIL" not in server.cli("doctor").stdout
    assert max(map(len, server.cli("engines", "list").stdout.splitlines())) <= 80


@pytest.mark.parametrize(
    ("models", "cause"),
    [
        ({"a": {"fallback": "b"}, "b": {"fallback": "c"}}, "chains"),
        ({"a": {"fallback": "x"}, "b": {"fallback": "a", "aliases": ["x"]}}, "chains"),
        ({"a": {"fallback": "a"}}, "its own fallback"),
        ({"a": {"fallback": "b", "task": "embed"}}, "writes text"),
        ({"a": {"fallback_after_seconds": 5}}, "goes with"),
    ],
)
def test_chains_and_circles_are_config_errors(stack, models, cause):
    with pytest.raises(ConfigError, match=cause):
        stack.server(models=models, options={"start": False})


def test_an_idle_engine_unloads_and_wakes_on_demand(stack, member):
    server = stack.server(engines={"main": {"launch": launch(), "unload_after_seconds": 1}})
    wait_for(lambda: statuses(server) == {"main": "asleep"} and not engine_processes(server))
    client = member(server)
    assert client.get("/readyz").ok
    assert client.chat(script(pause=0.8)).ok and "asleep" not in statuses(server).values()


@pytest.mark.parametrize("news_comes_late", [False, True])
def test_the_default_model_is_served_through_a_swap_that_fails(
    stack, member, background, news_comes_late
):
    redis = stack.own_redis()
    if news_comes_late:  # processes then hear of a change to the engines only by their heartbeat
        redis.client.execute_command("ACL SETUSER default -subscribe")
    server = stack.server(engines={"main": {"launch": launch(load=1)}}, redis=redis.url)
    client = member(server)
    broken = failing("new", "OSError: gated repo")
    broken["command"][-1] = f"import time; time.sleep(2); {broken['command'][-1]}"
    server.write(engines={"main": {"launch": broken}}, default_model="new")
    restart = background.submit(server.cli, "engines", "restart", "main", check=False)
    replies = []
    while not restart.done():
        replies.append(background.submit(client.chat))
        time.sleep(0.2)
    assert restart.result().returncode == 1
    assert {one.result().json().get("model") or one.result().text for one in replies} == {"tiny"}


def test_a_slow_hub_holds_up_nothing(stack, tmp_path):
    server = stack.server(stack.engine())
    (python := tmp_path / "python").write_text(
        '#!/bin/sh\ncase "$2" in *distributions*) echo vllm 0.36.0;; *) exec sleep 20;; esac'
    )
    python.chmod(0o755)
    slow = {"launch": {"model": "m", "python": str(python)}}
    server.write(engines=server.config["engines"] | {"slow": slow})
    wait_for(lambda: statuses(server).get("slow") == "loading", 10)
    server.child("sleep").kill()


def test_a_removed_engines_alert_is_resolved(stack):
    told = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            told.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

    hook = stack.enter_context(HTTPServer(("127.0.0.1", 0), Hook))
    threading.Thread(target=hook.serve_forever, daemon=True).start()
    stack.callback(hook.shutdown)
    main = {"main": {"url": stack.engine().url}}
    away = {name: {"url": f"http://127.0.0.1:{free_port()}"} for name in ("gone", "pc")}
    away["pc"]["optional"] = True
    alerts = {"webhooks": [f"http://127.0.0.1:{hook.server_port}"], "min_free_disk_bytes": 1}
    server = stack.server(engines=main | away, alerts=alerts)
    wait_for(lambda: told)
    server.write(engines=main)
    wait_for(lambda: len(told) == 2, 30, lambda: told)
    assert "gone is down" in told[0] and "resolved" in told[1] and "gone was removed" in told[1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"calls": [["get_weather", ['{"city": "Paris"}']]]}, "ok    engine main makes real tool"),
        ({"say": ["<tool_call>"]}, "FAIL  engine main leaves a tool call in its text"),
        ({"say": ["Sunny."], "reasoning": ["Hm."]}, "made no call"),
        ({"say": ["[THINK]Hm."]}, "leaves raw"),
    ],
)
def test_the_doctor_wants_a_real_tool_call_and_reasoning_apart(site, settings, expected):
    server, own = site
    own.set(**{"calls": [], "say": None, "reasoning": [], **settings})
    assert expected in server.cli("doctor", check=False).stdout


def test_the_doctor_measures_under_load_and_asks_first(stack, member):
    server = stack.server(stack.engine(pause=0.01), tiers={"default": {"requests_per_minute": 2}})
    assert member(server, "ann").chat().ok
    assert server.cli("doctor", "--load", input="n\n", check=False).returncode == 1
    report = server.cli("doctor", "--load", "--seconds", 8, "--yes").stdout
    row = next(line for line in report.splitlines() if "llm-server, beside" in line).split("|")
    assert float(row[3]) > 0 and row[4].strip() != "0"
    assert "pacer is not on" in report and "failed" not in report
    assert [one["user"] for one in server.admin("users/list")] == ["ann"]
