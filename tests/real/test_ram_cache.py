"""The cache in RAM on vLLM 0.36, with its real flags and connector, and a model of a GPU."""

import random

import pytest

from bench.members import prose
from llm_server.config.settings import GIB
from llm_server.launch.engines.host_memory import free_memory
from tests.support.processes import wait_for
from tests.support.real_engines import (
    START_SECONDS,
    direct,
    official_python,
    serve_as_init_does,
    timed_gpu_launch,
)

pytestmark = [
    pytest.mark.timeout(START_SECONDS + 300),
    pytest.mark.skipif(min(free_memory()) < 3 * GIB, reason="too little RAM or /dev/shm is free"),
]


def serve(stack, **env):
    launch = timed_gpu_launch(40_000, "h100-8b") | {"python": official_python(stack.folder)}
    launch["env"] |= env
    return serve_as_init_does(stack, launch)


def test_a_conversation_comes_back_from_ram_and_a_scripts_prompts_do_not(stack, member):
    server = serve(stack)
    (engine,) = server.admin("engines/list")
    assert (engine["pacer"], engine["ram_cache"]) == ("on", "on")
    assert engine["ram_tokens"] > engine["kv_tokens"]
    assert "tokens of cache in RAM" in server.cli("doctor").stdout

    def cached(client, text):
        usage = client.chat(text).json()["usage"]
        return usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)

    agent, script = member(server), member(server, tier="batch")
    history, *documents = (prose(random.Random(seed), 15_000) for seed in range(9))
    assert max([cached(agent, history), *(cached(script, one) for one in documents)]) < 100
    assert cached(agent, history) > 14_900
    assert cached(script, documents[4]) < 100
    wait_for(lambda: "llm_server_token_seconds{" in direct(server).get("/metrics").text)


def test_an_engine_whose_ram_garbles_a_prompt_serves_nobody_until_it_runs_without(stack, member):
    server = serve(stack, TIMED_GPU_GARBLES="1")
    (engine,) = server.admin("engines/list")
    assert engine["ram_cache"].startswith("failed: A prompt gave other tokens")
    assert (engine["pacer"], engine["ram_tokens"]) == ("on", None)
    assert "engine main is up" not in server.log.partition("is started again")[0]
    assert "without the cache in RAM" in server.cli("doctor").stdout
    assert member(server).chat().ok
