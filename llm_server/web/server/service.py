"""What the routes of one web process share."""

import time
from functools import cached_property, lru_cache
from wsgiref.types import WSGIEnvironment

from llm_server.accounts.callers import Caller
from llm_server.accounts.identities import Identities
from llm_server.accounts.keys import describe_key
from llm_server.accounts.own_keys import OwnKeys
from llm_server.accounts.providers import Provider, provider_for
from llm_server.accounts.users import receipt_scopes
from llm_server.accounts.values import missing
from llm_server.accounts.who import FRONT_END_SHARES, Who
from llm_server.admin.operations import Admin
from llm_server.batches.folder import BatchFolder
from llm_server.batches.keeper import Keeper
from llm_server.batches.library import Library
from llm_server.batches.runner import LOOK_SECONDS, BatchRunner
from llm_server.config.settings import BatchSettings, Config
from llm_server.engines.control import Cancellation
from llm_server.policy.catalog import Catalog
from llm_server.policy.plan import Plan
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json
from llm_server.protocol.json_body import parse_object
from llm_server.reports.overview import keep_history
from llm_server.reports.profiles import Profiles
from llm_server.reports.request_ids import tagged
from llm_server.runtime.process import Process, shutting_down
from llm_server.scheduling.request import QueuedRequest, Terms
from llm_server.store.accounts import Accounts
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.health import check_writable
from llm_server.store.history import History
from llm_server.store.queue import TicketSpec
from llm_server.store.responses import KeptResponses
from llm_server.web.server.addresses import Address, client_address, network, subscriber
from llm_server.web.server.authentication import Authenticator
from llm_server.web.server.bodies import Body, BodyBudget
from llm_server.web.server.brakes import Brake, BrakedError, RepeatCounter, SchemaPauses
from llm_server.web.server.kept_responses import ResponseMemory
from llm_server.web.server.metrics import render_metrics
from llm_server.web.server.middleware import context_of

REFUSALS_PER_SECOND = 50
READS_PER_SECOND = 25


class Service:
    """The interface through which routes use this process's store, queue and settings."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._store = process.store
        self.queue = process.queue
        self.fleet = process.fleet
        self.ledger = process.ledger
        self.counters = process.counters
        self.authenticator = Authenticator(process)
        self.accounts = Accounts(process.store)
        self._providers: dict[str, Provider] = {}
        self.batch_runner = BatchRunner(process)
        self.slow_schemas = SchemaPauses()
        self.budget = BodyBudget()
        self.refusals = Brake("requests that are refused", REFUSALS_PER_SECOND, REFUSALS_PER_SECOND)
        self.reads = Brake("requests for information", READS_PER_SECOND, 4 * READS_PER_SECOND)
        for_front_ends = FRONT_END_SHARES * READS_PER_SECOND
        self._front_end_reads = Brake(
            "requests for information", for_front_ends, 4 * for_front_ends
        )
        self.refusal_receipts = RepeatCounter()
        self.network_of = lru_cache(maxsize=4096)(self._network_of)

    @property
    def config(self) -> Config:
        return self._process.config

    @property
    def catalog(self) -> Catalog:
        return self._process.catalog

    def refuse_if_draining(self) -> None:
        if self._process.draining:
            raise shutting_down()

    def check_store(self) -> None:
        check_writable(self._store)

    def today(self) -> int:
        return self._store.today()

    def new_request(
        self, plan: Plan, spec: TicketSpec, cancellation: Cancellation, terms: Terms
    ) -> QueuedRequest:
        self.refuse_if_draining()
        return QueuedRequest(self._process, plan, spec, cancellation, terms)

    def response_memory(self, caller: Caller) -> ResponseMemory:
        return ResponseMemory(KeptResponses(self._store), caller.who, caller.config)

    def library(self, environ: WSGIEnvironment) -> Library:
        """The files and batches of whomever the headers or the query name."""
        return self.library_of(self.batch_caller(environ), environ, {})

    def batch_caller(self, environ: WSGIEnvironment) -> Caller:
        """The caller of a route for files or batches, before any person is named."""
        if not self.config.batches:
            advice = 'For work that can wait, send `service_tier: "flex"`.'
            raise ApiError(404, "not_found", f"Files and batches are not offered here. {advice}")
        if not (caller := self.caller(environ)).key:
            raise ApiError(401, "invalid_api_key", "Files and batches need an API key.")
        if Keeper(self._store, self.config.data_dir).other_host():
            message = "Another host keeps the files. The operator must send these routes there."
            raise ApiError(503, "overloaded", message, retry_after=5)
        return caller

    def library_of(self, caller: Caller, environ: WSGIEnvironment, fields: Json) -> Library:
        """`fields` are those of the request's form or body, which may name the person."""
        caller = self.authenticator.as_person(caller, environ, fields)
        folder, settings = BatchFolder(self.config.data_dir), self.config.batches or BatchSettings()
        return Library(folder, settings, caller, self.accounts)

    def metrics(self) -> bytes:
        return render_metrics(self._process)

    def caller(self, environ: WSGIEnvironment, cached: bool = False) -> Caller:
        """Authenticates the request, and returns its caller.

        Routes that run a job pass `cached=True`, since the queue notices an outdated caller. Other
        routes get a freshly read caller, and are rate-limited here.
        """
        context = context_of(environ)
        try:
            caller = self.authenticator.identify(environ, cached=True)
            if not cached:
                who = self.authenticator.who_by_headers(caller, environ)
                for sender, shares in who.bounds.items():
                    self._pace(
                        self.reads if shares == 1 else self._front_end_reads, sender, environ
                    )
                caller = self.authenticator.identify(environ)
        except ApiError as error:
            if not isinstance(error, StoreUnavailableError | BrakedError):
                self._pace(self.refusals, self.address_of(environ), environ)
            raise
        context.user, context.key_id = caller.name, caller.key.id if caller.key else None
        context.id = tagged(context.id, caller.who.payer, self._id_secret, caller.created)
        return caller

    def pace_stranger(self, environ: WSGIEnvironment) -> None:
        """Rate-limits requests by address, for pages that need no key."""
        self._pace(self.reads, self.address_of(environ), environ)

    def address_of(self, environ: WSGIEnvironment) -> str:
        return subscriber(client_address(environ, self.config.trusted_networks))

    def _pace(self, brake: Brake, sender: str, environ: WSGIEnvironment) -> None:
        context = context_of(environ)
        context.braked = sender  # also if it raises
        context.braked = sender if brake.pace(sender) else None

    def usage(self, caller: Caller) -> Json:
        key_limits = caller.key_limits.numbers if caller.key_limits else None
        report = self.profiles().usage(
            caller.who.payer,
            caller.meter,
            caller.tier.numbers,
            key_limits,
            caller.scopes,
            caller.account if caller.person else None,
        )
        if (scopes := self.receipt_scopes(caller)) != [caller.who.payer]:
            report["recent"] = self.profiles().receipts(scopes)
        key = caller.key and describe_key(caller.key, caller.name, now=time.time())
        return {
            "object": "usage",
            "user": caller.name,
            "tier": caller.tier_name,
            "key": key,
            **report,
            "per_model": self._left_by_model(caller),
        }

    def receipt_scopes(self, caller: Caller) -> list[str]:
        """A member also sees what they sent through front ends. A front end sees only its part."""
        if caller.who.person or not caller.account:
            return [caller.who.sender]
        return receipt_scopes(self.accounts, caller.account)

    def _left_by_model(self, caller: Caller) -> Json:
        """For each model that has limits or a budget of its own."""
        names = [one.id for one in self.catalog.listed(caller.limits)]
        names += [name for name, one in self.config.models.items() if one.fallback_only]
        left = {}
        for model in filter(None, (self.catalog.find(name, caller.limits) for name in names)):
            if scopes := [one for one in caller.scopes_on(model) if one.limits]:
                left[model.id] = self.profiles().left_on_model(caller.who.payer, scopes)
        return left

    def profiles(self) -> Profiles:
        return Profiles(self._store, self.queue, self.config)

    def own_keys(self, caller: Caller) -> OwnKeys:
        if not caller.key:
            raise ApiError(401, "invalid_api_key", "This API key is not valid.")
        return OwnKeys(self.accounts, self.ledger, self.config, caller.key, caller.tier)

    def identities(self) -> Identities:
        return Identities(self._store, self.config, self.admin().record)

    def provider(self, name: str) -> Provider:
        """Each is kept, since it holds the provider's metadata and keys."""
        if not (settings := self.config.sign_in.get(name)):
            raise missing("such way to sign in")
        if name not in self._providers or self._providers[name].settings != settings:
            self._providers[name] = provider_for(settings)
        return self._providers[name]

    def secret_for(self, purpose: str) -> str:
        """Derives a secret for this purpose, the same in every process that shares the store."""
        return self._store.disguise(purpose)

    def start_upkeep(self) -> None:
        self._process.repeat(10, lambda: keep_history(self.ledger, now=time.time()))
        self._process.repeat(60, History(self._store).pack)
        self._process.repeat(2, self._recheck_members)
        self._process.repeat(LOOK_SECONDS, self.batch_runner.look)

    def _recheck_members(self) -> None:
        if self.config.sign_in:
            self.identities().recheck_due(self.provider)

    @cached_property
    def _id_secret(self) -> bytes:
        return self.secret_for("request ids").encode()

    def admin(self) -> Admin:
        return Admin(self._store, self.config, self.queue)

    def small_body(self, environ: WSGIEnvironment, who: Who, limit: int) -> Json:
        body = Body(environ, self.config.http, self.budget, who)
        try:
            return parse_object(body.decoded(body.read(limit), limit) or b"{}")
        finally:
            body.release()

    def _network_of(self, address: Address) -> str:
        return self._store.disguise(network(address))[:12]
