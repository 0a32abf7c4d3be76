"""Runs this host's batches. Each web process has a runner; the one with the lock does the work.

Each owner's batches take their turns in order. Between owners, the queue's fair order decides.
"""

import logging
import math
import time
from collections import Counter
from contextlib import suppress
from typing import BinaryIO

import gevent

from llm_server.batches.feeder import Stage
from llm_server.batches.folder import BatchFolder, off_loop
from llm_server.batches.handovers import Handovers
from llm_server.batches.keeper import Keeper
from llm_server.batches.records import FINAL, Batch
from llm_server.batches.room import Room, lack_of_room
from llm_server.batches.run import BatchRun
from llm_server.config.settings import BatchSettings
from llm_server.protocol.errors import ApiError
from llm_server.runtime.process import Process
from llm_server.store.belongings import Belongings
from llm_server.store.connection import StoreUnavailableError
from llm_server.telemetry.log import surviving

LOOK_SECONDS = 0.25
MEASURE_SECONDS = 2.0
SWEEP_SECONDS = 60.0
RETRY_SECONDS = 2.0
# The most batches of one owner that are started while they still have rows to submit. Only the
# oldest of them submits rows. The others check their files and wait.
AT_ONCE = 3
MOST_BLOCKED = 20  # of one owner's that wait for a model that is away, and do not count among those

_log = logging.getLogger(__name__)


class BatchRunner:
    """Starts a run for each batch in the folder's queue, and deletes what is old."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._folder = BatchFolder(process.config.data_dir)
        self._keeper = Keeper(process.store, process.config.data_dir)
        self._room = Room(self._folder)
        self._handovers = Handovers(self._folder, Belongings(process.store))
        self._is_handing_over = False
        self._lock: BinaryIO | None = None
        self._runs: dict[str, BatchRun] = {}
        self._taken = Counter[str]()
        # By owner: the state of their folder at its last sweep, and when something in it is due.
        self._swept: dict[str, tuple[object, float]] = {}
        self._measured_at = self._swept_at = -SWEEP_SECONDS
        self._schema_pauses: dict[str, float] = {}
        self._stopped = False

    def look(self) -> None:
        config = self._process.config
        is_ours = bool(config.batches) and not self._stopped and self._keeper.claim()
        if not is_ours:
            self._leave()
        if self._stopped or not (is_ours or self._folder.root.exists()):
            return
        self._lock = self._lock or self._folder.take_lock()
        if self._lock:
            self._tidy(config.batches)
        if self._lock and is_ours and not self._is_handing_over:
            self._start_runs()

    def stop(self) -> None:
        """The next process goes on with the batches."""
        self._stopped = True
        self._leave()

    def _leave(self) -> None:
        for run in self._runs.values():
            run.leave()
        if self._lock and not self._runs:
            self._lock.close()
            self._lock = None

    def _stop_runs_of(self, owner: str) -> bool:
        """Returns whether any has yet to stop."""
        for run in (runs := [one for one in self._runs.values() if one.batch.owner == owner]):
            run.leave()
        self._is_handing_over = bool(runs)
        return self._is_handing_over

    def _tidy(self, settings: BatchSettings | None) -> None:
        now = time.monotonic()
        self._is_handing_over = False
        self._handovers.carry_out(self._stop_runs_of)
        keep_seconds = settings.keep_days * 86400 if settings else SWEEP_SECONDS
        if now - self._swept_at > min(SWEEP_SECONDS, keep_seconds):
            self._swept_at = now
            off_loop(self._sweep, settings)
        if self._runs and now - self._measured_at > MEASURE_SECONDS:
            self._measured_at = now
            self._measure(*{run.batch.owner for run in self._runs.values()})

    def _sweep(self, settings: BatchSettings | None) -> None:
        """Deletes what is old. It reads only folders that have changed, or have something due."""
        folder, now = self._folder, time.time()
        for owner in folder.owners():
            with suppress(FileNotFoundError):
                state = (folder.root / owner).stat().st_mtime_ns, settings
                before, due = self._swept.get(owner, (None, math.inf))
                if state != before or now >= due:
                    if settings:
                        due = folder.delete_old(owner, settings.keep_days * 86400, now)
                    else:
                        due = folder.delete_stranded(owner, now)
                    self._room.measure(owner)
                    self._swept[owner] = state, due
        self._room.taken()  # which deletes the uploads that a crash has cut off

    def _measure(self, *owners: str) -> None:
        for owner in owners:
            off_loop(self._room.measure, owner)
        self._taken = off_loop(self._room.taken)

    def _start_runs(self) -> None:
        """Starts a run for each owner's oldest queued batches, up to AT_ONCE of them.

        A batch further back is started early only if it was cancelled, so that it can end. Those
        go one at a time for each owner, since each has a whole file to read.
        """
        busy, blocked, closing = Counter[str](), Counter[str](), set[str]()
        for identifier, owner in off_loop(self._folder.queued):
            run = self._runs.get(identifier)
            is_cancelled = (self._folder.root / owner / f"{identifier}.cancel").exists
            may_close = owner not in closing and is_cancelled()
            if not run and not self._stopped and (busy[owner] < AT_ONCE or may_close):
                run = self._start(identifier, owner)
            if run and run.batch.status not in FINAL:
                blocked[owner] += run.feeder.stage is Stage.BLOCKED
                is_aside = run.feeder.stage is Stage.DRAINING or (
                    run.feeder.stage is Stage.BLOCKED and blocked[owner] <= MOST_BLOCKED
                )
                # A cancelled batch still has its error file to write, so it keeps its place.
                busy[owner] += not is_aside or is_cancelled()
                if may_close:
                    closing.add(owner)
        self._hand_out_turns()

    def _start(self, identifier: str, owner: str) -> BatchRun | None:
        try:
            batch = self._folder.read(Batch, owner, identifier)
        except ApiError:
            # There is no record: the batch is still being created, a crash interrupted its
            # creation, or its owner was deleted.
            if (
                time.time() - int(identifier[6:20], 16) / 1e6 > 60
                or owner not in self._folder.owners()
            ):
                self._folder.dequeue(identifier, owner)
            return None

        def lacks_room() -> str | None:
            return lack_of_room(self._taken, owner, self._process.config.batches or BatchSettings())

        # Measured now, since the batch before this one may just have filled the owner's storage.
        self._measure(owner)
        run = BatchRun(self._process, self._folder, batch, lacks_room, self._schema_pauses)
        self._runs[identifier] = run
        gevent.spawn(self._run, run)
        return run

    def _hand_out_turns(self) -> None:
        served = set()
        for _, run in sorted(self._runs.items()):
            feeds = run.feeder.stage is Stage.FEEDING and run.batch.status not in FINAL
            run.feeder.has_turn = feeds and run.batch.owner not in served
            if feeds:
                served.add(run.batch.owner)

    def _run(self, run: BatchRun) -> None:
        """Runs one batch. If that fails, `look` later starts it again from its state on disk."""
        with surviving("a batch"), suppress(StoreUnavailableError):
            try:
                run.run()
                del self._runs[run.batch.id]
                self._measure(run.batch.owner)
                return
            except OSError as error:
                _log.error("%s cannot go on for now: %s", run.batch.id, error.strerror)
        gevent.sleep(RETRY_SECONDS)
        self._runs.pop(run.batch.id, None)
