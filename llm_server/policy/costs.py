"""How work is measured. The Redis scripts get these numbers from here."""

from dataclasses import asdict, dataclass

from llm_server.config.settings import Rates

# The tokens that Whisper reads for a second of audio. They count when the queue decides whose turn
# it is, but not against any token limit.
AUDIO_TOKENS_PER_SECOND = 50
USUAL_REPLY = 1000  # tokens that are assumed where an output limit is higher, and nothing is known
PREFIX_GROWTH = 1.03  # each of a prompt's prefix hashes covers this much more than the one before
HASH_LENGTH = 8  # hex digits
PRICE_CHANGE = 0.1  # a smaller one is not worth telling every process


@dataclass(frozen=True)
class Prices:
    """The seconds of an engine's time that a token takes while the engine is busy."""

    read: float  # a prompt's token that is not in the cache
    pair: float  # and for each token before it
    write: float  # a reply's token
    context: float  # and for each token before it

    def seconds(self, prompt: float, cached: float, output: float) -> float:
        """The price of one request. prices.lua has the same formula."""
        new = prompt - cached
        reading = new * (self.read + self.pair * (cached + new / 2))
        return reading + output * (self.write + self.context * (prompt + output / 2))

    def is_close_to(self, other: "Prices") -> bool:
        """Whether both put nearly the same price on short and on long prompts and replies."""
        samples = ((1000, 0, 0), (100_000, 99_000, 0), (0, 0, 100), (100_000, 100_000, 100))
        return all(
            abs(self.seconds(*one) - other.seconds(*one)) <= PRICE_CHANGE * self.seconds(*one)
            for one in samples
        )


# Until a pacer has learnt any, or without one: those of 8 billion parameters on an RTX 4090.
FIXED_PRICES = Prices(read=65e-6, pair=5e-9, write=0.43e-3, context=87e-9)

FOR_SCRIPTS = {
    "AUDIO_TOKENS_PER_SECOND": AUDIO_TOKENS_PER_SECOND,
    "USUAL_REPLY": USUAL_REPLY,
    "PREFIX_GROWTH": PREFIX_GROWTH,
    "HASH_LENGTH": HASH_LENGTH,
    "FIXED_PRICES": asdict(FIXED_PRICES),
}


def prices_to_publish(learnt: Prices | None, published: Prices | None) -> Prices | None:
    """For an engine with a pacer. One that has just been restarted keeps its earlier prices."""
    if learnt and not (published and published.is_close_to(learnt)):
        return learnt
    return published


def cost_text(cost: Rates) -> str:
    if cost.input == cost.output:
        return f"Each token of this model counts as {cost.input:g}."
    each = f"a prompt's token counts as {cost.input:g}, and a reply's as {cost.output:g}"
    return f"With this model, {each}."
