"""One batch, from the check of its file to its result files. It can be resumed at any point."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import gevent

from llm_server.accounts.callers import Caller, Callers
from llm_server.batches.answers import answer_of, commonest_error, errors_of_unrun
from llm_server.batches.feeder import Feeder, Stage
from llm_server.batches.folder import BatchFolder, off_loop
from llm_server.batches.input_file import check_file
from llm_server.batches.journal import RESULTS, Journal
from llm_server.batches.records import FINAL, Batch, File, Unrun
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json
from llm_server.runtime.process import Process
from llm_server.store.batches import BatchBooks
from llm_server.store.connection import StoreUnavailableError

WATCH_SECONDS = 0.5
# After this long, Redis has written the commands that it received to its own disk.
REDIS_SAVES_SECONDS = 3.0

_log = logging.getLogger(__name__)


class _Ending(NamedTuple):
    """How a batch ends."""

    status: str
    message: str = ""  # for the rows that were not answered

    @property
    def error(self) -> Json:
        return {"code": f"batch_{self.status}", "message": self.message}


class BatchRun:
    """Takes one batch through its statuses.

    `lack_of_room` returns a message if the owner or the server is out of storage, and else None.
    """

    def __init__(
        self,
        process: Process,
        folder: BatchFolder,
        batch: Batch,
        lack_of_room: Callable[[], str | None],
        schema_pauses: dict[str, float],
    ) -> None:
        self.batch = batch
        self._process = process
        self._folder = folder
        self._lack_of_room = lack_of_room
        self._input_file = folder.part(batch, "input")
        self._journal = journal = Journal(folder, batch)
        self.feeder = Feeder(
            process, batch, self._input_file, journal, self._caller, lack_of_room, schema_pauses
        )
        self._known_caller: Caller | None = None
        self._ending: _Ending | None = None  # set if it must end early
        self._is_left = self._is_fed = False

    def leave(self) -> None:
        """Stops working on the batch in this process, without ending the batch.

        Unanswered rows are not charged. They are run again when the batch is resumed.
        """
        self._is_left = True
        self.feeder.stop()

    def run(self) -> None:
        batch = self.batch
        if batch.status not in FINAL and not batch.total:
            self._check_file()
        off_loop(self._journal.load)
        if batch.status not in FINAL:
            self._charge_what_redis_lost()
            self._feed()
            if self._is_left:
                return
            self._finish(self._ending or _Ending("completed"))
        self.feeder.stage = Stage.DRAINING
        self._leave_the_queue()

    def _check_file(self) -> None:
        batch, longest = self.batch, self._process.config.http.max_body_bytes
        count, batch.errors = off_loop(check_file, self._input_file, batch.endpoint, longest)
        batch.total = 0 if batch.errors else count
        batch.enter("failed" if batch.errors else "in_progress", time.time())
        self._save()

    def _feed(self) -> None:
        self._look_for_an_end()
        watcher = gevent.spawn(self._watch)
        try:
            self.feeder.feed()
        finally:
            self._is_fed = True
            watcher.join()

    def _caller(self, anew: bool) -> Caller:
        """Ends the batch, and raises, if whoever made it has lost their access."""
        if anew or not self._known_caller:
            try:
                callers = Callers(self._process.store)
                self._known_caller = callers.of_batch(self.batch, self._process.config)
            except ApiError as error:
                if error.status < 500:
                    self.batch.errors = [{"code": error.code, "message": error.message}]
                    self._end(_Ending("cancelled", f"The batch was stopped. {error.message}"))
                raise
        return self._known_caller

    def _watch(self) -> None:
        """Notices what ends the batch, and saves its progress."""
        batch, progress, saved = self.batch, deque[tuple[float, int]](maxlen=120), None
        while not self._is_fed:
            self._look_for_an_end()
            now, done = time.time(), batch.completed + batch.failed
            if progress and self.feeder.waits_for_operator:
                batch.seconds_held += now - progress[-1][0]
            progress.append((now, done))
            since, before = progress[0]
            batch.expected_end = None
            if done > before and not batch.paused:
                seconds_for_a_row = (now - since) / (done - before)
                batch.expected_end = round(now + (batch.total - done) * seconds_for_a_row)
            minutes_held = batch.seconds_held // 60
            shown = done, batch.paused, bool(batch.expected_end), len(batch.models), minutes_held
            if shown != saved:
                with suppress(OSError):
                    self._save()
                    saved = shown
            gevent.sleep(WATCH_SECONDS)

    def _look_for_an_end(self) -> None:
        if moment := self._folder.cancelled_at(self.batch):
            self.batch.enter("cancelling", moment)
            who = "the staff" if self._folder.was_cancelled_by_staff(self.batch) else "its owner"
            cause = f"The batch was cancelled by {who} before this request was run."
            self._end(_Ending("cancelled", cause))
        elif time.time() >= self.batch.expires_at:
            self._end(_Ending("expired", "The batch's window ended before this request was run."))
        else:
            with suppress(ApiError):
                self._caller(anew=True)

    def _end(self, ending: _Ending) -> None:
        self._ending = self._ending or ending
        self.feeder.stop()

    def _finish(self, ending: _Ending) -> None:
        batch, journal = self.batch, self._journal
        if journal.answered or not self._lack_of_room():
            for rows in self.feeder.unanswered():
                journal.add(*(answer_of(batch.id, row, None, ending.error) for row in rows))
            journal.add()
            off_loop(journal.trim)
            for kind in filter(journal.sizes.get, RESULTS):
                self._list_result(kind, kind, journal.sizes[kind])
        else:
            # Writing it out would let a member fill the disk with cancelled batches' error files.
            unrun, batch.failed = Unrun(batch.id, batch.endpoint, ending.error), batch.total
            size = off_loop(sum, map(len, errors_of_unrun(unrun, self._input_file)))
            self._list_result("errors", "input", size, unrun)
        with suppress(StoreUnavailableError):
            self._charge_what_redis_lost()
        errors = self._folder.part(batch, "errors")
        batch.end_cause = ending.message or off_loop(commonest_error, errors)
        batch.enter("finalizing", time.time())
        batch.enter(ending.status, time.time())
        self._save()
        counts = batch.completed, batch.failed
        _log.info("%s is %s: %d lines answered, %d not", batch.id, ending.status, *counts)

    def _list_result(self, kind: str, part: str, size: int, unrun: Unrun | None = None) -> None:
        batch, folder, now = self.batch, self._folder, int(time.time())
        name, end = f"{batch.id}_{kind}.jsonl", now + batch.keep_seconds
        result = File(batch.result_id(kind), name, "batch_output", size, now, end, unrun)
        folder.delete_file(batch.owner, result.id)  # a crash may have come before the batch's end
        os.link(folder.part(batch, part), folder.content(batch.owner, result.id))
        off_loop(folder.write, batch.owner, result)

    def _leave_the_queue(self) -> None:
        """Keeps the journal until Redis has all of its charges on disk."""
        while not self._is_left:
            gevent.sleep(REDIS_SAVES_SECONDS)
            if not self._charge_what_redis_lost():
                off_loop(self._folder.dequeue, self.batch.id, self.batch.owner)
                BatchBooks(self._process.store).forget(self.batch.id)
                return

    def _save(self) -> None:
        off_loop(self._folder.save_progress, self.batch)

    def _charge_what_redis_lost(self) -> bool:
        """Charges the rows that the journal has billed but Redis does not know as paid.

        That happens after a crash, when Redis loses its last writes, or when an answer had to wait
        for the disk. Returns whether there were any.
        """
        unpaid = set(BatchBooks(self._process.store).unpaid(self.batch.id, self._journal.billed))
        entries = (entry for entry, _ in self._journal.entries() if entry.index in unpaid)
        while unpaid and (some := off_loop(lambda: list(islice(entries, 100)))):
            for entry in some:
                if entry.ticket and entry.bill:
                    self._process.queue.charge_once(entry.ticket, entry.bill)
        return bool(unpaid)
