"""What a queued request needs from the process that it lives in."""

from typing import Protocol

from llm_server.config.settings import Config
from llm_server.engines.control import Events
from llm_server.policy.catalog import Catalog
from llm_server.policy.engine_card import EngineCard
from llm_server.protocol.job import Job
from llm_server.scheduling.tickets import Ticket, Tickets
from llm_server.telemetry.counters import Counters


class Host(Protocol):
    """The process that a request lives in. `config` and `catalog` may change while it waits."""

    config: Config
    tickets: Tickets
    counters: Counters

    @property
    def catalog(self) -> Catalog: ...

    def card(self, engine_id: str) -> EngineCard | None: ...

    def run(self, ticket: Ticket, job: Job) -> Events:
        """Runs the job on the engine that the ticket was granted, here or through the relay."""

    def remember(self, engine_id: str, model: str, quirk: str) -> None:
        """Tells every process what this engine refuses."""
