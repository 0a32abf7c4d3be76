"""Petals' own client, on a real swarm. test_petals.py runs this where there is only loopback."""

import json
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import openai
import pytest

from llm_server.engines.petals_client import PetalsClientEngine
from llm_server.launch.engines.petals_command import PYTHON_VARIABLE
from llm_server.launch.supervisor import resolved_path
from tests.support import spec
from tests.support.client import CHAT, Client, chat_body, error_of, streamed_text
from tests.support.processes import ROOT, Process, alive, wait_for

pytestmark = pytest.mark.timeout(600)

HERE, CONTEXT = Path(__file__).parent, 1024
QUESTION, COUNTING = "What is the capital of France?", "one, two, three, four,"


class Swarm(Process):
    def __init__(self, folder):
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        command = [os.environ[PYTHON_VARIABLE], HERE / "swarm.py", os.environ["PETALS_FOLDER"]]
        env = {**os.environ, "PYTHONPATH": str(ROOT / "llm_server/standalone")}
        self.spawn(command, log := folder / "swarm.log", env=env, start_new_session=True)
        found = wait_for(
            lambda: re.search(r"ADDRESS (\S+)", log.read_text()) or not alive(self.process),
            200,
            log.read_text,
        )
        assert alive(self.process), log.read_text()
        self.address = found[1]

    def stop(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def engines_for(swarm, *arguments, prefix="smol"):
    launch = {"model": os.environ["PETALS_FOLDER"], "initial_peers": [swarm.address]}
    launch |= {"dht_prefix": prefix, "args": ["--max-model-len", str(CONTEXT), *arguments]}
    return {"swarm": {"kind": "petals", "launch": launch}}


@pytest.fixture(scope="module")
def swarm(module_stack):
    return module_stack.enter_context(Swarm(module_stack.folder))


@pytest.fixture(scope="module")
def server(module_stack, swarm):
    return module_stack.server(engines=engines_for(swarm), options={"seconds": 200})


@pytest.fixture
def client(server, member):
    return member(server)


def test_plain_and_streamed_replies_are_those_of_plain_transformers(client):
    command = [os.environ[PYTHON_VARIABLE], HERE / "reference.py", os.environ["PETALS_FOLDER"]]
    expected = json.loads(subprocess.check_output([*command, QUESTION]))
    sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key=client.key, max_retries=0)
    request = chat_body(QUESTION, model="smol", temperature=0, max_tokens=30)
    reply = sdk.chat.completions.create(**request)
    assert reply.choices[0].message.content == expected["text"] and "Paris" in expected["text"]
    assert reply.choices[0].finish_reason == "stop"
    counts = expected["prompt"], expected["completion"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == counts
    pieces = [
        one.choices[0].delta.content for one in sdk.chat.completions.create(**request, stream=True)
    ]
    assert "".join(filter(None, pieces)) == expected["text"] and len(pieces) >= counts[1]
    today = client.usage()["today"]
    assert (today["prompt_tokens"] / 2, today["completion_tokens"] / 2) == counts
    counted = client.post("/v1/token_count", {"messages": request["messages"]}).json()
    assert counted["input_tokens"] == expected["prompt"]


def test_the_other_routes(client):
    listed = client.complete([COUNTING, "A, B, C,"], temperature=0, max_tokens=1).json()
    choices = spec.check("CreateCompletionResponse", listed)["choices"]
    assert [(one["text"], one["finish_reason"]) for one in choices] == [
        (" five", "length"),
        (" D", "length"),
    ]
    assert client.post("/v1/messages", chat_body()).json()["content"][0]["text"]
    tokens = client.post("/tokenize", {"prompt": "Hi 猫"}).json()["tokens"]
    assert client.post("/detokenize", {"tokens": tokens}).json()["prompt"] == "Hi 猫"
    assert error_of(client.post("/detokenize", {"tokens": [10**6]}), 400)
    tool = {"type": "function", "function": {"name": "f"}}
    assert error_of(client.chat(tools=[tool]), 400)["param"] == "tools"


def test_a_character_of_several_tokens_is_streamed_whole(client):
    count = client.post("/tokenize", {"prompt": "🦜"}).json()["count"]
    text = streamed_text(client.complete("🦜" * 8, temperature=0, max_tokens=count, stream=True))
    assert count > 1 and text == "🦜"


def test_samplers(client):
    def story(**fields):
        reply = client.complete("Once upon a time", max_tokens=8, **{"temperature": 2, **fields})
        assert "X-Changed-Fields" not in reply.headers
        return reply.json()["choices"][0]["text"]

    with ThreadPoolExecutor() as pool:
        one, again, other = pool.map(lambda seed: story(seed=seed), [1, 1, 2])
    assert one == again != other
    greedy = story(temperature=0)
    assert story(top_k=1) == story(top_p=0.001) == story(min_p=1) == greedy != one

    def echo(**fields):
        reply = client.complete("red blue " * 3 + "red", temperature=0, **fields)
        return reply.json()["choices"][0]

    assert echo()["text"] == " red" * 4 != echo(repetition_penalty=2)["text"]
    assert echo(frequency_penalty=2)["text"] != " red" * 4


def test_a_stop_ends_the_reply_and_its_count(client):
    reply = client.complete(COUNTING, temperature=0, max_tokens=900, stop=["ix, sev"]).json()
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (
        " five, s",
        "stop",
    )
    assert reply["usage"] == {"prompt_tokens": 8, "completion_tokens": 5, "total_tokens": 13}


def test_the_context_is_a_cap_or_a_400(client):
    assert error_of(client.chat("word " * CONTEXT), 400)["code"] == "context_length_exceeded"
    reply = client.complete(" a" * (CONTEXT - 2), max_tokens=50, ignore_eos=True).json()
    assert reply["usage"]["total_tokens"] == CONTEXT
    strict = client.complete(" a" * (CONTEXT - 2), {"X-Strict": "1"}, max_tokens=50)
    assert error_of(strict, 400)["param"] == "max_tokens"


def test_a_client_that_leaves_frees_the_swarm(server, client):
    """The peer has memory for two such sessions, so the third would fail beside the first two."""
    for _ in range(3):
        body = chat_body(max_tokens=900, ignore_eos=True, stream=True)
        with client.post(CHAT, body, stream=True) as response:
            assert response.status_code == 200 and next(response.iter_lines())
        server.wait_for_queue(0)
    assert [one["outcome"] for one in client.usage()["recent"]] == ["aborted"] * 3
    assert client.usage()["today"]["completion_tokens"] < 60
    child = server.child("petals_client")
    wait_for(lambda: child.cpu_percent(0.5) < 5, 5)


def test_a_process_that_has_not_yet_checked_the_engine_has_its_template(server):
    told = json.loads(resolved_path(server.settings).read_text())["engines"]["swarm"]
    settings = replace(server.settings.engines["swarm"], url=told["url"], api_key=told["api_key"])
    assert "<|im_start|>" in PetalsClientEngine(settings).prompt_format(None)["template"]


def test_doctor_is_content(server):
    assert "engine swarm serves smol" in server.cli("doctor").stdout


def test_a_swarm_without_the_model_is_named_as_the_cause(stack, swarm):
    engines = engines_for(swarm, "--join-timeout", "1", prefix="other")
    server = stack.server(engines=engines, options={"start": False})
    assert "no peer serves 30 of the 30 layers" in server.cli("serve", check=False).stderr


def test_neither_a_crash_nor_a_stop_leaves_a_process(stack, swarm):
    server = stack.server(engines=engines_for(swarm), options={"seconds": 200})
    child = server.child("petals_client")
    family = [child, *child.children(recursive=True)]
    assert any(one.name() == "p2pd" for one in family)
    child.kill()
    wait_for(lambda: not any(map(alive, family)), 10)
    wait_for(lambda: Client(server.url, server.key()).chat().ok, 200)
    family = server.process.children(recursive=True)
    assert any(one.name() == "p2pd" for one in family)
    server.stop()
    wait_for(lambda: not any(map(alive, family)), 5)


def test_a_swarm_that_dies_gives_an_error_and_a_refund(server, client, swarm):
    body = chat_body(max_tokens=900, ignore_eos=True, stream=True)
    with client.post(CHAT, body, stream=True) as response:
        lines = response.iter_lines()
        assert next(lines).startswith(b"data: ")
        swarm.stop()
        last = [line for line in lines if line.startswith(b"data: {")][-1]
    assert json.loads(last[6:])["error"]["type"] == "server_error"
    assert client.usage()["today"]["charged_tokens"] == 0
    server.wait_for_engines("down")
