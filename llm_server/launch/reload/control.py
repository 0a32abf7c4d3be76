"""The socket in `data_dir` on which `llm-server reload` reaches a running supervisor.

To connect is to ask. The answer is the cause of a failure, or "done".
"""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llm_server.launch.children import LaunchError
from llm_server.launch.redis.private import socket_path

ANSWER_SECONDS = 300.0
_DONE = "done"


class ControlSocket:
    """The supervisor's end. Its files are plain numbers, since they outlive a reload."""

    def __init__(self, folder: Path, fd: int | None = None, asker: int | None = None) -> None:
        self._path = folder / f"control-{os.getpid()}.sock"
        self._socket = socket.socket(socket.AF_UNIX, fileno=fd)
        self.asker = asker  # the connection that waits for its answer
        if fd is None:
            self._path.unlink(missing_ok=True)
            self._socket.bind(str(socket_path(self._path)))
            self._path.chmod(0o600)
            self._socket.listen()
        self._socket.setblocking(False)
        self.fd = self._socket.fileno()

    def asked(self) -> bool:
        with suppress(BlockingIOError):
            self.asker = self._socket.accept()[0].detach()
        return self.asker is not None

    def answer(self, failure: str) -> None:
        asker, self.asker = self.asker, None
        if asker is not None:
            with suppress(OSError), socket.socket(fileno=asker) as connection:
                connection.sendall((failure or _DONE).encode(errors="replace"))

    def close(self) -> None:
        self.answer("it is stopping")
        self._socket.close()
        self._path.unlink(missing_ok=True)


def ask_for_reloads(folder: Path) -> Iterator[int]:
    """Reloads each supervisor that uses this `data_dir`, in turn. Yields their process ids."""
    for path in sorted(folder.glob("control-*.sock")):
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(ANSWER_SECONDS)
            try:
                connection.connect(str(socket_path(path)))
            except ConnectionRefusedError:  # its supervisor was killed
                path.unlink(missing_ok=True)
                continue
            answer = connection.makefile(errors="replace").read()
        if answer != _DONE:
            raise LaunchError(answer or "llm-server ended during the reload; see its log.")
        yield int(path.stem.partition("-")[2])
