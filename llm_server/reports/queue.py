"""The requests that are running or waiting now."""

from collections import defaultdict

from llm_server.accounts.values import Rows
from llm_server.policy.validation import pick
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts
from llm_server.store.queue import Queue

LISTED_TICKETS = 1000


class QueueReport:
    """The queue, by request or by user."""

    def __init__(self, accounts: Accounts, queue: Queue) -> None:
        self._accounts = accounts
        self._queue = queue

    def by_request(self) -> list[Json]:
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
                "slots": ticket["width"] * ticket.get("batch", 1),
                "chat": bool(ticket.get("light")),
                "kv_tokens": ticket.get("memory"),
                "reading_prompt": "lane_kind" in ticket,
                "waits_for": None if "engine" in ticket else ticket.get("waited_for"),
                "seconds": round((snapshot["now"] - ticket["admitted"]) / 1000, 1),
            }
            for ticket in tickets
        ]
        return Rows(rows, notices=notices if snapshot["cursor"] != "0" else [])

    def by_user(self) -> list[Json]:
        """Of all tickets, however many."""
        by_user: defaultdict[str, list[Json]] = defaultdict(list)
        for ticket in self._queue.all_tickets():
            by_user[ticket["user"]].append(
                pick(ticket, "engine", "seconds", "waited_for", "light", "model")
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
                    "chat": any(ticket.get("light") for ticket in tickets),
                    "models": sorted({ticket["model"] for ticket in tickets}),
                }
            )
        return sorted(rows, key=lambda row: row["user"].casefold())
