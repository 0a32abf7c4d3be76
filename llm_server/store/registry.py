"""The engines that workers have published, and the operator's holds on them."""

import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import msgspec
import orjson

from llm_server.policy.costs import Prices
from llm_server.policy.engine_card import CacheLayout, EngineCard, FormerModel
from llm_server.policy.launch_status import LaunchStatus
from llm_server.policy.validation import pick
from llm_server.protocol.events import Json
from llm_server.store.core import as_dict, without_none
from llm_server.store.queue import LEASE_SECONDS, Queue

_READ_BY_SCRIPTS = (
    *("id", "name", "pool", "up", "slots", "reserved", "idle_slots", "long_prompts"),
    *("kv_tokens", "ram_tokens", "layout", "prices"),
)
_KEPT_IN_CARD = (
    *("kind", "models", "task", "stalled"),
    *("unsupported_fields", "worker_renders", "pacer", "optional", "run_by"),
)


@dataclass(frozen=True)
class EngineLoad:
    """What tickets take of one engine now."""

    used: int = 0  # slots
    memory: int = 0
    kept_memory: int = 0
    long_readers: int = 0
    short_readers: int = 0


@dataclass(frozen=True)
class Demand:
    """What a launched engine's supervisor needs to know of the queue."""

    running: int = 0  # slots
    waiting: int = 0
    idle_waiting: int = 0  # those of them in the idle lane
    idle_seconds: float = 0  # since its pool's last grant
    restart: str | None = None  # the token of a request for one


def engine_load(card: EngineCard, pools: Json) -> EngineLoad:
    """`pools` is that part of the queue's snapshot."""
    engine = pools.get(card.pool, {}).get("engines", {}).get(card.id, {})
    return EngineLoad(**pick(engine, *EngineLoad.__dataclass_fields__))


def used_slots(card: EngineCard, pools: Json) -> int:
    return engine_load(card, pools).used


class Registry:
    """Publishes, reads and holds engines."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def publish(self, card: EngineCard) -> None:
        record = without_none({name: getattr(card, name) for name in _READ_BY_SCRIPTS})
        record |= {"paced": True} if card.pacer == "on" else {}
        record |= {"borrowed": True} if card.run_by else {}
        kept = {name: getattr(card, name) for name in _KEPT_IN_CARD}
        record["card"] = orjson.dumps(kept).decode()
        self._queue.run("publish_engine", {**record, "lease": LEASE_SECONDS * 1000})

    def unpublish(self, engine_id: str, forget: bool = False) -> None:
        """This process runs no more jobs on that engine. With `forget`, it is gone for good."""
        self._queue.run("leave_engine", {"id": engine_id, "forget": forget})

    def hold(
        self, name: str, hold: str | None, message: str = "", until: float | None = None
    ) -> None:
        """`hold` is pause, drain or stop, or None to end any. `until` is in seconds since 1970."""
        arguments = {"name": name, "hold": hold, "message": message, "ends": until}
        self._queue.run("hold_engine", without_none(arguments))

    def stopped(self) -> set[str]:
        """The names of the engines that the operator has stopped."""
        store = self._queue.store
        holds = as_dict(store.call("HGETALL", f"{store.prefix}holds"))
        return {name for name, hold in holds.items() if orjson.loads(hold)["hold"] == "stop"}

    def forget_removed(self, owner: str, names: Collection[str]) -> None:
        """Forgets the engines that this supervisor had when it last ran, and has no longer."""
        self._queue.run("forget_removed", {"owner": owner, "names": dict.fromkeys(names, True)})

    def launches(
        self, statuses: Mapping[str, tuple[LaunchStatus, str | None]]
    ) -> dict[str, Demand]:
        """Publishes each engine's status, along with the last restart that was seen for it."""
        arguments = {
            engine_id: {"status": msgspec.json.encode(status).decode(), "restart": seen or ""}
            for engine_id, (status, seen) in statuses.items()
        }
        demands = self._queue.run("launches", arguments)["demands"]
        return {engine_id: Demand(**demand) for engine_id, demand in demands.items()}

    def ask_for_restart(self, engine_id: str) -> None:
        store = self._queue.store
        store.call("SET", f"{store.prefix}restart:{engine_id}", secrets.token_hex(8), "EX", 3600)

    def remember(self, engine_id: str, model: str, quirk: str) -> None:
        self._queue.run("remember_quirk", {"engine": engine_id, "entry": f"{quirk} {model}"})

    def version(self) -> str | None:
        """A token that changes whenever `read` would return something new."""
        store = self._queue.store
        version: bytes | None = store.call("GET", f"{store.prefix}engines_version")
        return version.decode() if version else None

    def read(self) -> tuple[list[EngineCard], str | None]:
        return self.read_with_former_models()[:2]

    def read_with_former_models(
        self,
    ) -> tuple[list[EngineCard], str | None, dict[str, FormerModel]]:
        result = self._queue.run("engines", {})
        cards = []
        for record in result["engines"].values():
            hold = orjson.loads(record["hold"]) if record["hold"] else {}
            told = orjson.loads(record["card"])
            told["unsupported_fields"] = tuple(told["unsupported_fields"])
            record["prices"] = Prices(**record["prices"]) if "prices" in record else None
            record["layout"] = CacheLayout(**record["layout"]) if "layout" in record else None
            if record["launch"]:
                launch = msgspec.json.decode(record["launch"], type=LaunchStatus)
                restarting = launch.restarting or bool(record["restart"])
                told["launch"] = msgspec.structs.replace(launch, restarting=restarting)
                if not told["models"]:
                    told |= {"models": dict.fromkeys(launch.models), "unheard": True}
                    told["task"] = launch.task
            cards.append(
                EngineCard(
                    **pick(record, *_READ_BY_SCRIPTS),
                    **told,
                    workers=sorted(record["workers"]),
                    healthy=sorted(worker for worker, up in record["workers"].items() if up),
                    quirks=_by_model(record["quirks"]),
                    hold=hold.get("hold"),
                    message=hold.get("message", ""),
                    held_until=hold.get("ends"),
                )
            )
        former = {
            name: msgspec.json.decode(text, type=FormerModel)
            for name, text in result["former"].items()
        }
        return cards, result["version"] or None, former


def _by_model(entries: list[str]) -> dict[str, list[str]]:
    quirks: dict[str, list[str]] = {}
    for quirk, _, model in (entry.partition(" ") for entry in entries):
        quirks.setdefault(model, []).append(quirk)
    return quirks
