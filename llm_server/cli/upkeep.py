"""init, config check, doctor, backup, restore and alerts."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import click

from llm_server.accounts.orphans import orphans
from llm_server.admin import backups
from llm_server.admin.operations import Admin
from llm_server.cli.common import DEFAULT_FILE, actor, config_option, load, perform
from llm_server.config.problems import ConfigError
from llm_server.config.settings import Config
from llm_server.config.source import ConfigSource
from llm_server.config.starter import starter_config
from llm_server.diagnostics.checkup import findings
from llm_server.diagnostics.doctor import check_open_doors
from llm_server.diagnostics.gpu_plan import preview
from llm_server.diagnostics.load_report import members_are_active, run_load
from llm_server.launch.children import LaunchError
from llm_server.launch.redis.private import open_store
from llm_server.runtime.webhooks import Alert, host_of, kind_of, post
from llm_server.store.accounts import Accounts
from llm_server.store.connection import StoreUnavailableError


@click.command()
@config_option
@click.option("--engine", metavar="URL", help="A running vLLM. Default: http://127.0.0.1:8000")
@click.option("--model", metavar="NAME", help="Launch vLLM with this model instead.")
@click.option("--data-dir", metavar="FOLDER", help="Default: ./data, beside the file.")
@click.option("--redis", metavar="URL", help="Default: a private one.")
@click.option("--public-url", metavar="URL", help="The address that members will use.")
def init(path: Path | None, **choices: str | None) -> None:
    """Write a commented config file, and print the first admin key."""
    path = path or DEFAULT_FILE
    if path.exists():
        raise click.ClickException(f"{path} exists already.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(starter_config(**choices), encoding="utf-8")
    try:
        made = perform(path, "keys/create", user="admin", admin=True, label="first key")
    except Exception:
        path.unlink()
        raise
    click.echo(f"Wrote {path}. Your admin key, shown only now:", err=True)
    click.echo(made["key"])


@click.group()
def config() -> None:
    """Work with the config file."""


@config.command()
@config_option
def check(path: Path | None) -> None:
    """Exit with 0, or with 1 and the file, line and cause of each mistake."""
    if path is None:
        raise ConfigError("There is no config file to check; give --config.")
    loaded = load(path)
    if not loaded.engines and not loaded.redis:
        raise ConfigError(f"{path}:1: engines: name at least one engine")
    if problems := _orphans_in_store(loaded):
        raise ConfigError("\n".join(f"{path}: {text}." for text in problems))
    placing = preview(loaded, offline=True)
    if placing.errors:
        raise ConfigError("\n".join(f"{path}: {text}" for text in placing.errors))
    engines, tiers = ", ".join(loaded.engines) or "none", ", ".join(loaded.tiers)
    click.echo(f"{path} is valid. Engines: {engines}. Tiers: {tiers}.")
    for note in placing.notes:
        click.echo(f"Warning: {note}")
    for finding in check_open_doors(loaded):
        click.echo(f"Warning: {finding.text}. To mend: {finding.remedy}.")


def _orphans_in_store(settings: Config) -> list[str]:
    if settings.redis or (Path(settings.data_dir) / "redis.lock").exists():
        with (
            suppress(StoreUnavailableError, LaunchError),
            open_store(settings, shared=True) as store,
        ):
            return list(orphans(Accounts(store), settings, time.time()).values())
        click.echo("The store cannot be read, so its members' tiers were not checked.", err=True)
    return []


@click.command("doctor")
@config_option
@click.option("--url", "--public-url", "url", help="The public address. Default: `public_url`.")
@click.option("--load", "with_load", is_flag=True, help="Measure chat beside a script instead.")
@click.option(
    "--seconds", type=click.IntRange(4, 3000), default=120, help="For --load. Default: 120."
)
@click.option("--yes", is_flag=True, help="For --load: do not ask, although members are served.")
def examine(
    path: Path | None,
    url: str | None,
    with_load: bool = False,
    seconds: int = 120,
    yes: bool = False,
) -> None:
    """Check Redis, the engines, the port and the public address."""
    if with_load:
        _measure_load(ConfigSource(path).load(), seconds, yes)
        return
    failed = False
    for finding in findings(ConfigSource(path, {"public_url": url} if url else None).load()):
        failed = failed or finding.level == "FAIL"
        click.echo(f"{finding.level:4}  {finding.text}")
        if finding.remedy:
            click.echo(f"      to mend: {finding.remedy}".replace("\n", "\n      "))
    raise SystemExit(int(failed))


def _measure_load(settings: Config, seconds: int, yes: bool) -> None:
    with open_store(settings, shared=True) as store:
        if not yes and members_are_active(store):
            question = f"Members are being served. This slows them for {seconds} s, and they "
            click.confirm(f"{question}will blur the figures. Go on?", abort=True)
        with click.progressbar(length=seconds * 1000, label="Measuring", file=sys.stderr) as bar:
            report = run_load(store, settings, seconds, lambda step: bar.update(round(step * 1000)))
    click.echo("\n".join([report.table(), "", *report.advice()]))


@click.command()
@config_option
@click.argument("target", type=click.Path(path_type=Path))
@click.option("--keep", type=click.IntRange(1), help="TARGET is a folder; keep this many backups.")
def backup(path: Path | None, target: Path, keep: int | None) -> None:
    """Save users, keys, invites and usage to a file, or to a dated file in a folder."""
    with open_store(load(path)) as store:
        click.echo(backups.write_backup(store, target, keep))


@click.command()
@config_option
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--replace", is_flag=True, help="Go ahead although the store has users.")
@click.option("--exactly", is_flag=True, help="Also undo later bans and revocations.")
def restore(path: Path | None, file: Path, replace: bool, exactly: bool) -> None:
    """Make users, keys, invites and usage what they were in a backup."""
    settings = load(path)
    with open_store(settings) as store:
        done = backups.restore_backup(store, settings, file, replace, exactly, now=time.time())
        details = {"users": done.users, "keys": done.keys, "exactly": exactly}
        Admin(store, settings).record("restore", details, actor())
    click.echo(f"Restored {done.users} users and {done.keys} keys.")
    if done.saved:
        click.echo(f"What was there before is saved in {done.saved}.")
    if exactly:
        click.echo("Revocations and bans since the backup are undone.")
    lists = {
        "These were ended since the backup, and stay so:": done.kept_ended,
        "No admin key of the backup works, so these are kept:": done.kept_admins,
        "These accounts are back:": done.brought_back,
    }
    for title, lines in lists.items():
        if lines:
            click.echo("\n  ".join([title, *lines]))
    if not done.has_admin:
        click.echo("No admin key works. Make one: llm-server keys create --user NAME --admin")


@click.group()
def alerts() -> None:
    """Work with the webhooks that hear of trouble."""


@alerts.command("test")
@config_option
def test_alerts(path: Path | None) -> None:
    """Post a test message to each webhook, and exit with 1 if one does not take it."""
    settings = load(path)
    if not settings.alerts.webhooks:
        raise click.ClickException("The config has no `alerts.webhooks`.")
    alert, failed = Alert(settings.site.name, "test", "test", "This is a test alert."), False
    for webhook in settings.alerts.webhooks:
        problem = post(webhook, alert)
        failed = failed or bool(problem)
        click.echo(f"{host_of(webhook)} ({kind_of(webhook)}): {problem or 'sent'}")
    raise SystemExit(int(failed))
