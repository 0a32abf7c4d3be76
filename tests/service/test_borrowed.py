"""Engines that members run: who may use them, what they are trusted with, and the tunnel."""

import getpass
import re
import shlex
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.client import chat_body, error_of, script, streamed_text
from tests.support.processes import ROOT, Process, free_port, wait_for

pytestmark = pytest.mark.slow

TIERS = {"default": {}, "trusting": {"borrowed_engines": True}}


@pytest.fixture
def lab(stack):
    def start(with_own=True, options=None, **settings):
        own, borrowed = stack.engine(), stack.engine(**settings)
        ada = {"url": borrowed.url, "run_by": "Ada", "models": ["tiny"], **(options or {})}
        engines = {"own": {"url": own.url, "slots": 1}} if with_own else {}
        server = stack.server(engines=engines | {"ada": ada}, tiers=TIERS)
        server.wait_for_engines(*["up"] * (1 + with_own))
        return server, borrowed

    return start


def test_it_takes_only_the_overflow_of_those_who_allow_it(lab, member, background):
    server, borrowed = lab()
    trusting, wary = member(server, tier="trusting"), member(server)
    assert "Ada can read those prompts" in wary.get("/").text
    assert trusting.chat().ok and trusting.usage()["recent"][0]["engine"] == "own"
    with member(server).hold():
        server.wait_for_queue(1)
        assert trusting.chat("for Ada").ok and trusting.usage()["recent"][0]["engine"] == "ada"
        assert trusting.post("/member/api/borrowed", {"allow": False}).ok
        waiting = [background.submit(one.chat, "private") for one in (wary, trusting)]
        server.wait_for_queue(1, 2)
        assert wary.post("/tokenize", {"prompt": "private"}).ok
    assert all(one.result().ok for one in waiting) and "private" not in str(borrowed.bodies)
    rows = {row["engine"]: row["requests"] for row in server.admin("usage", by=["engine"])}
    assert rows["ada"] == 1


def test_a_waiting_request_does_not_go_to_one_that_comes_up_later(lab, member, background):
    server, borrowed = lab()
    borrowed.stop()
    server.write(engines={"own": server.config["engines"]["own"]})
    server.wait_for_engines("up")
    with member(server).hold():
        server.wait_for_queue(1)
        waiting = background.submit(member(server).chat, "private")
        server.wait_for_queue(1, 1)
        borrowed.start()
        ada = {"url": borrowed.url, "run_by": "Ada", "models": ["tiny"]}
        server.write(engines=server.config["engines"] | {"ada": ada})
        server.wait_for_engines("up", "up")
        assert member(server, tier="trusting").chat().ok and not waiting.done()
    assert waiting.result().ok and "private" not in str(borrowed.bodies)


def test_opting_out_also_holds_for_a_request_that_waits(lab, member, background):
    server, borrowed = lab(options={"slots": 1})
    client = member(server, tier="trusting")
    with member(server).hold():
        server.wait_for_queue(1)
        with member(server, tier="trusting").hold():
            server.wait_for_queue(2)
            waiting = background.submit(client.chat, "private")
            server.wait_for_queue(2, 1)
            assert client.post("/member/api/borrowed", {"allow": False}).ok
        server.wait_for_queue(1, 1)
    assert waiting.result().ok and "private" not in str(borrowed.bodies)


def test_its_work_is_not_the_labs_gpu_time_and_it_may_count_a_long_prompt(lab, member):
    server, _ = lab(with_own=False)
    client = member(server, tier="trusting")
    counted = client.post("/v1/messages/count_tokens", chat_body("word " * 900))
    assert counted.json()["input_tokens"] > 800
    assert client.chat(script(prompt_tokens=20)).ok
    (hour,) = wait_for(lambda: server.admin("history"), 20)
    assert hour["requests"] == 1 and not hour["gpu_seconds"]


def test_it_offers_only_its_listed_models_and_only_to_those_tiers(lab, member):
    server, _ = lab(with_own=False, models=[{"id": "tiny"}, {"id": "big"}])
    listed = member(server, tier="trusting").get("/v1/models").json()["data"]
    assert [one["id"] for one in listed] == ["tiny"]
    assert member(server).get("/v1/models").json()["data"] == []
    assert member(server).chat(model="tiny").status_code == 404


def test_its_counts_and_its_replies_are_bounded(lab, member):
    lies = {"prompt_tokens": 10**9, "completion_tokens": 10**9}
    server, borrowed = lab(with_own=False, usage=lies)
    client = member(server, tier="trusting")
    usage = client.chat().json()["usage"]
    assert usage["prompt_tokens"] < 200 and usage["completion_tokens"] == 4
    borrowed.set(steps=[{"content": "word "}] * 5000)
    assert streamed_text(client.chat(stream=True)) == "word " * 4
    borrowed.set(steps=[{"content": "x" * 10**6}])
    choice = client.chat().json()["choices"][0]
    assert len(choice["message"]["content"]) < 100 and choice["finish_reason"] == "length"
    assert client.usage()["today"]["charged_tokens"] < 600


@pytest.mark.parametrize("fault", [{"status": 400}, {"status": 500}, {"page": 200}, {"first": 60}])
def test_what_it_fails_goes_to_our_own_engine(lab, member, background, fault):
    server, borrowed = lab(options={"first_token_timeout_seconds": 1})
    borrowed.set(**fault)
    with member(server).hold():
        server.wait_for_queue(1)
        reply = background.submit(member(server, tier="trusting").chat)
        wait_for(lambda: any(row["status"] == "waiting" for row in server.admin("queue")))
    assert reply.result().ok
    if "first" in fault:  # nobody else is to wait for it as long
        assert server.admin("engines/list")[0]["message"] == "It was too slow."


def test_one_that_dribbles_is_cut_off(lab, member):
    server, _ = lab(with_own=False, options={"first_token_timeout_seconds": 1})
    reply = member(server, tier="trusting").chat(script(pause=0.9), max_tokens=100)
    assert error_of(reply, reply.status_code) and reply.status_code in (502, 503)


def recipe(start):
    """The line of the docs that starts so."""
    text = (ROOT / "docs/borrowed.md").read_text().replace("\\\n", "")
    return next(line.strip() for line in text.splitlines() if line.strip().startswith(start))


def test_the_docs_tunnel_carries_requests_and_nothing_else(stack, member, need, tmp_path):
    engine, port, tunnel = stack.engine(), free_port(), free_port()
    for name in ("host", "ada"):
        subprocess.run([need("ssh-keygen"), "-qt", "ed25519", "-N", "", "-f", tmp_path / name])
    key = (tmp_path / "ada.pub").read_text().strip()
    line = re.sub("ssh-ed25519 .*", key, recipe("restrict,")).replace("9001", str(tunnel))
    (tmp_path / "keys").write_text(line + "\n")
    settings = [f"HostKey {tmp_path}/host", f"AuthorizedKeysFile {tmp_path}/keys", "StrictModes no"]
    settings += [f"ListenAddress 127.0.0.1:{port}", "PidFile none", "UsePAM no"]
    settings += [recipe("AllowTcpForwarding"), recipe("AllowStreamLocalForwarding")]
    (tmp_path / "sshd_config").write_text("\n".join(settings))
    if getpass.getuser() == "root":  # its service would make this folder
        Path("/run/sshd").mkdir(exist_ok=True)
    sshd = stack.enter_context(Process())
    sshd.spawn([need("sshd"), "-D", "-e", "-f", tmp_path / "sshd_config"], tmp_path / "sshd.log")
    wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)

    ssh = [need("ssh"), "-F", "none", "-p", str(port), "-i", str(tmp_path / "ada")]
    ssh += ["-o", "StrictHostKeyChecking=no", "-o", f"UserKnownHostsFile={tmp_path}/known"]
    host = f"{getpass.getuser()}@127.0.0.1"
    words = recipe("ssh -N").replace("9001", str(tunnel)).replace("8000", str(engine.port))
    options = [one for one in shlex.split(words)[1:-1] if one not in ("-i", "~/.ssh/llm-tunnel")]
    stack.enter_context(Process()).spawn([*ssh, *options, host])
    ada = {"url": f"http://127.0.0.1:{tunnel}", "run_by": "Ada", "models": ["tiny"]}
    server = stack.server(engines={"ada": ada}, tiers=TIERS)
    wait_for(lambda: member(server, tier="trusting").chat().ok)

    def is_refused(*arguments):
        strict = ["-o", "ExitOnForwardFailure=yes"]
        done = subprocess.run(
            [*ssh, *strict, *arguments], capture_output=True, timeout=20, input=b""
        )
        return done.returncode != 0 and not done.stdout

    assert is_refused(host, "echo hello")
    assert is_refused("-N", "-R", f"127.0.0.1:{free_port()}:127.0.0.1:{engine.port}", host)
    assert is_refused("-N", "-R", f"{tmp_path}/socket:127.0.0.1:{engine.port}", host)
    assert is_refused("-W", f"127.0.0.1:{server.port}", host)
