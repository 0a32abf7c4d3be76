"""The flags and variables that put an engine in its place, but for those that its config has."""

import math
from collections.abc import Sequence

from llm_server.config.engine_settings import Launch
from llm_server.gpus.gpu import Gpu, Place
from llm_server.gpus.needs import SHARE_FLAG, VISIBLE_DEVICES, Need, kept_free


def place_variables(
    launch: Launch, need: Need, place: Place, gpus: Sequence[Gpu]
) -> dict[str, str]:
    # Without this order, CUDA can number the cards differently from nvidia-smi, and so from us.
    variables = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    first_cards = tuple(gpu.index for gpu in gpus[: len(place.gpus)])
    if not need.takes_defaults or launch.gpus or place.gpus != first_cards:
        variables[VISIBLE_DEVICES] = ",".join(map(str, place.gpus))
    return {name: value for name, value in variables.items() if name not in launch.env}


def place_flags(launch: Launch, need: Need, place: Place, gpus: Sequence[Gpu]) -> list[str]:
    """For a vLLM."""
    flags, width = [], len(place.gpus)
    if width > 1 and not launch.width:
        kind = "tensor" if need.size.splits_layers(width) else "pipeline"
        flags += [f"--{kind}-parallel-size", str(width)]
    cards = [gpu for gpu in gpus if gpu.index in place.gpus]
    # The config may give a card less than it has, and vLLM takes its share of all of it.
    sizes = [gpu.real_total or gpu.total for gpu in cards]
    has_them_whole = place.memory >= min(sizes) - kept_free(1)
    if need.share is None and (launch.gpu_memory or not has_them_whole):
        share = place.memory / max(sizes)
        flags += [SHARE_FLAG, f"{math.floor(share * 10_000) / 10_000:g}"]
    return flags
