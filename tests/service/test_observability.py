import subprocess
from importlib.metadata import version

import pytest

from tests.support.client import samples
from tests.support.processes import wait_for
from tests.support.tools import python_tool


def test_metrics_are_right_across_processes_and_name_no_user(stack, member, background, need):
    server = stack.server(stack.engine(), slots=1, processes=2)
    client = member(server, "secret-name")
    list(background.map(lambda _: client.chat(stream=True, top_p=0, secret_field=1), range(30)))
    client.chat(model="secret-model")
    client.get("/secret-path")
    expected = {
        ("requests_total", "ok", "/v1/chat/completions"): 30,
        ("requests_total", "model_not_found", "/v1/chat/completions"): 1,
        ("tokens_total", "completion", "tiny"): 120,
        ("policy_changes_total", "top_p"): 30,
        ("queue_wait_seconds_count",): 30,
        ("first_token_seconds_count",): 30,
    }
    wait_for(lambda: expected.items() <= samples(client).items(), what=lambda: samples(client))
    with client.hold(), client.hold():
        server.wait_for_queue(1, 1)
        text = client.get("/metrics").text
    assert 'llm_server_queue_depth{model="tiny"} 1.0' in text and "secret" not in text
    assert f'llm_server_build_info{{version="{version("llm-server")}"}} 1.0' in text
    assert f"llm-server {version('llm-server')}" in server.cli("doctor", check=False).stdout
    subprocess.run([need("promtool"), "check", "metrics"], input=text, text=True, check=True)


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_schemathesis_finds_no_server_error(stack, member, tmp_path):
    tiers = {"default": {"max_output_tokens": 8}}
    server = stack.server(stack.engine(), tiers=tiers, catch_all_model="tiny", batches={})
    client = member(server, admin=True)
    command = [python_tool("schemathesis", "schemathesis==4.*") / "st", "run"]
    command += [f"{server.url}/openapi.json", "-H", f"Authorization: Bearer {client.key}"]
    command += ["--checks", "not_a_server_error", "--seed", "1", "--max-examples", "40"]
    command += ["--phases", "fuzzing", "--suppress-health-check", "all"]
    command += ["--exclude-path", "/member/api/rotate"]  # it would revoke the key in use
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    assert client.usage()["today"]["requests"] > 10
