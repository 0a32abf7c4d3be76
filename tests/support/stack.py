import re
import secrets
from contextlib import ExitStack

from tests.support.processes import Engine, Redis, Server, alive, wait_for


class Stack(ExitStack):
    """Starts processes, checks Redis for leaks at the end, and stops them."""

    def __init__(self, folder, redis):
        super().__init__()
        self.folder, self.redis, self.servers = folder, redis, []
        self.checked = {}
        self.prefix = f"{secrets.token_hex(4)}:"

    def engine(self, *arguments, **settings):
        return self.enter_context(Engine(*arguments, **settings))

    def own_redis(self, *arguments):
        return self.enter_context(Redis(self.folder / secrets.token_hex(4), *arguments))

    def server(self, engine=None, *arguments, slots=8, engine_options=None, options=None, **config):
        config = {"redis": self.redis.url, "redis_prefix": self.prefix, **config}
        if engine:
            config["engines"] = {
                "main": {"url": engine.url, "slots": slots, **(engine_options or {})}
            }
        config = {name: value for name, value in config.items() if value is not None}
        server = Server(self.folder / secrets.token_hex(4), config, *arguments, **(options or {}))
        self.callback(lambda: server.process and server.stop())
        self.servers.append(server)
        return server

    def worker(self, engine, **config):
        return self.server(engine, options={"role": "worker"}, **config)

    def check(self):
        for server in self.servers:
            if server.process and alive(server.process):
                wait_for(lambda server=server: not server.leaks(), 12, server.leaks)
            unread = server.log[self.checked.get(server, 0) :]
            self.checked[server] = self.checked.get(server, 0) + len(unread)
            if trouble := re.search(r'Traceback[^{]*|.*(  File \\"|Redis refused).*', unread):
                raise AssertionError(trouble[0].replace("\\n", "\n"))
