"""The command line and environment of a vLLM that we launch."""

import os
from collections.abc import Collection
from dataclasses import dataclass

from llm_server.config.engine_settings import EngineSettings, Launch
from llm_server.config.settings import Config
from llm_server.launch.children import LaunchError
from llm_server.launch.engines.families import ModelTraits
from llm_server.launch.engines.guesses import guesses_for
from llm_server.launch.engines.host_memory import has_unified_memory
from llm_server.launch.engines.installation import Installation, check_program, find_vllm
from llm_server.launch.engines.model_files import read_files, read_traits
from llm_server.launch.engines.pacing import fixed_chunk_flags, pacer_flags, wants_pacer
from llm_server.launch.engines.ram_cache import why_unsuited
from llm_server.policy.images import MAX_PIXELS
from llm_server.policy.launch_status import PACER
from llm_server.policy.speech import MAX_AUDIO_SECONDS

LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank takes, from its default up
UNKNOWN_LORA_RANK = 64

_FLAGS_AGAINST_CHUNKS = ("--no-enable-chunked-prefill", "--disable-chunked-mm-input", "--convert")
_CPU_ENV = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
}


@dataclass(frozen=True)
class VllmStart:
    """How to start one vLLM. The operator's own `args` are still to be added."""

    command: list[str]
    env: dict[str, str]
    model: ModelTraits
    guesses: dict[str, list[str]]  # those that the command has, each with its flags
    ram_unsuited: str  # why it can have no cache in RAM, if its config asks for one
    on_cpu: bool


def plan_start(
    launch: Launch,
    port: str,
    config: Config,
    settings: EngineSettings,
    given_up: Collection[str] = (),
    most_sequences: int | None = None,
) -> VllmStart:
    """Works out the command line and environment for a vLLM.

    It reads the model's files, perhaps from a hub, so it may take a minute.
    """
    vllm = find_vllm(launch)
    command, env = _program(vllm, launch.model)
    model = read_traits(launch, vllm.python)
    env["VLLM_MAX_IMAGE_PIXELS"] = str(MAX_PIXELS)  # for those whose header we cannot read
    env["VLLM_MAX_AUDIO_DECODE_DURATION_S"] = str(MAX_AUDIO_SECONDS)  # likewise
    command += ["--host", "127.0.0.1", "--port", port]
    if os.path.isabs(launch.model) and not launch.given_names:
        command += ["--served-model-name", *launch.names]
    command += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]

    guesses = {PACER: pacer_flags(launch)} if wants_pacer(launch, settings) else {}
    guesses |= guesses_for(model, launch)
    guesses = {name: flags for name, flags in guesses.items() if name not in given_up}
    if PACER not in guesses:
        command += fixed_chunk_flags(launch, model if _is_chunked(model, launch, config) else None)
    command += [word for flags in guesses.values() for word in flags]

    if launch.values_of("--max-model-len") is None and launch.values_of("--config") is None:
        command += ["--max-model-len", "auto"]  # the whole context of most models fits no 24 GB
    if most_sequences:
        command += ["--max-num-seqs", str(most_sequences)]
    if sources := adapter_sources(launch, config, settings):
        command += _lora_flags(launch, sources, settings.max_adapters, vllm.python)
        env["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        command += ["--enable-lora", "--trust-request-chat-template"]
        command += ["--dtype", "bfloat16"] if vllm.on_cpu else []  # its LoRA kernels lack float32
        if launch.copies:
            command += ["--api-server-count", "1"]  # several would refuse to load adapters
    command += ["--middleware", "key_guard.KeyGuard"]
    ram_unsuited = ""
    if settings.ram_cache:
        ram_unsuited = why_unsuited(launch, model, vllm.on_cpu, PACER in guesses)
        if not ram_unsuited and has_unified_memory():
            ram_unsuited = "its GPU works in the same RAM"
    return VllmStart(command, env, model, guesses, ram_unsuited, vllm.on_cpu)


def vllm_command(
    launch: Launch, port: str, config: Config, settings: EngineSettings, env: dict[str, str]
) -> list[str]:
    """The command of a first start. What it needs in its environment is added to `env`."""
    start = plan_start(launch, port, config, settings)
    env |= start.env
    return start.command


def _program(vllm: Installation, model: str) -> tuple[list[str], dict[str, str]]:
    if vllm.program:
        check_program(vllm.program)
        return [vllm.program, "serve", model], {}
    # vLLM calls tools from its own environment, such as ninja.
    env = {"PATH": os.path.dirname(vllm.python) + os.pathsep + os.environ.get("PATH", "")}
    if not vllm.on_cpu:
        return [vllm.python, "-m", "vllm.entrypoints.cli.main", "serve", model], env
    # This build's `vllm` script fails, as the distribution has another name.
    command = [vllm.python, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    env |= {name: os.environ.get(name, value) for name, value in _CPU_ENV.items()}
    return [*command, "--dtype", "float32", "--enforce-eager"], env


def _is_chunked(model: ModelTraits, launch: Launch, config: Config) -> bool:
    """Whether this model's prompts may be read in chunks.

    An encoder must read each prompt whole. Given the flags for chunks, vLLM would split its prompts
    anyway, or refuse to start.
    """
    task = next((config.models[name].task for name in launch.names if name in config.models), None)
    ruled_out = any(launch.values_of(flag) is not None for flag in _FLAGS_AGAINST_CHUNKS)
    if ruled_out or launch.values_of("--runner") == ["pooling"]:
        return False
    return task == "generate" if task else model.generates_text


def _lora_flags(launch: Launch, sources: list[str], max_adapters: int, python: str) -> list[str]:
    """The --max-loras and --max-lora-rank flags that these adapters need.

    By default vLLM runs one adapter at a time, which starves a second one, and refuses ranks over
    16.
    """
    adapters = read_files([(source, "adapter_config.json") for source in sources], launch, python)
    rank = max(
        max([one.get("r", UNKNOWN_LORA_RANK), *(one.get("rank_pattern") or {}).values()])
        for one in adapters
    )
    if rank > LORA_RANKS[-1]:
        raise LaunchError(f"an adapter has rank {rank}, and vLLM takes {LORA_RANKS[-1]} at most")
    wanted = {
        "--max-loras": min(
            len(sources), max_adapters, launch.number_of("--max-cpu-loras") or 10**9
        ),
        "--max-lora-rank": min(allowed for allowed in LORA_RANKS if allowed >= rank),
    }
    return [str(word) for pair in wanted.items() if not launch.values_of(pair[0]) for word in pair]


def adapter_sources(launch: Launch, config: Config, settings: EngineSettings) -> list[str]:
    """The folders and hub ids of the adapters that the config declares for this engine's model."""
    names = set(launch.names)
    names |= {
        alias for name, model in config.models.items() if name in names for alias in model.aliases
    }
    is_default = (
        config.default_model in names
        if config.default_model
        else next(iter(config.engines)) == settings.name
    )
    adapters = (model.adapter for model in config.models.values() if model.adapter)
    return [
        adapter.path or adapter.hub or ""
        for adapter in adapters
        if (adapter.base in names if adapter.base else is_default)
    ]
