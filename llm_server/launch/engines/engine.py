"""One engine that we launch: on loopback, with a random key, restarted when it dies or hangs."""

import logging
import math
import re
import secrets
import shlex
import shutil
import socket
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from llm_server.config.settings import Config, Document, EngineSettings, Launch, engine_settings
from llm_server.fleet.monitor import engine_id
from llm_server.launch.children import Child, ChildState, Janitor, LaunchError
from llm_server.launch.engines.diagnosis import diagnose
from llm_server.launch.engines.engine_ram import EngineRam, RamState
from llm_server.launch.engines.families import ModelTraits
from llm_server.launch.engines.guesses import is_passing, is_unexplained, most_sequences, to_give_up
from llm_server.launch.engines.installation import find_vllm
from llm_server.launch.engines.lifecycle import SERVES, Event, after, first_phase
from llm_server.launch.engines.model_files import HubError
from llm_server.launch.engines.pacing import METRICS_VARIABLE, python_path
from llm_server.launch.engines.petals_command import petals_command
from llm_server.launch.engines.ram_cache import Claim
from llm_server.launch.engines.ram_check import Verdict
from llm_server.launch.engines.threads import in_a_thread
from llm_server.launch.engines.vllm_command import VllmStart, adapter_sources, plan_start
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.launch_status import PACER, RAM_CACHE, Phase
from llm_server.policy.validation import pick
from llm_server.protocol.events import Json
from llm_server.standalone.pacer.contract import SCHEDULER
from llm_server.telemetry.log import write_text

START_SECONDS = 3600.0  # the first start downloads the model
STOP_SECONDS = 10.0
HUB_PAUSE_SECONDS = 5.0
UNMEASURED_LOAD_SECONDS = 60.0
_STALE_REPORT_SECONDS = 2.0  # until then, "up" may be said of the process before this one
_WELL_AFTER_SECONDS = 3.0  # longer than the watch for alerts takes to look
# By default Linux gives outgoing connections no port in this range, so an engine's port stays free
# while the engine is not running.
_PORTS = range(61000, 65536)

# What a traceback has, if the engine died in one of our guesses. The first that fits is blamed.
_DIED_IN = {
    RAM_CACHE: (r'offload[\w/]*\.py", line', "vLLM ended with an error in its cache in RAM."),
    PACER: (
        r'pacer/vllm_adapter\.py", line',
        "vLLM ended with an error in a step that the pacer planned.",
    ),
}

_log = logging.getLogger(__name__)


class EngineState(msgspec.Struct):
    """All that is known of a launched engine, as a reload hands it on."""

    name: str
    document: Document  # its entry of `engines:`, with its address and the `launch` that it runs
    adapters: list[str]  # the sources of those that its flags allow for
    child: ChildState
    phase: Phase = Phase.LOADING
    up_since: float = 0
    up_at: float = 0  # the last time that it was known to be well
    busy_at: float = 0
    wanted_since: float | None = None
    load_seconds: float = UNMEASURED_LOAD_SECONDS
    known_down: bool = True  # no report about an earlier process is left
    crashed: bool = False
    failure: str = ""
    failed_at: float = 0
    hopeless: bool = False  # the cause of the failure is known, and trying again will not help
    restart_seen: str | None = None
    restarting: bool = False
    replaced: bool = False  # it leaves as soon as its successor takes requests
    fallback: "EngineState | None" = None  # what comes back if this one does not start
    # Of a vLLM. Its command is empty until the model's files have been read.
    model: ModelTraits = ModelTraits()
    guesses: dict[str, list[str]] = {}  # those that its command has; see guesses.py
    given_up: dict[str, str] = {}  # those that it goes without, each with the failure to blame
    has_served_with: list[str] = []  # guesses, which a failed start is then never blamed on
    last_failed_start: str = ""  # its cause, unless the command has changed since
    most_sequences: int | None = None  # as it asked for, when a start failed
    ram: RamState = msgspec.field(default_factory=RamState)

    def note(self, event: Event) -> None:
        self.phase = after(self.phase, event)

    def fail(self, cause: str) -> None:
        self.failure, self.failed_at = cause, time.monotonic()


class LaunchedEngine:
    """One engine that runs as our child process. With `state`, it is one that exists already."""

    def __init__(
        self,
        settings: EngineSettings,
        launch: Launch,
        config: Config,
        janitor: Janitor,
        state: EngineState | None = None,
    ) -> None:
        self.state = state or _new_state(settings, launch, config, janitor)
        self.launch = launch
        self._config = config
        self.url: str = self.state.document["url"]
        self.api_key: str = self.state.document["api_key"]
        self.settings = replace(settings, url=self.url)
        self.id = engine_id(self.settings)
        self.child = Child.resume(self.state.child, janitor)
        self._planning: Future[VllmStart] | None = None
        self._ram = EngineRam(
            self.state.ram, replace(self.settings, api_key=self.api_key), config.data_dir
        )

    @classmethod
    def resume(cls, state: EngineState, config: Config, janitor: Janitor) -> "LaunchedEngine":
        settings = engine_settings(state.name, state.document)
        assert settings.launch
        return cls(settings, settings.launch, config, janitor, state)

    def configure(self, document: Document) -> None:
        """Takes the new settings, but for those that need a restart."""
        own = pick(self.state.document, "launch", "url", "api_key", "pacing", "ram_cache")
        document = {
            name: value for name, value in document.items() if name not in ("pacing", "ram_cache")
        }
        if document["launch"].get("initial_peers"):  # that kind comes only with its restart
            own["kind"] = self.settings.kind
        self.state.document = document | own
        self.settings = engine_settings(self.state.name, self.state.document)

    def published_traits(self) -> Json:
        """What the web processes cannot learn from the engine itself; see LaunchStatus."""
        model, words = self.state.model, " ".join(self.state.child.command).replace("_", "-")
        if not model.model_type:
            return {}
        pixels = re.findall(r"max-pixels\W+(\d+)", words)
        return {
            "model_type": model.model_type,
            "tools": "--tool-call-parser" in words,
            "reasoning": "--reasoning-parser" in words,
            "images": model.sees_images,
            "image_pixels": int(pixels[-1]) if pixels else None,
            "window": model.window,
            "window_layers": model.window_layers,
        }

    def pending(self, config: Config) -> list[str]:
        """What a restart would change."""
        running = self.state.document["launch"]
        wanted = config.document["engines"][self.state.name]["launch"]
        changed = [
            f"launch.{key}"
            for key in sorted(wanted | running)
            if wanted.get(key) != running.get(key)
        ]
        was_off = self.state.document.get("pacing") is False
        if was_off != (config.engines[self.state.name].pacing is False):
            changed.append("pacing")
        if (
            self.launch.is_vllm
            and self.settings.ram_cache != config.engines[self.state.name].ram_cache
        ):
            changed.append("ram_cache")
        sources = [] if self.launch.command else adapter_sources(self.launch, config, self.settings)
        return changed + (["adapters"] if set(sources) - set(self.state.adapters) else [])

    @property
    def ram_claim(self) -> Claim | None:
        """What it asks of the host's RAM, if anything."""
        state = self.state
        if not (self.settings.ram_cache and self.launch.is_vllm):
            return None
        if state.ram.unsuited or RAM_CACHE in state.given_up:
            return None
        return Claim(self.settings.ram_cache_bytes, state.ram.size if state.phase in SERVES else 0)

    def tend(self, card: EngineCard | None, may_start: bool, rivals: Sequence[Claim]) -> None:
        """Looks after the process once: notes its end, checks its health, or starts it if due.

        `card` is what workers have published about the engine, or None if that is not known.
        `rivals` are the claims on RAM of the engines that can run beside it.
        """
        state = self.state
        state.known_down = state.known_down or bool(card and not card.up)
        if (status := self.child.reap()) is not None:
            self._note_end(status)
        elif state.phase not in (Phase.ASLEEP, Phase.LEAVING) and self.child.running:
            self._check_health(card)
        elif may_start and self.child.due and state.phase in (Phase.LOADING, Phase.FAILED):
            try:
                if state.child.command or self._has_planned():
                    self._empty_metrics_folder()
                    self._size_ram_cache(rivals)
                    self.child.start()
            except HubError as error:
                self.child.state.restart_at = time.monotonic() + HUB_PAUSE_SECONDS
                self._note_failure(str(error), hopeless=False)
            except (LaunchError, OSError) as error:
                self._note_failure(str(error), hopeless=True)

    def _has_planned(self) -> bool:
        """Returns whether vLLM's command line is ready, and starts working it out if needed.

        The work runs in a thread, so that a slow model hub does not block the supervisor.
        """
        state, port = self.state, self.url.rpartition(":")[2]
        if self._planning is None:
            choices = list(state.given_up), state.most_sequences
            self._planning = in_a_thread(
                partial(plan_start, self.launch, port, self._config, self.settings, *choices)
            )
        if not self._planning.done():
            return False
        planning, self._planning = self._planning, None
        start = planning.result()
        state.model, state.guesses = start.model, start.guesses
        state.ram.unsuited = start.ram_unsuited
        state.child.command = [*start.command, *self.launch.args]
        state.child.env |= start.env | dict(self.launch.env)
        state.child.env["PYTHONPATH"] = python_path(self.launch)
        if SCHEDULER in state.child.command:
            metrics = _metrics_folder(self._config, state.name)
            state.child.env.setdefault(METRICS_VARIABLE, str(metrics))
        for name, flags in start.guesses.items():
            write_text(f"{self.child.name}: for {name}, it gets {shlex.join(flags)}")
        return True

    def _size_ram_cache(self, rivals: Sequence[Claim]) -> None:
        """Its flags end the command, and are made anew for each start, by what is free then."""
        state = self.state
        if not self.launch.is_vllm:
            return
        if earlier := state.guesses.pop(RAM_CACHE, None):
            del state.child.command[-len(earlier) :]
        if flags := self._ram.flags_for_start(rivals, RAM_CACHE in state.given_up):
            state.guesses[RAM_CACHE] = flags
            state.child.command += flags
            write_text(f"{self.child.name}: for {RAM_CACHE}, it gets {shlex.join(flags)}")
        elif state.ram.off_because:
            write_text(f"{self.child.name} has no cache in RAM, because {state.ram.off_because}")

    def _follow_check(self, verdict: Verdict) -> None:
        if verdict.fault:
            self._give_up([RAM_CACHE], verdict.fault)
        elif verdict.gpu_share > 1:
            _log.info("%s is started again, to free RAM that it gains nothing by", self.child.name)
        else:
            self.state.ram.unchecked = False
            return
        self.child.ask_to_stop(STOP_SECONDS)

    def _check_health(self, card: EngineCard | None) -> None:
        state, now = self.state, time.monotonic()
        running_for = now - self.child.started_at
        answers = card and card.up and (state.known_down or running_for > _STALE_REPORT_SECONDS)
        if state.phase in SERVES:
            if card is None or card.up:
                state.up_at = now
                state.crashed = state.crashed and now - state.up_since < _WELL_AFTER_SECONDS
            hangs = now - state.up_at > self.settings.restart_after_seconds
        elif self.child.state.kill_at is not None:
            return  # it has been asked to stop
        elif state.ram.unchecked and (verdict := self._ram.verdict()):
            self._follow_check(verdict)
            return
        elif answers and not state.ram.unchecked:
            state.note(Event.ANSWERED)
            state.load_seconds = running_for
            state.has_served_with, state.last_failed_start = list(state.guesses), ""
            state.up_since = state.up_at = state.busy_at = now
            state.fallback, state.restarting, state.known_down = None, False, False
            return
        else:
            # vLLM's web server can outlive the process that failed to load the model.
            hangs = running_for > START_SECONDS or "EngineDeadError" in self.child.last_lines(1)
        if hangs:
            _log.error("%s hangs; killing it", self.child.name)
            self.child.kill()

    def _note_end(self, status: int) -> None:
        state = self.state
        if state.phase in SERVES:
            # Not its output: once it has served, that could quote a prompt.
            state.crashed = True
            state.fail(f"It ended with status {status}.")
            state.note(Event.DIED_ON_DEMAND if self.settings.swap_group else Event.DIED)
            for guess, (trace, cause) in _DIED_IN.items():
                if guess in state.guesses and re.search(trace, self.child.output()):
                    self._give_up([guess], cause)
                    break
        elif state.phase is not Phase.LEAVING:
            self._note_failed_start(status)

    def _note_failed_start(self, status: int) -> None:
        state = self.state
        cause, remedy = diagnose(self.child.output())
        cause, most = cause or f"It ended with status {status}.", most_sequences(cause)
        is_ours_to_set = self.launch.is_vllm and not self.launch.values_of("--max-num-seqs")
        untried = [name for name in state.guesses if name not in state.has_served_with]
        names = [] if is_passing(cause) else to_give_up(untried, cause, bool(remedy))
        if most and is_ours_to_set and most < (state.most_sequences or math.inf):
            _log.warning("%s is started again with --max-num-seqs %s", self.child.name, most)
            state.most_sequences, state.child.command = most, []
        elif names and is_unexplained(names, cause) and not state.last_failed_start:
            _log.warning("%s is started again as it was, after: %s", self.child.name, cause)
            state.last_failed_start = cause
        elif names:
            self._give_up(names, cause)
        else:
            # It fails without them too, so they were not the cause.
            if state.given_up and not state.up_since:
                state.given_up, state.child.command = {}, []
            self._note_failure(cause + (remedy and f"\nTo mend: {remedy}"), hopeless=bool(remedy))
            return
        state.child.failures -= 1  # this one does not count, as the next start is a different one

    def _give_up(self, guesses: list[str], cause: str) -> None:
        self.state.given_up |= dict.fromkeys(guesses, cause)
        self.state.last_failed_start = ""
        self.state.child.command, names = [], " and ".join(guesses)
        _log.warning("%s is started again without %s: %s", self.child.name, names, cause)

    def _empty_metrics_folder(self) -> None:
        """Deletes old metric files, or vLLM would report counts and pacer states of past runs."""
        folder = _metrics_folder(self._config, self.state.name)
        if self.state.child.env.get(METRICS_VARIABLE) == str(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)

    def _note_failure(self, failure: str, hopeless: bool) -> None:
        state = self.state
        state.note(Event.START_FAILED)
        state.hopeless = hopeless
        state.fail(failure)
        state.crashed, state.restarting = True, False
        _log.error("%s does not start. %s", self.child.name, failure)


def _metrics_folder(config: Config, name: str) -> Path:
    return Path(config.data_dir).absolute() / f"engine-{name}.metrics"


def _free_port() -> str:
    while True:
        port = secrets.choice(_PORTS)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return str(port)


def _new_state(
    settings: EngineSettings, launch: Launch, config: Config, janitor: Janitor
) -> EngineState:
    port, key = _free_port(), secrets.token_hex(24)
    # The key goes by environment, since every user of the host can read a command line.
    env = {"VLLM_API_KEY": key, "LLAMA_API_KEY": key, "VLLM_NO_USAGE_STATS": "1"}
    if launch.command:
        command = [
            word.replace("{port}", port).replace("{model}", launch.model) for word in launch.command
        ]
    elif launch.initial_peers:
        command = petals_command(launch, port, env)
    else:
        find_vllm(launch)  # so that a missing one is refused at once
        command = []
    name, log = settings.name, Path(config.data_dir) / f"engine-{settings.name}.log"
    command += launch.args if command else ()
    child = Child(f"engine {name}", command, janitor, env | dict(launch.env), log)
    document = config.document.get("engines", {}).get(name, {})
    return EngineState(
        name,
        document | {"url": f"http://127.0.0.1:{port}", "api_key": key},
        adapter_sources(launch, config, settings),
        child.state,
        first_phase(bool(settings.swap_group)),
    )
