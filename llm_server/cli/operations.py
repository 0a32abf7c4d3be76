"""Makes a command of each row in the table of admin operations."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from llm_server.accounts.arguments import Argument
from llm_server.admin.operation import Operation
from llm_server.admin.table import OPERATIONS
from llm_server.cli import engines
from llm_server.cli.common import listing_options
from llm_server.cli.presenters import PRESENTERS, Call, as_a_table
from llm_server.config.reader import parse_number
from llm_server.protocol.events import Json

_GROUPS = {
    "keys": "Make, list, change and revoke keys.",
    "users": "List, show, move, boost, ban and delete users.",
    "invites": "Codes with which people make their own key.",
    "batches": "List and cancel members' batches.",
    "engines": "List, pause, drain, stop, resume and restart engines.",
    "gpus": "List the cards, plan which engine runs where, and lend a card.",
}


def operation_commands() -> list[click.Command]:
    top = click.Group(commands=[click.Group(name, help=text) for name, text in _GROUPS.items()])
    for operation in OPERATIONS.values():
        if operation.command is not None:
            group, _, name = (operation.command or operation.name).rpartition("/")
            parent = top.commands[group] if group else top
            assert isinstance(parent, click.Group)
            parent.add_command(_command(name, operation))
    gpus = top.commands["gpus"]
    assert isinstance(gpus, click.Group)
    gpus.add_command(engines.plan)
    return list(top.commands.values())


def _command(name: str, operation: Operation) -> click.Command:
    presenter, own_parameters = PRESENTERS.get(operation.name, (as_a_table, []))

    def run(path: Path | None, layout: str | None, **given: Any) -> None:
        own = {one.name: given.pop(one.name) for one in own_parameters if one.name in given}
        presenter(Call(operation.name, path, layout, given), **own)

    parameters = [_parameter(one) for one in operation.arguments if one.flags != []]
    parameters += own_parameters
    return click.command(name, help=operation.summary, params=parameters)(listing_options(run))


def _parameter(argument: Argument) -> click.Parameter:
    schema, name = argument.schema, argument.name
    if argument.required and not argument.flags:
        kind = int if schema.get("type") == "integer" else str
        return click.Argument([name], metavar=argument.metavar, type=kind)
    flags = argument.flags or [f"--{name.replace('_', '-')}"]
    option = partial(click.Option, [*flags, name], help=argument.help, metavar=argument.metavar)
    if "enum" in schema:
        return option(type=click.Choice(schema["enum"]))
    if schema["type"] == "boolean":
        return option(is_flag=True, default=None)
    if schema["type"] == "object":
        return option(multiple=True, callback=_limits, required=argument.required)
    if schema["type"] == "array":
        return option(callback=_words)
    return option(type=int if schema["type"] == "integer" else str, required=argument.required)


def _words(context: click.Context, option: click.Parameter, given: str | None) -> list[str] | None:
    return None if given is None else given.replace(",", " ").split()


def _limits(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Json | None:
    limits: Json = {}
    for name, _, value in (text.partition("=") for text in given):
        if value == "none":
            limits[name] = None
        elif name == "models":
            limits[name] = value.split(",")
        elif (number := parse_number(value)) is None:
            raise click.BadParameter(f"expected {name}=NUMBER or {name}=none")
        else:
            limits[name] = number
    return limits or None
