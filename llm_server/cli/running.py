"""serve, worker and reload."""

import json
import shlex
from pathlib import Path

import click

from llm_server.admin.operations import Admin
from llm_server.cli.common import actor, config_option, load
from llm_server.config.settings import Config, Document
from llm_server.config.source import ConfigSource
from llm_server.diagnostics.doctor import local_url
from llm_server.launch.reload.control import ask_for_reloads
from llm_server.launch.supervisor import Supervisor
from llm_server.store.accounts import Accounts
from llm_server.store.core import Store
from llm_server.telemetry.log import set_up_logging


@click.command()
@config_option
@click.option("--engine", metavar="URL", help="Use this running vLLM, in place of `engines:`.")
@click.option(
    "--model", metavar="NAME", help="Launch vLLM with this model, in place of `engines:`."
)
@click.option("--listen", metavar="HOST:PORT", help="In place of `listen:`.")
@click.option("--no-workers", is_flag=True, help="Leave the engines to `llm-server worker`.")
@click.option(
    "--first-key", is_flag=True, help="Print a key if there is none yet. On with no config file."
)
@click.argument("vllm_args", nargs=-1, metavar="[-- VLLM_ARGS]")
def serve(
    path: Path | None,
    engine: str | None,
    model: str | None,
    listen: str | None,
    no_workers: bool,
    first_key: bool,
    vllm_args: tuple[str, ...],
) -> None:
    """Run everything, in the foreground."""
    if bool(engine) + bool(model) + no_workers > 1:
        raise click.UsageError("Give only one of --engine, --model and --no-workers.")
    if vllm_args and not model:
        raise click.UsageError("Arguments for vLLM go with --model.")
    overrides: Document = {"listen": listen} if listen else {}
    if engine or model:
        main = {"url": engine} if engine else {"launch": {"model": model, "args": list(vllm_args)}}
        overrides["engines"] = {"main": main}

    def announce(config: Config, store: Store) -> None:
        url, key = local_url(config.listen), "$KEY"
        lines = ["", f"llm-server is ready at {url}/v1"]
        if (first_key or path is None) and not config.keys and not Accounts(store).has_keys():
            arguments = {"user": "admin", "admin": True, "label": "first key"}
            key = Admin(store, config).perform("keys/create", arguments, actor())["key"]
            lines += [f"Your first key, shown only now: {key}"]
        # A model that thinks could spend a short reply's tokens before it says anything.
        messages = [{"role": "user", "content": "Hello!"}]
        body = json.dumps({"messages": messages, "max_tokens": 512, "enable_thinking": False})
        headers = f'-H "Authorization: Bearer {key}" -H "Content-Type: application/json"'
        click.echo(
            "\n".join(
                [*lines, "", f"curl {url}/v1/chat/completions {headers} -d {shlex.quote(body)}", ""]
            )
        )

    set_up_logging()
    Supervisor(ConfigSource(path, overrides), "serve", announce, not no_workers).run()


@click.command()
@config_option
def worker(path: Path | None) -> None:
    """Run workers only, for the engines in the config."""
    set_up_logging()
    Supervisor(ConfigSource(path), "worker", lambda *_: click.echo("The worker is ready.")).run()


@click.command()
@config_option
def reload(path: Path | None) -> None:
    """Run the installed code in place of the running one. Engines and Redis stay up."""
    folder = Path(load(path).data_dir)
    reloaded = list(ask_for_reloads(folder))
    if not reloaded:
        raise click.ClickException(f"No `serve` or `worker` that can reload is using {folder}.")
    click.echo("Reloaded. The old processes end when their last requests have.")
