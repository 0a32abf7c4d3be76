"""What tiers, groups and keys may limit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property


@dataclass(frozen=True)
class Limits:
    """What a tier sets for a user, and what a key may tighten. None is no limit."""

    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    tokens_per_day: int | None = None
    concurrent: int | None = None
    queued: int | None = None
    max_output_tokens: int | None = None
    max_prompt_tokens: int | None = None
    networks_per_day: int | None = None
    models: Sequence[str] | None = None
    idle_tokens_per_day: int | None = field(default=None, kw_only=True)
    tokens_per_week: int | None = field(default=None, kw_only=True)
    tokens_per_month: int | None = field(default=None, kw_only=True)
    audio_seconds_per_day: int | None = field(default=None, kw_only=True)
    requests_per_day: int | None = field(default=None, kw_only=True)
    borrowed_engines: bool = field(default=True, kw_only=True)  # those that members run
    per_model: Mapping[str, "Limits"] = field(default_factory=dict, kw_only=True)

    def allows(self, names: Sequence[str]) -> bool:
        return self.models is None or any(
            fnmatchcase(name, pattern) for pattern in self.models for name in names
        )

    @cached_property
    def numbers(self) -> dict[str, int]:
        """The numeric limits that are set."""
        values = {name: getattr(self, name) for name in NUMERIC_LIMITS}
        return {name: value for name, value in values.items() if value is not None}


_NOT_NUMBERS = ("models", "borrowed_engines", "per_model")
NUMERIC_LIMITS = tuple(name for name in Limits.__dataclass_fields__ if name not in _NOT_NUMBERS)
_QUOTA_DAYS = {"tokens_per_day": 1, "tokens_per_week": 7, "tokens_per_month": 30}


@dataclass(frozen=True)
class Tier(Limits):
    """A class of users: their limits, and their share of a busy engine."""

    borrowed_engines: bool = field(default=False, kw_only=True)
    weight: float = 1
    over_quota: str = "reject"
    may_swap: bool = True
    hidden: bool = False
    moderators_invite: bool = False
    max_keys: int = 5  # up to which a member can make their own
    grammar_factor: float = 1  # raises the bound on how slow a schema may be to enforce

    @cached_property
    def numbers(self) -> dict[str, int]:
        numbers = dict(super().numbers)
        # Else asking for the idle lane would be a way around the quota.
        daily = [numbers[name] // days for name, days in _QUOTA_DAYS.items() if name in numbers]
        if daily and self.over_quota != "idle":
            numbers.setdefault("idle_tokens_per_day", min(daily))
        return numbers


DEFAULT_TIER = Tier(
    requests_per_minute=60,
    tokens_per_minute=200_000,
    tokens_per_day=5_000_000,
    concurrent=4,
    queued=16,
    max_output_tokens=8192,
)
