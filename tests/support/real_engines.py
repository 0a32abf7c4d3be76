"""llm-server in front of real models, which it launches itself."""

import json
import os
import subprocess
import sys
import sysconfig

import requests
import yaml

from bench.timed_gpu.gpus import GPUS
from llm_server import standalone
from llm_server.config.engine_settings import Launch
from llm_server.config.settings import from_document
from llm_server.config.starter import starter_config
from llm_server.launch.engines.vllm_command import vllm_command
from llm_server.launch.supervisor import resolved_path
from tests.support.client import Client
from tests.support.processes import ROOT, Process, free_port, wait_for
from tests.support.tools import python_tool

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE_MODEL = "distilbert/distilgpt2"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
RERANK_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
SPEECH_MODEL = "openai/whisper-tiny"
# Pinned, as packages are: `main` can move, and a mirror can name a commit that it holds in part.
REVISIONS = {
    CHAT_MODEL: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    BASE_MODEL: "2290a62682d06624634c1f46a6ad5be0f47f38aa",
    EMBEDDING_MODEL: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    RERANK_MODEL: "233902d25c440f23af6f7d6e94d2946bac0bee0a",
    SPEECH_MODEL: "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
}
START_SECONDS = 1200


def launch_of(model, *arguments):
    """The `launch` of a folder, or of a hub's model at its pinned commit."""
    revision = [] if os.path.isabs(model) else ["--revision", REVISIONS[model]]
    return {"model": model, "args": [*revision, *map(str, arguments)]}


def serve_model(stack, model, *arguments, engine=None, **config):
    launch = launch_of(model, *arguments)
    engines = {"main": {"launch": launch, "slots": 8, "reserved_slots": 0, **(engine or {})}}
    return stack.server(engines=engines, options={"seconds": START_SECONDS}, **config)


def direct(server):
    """A client of the launched engine itself."""
    engine = json.loads(resolved_path(server.settings).read_text())["engines"]["main"]
    return Client(engine["url"], engine["api_key"], {"Content-Type": "application/json"})


def beside_vllm(module, *arguments, version=None):
    """The command and environment that run a module of ours with vLLM's Python.

    `version` is an official release, in place of the CPU build. Our own packages come last, so that
    they hide none of vLLM's.
    """
    source = [ROOT / ".venv-vllm-sources" / version] if version else []
    assert all(path.is_dir() for path in source), f"`scripts/test --real` downloads vLLM {version}"
    paths = os.pathsep.join(map(str, [*source, ROOT, *standalone.__path__]))
    start = (
        f"import runpy, sys; sys.path.append({sysconfig.get_path('purelib')!r});"
        f"runpy.run_module({module!r}, run_name='__main__')"
    )
    command = [os.environ["LLM_SERVER_VLLM_PYTHON"], "-c", start, *map(str, arguments)]
    return command, {**os.environ, "PYTHONPATH": paths, "PYTHONHASHSEED": "0"}


def make_model_file(kind, target):
    tools = python_tool("model-files", "gguf<1", "safetensors<1", "ml-dtypes<1", "huggingface-hub")
    maker = ROOT / "tests/real/model_files.py"
    command = [tools / "python", maker, kind, CHAT_MODEL, REVISIONS[CHAT_MODEL], target]
    subprocess.run(command, check=True)
    return str(target)


def official_python(folder, version="0.36.0"):
    """A Python that runs that release on a timed GPU, with the packages of the CPU build."""
    source, python = ROOT / ".venv-vllm-sources" / version, folder / f"python-{version}"
    (plugin := folder / "plugins/timed.dist-info").mkdir(parents=True, exist_ok=True)
    (plugin / "METADATA").write_text("Name: timed\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[vllm.platform_plugins]\nt = timed_plugin:platform\n")
    python.write_text(
        "#!/bin/sh\n"
        f'case "$2" in *importlib.metadata*) echo vllm {version}; exit;; esac\n'
        f'export PYTHONPATH="{source}:{plugin.parent}:$PYTHONPATH"\n'
        f'exec {os.environ["LLM_SERVER_VLLM_PYTHON"]} "$@"\n'
    )
    python.chmod(0o755)
    return str(python)


def timed_gpu_launch(kv_tokens=None, gpu="4090-8b", context=32768):
    """The `launch` of real vLLM with a model of a GPU in place of its forward pass."""
    env = {"PYTHONPATH": str(ROOT / "bench/timed_gpu"), "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    env |= {"TIMED_GPU_KV_TOKENS": str(kv_tokens)} if kv_tokens else {}
    env["TIMED_GPU"] = gpu
    arguments = ["--distributed-executor-backend", "timed_gpu.TimedGpu", "--block-size", "16"]
    arguments += ["--max-num-batched-tokens", GPUS[gpu].step_tokens, "--max-num-seqs", 256]
    return {**launch_of(CHAT_MODEL, *arguments, "--max-model-len", context), "env": env}


def timed_gpu_alone(stack, kv_tokens=None, *arguments, gpu="4090-8b", env=None):
    """The URL of that engine with vLLM's own scheduling flags, and nothing in front of it."""
    launch, port = Launch(**timed_gpu_launch(kv_tokens, gpu)), free_port()
    env = {**launch.env, **(env or {})}
    config = from_document({"data_dir": "", "engines": {"main": {}}})
    command = vllm_command(launch, str(port), config, config.engines["main"], env)
    command = command[: command.index("--scheduling-policy")]
    engine, url = stack.enter_context(Process()), f"http://127.0.0.1:{port}"
    log = stack.folder / f"vllm-{port}.log"
    engine.spawn([*command, *launch.args, *arguments], log, env={**os.environ, **env})
    wait_for(lambda: requests.get(f"{url}/health").ok, START_SECONDS, log.read_text)
    return url


def serve_as_init_does(stack, launch, engine=None):
    """With the config that `llm-server init --model` writes, and these `launch` settings."""
    config = yaml.safe_load(starter_config(None, CHAT_MODEL, None, None, None))
    del config["listen"]
    config["engines"]["main"]["launch"] |= launch
    config["engines"]["main"] |= engine or {}
    return stack.server(redis=None, options={"seconds": START_SECONDS}, **config)


def gpu_command(folder, version="0.35.0", args=(), models=None, **engine):
    """What we would launch where the official vLLM is installed. Only its metadata is."""
    (folder / "vllm.dist-info").mkdir(exist_ok=True)
    (folder / "vllm.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    python = folder / "python"
    env = f"PYTHONPATH={folder} HF_HUB_OFFLINE=1 HF_HUB_CACHE={folder}/hub"
    python.write_text(f'#!/bin/sh\n{env} exec {sys.executable} "$@"')
    python.chmod(0o755)
    launch = {"model": "m", "python": str(python), "args": list(args)}
    document = {
        "data_dir": "",
        "engines": {"main": {"launch": launch, **engine}},
        "models": models or {},
    }
    config = from_document(document)
    return vllm_command(config.engines["main"].launch, "1", config, config.engines["main"], {})
