"""One batch, from the check of its file to its result files. It can be resumed at any point."""

import logging
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

import gevent
from gevent.event import Event

from llm_server.accounts.callers import Caller, Callers
from llm_server.batches.folder import BatchFolder, off_loop
from llm_server.batches.input_file import Line, check_file, parse_line, read_lines
from llm_server.batches.journal import Journal
from llm_server.batches.lines import (
    AdmittedLine,
    Answer,
    StaleCallerError,
    admit_line,
    answer_of,
    refusal_of,
)
from llm_server.batches.records import FINAL, MAX_FILE_BYTES, Batch, File
from llm_server.policy.grammar_cost import QUICK_READING_MS
from llm_server.protocol.errors import ApiError, engine_unavailable
from llm_server.protocol.events import new_id
from llm_server.reports.request_ids import tagged
from llm_server.runtime.process import Process
from llm_server.store.batches import BatchBooks
from llm_server.store.connection import StoreUnavailableError
from llm_server.worker.crashes import crashed

# A batch keeps this many lines waiting in the queue, so that the engine never has to wait for one.
WAITING_LINES = 8
# A batch starts no more lines while its waiting and running lines, with their expected replies,
# take this much memory.
MOST_OPEN_BYTES = 24 * 1024 * 1024
# A line goes to the error file once it has failed this often with the status 500 or 502.
MOST_TRIES = 3
PAUSE_SECONDS = 1.0
# After this long, Redis has written the commands that it received to its own disk.
REDIS_SAVES_SECONDS = 3.0

_log = logging.getLogger(__name__)


class BatchRun:
    """Runs one batch.

    `lacks_room` returns a message if the owner or the server is out of storage, and else None.
    """

    def __init__(
        self,
        process: Process,
        folder: BatchFolder,
        batch: Batch,
        lacks_room: Callable[[], str | None],
        schema_pauses: dict[str, float],
    ) -> None:
        self._schema_pauses = schema_pauses  # by user: when a slow schema's pause ends
        self.batch = batch
        self.wants_turn = batch.status not in FINAL  # it has lines that are yet to get a ticket
        self.has_turn = False
        self._process = process
        self._folder = folder
        self._lacks_room = lacks_room
        self._journal = Journal(folder, batch)
        self._callers = Callers(process.store)
        self._caller: Caller | None = None
        self._open: dict[int, AdmittedLine] = {}
        self._again: deque[Line] = deque()
        self._failures: Counter[int] = Counter()
        self._changed = Event()
        # Set if the batch must end early: its final status, and the error message for unanswered
        # lines.
        self._ending: tuple[str, str] | None = None
        self._is_left = False
        self._is_watched = True
        self._rest_until = 0.0
        self._progress: deque[tuple[float, int]] = deque(maxlen=120)

    def leave(self) -> None:
        """Stops working on the batch in this process, without ending the batch.

        Unanswered lines are not charged. They are run again when the batch is resumed.
        """
        self._is_left = True
        self._interrupt()

    def run(self) -> None:
        batch = self.batch
        off_loop(self._journal.load)
        if batch.status not in FINAL:
            self._charge_what_redis_lost()
        while not batch.total and batch.status not in FINAL:
            if self._is_left:
                return
            self._begin()
        if batch.status not in FINAL:
            watcher = gevent.spawn(self._watch)
            try:
                self._feed()
            finally:
                self.wants_turn = False
                self._interrupt()
                while self._open:
                    gevent.sleep(0.02)
                self._is_watched = False
                watcher.join()
            if self._is_left:
                return
            self._finish()
        self.wants_turn = False
        while not self._is_left:
            gevent.sleep(REDIS_SAVES_SECONDS)
            if not self._charge_what_redis_lost():
                off_loop(self._folder.dequeue, batch.id, batch.owner)
                BatchBooks(self._process.store).forget(batch.id)
                return

    def _begin(self) -> None:
        """Checks the file, once the owner has room for results. Until then no line gets an answer.

        Otherwise a member could fill the disk with the error files of cancelled batches.
        """
        batch = self.batch
        if not (cause := self._lacks_room()):
            batch.paused = None
            self._check_file()
            return
        self._look_for_an_end()
        if self._ending:
            batch.enter(self._ending[0], time.time())
        if self._ending or batch.paused != cause:
            batch.paused = cause
            self._save()
        gevent.sleep(0 if self._ending else PAUSE_SECONDS)

    def _check_file(self) -> None:
        batch, longest = self.batch, self._process.config.http.max_body_bytes
        path = self._folder.part(batch, "input")
        count, batch.errors = off_loop(check_file, path, batch.endpoint, longest)
        batch.total = 0 if batch.errors else count
        batch.enter("failed" if batch.errors else "in_progress", time.time())
        self._save()

    def _unanswered(self) -> Iterator[Line]:
        texts = enumerate(read_lines(self._folder.part(self.batch, "input"), MAX_FILE_BYTES))
        answered, endpoint = self._journal.answered, self.batch.endpoint
        lines = (
            parse_line(at, text, endpoint) for at, (_, text) in texts if text and at not in answered
        )

        def some() -> list[Line]:
            taken: list[Line] = []
            while (
                len(taken) < 64
                and sum(len(one.body) for one in taken) < 2**20
                and (line := next(lines, None))
            ):
                taken.append(line)
            return taken

        while taken := off_loop(some):
            yield from taken

    def _feed(self) -> None:
        lines = self._unanswered()
        self._look_for_an_end()
        while not (
            self._ending or self._is_left or len(self._journal.answered) == self.batch.total
        ):
            self._changed.clear()
            if not self._may_add():
                self._changed.wait(0.1)
            elif line := self._again.popleft() if self._again else next(lines, None):
                self._start(line)
            elif self._open:
                self.wants_turn = False
                self._changed.wait(1)
            else:
                return

    def _may_add(self) -> bool:
        rest_until = max(self._rest_until, self._schema_pauses.get(self.batch.user, 0))
        if (self.wants_turn and not self.has_turn) or time.monotonic() < rest_until:
            return False
        if cause := self._lacks_room():
            self.batch.paused = cause
            return False
        waiting = sum(one.request.waiting for one in self._open.values())
        return (
            waiting < WAITING_LINES
            and sum(one.bytes for one in self._open.values()) < MOST_OPEN_BYTES
        )

    def _start(self, line: Line) -> None:
        try:
            caller = self._caller = self._caller or self._find_caller()
            secret = self._process.store.disguise("request ids").encode()
            admitted = admit_line(
                self._process,
                caller,
                self.batch,
                line,
                tagged(new_id(), caller.who.payer, secret, caller.created),
            )
        except StaleCallerError:
            self._caller = None
            self._again.appendleft(line)
        except Exception as failure:
            error = failure if isinstance(failure, ApiError) else crashed(failure, self.batch.id)
            if error.status in (429, 503) or self._ending:
                self._pause(line, error.message)
            else:
                self._write(line, refusal_of(self.batch, line, error))
        else:
            self._open[line.index], self.batch.paused = admitted, None
            gevent.spawn(self._run_line, admitted)
            if admitted.plan.grammar_ms > QUICK_READING_MS:
                # A slow schema stalls the engine's other streams, so pause as a live sender would
                # have to.
                self._schema_pauses[caller.who.payer] = (
                    time.monotonic() + admitted.plan.grammar_ms / 30
                )

    def _run_line(self, admitted: AdmittedLine) -> None:
        line, request = admitted.line, admitted.request
        bill = request.bill(engine_unavailable())  # nothing, unless its answer is on disk
        try:
            answer = admitted.run(self.batch, bool)
            if self._write(line, answer):
                bill = answer[0].bill or bill
        except Exception as failure:
            error = (
                failure if isinstance(failure, ApiError) else crashed(failure, admitted.ticket.id)
            )
            self._failures[line.index] += error.status in (500, 502)
            if error.status < 500 or self._failures[line.index] >= MOST_TRIES:
                self._write(line, refusal_of(self.batch, line, error))
            elif error.code == "queue_timeout":
                self._again.append(line)
            else:
                self._pause(line, error.message)
        finally:
            request.settle_quietly(bill)
            del self._open[line.index]
            self._changed.set()

    def _write(self, line: Line, answer: Answer) -> bool:
        try:
            self._journal.add(answer)
        except OSError as error:
            self._pause(line, f"The server cannot write its results: {error.strerror}.", 5)
            return False
        self._process.counters.add(f"batch_lines\t{answer[0].kind}")
        return True

    def _pause(self, line: Line, cause: str, seconds: float = PAUSE_SECONDS) -> None:
        self._again.append(line)
        self._rest_until = time.monotonic() + seconds
        # Report the batch as paused only if no other line is open. Otherwise the usual cause is the
        # quota that those lines have reserved, which they soon give back.
        self.batch.paused = cause if self._open.keys() <= {line.index} else self.batch.paused

    def _find_caller(self) -> Caller:
        batch = self.batch
        try:
            return self._callers.of_batch(batch, self._process.config)
        except ApiError as error:
            if error.status < 500:
                batch.errors = [{"code": error.code, "message": error.message}]
                self._end("cancelled", f"The batch was stopped. {error.message}")
            raise

    def _watch(self) -> None:
        """Notices what ends the batch, and saves its progress."""
        batch, saved = self.batch, None
        while self._is_watched:
            self._look_for_an_end()
            now, done = time.time(), batch.completed + batch.failed
            self._progress.append((now, done))
            since, before = self._progress[0]
            rate = (done - before) / (now - since) if done > before else 0
            batch.expected_end = (
                round(now + (batch.total - done) / rate) if rate and not batch.paused else None
            )
            if saved != (saved := (done, batch.paused, bool(batch.expected_end))):
                with suppress(OSError):
                    self._save()
            gevent.sleep(0.5)

    def _look_for_an_end(self) -> None:
        if moment := self._folder.cancelled_at(self.batch):
            self.batch.enter("cancelling", moment)
            self._end("cancelled", "The batch was cancelled before this request was run.")
        elif time.time() >= self.batch.expires_at:
            self._end("expired", "The batch's window ended before this request was run.")
        elif self.has_turn or self._open or not self._caller:
            with suppress(ApiError):
                self._caller = self._find_caller()

    def _end(self, status: str, message: str) -> None:
        self._ending = self._ending or (status, message)
        self._interrupt()

    def _interrupt(self) -> None:
        for admitted in self._open.values():
            admitted.cancellation.cancel(engine_unavailable())
        self._changed.set()

    def _finish(self) -> None:
        batch, journal = self.batch, self._journal
        status, message = self._ending or ("completed", "")
        rest, error = self._unanswered(), {"code": f"batch_{status}", "message": message}
        while answers := [answer_of(batch, line, None, error) for line in islice(rest, 500)]:
            journal.add(*answers)
        off_loop(journal.trim)
        now = int(time.time())
        for kind in filter(journal.sizes.get, ("output", "errors")):
            name, size = f"{batch.id}_{kind}.jsonl", journal.sizes[kind]
            result = File(
                batch.result_id(kind), name, "batch_output", size, now, now + batch.keep_seconds
            )
            with suppress(FileExistsError):  # a crash came between this and the batch's record
                os.link(
                    self._folder.part(batch, kind), self._folder.content(batch.owner, result.id)
                )
            off_loop(self._folder.write, batch.owner, result)
        with suppress(StoreUnavailableError):
            self._charge_what_redis_lost()
        batch.enter("finalizing", now)
        batch.enter(status, now)
        self._save()
        _log.info(
            "%s is %s: %d lines answered, %d not", batch.id, status, batch.completed, batch.failed
        )

    def _save(self) -> None:
        off_loop(self._folder.write, self.batch.owner, self.batch)

    def _charge_what_redis_lost(self) -> bool:
        """Charges the lines that the journal has billed but Redis does not know as paid.

        That happens after a crash, or when Redis loses its last writes. Returns whether there were
        any.
        """
        unpaid = set(BatchBooks(self._process.store).unpaid(self.batch.id, self._journal.billed))
        entries = (entry for entry, _ in self._journal.entries() if entry.index in unpaid)
        while unpaid and (some := off_loop(lambda: list(islice(entries, 100)))):
            for entry in some:
                if entry.ticket and entry.bill:
                    self._process.queue.charge_once(entry.ticket, entry.bill)
        return bool(unpaid)
