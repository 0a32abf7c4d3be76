"""How work is measured. The Redis scripts get these numbers from here."""

OUTPUT_WEIGHT = 2  # making a token costs the engine about twice as much as reading one
# The tokens that Whisper reads for a second of audio. They count when the queue decides whose turn
# it is, but not against any token limit.
AUDIO_TOKENS_PER_SECOND = 50
SMALL_PROMPT = 512  # uncached tokens; a prompt of no more is read in a step or two
PREFIX_GROWTH = 1.03  # each of a prompt's prefix hashes covers this much more than the one before
HASH_LENGTH = 8  # hex digits

FOR_SCRIPTS = {
    "OUTPUT_WEIGHT": OUTPUT_WEIGHT,
    "SMALL_PROMPT": SMALL_PROMPT,
    "HASH_LENGTH": HASH_LENGTH,
}


def service(prompt_tokens: float, output_tokens: float) -> float:
    """Returns the amount of work that the fair queue charges a user for these tokens."""
    return prompt_tokens + OUTPUT_WEIGHT * output_tokens
