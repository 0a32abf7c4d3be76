"""The rows of the table of operations for users and their keys."""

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
from llm_server.accounts.deletion import delete_account
from llm_server.accounts.key_import import KeyImport
from llm_server.accounts.orphans import move_all
from llm_server.accounts.roles import ADMIN, MODERATOR, ROLES, VIEWER
from llm_server.admin import affects
from llm_server.admin.operation import Operation
from llm_server.config.settings import MIB
from llm_server.protocol.events import Json

_AUDITED_NAMES = 200

_USER = USER.needed()
_KEY = Argument("key", text(512, 1), required=True, metavar="KEY_OR_ID", secret=True)
_UNTIL = moment("until", "A duration (7d), or a date.", ["--for", "--until"])
_BOOST = limits("NAME=none ends a boost.", with_models=False).needed()
_LEAKED = flag("leaked", "Also end every key and sign-in that was made with it.")
_OFFSET = Argument("offset", number(0, 10**7), flags=[])
_FRONT_END = (
    flag(
        "front_end",
        "It names its people, and each gets limits and a turn of their own.",
        ["--front-end/--no-front-end"],
    ),
    Argument("people_tier", TIER.schema, "Their limits. Default: `default_tier`."),
)


def _imported(rows: list[Json]) -> Json:
    names = [f"{row['user']} ({row['tier']})" for row in rows[:_AUDITED_NAMES]]
    return {"users": len(rows), "names": names}


ACCOUNT_ROWS = (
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
        affects=affects.user,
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
        affects=affects.user,
        function=lambda parts: parts.users.set_group,
        arguments=[_USER, replace(GROUP, flags=[])],
    ),
    Operation(
        "users/boost",
        "Raise a user's limits for a time.",
        role=ADMIN,
        audit="boosted {user}",
        affects=affects.user,
        function=lambda parts: parts.users.boost,
        arguments=[_USER, replace(_BOOST, schema=_BOOST.schema | {"minProperties": 1}), _UNTIL],
    ),
    Operation(
        "users/unlink",
        "Part a user from their account at a sign-in provider. Their keys stay.",
        role=ADMIN,
        audit="unlinked the sign-in of {user}",
        affects=affects.user,
        function=lambda parts: parts.users.unlink,
        arguments=[_USER],
    ),
    Operation(
        "users/ban",
        "Refuse all of a user's keys.",
        role=MODERATOR,
        audit="banned {user}",
        affects=affects.users_access,
        function=lambda parts: parts.users.ban,
        arguments=[
            _USER,
            Argument("reason", text(500), "The user sees it."),
            _UNTIL.saying("Suspend for a duration (7d), or until a date."),
            flag("close_invite", "Also revoke the code that they joined with."),
        ],
    ),
    Operation(
        "users/unban",
        "End a ban or suspension.",
        role=MODERATOR,
        audit="lifted the ban of {user}",
        affects=affects.user,
        function=lambda parts: parts.users.unban,
        arguments=[_USER],
    ),
    Operation(
        "users/delete",
        "Delete a user with all that they own, and a front end with its people.",
        role=ADMIN,
        audit="deleted {user}",
        affects=affects.users_access,
        moves_files=True,
        function=lambda parts: partial(
            delete_account, parts.accounts, parts.belongings, parts.config
        ),
        arguments=[_USER],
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
        affects=affects.user,
        function=lambda parts: parts.users.rename,
        arguments=[_USER, Argument("name", USER.schema, required=True, metavar="NEW")],
        details=lambda _: {},
    ),
    Operation(
        "users/join",
        "Make one account of a front end's person and a member.",
        role=ADMIN,
        audit="joined {person} to {user}",
        affects=affects.joined_user,
        moves_files=True,
        function=lambda parts: parts.people.join,
        arguments=[Argument("person", USER.schema, required=True, metavar="FRONT_END/ID"), _USER],
    ),
    Operation(
        "users/move",
        "Move all members, front ends and open invites of a tier or a group to another.",
        role=ADMIN,
        audit="moved all members to {to}",
        affects=affects.everybody,
        function=lambda parts: partial(move_all, parts.accounts, parts.config, parts.clock),
        arguments=[
            TIER.saying("The one that they have."),
            GROUP.saying("The one that they are in."),
            Argument("to", TIER.schema, "For a group, it may be none.", True, ["--to"]),
        ],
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
        affects=affects.user,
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
        affects=affects.key_owner,
        function=lambda parts: parts.keys.update,
        arguments=[_KEY, LABEL, EXPIRES, KEY_LIMITS, *_FRONT_END],
    ),
    Operation(
        "keys/rotate",
        "Revoke a key, and print one that takes its place.",
        role=ADMIN,
        audit="replaced a key of {user} with {id}",
        affects=affects.key_owner,
        function=lambda parts: parts.keys.rotate,
        arguments=[
            _KEY,
            _LEAKED,
            flag("keep_sign_in", "With --leaked: keep its own user's sign-in."),
        ],
    ),
    Operation(
        "keys/revoke",
        "Revoke a key, at once.",
        role=ADMIN,
        audit="revoked the key {id} of {user}",
        affects=affects.key_access,
        function=lambda parts: parts.keys.revoke,
        arguments=[_KEY, _LEAKED],
    ),
    Operation(
        "keys/import",
        "Make a key for each row of a CSV, and print them; or take over the key in the row.",
        role=ADMIN,
        audit="imported {users} keys",
        affects=affects.everybody,
        function=lambda parts: KeyImport(parts.keys, parts.accounts, parts.config, parts.clock).run,
        arguments=[
            Argument("csv", text(4 * MIB), "The list, as text.", flags=[], secret=True),
            Argument("file", text(6 * MIB), "Or its file, in base64.", flags=[], secret=True),
            Argument("encoding", text(40), "If the file is not Unicode: such as windows-1252."),
            TIER.saying("For rows that name none."),
            flag("merge", "Rows with the name of a member, or of one another, are that person."),
            flag("exactly", "Also take over keys that were revoked or deleted here."),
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
)
