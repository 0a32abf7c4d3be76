"""Child processes. Each leads a process group, so that its own children end with it."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import msgspec

from llm_server.config.settings import MIB
from llm_server.launch import janitor
from llm_server.launch.janitor import signal_group

MAX_BACKOFF_SECONDS = 60.0
STABLE_SECONDS = 300.0  # a child that ran this long starts its backoff anew
MAX_LOG_BYTES = 50 * MIB
_READ_LOG_BYTES = 256 * 1024

_log = logging.getLogger(__name__)


class LaunchError(Exception):
    """Something could not be started. Its text says what to do."""


class Janitor:
    """The helper process that ends our children if we are killed."""

    def __init__(self) -> None:
        self._groups: set[int] = set()
        self._process = self._spawn()

    def watch(self, group: int) -> None:
        self._groups.add(group)
        self._say(f"+{group}")

    def forget(self, group: int) -> None:
        self._groups.discard(group)
        self._say(f"-{group}")

    def tend(self) -> None:
        if self._process.poll() is not None:
            self._process = self._spawn()
            for group in list(self._groups):
                self.watch(group)

    @property
    def pid_and_pipe(self) -> tuple[int, int]:
        """The janitor's process id and our end of its pipe. Closing the pipe ends our children."""
        assert self._process.stdin
        return self._process.pid, self._process.stdin.fileno()

    def relieve(self, pid: int, pipe: int) -> None:
        """Ends the janitor of the code that ran here before a reload, without its cleaning up."""
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        os.close(pipe)

    def close(self) -> None:
        self._process.communicate()

    def _say(self, line: str) -> None:
        with suppress(OSError):
            if self._process.stdin:
                self._process.stdin.write(f"{line}\n".encode())

    @staticmethod
    def _spawn() -> "subprocess.Popen[bytes]":
        command = [sys.executable, "-I", "-S", janitor.__file__]
        return subprocess.Popen(command, 0, stdin=subprocess.PIPE, start_new_session=True)


class ChildState(msgspec.Struct):
    """All that is known of a child, as a reload hands it on. Times are by the monotonic clock."""

    name: str
    command: list[str]
    env: dict[str, str]
    log: str | None
    pass_fds: list[int]
    max_backoff: float
    pid: int | None = None
    started_at: float = 0
    log_start: int = 0  # where the present run's lines begin
    failures: int = 0
    restart_at: float = 0
    kill_at: float | None = None  # set once it has been asked to stop


class _Inherited:
    """Stands in for the Popen of a child that was started before a reload."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def poll(self, flags: int = os.WNOHANG) -> int | None:
        try:
            if self._status is None and (ended := os.waitpid(self.pid, flags))[0]:
                self._status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:  # it ended just before the reload, and its status is lost
            self._status = 1
        return self._status

    def wait(self) -> int | None:
        return self.poll(0)


class Child:
    """One child process, restarted with backoff when it ends."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        janitor: Janitor,
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
        pass_fds: Sequence[int] = (),
        max_backoff: float = MAX_BACKOFF_SECONDS,
    ) -> None:
        self.name = name
        log_path = str(log) if log else None
        self.state = ChildState(
            name, list(command), dict(env or {}), log_path, list(pass_fds), max_backoff
        )
        self._janitor = janitor
        self._process: subprocess.Popen[bytes] | _Inherited | None = None

    @classmethod
    def resume(cls, state: ChildState, janitor: Janitor) -> "Child":
        child = cls(state.name, state.command, janitor)
        child.state = state
        if state.pid:
            child._process = _Inherited(state.pid)
            janitor.watch(state.pid)
        return child

    @property
    def failures(self) -> int:
        return self.state.failures

    @property
    def started_at(self) -> float:
        return self.state.started_at

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    @property
    def due(self) -> bool:
        """It does not run, and any pause after its last failure is over."""
        return self._process is None and time.monotonic() >= self.state.restart_at

    def start(self) -> None:
        state = self.state
        state.started_at, state.kill_at = time.monotonic(), None
        try:
            with open(state.log, "ab") if state.log else nullcontext() as output:
                state.log_start = output.tell() if output else 0
                self._process = subprocess.Popen(
                    state.command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env={**os.environ, **state.env},
                    pass_fds=state.pass_fds,
                    start_new_session=True,
                )
        except OSError as error:
            self._back_off()
            raise LaunchError(f"cannot start {self.name}: {error}") from None
        state.pid = self._process.pid
        self._janitor.watch(state.pid)

    def tend(self) -> None:
        """Restarts it if it has died, with a pause that doubles."""
        if self.reap() is None and self.due:
            try:
                self.start()
            except LaunchError as error:
                _log.error("%s; trying again", error)

    def reap(self) -> int | None:
        """Clears up after it, if it has ended. Returns its status, unless it was asked to stop."""
        state = self.state
        with suppress(OSError):
            if state.log and os.path.getsize(state.log) > MAX_LOG_BYTES:
                os.truncate(state.log, 0)
                state.log_start = 0
        status = self._process.poll() if self._process else None
        if state.kill_at is not None:
            if status is not None or time.monotonic() >= state.kill_at:
                self.stop(0)
            return None
        if status is not None:
            self.stop(0)
            pause, where = self._back_off(), f"; see {state.log}" if state.log else ""
            _log.error(
                "%s ended with status %s; restarting in %g s%s", self.name, status, pause, where
            )
        return status

    def signal_all(self, number: int) -> None:
        """To it, and to its own children."""
        if self._process:
            signal_group(self._process.pid, number)

    def kill(self) -> None:
        self.signal_all(signal.SIGKILL)

    def ask_to_stop(self, patience: float) -> None:
        """Sends SIGTERM without waiting. `reap` kills the child after `patience` seconds."""
        if self._process and self.state.kill_at is None:
            self.state.kill_at = time.monotonic() + patience
            if self.running:
                os.kill(self._process.pid, signal.SIGTERM)

    def stop(self, patience: float, hurry: Callable[[], bool] = bool) -> None:
        if self._process is None:
            return
        self.ask_to_stop(patience)
        deadline = time.monotonic() + patience
        while self.running and time.monotonic() < deadline and not hurry():
            time.sleep(0.02)
        self.kill()
        self._process.wait()
        self._janitor.forget(self._process.pid)
        self._process = self.state.pid = self.state.kill_at = None

    def output(self) -> str:
        """The end of what its latest run has logged."""
        with suppress(OSError), open(self.state.log or os.devnull, "rb") as file:
            file.seek(max(self.state.log_start, file.seek(0, os.SEEK_END) - _READ_LOG_BYTES))
            return file.read().decode(errors="replace")
        return ""

    def last_lines(self, count: int) -> str:
        return "\n".join([line for line in self.output().splitlines() if line.strip()][-count:])

    def _back_off(self) -> float:
        now, state = time.monotonic(), self.state
        state.failures = 1 if now - state.started_at > STABLE_SECONDS else state.failures + 1
        pause = min(0.25 * 2.0 ** min(state.failures, 10), state.max_backoff)
        state.restart_at = now + pause
        return pause


def python_module(name: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run a module with the llm-server that is installed now."""
    package_root, env = str(Path(__file__).parents[2]), {}
    if package_root == sys.path[0]:  # `python server.py`, in a checkout that is not installed
        paths = [package_root, os.environ.get("PYTHONPATH")]
        env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return [sys.executable, "-P", "-m", name], env
