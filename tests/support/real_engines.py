"""llm-server in front of real models, which it launches itself."""

import json
import subprocess

from llm_server.launch.supervisor import resolved_path
from tests.support.client import Client
from tests.support.processes import ROOT
from tests.support.tools import python_tool

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_SECONDS = 1200


def serve_model(stack, model, *arguments, engine=None, **config):
    launch = {"model": model, "args": list(map(str, arguments))}
    engines = {"main": {"launch": launch, "slots": 8, "reserved_slots": 0, **(engine or {})}}
    return stack.server(engines=engines, options={"seconds": START_SECONDS}, **config)


def direct(server):
    """A client of the launched engine itself."""
    engine = json.loads(resolved_path(server.settings).read_text())["engines"]["main"]
    return Client(engine["url"], engine["api_key"], {"Content-Type": "application/json"})


def make_model_file(kind, target):
    tools = python_tool("model-files", "gguf<1", "safetensors<1", "ml-dtypes<1", "huggingface-hub")
    maker = ROOT / "tests/real/model_files.py"
    subprocess.run([tools / "python", maker, kind, CHAT_MODEL, target], check=True)
    return str(target)
