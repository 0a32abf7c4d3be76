import subprocess
import sys

import pytest

from tests.support.client import error_of

PATH = "/member/api/settings"


@pytest.fixture(scope="module")
def server(module_stack):
    engines = {
        "big": {"url": module_stack.engine("--context", 200_000, length=2).url},
        "small": {"url": module_stack.engine("--model", "small", "--context", 8000).url},
    }
    tiers = {"default": {}, "guest": {"max_output_tokens": 500, "models": ["small"]}}
    server = module_stack.server(engines=engines, tiers=tiers)
    server.wait_for_engines("up", "up")
    return server


def test_settings_have_the_members_own_model_and_limits_and_say_what_falls_short(server, member):
    assert member(server).get(PATH).json()["shortfalls"] == []
    guest = member(server, tier="guest")
    shown = guest.get(PATH).json()
    assert "MODEL=small " in shown["tools"][0]["text"]
    assert "TOKENS=8000\nexport CLAUDE_CODE_MAX_OUTPUT_TOKENS=500" in shown["tools"][0]["text"]
    context, output = shown["shortfalls"]
    assert "8,000 tokens" in context and "max_output_tokens is 500" in output
    error_of(guest.get(f"{PATH}?model=tiny"), 404)


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["OpenAI SDK", "Anthropic SDK"])
def test_the_sdks_settings_run_as_pasted(server, member, tool):
    client = member(server)
    text = next(one["text"] for one in client.get(PATH).json()["tools"] if one["tool"] == tool)
    environ = {"LLM_KEY": client.key}
    done = subprocess.run([sys.executable, "-c", text], env=environ, capture_output=True, text=True)
    assert done.stdout == "w0 w1\n", done.stderr
