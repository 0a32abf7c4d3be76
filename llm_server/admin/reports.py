"""Usage, the live queue and the engines; pausing and draining them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from llm_server.admin.usage_report import summed
from llm_server.admin.users import Users
from llm_server.admin.values import Rows, missing
from llm_server.config.settings import Config
from llm_server.policy.catalog import EngineCard
from llm_server.policy.launch_status import Phase
from llm_server.policy.validation import pick
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts
from llm_server.store.ledger import Ledger
from llm_server.store.queue import Queue
from llm_server.store.registry import Registry, engine_load

LISTED_TICKETS = 1000


def engine_status(card: EngineCard, running: int) -> str:
    if card.hold == "drain":
        return "draining" if running else "drained"
    if card.hold:
        return "paused"
    if card.workers and card.phase not in (None, Phase.UP) and not card.serving:
        return str(card.phase)
    return "up" if card.serving else "down" if card.workers else "no worker"


class Reports:
    """The operations that read usage, the queue and the engines, or hold an engine."""

    def __init__(self, accounts: Accounts, ledger: Ledger, queue: Queue, config: Config) -> None:
        self._accounts = accounts
        self._ledger = ledger
        self._queue = queue
        self._registry = Registry(queue)
        self._config = config

    def usage(
        self, days: int = 30, user: str | None = None, by: Sequence[str] = ("day", "user", "model")
    ) -> list[Json]:
        return list(self.usage_rows(days, user, by))

    def usage_rows(
        self, days: int = 30, user: str | None = None, by: Sequence[str] = ("day", "user", "model")
    ) -> Iterator[Json]:
        owner = Users(self._accounts, self._config).existing(user).id if user else None
        return summed(self._ledger.usage(int(days), owner), by, self._accounts)

    def queue(self) -> list[Json]:
        snapshot = self._queue.snapshot(LISTED_TICKETS)
        tickets = sorted(snapshot["tickets"].values(), key=lambda ticket: ticket["admitted"])
        names = self._accounts.names(ticket["user"] for ticket in tickets)
        notices = [f"Only about {LISTED_TICKETS:,} are listed; --by-user counts all."]
        rows = [
            {
                "id": ticket["id"],
                "user": names[ticket["user"]],
                "model": ticket["model"],
                "status": "running" if "engine" in ticket else "waiting",
                "lane": ticket["lane"],
                "slots": ticket["slots"],
                "chat": bool(ticket.get("chat")),
                "kv_tokens": ticket.get("memory"),
                "reading_prompt": "lane_kind" in ticket,
                "waits_for": None if "engine" in ticket else ticket.get("waited_for"),
                "seconds": round((snapshot["now"] - ticket["admitted"]) / 1000, 1),
            }
            for ticket in tickets
        ]
        return Rows(rows, notices=notices if snapshot["cursor"] != "0" else [])

    def queue_by_user(self) -> list[Json]:
        """Of all tickets, however many."""
        by_user: defaultdict[str, list[Json]] = defaultdict(list)
        for ticket in self._queue.all_tickets():
            by_user[ticket["user"]].append(
                pick(ticket, "engine", "seconds", "waited_for", "chat", "model")
            )
        names, rows = self._accounts.names(by_user), []
        for user, tickets in by_user.items():
            waiting = [ticket for ticket in tickets if "engine" not in ticket]
            oldest = max(waiting, key=lambda ticket: ticket["seconds"], default={})
            rows.append(
                {
                    "user": names[user],
                    "running": len(tickets) - len(waiting),
                    "waiting": len(waiting),
                    "longest_wait": oldest.get("seconds"),
                    "waits_for": oldest.get("waited_for"),
                    "chat": any(ticket.get("chat") for ticket in tickets),
                    "models": sorted({ticket["model"] for ticket in tickets}),
                }
            )
        return sorted(rows, key=lambda row: row["user"].casefold())

    def engines(self) -> list[Json]:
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
                    "reading_prompts": load.long_lanes + load.short_lanes,
                    "waiting": pools.get(card.pool, {}).get("waiting", 0),
                    "workers": len(card.workers),
                    "message": card.message,
                    "id": card.id,
                    "launched": bool(launch),
                    "swap_group": launch and launch.swap_group,
                    "pending": list(launch.pending) if launch else [],
                    "restarting": bool(launch and launch.restarting),
                    "last_failure": launch.failure if launch else "",
                }
            )
        return rows

    def restart(self, engine: str) -> list[Json]:
        """Only asks. The engine's supervisor does it, on whichever host that runs."""
        cards = [card for card in self._registry.read()[0] if card.name == engine and card.workers]
        if not cards and engine not in self._config.engines:
            raise missing(f"engine '{engine}'")
        if not (launched := [card for card in cards if card.launch]):
            cause = "llm-server does not launch it" if cards else "its `serve` is not running"
            raise ApiError(409, None, f"The engine '{engine}' cannot be restarted: {cause}.")
        for card in launched:
            if card.phase is not Phase.LEAVING:
                self._registry.ask_for_restart(card.id)
        return [row for row in self.engines() if row["engine"] == engine]

    def hold(self, hold: str | None, engine: str, message: str = "") -> list[Json]:
        if engine not in self._config.engines and all(
            row["engine"] != engine for row in self.engines()
        ):
            raise missing(f"engine '{engine}'")
        self._registry.hold(engine, hold, message)
        return [row for row in self.engines() if row["engine"] == engine]
