"""Admin operations on real Redis, with no server, and a clock that the test moves."""

import secrets
import time
from contextlib import suppress

from llm_server.accounts.callers import Callers
from llm_server.accounts.naming import Named
from llm_server.accounts.standing import is_usable
from llm_server.admin.backups import restore_backup, write_backup
from llm_server.admin.operations import Admin
from llm_server.batches.folder import BatchFolder
from llm_server.batches.library import Library
from llm_server.batches.records import File
from llm_server.config.settings import BatchSettings, from_document
from llm_server.protocol.errors import ApiError
from llm_server.store.accounts import hash_secret
from llm_server.store.core import Store
from llm_server.store.queue import Queue, Settlement, TicketSpec


class Office:
    def __init__(self, redis, folder):
        self.now, self.folder = time.time(), folder
        self.store = Store(redis.url, f"{secrets.token_hex(4)}:")
        self.configure()

    def configure(self, **config):
        self.config = from_document({"data_dir": str(self.folder), **config})
        self.admin = Admin(self.store, self.config, clock=lambda: self.now)
        self.parts = self.admin._parts

    def do(self, operation, /, as_role=None, **arguments):
        return self.admin.perform(operation, arguments, as_role or "test", as_role)

    def caller(self, secret, person=None):
        """Whom a request with this key is from. None if it would be refused."""
        callers = Callers(self.store, lambda: self.now)
        with suppress(ApiError):
            caller = callers.with_key(hash_secret(secret), self.config)
            if caller and is_usable(caller.key, now=self.now):
                return callers.as_person(caller, Named(person)) if person else caller
        return None

    def library(self, caller):
        folder = BatchFolder(self.config.data_dir)
        return Library(folder, BatchSettings(), caller, self.parts.accounts)

    def upload(self, caller, name):
        def read_form(file):
            file.write(b"{}")
            return {"purpose": "batch"}, name

        library = self.library(caller)
        return library.upload(read_form, 2, lambda fields: library)["id"]

    def files(self, caller):
        return {one["filename"] for one in self.library(caller).page(File, 10_000, None)["data"]}

    def spend(self, caller, tokens):
        ticket = TicketSpec(
            "id", caller.who.payer, caller.meter, None, "m", "m", tokens, 0, 1, 1, {}
        )
        ticket.details = caller.details
        bill = Settlement("id", "done", tokens, charged=tokens, once=(secrets.token_hex(8), 0))
        Queue(self.store).charge_once(ticket, bill)

    def backup(self):
        return write_backup(self.store, self.folder / f"{secrets.token_hex(4)}.json", None)

    def restore(self, path, exactly=False):
        return restore_backup(self.store, self.config, path, True, exactly, now=self.now)

    def close(self):
        self.store.close()
