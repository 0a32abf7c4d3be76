"""The `llm-server` command."""

import os
import sys

import click

from llm_server.cli import running, upkeep
from llm_server.cli.operations import operation_commands
from llm_server.config.problems import ConfigError
from llm_server.launch.children import LaunchError
from llm_server.protocol.errors import ApiError
from llm_server.store.connection import StoreUnavailableError, is_full
from llm_server.store.core import StoreFormatError
from llm_server.store.queue import OTHER_QUEUE
from llm_server.telemetry.log import flush_log


@click.group(
    commands=[
        *(running.serve, running.worker, running.reload),
        *operation_commands(),
        *(upkeep.init, upkeep.config, upkeep.examine, upkeep.backup, upkeep.restore),
        upkeep.alerts,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="llm-server")
def commands() -> None:
    """Share a GPU with a community: a fair, OpenAI-compatible endpoint in front of vLLM."""


def main() -> None:
    os.umask(0o077)  # Redis and the engines inherit it. Their files hold members' data
    try:
        try:
            commands(prog_name="llm-server")
        finally:
            flush_log()  # so that the cause of a failure comes last
    except StoreUnavailableError as error:
        if "OTHER_QUEUE" in str(error.cause):  # records.lua says so
            sys.exit(OTHER_QUEUE)
        sys.exit(f"Redis {'is full' if is_full(error.cause) else 'does not answer'}: {error.cause}")
    except (ApiError, ConfigError, LaunchError, StoreFormatError, OSError) as error:
        sys.exit(str(error))
