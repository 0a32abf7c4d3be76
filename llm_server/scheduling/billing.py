"""What a request costs. Values in, values out: no clock, no store."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from llm_server.config.settings import Rates
from llm_server.policy.costs import USUAL_REPLY
from llm_server.protocol.events import Usage
from llm_server.store.queue import Allowance, Ending, Settlement, TicketSpec


@dataclass(slots=True)
class EngineCall:
    """One call to an engine: what it reported, and what stands in for counts that it did not."""

    usage: Usage
    prompt_estimate: int = 0
    expected_cached: int = 0  # what the conversation's last turn left in the engine's cache
    tokens_per_second: float = 0  # of all its sequences together
    output_limit: int = 0  # likewise
    audio_estimate: int = 0  # seconds
    engine: str = ""  # its name


def bill(
    ticket: TicketSpec, end: Ending, calls: Sequence[EngineCall], cached_weight: float
) -> Settlement:
    """The settlement of a request whose user pays for `calls`."""
    prompt = completion = cached = audio = 0
    prompt_was_read = cached_is_known = bool(calls)
    for call in calls:
        usage = call.usage
        own_prompt = usage.prompt or call.prompt_estimate
        unseen = math.ceil(usage.unseen_seconds * call.tokens_per_second)
        prompt += own_prompt
        completion += usage.completion + max(0, min(unseen, call.output_limit - usage.completion))
        cached += min(own_prompt, usage.cached if usage.cached_is_known else call.expected_cached)
        audio += usage.audio_seconds or call.audio_estimate
        prompt_was_read &= usage.prompt > 0
        cached_is_known &= usage.cached_is_known
    tokens = (ticket.rates or Rates()).of(prompt - cached + cached * cached_weight, completion)
    idle_lane = ticket.lane == "idle"
    return Settlement(
        ticket.id,
        end,
        prompt,
        completion,
        cached,
        charged=0 if idle_lane else tokens,
        audio_seconds=audio,
        idle_tokens=tokens if idle_lane else 0,
        prompt_was_read=prompt_was_read,
        cached_is_known=cached_is_known,
        money=ticket.price_rates.money(prompt, completion, audio) if ticket.price_rates else 0,
        engine=calls[-1].engine if calls else "",
    )


def estimate_left(
    at_admission: Allowance, spec: TicketSpec, settlement: Settlement, seconds_since: float
) -> Allowance:
    """Estimates what is left of the limits without asking Redis.

    It takes the figures from admission, and replaces the reservation with the real charge.
    """
    left = {}
    for name, (limit, remaining, reset) in at_admission.items():
        if name in ("tokens", "day", "week", "month"):
            output = min(spec.output, USUAL_REPLY) if name == "tokens" else spec.output
            reserved = spec.cost(output) if spec.lane == "main" else 0
            remaining = min(limit, max(0, remaining + reserved - settlement.charged))
        left[name] = (limit, remaining, max(0, reset - round(seconds_since * 1000)))
    return left
