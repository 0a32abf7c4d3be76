"""A model's size: read from its small files before any download, and remembered once measured."""

import hashlib
import os
import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from llm_server.config.engine_settings import Launch
from llm_server.gpus.sizes import ModelSize, estimate
from llm_server.launch.engines.families import traits_of
from llm_server.launch.engines.model_files import read_files

_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
# A folder can hold a second copy of the weights, so only the first of these that exists counts.
_SINGLE_FILES = ("model.safetensors", "consolidated.safetensors", "pytorch_model.bin")
# With one of these, the GPU holds less than the files do, and only a start can tell how much.
_SHRINKS_WEIGHTS = ("--quantization", "-q", "--cpu-offload-gb", "--offload-group-size")


class _Memo(msgspec.Struct):
    """What is remembered of one launch."""

    estimated: ModelSize
    best: ModelSize  # as measured, if it has been started


class ModelSizes:
    """Reads sizes, and keeps them in files under the data folder."""

    def __init__(self, data_dir: str) -> None:
        self._folder = Path(data_dir) / "model-sizes"

    def read(self, launch: Launch, offline: bool = False) -> ModelSize:
        """May take a minute, and raise HubError. Its `weights` are 0 if they cannot be told."""
        if not launch.is_vllm:
            return ModelSize()
        memo = self._recall(launch)
        if memo and memo.best.weights and not os.path.exists(launch.model):
            return memo.best
        estimated = _estimate(launch, offline)
        if memo and memo.estimated == estimated:  # else the folder has another model now
            return memo.best
        self._write(launch, _Memo(estimated, estimated))
        return estimated

    def remember(self, launch: Launch, measured: ModelSize) -> None:
        memo = self._recall(launch)
        self._write(launch, _Memo(memo.estimated if memo else ModelSize(), measured))

    def _path(self, launch: Launch) -> Path:
        digest = hashlib.sha256(msgspec.json.encode([launch.model, launch.args])).hexdigest()
        return self._folder / f"{digest[:16]}.json"

    def _recall(self, launch: Launch) -> _Memo | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._path(launch).read_bytes(), type=_Memo)
        return None

    def _write(self, launch: Launch, memo: _Memo) -> None:
        with suppress(OSError):  # such as on a laptop, which has no data folder
            # A command that root runs must not leave files that the service cannot replace.
            if self._folder.parent.stat().st_uid == os.geteuid():
                self._folder.mkdir(exist_ok=True)
                self._path(launch).write_bytes(msgspec.json.encode(memo))


def _estimate(launch: Launch, offline: bool) -> ModelSize:
    revision = (launch.values_of("--revision") or [])[:1]
    names = ("config.json", "modules.json", *_INDEXES, *_SINGLE_FILES)
    files = [(launch.model, name, *revision) for name in names]
    config, embedding_modules, *found = read_files(files, launch, sys.executable, offline)
    indexes, single_files = found[: len(_INDEXES)], found[len(_INDEXES) :]
    # vLLM will say what is wrong with files that are not as expected.
    with suppress(TypeError, AttributeError, ValueError, ArithmeticError):
        totals = [index.get("metadata", {}).get("total_size") for index in indexes]
        weights = int(next(filter(None, [*totals, *single_files]), 0))
        is_quantized = "quantization_config" in config
        if not is_quantized and any(launch.values_of(flag) for flag in _SHRINKS_WEIGHTS):
            weights = 0
        traits = traits_of(config, "", bool(embedding_modules))
        generates = traits.generates_text and launch.values_of("--runner") != ["pooling"]
        has_small_cache = "".join(launch.values_of("--kv-cache-dtype") or ()).startswith("fp8")
        if config:
            size = estimate(config, weights, generates, 1 if has_small_cache else 2)
            fields = msgspec.structs.asdict(size) | {"task": traits.task}
            return msgspec.convert(fields, ModelSize)  # checks the types
    return ModelSize()
