"""The real cards whose step times are in data/measured_gpus."""

from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).parent / "data" / "measured_gpus"


class Card(NamedTuple):
    """A card with one model."""

    layers: int
    kv_tokens: int
    recorded_sequences: int | None = None  # --max-num-seqs of its recorded run, if it has one


CARDS = {
    "4090-llama-8b": Card(32, 41_408, 256),
    "pro6000-llama-8b": Card(32, 540_000, 128),
    "pro6000-qwen-32b": Card(64, 100_000),  # the size of its cache is assumed
}
