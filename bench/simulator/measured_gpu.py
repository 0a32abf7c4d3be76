"""Step times from tables that were measured on real cards, in place of a formula."""

import csv
import random
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from statistics import mean

from bench.measured_cards import CARDS, FOLDER

Weighted = list[tuple[int, float]]  # points of a table's axis, and how much each counts


def _neighbours(axis: Sequence[int], value: float) -> Weighted:
    """For linear interpolation. Past the axis's end, its last slope goes on."""
    at = min(max(bisect_right(axis, value) - 1, 0), len(axis) - 2)
    low, high = axis[at], axis[at + 1]
    part = max((value - low) / (high - low), 0)
    return [(point, weight) for point, weight in ((low, 1 - part), (high, part)) if weight]


def _rows(card: str, table: str) -> list[dict[str, str]]:
    with (FOLDER / card / f"{table}.csv").open() as file:
        return list(csv.DictReader(file))


class MeasuredGpu:
    """Stands in for a Gpu of bench/timed_gpu/gpus.py."""

    step_tokens, layers = 2048, "attention"

    def __init__(self, card: str) -> None:
        depth, self.kv_tokens = CARDS[card].layers, CARDS[card].kv_tokens
        repeats = {"embedding": 1, "final_layernorm": 1, "layernorm": 2 * depth}
        self._by_tokens = defaultdict[int, float](float)
        for row in _rows(card, "dense"):
            seconds = repeats.get(row["layer"], depth) * float(row["time_us"]) / 1e6
            self._by_tokens[int(row["tokens"])] += seconds
        self._by_requests = defaultdict[int, float](float)
        for row in _rows(card, "per_sequence"):
            self._by_requests[int(row["sequences"])] += float(row["time_us"]) / 1e6
        # By a chunk's tokens and those before it, and the number of replies and their context.
        self._attention: dict[tuple[int, ...], float] = {}
        for *shape, microseconds in map(dict.values, _rows(card, "attention")):
            self._attention[tuple(map(int, shape))] = depth * float(microseconds) / 1e6
        self._tokens, self._requests = sorted(self._by_tokens), sorted(self._by_requests)
        # Only zero and the powers of two make a whole grid.
        self._chunks, self._depths, self._replies, self._contexts = (
            sorted({value for value in axis if value.bit_count() <= 1})
            for axis in zip(*self._attention, strict=True)
        )

    def step_seconds(self, work: Sequence[tuple[int, int]], chance: random.Random) -> float:
        # Kernels work in tiles, so a size between two measured ones costs as much as the larger.
        at = min(bisect_left(self._tokens, sum(new for _, new in work)), len(self._tokens) - 1)
        seconds = self._by_tokens[self._tokens[at]]
        for requests, weight in _neighbours(self._requests, len(work)):
            seconds += weight * self._by_requests[requests]
        for (chunk, a), (depth, b), (replies, c), (context, d) in product(*self._shape_of(work)):
            seconds += a * b * c * d * self._attend(chunk, depth, replies, context)
        return seconds

    def _shape_of(self, work: Sequence[tuple[int, int]]) -> list[Weighted]:
        """All chunks count as one that compares as many pairs, and all replies as their mean."""
        shape: list[Weighted] = [[(0, 1)]] * 4
        if chunks := [(old, new) for old, new in work if new > 1]:
            chunk = sum(new**2 for _, new in chunks) ** 0.5
            depth = sum(old * new for old, new in chunks) / chunk
            shape[:2] = _neighbours(self._chunks[1:], chunk), _neighbours(self._depths, depth)
        if contexts := [old + 1 for old, new in work if new == 1]:
            shape[2] = _neighbours(self._replies[1:], len(contexts))
            shape[3] = _neighbours(self._contexts[1:], mean(contexts))
        return shape

    def _attend(self, chunk: int, depth: int, replies: int, context: int) -> float:
        """A shape that the table lacks is split in two, until it has the parts."""
        shape = chunk, depth, replies, context
        if shape not in self._attention:
            if chunk and replies:
                seconds = self._attend(chunk, depth, 0, 0) + self._attend(0, 0, replies, context)
            else:
                seconds = 2 * self._attend(chunk, depth // 2, replies // 2, context)
            self._attention[shape] = seconds
        return self._attention[shape]
