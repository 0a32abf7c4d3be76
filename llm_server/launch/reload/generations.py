"""The processes that serve requests: gunicorn, or a remote worker. A reload starts a new set.

All generations accept on one socket, which the supervisor holds, so the port never closes. The old
one retires only when the new one has started, and ends when its last request has.
"""

import json
import os
import signal
import socket
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import msgspec

from llm_server.config.settings import Document
from llm_server.config.source import RESOLVED_VARIABLE
from llm_server.launch.children import Child, ChildState, Janitor, LaunchError, python_module
from llm_server.runtime.supervised import LISTENER_VARIABLE, REPORT_VARIABLE, RETIRE

START_SECONDS = 60.0
BACKLOG = 4096
_FOR_EVER = 1e12  # JSON has no infinity

_GUNICORN = ("-c", "python:llm_server.web.gunicorn_conf", "llm_server.web.app:create_app()")


class GenerationsState(msgspec.Struct):
    """The open files and the processes, as a reload hands them on."""

    listener: int | None  # a remote worker has none
    reports: tuple[int, int]  # the two ends of the pipe on which processes say that they started
    current: ChildState | None = None
    retiring: list[ChildState] = []

    @classmethod
    def open(cls, listen: str | None) -> "GenerationsState":
        reports = os.pipe()
        for end in reports:
            os.set_blocking(end, False)
        return cls(_listen_on(listen) if listen else None, reports)

    @property
    def fds(self) -> list[int]:
        return [*self.reports, *filter(None, [self.listener])]


def _listen_on(listen: str) -> int:
    host, _, port = listen.rpartition(":")
    ipv6 = host.startswith("[")
    try:
        return socket.create_server(
            (host.strip("[]"), int(port)),
            family=socket.AF_INET6 if ipv6 else socket.AF_INET,
            backlog=BACKLOG,
            dualstack_ipv6=ipv6,
        ).detach()
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise LaunchError(f"cannot listen on {listen}: {cause}") from None


class Generations:
    """The current generation, the one that is starting in its place, and those that retire."""

    def __init__(self, state: GenerationsState, janitor: Janitor) -> None:
        self._state = state
        self._janitor = janitor
        self.current = Child.resume(state.current, janitor) if state.current else None
        self._retiring = [Child.resume(one, janitor) for one in state.retiring]
        self._next: Child | None = None
        self._expected = 0
        self._started: Counter[int | None] = Counter()  # processes, by their group
        self.failure = ""

    @property
    def starting(self) -> bool:
        return self._next is not None

    def saved(self) -> GenerationsState:
        self._state.current = self.current.state if self.current else None
        self._state.retiring = [child.state for child in self._retiring]
        return self._state

    def start(self, resolved: Path, processes: int) -> None:
        listener, report = self._state.listener, self._state.reports[1]
        name = "gunicorn" if listener else "llm_server.worker"
        command, env = python_module("llm_server.web" if listener else name)
        env |= {RESOLVED_VARIABLE: str(resolved), REPORT_VARIABLE: str(report)}
        # Else glibc comes to keep huge bodies on its heaps, which seldom give memory back. What an
        # agent's turn takes is smaller, and is not worth asking the kernel for each time.
        for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_"):
            env[name] = os.environ.get(name, str(8 * 2**20))
        if listener:
            command += _GUNICORN
            env[LISTENER_VARIABLE] = str(listener)
        fds = [report, *filter(None, [listener])]
        child = Child(name, command, self._janitor, env, pass_fds=fds, max_backoff=5)
        child.start()
        self._next, self._expected, self.failure = child, processes if listener else 1, ""

    def tend(self) -> None:
        """Looks after all generations, and makes the new one current once it has started.

        When `starting` has become false, `failure` is empty if the start went well, and otherwise
        gives the cause.
        """
        ended = self._next is not None and not self._next.running
        self._read_reports()
        if self._next:
            self._judge(self._next, ended)
        if self.current:
            self.current.tend()
        for child in self._retiring:
            child.reap()
        self._retiring = [child for child in self._retiring if child.state.pid]

    def stop(self, patience: float, hurry: Callable[[], bool]) -> None:
        if self._state.listener:
            os.close(self._state.listener)  # so that a proxy is refused, and tries another host
        for child in self._retiring:
            child.signal_all(signal.SIGTERM)
        children = [*filter(None, [self.current, self._next]), *self._retiring]
        for child in children:
            child.ask_to_stop(patience)
        deadline = time.monotonic() + patience
        for child in children:
            child.stop(deadline - time.monotonic(), hurry)

    def _read_reports(self) -> None:
        with suppress(BlockingIOError):
            for line in os.read(self._state.reports[0], 65536).decode().splitlines():
                group, _, failure = line.partition(" ")
                if self._next and int(group) == self._next.state.pid:
                    self.failure = failure or self.failure
                    self._started[int(group)] += not failure

    def _judge(self, child: Child, ended: bool) -> None:
        if ended or self.failure or time.monotonic() - child.started_at > START_SECONDS:
            how = "ended" if ended else f"did not start within {START_SECONDS:g} s"
            self.failure = self.failure or f"{child.name} {how}; the log has its output"
            self._retire(child)
        elif self._started[child.state.pid] >= self._expected:
            if self.current:
                self._retire(self.current)
            self.current = child
        else:
            return
        self._next = None
        self._started.clear()

    def _retire(self, child: Child) -> None:
        child.signal_all(RETIRE)
        child.ask_to_stop(_FOR_EVER)
        self._retiring.append(child)


def try_generation(resolved: Document, serves: bool) -> None:
    """Starts and stops one trial process, and raises LaunchError if it does not boot.

    The process has no engines and listens on a port of its own, so it serves no real request.
    """
    with closing(Janitor()) as janitor, NamedTemporaryFile("w") as file:
        json.dump(resolved | {"engines": {}, "processes": 1}, file)
        file.flush()
        trial = Generations(GenerationsState.open("127.0.0.1:0" if serves else None), janitor)
        trial.start(Path(file.name), 1)
        while trial.starting:
            time.sleep(0.05)
            trial.tend()
        trial.stop(0, bool)
    if trial.failure:
        raise LaunchError(trial.failure)
