"""The flags that say how a launched vLLM fills its steps: by the pacer, or by a fixed chunk."""

import os

from llm_server import standalone
from llm_server.config.engine_settings import EngineSettings, Launch
from llm_server.engines.vllm import PACER_FLAGS, SCHEDULING_FLAGS
from llm_server.launch.engines.families import ModelTraits
from llm_server.standalone.pacer.contract import FIXED_CHUNK, FIXED_STEP

METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # lets the scheduler's process add to /metrics
IMAGE_CHUNK = 512  # Gemma's images cannot be split, and have up to 282 tokens

_POLICY, _CHUNK, _STEP = SCHEDULING_FLAGS


def wants_pacer(launch: Launch, settings: EngineSettings) -> bool:
    """The operator's own choice of a scheduler, or of its policy, wins."""
    has_own = launch.values_of("--scheduler-cls") or launch.values_of(_POLICY) == ["fcfs"]
    return settings.pacing is not False and not has_own


def pacer_flags(launch: Launch) -> list[str]:
    return _not_given(launch, PACER_FLAGS)


def python_path(launch: Launch) -> str:
    # Only this folder: the packages of our own environment would hide those of vLLM's.
    paths = [launch.env.get("PYTHONPATH", os.environ.get("PYTHONPATH")), *standalone.__path__]
    return os.pathsep.join(filter(None, paths))


def fixed_chunk_flags(launch: Launch, model: ModelTraits | None) -> list[str]:
    """`model` is None if it must read each prompt whole."""
    wanted = {_POLICY: SCHEDULING_FLAGS[_POLICY]}
    if model is None:
        return _not_given(launch, wanted)
    sees_images = model.sees_images
    chunk = IMAGE_CHUNK if sees_images else FIXED_CHUNK
    enlarges_images = sees_images and launch.values_of("--mm-processor-kwargs")
    # vLLM refuses a chunk larger than its context, and a step smaller than its batch or a video.
    if (launch.number_of("--max-model-len") or chunk) >= chunk and not enlarges_images:
        wanted[_CHUNK] = str(chunk)
    if (launch.number_of("--max-num-seqs") or 0) <= FIXED_STEP and not sees_images:
        wanted[_STEP] = str(FIXED_STEP)
    return _not_given(launch, wanted)


def _not_given(launch: Launch, flags: dict[str, str]) -> list[str]:
    return [word for pair in flags.items() if launch.values_of(pair[0]) is None for word in pair]
