"""vLLM's real scheduler, on a model of a GPU."""

import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.members import prose
from tests.support.client import samples, streamed_text
from tests.support.processes import ROOT, wait_for
from tests.support.real_engines import (
    START_SECONDS,
    direct,
    serve_as_init_does,
    timed_gpu_alone,
    timed_gpu_launch,
)

pytestmark = pytest.mark.timeout(START_SECONDS + 300)

CACHE = 40_000


@pytest.fixture(scope="module")
def server(module_stack):
    return serve_as_init_does(module_stack, timed_gpu_launch(CACHE))


def metric(server, name):
    lines = direct(server).get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


def test_the_cache_is_read_from_the_engine_and_never_overfilled(server, member):
    (engine,) = server.admin("engines/list")
    assert (engine["kv_tokens"], engine["slots"], engine["pacer"]) == (CACHE, 39, "on")
    person, batch = member(server), member(server, tier="batch")
    assert person.chat().ok
    with ThreadPoolExecutor(8) as pool:
        texts = [prose(random.Random(seed), 8000) for seed in range(8)]
        replies = [pool.submit(batch.chat, text, max_tokens=150) for text in texts]
        wait_for(lambda: any(row["waits_for"] == "memory" for row in server.admin("queue")), 60)
        assert streamed_text(person.chat(stream=True)) == " the" * 4
        assert all(reply.result().ok for reply in replies)
    assert "waited_for" not in person.usage()["recent"][0]
    assert metric(server, "num_preemptions_total") == 0


def doctor(stack, **engine):
    return stack.server(engines={"main": engine}, options={"start": False}).cli("doctor").stdout


def test_the_doctors_two_lines_add_the_pacer_to_an_operators_own_vllm(stack, member):
    plain = timed_gpu_alone(stack)
    export, flags = re.search(
        r"(export .*)\n +vllm serve MODEL (.*)", doctor(stack, url=plain)
    ).groups()
    without = doctor(stack, url=plain, pacing=False)
    assert "does not read long prompts in chunks" in without and "not put chat first" in without

    shown = subprocess.check_output(["env", "-i", "sh", "-c", f"{export}; env"], text=True)
    env = dict(line.split("=", 1) for line in shown.splitlines())
    env["PYTHONPATH"] += f":{ROOT}/bench/timed_gpu"
    paced = timed_gpu_alone(stack, None, *flags.split(), env=env)
    assert "has the pacer" in (report := doctor(stack, url=paced)) and "export" not in report
    client = member(stack.server(engines={"main": {"url": paced, "chat_speed": 40}}))
    assert client.chat().ok
    assert [value for key, value in samples(client).items() if key[0] == "engine_pacer"] == [1]


def test_a_vllm_that_the_pacer_no_longer_fits_is_started_without_it(stack, member, tmp_path):
    (tmp_path / "pacer").mkdir()
    (tmp_path / "pacer/__init__.py").write_text("from vllm.v1.core import gone")
    launch = timed_gpu_launch(CACHE)
    launch["env"]["PYTHONPATH"] += f":{tmp_path}"
    server = serve_as_init_does(stack, launch)
    assert member(server).chat().ok and server.admin("engines/list")[0]["pacer"] == "failed"
    assert "without the pacer: ImportError" in server.cli("doctor").stdout
    report = doctor(stack, url=direct(server).url, api_key=direct(server).key, pacing=False)
    assert "does read long prompts in chunks" in report and "does put chat first" in report


def test_the_pacer_takes_the_idle_lanes_room_for_others(server, member):
    batch, person = member(server, tier="batch"), member(server)
    before = metric(server, "num_preemptions_total")
    with ThreadPoolExecutor(4) as pool:
        texts = [prose(random.Random(f"flex{seed}"), 8000) for seed in range(4)]
        replies = [
            pool.submit(batch.chat, one, max_tokens=500, service_tier="flex") for one in texts
        ]
        wait_for(lambda: metric(server, "kv_cache_usage_perc") > 0.55, 60)
        assert person.chat(prose(random.Random(0), 20_000)).ok
        assert not all(reply.done() for reply in replies)
        assert {reply.result().json()["usage"]["completion_tokens"] for reply in replies} == {500}
    assert metric(server, "num_preemptions_total") > before


def test_a_full_engine_is_not_taken_for_a_hung_one(server, stack, member):
    """By slots alone we overfill it, so requests wait in its queue past the timeout."""
    engine = direct(server)
    settings = {"url": engine.url, "api_key": engine.key, "kv_tokens": 0}
    settings |= {"first_token_timeout_seconds": 2, "between_tokens_timeout_seconds": 2}
    front = stack.server(engines={"main": settings})
    client = member(front)

    def ask(seed):
        return client.chat(
            prose(random.Random(f"b{seed}"), 30_000), max_tokens=300, stream=seed == 2
        )

    with ThreadPoolExecutor(3) as pool:
        *plain, streamed = pool.map(ask, range(3))
    assert all(reply.ok for reply in plain) and streamed_text(streamed) == " the" * 300
    assert "is down" not in front.log


def test_the_doctor_measures_chat_beside_a_script(server):
    report = server.cli("doctor", "--load", "--seconds", 20, "--yes").stdout
    print(report)
    rows = [line.split("|") for line in report.splitlines() if "beside a script " in line]
    assert len(rows) == 2 and all(float(row[3]) > 0 and row[5].strip() != "0" for row in rows)
    assert "agent: a turn" in report and "history of 10,000 tokens" in report
    assert "pacer on" in report and "failed" not in report
