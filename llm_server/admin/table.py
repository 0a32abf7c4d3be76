"""Every admin operation. The API, the commands, the role check and the audit trail all read this.

To add an operation, add its row, here, in account_rows.py or in engine_rows.py.
It gets a route and a command, and its result is printed as a table unless cli/presenters.py has
another way.
"""

from functools import partial

from llm_server.accounts.arguments import (
    EXPIRES,
    GROUP,
    LABEL,
    TIER,
    USER,
    Argument,
    flag,
    moment,
    number,
    one_of,
    text,
)
from llm_server.accounts.roles import ADMIN, MODERATOR, VIEWER
from llm_server.admin import affects
from llm_server.admin.account_rows import ACCOUNT_ROWS
from llm_server.admin.engine_rows import ENGINE_ROWS
from llm_server.admin.operation import Operation
from llm_server.reports.audit import OTHER_SENTENCES
from llm_server.reports.overview import overview
from llm_server.reports.usage import COLUMNS

_USER = USER.needed()
_INVITE = Argument("invite", text(512, 1), required=True, metavar="CODE_ID_OR_LABEL", secret=True)
_OFFSET = Argument("offset", number(0, 10**7), flags=[])


_ROWS = (
    *ACCOUNT_ROWS,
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
        affects=affects.newcomers,
        function=lambda parts: partial(parts.invites.create, seed=parts.keys.seed),
        arguments=[
            Argument("count", number(1, 10_000), "Default: 1."),
            Argument("uses", number(1, 10**6), "Of each code. Default: 1."),
            TIER,
            EXPIRES,
            LABEL,
            GROUP.saying("Whoever joins is put in it."),
            moment("keys_expire", "A date, or a duration from joining (90d)."),
        ],
        details=lambda made: {"batch": made[0]["batch"]},
    ),
    Operation(
        "invites/revoke",
        "Revoke an invite, a batch, or all that have a label.",
        role=MODERATOR,
        audit="revoked invites",
        affects=affects.invited_members,
        function=lambda parts: parts.invites.revoke,
        arguments=[
            _INVITE,
            flag("with_members", "Also revoke the keys of all who joined with it."),
        ],
    ),
    Operation(
        "redeem",
        "Make an account and its first key, with an invite.",
        role=ADMIN,
        audit="joined as {user}, with an invite",
        affects=affects.nobody,
        function=lambda parts: parts.invites.redeem,
        arguments=[_INVITE, _USER],
        command=None,
    ),
    *ENGINE_ROWS,
    # Batches
    Operation(
        "batches/list",
        "List the batches on this host, the unfinished ones first.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.batches.listing,
        arguments=[
            Argument("limit", number(1, 10_000), "Default: 100."),
            Argument("offset", number(0, 10**7), "Skip so many."),
            Argument("search", text(128), "Part of a member's name, or of a batch's id."),
            flag("unfinished", "Only those that are not over."),
        ],
    ),
    Operation(
        "batches/cancel",
        "Cancel a batch. Its owner keeps what has been answered.",
        role=MODERATOR,
        audit="cancelled the batch {batch} of {user}",
        affects=affects.batch_owner,
        function=lambda parts: parts.batches.cancel,
        arguments=[Argument("batch", text(64, 1), required=True, metavar="ID")],
    ),
    Operation(
        "batches/move_here",
        "Have this host serve files and batches from now on.",
        role=ADMIN,
        audit="moved the batches to another host",
        affects=affects.nobody,
        function=lambda parts: parts.keeper.move_here,
        command="batches/move-here",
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
        "history",
        "Show what members got and why they waited, by hour and model, in UTC.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.history.rows,
        arguments=[
            Argument("days", number(1, 90), "Up to now. Default: 1."),
            Argument("day", text(32), "Such as 2030-01-15, or yesterday."),
            Argument("hour", number(0, 23), "Of that day. It also shows who and why."),
            Argument("model", text(512)),
        ],
    ),
    Operation(
        "capacity",
        "Say what has been short lately, and what would help.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.capacity.rows,
        arguments=[Argument("days", number(1, 90), "Up to now. Default: 7.")],
    ),
    Operation(
        "users/receipts",
        "List a member's requests of the last two days, the newest first.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.profiles.receipts_of,
        arguments=[
            _USER,
            Argument("limit", number(1, 20_000), "Default: 50."),
            Argument("offset", number(0, 10**6), "Skip so many."),
        ],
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
