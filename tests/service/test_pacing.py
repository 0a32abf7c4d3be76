"""What the product does about the pacer: launching, reporting, and requests that rest or stop."""

import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from llm_server.engines.control import EngineFaultError
from llm_server.engines.watchdog import Watchdog
from llm_server.protocol.job import Job
from tests.support import batches
from tests.support.client import chat_body, error_of, read_until, samples, script, streamed_text
from tests.support.processes import ROOT, wait_for

# In place of vLLM's command. It does what the file `mood` beside it says, where it has the pacer.
STAND_IN = """
import os, pathlib, sys
here, paced = pathlib.Path(__file__).parents[3], "--scheduler-cls" in sys.argv
with open(here / "starts", "a") as starts:
    metrics = pathlib.Path(os.environ["PROMETHEUS_MULTIPROC_DIR"])
    print(paced, len(list(metrics.iterdir())), file=starts)
    (metrics / "counts").touch()
mood = (here / "mood").read_text()
if paced:
    import pacer.contract
if mood == "broken" or (paced and mood == "unfit"):
    sys.exit("AttributeError: 'Scheduler' object has no attribute 'running'")
if mood == "hybrid" and "--max-num-seqs" not in sys.argv:
    sys.exit("ValueError: max_num_seqs (256) exceeds available Mamba cache blocks (19).")
if len((here / "starts").read_text().splitlines()) <= {"hiccup": 1, "hub": 2}.get(mood, 0):
    sys.exit("OSError: ReadTimeout" if mood == "hub" else "KeyError: 'nobody knows'")
if mood == "gated":
    sys.exit("GatedRepoError: no access")
if paced and mood == "crashes":
    print('  File "/somewhere/pacer/vllm_adapter.py", line 1, in schedule', flush=True)
settings = '{"kv_tokens": 100000, "pacer": %s}' % ("1" if paced else "null")
engine = ["-m", "tests.support.scripted_engine", "--model", "m", "--settings", settings]
port = sys.argv[sys.argv.index("--port") + 1]
os.execv(sys.executable, [sys.executable, *engine, "--port", port])
"""


@pytest.fixture
def launched(stack, tmp_path):
    def start(mood, **options):
        (tmp_path / "mood").write_text(mood)
        (tmp_path / "vllm/entrypoints/cli").mkdir(parents=True)
        (tmp_path / "vllm/entrypoints/cli/main.py").write_text(STAND_IN)
        (tmp_path / "vllm.dist-info").mkdir()
        (tmp_path / "vllm.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.36.0\n")
        env = {"PYTHONPATH": f"{tmp_path}:{ROOT}", "HF_HUB_OFFLINE": "1"}
        engines = {"main": {"launch": {"model": "m", "python": sys.executable}}}
        return stack.server(engines=engines, options={"env": env, **options})

    return start


def starts(folder):
    return (folder / "starts").read_text().splitlines()


def pacer(server):
    return server.admin("engines/list")[0]["pacer"]


def gauge(client):
    return next(value for key, value in samples(client).items() if key[0] == "engine_pacer")


@pytest.mark.slow
def test_a_vllm_that_does_not_start_with_the_pacer_serves_without(launched, member, tmp_path):
    server = launched("unfit")
    client = member(server)
    assert client.chat().ok and starts(tmp_path) == ["True 0", "False 0"]
    wait_for(lambda: (pacer(server), gauge(client)) == ("failed", -1))
    assert "without the pacer: AttributeError" in server.cli("doctor").stdout
    (tmp_path / "mood").write_text("well")
    server.cli("engines", "restart", "main")
    wait_for(lambda: [row["pacer"] for row in server.admin("engines/list")] == ["on"])
    assert "has the pacer" in server.cli("doctor").stdout


def test_a_hybrid_is_started_again_with_the_sequences_that_it_has_blocks_for(launched):
    server = launched("hybrid")
    (engine,) = server.admin("engines/list")
    assert (engine["slots"], engine["pacer"]) == (19, "on") and "--max-num-seqs 19" in server.log


@pytest.mark.parametrize(("mood", "paced"), [("crashes", False), ("well", True)])
def test_an_engine_that_dies_loses_the_pacer_only_if_it_died_in_it(launched, tmp_path, mood, paced):
    server = launched(mood)
    server.child("scripted_engine").kill()
    wait_for(lambda: starts(tmp_path) == ["True 0", f"{paced} 0"])


@pytest.mark.parametrize("mood", ["hiccup", "hub"])
@pytest.mark.slow
def test_a_failure_that_passes_costs_no_flag(launched, tmp_path, mood):
    assert pacer(launched(mood)) == "on" and set(starts(tmp_path)) == {"True 0"}


@pytest.mark.parametrize("mood", ["broken", "gated"])
@pytest.mark.slow
def test_a_flag_with_which_it_has_served_is_never_given_up(launched, tmp_path, mood):
    server = launched("well")
    (tmp_path / "mood").write_text(mood)
    server.child("scripted_engine").kill()
    wait_for(lambda: "does not start" in server.log)
    (tmp_path / "mood").write_text("well")
    server.wait_for_engines("up")
    assert set(starts(tmp_path)) == {"True 0"} and pacer(server) == "on"


def test_switching_the_pacer_off_waits_for_a_restart(launched):
    server = launched("well")
    server.write(engines={"main": server.config["engines"]["main"] | {"pacing": False}})
    wait_for(lambda: server.admin("engines/list")[0]["pending"] == ["pacing"])
    assert pacer(server) == "on"


@pytest.mark.slow
def test_the_queue_hears_when_the_pacer_fails(stack, member):
    engine = stack.engine(kv_tokens=100_000, pacer=1)
    server = stack.server(engine, engine_options={"chat_speed": 45, "pacing": True})
    client = member(server)
    assert client.chat().ok and engine.last["vllm_xargs"] == {"chat_speed": 45}
    assert (engine.last["stream"], gauge(client)) == (False, 1)
    assert client.chat(service_tier="flex").ok
    assert engine.last["stream"] and "vllm_xargs" not in engine.last
    engine.set(pacer=-1)
    wait_for(lambda: gauge(client) == -1)
    with client.open(chat_body(script(first=60), service_tier="flex")):
        wait_for(lambda: [row["reading_prompt"] for row in server.admin("queue")] == [True])
    assert "pacer has failed" in server.cli("doctor").stdout


@pytest.mark.slow
def test_beside_a_pacer_a_batchs_lines_are_not_streamed(stack, member):
    engine = stack.engine(kv_tokens=100_000, pacer=1)
    client = member(stack.server(engine, batches={}))
    batch = batches.start(client, batches.lines(1, chat_body("word " * 1000)))
    assert batches.ended(client, batch)["request_counts"]["completed"] == 1
    assert (engine.last["stream"], engine.last["priority"]) == (False, 2)


@pytest.mark.parametrize(("stream", "is_lost"), [(True, True), (False, False)])
def test_a_plain_reply_may_be_silent_through_a_rest_for_each_token(monkeypatch, stream, is_lost):
    settings = SimpleNamespace(first_token_timeout_seconds=60)
    engine = SimpleNamespace(settings=settings, reports_progress=True, longest_rest=lambda _: 20)
    watchdog = Watchdog(engine, Job("chat", "m", b"", stream=stream, max_tokens=1000))
    engine.progress_at = later = time.monotonic() + 8000
    monkeypatch.setattr(
        "llm_server.engines.watchdog.time", SimpleNamespace(monotonic=lambda: later)
    )
    with pytest.raises(EngineFaultError) if is_lost else nullcontext():
        watchdog.check()


def test_the_operators_word_counts_where_the_engine_tells_nothing(stack):
    server = stack.server(stack.engine(kv_tokens=100_000), engine_options={"pacing": True})
    assert pacer(server) == "on" and "show no pacer" in server.cli("doctor").stdout


@pytest.mark.slow
def test_a_request_that_rests_is_neither_hung_nor_charged_for_that(stack, member, background):
    impatient = {"first_token_timeout_seconds": 1, "between_tokens_timeout_seconds": 1}
    server = stack.server(stack.engine(kv_tokens=100_000, pacer=1), engine_options=impatient)
    client, resting = member(server), script(pause=4.5)
    with member(server).hold():
        patient = background.submit(
            member(server).chat, resting, max_tokens=2, stream=True, service_tier="flex"
        )
        with client.open(chat_body(resting, max_tokens=500, service_tier="flex")):
            time.sleep(3.5)
        assert streamed_text(patient.result()) == "w0 w1"
    assert wait_for(lambda: client.usage()["recent"])[0]["completion_tokens"] == 1


@pytest.mark.parametrize("relayed", [False, True])
@pytest.mark.slow
def test_the_idle_lane_is_stopped_for_others_and_then_pays_once(stack, member, background, relayed):
    engine = stack.engine()
    if relayed:
        stack.worker(engine, slots=2)
    server = stack.server(None, "--no-workers") if relayed else stack.server(engine, slots=2)
    batch, slow = member(server), script(pause=0.2)
    replies = [
        background.submit(batch.chat, slow, max_tokens=20, service_tier="flex") for _ in range(2)
    ]
    wait_for(lambda: engine.state()["running"] == 2)
    with member(server).hold() as stream:
        read_until(stream, b"w0")
        assert not any(reply.done() for reply in replies)
    assert [reply.result().json()["usage"]["completion_tokens"] for reply in replies] == [20, 20]
    calls = [body for body in engine.bodies if body["max_tokens"] == 20]
    assert (len(calls), batch.usage()["today"]["completion_tokens"]) == (3, 40)


def test_a_prompt_that_the_cache_cannot_hold_is_refused_with_the_cause(stack, member):
    engine = stack.engine("--context", 32768, kv_tokens=8000)
    error = error_of(member(stack.server(engine)).chat("word " * 12_000), 400)
    assert error["code"] == "context_length_exceeded" and "holds 8000" in error["message"]
    assert engine.bodies == []
