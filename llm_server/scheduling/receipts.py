"""Fills in the receipt of a request that was admitted. Values in, values out."""

from msgspec import structs

from llm_server.policy.costs import Prices
from llm_server.policy.history import reread_tokens
from llm_server.protocol.receipt import Receipt
from llm_server.scheduling.timing import Timing
from llm_server.store.ledger import MILLIONTHS
from llm_server.store.queue import Grant, Settlement


def with_bill(receipt: Receipt, bill: Settlement, grant: Grant) -> Receipt:
    """`grant` is the request's last."""
    reread = reread_tokens(grant.earlier_tokens, bill.prompt, bill.cached)
    return structs.replace(
        receipt,
        prompt_tokens=bill.prompt,
        completion_tokens=bill.completion,
        cached_tokens=bill.cached,
        charged_tokens=bill.charged,
        audio_seconds=bill.audio_seconds or None,
        reread_tokens=reread if bill.cached_is_known else None,
        money=bill.money / MILLIONTHS or None,
    )


def with_times(receipt: Receipt, timing: Timing, prices: Prices, now: float) -> Receipt:
    """The receipt must have its tokens already."""
    made = receipt.completion_tokens or 0
    receipt = structs.replace(
        receipt,
        queued_ms=round(timing.queued(now) * 1000),
        first_token_ms=timing.first_token_ms,
        tokens_per_second=timing.tokens_per_second(made, now),
    )
    running, writing = timing.running_and_writing(now)
    if not running:
        return receipt
    is_estimated = writing is None and made > 0
    if writing is None:
        # A prompt is read at the GPU's full speed, so its price is close to its time.
        reading = prices.seconds(receipt.prompt_tokens or 0, receipt.cached_tokens or 0, 0)
        writing = max(running - reading, 0) if made else 0
    return structs.replace(
        receipt,
        reading_ms=round((running - writing) * 1000),
        writing_ms=round(writing * 1000),
        split_is_estimated=is_estimated,
    )
