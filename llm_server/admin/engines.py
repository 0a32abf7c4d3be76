"""Lists, pauses, drains and restarts engines."""

from llm_server.accounts.values import Clock, missing, next_local_time, time_text
from llm_server.config.settings import Config
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.launch_status import Phase
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json
from llm_server.store.queue import Queue
from llm_server.store.registry import Registry, engine_load


def engine_status(card: EngineCard, running: int) -> str:
    if card.hold == "stop":
        has_process = card.workers and card.phase is not Phase.STOPPED
        return "stopping" if has_process else "stopped"
    if card.absence and not card.hold:
        return "lent" if card.phase is Phase.STOPPED else "stopping"
    if card.hold == "drain":
        return "draining" if running else "drained"
    if card.hold:
        return "paused"
    if card.workers and card.phase not in (None, Phase.UP) and not card.serving:
        return str(card.phase)
    return "up" if card.serving else "down" if card.workers else "no worker"


def _ram_status(card: EngineCard) -> str:
    if card.ram_failure:
        return f"failed: {card.ram_failure}"
    if card.ram_tokens:
        return "on"
    reason = card.launch and card.launch.ram_off_because
    return f"off, because {reason}" if reason else "off"


class Engines:
    """The operations on engines."""

    def __init__(self, queue: Queue, config: Config, clock: Clock) -> None:
        self._clock = clock
        self._queue = queue
        self._registry = Registry(queue)
        self._config = config

    def listing(self) -> list[Json]:
        cards, _ = self._registry.read()
        pools = self._queue.snapshot()["pools"]
        rows = []
        for card in sorted(cards, key=lambda card: (card.name, card.id)):
            load, launch = engine_load(card, pools), card.launch
            rows.append(
                {
                    "engine": card.name,
                    "kind": card.kind.removesuffix("_client"),  # as the config spells it
                    "status": engine_status(card, load.used),
                    "models": list(card.models),
                    "slots": card.slots,
                    "running": load.used,
                    "kv_tokens": card.kv_tokens,
                    "kv_tokens_used": load.memory if card.kv_tokens else None,
                    "pacer": card.pacer_status,
                    "ram_tokens": card.ram_tokens,
                    "ram_cache": _ram_status(card),
                    "reading_prompts": load.long_readers + load.short_readers,
                    "waiting": pools.get(card.pool, {}).get("waiting", 0),
                    "workers": len(card.workers),
                    "message": card.absence.message if card.absence else "",
                    "hold": card.hold,
                    "run_by": card.run_by,
                    "until": time_text(card.absence.end) if card.absence else None,
                    "gpus": list(launch.gpus) if launch else [],
                    "gpu_memory": (launch and launch.gpu_memory) or None,
                    "short_of_memory": launch.short_of_memory if launch else "",
                    "id": card.id,
                    "launched": bool(launch),
                    "swap_group": launch and launch.swap_group,
                    "pending": list(launch.pending) if launch else [],
                    "restarting": bool(launch and launch.restarting),
                    "last_failure": launch.failure if launch else "",
                }
            )
        return rows

    def stop(self, engine: str, message: str = "", until: str | None = None) -> list[Json]:
        """Only asks, as `restart` does. It can be given while `serve` is not running."""
        settings = self._config.engines.get(engine)
        if not (settings and settings.launch):
            self._launched(engine, "stopped")
        ends = next_local_time(until, "until", after=self._clock())
        self._registry.hold(engine, "stop", message, ends)
        return [row for row in self.listing() if row["engine"] == engine]

    def restart(self, engine: str) -> list[Json]:
        """Only asks. The engine's supervisor does it, on whichever host that runs."""
        for card in self._launched(engine, "restarted"):
            if card.phase is not Phase.LEAVING:
                self._registry.ask_for_restart(card.id)
        return [row for row in self.listing() if row["engine"] == engine]

    def hold(self, hold: str | None, engine: str, message: str = "") -> list[Json]:
        """`hold` is pause or drain, or None to end any hold."""
        if engine not in self._config.engines and all(
            row["engine"] != engine for row in self.listing()
        ):
            raise missing(f"engine '{engine}'")
        if hold and engine in self._registry.stopped():
            raise ApiError(409, None, f"The engine '{engine}' is stopped. Resume it first.")
        self._registry.hold(engine, hold, message)
        return [row for row in self.listing() if row["engine"] == engine]

    def _launched(self, engine: str, verb: str) -> list[EngineCard]:
        """The cards of this engine, if a supervisor of ours runs it."""
        cards = [card for card in self._registry.read()[0] if card.name == engine and card.workers]
        if not cards and engine not in self._config.engines:
            raise missing(f"engine '{engine}'")
        if not (launched := [card for card in cards if card.launch]):
            is_ours = not cards and self._config.engines[engine].launch
            cause = "its `serve` is not running" if is_ours else "llm-server does not launch it"
            raise ApiError(409, None, f"The engine '{engine}' cannot be {verb}: {cause}.")
        return launched
