"""The queue's scripts, each with one typed signature."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import msgspec
import orjson

from llm_server.config.settings import Price, Rates
from llm_server.protocol.events import Json
from llm_server.store.core import Store, without_none
from llm_server.store.ledger import person_in

HEARTBEAT_SECONDS = 1.0
LEASE_SECONDS = 6.0
OTHER_QUEUE = (
    "A release with another version of the queue is running on this Redis. "
    "Stop it on every host, and then start this one."
)

# For each kind of limit: the limit, what remains of it, and the milliseconds until it is whole.
Allowance = Mapping[str, Sequence[int]]
Ending = Literal["done", "aborted", "refused", "failed"]


@dataclass(frozen=True)
class Scope:
    """Limits beside the user's and the key's. accounts/callers.py and scopes.py make them."""

    id: str
    kind: Literal[
        "group",
        "person",  # behind a front end
        "member",  # whom that person is joined to
        "model",  # of all members together
        "on_model",  # of one member, on one model
        "budget",  # it counts money, not tokens
    ]
    limits: Mapping[str, int]
    booked_as: str = ""  # the model under which the ticket's user has this scope's earlier use


@dataclass
class TicketSpec:
    """What Redis knows of a request: sizes and ids, never its text."""

    id: str
    user: str
    key: str
    version: str | None  # of the user's record; None for callers who have none
    model: str
    pool: str
    prompt: int  # all its prompts' tokens, as limits estimate them
    output: int  # the limit for each sequence
    sequences: int  # in all
    width: int  # the slots that one part takes; 0 if it needs none
    limits: Mapping[str, int]
    key_limits: Mapping[str, int] | None = None
    weight: float = 1
    lane: str = "main"
    only: Sequence[str] | None = None  # engine ids, where not all of the pool's engines serve it
    avoided: Sequence[str] | None = None  # the ids of those that cannot serve this request
    attempt: int = 0  # goes up each time it returns to the line
    size: int | None = None  # the likely tokens of its largest next part
    exact_size: bool | None = None
    prefix_hashes: str | None = None  # see policy/prompt_size.py
    wait_limit: float | None = None  # seconds, by the config; the client may give up sooner
    parts: int = 1  # the prompts of a list that its next slice may hold
    counts_as_one: bool | None = None  # against `concurrent`, however many parts run at a time
    least_output: int | None = None
    scopes: Sequence[Scope] | None = None
    person: str | None = None  # the id of its person scope, if a front end named a person
    actor: str | None = None  # likewise, even where that scope does not limit this request
    stoppable: bool | None = None  # its client gets nothing before the end, so it can start anew
    in_batch: bool | None = None  # a row of a batch. It counts as no request against any limit
    audio_seconds: int | None = None  # as estimated
    details: str | None = None  # what its usage is booked under; see store/ledger.py
    rates: Rates | None = None  # what its tokens count as in quotas; None is once each
    price_rates: Price | None = None  # and in millionths of money
    may_borrow: bool | None = None  # it may run on an engine that a member runs

    @property
    def account(self) -> str:
        """That of the person behind a front end, or else of its user."""
        return person_in(self.details) or self.user

    def cost(self, output: int | None = None) -> int:
        """What it counts as in quotas, with replies of this length, or else of their limit."""
        each = self.output if output is None else output
        return (self.rates or Rates()).of(self.prompt, each * self.sequences)

    def as_stored(self) -> Json:
        return without_none(vars(self))


@dataclass(slots=True)
class Refusal:
    """Why a ticket was not admitted."""

    cause: str
    limit: float = 0
    wait: float = 0  # milliseconds
    needed: int = 0  # tokens
    left: int = 0
    scope: str | None = None  # whose limit it is: user, key, or a Scope's kind


@dataclass(slots=True)
class Admission:
    """The answer to a new ticket."""

    stale: bool = False  # the caller's account has changed, so the request must be judged again
    refused: Refusal | None = None
    prompt: int = 0  # the tokens that are reserved for it, which are fewer if it is cached
    output: int = 0
    lane: str = "main"
    forecast: float | None = None  # seconds; None if it did not have to wait
    waits_for: str | None = None
    token_rate: float = 0
    left: Allowance | None = None


class Grant(msgspec.Struct, frozen=True):
    """Permission for a ticket to run on one engine."""

    attempt: int = 0
    engine: str = ""
    parts: int = 1
    reports_first_token: bool = False  # Redis is to be told of it
    priority: int | None = None
    cached: int = 0  # the prompt tokens that the engine should have in its cache
    waited_for: str | None = None
    paced: bool = False  # the engine has a pacer
    skips_ram: bool = False  # its prompt will not return, so the cache in RAM is not to keep it
    light: bool = False
    # If it continues a conversation: the tokens that it shares with that, the tokens of a cache
    # that would have kept those, and the time since.
    earlier_tokens: int = 0
    cache_needed: int = 0
    pause_seconds: float = 0

    @classmethod
    def parse(cls, text: str) -> "Grant":
        attempt, engine, *details = text.split(" ", 2)
        fields = orjson.loads(details[0]) if details else {}
        return msgspec.convert({**fields, "attempt": int(attempt), "engine": engine}, cls)


@dataclass(slots=True)
class Settlement:
    """How a ticket ended, and what it costs."""

    id: str
    end: Ending
    prompt: int = 0
    completion: int = 0
    cached: int = 0
    charged: int = 0  # against the main lane's limits
    idle_tokens: int = 0  # against the idle lane's
    prompt_was_read: bool = False  # so `prompt` is the engine's count, and is in its cache
    cached_is_known: bool = False
    audio_seconds: int = 0
    once: tuple[str, int] | Literal[False] = False  # a batch and its row, which pays only once
    unawaited: bool = False  # nobody waits for the answer, so it need not say what is left
    money: int = 0  # in millionths
    engine: str = ""  # the name of the one that served it last


@dataclass(frozen=True, slots=True)
class NextSlice:
    """What is left of a list after one of its slices."""

    counts: Settlement  # of all its slices so far
    parts: int
    size: int


class Place(NamedTuple):
    """Where a waiting ticket stands."""

    place: int  # in its user's line, from 1
    seconds: float  # the expected wait
    is_at_own_limit: bool  # its user has as many running as they may


class Queue:
    """The fair queue in Redis.

    Any script may grant some of this process's tickets; `on_grant` gets each id and its grant as
    text. `on_wake` gets the seconds after which `dispatch` should be called. `on_stop` gets the id
    and the new attempt of a running ticket that a heartbeat has put back in line.
    """

    def __init__(
        self,
        store: Store,
        on_grant: Callable[[str, str], None] | None = None,
        on_wake: Callable[[float], None] | None = None,
        on_stop: Callable[[str, int], None] | None = None,
    ) -> None:
        self.store = store
        self._on_stop = on_stop
        self._on_grant = on_grant
        self._on_wake = on_wake

    def admit(
        self,
        ticket: TicketSpec,
        max_size: int,
        max_wait: float | None = None,
        network: str | None = None,
        strict: bool = False,
        over_quota: str = "reject",
        cached_weight: float = 1,
    ) -> Admission:
        arguments = {
            "ticket": ticket.as_stored(),
            "max_size": max_size,
            "max_wait": max_wait,
            "network": network,
            "strict": strict,
            "over_quota": over_quota,
            "cached_weight": cached_weight,
        }
        return _admission(self.run("admit", without_none(arguments)))

    def move(self, ticket: TicketSpec, cached_weight: float) -> Admission:
        """Puts a ticket in place of the live one with its id, which is for another model."""
        arguments = {"ticket": ticket.as_stored(), "cached_weight": cached_weight}
        return _admission(self.run("move", arguments))

    def settle(self, settlement: Settlement, receipt: bytes) -> Allowance | None:
        """Ends a ticket and charges for it. Returns what is left of the user's limits.

        Returns None if Redis has no such ticket, because it was lost or is already settled.
        """
        left: Allowance | None = self.run("settle", settlement, receipt).get("left")
        return left

    def start_settling(
        self, settlement: Settlement, receipt: bytes, on_settled: Callable[[], object]
    ) -> None:
        """Sends a settlement without waiting for the answer; `on_settled` is called on success.

        It returns once the script is sent, so Redis gets it before the client's next request.
        """
        self._start(
            "settle", settlement, receipt, then=lambda end: "missing" in end or on_settled()
        )
        self.store.flush()

    def charge_once(self, ticket: TicketSpec, settlement: Settlement) -> None:
        """Books a batch's row whose ticket was lost, unless that has been done."""
        self.run("charge_row", {"ticket": ticket.as_stored(), "settlement": settlement})

    def first_token(self, ticket_id: str, attempt: int, prompt_tokens: int) -> None:
        """Tells Redis that a ticket's prompt has been read.

        It does not wait for the answer, which would delay the client's first token.
        """
        self._start("first_token", {"id": ticket_id, "attempt": attempt, "prompt": prompt_tokens})

    def take_over(self) -> bool:
        """Drops what another version of the queue has left. False if that one is still in use."""
        return bool(self.run("take_over", {})["ours"])

    def dispatch(self) -> None:
        self.run("dispatch", {})

    def refuse(self, user: str, version: str | None, receipt: bytes, count: int = 1) -> bool:
        """Stores one receipt for `count` refused requests.

        Returns False, and stores nothing, if `version` is no longer the account's version.
        """
        return self.refuse_with_limits(user, version, receipt, {"count": count}) is not None

    def refuse_with_limits(
        self, user: str, version: str | None, receipt: bytes, limits: Json
    ) -> Allowance | None:
        """Like `refuse`, but returns what is left of the limits, or None if `version` is stale.

        `limits` holds the script's further arguments: actor, key, limits, key_limits and scopes.
        """
        arguments = without_none({"user": user, "version": version, "count": 1, **limits})
        answer = self.run("refuse", arguments, receipt)
        return None if "stale" in answer else answer.get("left") or {}

    def requeue(
        self,
        ticket_id: str,
        attempt: int,
        next_slice: NextSlice | None = None,
        avoided: Sequence[str] | None = None,
    ) -> None:
        changes = {"attempt": attempt, "next_slice": next_slice, "avoided": avoided}
        self.run("requeue", without_none({"id": ticket_id, **changes}))

    def restore(
        self, ticket: TicketSpec, engine: str | None, parts: int = 1, begun: bool = False
    ) -> None:
        running = {"engine": engine, "parts": parts, "begun": begun} if engine else {}
        self.run("restore", {"ticket": ticket.as_stored(), **running})

    def heartbeat(self, live: Mapping[str, int | None]) -> tuple[list[str], str | None]:
        """Renews this process's lease, and makes Redis agree with its live tickets.

        `live` maps each ticket's id to its output tokens so far, or to None if it is waiting.
        Returns the ids of the live tickets that Redis lacks, and the version of the engine list.
        """
        times = {"lease": LEASE_SECONDS * 1000, "interval": HEARTBEAT_SECONDS * 1000}
        result = self.run("heartbeat", {"live": live, **times})
        return list(result["missing"]), result["engines_version"] or None

    def place(self, ticket_id: str) -> Place | None:
        result = self.run("place", {"id": ticket_id})
        return Place(**result) if result else None

    def allowance(
        self,
        user: str,
        key: str,
        limits: Mapping[str, int],
        key_limits: Mapping[str, int] | None,
        scopes: Sequence[Scope] = (),
    ) -> Json:
        arguments = {"user": user, "key": key, "limits": limits, "key_limits": key_limits}
        return self.run("allowance", without_none(arguments | {"scopes": scopes}))

    def snapshot(self, tickets: int = 0) -> Json:
        return self.run("snapshot", {"tickets": tickets, "cursor": "0"})

    def all_tickets(self) -> Iterator[Json]:
        """Yields every ticket, with the `seconds` since its admission added.

        The tickets are read in pages, so they are not a snapshot of one moment.
        """
        cursor, seen = None, set()
        while cursor != "0":
            page = self.run("snapshot", {"tickets": 200, "cursor": cursor or "0"})
            cursor = page["cursor"]
            for ticket_id, ticket in page["tickets"].items():
                if ticket_id not in seen:
                    seen.add(ticket_id)
                    yield ticket | {"seconds": round((page["now"] - ticket["admitted"]) / 1000, 1)}

    def run(self, script: str, arguments: Json | Settlement, *more: bytes) -> Json:
        return self._pass_grants(self.store.run(script, arguments, *more))

    def _start(
        self,
        script: str,
        arguments: Json | Settlement,
        *more: bytes,
        then: Callable[[Json], object] = bool,
    ) -> None:
        def on_reply(reply: Any) -> None:
            if reply.successful():
                then(self._pass_grants(orjson.loads(reply.get())))

        self.store.start(script, arguments, *more).rawlink(on_reply)

    def _pass_grants(self, result: Json) -> Json:
        if (wake_in := result.pop("wake_in", None)) and self._on_wake:
            self._on_wake(wake_in / 1000)
        for ticket_id, attempt in result.pop("stopped", {}).items():
            if self._on_stop:
                self._on_stop(ticket_id, attempt)
        for ticket_id, grant in result.pop("grants", {}).items():
            if self._on_grant:
                self._on_grant(ticket_id, grant)
        return result


def _admission(result: Json) -> Admission:
    if "refused" in result:
        result["refused"] = Refusal(**result["refused"])
    return Admission(**result)
