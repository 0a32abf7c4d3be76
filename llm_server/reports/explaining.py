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
_WORTH_NAMING = 0.05  # of the whole time


def explained(receipt: Json) -> Json:
    """The receipt with a `summary`, if it was admitted and took any time."""
    parts = [
        (receipt.get("queued_ms", 0), _waiting(receipt)),
        (receipt.get("reading_ms", 0), _reading(receipt)),
        (receipt.get("writing_ms", 0), f"writing {receipt.get('completion_tokens', 0):,} tokens"),
    ]
    if not (whole := sum(milliseconds for milliseconds, _ in parts)):
        return receipt
    named = [f"{_seconds(time)} {what}" for time, what in parts if time >= _WORTH_NAMING * whole]
    where = f" on {receipt['engine']}" if "engine" in receipt else ""
    about = "about " if receipt.get("split_is_estimated") else ""
    return receipt | {"summary": f"It took {_seconds(whole)}{where}: {about}{'; '.join(named)}."}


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
