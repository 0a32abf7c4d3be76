"""What a row of the table of operations holds."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

from llm_server.accounts.arguments import Argument, schema_of
from llm_server.accounts.invites import Invites
from llm_server.accounts.keys import Keys
from llm_server.accounts.people import People
from llm_server.accounts.users import Users
from llm_server.accounts.values import Clock
from llm_server.admin.engines import Engines
from llm_server.admin.gpus import Gpus
from llm_server.batches.folder import BatchFolder
from llm_server.batches.handovers import Handovers
from llm_server.batches.keeper import Keeper
from llm_server.batches.oversight import AllBatches
from llm_server.config.settings import Config
from llm_server.policy.validation import Schema, pick
from llm_server.protocol.events import Json
from llm_server.reports.audit import AuditTrail
from llm_server.reports.capacity import CapacityReport
from llm_server.reports.history import HistoryReport
from llm_server.reports.profiles import Profiles
from llm_server.reports.queue import QueueReport
from llm_server.reports.usage import UsageReport
from llm_server.store.accounts import Accounts, Key
from llm_server.store.belongings import Belongings
from llm_server.store.core import Store
from llm_server.store.gpus import GpuStore
from llm_server.store.history import History
from llm_server.store.ledger import Ledger
from llm_server.store.queue import Queue
from llm_server.store.registry import Registry


class Parts:
    """The objects whose methods perform the operations."""

    def __init__(
        self, store: Store, queue: Queue, config: Config, audit: AuditTrail, clock: Clock
    ) -> None:
        self.config, self.audit, self.clock = config, audit, clock
        self.accounts, self.ledger = Accounts(store), Ledger(store)
        self.users = Users(self.accounts, config, clock)
        self.keys = Keys(self.accounts, self.ledger, config, clock)
        self.belongings = Belongings(store)
        self.handovers = Handovers(BatchFolder(config.data_dir), self.belongings)
        self.people = People(self.accounts, self.belongings, config, clock)
        self.invites = Invites(self.accounts, config, clock)
        self.profiles = Profiles(store, queue, config, clock)
        self.usage = UsageReport(self.accounts, self.ledger, config, clock)
        self.history = HistoryReport(History(store), self.accounts, clock)
        self.capacity = CapacityReport(History(store), Registry(queue))
        self.queue = QueueReport(self.accounts, queue)
        self.batches = AllBatches(config.data_dir, self.accounts)
        self.keeper = Keeper(store, config.data_dir)
        self.engines = Engines(queue, config, clock)
        self.gpus = Gpus(GpuStore(store), config, clock)


@dataclass(frozen=True)
class Impact:
    """Whom one use of an operation affects. admin/guard.py judges it by this alone."""

    accounts: Collection[str] = ()  # the ids of those whose account, keys or work it changes
    ends: Callable[[Key], bool] = lambda key: False  # whether it ends this key
    at: int | None = None  # when it does so, if not at once
    newcomers: int = 0  # how many it lets in
    newcomers_tier: str | None = None


Affects = Callable[[Parts, Json], Impact]  # from an operation's arguments


def _usual_details(result: Any) -> Json:
    names = "id", "user", "label", "invites", "members_revoked", "ended"
    return pick(result, *names) if isinstance(result, dict) else {}


@dataclass(frozen=True)
class Operation:
    """One thing that staff can do, through the API or the command line."""

    name: str  # its route is /admin/api/NAME, and its command the name's words
    summary: str
    _: KW_ONLY
    role: str  # the least that may do it
    audit: str | None  # its sentence in the audit trail; None if it only reads
    function: Callable[[Parts], Callable[..., Any]]
    arguments: Sequence[Argument] = ()
    affects: Affects | None = None  # every operation that does not only read must say
    moves_files: bool = False  # it ends when this host has deleted or moved them
    details: Callable[[Any], Json] = _usual_details  # of its result, for the audit trail
    # The name of its CLI command. An empty string means `name`, and None that it has no command.
    command: str | None = ""
    streams: bool = False  # its rows can be very many, so they come one by one

    def __post_init__(self) -> None:
        if bool(self.audit) != bool(self.affects):
            raise ValueError(f"{self.name} must say whom it affects, unless it only reads")

    @cached_property
    def schema(self) -> Json:
        return schema_of(self.arguments)

    @cached_property
    def validator(self) -> Schema:
        return Schema(self.schema)
