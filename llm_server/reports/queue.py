"""The requests that are running or waiting now."""

from collections import defaultdict

from llm_server.accounts.values import Rows
from llm_server.policy.validation import pick
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts
from llm_server.store.ledger import person_in
from llm_server.store.queue import Queue

LISTED_TICKETS = 1000


def senders_of(ticket: Json) -> tuple[str, str]:
    """The ids of the key's user, and of the account of the person behind it, if any."""
    return ticket["user"], person_in(ticket.get("details"))


class QueueReport:
    """The queue, by request or by user."""

    def __init__(self, accounts: Accounts, queue: Queue) -> None:
        self._accounts = accounts
        self._queue = queue

    def by_request(self) -> list[Json]:
        snapshot = self._queue.snapshot(LISTED_TICKETS)
        tickets = sorted(snapshot["tickets"].values(), key=lambda ticket: ticket["admitted"])
        names = self._accounts.names(one for ticket in tickets for one in senders_of(ticket) if one)
        notices = [f"Only about {LISTED_TICKETS:,} are listed; --by-user counts all."]
        rows = [
            {
                "id": ticket["id"],
                "user": names[ticket["user"]],
                "model": ticket["model"],
                "status": "running" if "engine" in ticket else "waiting",
                "lane": ticket["lane"],
                "slots": ticket["width"] * ticket.get("slice", 1),
                "chat": bool(ticket.get("light")),
                "kv_tokens": ticket.get("memory"),
                "reading_prompt": "reader_kind" in ticket,
                "waits_for": None if "engine" in ticket else ticket.get("waited_for"),
                "seconds": round((snapshot["now"] - ticket["admitted"]) / 1000, 1),
                "person": names.get(senders_of(ticket)[1]),
            }
            for ticket in tickets
        ]
        return Rows(rows, notices=notices if snapshot["cursor"] != "0" else [])

    def by_user(self) -> list[Json]:
        """Of all tickets, however many. Each person behind a front end has a row of their own."""
        by_sender: defaultdict[tuple[str, str], list[Json]] = defaultdict(list)
        for ticket in self._queue.all_tickets():
            by_sender[senders_of(ticket)].append(
                pick(ticket, "engine", "seconds", "waited_for", "light", "model")
            )
        names, rows = self._accounts.names(user for user, _ in by_sender), []
        people = self._accounts.users_by_id(person for _, person in by_sender if person)
        for (user, person), tickets in by_sender.items():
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
                    "person": people[person].name if person in people else None,
                    "label": people[person].label if person in people else "",
                }
            )
        return sorted(rows, key=lambda row: (row["user"].casefold(), row["person"] or ""))
