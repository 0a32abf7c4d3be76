"""How long a step takes on several GPUs. docs/benchmarks.md has each one's source."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

# To schedule a step and prepare its inputs. It is an estimate, and it delays the GPU only when no
# other step is running meanwhile.
HOST_SECONDS = 0.003
# What vLLM is told that a token's cache takes. It is small, so that any host has the RAM for it.
TOLD_BYTES_PER_TOKEN = 4096


@dataclass(frozen=True)
class Gpu:
    """A model of one card that runs one language model. Times are in seconds."""

    kv_tokens: int
    step: float  # to read the weights that every token needs
    token: float  # the linear layers, for each token in the step
    kv_read: float  # for each token of a request's context
    pair: float  # attention, for each pair of a new token and an earlier one
    step_tokens: int = 2048  # vLLM's default budget for a step on this card
    experts: float = 0  # to read all experts
    expert_share: float = 0  # of them, that one token needs
    tile: int = 1  # a step of more tokens than this is padded to a multiple of it
    jitter: float = 0  # a step is longer or shorter by up to this share
    layers: str = "attention"  # or mamba or window, for a model that has those too

    def step_seconds(self, work: Sequence[tuple[int, int]], chance: random.Random) -> float:
        """`work` holds, for each request, its tokens computed before this step and in it."""
        tokens = sum(new for _, new in work)
        padded = math.ceil(tokens / self.tile) * self.tile if tokens > self.tile else tokens
        attention = sum(
            max((old + new) * self.kv_read, new * (old + new / 2) * self.pair) for old, new in work
        )
        experts = self.experts * (1 - (1 - self.expert_share) ** tokens)
        seconds = self.step + experts + padded * self.token + attention
        return seconds * chance.uniform(1 - self.jitter, 1 + self.jitter)


@dataclass(frozen=True)
class Host:
    """The computer around a card, as far as a cache in its RAM is concerned."""

    bytes_per_token: int  # of the model's KV cache
    ram: float  # bytes for the cache: half of the host's
    bus: float  # bytes a second between RAM and the card: about two thirds of what PCIe can do

    def seconds(self, tokens: int) -> float:
        """To copy them in one direction."""
        return tokens * self.bytes_per_token / self.bus


TUNED_GPUS = {
    "4090-8b": Gpu(126_256, 0.0118, 57e-6, 73_728 / 850e9, 589_824 / 130e12),
    "3090-27b": Gpu(193_298, 0.0213, 535e-6, 41e-9, 9.1e-9),
    "h100-8b": Gpu(370_000, 0.0072, 20e-6, 56e-9, 0.92e-9, 8192),
    "2h100-70b": Gpu(210_000, 0.0166, 62e-6, 55e-9, 2.0e-9, 8192),
    "pro6000-moe": Gpu(270_000, 0.0023, 12.4e-6, 74e-9, 4.2e-9, 8192, 0.039, 8 / 128),
    "h200-moe": Gpu(800_000, 0.0040, 29e-6, 9e-9, 0.58e-9, 8192, 0.0175, 4 / 128),
}
GPUS = TUNED_GPUS | {
    "4090-8b, half the cache": replace(TUNED_GPUS["4090-8b"], kv_tokens=63_000),
    "4090, Mamba": replace(TUNED_GPUS["4090-8b"], layers="mamba"),
    "3090, Mamba": replace(TUNED_GPUS["3090-27b"], layers="mamba"),
    "4090, windows": replace(TUNED_GPUS["4090-8b"], layers="window", kv_tokens=250_000),
    # Made up, with cliffs and noise that the pacer's formula cannot express.
    "rough-14b": Gpu(170_000, 0.021, 93e-6, 234e-9, 4.5e-9, tile=256, jitter=0.15),
}
HOSTS = {
    "4090-8b": Host(73_728, 32e9, 16e9),
    "3090-27b": Host(32_768, 32e9, 16e9),
    "3090, Mamba": Host(32_768, 32e9, 16e9),
    "h100-8b": Host(147_456, 128e9, 40e9),
    "2h100-70b": Host(327_680, 256e9, 80e9),
    "pro6000-moe": Host(98_304, 128e9, 40e9),
    "h200-moe": Host(36_864, 128e9, 40e9),
}
