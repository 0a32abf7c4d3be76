"""How work is measured. The Redis scripts get these numbers from here."""

OUTPUT_WEIGHT = 2  # making a token costs the engine about twice as much as reading one
AUDIO_TOKENS_PER_SECOND = 50  # that Whisper reads. They count in fair order, but in no limit
SMALL_PROMPT = 512  # uncached tokens; a prompt of no more is read in a step or two
PREFIX_GROWTH = 1.03  # each of a prompt's prefix hashes covers this much more than the one before
HASH_LENGTH = 8  # hex digits

FOR_SCRIPTS = {
    "OUTPUT_WEIGHT": OUTPUT_WEIGHT,
    "SMALL_PROMPT": SMALL_PROMPT,
    "PREFIX_GROWTH": PREFIX_GROWTH,
    "HASH_LENGTH": HASH_LENGTH,
}


def service(prompt_tokens: float, output_tokens: float) -> float:
    """What a user has received, in fair order."""
    return prompt_tokens + OUTPUT_WEIGHT * output_tokens
