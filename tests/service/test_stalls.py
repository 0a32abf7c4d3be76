"""What one member, or one fault of the host, must not be able to do to the rest."""

import json
import os
import resource
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from itertools import islice

import psutil
import pytest
import requests

from tests.support import spec
from tests.support.client import CHAT, Client, chat_body, error_of, events, samples, script
from tests.support.processes import COMMAND, wait_for

pytestmark = pytest.mark.slow


def log_lines(server, **wanted):
    lines = (json.loads(line) for line in server.log.splitlines() if line.startswith("{"))
    return [line for line in lines if wanted.items() <= line.items()]


def test_repeated_refusals_are_folded_and_still_all_counted(stack, member, background):
    server = stack.server(stack.engine(), tiers={"default": {"requests_per_minute": 1}})
    client, sent = member(server), 500
    assert client.chat().ok
    request = ("POST", CHAT, json.dumps(chat_body()), {"Authorization": f"Bearer {client.key}"})

    def send(_):
        """Not with `requests`, which on a busy machine is too slow to be braked."""
        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request(*request)
            return connection.getresponse().status

    assert set(background.map(send, range(sent))) == {429}

    def counted(records):
        return sum(1 + one.get("repeats", 0) for one in records if one["status"] == 429)

    wait_for(lambda: counted(log_lines(server, status=429)) == sent)
    wait_for(lambda: counted(client.usage()["recent"]) == sent)
    assert len(log_lines(server, status=429)) < 0.9 * sent and len(client.usage()["recent"]) < 10
    assert member(server).chat().ok


@pytest.mark.parametrize(
    ("path", "key"), [("/v1/usage", True), ("/", False), ("/v1/models", False)]
)
def test_polling_and_wrong_keys_are_slowed_and_folded(stack, member, background, path, key):
    server = stack.server(stack.engine())
    client = member(server) if key else Client(server.url, "sk-llm-wrong")

    def folded():
        list(background.map(lambda _: client.get(path), range(64)))
        return any(line.get("repeats") for line in log_lines(server))

    wait_for(folded, 60)
    assert member(server).chat().ok


def test_a_prompt_that_the_engine_refuses_counts_as_a_request(stack, member):
    server = stack.server(stack.engine(), tiers={"default": {"requests_per_minute": 2}})
    client = member(server)
    assert [client.chat(temperature=9).status_code for _ in range(3)] == [400] * 3
    assert [client.chat(script(status=400)).status_code for _ in range(3)] == [400, 400, 429]
    assert client.usage()["today"]["charged_tokens"] == 0


def test_large_plain_replies_come_out_whole(stack, member):
    engines = {
        "main": {"url": stack.engine().url},
        "embed": {"url": stack.engine("--model", "embedder", "--embed", dimensions=1024).url},
    }
    server = stack.server(engines=engines)
    server.wait_for_engines("up", "up")
    client, fields = member(server), {"max_tokens": 600, "n": 2}
    reply = client.chat(logprobs=True, top_logprobs=20, **fields).json()
    streamed = events(client.chat(logprobs=True, top_logprobs=20, stream=True, **fields))[:-1]
    for whole in reply["choices"]:
        parts = [one for chunk in streamed for one in chunk["choices"] if one.get("logprobs")]
        own = [one["logprobs"]["content"] for one in parts if one["index"] == whole["index"]]
        assert whole["logprobs"]["content"] == [entry for entries in own for entry in entries]
        assert len(whole["logprobs"]["content"]) == 600
    logprobs = client.complete(logprobs=20, **fields).json()["choices"][1]["logprobs"]
    assert [len(column) for column in logprobs.values()] == [600] * 4
    data = client.post("/v1/embeddings", {"model": "embedder", "input": ["a"] * 300}).json()
    assert [(one["index"], len(one["embedding"])) for one in data["data"]] == [
        (index, 1024) for index in range(300)
    ]
    spec.check("CreateEmbeddingResponse", {**data, "data": data["data"][:1]})


def test_a_proxys_html_404_is_the_engines_fault(stack, member):
    engine = stack.engine()
    client = member(stack.server(engine))
    engine.set(page=404)
    assert error_of(client.chat(), 502)["param"] is None


def test_a_log_that_nobody_reads_stops_nothing(stack, member):
    server = stack.server(stack.engine(), options={"start": False})
    command = [*COMMAND, "serve", "--config", server.path]
    server.process = psutil.Popen(command, stderr=subprocess.PIPE)
    wait_for(lambda: requests.get(f"{server.url}/readyz").ok, 30)
    client = member(server)
    assert all(client.chat().ok for _ in range(400))  # a pipe holds the lines of about 200
    lines = (line for line in server.process.stderr if b"/v1/chat" in line)
    assert all(json.loads(line)["status"] == 200 for line in islice(lines, 400))
    assert samples(member(server, admin=True)).get(("log_lines_dropped_total",), 0) == 0


def test_lines_beyond_the_buffer_are_dropped_and_counted():
    program = (
        "import sys; from llm_server.telemetry import log\n"
        "for _ in range(10_000): log.write_line({'text': 'a' * 1000})\n"
        "print(log.dropped_lines(), flush=True); input(); log.flush_log(30); log.write_line({})"
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([COMMAND[0], "-c", program], text=True, **pipes)
    dropped = int(process.stdout.readline())
    lines = [json.loads(line) for line in process.communicate("\n")[1].splitlines()]
    assert dropped > 5000 and sum("text" in line for line in lines) == 10_000 - dropped
    # The pipe takes some lines while others are dropped, so there can be several notices.
    notices = [line["message"] for line in lines if "message" in line]
    assert sum(int(one.removesuffix(" log lines were dropped")) for one in notices) == dropped


def test_running_out_of_files_does_not_mark_the_engine_down(stack, member):
    server = stack.server(stack.engine())
    client, (web,) = member(server), server.web_processes()
    before = web.rlimit(resource.RLIMIT_NOFILE)
    with requests.Session() as session:
        session.get(f"{server.url}/healthz")
        taken = set(map(int, os.listdir(f"/proc/{web.pid}/fd")))
        web.rlimit(resource.RLIMIT_NOFILE, (min(taken) + 1, before[1]))
        headers = {"Authorization": f"Bearer {client.key}", "X-Max-Wait": "1"}
        reply = session.post(f"{server.url}/v1/chat/completions", json=chat_body(), headers=headers)
        wait_for(lambda: "too many open files" in server.log)
        assert reply.status_code in (429, 503), reply.text
        assert server.admin("engines/list")[0]["status"] == "up"
    web.rlimit(resource.RLIMIT_NOFILE, before)
    assert client.chat().ok and "is down" not in server.log
