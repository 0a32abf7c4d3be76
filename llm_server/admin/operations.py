"""Performs admin operations. The command line and the HTTP API both come through here."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from llm_server.accounts.keys import Repeated
from llm_server.accounts.roles import require_role
from llm_server.accounts.values import Clock
from llm_server.admin.guard import RoleGuard
from llm_server.admin.operation import Parts
from llm_server.admin.table import OPERATIONS, SENTENCES
from llm_server.config.settings import Config
from llm_server.policy.validation import pick
from llm_server.protocol.events import Json
from llm_server.reports.audit import AuditTrail
from llm_server.store.accounts import Accounts, Key, hash_secret, id_of_hash
from llm_server.store.core import Store, without_none
from llm_server.store.ledger import Ledger
from llm_server.store.queue import Queue


def argument_schemas() -> dict[str, Json]:
    return {name: operation.schema for name, operation in OPERATIONS.items()}


class Admin:
    """Checks an operation's role and arguments, performs it, and writes it to the audit trail."""

    def __init__(
        self, store: Store, config: Config, queue: Queue | None = None, clock: Clock = time.time
    ) -> None:
        audit = AuditTrail(Ledger(store), Accounts(store), SENTENCES, clock)
        parts = self._parts = Parts(store, queue or Queue(store), config, audit, clock)
        self._guard = RoleGuard(store, parts)

    def asked_by(self, key: Key, seed: str | None = None) -> "Admin":
        """The keys that it makes from now on are recorded as made with this one."""
        self._parts.keys.maker, self._parts.keys.seed = key.meter, seed
        return self

    def perform(self, name: str, arguments: Json, actor: str, role: str | None = None) -> Any:
        """`role` is that of the caller's key. The command line has none."""
        result = self.start(name, arguments, actor, role)
        return list(result) if OPERATIONS[name].streams else result

    def start(self, name: str, arguments: Json, actor: str, role: str | None = None) -> Any:
        """As `perform`, but an operation that streams gives its rows as an iterator."""
        operation = OPERATIONS[name]
        if role:
            require_role(role, operation.role)
        operation.validator.check(arguments := without_none(arguments))
        # JSON Schema takes 1.0 for an integer.
        arguments = {key: int(one) if type(one) is float else one for key, one in arguments.items()}
        with self._guard.guarding(operation, arguments, role, actor) if role else nullcontext():
            result = operation.function(self._parts)(**arguments)
        if operation.audit and not isinstance(result, Repeated):
            shown = pick(arguments, *(one.name for one in operation.arguments if not one.secret))
            self.record(name, shown | operation.details(result), actor)
        if operation.moves_files:
            self._parts.handovers.catch_up()
        return result

    def usage_rows(self, arguments: Json) -> Iterator[Json]:
        rows: Iterator[Json] = self.start("usage", arguments, "")
        return rows

    def redeem(self, arguments: Json, secret: str | None) -> Json:
        """For a newcomer, who has no key yet. A retry with the same `secret` gets the same key."""
        OPERATIONS["redeem"].validator.check(arguments)
        again = secret and self._parts.accounts.key(id_of_hash(hash_secret(secret)))
        result = self._parts.invites.redeem(**arguments, secret=secret)
        if not again:
            self.record("redeem", pick(result, "id", "user"), "a new member")
        return result

    def record(self, action: str, details: Json, actor: str) -> None:
        self._parts.audit.record(action, details, actor)
