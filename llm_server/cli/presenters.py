"""The commands that do more than to print their operation's result as a table."""

import base64
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import orjson

from llm_server.accounts.values import time_text
from llm_server.admin.operations import Admin
from llm_server.cli.common import load, perform, show
from llm_server.launch.redis.private import open_store
from llm_server.policy.validation import pick
from llm_server.protocol.events import Json
from llm_server.reports.tables import as_lines, as_table, json_pieces, table_pieces

_RECEIPT_COLUMNS = (
    *("time", "id", "model", "outcome", "queued_ms", "waited_for", "reading_ms", "writing_ms"),
    *("prompt_tokens", "cached_tokens", "completion_tokens", "charged_tokens", "engine", "person"),
)


@dataclass(frozen=True)
class Call:
    """One use of a command."""

    operation: str
    path: Path | None  # of the config file
    layout: str | None  # json or csv, if one was asked for
    arguments: Json

    def perform(self, **more: object) -> Any:
        return perform(self.path, self.operation, **self.arguments, **more)


Presenter = Callable[..., None]
PRESENTERS: dict[str, tuple[Presenter, list[click.Parameter]]] = {}


def presents(operation: str, *parameters: click.Parameter) -> Callable[[Presenter], Presenter]:
    """`parameters` are the command's own, beside the operation's arguments."""

    def register(presenter: Presenter) -> Presenter:
        PRESENTERS[operation] = presenter, list(parameters)
        return presenter

    return register


def own_flag(name: str, help: str) -> click.Option:
    return click.Option([name], is_flag=True, help=help)


def as_a_table(call: Call) -> None:
    show(call.perform(), call.layout)


def _as_text(call: Call, text_of: Callable[[Any], str]) -> None:
    if call.layout:
        as_a_table(call)
    else:
        click.echo(text_of(call.perform()))


@presents("keys/create")
@presents("keys/rotate")
def _new_key(call: Call) -> None:
    def text_of(made: Json) -> str:
        for what in made.get("ended", ()):
            click.echo(f"Ended {what}.", err=True)
        if "key" not in made:
            raise click.ClickException(made["notice"])
        return str(made["key"])

    _as_text(call, text_of)


@presents("keys/revoke")
def _revoke_key(call: Call) -> None:
    result = call.perform()
    for what in () if call.layout else result.pop("ended", ()):
        click.echo(f"Ended {what}.", err=True)
    show(result, call.layout)


@presents("keys/import", click.Argument(["source"], type=click.File("rb"), metavar="FILE"))
def _import_keys(call: Call, source: Any) -> None:
    show(call.perform(file=base64.b64encode(source.read()).decode()), call.layout or "csv")


@presents("users/show")
def _show_user(call: Call) -> None:
    _as_text(call, _profile)


def _profile(found: Json) -> str:
    limits = [
        {"limit": name, "value": value}
        | {
            key: found["remaining"].get(name, {}).get(key)
            for key in ("remaining", "resets_in_seconds")
        }
        | {"boosted_until": found["boosts"].get(name, {}).get("until")}
        for name, value in found["limits"].items()
    ]
    recent = list(map(_receipt_row, found["recent"][:20]))
    facts = {name: one for name, one in found.items() if isinstance(one, str | int)}
    tables = {
        "In short": [{"": line} for line in found["summary"]],
        "Limits": limits,
        "Keys": found["keys"],
        "The last days": found["days"][-7:],
        "The last requests": recent,
    }
    sections = (f"{title}:\n{as_table(rows).lstrip()}" for title, rows in tables.items())
    return "\n\n".join([as_lines(facts), *sections])


@presents("users/group", click.Argument(["group"]))
def _set_group(call: Call, group: str) -> None:
    show(call.perform(group=None if group == "none" else group), call.layout)


@presents("users/boost")
def _boost(call: Call) -> None:
    show(pick(call.perform(), "user", "tier", "boosts"), call.layout)


@presents("users/delete", own_flag("--yes", "Do not ask."))
def _delete_user(call: Call, yes: bool) -> None:
    if not yes:
        people = perform(call.path, "users/show", **call.arguments)["people"]
        question = "Delete this user with their keys, files, batches, kept responses and usage"
        more = f", and the {people} people behind them with all of theirs" * bool(people)
        click.confirm(f"{question}{more}?", abort=True)
    as_a_table(call)


@presents("users/join", own_flag("--yes", "Do not ask."))
def _join(call: Call, yes: bool) -> None:
    person, user = call.arguments["person"], call.arguments["user"]
    if not yes and sys.stdin.isatty():
        status = perform(call.path, "users/show", user=person)["status"]
        ban = f" {person} is {status}, so {user} will be too." * (status in ("banned", "suspended"))
        click.confirm(f"The files and usage of {person} become {user}'s.{ban} Go on?", abort=True)
    as_a_table(call)


@presents("groups/list")
def _groups(call: Call) -> None:
    rows = call.perform()
    flat = [
        {"group": row["group"], "members": row["members"], "budget": name, **left}
        for row in rows
        for name, left in row["remaining"].items()
    ]
    show(rows if call.layout == "json" else flat, call.layout)


@presents("invites/create")
def _new_invites(call: Call) -> None:
    _as_text(call, lambda made: "\n".join(invite["code"] for invite in made))


@presents("invites/list", own_flag("--batches", "By batch, with who joined."))
def _invites(call: Call, batches: bool) -> None:
    show(perform(call.path, "invites/batches") if batches else call.perform(), call.layout)


@presents("usage")
def _usage(call: Call) -> None:
    with open_store(config := load(call.path)) as store:
        rows = Admin(store, config).start("usage", call.arguments, "")
    for notice in rows.notices:
        click.echo(f"Note: {notice}", err=True)
    if not call.layout:
        click.echo(f"From {rows.period[0]} to {rows.period[1]}, in UTC:", err=True)
    as_text = rows.as_csv() if call.layout == "csv" else table_pieces(rows)
    for piece in json_pieces(rows, orjson.OPT_INDENT_2) if call.layout == "json" else as_text:
        click.echo(piece, nl=False)
    click.echo(nl=call.layout != "csv")


@presents("queue", own_flag("--by-user", "Count each user's requests."))
def _queue(call: Call, by_user: bool) -> None:
    show(perform(call.path, "queue/users") if by_user else call.perform(), call.layout)


@presents("requests/show")
def _request(call: Call) -> None:
    _as_text(call, as_lines)


@presents("audit")
def _audit(call: Call) -> None:
    columns = "time", "by", "action", "text"
    _as_text(call, lambda rows: as_table([pick(row, *columns) for row in rows]))


@presents("users/receipts")
def _receipts(call: Call) -> None:
    _as_text(call, lambda rows: as_table(list(map(_receipt_row, rows))))


def _receipt_row(receipt: Json) -> Json:
    row = {name: receipt.get(name) for name in _RECEIPT_COLUMNS}
    return row | {"time": time_text(receipt["time"])}


@presents("history")
def _history(call: Call) -> None:
    def text_of(rows: list[Json]) -> str:
        parts = [as_table(list(map(_hour_row, rows)))]
        for row in rows if call.arguments["hour"] is not None else ():
            details = as_lines(pick(row, "wait_seconds", "gpu_seconds", "refusals"))
            parts += [f"{row['model']}: {row['summary']}", details, as_table(row["users"])]
        return "\n\n".join(filter(None, parts))

    _as_text(call, text_of)


def _hour_row(row: Json) -> Json:
    def part_of_prompts(name: str) -> str:
        return f"{row[name] / row['prompt_tokens']:.0%}" if row["prompt_tokens"] else ""

    return {
        "hour_utc": row["time"][:16].replace("T", " "),
        "model": row["model"] or "(none)",
        "requests": row["requests"] + row["idle_requests"],
        "refused": sum(row["refusals"].values()),
        "first_s": row["first_token_seconds"],
        "p95_s": row["first_token_p95_seconds"],
        "tokens/s": row["tokens_per_second"],
        "waited_for": next(iter(row["wait_seconds"]), ""),
        "gpu_hits": part_of_prompts("cached_on_gpu_tokens"),
        "ram_hits": part_of_prompts("cached_in_ram_tokens"),
        "reread": part_of_prompts("reread_tokens"),
        "gpu_min": round(sum(row["gpu_seconds"].values()) / 60, 1),
        "heaviest": row["users"][0]["user"] if row["users"] else "",
    }


@presents("capacity")
def _capacity(call: Call) -> None:
    def text_of(rows: list[Json]) -> str:
        paragraphs = (textwrap.fill(row["text"], 100) for row in rows)
        return "\n\n".join(paragraphs) or "No request was served in that time."

    _as_text(call, text_of)
