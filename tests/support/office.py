"""Admin operations on real Redis, with no server, and a clock that the test moves."""

import secrets
import time

from llm_server.admin.operations import Admin
from llm_server.config.settings import from_document
from llm_server.store.core import Store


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

    def close(self):
        self.store.close()
