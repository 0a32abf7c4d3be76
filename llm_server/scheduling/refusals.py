"""Says in words why the queue refused a request."""

import math
import time

from llm_server.policy.changes import strict_refusal
from llm_server.policy.costs import cost_text
from llm_server.policy.model import Model
from llm_server.policy.plan import Plan
from llm_server.protocol.errors import ApiError, engine_unavailable, invalid
from llm_server.protocol.words import clock_text, duration_text
from llm_server.store.queue import Refusal

_RATE, _QUOTA = (429, "rate_limit_exceeded"), (429, "insufficient_quota")
_TOKEN_LIMITS = {
    "tokens_per_minute": "{limit} tokens per minute",
    "tokens_per_day": "{limit} tokens per day (UTC)",
    "tokens_per_week": "{limit} tokens per week (from Monday, UTC)",
    "tokens_per_month": "{limit} tokens per month (UTC)",
    "idle_tokens_per_day": "{limit} idle-lane tokens per day (UTC)",
}
_HELD = "Your open requests hold the rest of your "
_WAIT_AND_RETRY = {
    **{
        name: (
            *(_RATE if name == "tokens_per_minute" else _QUOTA),
            f"This request needs about {{needed}} tokens, and {{left}} of your {words} are left.",
        )
        for name, words in _TOKEN_LIMITS.items()
    },
    "minute_tokens_held": (*_RATE, _HELD + _TOKEN_LIMITS["tokens_per_minute"] + "."),
    "tokens_held": (*_RATE, _HELD + _TOKEN_LIMITS["tokens_per_day"] + "."),
    "week_tokens_held": (*_RATE, _HELD + _TOKEN_LIMITS["tokens_per_week"] + "."),
    "month_tokens_held": (*_RATE, _HELD + _TOKEN_LIMITS["tokens_per_month"] + "."),
    "idle_tokens_held": (*_RATE, _HELD + _TOKEN_LIMITS["idle_tokens_per_day"] + "."),
    "audio_seconds_per_day": (
        *_QUOTA,
        "This recording has about {needed} s, and {left} of your {limit} s a day are left.",
    ),
    "requests_per_minute": (*_RATE, "You have used your {limit} requests per minute."),
    "requests_per_day": (*_QUOTA, "You have used your {limit} requests per day (UTC)."),
    "money_per_month": (
        *_QUOTA,
        "This model costs money, and too little of its budget for this month (UTC), or of your "
        "part of that, is left.",
    ),
    "money_held": (*_RATE, "Open requests hold the rest of this model's budget, or of your part."),
    "networks_per_day": (*_RATE, "This key has been used from {limit} other networks today."),
    "queued": (429, "queue_full", "You have {limit} requests waiting, which is your limit."),
    "max_size": (503, "overloaded", "The queue for this model is full."),
    "max_wait": (
        503,
        "overloaded",
        "The expected wait, {limit} s, is longer than your X-Max-Wait.",
    ),
}


def _whose(refusal: Refusal, key: str) -> str:
    words = {
        "group": " Your group shares that limit.",
        "key": f" That is this key's own limit: the cap of {key}."
        if key
        else " That is this key's own limit.",
        "model": " All members share that limit on this model.",
        "on_model": " That is your limit on this model; others may still answer.",
    }
    return words.get(refusal.scope or "", "")


def model_away(model: Model | None) -> ApiError:
    """For a model that no engine serves. It says until when, if the operator has."""
    if not (absence := model and model.absence):
        return engine_unavailable()
    until = f" until {clock_text(absence.end)}" if absence.end else ""
    error = engine_unavailable(
        f"The operator has stopped this model{until}. {absence.message}".strip()
    )
    if absence.end:
        error.retry_after = max(absence.end - time.time(), 1)
    return error


def not_loaded() -> ApiError:
    message = "This model is not loaded, and your tier may not swap out the one that is."
    return ApiError(503, "model_not_loaded", message, "model", retry_after=60)


def explain(refusal: Refusal, plan: Plan, key: str = "") -> ApiError:
    """Turns the queue's refusal into the error for the client.

    `key` is the name by which the API key's owner knows that key.
    """
    cause, limit, job = refusal.cause, math.ceil(refusal.limit), plan.job
    if cause == "audio_seconds_per_day" and not refusal.wait:
        return invalid(
            "file", f"it has about {refusal.needed} s, and your limit is {limit} s a day"
        )
    if cause in _WAIT_AND_RETRY:
        status, code, text = _WAIT_AND_RETRY[cause]
        seconds = max(refusal.wait / 1000, 0.001 if status == 429 and cause != "queued" else 1)
        text = text.format(limit=limit, needed=refusal.needed, left=refusal.left)
        if refusal.scope in ("group", "model"):  # they may be anybody's
            text = text.replace(_HELD, "Open requests, also other members', hold the rest of the ")
        if plan.model.settings.cost and "tokens" in cause:
            text += f" {cost_text(plan.model.settings.cost)}"
        message = f"{text}{_whose(refusal, key)} Try again in {duration_text(seconds)}."
        return ApiError(status, code, message, retry_after=seconds)
    if cause == "no_engine" and plan.model.leaving:
        return engine_unavailable(
            "This model is no longer offered. /v1/models lists those that are."
        )
    if cause == "no_engine":
        return model_away(plan.model)
    if cause == "never_fits":
        message = (
            f"This request can never run: it needs about {refusal.needed} tokens of the engine's "
            f"cache, which holds {limit}. Send a shorter prompt."
        )
        return ApiError(400, "context_length_exceeded", message, job.input_field)
    if cause == "no_idle_lane":
        return invalid("service_tier", "this model has too few slots for a stream in the idle lane")
    if cause == "idle_lane_off":
        return invalid("service_tier", "the idle lane is switched off for you")
    if cause == "strict":
        what = f"lowered to {limit}, to fit your tokens left"
        return strict_refusal(plan.limit_field or "max_tokens", what)
    if cause == "never_money_per_month":
        return invalid(job.input_field, "this request costs more than this model's budget allows")
    words = _TOKEN_LIMITS[cause.removeprefix("never_")].format(limit=limit)
    words += f". {cost_text(plan.model.settings.cost)[:-1]}" if plan.model.settings.cost else ""
    return invalid(
        job.input_field,
        f"this request can never run: it needs about {job.prompt_estimate} prompt tokens and some "
        f"output, and your limit is {words}",
    )
