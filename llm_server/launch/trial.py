"""Run by a supervisor before a reload: would the installed code start in its place?

It changes nothing. If the answer is no, it ends with the cause on standard error.
"""

import sys
from importlib import import_module
from pathlib import Path

from llm_server.config.problems import ConfigError
from llm_server.config.source import ConfigSource
from llm_server.launch.children import Janitor, LaunchError
from llm_server.launch.reload.handover import received
from llm_server.launch.supervisor import Supervisor
from llm_server.store.core import StoreFormatError

_PROGRAMS = ("llm_server.cli.main", "llm_server.web.app", "gunicorn.workers.ggevent")


class _IdleJanitor(Janitor):
    """It has no process, so it can end none of the running supervisor's children."""

    def __init__(self) -> None:
        pass

    def watch(self, group: int) -> None:
        pass


def main() -> None:
    for name in _PROGRAMS:
        import_module(name)
    handover = received(keep=True)
    assert handover
    path = Path(handover.config_path) if handover.config_path else None
    try:
        source = ConfigSource(path, handover.overrides)
        Supervisor(source, handover.role, print, handover.with_workers).rehearse(_IdleJanitor())
    except (ConfigError, LaunchError, StoreFormatError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
