"""The roles that a key can have, and the rule that there is always an admin left. No I/O."""

import math
from collections.abc import Collection, Sequence

from llm_server.config.settings import Config
from llm_server.protocol.errors import ApiError
from llm_server.store.accounts import Key

# In rising order: each role may do everything that the roles before it may.
ROLES = VIEWER, MODERATOR, ADMIN = "viewer", "moderator", "admin"
SPARE_KEY_SECONDS = 7 * 86400


def forbidden(message: str) -> ApiError:
    return ApiError(403, "admin_key_required", message)


def require_role(role: str, least: str) -> None:
    if ROLES.index(role) < ROLES.index(least):
        raise forbidden(f"A {role} may not do this.")


def tiers_of_moderators(config: Config) -> list[str]:
    """Those that a moderator may invite to. They could redeem such an invite themselves."""
    tiers = config.tiers.items()
    return [name for name, tier in tiers if tier.moderators_invite or name == config.default_tier]


def keep_an_admin(
    admins: Sequence[Key], changed: Collection[Key], new_end: int | None, now: float
) -> None:
    """Refuses to end the `changed` keys, now or at `new_end`, if no other would take their place.

    A key that expires within SPARE_KEY_SECONDS is no way back in.
    """
    ends = [(key.expires or math.inf, key in changed) for key in admins]
    before = max((end for end, _ in ends), default=0)
    after = max(((new_end or 0) if is_changed else end for end, is_changed in ends), default=0)
    if after < (before if new_end else min(before, now + SPARE_KEY_SECONDS)):
        raise ApiError(
            409, "last_admin", "This would leave no admin. Make another admin key first."
        )
