"""The queue's scripts, each with one typed signature."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import orjson

from llm_server.protocol.events import Json
from llm_server.store.core import Store, without_none

HEARTBEAT_SECONDS = 1.0
LEASE_SECONDS = 6.0

Allowance = Mapping[str, Sequence[int]]  # requests, tokens, day: limit, remaining, ms until whole
Ending = Literal["done", "aborted", "refused", "failed"]


@dataclass
class TicketSpec:
    """What Redis knows of a request: sizes and ids, never its text."""

    id: str
    user: str
    key: str
    version: str | None  # of the user's record; None for callers who have none
    model: str
    pool: str
    prompt: int
    output: int  # for each sequence
    sequences: int
    slots: int
    limits: Mapping[str, int]
    key_limits: Mapping[str, int] | None = None
    weight: float = 1
    lane: str = "main"
    only: Sequence[str] | None = None
    affinity: str | None = None
    attempt: int = 0


@dataclass(slots=True)
class Refusal:
    cause: str
    limit: float = 0
    wait: float = 0  # milliseconds


@dataclass(slots=True)
class Admission:
    stale: bool = False
    refused: Refusal | None = None
    output: int = 0
    lane: str = "main"
    forecast: float | None = None
    token_rate: float = 0
    left: Allowance | None = None


@dataclass(slots=True)
class Settlement:
    id: str
    end: Ending
    prompt: int = 0
    completion: int = 0
    cached: int = 0
    charged: int = 0  # against the quota
    service: float = 0  # in fair order


class Queue:
    def __init__(self, store: Store, on_grant: Callable[[str, str], None] | None = None) -> None:
        self._store = store
        self._on_grant = on_grant

    def admit(
        self,
        ticket: TicketSpec,
        max_size: int,
        max_wait: float | None = None,
        network: str | None = None,
        strict: bool = False,
        over_quota: str = "reject",
    ) -> Admission:
        arguments = {
            "ticket": without_none(vars(ticket)),
            "max_size": max_size,
            "max_wait": max_wait,
            "network": network,
            "strict": strict,
            "over_quota": over_quota,
        }
        result = self.run("admit", without_none(arguments))
        if "refused" in result:
            result["refused"] = Refusal(**result["refused"])
        return Admission(**result)

    def settle(self, settlement: Settlement, receipt: bytes) -> Allowance | None:
        """None if Redis has no such ticket."""
        left: Allowance | None = self.run("settle", settlement, receipt).get("left")
        return left

    def start_settling(
        self, settlement: Settlement, receipt: bytes, on_settled: Callable[[], object]
    ) -> None:
        """Returns once the script is sent, so that it is ahead of the client's next request."""

        def on_reply(reply: Any) -> None:
            if reply.successful() and "left" in self._pass_grants(orjson.loads(reply.get())):
                on_settled()

        self._store.start("settle", settlement, receipt).rawlink(on_reply)
        self._store.flush()

    def refuse(self, user: str, version: str | None, receipt: bytes) -> bool:
        """False if the version is stale."""
        return "stale" not in self.run(
            "refuse", without_none({"user": user, "version": version}), receipt
        )

    def requeue(self, ticket_id: str, attempt: int) -> None:
        self.run("requeue", {"id": ticket_id, "attempt": attempt})

    def restore(self, ticket: TicketSpec, engine: str | None) -> None:
        self.run("restore", without_none({"ticket": without_none(vars(ticket)), "engine": engine}))

    def heartbeat(self, live: Mapping[str, int]) -> tuple[list[str], str | None]:
        """The live tickets that Redis lacks, and the version of the engines' list."""
        times = {"lease": LEASE_SECONDS * 1000, "interval": HEARTBEAT_SECONDS * 1000}
        result = self.run("heartbeat", {"live": live, **times})
        return list(result["missing"]), result["engines_version"] or None

    def place(self, ticket_id: str) -> tuple[int, float] | None:
        result = self.run("place", {"id": ticket_id})
        return (result["place"], result["seconds"]) if result else None

    def allowance(
        self, user: str, key: str, limits: Mapping[str, int], key_limits: Mapping[str, int] | None
    ) -> Json:
        arguments = {"user": user, "key": key, "limits": limits, "key_limits": key_limits}
        return self.run("allowance", without_none(arguments))

    def snapshot(self, tickets: int = 0) -> Json:
        return self.run("snapshot", {"tickets": tickets})

    def run(self, script: str, arguments: Json | Settlement, *more: bytes) -> Json:
        return self._pass_grants(self._store.run(script, arguments, *more))

    def _pass_grants(self, result: Json) -> Json:
        """Any script that frees a slot may grant one of this process's tickets."""
        for ticket_id, grant in result.pop("grants", {}).items():
            if self._on_grant:
                self._on_grant(ticket_id, grant)
        return result
