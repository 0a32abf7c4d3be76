"""The command line and environment of the Petals client that we launch."""

import os
import sys
from pathlib import Path

from llm_server import standalone
from llm_server.config.engine_settings import Launch

PYTHON_VARIABLE = "LLM_SERVER_PETALS_PYTHON"


def petals_command(launch: Launch, port: str, env: dict[str, str]) -> list[str]:
    python = launch.python or os.environ.get(PYTHON_VARIABLE) or sys.executable
    # Only this folder: the packages of our own environment would hide those of Petals'.
    env["PYTHONPATH"] = str(Path(standalone.__file__).parent)
    command = [python, "-m", "petals_client", "--model", launch.model, "--port", port]
    command += ["--initial-peers", *launch.initial_peers, "--served-model-name", *launch.names]
    return command + (["--dht-prefix", launch.dht_prefix] if launch.dht_prefix else [])
