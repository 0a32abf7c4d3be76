"""One engine that we launch: on loopback, with a random key, restarted when it dies or hangs."""

import logging
import secrets
import shutil
import socket
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from llm_server.config.settings import Config, Document, EngineSettings, Launch, engine_settings
from llm_server.fleet.monitor import engine_id
from llm_server.launch.children import Child, ChildState, Janitor, LaunchError
from llm_server.launch.engines.diagnosis import diagnose
from llm_server.launch.engines.lifecycle import SERVES, Event, after, first_phase
from llm_server.launch.engines.pacing import METRICS_VARIABLE, pacer_environment
from llm_server.launch.engines.petals_command import petals_command
from llm_server.launch.engines.vllm_command import adapter_sources, vllm_command
from llm_server.policy.catalog import EngineCard
from llm_server.policy.launch_status import Phase
from llm_server.policy.validation import pick
from llm_server.standalone.pacer.contract import SCHEDULER

START_SECONDS = 3600.0  # the first start downloads the model
STOP_SECONDS = 10.0
UNMEASURED_LOAD_SECONDS = 60.0
_STALE_REPORT_SECONDS = 2.0  # until then, "up" may be said of the process before this one
_WELL_AFTER_SECONDS = 3.0  # longer than the watch for alerts takes to look
_PORTS = range(61000, 65536)  # Linux lends no connection these, so ours stays free while it sleeps

_IN_THE_PACER = 'pacer/vllm_adapter.py", line'  # in a traceback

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
    pacer_failure: str = ""  # why it runs without the pacer that it should have
    paced_command: list[str] | None = None  # kept until it has started without the pacer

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

    @classmethod
    def resume(cls, state: EngineState, config: Config, janitor: Janitor) -> "LaunchedEngine":
        settings = engine_settings(state.name, state.document)
        assert settings.launch
        return cls(settings, settings.launch, config, janitor, state)

    def configure(self, document: Document) -> None:
        """Takes the new settings, but for those that need a restart."""
        own = pick(self.state.document, "launch", "url", "api_key", "pacing")
        document = {name: value for name, value in document.items() if name != "pacing"}
        if document["launch"].get("initial_peers"):  # that kind comes only with its restart
            own["kind"] = self.settings.kind
        self.state.document = document | own
        self.settings = engine_settings(self.state.name, self.state.document)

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
        sources = [] if self.launch.command else adapter_sources(self.launch, config, self.settings)
        return changed + (["adapters"] if set(sources) - set(self.state.adapters) else [])

    def tend(self, card: EngineCard | None, restart_after: float, may_start: bool = True) -> None:
        """`card` is None while there is no word on its health."""
        state = self.state
        state.known_down = state.known_down or bool(card and not card.up)
        if (status := self.child.reap()) is not None:
            self._note_end(status)
        elif state.phase not in (Phase.ASLEEP, Phase.LEAVING) and self.child.running:
            self._check_health(card, restart_after)
        elif may_start and self.child.due and state.phase in (Phase.LOADING, Phase.FAILED):
            try:
                self._empty_metrics_folder()
                self.child.start()
            except (LaunchError, OSError) as error:
                self._note_failure(str(error), hopeless=True)

    def _check_health(self, card: EngineCard | None, restart_after: float) -> None:
        state, now = self.state, time.monotonic()
        running_for = now - self.child.started_at
        if state.phase in SERVES:
            if card is None or card.up:
                state.up_at = now
                state.crashed = state.crashed and now - state.up_since < _WELL_AFTER_SECONDS
            hangs = now - state.up_at > restart_after
        elif card and card.up and (state.known_down or running_for > _STALE_REPORT_SECONDS):
            state.note(Event.ANSWERED)
            state.load_seconds = running_for
            state.up_since = state.up_at = state.busy_at = now
            state.fallback, state.restarting, state.known_down = None, False, False
            state.paced_command = None
            return
        else:
            hangs = running_for > START_SECONDS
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
            if _IN_THE_PACER in self.child.output():
                self._drop_pacer("vLLM ended with an error in a step that the pacer had planned.")
        elif state.phase is not Phase.LEAVING:
            cause, remedy = diagnose(self.child.output())
            if (not remedy or "scheduler-cls" in cause) and self._drop_pacer(cause):
                return
            if state.paced_command:  # it fails without the pacer too, so that was not the cause
                state.child.command, state.paced_command = state.paced_command, None
                state.pacer_failure = ""
            lines = [cause or f"It ended with status {status}.", remedy and f"To mend: {remedy}"]
            self._note_failure("\n".join(filter(None, lines)), hopeless=bool(remedy))

    def _drop_pacer(self, cause: str) -> bool:
        """The pacer uses parts of vLLM that may change. Returns whether the engine had it."""
        state, port = self.state, self.url.rpartition(":")[2]
        if SCHEDULER not in state.child.command or SCHEDULER in self.launch.args:
            return False
        try:
            unpaced = replace(self.settings, pacing=False)
            command = vllm_command(self.launch, port, self._config, unpaced, {})
        except LaunchError:
            return False
        state.paced_command, state.child.command = (
            state.child.command,
            [*command, *self.launch.args],
        )
        state.pacer_failure = cause or "vLLM did not start with it."
        _log.warning("%s is started again without the pacer: %s", self.child.name, cause)
        return True

    def _empty_metrics_folder(self) -> None:
        """Else vLLM would report the counts, and the pacer, of its earlier runs."""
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
        command = vllm_command(launch, port, config, settings, env)
    name, log = settings.name, Path(config.data_dir) / f"engine-{settings.name}.log"
    env |= launch.env
    if SCHEDULER in command:
        env |= pacer_environment(launch, _metrics_folder(config, name))
    child = Child(f"engine {name}", [*command, *launch.args], janitor, env, log)
    document = config.document.get("engines", {}).get(name, {})
    return EngineState(
        name,
        document | {"url": f"http://127.0.0.1:{port}", "api_key": key},
        adapter_sources(launch, config, settings),
        child.state,
        first_phase(bool(settings.swap_group)),
    )
