"""What a member's account and the config add up to, at one moment. No I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from llm_server.accounts.values import time_text
from llm_server.config.limits import NUMERIC_LIMITS, Limits, Tier
from llm_server.config.settings import Config, SignIn
from llm_server.protocol.errors import ApiError
from llm_server.store.accounts import Identity, Key, User, has_passed
from llm_server.store.queue import Scope

_DAYS = {
    "tokens_per_minute": 1 / 1440,
    "tokens_per_day": 1,
    "tokens_per_week": 7,
    "tokens_per_month": 30,
}


@dataclass(frozen=True)
class Standing:
    """A member's tier with their boosts in it, and their group's budget."""

    tier_name: str
    tier: Tier
    scopes: tuple[Scope, ...]
    # The next time at which a boost, a temporary tier or the provider's confirmation runs out.
    until: float


def standing_of(user: User, config: Config, now: float, set_tier: str | None = None) -> Standing:
    """`set_tier` is one that the config file gives."""
    name = set_tier or present_tier(user, now)
    name = name if name in config.tiers else tightest_of(config.tiers)
    tier = config.tiers[name]
    raised = {
        limit: value
        for limit, (value, _) in live_boosts(user, now).items()
        if value > tier.numbers.get(limit, math.inf)
    }
    ends = [end for _, end in (*user.boosts.values(), *filter(None, [user.passing_tier]))]
    ends += [access_end(user.identity, config)] if user.identity else []
    group = limits_of_group(user.group, config)
    return Standing(
        name,
        replace(tier, **raised) if raised else tier,  # type: ignore[arg-type]
        (Scope(f"group:{user.group}", "group", group.numbers),) if group else (),
        min((end for end in ends if end > now), default=math.inf),
    )


def limits_of_group(name: str | None, config: Config) -> Limits | None:
    if not (name and config.groups):
        return None
    return config.groups[name if name in config.groups else tightest_of(config.groups)]


def tightest_of(choices: Mapping[str, Limits]) -> str:
    """For a member whose tier or group is no longer in the config: a mistake must lift no limit."""

    def size(name: str) -> tuple[float, ...]:
        numbers = choices[name].numbers
        a_day = (numbers.get(limit, math.inf) / days for limit, days in _DAYS.items())
        return min(a_day), *(numbers.get(limit, math.inf) for limit in NUMERIC_LIMITS)

    return min(choices, key=size)


def with_ban_of(other: User, user: User, now: float) -> User:
    """`user`, with the ban of `other` if that one lasts longer."""

    def end(one: User) -> float:
        return (one.banned_until or math.inf) if one.is_banned(now) else 0

    if end(other) <= end(user):
        return user
    return replace(user, banned=True, banned_until=other.banned_until, ban_reason=other.ban_reason)


def present_tier(user: User, now: float) -> str:
    passing = user.passing_tier
    return passing[0] if passing and not has_passed(passing[1], now) else user.tier


def live_boosts(user: User, now: float) -> dict[str, tuple[int, int]]:
    return {name: boost for name, boost in user.boosts.items() if not has_passed(boost[1], now)}


def access_end(identity: Identity, config: Config) -> int:
    """Returns when the member's access ends, unless the provider confirms them before then.

    It is 0 for a member who has left the provider's group.
    """
    provider = config.sign_in.get(identity.provider)
    trusted = provider.trust_seconds if provider else SignIn.trust_seconds
    return 0 if identity.left else identity.checked + math.ceil(trusted)


def refuse_if_banned(user: User, now: float) -> None:
    if user.is_banned(now):
        until = f" until {time_text(user.banned_until)}" if user.banned_until else ""
        reason = f": {user.ban_reason}" if user.ban_reason else "."
        raise ApiError(403, "account_suspended", f"This account is suspended{until}{reason}")


def refuse_if_lapsed(user: User, config: Config, now: float) -> None:
    if (identity := user.identity) and access_end(identity, config) <= now:
        message = "Your membership must be confirmed. Sign in at /member, and your keys work again."
        if identity.left:
            message = "You are no longer in the group that this server is for. If you are back in "
            message += "it, sign in at /member."
        raise ApiError(403, "access_ended", message)


def is_usable(key: Key, *, now: float) -> bool:
    return not key.revoked and not has_passed(key.expires, now)
