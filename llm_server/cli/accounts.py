"""keys, users and invites."""

from pathlib import Path
from typing import Any

import click

from llm_server.cli.common import config_option, listing_options, perform, show
from llm_server.config.reader import parse_number
from llm_server.config.text import NotTextError, decode
from llm_server.protocol.events import Json

_WHEN = "A duration (30d), a date (2030-01-31), or never."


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


_limit_option = click.option(
    "--limit",
    "limits",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_limits,
    help="A limit tighter than the tier's, such as tokens_per_day=100k or models=a,b.",
)


@click.group()
def keys() -> None:
    """Make, list, change and revoke keys."""


@keys.command("create")
@config_option
@click.option("--user", required=True, help="Is made if new.")
@click.option("--tier", help="The user's tier, from now on.")
@click.option("--label")
@click.option("--expires", help=_WHEN)
@click.option("--admin", is_flag=True, help="May use the admin API and page.")
@_limit_option
def create_key(path: Path | None, **arguments: Any) -> None:
    """Print a new key. It is shown only once."""
    click.echo(perform(path, "keys/create", **arguments)["key"])


@keys.command("list")
@listing_options
@click.option("--user")
def list_keys(path: Path | None, layout: str | None, user: str | None) -> None:
    """List keys, by id."""
    show(perform(path, "keys/list", user=user), layout)


@keys.command("revoke")
@config_option
@click.argument("key", metavar="KEY_OR_ID")
def revoke_key(path: Path | None, key: str) -> None:
    """Revoke a key, at once."""
    show(perform(path, "keys/revoke", key=key))


@keys.command()
@config_option
@click.argument("key", metavar="KEY_OR_ID")
def rotate(path: Path | None, key: str) -> None:
    """Revoke a key, and print one that takes its place."""
    click.echo(perform(path, "keys/rotate", key=key)["key"])


@keys.command()
@config_option
@click.argument("key", metavar="KEY_OR_ID")
@click.option("--label")
@click.option("--expires", help=_WHEN)
@_limit_option
def update(path: Path | None, **arguments: Any) -> None:
    """Change a key's label, expiry or limits. NAME=none lifts a limit."""
    show(perform(path, "keys/update", **arguments))


@keys.command("import")
@listing_options
@click.argument("file", type=click.File("rb"))
@click.option("--tier", help="For rows that name none.")
def import_keys(path: Path | None, layout: str | None, file: Any, tier: str | None) -> None:
    """Make a key for each row of a CSV (columns: user, tier, label, expires), and print them."""
    try:
        text = decode(file.read())
    except NotTextError as error:
        raise click.ClickException(f"line {error.line}: save the file as CSV UTF-8") from None
    show(perform(path, "keys/import", csv=text, tier=tier), layout or "csv")


@keys.command()
@listing_options
@click.option("--networks", default=3, show_default=True)
def shared(path: Path | None, layout: str | None, networks: int) -> None:
    """List keys that were used from many networks on one of the last 7 days."""
    show(perform(path, "keys/shared", networks=networks), layout)


@click.group()
def users() -> None:
    """List, move, ban and delete users."""


@users.command("list")
@listing_options
@click.option("--search", help="Part of a name.")
def list_users(path: Path | None, layout: str | None, search: str | None) -> None:
    """List users."""
    show(perform(path, "users/list", search=search), layout)


@users.command("tier")
@config_option
@click.argument("user")
@click.argument("tier")
def set_tier(path: Path | None, **arguments: Any) -> None:
    """Move a user to a tier."""
    show(perform(path, "users/tier", **arguments))


@users.command()
@config_option
@click.argument("user")
@click.option("--reason", help="The user sees it.")
@click.option("--until", "--for", "until", help="Suspend for a duration (7d) or until a date.")
def ban(path: Path | None, **arguments: Any) -> None:
    """Refuse all of a user's keys."""
    show(perform(path, "users/ban", **arguments))


@users.command()
@config_option
@click.argument("user")
def unban(path: Path | None, user: str) -> None:
    """End a ban or suspension."""
    show(perform(path, "users/unban", user=user))


@users.command()
@config_option
@click.argument("user")
@click.confirmation_option(prompt="Delete this user with their keys and usage?")
def delete(path: Path | None, user: str) -> None:
    """Delete a user with their keys, usage and receipts."""
    show(perform(path, "users/delete", user=user))


@click.group()
def invites() -> None:
    """Codes with which people make their own key."""


@invites.command("create")
@listing_options
@click.option("--count", default=1, show_default=True)
@click.option("--tier")
@click.option("--uses", default=1, show_default=True, help="Of each code.")
@click.option("--expires", help=_WHEN)
@click.option("--label")
def create_invites(path: Path | None, layout: str | None, **arguments: Any) -> None:
    """Print new codes, one a line. They are shown only once."""
    made = perform(path, "invites/create", **arguments)
    if layout:
        show(made, layout)
    else:
        click.echo("\n".join(invite["code"] for invite in made))


@invites.command("list")
@listing_options
def list_invites(path: Path | None, layout: str | None) -> None:
    """List invites, by id."""
    show(perform(path, "invites/list"), layout)


@invites.command("revoke")
@config_option
@click.argument("invite", metavar="CODE_ID_OR_LABEL")
@click.option(
    "--with-members", is_flag=True, help="Also revoke the keys of all who joined with it."
)
def revoke_invite(path: Path | None, **arguments: Any) -> None:
    """Revoke an invite, or all that have a label."""
    show(perform(path, "invites/revoke", **arguments))
