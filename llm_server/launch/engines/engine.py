"""One engine that we launch: on loopback, with a random key, restarted when it dies or hangs."""

import logging
import math
import re
import secrets
import shlex
import shutil
import signal
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from llm_server.config.engine_settings import EngineSettings, Launch
from llm_server.config.settings import Config, Document, engine_settings
from llm_server.fleet.monitor import engine_id
from llm_server.gpus.sizes import ModelSize, corrected
from llm_server.launch.children import Child, Janitor, LaunchError
from llm_server.launch.engines.diagnosis import diagnose
from llm_server.launch.engines.engine_ram import EngineRam
from llm_server.launch.engines.engine_state import EngineState
from llm_server.launch.engines.guesses import (
    is_passing,
    is_unexplained,
    most_sequences,
    suspects,
    to_give_up,
)
from llm_server.launch.engines.installation import find_vllm
from llm_server.launch.engines.lifecycle import Observed, Trouble, Wanted
from llm_server.launch.engines.model_files import HubError
from llm_server.launch.engines.model_sizes import ModelSizes
from llm_server.launch.engines.pacing import METRICS_VARIABLE, python_path
from llm_server.launch.engines.petals_command import petals_command
from llm_server.launch.engines.ram_cache import Claim
from llm_server.launch.engines.ram_check import Verdict
from llm_server.launch.engines.threads import in_a_thread
from llm_server.launch.engines.vllm_command import VllmStart, adapter_sources, plan_start
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.launch_status import PACER, RAM_CACHE
from llm_server.policy.validation import pick
from llm_server.protocol.events import Json
from llm_server.standalone.pacer.contract import SCHEDULER
from llm_server.telemetry.log import write_text

START_SECONDS = 3600.0  # the first start downloads the model
STOP_SECONDS = 10.0
HUB_PAUSE_SECONDS = 5.0
_STALE_REPORT_SECONDS = 2.0  # until then, "up" may be said of the process before this one
_WELL_AFTER_SECONDS = 3.0  # longer than the watch for alerts takes to look
# By default Linux gives outgoing connections no port in this range, so an engine's port stays free
# while the engine is not running.
_PORTS = range(61000, 65536)
_FLAGS_FOR_ANOTHER_TASK = ("--runner", "--convert", "--hf-overrides", "--config")

# What a traceback has, if the engine died in one of our guesses. The first that fits is blamed.
_DIED_IN = {
    RAM_CACHE: (r'offload[\w/]*\.py", line', "vLLM ended with an error in its cache in RAM."),
    PACER: (
        r'pacer/vllm_adapter\.py", line',
        "vLLM ended with an error in a step that the pacer planned.",
    ),
}

_log = logging.getLogger(__name__)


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
        self._sizing: Future[ModelSize] | None = None
        self._sizes = ModelSizes(config.data_dir)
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
        model, words = self.state.model, " ".join(self.state.command).replace("_", "-")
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

    @property
    def likely_task(self) -> str | None:
        """By its model's files, unless a flag makes vLLM serve it in another way."""
        if any(self.launch.values_of(flag) for flag in _FLAGS_FOR_ANOTHER_TASK):
            return None
        return self.state.model.task or (self.state.size.task if self.state.size else None)

    @property
    def longest_context(self) -> int | None:
        size = self.state.size
        return self.launch.number_of("--max-model-len") or (size.context if size else None)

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
        held = state.ram.size if state.observed is Observed.SERVING else 0
        return Claim(self.settings.ram_cache_bytes, held)

    def observe(self, card: EngineCard | None) -> None:
        """Notes the end of its process, or checks its health.

        `card` is what workers have published about the engine, or None if that is not known.
        """
        state = self.state
        state.known_down = state.known_down or bool(card and not card.up)
        if (status := self.child.reap()) is not None:
            self._note_end(status)
        elif state.observed in (Observed.STARTING, Observed.SERVING):
            self._check_health(card)

    def read_size(self) -> None:
        """Goes on with reading its model's size, which a thread does, since a hub can be slow."""
        if self._sizing is None and time.monotonic() >= self.child.state.restart_at:
            self._sizing = in_a_thread(partial(self._sizes.read, self.launch))
        if self._sizing and self._sizing.done():
            sizing, self._sizing = self._sizing, None
            with self._noting_failure():
                self.state.size = sizing.result()

    def is_ready_to_start(self) -> bool:
        with self._noting_failure():
            return self.child.due and (bool(self.state.command) or self._has_planned())
        return False

    def start(self, flags: list[str], env: Mapping[str, str], rivals: Sequence[Claim]) -> None:
        """`flags` and `env` put it in its place.

        `rivals` are the claims on RAM of the engines that can run beside it.
        """
        state = self.state
        with self._noting_failure():
            state.child.command = [*state.command, *flags, *self._ram_flags(rivals)]
            state.child.env = state.env | dict(env)
            state.has_answered = False
            self._empty_metrics_folder()
            self.child.start()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except HubError as error:
            self.child.state.restart_at = time.monotonic() + HUB_PAUSE_SECONDS
            self._note_failure(str(error), Trouble.START_FAILED)
        except (LaunchError, OSError) as error:
            self._note_failure(str(error), Trouble.HOPELESS)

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
        state.model, state.guesses, state.on_cpu = start.model, start.guesses, start.on_cpu
        state.ram.unsuited = start.ram_unsuited
        state.command = [*start.command, *self.launch.args]
        state.env |= start.env | dict(self.launch.env) | {"PYTHONPATH": python_path(self.launch)}
        if SCHEDULER in state.command:
            state.env.setdefault(METRICS_VARIABLE, str(_metrics_folder(self._config, state.name)))
        for name, flags in start.guesses.items():
            write_text(f"{self.child.name}: for {name}, it gets {shlex.join(flags)}")
        return True

    def _ram_flags(self, rivals: Sequence[Claim]) -> list[str]:
        """They are made anew for each start, by what is free then."""
        state = self.state
        if not self.launch.is_vllm:
            return []
        state.guesses.pop(RAM_CACHE, None)
        if flags := self._ram.flags_for_start(rivals, RAM_CACHE in state.given_up, state.place):
            state.guesses[RAM_CACHE] = flags
            write_text(f"{self.child.name}: for {RAM_CACHE}, it gets {shlex.join(flags)}")
        elif state.ram.off_because:
            write_text(f"{self.child.name} has no cache in RAM, because {state.ram.off_because}")
        return flags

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
        if state.has_answered:
            if card is None or card.up:
                state.up_at = now
                if now - state.up_since > _WELL_AFTER_SECONDS and state.trouble is Trouble.CRASHED:
                    state.trouble = Trouble.NONE
            hangs = now - state.up_at > self.settings.restart_after_seconds
        elif state.ram.unchecked and (verdict := self._ram.verdict()):
            self._follow_check(verdict)
            return
        elif answers and not state.ram.unchecked:
            state.has_answered, state.load_seconds = True, running_for
            if state.trouble is not Trouble.NONE:
                state.trouble = Trouble.CRASHED
            self._measure()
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

    def _measure(self) -> None:
        """Corrects its model's size by the log of this start, for the next run of `serve`.

        The present plan learns of it only if it gains by that. Each start measures a little
        differently, and any change can move engines, which are then measured again.
        """
        state = self.state
        if state.size and state.place and self.launch.is_vllm and not state.on_cpu:
            memory = None if state.shortage else state.place.memory
            width = max(len(state.place.gpus) // (self.launch.copies or 1), 1)
            size = corrected(state.size, self.child.output(), width, memory)
            self._sizes.remember(self.launch, size)
            is_first_of_a_large_model = size.generates_text and not state.size.is_measured
            if is_first_of_a_large_model or not state.has_answered:
                state.size = size

    def _note_end(self, status: int) -> None:
        state = self.state
        if state.has_answered:
            # Not its output: once it has served, that could quote a prompt.
            state.fail(f"It ended with status {status}.", Trouble.CRASHED)
            state.has_turn = not self.settings.starts_on_demand
            for guess, (trace, cause) in _DIED_IN.items():
                if guess in state.guesses and re.search(trace, self.child.output()):
                    self._give_up([guess], cause)
                    break
        elif not state.replaced:
            self._measure()
            self._note_failed_start(status)

    def _note_failed_start(self, status: int) -> None:
        state = self.state
        cause, remedy = diagnose(self.child.output())
        cause, most = cause or f"It ended with status {status}.", most_sequences(cause)
        is_ours_to_set = self.launch.is_vllm and not self.launch.values_of("--max-num-seqs")
        # The kernel kills what takes too much RAM. We kill too, after a failure that vLLM told of.
        was_killed = status == -signal.SIGKILL and not remedy
        untried = suspects(state.guesses, state.has_served_with, cause, was_killed)
        names = [] if is_passing(cause) else to_give_up(untried, cause, bool(remedy))
        if most and is_ours_to_set and most < (state.most_sequences or math.inf):
            _log.warning("%s is started again with --max-num-seqs %s", self.child.name, most)
            state.most_sequences, state.command = most, []
        elif names and is_unexplained(names, cause) and not state.last_failed_start:
            _log.warning("%s is started again as it was, after: %s", self.child.name, cause)
            state.last_failed_start = cause
        elif names:
            self._give_up(names, cause)
        else:
            # It fails without them too, so they were not the cause.
            if state.given_up and not state.up_since:
                state.given_up, state.command = {}, []
            trouble = Trouble.HOPELESS if remedy else Trouble.START_FAILED
            self._note_failure(cause + (remedy and f"\nTo mend: {remedy}"), trouble)
            return
        state.child.failures -= 1  # this one does not count, as the next start is a different one

    def _give_up(self, guesses: list[str], cause: str) -> None:
        self.state.given_up |= dict.fromkeys(guesses, cause)
        self.state.last_failed_start = ""
        self.state.command, names = [], " and ".join(guesses)
        _log.warning("%s is started again without %s: %s", self.child.name, names, cause)

    def _empty_metrics_folder(self) -> None:
        """Deletes old metric files, or vLLM would report counts and pacer states of past runs."""
        folder = _metrics_folder(self._config, self.state.name)
        if self.state.child.env.get(METRICS_VARIABLE) == str(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)

    def _note_failure(self, failure: str, trouble: Trouble) -> None:
        state = self.state
        state.fail(failure, trouble)
        state.restarting, state.has_turn = False, not self.settings.starts_on_demand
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
    child = Child(f"engine {name}", [], janitor, log=log)
    document = config.document.get("engines", {}).get(name, {})
    return EngineState(
        name,
        document | {"url": f"http://127.0.0.1:{port}", "api_key": key},
        adapter_sources(launch, config, settings),
        child.state,
        wanted=Wanted.ASLEEP if settings.starts_on_demand else Wanted.RUNNING,
        has_turn=not settings.starts_on_demand,
        command=command,
        env=env | dict(launch.env),
    )
