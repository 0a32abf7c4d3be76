"""Classes, functions and values of earlier releases that have no like today. See old_names.py."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import click

from llm_server.accounts.key_import import import_keys
from llm_server.accounts.keys import Keys
from llm_server.accounts.roles import MODERATOR, VIEWER
from llm_server.admin.engines import Engines
from llm_server.admin.table import OPERATIONS, SENTENCES
from llm_server.cli import main
from llm_server.config.settings import Config
from llm_server.protocol.events import Json
from llm_server.reports import audit
from llm_server.reports.queue import QueueReport
from llm_server.reports.usage import UsageReport
from llm_server.store.accounts import Accounts
from llm_server.store.ledger import Ledger
from llm_server.store.queue import Queue

READING = frozenset(name for name, row in OPERATIONS.items() if row.role == VIEWER)
MODERATING = frozenset(name for name, row in OPERATIONS.items() if row.role == MODERATOR)


def in_words(entry: Json) -> str:
    return audit.in_words(entry, SENTENCES)


def import_csv(self: Keys, csv: str, tier: str | None = None) -> list[Json]:
    return import_keys(self, self._accounts, self._config, csv, tier, now=self._clock())


class Reports(Engines):
    """Usage, the queue and the engines, in one class."""

    engines = Engines.listing

    def __init__(self, accounts: Accounts, ledger: Ledger, queue: Queue, config: Config) -> None:
        super().__init__(queue, config)
        self._usage = UsageReport(accounts, ledger, config)
        self._report = QueueReport(accounts, queue)

    def usage(self, *values: Any, **named: Any) -> list[Json]:
        return list(self.usage_rows(*values, **named))

    def usage_rows(self, *values: Any, **named: Any) -> Iterator[Json]:
        return self._usage.rows(*values, **named)

    def queue(self) -> list[Json]:
        return self._report.by_request()

    def queue_by_user(self) -> list[Json]:
        return self._report.by_user()


class _Commands:
    """Each command, as an attribute: `keys_list` is `llm-server keys list`."""

    def __getattr__(self, name: str) -> click.Command:
        top: Any = main.commands
        found: click.Command = reduce(lambda one, word: one.commands[word], name.split("_"), top)
        return found


commands = _Commands()
