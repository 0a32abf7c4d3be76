"""Reads a model's small files before it is launched. With a hub, that can take a minute."""

import json
import os
import subprocess
from contextlib import suppress
from typing import Any

from llm_server.config.settings import Launch
from llm_server.launch.engines.families import ModelTraits, traits_of

READ_SECONDS = 60
# Runs beside vLLM, so it finds the model as vLLM will: in a folder, the hub's cache, or the hub.
_READ_FILES = """
import json, os, sys
def read(source, name, revision=None):
    path = os.path.join(source, name)
    try:
        if not os.path.isdir(source):
            import huggingface_hub
            path = huggingface_hub.hf_hub_download(source, name, revision=revision)
        text = open(path, encoding="utf-8").read()
        return json.loads(text) if name.endswith(".json") else text
    except Exception:
        return {}
print(json.dumps([read(*file) for file in json.loads(sys.argv[1])]))
"""
_NAMES = (
    "config.json",
    "modules.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer_config.json",
)


def read_files(files: list[tuple[str, ...]], launch: Launch, python: str) -> list[Any]:
    """Each is a folder or hub id, a name in it, and maybe a revision. Unreadable ones are empty."""
    with suppress(subprocess.TimeoutExpired, ValueError):
        command, env = [python, "-c", _READ_FILES, json.dumps(files)], {**os.environ, **launch.env}
        output = subprocess.run(command, capture_output=True, env=env, timeout=READ_SECONDS).stdout
        return list(json.loads(output))
    return [{} for _ in files]


def read_traits(launch: Launch, python: str) -> ModelTraits:
    revision = (launch.values_of("--revision") or [])[:1]
    files = [(launch.model, name, *revision) for name in _NAMES]
    config, embedding_modules, jinja, *holders = read_files(files, launch, python)
    with suppress(TypeError, AttributeError):  # vLLM will say what is wrong with such a file
        # A tokenizer can hold a list of templates, one of them for tools. Its text will do.
        templates = [jinja, *(holder.get("chat_template") for holder in holders)]
        return traits_of(config, str(next(filter(None, templates), "")), bool(embedding_modules))
    return ModelTraits()
