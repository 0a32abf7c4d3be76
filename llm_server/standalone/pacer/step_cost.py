"""How long a step takes, learnt from the steps so far."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy

EXPERTS_HALF_READ = 24  # tokens. In a mixture of experts, a step of more needs most of the experts
FORGETTING = 0.98  # each step weighs this much less with each later step of its size
FORGETTING_ALL = 0.99  # and with each later step that reads a prompt, whatever its size
SIZES = 5  # steps of up to 3, 31, 255 and 2,047 tokens, and longer ones
MOST_SURPRISE = 2  # a step is believed to have taken at most this multiple of what was expected
_TERMS = 5


class Work(NamedTuple):
    """The size of a step, or of some requests' part in it."""

    tokens: int = 0
    context: int = 0  # the earlier tokens of its replies, which must be read from memory
    pairs: float = 0  # of a prompt's new token and an earlier one, which attention compares

    def plus(self, other: "Work") -> "Work":
        return Work(
            self.tokens + other.tokens, self.context + other.context, self.pairs + other.pairs
        )


def chunk_work(done: int, tokens: int) -> Work:
    """To read `tokens` more of a prompt, after `done`."""
    return Work(tokens, 0, tokens * (done + tokens / 2))


@dataclass(frozen=True, slots=True)
class StepCost:
    """A formula for a step's seconds. Its first five fields are the seconds for each term."""

    step: float = 0
    experts: float = 0
    thousand_tokens: float = 0
    context: float = 0  # for 100,000 tokens
    pairs: float = 0  # for ten million
    trusted_tokens: int = 32  # twice the largest step so far; it may be wrong about larger ones

    def seconds(self, work: Work) -> float:
        tokens, context, pairs = work
        if not tokens:
            return 0
        return (
            self.step
            + self.experts * tokens / (tokens + EXPERTS_HALF_READ)
            + self.thousand_tokens * tokens / 1e3
            + self.context * context / 1e5
            + self.pairs * pairs / 1e7
        )

    def tokens_within(self, seconds: float, beside: Work, done: int, most: int) -> int:
        """The longest chunk, after `done` tokens of a prompt, for a step of at most `seconds`."""
        # Such a chunk costs `linear * tokens + square * tokens ** 2`, and all experts at worst.
        spare = seconds - self.seconds(beside.plus(Work(1)))
        spare -= self.experts * EXPERTS_HALF_READ / (beside.tokens + 1 + EXPERTS_HALF_READ)
        linear, square = self.thousand_tokens / 1e3 + self.pairs * done / 1e7, self.pairs / 2e7
        if spare <= 0 or linear * most + square * most**2 <= spare:
            return most if spare > 0 else 0
        return int(2 * spare / (linear + (linear**2 + 4 * square * spare) ** 0.5))


class CostFit:
    """Fits a StepCost to recent steps, by least squares on their relative errors.

    Short steps make it forget only other short ones, so an hour of them does not erase what the
    long ones showed.
    """

    def __init__(self) -> None:
        self.cost = StepCost()
        # For each size, the sums of the products of a step's terms, with its seconds as the last.
        self._products = numpy.zeros((SIZES, _TERMS + 1, _TERMS + 1))
        self.largest = 0  # the tokens of the largest step so far
        self._recent: list[tuple[Work, float]] = []  # steps that are not yet in those sums
        self._error = 0.0  # the sum of their relative errors

    def learn(self, work: Work, seconds: float) -> None:
        expected, is_largest = self.cost.seconds(work), 2 * work.tokens > self.cost.trusted_tokens
        # A compile makes a step slow. A pause also makes the step after it seem instant.
        seconds = max(seconds, expected / MOST_SURPRISE, 1e-4)
        if expected and not is_largest:
            seconds = min(seconds, expected * MOST_SURPRISE)
        self._recent.append((work, seconds))
        self._error += abs(1 - expected / seconds)
        # A fit takes longer than all the rest of a step's planning, so small errors add up first.
        if self._error > 0.5 or is_largest or len(self._recent) == 32:
            for step in self._recent:
                self._add(*step)
            self.largest, self._recent, self._error = max(self.largest, work.tokens), [], 0
            self._solve()

    def _add(self, work: Work, seconds: float) -> None:
        tokens, context, pairs = work
        if pairs:
            self._products *= FORGETTING_ALL
        experts = tokens / (tokens + EXPERTS_HALF_READ)
        row = numpy.array((1, experts, tokens / 1e3, context / 1e5, pairs / 1e7, seconds)) / seconds
        products = self._products[min(tokens.bit_length() // 3, SIZES - 1)]
        products *= FORGETTING
        products += row[:, None] * row

    def _solve(self) -> None:
        """Solves the least-squares fit and stores the result in `cost`.

        A term whose weight comes out negative is dropped and the fit is repeated. Otherwise the
        formula could predict that a larger step is quicker.
        """
        products = self._products.sum(axis=0)
        squares, sums = products[:_TERMS, :_TERMS], products[:_TERMS, _TERMS]
        # Slightly more on the diagonal keeps terms that have always moved together solvable.
        diagonal = numpy.diag(squares.diagonal() * 1e-5 + 1e-9)
        used = numpy.ones(_TERMS)
        while True:
            weights = numpy.linalg.solve(squares * used[:, None] * used + diagonal, sums * used)
            if weights.min() >= 0:
                break
            used[weights.argmin()] = 0
        step, experts, tokens, context, pairs = weights.tolist()
        trusted = max(self.cost.trusted_tokens, 2 * self.largest)
        self.cost = StepCost(step, experts, tokens, context, pairs, trusted)
