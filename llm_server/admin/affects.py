"""Whom each kind of operation affects. The rows of table.py name one of these."""

from llm_server.accounts.values import known_tier, parse_time
from llm_server.admin.operation import Impact, Parts
from llm_server.protocol.events import Json


def nobody(parts: Parts, arguments: Json) -> Impact:
    """No member in particular, as with an engine."""
    return Impact()


def everybody(parts: Parts, arguments: Json) -> Impact:
    """Any number of members, which only the operation itself finds. It ends no key."""
    return Impact(parts.accounts.user_ids())


def user(parts: Parts, arguments: Json) -> Impact:
    """The account of `user`, if there is one. It ends no key."""
    found = parts.users.find(arguments["user"])
    return Impact([found.joined_to or found.id] if found else [])


def users_access(parts: Parts, arguments: Json) -> Impact:
    return _ending_all_of(set(user(parts, arguments).accounts))


def joined_user(parts: Parts, arguments: Json) -> Impact:
    """A person brings their ban along."""
    is_banned = parts.users.existing(arguments["person"], as_joined=False).is_banned(parts.clock())
    return (users_access if is_banned else user)(parts, arguments)


def key_owner(parts: Parts, arguments: Json) -> Impact:
    """`key` is changed or replaced. With `expires`, that sets when it ends."""
    found = parts.keys.find(arguments["key"].strip())
    end = parse_time(arguments.get("expires"), "expires", now=parts.clock())
    others = parts.keys.descendants(found.id) if arguments.get("leaked") else []
    ended = {key.id for key in others} | ({found.id} if end else set())
    return Impact({key.user for key in (found, *others)}, lambda key: key.id in ended, end)


def key_access(parts: Parts, arguments: Json) -> Impact:
    found, others = parts.keys.find(arguments["key"].strip()), key_owner(parts, arguments)
    return Impact(others.accounts, lambda key: key.id == found.id or others.ends(key))


def invited_members(parts: Parts, arguments: Json) -> Impact:
    members = parts.invites.members(arguments["invite"]) if arguments.get("with_members") else []
    return _ending_all_of({member.id for member in members})


def newcomers(parts: Parts, arguments: Json) -> Impact:
    tier = known_tier(arguments.get("tier"), parts.config) or parts.config.default_tier
    count, seed = arguments.get("count", 1), parts.keys.seed
    if seed and parts.invites.made_before(seed, count):
        return Impact()
    return Impact(newcomers=count * arguments.get("uses", 1), newcomers_tier=tier)


def batch_owner(parts: Parts, arguments: Json) -> Impact:
    return Impact([parts.batches.find(arguments["batch"]).owner])


def _ending_all_of(accounts: set[str]) -> Impact:
    return Impact(accounts, lambda key: key.user in accounts)
