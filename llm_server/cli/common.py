"""Options and output that the commands share."""

import getpass
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click
import orjson

from llm_server.accounts.values import Rows
from llm_server.admin.operations import Admin
from llm_server.config.problems import ConfigError
from llm_server.config.settings import Config
from llm_server.config.source import CONFIG_VARIABLE, ConfigSource
from llm_server.launch.redis.private import open_store
from llm_server.reports.tables import as_csv, as_table

DEFAULT_FILE = Path("llm-server.yaml")

Command = TypeVar("Command", bound=Callable[..., Any])


def _or_default(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    return path or (DEFAULT_FILE if DEFAULT_FILE.exists() else None)


config_option = click.option(
    "--config",
    "path",
    type=click.Path(path_type=Path),
    envvar=CONFIG_VARIABLE,
    callback=_or_default,
    help=f"The config file. Default: ${CONFIG_VARIABLE}, else ./{DEFAULT_FILE} if it exists.",
)


def listing_options(command: Command) -> Command:
    command = click.option("--csv", "layout", flag_value="csv", help="Print CSV.")(command)
    return config_option(
        click.option("--json", "layout", flag_value="json", help="Print JSON.")(command)
    )


def load(path: Path | None) -> Config:
    config = ConfigSource(path).load()
    if path is None and not (Path(config.data_dir) / "redis.lock").exists():
        # Else a command in the wrong folder would work on a new, empty store.
        raise ConfigError(f"There is no {DEFAULT_FILE} and no store here; give --config FILE.")
    return config


def actor() -> str:
    try:
        name = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        name = str(os.geteuid())
    return f"{name} (command line)"


def perform(path: Path | None, operation: str, /, **arguments: Any) -> Any:
    config = load(path)
    with open_store(config) as store:
        result = Admin(store, config).perform(operation, arguments, actor())
    notices = result.notices if isinstance(result, Rows) else []
    for notice in [result.pop("notice", None)] if isinstance(result, dict) else notices:
        if notice:
            click.echo(f"Note: {notice}", err=True)
    return result


def show(result: Any, layout: str | None = None) -> None:
    rows = result if isinstance(result, list) else [result]
    if layout == "json":
        click.echo(orjson.dumps(result, option=orjson.OPT_INDENT_2))
    elif layout == "csv":
        click.echo(as_csv(rows), nl=False)
    else:
        click.echo(as_table(rows))
