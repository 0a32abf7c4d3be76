"""The scopes that a model adds to a ticket: each a count of its own, with limits on it."""

from collections.abc import Iterator, Mapping

from llm_server.config.limits import Tier
from llm_server.config.settings import ModelSettings
from llm_server.policy.model import Model
from llm_server.store.accounts import hash_secret
from llm_server.store.ledger import MILLIONTHS
from llm_server.store.queue import Scope

AT_A_TIME = ("concurrent", "queued")
_MEMBERS_PART = 1 / 2  # of a budget, unless `budget_per_member` says otherwise


def split_at_a_time(numbers: Mapping[str, int]) -> tuple[dict[str, int], dict[str, int]]:
    """The limits on what is open at one time, and the others.

    The former cannot be shared by a member's own keys and a front end: a ticket that is held back
    is released only when another of the same key's user ends.
    """
    at_a_time = {name: value for name, value in numbers.items() if name in AT_A_TIME}
    return at_a_time, {name: value for name, value in numbers.items() if name not in AT_A_TIME}


def scopes_on_model(
    model: Model, tier: Tier, account: str, sender: str, is_payer: bool
) -> Iterator[Scope]:
    """Those of one member's `per_model` limits."""
    for name, limits in model.limits_in(tier).items() if tier.per_model else ():
        at_a_time, others = split_at_a_time(limits.numbers)
        if at_a_time:
            yield Scope(f"open:{sender}:{_digest(name)}", "on_model", at_a_time)
        if others:
            yield Scope(f"use:{account}:{_digest(name)}", "on_model", others, name * is_payer)


def scopes_of_model(model: Model, account: str) -> Iterator[Scope]:
    """Those of the limits that all members share, and of this member's part of its budget."""
    settings = model.settings
    if settings.tokens_per_day:
        limits = {"tokens_per_day": settings.tokens_per_day}
        yield Scope(f"model:{_digest(model.id)}", "model", limits)
    if settings.price:  # with no budget too, so that one which is set later counts the whole month
        whole = budget_scope(model.id, settings)
        part = settings.budget_per_member or _MEMBERS_PART * (settings.budget_per_month or 0)
        yield whole
        yield Scope(f"{whole.id}:{account}", "budget", _money_limit(part))


def budget_scope(model: str, settings: ModelSettings) -> Scope:
    return Scope(f"budget:{_digest(model)}", "budget", _money_limit(settings.budget_per_month))


def _money_limit(money: float | None) -> dict[str, int]:
    return {"money_per_month": round(money * MILLIONTHS)} if money else {}


def _digest(model: str) -> str:
    return hash_secret(model)[:16]
