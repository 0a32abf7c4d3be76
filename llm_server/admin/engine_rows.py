"""The operations on engines and cards."""

from functools import partial

from llm_server.accounts.arguments import Argument, flag, moment, number, text
from llm_server.accounts.roles import ADMIN, VIEWER
from llm_server.admin import affects
from llm_server.admin.operation import Operation

_WHEN = "A time of day (08:00), a date and time, or a duration (2h), in the host's time zone."
_ENGINE = Argument("engine", text(64, 1), required=True)
_MESSAGE = Argument("message", text(500), "Users see it in their errors and on the front page.")
_GPU = Argument("gpu", number(0, 63), required=True, metavar="CARD")
_HOST = Argument("host", text(255, 1), "Needed only if several hosts have cards.")

ENGINE_ROWS = (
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
        affects=affects.nobody,
        function=lambda parts: partial(parts.engines.hold, "pause"),
        arguments=[_ENGINE, _MESSAGE],
    ),
    Operation(
        "engines/drain",
        "Take no new request for an engine, and finish the rest. `stop` also frees its card.",
        role=ADMIN,
        audit="drained the engine {engine}",
        affects=affects.nobody,
        function=lambda parts: partial(parts.engines.hold, "drain"),
        arguments=[_ENGINE, _MESSAGE],
    ),
    Operation(
        "engines/stop",
        "Drain a launched engine and end its process, which frees its card, until `resume`.",
        role=ADMIN,
        audit="stopped the engine {engine}",
        affects=affects.nobody,
        function=lambda parts: parts.engines.stop,
        arguments=[_ENGINE, _MESSAGE, moment("until", f"It then starts again. {_WHEN}")],
    ),
    Operation(
        "engines/resume",
        "End a pause, a drain or a stop.",
        role=ADMIN,
        audit="resumed the engine {engine}",
        affects=affects.nobody,
        function=lambda parts: partial(parts.engines.hold, None),
        arguments=[_ENGINE],
    ),
    Operation(
        "engines/restart",
        "Drain a launched engine, and start it with its present settings, or else its old ones.",
        role=ADMIN,
        audit="restarted the engine {engine}",
        affects=affects.nobody,
        function=lambda parts: parts.engines.restart,
        arguments=[_ENGINE],
    ),
    Operation(
        "gpus/list",
        "List each card, its memory, who holds it, and its loans.",
        role=VIEWER,
        audit=None,
        function=lambda parts: parts.gpus.listing,
    ),
    Operation(
        "gpus/lend",
        "Free a card for other work. Its models move to another card, or use their fallback.",
        role=ADMIN,
        audit="lent card {gpu}",
        affects=affects.nobody,
        function=lambda parts: parts.gpus.lend,
        arguments=[
            _GPU,
            moment("start", f"It is free by then. Default: now. {_WHEN}", flags=["--from"]),
            moment("until", "Default: until `gpus reclaim`."),
            flag("daily", "At these times on every day."),
            _MESSAGE,
            _HOST,
        ],
    ),
    Operation(
        "gpus/reclaim",
        "End all loans of a card, also those to come.",
        role=ADMIN,
        audit="reclaimed card {gpu}",
        affects=affects.nobody,
        function=lambda parts: parts.gpus.reclaim,
        arguments=[_GPU, _HOST],
    ),
)
