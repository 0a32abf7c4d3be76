"""Says in a sentence where a request's time went."""

from llm_server.protocol.events import Json

WAITS = {
    "own_limit": "the limit on requests at once",
    "turn": "a turn among the other members",
    "slots": "a free slot",
    "memory": "room in the engine's cache",
    "cache": "the conversation's turn to be cached",
    "prompt_lane": "other long prompts to be read",
    "engine": "an engine that was full",
    "loading": "the model to load",
}
_PARTS = ("queued", "reading", "writing")
_SHORTEST_MILLISECONDS = 50  # nobody wonders about a quicker request
_WORTH_NAMING = 0.05  # of the whole time


def explained(receipt: Json) -> Json:
    """The receipt with a `summary`, if it took long enough to notice."""
    waiting, reading, writing = (receipt.get(f"{one}_ms", 0) for one in _PARTS)
    if (whole := waiting + reading + writing) < _SHORTEST_MILLISECONDS:
        return receipt
    about = "about " if receipt.get("split_is_estimated") else ""
    written = f"writing {receipt.get('completion_tokens', 0):,} tokens"
    parts = [
        (waiting, f"{_seconds(waiting)} {_waiting(receipt)}"),
        (reading, f"{about}{_seconds(reading)} {_reading(receipt)}"),
        (writing, f"{about}{_seconds(writing)} {written}"),
    ]
    named = [words for time, words in parts if time >= _WORTH_NAMING * whole]
    where = f" on {receipt['engine']}" if "engine" in receipt else ""
    return receipt | {"summary": f"It took {_seconds(whole)}{where}: {'; '.join(named)}."}


def _waiting(receipt: Json) -> str:
    cause = WAITS.get(receipt.get("waited_for", ""))
    return f"waiting for {cause}" if cause else "waiting to start"


def _reading(receipt: Json) -> str:
    cached, reread = receipt.get("cached_tokens", 0), receipt.get("reread_tokens")
    text = f"reading {receipt.get('prompt_tokens', 0) - cached:,} tokens"
    text += f", of which {reread:,} had left the cache" if reread else ""
    return f"{text} ({cached:,} more were cached)" if cached else text


def _seconds(milliseconds: int) -> str:
    seconds = milliseconds / 1000
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
