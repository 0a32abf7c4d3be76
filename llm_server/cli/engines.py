"""The commands for engines and cards."""

import re
import time
from contextlib import suppress
from pathlib import Path

import click

from llm_server.cli.common import listing_options, perform, show
from llm_server.cli.presenters import Call, own_flag, presents
from llm_server.config.problems import ConfigError
from llm_server.config.source import ConfigSource
from llm_server.diagnostics.gpu_plan import preview
from llm_server.gpus.gpu import in_gib
from llm_server.launch.children import LaunchError
from llm_server.launch.redis.private import make_data_dir
from llm_server.policy.validation import pick
from llm_server.protocol.errors import shorten
from llm_server.protocol.events import Json
from llm_server.reports.tables import as_lines, as_table

_REMARKS = (
    "run_by",
    "message",
    "until",
    "swap_group",
    "pending",
    "short_of_memory",
    "last_failure",
)
_NO_CARDS = "NVIDIA's driver tells of no card. List them in the config: `gpus: [48GiB, 48GiB]`."


@presents("engines/list")
@presents("engines/pause")
@presents("engines/resume")
def _engines(call: Call) -> None:
    _show_engines(call.perform(), call.layout)


def _show_engines(rows: list[Json], layout: str | None) -> None:
    """The table fits a terminal. Longer remarks go below it, and --json has all."""
    if layout:
        show(rows, layout)
        return
    table = [
        pick(row, "engine", "status")
        | {
            "model": shorten(", ".join(row["models"]), 28),
            "slots": f"{row['running']}/{row['slots']}",
            "cache": f"{row['kv_tokens_used'] / row['kv_tokens']:.0%}" if row["kv_tokens"] else "",
        }
        | pick(row, "waiting", "pacer")
        | {"ram": re.split("[,:]", row["ram_cache"])[0]}
        for row in rows
    ]
    click.echo(as_table(table))
    for row in rows:
        remarks = {name: row.get(name) for name in _REMARKS}
        if row["ram_cache"] not in ("on", "off"):
            remarks["ram_cache"] = row["ram_cache"]
        if any(remarks.values()):
            click.echo(f"\n{as_lines({'engine': row['engine']} | remarks)}")


def _look_again(call: Call) -> list[Json]:
    time.sleep(0.5)
    rows = perform(call.path, "engines/list")
    return [row for row in rows if row["engine"] == call.arguments["engine"]]


@presents("engines/drain", own_flag("--wait", "Return only when it is empty."))
def _drain(call: Call, wait: bool) -> None:
    rows = call.perform()
    while wait and any(row["status"] == "draining" for row in rows):
        rows = _look_again(call)
    _show_engines(rows, call.layout)
    if any(row["launched"] for row in rows):
        stop = f"llm-server engines stop {call.arguments['engine']}"
        click.echo(f"Note: it keeps its GPU memory. `{stop}` frees that.", err=True)


@presents("engines/stop", own_flag("--wait", "Return only when its process has ended."))
def _stop(call: Call, wait: bool) -> None:
    rows = call.perform()
    while wait and any(row["status"] == "stopping" for row in rows):
        rows = _look_again(call)
    _show_engines(rows, call.layout)
    if not rows:
        click.echo("Note: `serve` is not running, and will not start this engine.", err=True)


@presents("engines/restart", own_flag("--no-wait", "Return at once."))
def _restart(call: Call, no_wait: bool) -> None:
    rows, said = call.perform(), ""
    while not no_wait and any(row["restarting"] and row["workers"] for row in rows):
        now = ", ".join(f"{', '.join(row['models'])} is {row['status']}" for row in rows)
        if now != said:
            click.echo(said := now, err=True)
        if not (rows := _look_again(call)):
            raise click.ClickException(f"The engine '{call.arguments['engine']}' is gone.")
    failures = [row.pop("last_failure") for row in rows]
    _show_engines(rows, call.layout)
    if not no_wait and (any(failures) or not any(row["workers"] for row in rows)):
        advice = "Correct or undo the edit, since the next start of `serve` will use it."
        cause = max(failures) or "Its host stopped."
        raise click.ClickException(f"The restart failed.\n{cause}\n{advice}")
    if any(row["status"] == "asleep" for row in rows):
        click.echo("Note: it is asleep. Send it a request to see that it starts.", err=True)


@presents("gpus/list")
@presents("gpus/lend")
@presents("gpus/reclaim")
def _gpus(call: Call) -> None:
    rows = call.perform()
    if call.layout:
        show(rows, call.layout)
        return
    if not rows:
        raise click.ClickException(_NO_CARDS)
    has_hosts = len({row["host"] for row in rows}) > 1
    table = [
        pick(row, *(["host"] if has_hosts else []), "gpu", "name")
        | {
            "memory": in_gib(row["memory"]),
            "free": "unknown" if row["free"] is None else in_gib(row["free"]),
            "engines": ", ".join(f"{name} {in_gib(size)}" for name, size in row["engines"].items()),
            "others": ", ".join(row["others"]),
        }
        for row in rows
    ]
    click.echo(as_table(table))
    for row in rows:
        for loan in row["loans"]:
            host = f" of {row['host']}" if has_hosts else ""
            click.echo(f"Card {row['gpu']}{host} is lent {loan['text']}.")


@click.command()
@listing_options
def plan(path: Path | None, layout: str | None) -> None:
    """Show where each engine would run. It starts nothing, and downloads no weights."""
    if path is None:
        raise ConfigError("There is no config file to plan from; give --config.")
    config = ConfigSource(path).load()
    with suppress(LaunchError):  # sizes are remembered there, for `config check`
        make_data_dir(config)
    found = preview(config, offline=False)
    if not found.has_cards:
        raise click.ClickException(" ".join([*found.errors, _NO_CARDS]))
    if layout:
        show(found.rows, layout)
    else:
        click.echo(as_table(list(map(_plan_row, found.rows))))
        click.echo("`agents` is how many conversations of 100,000 tokens fit in its GPU cache.")
    for note in found.notes:
        click.echo(f"Note: {note}", err=True)
    if found.errors:
        raise click.ClickException("\n".join(found.errors))


def _plan_row(row: Json) -> Json:
    return {
        "engine": row["engine"],
        "gpus": ",".join(map(str, row["gpus"])),
        "memory": in_gib(row["memory"]),
        "kv_tokens": row["kv_tokens"] and f"{row['kv_tokens']:,}",
        "context": row["context"] and f"{row['context']:,}",
        **{name: row[name] for name in ("agents", "starts", "size")},
    }
