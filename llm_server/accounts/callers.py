"""Who a request is from, and the ticket that they get for it."""

import math
from dataclasses import dataclass

from llm_server.config.settings import Config, Limits, Tier
from llm_server.policy.plan import Plan
from llm_server.store.accounts import Key, hash_secret
from llm_server.store.queue import Scope, TicketSpec


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request, and the limits that apply to them."""

    user: str  # the id
    name: str
    key: Key | None  # None for an anonymous caller
    version: str | None
    tier_name: str
    tier: Tier
    key_limits: Limits | None
    salt: str
    admin: bool
    config: Config  # the one that all this was derived from
    scopes: tuple[Scope, ...] = ()
    role: str | None = None
    good_until: float = math.inf  # when a boost or the like ends
    person: str | None = None  # whom a front end has named
    person_tier: Tier | None = None

    @property
    def limits(self) -> tuple[Limits, ...]:
        return tuple(filter(None, (self.tier, self.key_limits, self.person_tier)))

    @property
    def meter(self) -> str:
        return self.key.meter if self.key else self.user


def ticket_for(request_id: str, caller: Caller, plan: Plan) -> TicketSpec:
    job, scopes = plan.job, caller.scopes
    if most := plan.model.settings.tokens_per_day:
        scopes += (
            Scope(f"model:{hash_secret(plan.model.id)[:16]}", "model", {"tokens_per_day": most}),
        )
    return TicketSpec(
        id=request_id,
        user=caller.user,
        key=caller.meter,
        version=caller.version,
        model=plan.model.id,
        pool=plan.model.pool,
        prompt=job.prompt_estimate,
        output=job.max_tokens,
        sequences=job.sequences,
        width=plan.width,
        limits=caller.tier.numbers,
        key_limits=caller.key_limits.numbers if caller.key_limits else None,
        weight=caller.tier.weight,
        lane="idle" if plan.idle_lane else "main",
        only=plan.model.only,
        exact_size=plan.exact_sizes or None,
        prefix_hashes=plan.prefix_hashes,
        counts_as_one=(job.operation.uses_model and not job.operation.generates) or None,
        least_output=plan.least_output or None,
        scopes=scopes or None,
        person=caller.scopes[-1].id if caller.person else None,
    )
