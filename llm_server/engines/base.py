"""What every kind of engine offers a worker."""

import io
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import gevent
import requests

from llm_server.config.engine_settings import EngineSettings, has_version
from llm_server.config.settings import MIB
from llm_server.engines.control import (
    Cancellation,
    EngineFaultError,
    Events,
    OutOfFilesError,
    raise_if_out_of_files,
)
from llm_server.engines.http import Call, HttpClient
from llm_server.engines.watchdog import Activity, Watchdog
from llm_server.policy.costs import Prices
from llm_server.policy.model import Abilities
from llm_server.protocol.events import Delta, Json, Usage
from llm_server.protocol.job import Job
from llm_server.standalone.pacer.contract import LONGEST_REST

CONTROL_SECONDS = 5.0
MAX_REPLY_BYTES = 256 * MIB
# From an engine that a member runs: a reply to a job, and to a check.
MAX_BORROWED_REPLY_BYTES, MAX_BORROWED_CHECK_BYTES = 32 * MIB, MIB
SAMPLE_SECONDS = 0.25  # several steps of an engine on a GPU

Discovery = tuple[dict[str, int | None], str | None]  # context length by model, and the task


@dataclass(frozen=True, slots=True)
class CacheBlocks:
    """What vLLM says about the blocks that its KV cache is made of."""

    count: int  # of all ranks
    size: int  # in tokens
    full_requests: float  # how many requests as long as the context fit one rank
    ranks: int = 1  # copies of the model, with data parallelism
    has_mamba: bool = False


@dataclass(frozen=True, slots=True)
class Vitals:
    """What an engine says about itself at one moment."""

    progress: tuple[float, ...]  # numbers that change whenever it does any work
    requests: float | None  # running and waiting
    kv_tokens: int | None  # the size of its KV cache
    waiting: float = 0  # those of its requests that are in its own queue
    pacer: str | None = None  # as in EngineCard
    blocks: CacheBlocks | None = None
    ram_tokens: int | None = None  # the size of its cache in RAM
    prices: Prices | None = None
    ram_hits: int = 0  # the tokens that it has found in RAM since its start


class Engine:
    """One inference server: how to call it, and what this process has seen of its progress."""

    abilities: ClassVar[Abilities]

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.client = HttpClient(settings.url, settings.api_key)
        self.progress_at = 0.0  # the last moment after which it is known to have done work
        self.queued_at = 0.0  # when it last said that requests wait in it
        self.open_calls = 0
        self.vitals: Vitals | None = None
        self.probe_model = ""
        self.probe_task: str | None = None
        self._observed_at = 0.0
        self._examination: gevent.Greenlet[..., Activity] | None = None

    @property
    def reports_progress(self) -> bool:
        return bool(self.vitals and self.vitals.progress)

    @property
    def pacer(self) -> str | None:
        """The state of the engine's pacer: "on", "unsuited", "failed", or None if it has none.

        The engine's own report comes first. Without one, `pacing: true` is believed for an engine
        that the operator runs, or launches with their own command.
        """
        launch = self.settings.launch
        is_promised = self.settings.pacing and (not launch or launch.command)
        return (self.vitals and self.vitals.pacer) or ("on" if is_promised else None)

    def longest_rest(self, job: Job) -> float:
        """The seconds for which the pacer may let this job wait between two tokens."""
        return LONGEST_REST if job.priority and self.pacer == "on" else 0

    def check_health(self) -> None:
        """Raises requests.RequestException unless the engine answers."""
        raise NotImplementedError

    def doubt(self) -> None:
        """A call has failed, so the next health check must really ask the engine."""

    def discover(self) -> Discovery:
        raise NotImplementedError

    def run(self, job: Job, totals: Usage, cancellation: Cancellation) -> Events:
        """Makes one call, and sets `totals` if the engine gives a final count."""
        raise NotImplementedError

    def ask_for_a_token(self, timeout: float) -> bool:
        raise NotImplementedError

    def prompt_format(self, job: Job) -> Json | None:
        """The model's chat template, for an engine that renders no chats. It may take a while."""
        return None

    def adds_start_token(self, job: Job) -> bool:
        """Whether it puts a token before each prompt, and cannot be told not to."""
        return False

    def read_vitals(self) -> Vitals | None:
        """None for an engine that tells nothing."""
        return None

    def observe(self, timeout: float = CONTROL_SECONDS) -> None:
        """Reads the vitals. If they have changed, the engine has worked since the last reading."""
        asked_at = time.monotonic()
        with (
            suppress(requests.RequestException, TimeoutError, OutOfFilesError),
            gevent.Timeout(timeout, TimeoutError),
        ):
            vitals = self.read_vitals()
            if vitals and self.vitals and vitals.progress != self.vitals.progress:
                self.progress_at = max(self.progress_at, self._observed_at)
            self.queued_at = asked_at if vitals and vitals.waiting else self.queued_at
            self.vitals, self._observed_at = vitals, asked_at

    def examine(self, timeout: float | None = None) -> Activity:
        """Finds out whether a silent engine is busy, idle or hung.

        It first checks whether the engine's counters move, and asks for a token only if they do
        not, because in a full engine that request would wait in the queue.
        """
        began = time.monotonic()
        timeout = timeout or self.settings.between_tokens_timeout_seconds
        if self.reports_progress:
            timeout = min(timeout, CONTROL_SECONDS)
            self.observe(timeout / 2)
            gevent.sleep(SAMPLE_SECONDS)
            self.observe(timeout / 2)
            if self.progress_at >= began:
                return Activity.BUSY
        empty = self.vitals is not None and self.vitals.requests == 0
        try:
            if self.ask_for_a_token(timeout):
                self.progress_at = time.monotonic()
                return Activity.IDLE if empty else Activity.ANSWERS
        except OutOfFilesError:
            return Activity.BUSY
        except requests.RequestException:
            pass
        self.observe(min(timeout, CONTROL_SECONDS) / 2)
        return Activity.BUSY if self.progress_at >= began else Activity.HUNG

    def start_examining(self) -> "gevent.Greenlet[..., Activity]":
        """All the calls that wait at one time share one examination."""
        if self._examination is None or self._examination.ready():
            self._examination = gevent.spawn(self.examine)
        return self._examination

    def makes_tokens(self, timeout: float | None = None) -> bool:
        """Whether the engine is working. This detects a hung engine, unlike its health check."""
        return self.examine(timeout) is not Activity.HUNG

    def request(
        self, method: str, path: str, timeout: float = CONTROL_SECONDS, **content: Any
    ) -> requests.Response:
        base = self.settings.url
        url = base + (path.removeprefix("/v1") if has_version(base) else path)
        # A new connection each time, so that a stale one is never taken for a dead engine.
        with requests.Session() as session:
            session.trust_env = False  # generation takes no proxy, so neither do the checks
            if self.settings.api_key:
                session.headers["Authorization"] = f"Bearer {self.settings.api_key}"
            try:
                send = partial(session.request, method, url, timeout=timeout, allow_redirects=False)
                if self.settings.run_by:
                    with gevent.Timeout(2 * timeout, requests.Timeout("it answers too slowly")):
                        return _with_small_body(send(stream=True, **content))
                return send(**content)
            except OSError as error:
                raise_if_out_of_files(error)
                raise

    @contextmanager
    def sending(self, call: Call, cancellation: Cancellation) -> Iterator[None]:
        """Sends the call. While its reply is read, a cancellation breaks the connection."""
        cancellation.interrupt = call.abort
        self.open_calls += 1
        try:
            cancellation.check()
            call.send()
            yield
        except EngineFaultError:
            cancellation.check()
            raise
        finally:
            self.open_calls -= 1
            cancellation.interrupt = None
            call.close()

    def pieces(self, call: Call, cancellation: Cancellation) -> Generator[bytes, None, None]:
        """The reply's body as it arrives, and b"" at least once a tick."""
        with self.sending(call, cancellation):
            while not call.complete:
                yield call.read()

    def whole_body(
        self, call: Call, job: Job, cancellation: Cancellation
    ) -> Generator[list[Delta], None, bytes]:
        body, watchdog = bytearray(), Watchdog(self, job)
        with closing(self.pieces(call, cancellation)) as pieces:
            for piece in pieces:
                body += piece
                if len(body) > (
                    MAX_BORROWED_REPLY_BYTES if self.settings.run_by else MAX_REPLY_BYTES
                ):
                    raise EngineFaultError("The engine's reply is too large.")
                if not call.complete:
                    watchdog.check()
                    yield []
        if call.status == 200:
            self.progress_at = time.monotonic()
        return bytes(body)


def _with_small_body(response: requests.Response) -> requests.Response:
    body = b""
    with response:
        for piece in response.iter_content(65536):
            if len(body := body + piece) > MAX_BORROWED_CHECK_BYTES:
                raise requests.RequestException("its answer is too large")
    copy = requests.Response()
    copy.status_code, copy.headers, copy.raw = (
        response.status_code,
        response.headers,
        io.BytesIO(body),
    )
    copy.url, copy.reason = response.url, response.reason
    return copy
