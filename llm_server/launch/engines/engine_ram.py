"""A launched vLLM's cache in RAM: sized before each start, and checked after it."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from llm_server.config.engine_settings import EngineSettings
from llm_server.config.settings import GIB
from llm_server.gpus.gpu import Place
from llm_server.launch.engines.host_memory import free_memory
from llm_server.launch.engines.ram_cache import Claim, choose_size, flags_for
from llm_server.launch.engines.ram_check import Verdict, check_ram_cache
from llm_server.launch.engines.threads import in_a_thread


class RamState(msgspec.Struct):
    """What is known of one engine's cache in RAM."""

    size: int = 0  # in bytes, of its latest start
    unsuited: str = ""  # why no start of this engine can have one
    off_because: str = ""  # why its latest start has none
    unchecked: bool = False  # it takes no requests until the check has passed
    gpu_cache: int = 0  # in bytes, once measured
    measured_with: str = ""  # a hash of the launch and the place that `gpu_cache` is for


class EngineRam:
    """Keeps a RamState up to date."""

    def __init__(self, state: RamState, settings: EngineSettings, data_dir: str) -> None:
        self._state = state
        self._settings = settings
        self._check: Future[Verdict | None] | None = None
        # Remembered, or a host with too little RAM would start this engine twice every time.
        self._memo = Path(data_dir) / f"engine-{settings.name}.cache-size"

    def flags_for_start(
        self, others: Sequence[Claim], is_given_up: bool, place: Place | None
    ) -> list[str]:
        """`others` are the claims of the engines that can run beside this one."""
        state, self._check = self._state, None
        memory = place and (len(place.gpus), round(place.memory / GIB))
        facts = hashlib.sha256(repr((self._settings.launch, memory)).encode()).hexdigest()
        if facts != state.measured_with:
            state.measured_with, state.gpu_cache = facts, 0
        state.size, state.off_because = 0, state.unsuited
        if self._settings.ram_cache and not state.unsuited and not is_given_up:
            known = state.gpu_cache or self._remembered()
            state.size, state.off_because = choose_size(
                self._settings, free_memory(), others, known
            )
        state.unchecked = state.size > 0
        return flags_for(state.size) if state.size else []

    def verdict(self) -> Verdict | None:
        """Starts the check if need be, and returns its verdict once it has one."""
        self._check = self._check or in_a_thread(partial(check_ram_cache, self._settings))
        if not self._check.done():
            return None
        check, self._check = self._check, None
        if (verdict := check.result()) and verdict.gpu_share:
            self._state.gpu_cache = int(self._state.size * verdict.gpu_share)
            with suppress(OSError):
                self._memo.write_text(f"{self._state.measured_with} {self._state.gpu_cache}")
        return verdict

    def _remembered(self) -> int:
        with suppress(OSError, ValueError):
            facts, size = self._memo.read_text().split()
            return int(size) if facts == self._state.measured_with else 0
        return 0
