"""Reads a model's small files before it is launched. With a hub, that can take a minute."""

import json
import os
import subprocess
from contextlib import suppress
from typing import Any

from llm_server.config.engine_settings import Launch
from llm_server.launch.children import LaunchError
from llm_server.launch.engines.families import ModelTraits, traits_of

READ_SECONDS, READ_TRIES = 60, 3
# Runs beside vLLM, so it finds the model as vLLM will: in a folder, the hub's cache, or the hub.
_READ_FILES = """
import json, os, sys
def read(source, name, revision=None):
    path, is_weights = os.path.join(source, name), name.endswith((".safetensors", ".bin"))
    try:
        if not os.path.isdir(source):
            import huggingface_hub as hub
            if not is_weights:
                path = hub.hf_hub_download(source, name, revision=revision)
            else:
                path = hub.try_to_load_from_cache(source, name, revision=revision)
            if not isinstance(path, str):
                url = hub.hf_hub_url(source, name, revision=revision)
                return hub.get_hf_file_metadata(url).size
        if is_weights:
            return os.path.getsize(path)
        text = open(path, encoding="utf-8").read()
        return json.loads(text) if name.endswith(".json") else text
    except Exception as error:
        kind = type(error).__name__
        status = getattr(getattr(error, "response", None), "status_code", 0)
        may_pass = "Timeout" in kind or "Connect" in kind or kind == "LocalEntryNotFoundError"
        has_no_hub = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("VLLM_USE_MODELSCOPE")
        return None if (may_pass or status == 429 or status >= 500) and not has_no_hub else {}
print(json.dumps([read(*file) for file in json.loads(sys.argv[1])]))
"""
_NAMES = (
    "config.json",
    "modules.json",
    "chat_template.jinja",
    "chat_template.json",
    "tokenizer_config.json",
)


class HubError(LaunchError):
    """The model hub did not answer. It may do so later."""


def read_files(
    files: list[tuple[str, ...]], launch: Launch, python: str, offline: bool = False
) -> list[Any]:
    """Each is a folder or hub id, a name in it, and maybe a revision. A missing one is empty.

    A file of weights is not downloaded: its size in bytes stands for it.
    Without the first, the engine would be started with the wrong flags, so that raises HubError.
    """
    command, env = [python, "-c", _READ_FILES, json.dumps(files)], {**os.environ, **launch.env}
    env |= {"HF_HUB_OFFLINE": "1"} if offline else {}
    found: list[Any] = [None] * len(files)
    for _ in range(READ_TRIES):
        try:
            done = subprocess.run(command, capture_output=True, env=env, timeout=READ_SECONDS)
            found = json.loads(done.stdout)
        except subprocess.TimeoutExpired:
            continue
        except ValueError:  # vLLM's own start will say what is wrong with this Python
            found = [{}] * len(files)
        if None not in found:
            break
    if found[0] is None:
        raise HubError(f"The model hub did not answer for {files[0][0]}. It will be asked again.")
    return [one or {} for one in found]


def read_traits(launch: Launch, python: str) -> ModelTraits:
    revision = (launch.values_of("--revision") or [])[:1]
    files = [(launch.model, name, *revision) for name in _NAMES]
    config, embedding_modules, jinja, *holders = read_files(files, launch, python)
    with suppress(TypeError, AttributeError):  # vLLM will say what is wrong with such a file
        # A tokenizer can hold a list of templates, one of them for tools. Its text will do.
        templates = [jinja, *(holder.get("chat_template") for holder in holders)]
        return traits_of(config, str(next(filter(None, templates), "")), bool(embedding_modules))
    return ModelTraits()
