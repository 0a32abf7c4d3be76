"""Members whose tier or group is no longer in the config, and the operation that moves them."""

from collections import Counter
from dataclasses import replace

from llm_server.accounts.standing import is_usable
from llm_server.accounts.users import change_existing
from llm_server.accounts.values import Clock, known_group, known_tier
from llm_server.config.settings import Config
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts, Invite, User, has_passed


def orphans(accounts: Accounts, config: Config, now: float) -> dict[tuple[str, str], str]:
    """What to tell the operator about each such ("tier", NAME) or ("group", NAME)."""
    uses = Counter[tuple[str, str | None]]()
    for user in accounts.users():
        if user.tier_is_set or not user.front_end:  # else it follows the front end's key
            uses["tier", user.tier] += 1
        if user.passing_tier and not has_passed(user.passing_tier[1], now):
            uses["tier", user.passing_tier[0]] += 1
        uses["group", user.group] += 1
    uses.update(
        ("tier", key.people_tier) for key in accounts.list_keys() if is_usable(key, now=now)
    )
    for invite in _open_invites(accounts, now):
        uses.update([("tier", invite.tier), ("group", invite.group)])
    known = {"tier": config.tiers.keys(), "group": config.groups.keys()}
    return {
        (kind, name): (
            f"{count} members, front ends or open invites have the {kind} '{name}', which is not "
            "in the config. Keep it there until you have run "
            f"`llm-server users move --{kind} {name} --to NEW`"
        )
        for (kind, name), count in uses.items()
        if name and name not in known[kind]
    }


def move_all(
    accounts: Accounts,
    config: Config,
    clock: Clock,
    to: str,
    tier: str | None = None,
    group: str | None = None,
) -> Json:
    """Moves every member, front end's key and open invite from one tier or group to another."""
    if (tier is None) == (group is None):
        raise invalid("tier", "give either a tier or a group to move from")
    new = known_tier(to, config) if tier else None if to == "none" else known_group(to, config)

    def tier_now(name: str) -> str:
        return new if new and name == tier else name

    def moved(user: User) -> User:
        passing = user.passing_tier and (tier_now(user.passing_tier[0]), user.passing_tier[1])
        own_group = new if group and user.group == group else user.group
        return replace(user, tier=tier_now(user.tier), passing_tier=passing, group=own_group)

    users = [one for one in accounts.users() if moved(one) != one]
    users = [one for one in users if not accounts.is_passing(one.id)]
    for user in users:
        change_existing(accounts, user.id, moved)
    for key in [one for one in accounts.list_keys() if tier and one.people_tier == tier]:
        change_existing(accounts, key.user, lambda user: user, [replace(key, people_tier=new)])
    invites = [
        replace(one, tier=tier_now(one.tier), group=new if group else one.group)
        for one in _open_invites(accounts, clock())
        if (one.tier == tier if tier else one.group == group)
    ]
    accounts.write_invites(invites)
    return {"members": len(users), "invites": len(invites)}


def _open_invites(accounts: Accounts, now: float) -> list[Invite]:
    return [
        invite
        for invite, used in accounts.invites()
        if used < invite.uses and not invite.revoked and not has_passed(invite.expires, now)
    ]
