"""Every admin operation. The API, the commands, the role check and the audit trail all read this.

To add an operation, add its row. It gets a route and a command, and its result is printed as a
table unless cli/presenters.py has another way.
"""

from dataclasses import replace
from functools import partial

from llm_server.accounts.arguments import (
    EXPIRES,
    GROUP,
    KEY_LIMITS,
    LABEL,
    TIER,
    USER,
    Argument,
    flag,
    limits,
    moment,
    number,
    one_of,
    text,
)
from llm_server.accounts.key_import import import_keys
from llm_server.accounts.roles import ADMIN, MODERATOR, ROLES, VIEWER
from llm_server.admin.operation import Affects, Operation, Parts
from llm_server.config.settings import MIB
from llm_server.protocol.events import Json
from llm_server.reports.audit import OTHER_SENTENCES
from llm_server.reports.overview import overview
from llm_server.reports.usage import COLUMNS

_AUDITED_NAMES = 200

_USER = USER.needed()
_KEY = Argument("key", text(512, 1), required=True, metavar="KEY_OR_ID", secret=True)
_INVITE = Argument("invite", text(512, 1), required=True, metavar="CODE_ID_OR_LABEL", secret=True)
_ENGINE = Argument("engine", text(64, 1), required=True)
_MESSAGE = Argument("message", text(500), "Users see it in their errors and on the front page.")
_UNTIL = moment("until", "A duration (7d), or a date.", ["--for", "--until"])
_BOOST = limits("NAME=none ends a boost.", with_models=False).needed()
_OFFSET = Argument("offset", number(0, 10**7), flags=[])
_FRONT_END = (
    flag(
        "front_end",
        "It names its people, and each gets limits and a turn of their own.",
        ["--front-end/--no-front-end"],
    ),
    Argument("people_tier", TIER.schema, "Their limits. Default: `default_tier`."),
)


def _import_keys(parts: Parts, csv: str, tier: str | None = None) -> list[Json]:
    return import_keys(parts.keys, parts.accounts, parts.config, csv, tier, now=parts.clock())


def _imported(rows: list[Json]) -> Json:
    names = [f"{row['user']} ({row['tier']})" for row in rows[:_AUDITED_NAMES]]
    return {"users": len(rows), "names": names}


_ROWS = (
    # Users
    Operation(
        "users/list",
        "List users.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.users.listing,
        arguments=[
            Argument("search", text(128), "Part of a name."),
            TIER,
            GROUP,
            Argument("status", one_of("active", "banned", "left", "unconfirmed")),
            Argument("role", one_of(*ROLES, "front_end", "person")),
            Argument("limit", number(1, 10**7), flags=[]),
            _OFFSET,
        ],
    ),
    Operation(
        "users/show",
        "Show one member: identity, keys, limits, usage and recent requests.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.profiles.member,
        arguments=[_USER],
    ),
    Operation(
        "users/tier",
        "Move a user to a tier.",
        role=ADMIN,
        audit="moved {user} to the tier {tier}",
        function=lambda parts: parts.users.set_tier,
        arguments=[
            _USER,
            TIER.needed(),
            _UNTIL.saying("Only for a duration (7d), or until a date."),
        ],
    ),
    Operation(
        "users/group",
        "Put a user in a group that shares a budget. The group `none` takes them out.",
        role=ADMIN,
        audit="put {user} in the group {group}",
        function=lambda parts: parts.users.set_group,
        arguments=[_USER, replace(GROUP, flags=[])],
    ),
    Operation(
        "users/boost",
        "Raise a user's limits for a time.",
        role=ADMIN,
        audit="boosted {user}",
        function=lambda parts: parts.users.boost,
        arguments=[_USER, replace(_BOOST, schema=_BOOST.schema | {"minProperties": 1}), _UNTIL],
    ),
    Operation(
        "users/unlink",
        "Part a user from their account at a sign-in provider. Their keys stay.",
        role=ADMIN,
        audit="unlinked the sign-in of {user}",
        function=lambda parts: parts.users.unlink,
        arguments=[_USER],
    ),
    Operation(
        "users/ban",
        "Refuse all of a user's keys.",
        role=MODERATOR,
        audit="banned {user}",
        function=lambda parts: parts.users.ban,
        arguments=[
            _USER,
            Argument("reason", text(500), "The user sees it."),
            _UNTIL.saying("Suspend for a duration (7d), or until a date."),
            flag("close_invite", "Also revoke the code that they joined with."),
        ],
        affects=Affects.USERS_ACCESS,
    ),
    Operation(
        "users/unban",
        "End a ban or suspension.",
        role=MODERATOR,
        audit="lifted the ban of {user}",
        function=lambda parts: parts.users.unban,
        arguments=[_USER],
        affects=Affects.USER,
    ),
    Operation(
        "users/delete",
        "Delete a user with their keys, usage and receipts.",
        role=ADMIN,
        audit="deleted {user}",
        function=lambda parts: parts.users.delete,
        arguments=[_USER],
        affects=Affects.USERS_ACCESS,
    ),
    Operation(
        "groups/list",
        "Show what is left of each group's budgets.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.profiles.groups,
        command="groups",
    ),
    Operation(
        "users/rename",
        "Give a user another name.",
        role=ADMIN,
        audit="renamed {user} to {name}",
        function=lambda parts: parts.users.rename,
        arguments=[_USER, Argument("name", USER.schema, required=True, metavar="NEW")],
        details=lambda _: {},
    ),
    Operation(
        "users/join",
        "Make one account of a front end's person and a member.",
        role=ADMIN,
        audit="joined {person} to {user}",
        function=lambda parts: parts.people.join,
        arguments=[Argument("person", USER.schema, required=True, metavar="FRONT_END/ID"), _USER],
    ),
    # Keys
    Operation(
        "keys/list",
        "List keys, by id.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.keys.listing,
        arguments=[USER],
    ),
    Operation(
        "keys/shared",
        "List keys that were used from many networks on one of the last 7 days.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.keys.shared,
        arguments=[Argument("networks", number(1, 1000), "At least this many. Default: 3.")],
    ),
    Operation(
        "keys/create",
        "Print a new key. It is shown only once.",
        role=ADMIN,
        audit="made the key {id} for {user}",
        function=lambda parts: parts.keys.create,
        arguments=[
            replace(_USER, flags=["--user"], help="Is made if new."),
            TIER.saying("The user's tier, from now on."),
            LABEL,
            EXPIRES,
            KEY_LIMITS,
            Argument("role", one_of(*ROLES)),
            flag("admin", "The same as --role admin."),
            *_FRONT_END,
            Argument("only", one_of("new_user", "existing_user"), flags=[]),
        ],
    ),
    Operation(
        "keys/update",
        "Change a key's label, expiry or limits. NAME=none lifts a limit.",
        role=ADMIN,
        audit="changed the key {id} of {user}",
        function=lambda parts: parts.keys.update,
        arguments=[_KEY, LABEL, EXPIRES, KEY_LIMITS, *_FRONT_END],
        affects=Affects.KEYS_EXPIRY,
    ),
    Operation(
        "keys/rotate",
        "Revoke a key, and print one that takes its place.",
        role=ADMIN,
        audit="replaced a key of {user} with {id}",
        function=lambda parts: parts.keys.rotate,
        arguments=[_KEY, flag("leaked", "Also end every key and sign-in that was made with it.")],
    ),
    Operation(
        "keys/revoke",
        "Revoke a key, at once.",
        role=ADMIN,
        audit="revoked the key {id} of {user}",
        function=lambda parts: parts.keys.revoke,
        arguments=[_KEY],
        affects=Affects.KEY,
    ),
    Operation(
        "keys/import",
        "Make a key for each row of a CSV, and print them; or take over the key in the row.",
        role=ADMIN,
        audit="imported {users} keys",
        function=lambda parts: partial(_import_keys, parts),
        arguments=[
            Argument("csv", text(4 * MIB), required=True, flags=[], secret=True),
            TIER.saying("For rows that name none."),
        ],
        details=_imported,
    ),
    Operation(
        "keys/made_with",
        "List what `rotate --leaked` would end.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.keys.made_with,
        arguments=[_KEY],
        command="keys/made-with",
    ),
    # Invites
    Operation(
        "invites/list",
        "List invites, by id.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.invites.listing,
    ),
    Operation(
        "invites/batches",
        "List the invites that were made together, with who joined.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.invites.batches,
        command=None,
    ),
    Operation(
        "invites/create",
        "Print new codes, one a line. They are shown only once.",
        role=MODERATOR,
        audit="made invites",
        function=lambda parts: partial(parts.invites.create, seed=parts.seed),
        arguments=[
            Argument("count", number(1, 10_000), "Default: 1."),
            Argument("uses", number(1, 10**6), "Of each code. Default: 1."),
            TIER,
            EXPIRES,
            LABEL,
            GROUP.saying("Whoever joins is put in it."),
            moment("keys_expire", "A date, or a duration from joining (90d)."),
        ],
        affects=Affects.NEWCOMERS,
        details=lambda made: {"batch": made[0]["batch"]},
    ),
    Operation(
        "invites/revoke",
        "Revoke an invite, a batch, or all that have a label.",
        role=MODERATOR,
        audit="revoked invites",
        function=lambda parts: parts.invites.revoke,
        arguments=[
            _INVITE,
            flag("with_members", "Also revoke the keys of all who joined with it."),
        ],
        affects=Affects.MEMBERS_ACCESS,
    ),
    Operation(
        "redeem",
        "Make an account and its first key, with an invite.",
        role=ADMIN,
        audit="joined as {user}, with an invite",
        function=lambda parts: parts.invites.redeem,
        arguments=[_INVITE, _USER],
        command=None,
    ),
    # Engines
    Operation(
        "engines/list",
        "List the engines that workers have published.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.engines.listing,
    ),
    Operation(
        "engines/pause",
        "Start nothing more on an engine. Waiting requests keep their place.",
        role=ADMIN,
        audit="paused the engine {engine}",
        function=lambda parts: partial(parts.engines.hold, "pause"),
        arguments=[_ENGINE, _MESSAGE],
    ),
    Operation(
        "engines/drain",
        "Take no new request for an engine, and finish those that were taken.",
        role=ADMIN,
        audit="drained the engine {engine}",
        function=lambda parts: partial(parts.engines.hold, "drain"),
        arguments=[_ENGINE, _MESSAGE],
    ),
    Operation(
        "engines/resume",
        "End a pause or a drain.",
        role=ADMIN,
        audit="resumed the engine {engine}",
        function=lambda parts: partial(parts.engines.hold, None),
        arguments=[_ENGINE],
    ),
    Operation(
        "engines/restart",
        "Drain a launched engine, and start it with its present settings, or else its old ones.",
        role=ADMIN,
        audit="restarted the engine {engine}",
        function=lambda parts: parts.engines.restart,
        arguments=[_ENGINE],
    ),
    # Batches
    Operation(
        "batches/list",
        "List the batches on this host, the unfinished ones first.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.batches.listing,
        arguments=[Argument("limit", number(1, 10_000), "Default: 100.")],
    ),
    Operation(
        "batches/cancel",
        "Cancel a batch. Its owner keeps what has been answered.",
        role=MODERATOR,
        audit="cancelled the batch {batch} of {user}",
        function=lambda parts: parts.batches.cancel,
        arguments=[Argument("batch", text(64, 1), required=True, metavar="ID")],
    ),
    # Reports
    Operation(
        "usage",
        "Show requests and tokens.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.usage.rows,
        arguments=[
            Argument("days", number(1, 36500), "Up to today. Default: 30."),
            Argument("month", text(32), "Such as 2030-01."),
            Argument("first_day", text(32), "Such as 2030-01-15.", flags=["--from"]),
            Argument("last_day", text(32), "Default: today.", flags=["--to"]),
            USER,
            Argument(
                "by",
                {"type": "array", "maxItems": len(COLUMNS), "items": one_of(*COLUMNS)},
                f"Any of {', '.join(COLUMNS)}. Default: day,user,model.",
            ),
        ],
        streams=True,
    ),
    Operation(
        "requests/show",
        "Find a request by its id, or its reply's: whose it was, and how it went.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.profiles.request,
        arguments=[Argument("request", text(256, 1), required=True, metavar="ID")],
        command="request",
    ),
    Operation(
        "queue",
        "Show the running and waiting requests.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.queue.by_request,
    ),
    Operation(
        "queue/users",
        "Count the running and waiting requests of each user.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.queue.by_user,
        command=None,
    ),
    Operation(
        "overview",
        "Show load, waits and refusals over the last hours.",
        role=VIEWER,
        audit=None,
        function=lambda parts: partial(overview, parts.ledger, parts.accounts, now=parts.clock()),
        arguments=[Argument("hours", number(1, 24))],
        command=None,
    ),
    Operation(
        "audit",
        "Show the latest admin actions.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.audit.listing,
        arguments=[
            Argument("limit", number(1, 10_000), "Default: 100."),
            _OFFSET,
            Argument("search", text(128), "Part of an entry."),
        ],
    ),
)

OPERATIONS = {row.name: row for row in _ROWS}
SENTENCES = OTHER_SENTENCES | {row.name: row.audit for row in _ROWS if row.audit}
