"""What the routes of one web process share."""

from functools import lru_cache
from wsgiref.types import WSGIEnvironment

from llm_server.admin.operations import Admin
from llm_server.protocol.events import Json
from llm_server.protocol.json_body import parse_object
from llm_server.web.addresses import Address, network
from llm_server.web.bodies import Body, Budget
from llm_server.web.callers import Caller, Gate
from llm_server.web.envelope import visit_of
from llm_server.worker.node import Node


class Service:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.gate = Gate(node)
        self.budget = Budget()
        self.network_of = lru_cache(maxsize=4096)(self._network_of)

    def caller(self, environ: WSGIEnvironment, cached: bool = False) -> Caller:
        caller = self.gate.identify(environ, cached)
        visit_of(environ).log.update(user=caller.name, key_id=caller.key and caller.key.id)
        return caller

    def admin(self) -> Admin:
        return Admin(self.node.store, self.node.config, self.node.tickets.queue)

    def small_body(self, environ: WSGIEnvironment, owner: str, limit: int) -> Json:
        body = Body(environ, self.node.config.http, self.budget, owner)
        try:
            return parse_object(body.decoded(body.read(limit), limit) or b"{}")
        finally:
            body.release()

    def _network_of(self, address: Address) -> str:
        return self.node.store.disguise(network(address))[:12]
