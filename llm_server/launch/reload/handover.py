"""How a supervisor becomes the newly installed one: it tries that code, and then executes it.

The process id stays, so its children stay its children and systemd sees no change. What it knows
goes through the environment. Later releases read it, so fields may only be added, with defaults.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable

import msgspec

from llm_server.config.settings import Document
from llm_server.launch.children import ChildState, LaunchError, python_module
from llm_server.launch.engines.engine_state import EngineState
from llm_server.launch.reload.generations import GenerationsState
from llm_server.telemetry.log import flush_log

HANDOVER_VARIABLE = "LLM_SERVER_HANDOVER"
TRIAL_SECONDS = 90.0
SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Handover(msgspec.Struct):
    """All that a supervisor passes to its successor. The plain numbers are open files."""

    config_path: str | None
    overrides: Document
    fixed_settings: Document  # those that only a restart changes
    janitor: tuple[int, int]  # its process id, and its pipe
    control: int
    asker: int | None
    locks: list[int]
    redis: ChildState | None
    engines: list[EngineState]
    generations: GenerationsState
    ready: bool
    role: str
    with_workers: bool
    told_alone: list[str]  # alerts that were sent while Redis failed

    @property
    def fds(self) -> list[int]:
        redis_lock = self.redis.pass_fds if self.redis else []
        own = [self.janitor[1], self.control, *filter(None, [self.asker]), *self.locks]
        return [*own, *redis_lock, *self.generations.fds]


def received(keep: bool = False) -> Handover | None:
    text = (os.environ.get if keep else os.environ.pop)(HANDOVER_VARIABLE, None)
    return msgspec.json.decode(text, type=Handover) if text else None


def hand_over(handover: Handover, is_stopping: Callable[[], object]) -> None:
    """Returns only by raising LaunchError, and then nothing has changed."""
    environ = {**os.environ, HANDOVER_VARIABLE: msgspec.json.encode(handover).decode()}
    _try_new_code(environ)
    for fd in handover.fds:
        os.set_inheritable(fd, True)
    flush_log()
    # Until the new code has set its handlers, any of these would kill it. Blocked ones wait.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        if is_stopping():
            raise LaunchError("it is stopping")
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environ)
    except OSError as error:
        raise LaunchError(f"cannot run {sys.executable}: {error.strerror}") from None
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


def _try_new_code(environ: dict[str, str]) -> None:
    command, env = python_module("llm_server.launch.trial")
    try:
        trial = subprocess.run(
            command, env=environ | env, capture_output=True, text=True, timeout=TRIAL_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LaunchError(str(error)) from None
    if "No module named llm_server.launch.trial" in trial.stderr:
        raise LaunchError("the installed release has no `reload`; restart to run it")
    if trial.returncode:
        raise LaunchError("\n".join(trial.stderr.splitlines()[-8:]) or "it ended without a word")
