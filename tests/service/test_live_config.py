import hashlib
import signal

import pytest

from tests.support.client import Client, error_of, events, script, streamed_text
from tests.support.processes import free_port, wait_for


@pytest.mark.slow
def test_an_edit_reaches_every_process_and_cuts_no_stream(stack, member, background):
    old, new = stack.engine(), stack.engine()
    server = stack.server(old, processes=2)
    client = member(server)
    stream = background.submit(client.chat, script(pause=0.1), max_tokens=50, stream=True)
    server.wait_for_queue(1)
    server.write(engines={"next": {"url": new.url}}, tiers={"default": {"max_output_tokens": 2}})

    def outputs():
        replies = list(background.map(lambda _: client.chat().json(), range(20)))
        assert all("usage" in reply for reply in replies), replies
        return {reply["usage"]["completion_tokens"] for reply in replies}

    wait_for(lambda: outputs() == {2})
    wait_for(lambda: [row["engine"] for row in server.admin("engines/list")] == ["next"])
    assert streamed_text(stream.result()).endswith("w49") and new.bodies


def test_the_default_model_is_served_while_its_new_engine_is_slow_to_answer(stack, member):
    old, new = stack.engine(), stack.engine()
    server = stack.server(old)
    client = member(server)
    assert client.chat().ok and client.usage()  # a first request is slower than the wait allows
    new.process.send_signal(signal.SIGSTOP)
    try:
        server.write(
            engines={"next": {"url": new.url}}, tiers={"default": {"max_output_tokens": 2}}
        )
        # The new limit shows that the process has the edit.
        wait_for(lambda: client.usage()["limits"].get("max_output_tokens") == 2)
        assert client.chat().ok
    finally:
        new.process.send_signal(signal.SIGCONT)
    wait_for(lambda: client.chat().ok and new.bodies)


def test_a_bad_edit_keeps_the_old_rules_and_a_restart_is_asked_for(stack, member):
    server = stack.server(stack.engine(), models={"tiny": {"aliases": ["old"]}})
    client, good = member(server), server.path.read_text()
    server.path.write_text(f"{good}procesess: 3\n")
    wait_for(lambda: "did you mean 'processes'" in server.log)
    assert client.chat(model="old").ok
    checked = server.cli("config", "check", check=False)
    assert checked.returncode == 1 and f"config.yaml:{good.count(chr(10)) + 1}:" in checked.stderr
    server.write(processes=3, models={"tiny": {"aliases": ["new"]}})
    wait_for(lambda: client.chat(model="new").ok)
    assert "need a restart: processes" in server.log
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: 'config_reloads_total{result="applied"} 2.0' in client.get("/metrics").text)
    assert 'config_reloads_total{result="refused"} 1.0' in client.get("/metrics").text


def test_keys_of_any_format_can_be_declared_by_hash(stack):
    declared = {"user": "Zoë", "sha256": hashlib.sha256(b"old key/1").hexdigest().upper()}
    server = stack.server(stack.engine(), keys=[declared])
    client = Client(server.url, "old key/1")
    assert client.chat().ok and client.usage()["user"] == "Zoë"
    server.admin("users/ban", user="zoë")
    assert error_of(client.chat(), 403)["code"] == "account_suspended"
    server.admin("users/unban", user="zoë")
    assert client.chat().ok
    server.write(keys=[])
    wait_for(lambda: client.chat().status_code == 401)


def test_reasoning_can_be_sent_as_reasoning_content(stack, member):
    client = member(
        stack.server(stack.engine(reasoning=["Hm"]), reasoning_field="reasoning_content")
    )
    message = client.chat().json()["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in events(client.chat(stream=True))[:-1]]
    for parts in ([message], deltas):
        assert [part.get("reasoning_content") for part in parts].count("Hm") == 1
        assert not any("reasoning" in part for part in parts)


def test_a_declared_key_is_changed_only_in_the_file(stack):
    declared = {"user": "ann", "sha256": hashlib.sha256(b"old").hexdigest()}
    server = stack.server(stack.engine(), keys=[{**declared, "admin": True, "tier": "default"}])
    client = Client(server.url, "old")
    for path, body in (
        ("/admin/api/keys/rotate", {"key": "old"}),
        ("/admin/api/users/tier", {"user": "ann", "tier": "default"}),
    ):
        assert "config file" in error_of(client.post(path, body), 400)["message"]
    assert server.admin("keys/list")[0]["admin"]
    server.write(keys=[])
    assert server.admin("keys/list")[0]["status"] == "revoked"


def test_a_model_name_that_no_engine_serves_is_reported_with_its_line(stack, member):
    server = stack.server(stack.engine(), default_model="tinyy")
    line = server.path.read_text().splitlines().index("default_model: tinyy") + 1
    report = f"config.yaml:{line}: default_model: no engine serves 'tinyy'; did you mean 'tiny'?"
    wait_for(lambda: report in server.log, what=lambda: server.log)


def test_an_engine_that_never_answered_holds_up_only_its_own_models(stack, member):
    engines = {"main": {"url": stack.engine().url}}
    engines["dead"] = {"url": f"http://127.0.0.1:{free_port()}", "models": ["big"]}
    client = member(server := stack.server(engines=engines))
    server.wait_for_engines("down", "up")
    assert [client.chat(model=name).status_code for name in ("big", "gpt-4")] == [503, 404]


def test_nobody_can_join_under_a_declared_name_however_it_is_spaced(stack):
    server = stack.server(stack.engine(), keys=[{"user": " Ann  Lee", "sha256": "a" * 64}])
    body = {"invite": server.admin("invites/create")[0]["code"], "user": "ann lee"}
    refusal = Client(server.url, "").post("/member/api/redeem", body)
    assert error_of(refusal, 409)["code"] == "name_taken"


def test_a_model_whose_id_is_a_path_can_be_retrieved(stack, member):
    client = member(stack.server(stack.engine("--model", "/srv/gpt2")))
    assert client.get("/v1/models/%2Fsrv%2Fgpt2").json()["id"] == "/srv/gpt2"
