"""Launches with no flags, on real vLLM."""

import json
import os
import re
import subprocess
from contextlib import closing

import pytest

from llm_server.launch.engines.families import REASONING_PARSERS, TOOL_PARSERS
from llm_server.store.core import Store
from llm_server.store.queue import Queue
from llm_server.store.registry import Registry
from tests.support.processes import ROOT
from tests.support.real_engines import CHAT_MODEL, REVISIONS, START_SECONDS, serve_model

pytestmark = pytest.mark.timeout(START_SECONDS)

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


@pytest.mark.parametrize("version", ["0.35.0", "0.36.0"])
def test_every_parser_of_the_table_exists(version):
    for folder, table in (("tool_parsers", TOOL_PARSERS), ("reasoning", REASONING_PARSERS)):
        source = (
            ROOT / ".venv-vllm-sources" / version / "vllm" / folder / "__init__.py"
        ).read_text()
        assert {row.name for row in table} <= set(re.findall(r'"(\w+)": \(', source))


def serve_tiny(stack, **settings):
    folder, maker = stack.folder / "tiny", ROOT / "tests/real/tiny_model.py"
    arguments = [folder, CHAT_MODEL, REVISIONS[CHAT_MODEL], json.dumps(settings)]
    subprocess.run([os.environ["LLM_SERVER_VLLM_PYTHON"], maker, *arguments], check=True)
    return serve_model(stack, str(folder))


def test_a_qwen3_gets_tools_and_reasoning(stack, member):
    tokens = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    template = "{# <tool_call> enable_thinking #}"
    server = serve_tiny(stack, model_type="qwen3", tokens=tokens, template=template)
    assert "parser hermes" in server.log and "--reasoning-parser qwen3" in server.log
    client = member(server)
    message = client.chat(tools=TOOLS, max_tokens=8).json()["choices"][0]["message"]
    assert message["reasoning"] and not message["content"]


def test_a_guess_that_stops_the_launch_is_given_up_and_windows_are_counted(stack, member):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 256}
    template = "{# \uff5cAssistant\uff5c><think> #}"  # as R1's, but the tokenizer lacks <think>
    server = serve_tiny(stack, model_type="gemma3_text", tokens=[], template=template, **layers)
    assert member(server).chat().ok
    assert "started again without reasoning" in server.cli("doctor", check=False).stdout
    assert server.admin("engines/list")[0]["pacer"] == "on"
    with closing(Store(server.redis_url, server.settings.redis_prefix)) as store:
        (card,) = Registry(Queue(store)).read()[0]
    assert card.layout.window == 256 <= card.layout.fixed_tokens <= 512
