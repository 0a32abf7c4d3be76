"""Feeds a batch's unanswered rows to the queue, and puts their answers in its journal.

It goes through the file in *passes*. A row that cannot be answered now is left for the next pass.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

import gevent
from gevent.event import Event

from llm_server.accounts.callers import Caller
from llm_server.batches.answers import refusal_of
from llm_server.batches.folder import off_loop
from llm_server.batches.input_file import Row, read_rows
from llm_server.batches.journal import Answer, Journal
from llm_server.batches.records import Batch
from llm_server.batches.rows import (
    AdmittedRow,
    ModelAwayError,
    StaleCallerError,
    Wish,
    admit_row,
    model_for,
    wish_for_context,
)
from llm_server.policy.changes import Changes
from llm_server.policy.grammar_cost import QUICK_READING_MS
from llm_server.protocol.errors import ApiError, engine_unavailable
from llm_server.protocol.events import new_id
from llm_server.reports.request_ids import tagged
from llm_server.runtime.process import Process
from llm_server.worker.crashes import crashed

# A batch keeps this many rows waiting in the queue, so that the engine never has to wait for one.
WAITING_ROWS = 8
# A batch starts no more rows while its waiting and running rows, with their expected replies, take
# this much memory.
MOST_OPEN_BYTES = 24 * 1024 * 1024
# A row goes to the error file once it has failed this often with the status 500 or 502.
MOST_TRIES = 3
PAUSE_SECONDS = 1.0
_READ_ROWS, _READ_BYTES = 64, 2**20  # at a time

_log = logging.getLogger(__name__)


class Stage(Enum):
    """What a feeder is doing. Of one owner's batches, only the oldest that is FEEDING may."""

    FEEDING = auto()
    BLOCKED = auto()  # the rows that are left wait for a model that is away
    DRAINING = auto()  # each row is answered, or has a ticket


class Feeder:
    """Runs the rows of one batch."""

    def __init__(
        self,
        process: Process,
        batch: Batch,
        input_file: Path,
        journal: Journal,
        caller: Callable[[bool], Caller],  # with True, it is read anew
        lack_of_room: Callable[[], str | None],
        schema_pauses: dict[str, float],  # by user: when the pause after a slow schema ends
    ) -> None:
        self._process = process
        self._batch = batch
        self._input_file = input_file
        self._journal = journal
        self._caller = caller
        self._lack_of_room = lack_of_room
        self._schema_pauses = schema_pauses
        self.stage = Stage.FEEDING
        self.has_turn = False
        self.open: dict[int, AdmittedRow] = {}
        self._is_stopped = self._has_disk_failed = False
        self._changed = Event()
        self._failures = Counter[int]()
        self._rest_until = 0.0
        self._away: set[Wish] = set()  # what this pass has found that no model can give now
        self._too_long: set[int] = set()  # the rows that wait for their model's usual context
        self._has_rows_to_retry = False
        self.waits_for_operator = False  # it is BLOCKED by an absence that the operator has planned

    def stop(self) -> None:
        """The open rows end unanswered, and cost nothing."""
        self._is_stopped = True
        for admitted in self.open.values():
            admitted.cancellation.cancel(engine_unavailable())
        self._changed.set()

    def feed(self) -> None:
        """Returns when every row is answered, or after `stop`. No row is open by then."""
        try:
            while not self._is_stopped and len(self._journal.answered) < self._batch.total:
                self._make_a_pass()
                self._wait_for_the_next_pass()
            while not self._is_stopped and not self._write():
                gevent.sleep(PAUSE_SECONDS)
        finally:
            self.stage = Stage.DRAINING
            self.stop()
            while self.open:
                gevent.sleep(0.02)

    def unanswered(self) -> Iterator[list[Row]]:
        """The rows that are left, a few at a time."""
        rows = read_rows(self._input_file, self._batch.endpoint, self._journal.answered)

        def read_some() -> list[Row]:
            taken, size = [], 0
            for row in rows:
                taken.append(row)
                if len(taken) == _READ_ROWS or (size := size + len(row.body)) > _READ_BYTES:
                    break
            return taken

        while taken := off_loop(read_some):
            yield taken

    def _make_a_pass(self) -> None:
        self.stage, self._away, self.waits_for_operator = Stage.FEEDING, set(), False
        self._has_rows_to_retry = False
        for rows in self.unanswered():
            for row in rows:
                if row.index in self._too_long and self._waits_for_context(row):
                    continue
                while self._wait_for_room(row) and not self._start(row):
                    self._rest_until = time.monotonic() + PAUSE_SECONDS
            if self._is_stopped:
                return

    def _wait_for_the_next_pass(self) -> None:
        while not self._is_stopped and (self.open or self._is_blocked()):
            self.stage = Stage.BLOCKED if self._away else Stage.DRAINING
            self._changed.clear()
            self._changed.wait(PAUSE_SECONDS)

    def _is_blocked(self) -> bool:
        """Whether another pass would find all the rows that are left still without their model."""
        if self._has_disk_failed:
            self._write()
        if self._has_rows_to_retry:
            return False
        absences = []
        for wish in self._away:
            try:
                self._model_for(wish)
            except ModelAwayError as away:
                self._batch.paused = str(away)
                absences.append(away)
                continue
            except ApiError:
                pass  # the next pass will meet this too, and deal with it
            return False
        self.waits_for_operator = any(one.is_planned for one in absences)
        return bool(absences)

    def _model_for(self, wish: Wish) -> str:
        return model_for(self._batch, wish, self._caller(False), self._process.catalog, Changes())

    def _waits_for_context(self, row: Row) -> bool:
        """For a row that was too long: whether it is left until its model has all its memory."""
        try:
            self._model_for(wish_for_context(row))
        except ModelAwayError as away:
            self._away.add(away.wish)
            self._too_long.add(row.index)
            return True
        except ApiError:
            pass  # then the row's own error stands
        return False

    def _wait_for_room(self, row: Row) -> bool:
        """Returns True when the row may start, or False after `stop`."""
        while not self._is_stopped and not self._may_start(row):
            self._changed.clear()
            self._changed.wait(0.1)
        return not self._is_stopped

    def _may_start(self, row: Row) -> bool:
        # A row's last try runs alone, so one that crashes the engine takes no other with it.
        if self.open and any(map(self._is_last_try, (row.index, *self.open))):
            return False
        rest_until = max(self._rest_until, self._schema_pauses.get(self._batch.user, 0))
        if not self.has_turn or time.monotonic() < rest_until:
            return False
        if self._has_disk_failed and not self._write():
            return False
        if cause := self._lack_of_room():
            self._batch.paused = cause
            return False
        waiting = sum(one.request.waiting for one in self.open.values())
        size = sum(one.bytes for one in self.open.values())
        return waiting < WAITING_ROWS and size < MOST_OPEN_BYTES

    def _is_last_try(self, index: int) -> bool:
        return self._failures[index] == MOST_TRIES - 1

    def _start(self, row: Row) -> bool:
        """Returns False if the same row is to be tried again, as when the quota is spent."""
        try:
            admitted = self._admit(row)
        except ModelAwayError as away:
            self._away.add(away.wish)
            self._pause(str(away))
            return True
        except Exception as failure:
            error = _as_api_error(failure, self._batch.id)
            if error.status in (429, 503) or self._is_stopped:
                self._pause(error.message, error.retry_after if error.status == 429 else None)
                return False
            self._refuse(row, error)
            return True
        self.open[row.index], self._batch.paused, self._batch.resumes_at = admitted, None, None
        gevent.spawn(self._run, admitted)
        if (milliseconds := admitted.request.plan.grammar_ms) > QUICK_READING_MS:
            # A slow schema stalls the engine's other streams, so pause as a live sender has to.
            self._schema_pauses[self._batch.user] = time.monotonic() + milliseconds / 30
        if self._is_stopped:  # while it was being admitted
            admitted.cancellation.cancel(engine_unavailable())
        return True

    def _admit(self, row: Row) -> AdmittedRow:
        caller, secret = self._caller(False), self._process.store.disguise("request ids").encode()
        while True:
            request_id = tagged(new_id(), caller.who.payer, secret, caller.created)
            with suppress(StaleCallerError):
                return admit_row(self._process, caller, self._batch, row, request_id)
            caller = self._caller(True)

    def _run(self, admitted: AdmittedRow) -> None:
        row, request = admitted.row, admitted.request
        bill = request.bill(engine_unavailable())  # nothing, unless its answer is on disk
        try:
            answer = admitted.run(self._batch, lambda: self._caller(False))
            is_left = admitted.was_cut_by_context and self._waits_for_context(row)
            if not is_left and self._write(answer):
                bill = answer.entry.bill or bill
        except Exception as failure:
            bill = request.bill(engine_unavailable())  # free, but it may have cost money
            error = _as_api_error(failure, admitted.ticket.id)
            self._failures[row.index] += error.status in (500, 502)
            if error.status < 500 or self._failures[row.index] >= MOST_TRIES:
                self._refuse(row, error)
            else:
                self._has_rows_to_retry = True
                if error.code != "queue_timeout":
                    self._rest_until = time.monotonic() + PAUSE_SECONDS
        finally:
            request.settle_quietly(bill)
            del self.open[row.index]
            self._changed.set()

    def _refuse(self, row: Row, error: ApiError) -> None:
        if not (error.code == "context_length_exceeded" and self._waits_for_context(row)):
            self._write(refusal_of(self._batch.id, row, error))

    def _write(self, *answers: Answer) -> bool:
        """Returns whether all answers so far are on disk. Those that are not are tried again."""
        for answer in answers:
            self._process.counters.add(f"batch_lines\t{answer.entry.kind}")
        try:
            self._journal.add(*answers)
        except OSError as error:
            if not self._has_disk_failed:
                _log.error("%s waits, as its results cannot be written: %s", self._batch.id, error)
            self._has_disk_failed, self._rest_until = True, time.monotonic() + PAUSE_SECONDS
            self._batch.paused = f"The server cannot write its results: {error.strerror}."
            return False
        self._has_disk_failed = False
        return True

    def _pause(self, cause: str, seconds: float | None = None) -> None:
        # While other rows are open, the usual cause is the quota that they have reserved, which
        # they soon give back.
        if not self.open:
            self._batch.paused = cause
            self._batch.resumes_at = round(time.time() + seconds) if seconds else None


def _as_api_error(failure: Exception, name: str) -> ApiError:
    return failure if isinstance(failure, ApiError) else crashed(failure, name)
