"""Deletes the files of accounts that are gone, and moves those of accounts that were joined.

Redis logs what is to be done (store/belongings.py), and each host that has files does it, whether
or not batches are switched on there.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress

import gevent

from llm_server.batches.folder import BatchFolder, off_loop, open_private
from llm_server.batches.room import Room
from llm_server.store.belongings import Belongings, Handover

PATIENCE_SECONDS = 5


class Handovers:
    """This host's part of that work."""

    def __init__(self, folder: BatchFolder, belongings: Belongings) -> None:
        self._folder = folder
        self._belongings = belongings
        self._mark = folder.root / "handovers"

    def carry_out(self, is_in_use: Callable[[str], bool] = lambda owner: False) -> None:
        """For the holder of the folder's lock. It stops at an owner whose files are in use."""
        for one in self._due():
            if is_in_use(one.owner):
                return
            if one.heir:
                off_loop(self._folder.hand_over, one.owner, one.heir)
                off_loop(Room(self._folder).measure, one.heir)
            off_loop(self._folder.delete_owner, one.owner)
            with open_private(draft := self._mark.with_suffix(".new"), "wb") as file:
                file.write(b"%d" % one.moment)
            draft.replace(self._mark)

    def catch_up(self, patience: float = PATIENCE_SECONDS) -> None:
        """For any other process. It waits for the holder of the lock, or does the work itself."""
        deadline = time.monotonic() + patience
        with suppress(FileNotFoundError, PermissionError):
            # Another user, such as root, would leave files that the service cannot use.
            is_ours = self._folder.root.stat().st_uid == os.geteuid()
            while self._due():
                if is_ours and (lock := self._folder.take_lock()):
                    with lock:
                        self.carry_out()
                if time.monotonic() >= deadline:
                    return
                gevent.sleep(0.02)

    def _due(self) -> list[Handover]:
        done = 0
        with suppress(FileNotFoundError, ValueError):
            done = int(self._mark.read_bytes())
        return self._belongings.handovers_after(done)
