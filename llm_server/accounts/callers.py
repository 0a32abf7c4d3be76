"""Who a request is from, and the ticket that they get for it."""

import math
import secrets
import time
from dataclasses import dataclass, replace
from typing import Protocol

from llm_server.accounts.keys import Keys
from llm_server.accounts.naming import Named
from llm_server.accounts.people import find_person
from llm_server.accounts.standing import is_usable, refuse_if_banned, refuse_if_lapsed, standing_of
from llm_server.accounts.users import set_tier_of
from llm_server.accounts.values import Clock
from llm_server.accounts.who import Who
from llm_server.config.limits import Limits, Tier
from llm_server.config.settings import Config
from llm_server.policy.model import Model
from llm_server.policy.plan import Plan
from llm_server.protocol.errors import ApiError
from llm_server.store.accounts import Accounts, Key, User
from llm_server.store.core import Store
from llm_server.store.ledger import Ledger, details_of
from llm_server.store.queue import Scope, TicketSpec
from llm_server.store.scopes import scopes_of_model, scopes_on_model, split_at_a_time

# An active person behind a front end is recorded as seen again after this long.
SEEN_AGAIN_SECONDS = 3600
# Requests from a front end that name nobody have the limits of one person of this name.
UNNAMED = "(unnamed)"
_OWN_ENGINES_ONLY = Limits(borrowed_engines=False)
_BUDGETS = ("tokens_per_day", "tokens_per_week", "tokens_per_month")


@dataclass(frozen=True, slots=True)
class Caller:
    """Who sent a request, and the limits that apply to them."""

    who: Who
    name: str  # of the key's user
    key: Key | None  # None for an anonymous caller
    version: str | None
    tier_name: str
    tier: Tier
    key_limits: Limits | None
    own_salt: str | None  # None if it is not known who acts
    admin: bool
    # The version of the config from which the other fields were derived.
    config: Config
    scopes: tuple[Scope, ...] = ()
    role: str | None = None
    # When a cached copy must be read again, for example because a boost or a temporary tier ends.
    good_until: float = math.inf
    person: str | None = None  # whom a front end has named
    person_tier: Tier | None = None
    # The account of the person behind a front end, if one is named. Otherwise that of the key's
    # user.
    account: User | None = None
    # The tier, group and person under which their usage is recorded, encoded for the ledger.
    details: str | None = None
    created: int = 0  # when the user's account was made
    avoids_borrowed: bool = False  # by their own choice, or that of their front end

    @property
    def limits(self) -> tuple[Limits, ...]:
        own_choice = _OWN_ENGINES_ONLY if self.avoids_borrowed else None
        return tuple(filter(None, (self.tier, self.key_limits, self.person_tier, own_choice)))

    def scopes_on(self, model: Model) -> tuple[Scope, ...]:
        """Those that a request for this model has, beside `scopes`."""
        payer, account = self.who.payer, self.account.id if self.account else self.who.payer
        scopes = [*scopes_on_model(model, self.tier, payer, payer, is_payer=True)]
        if self.person_tier:
            sender = self.scopes[-1].id
            scopes += scopes_on_model(model, self.person_tier, account, sender, is_payer=False)
        return (*scopes, *scopes_of_model(model, account))

    @property
    def salt(self) -> str:
        """Keeps cached prompts apart. Requests that name nobody share nothing with one another."""
        return self.own_salt or secrets.token_hex(16)

    @property
    def may_swap(self) -> bool:
        return self.tier.may_swap and (self.person_tier or self.tier).may_swap

    @property
    def person_scope(self) -> str | None:
        """The id of a front end's person. All requests that name nobody have one together."""
        return self.scopes[-1].id if self.person else None

    @property
    def may_borrow(self) -> bool:
        return all(one.borrowed_engines for one in self.limits)

    @property
    def meter(self) -> str:
        return self.key.meter if self.key else self.who.payer


class PersonRefusedError(ApiError):
    """A person behind a front end has no access. It says who, so the front end is not blamed."""

    def __init__(self, error: ApiError, name: str, who: Who) -> None:
        super().__init__(error.status, error.code, error.message)
        self.name, self.who = name, who


class Maker(Protocol):
    """Who has made a batch: the fields of Batch in batches/records.py."""

    user: str
    key: str | None
    person: str | None
    identity: str | None


class Callers:
    """Reads who a caller is, and refuses one who is banned or has left."""

    def __init__(self, store: Store, clock: Clock = time.time) -> None:
        self._store = store
        self._accounts = Accounts(store)
        self._clock = clock

    def with_key(self, digest: str, config: Config) -> Caller | None:
        """Finds the caller by the hash of their key. Returns None if the key is unknown.

        A revoked or expired key is returned too, so the calling code must check for that.
        """
        if declared := config.keys.get(digest):
            Keys(self._accounts, Ledger(self._store), config, self._clock).adopt(declared)
        found = self._accounts.sign_in(digest)
        if found is None or (found[0].declared and not declared):
            return None
        return self._caller(*found, config)

    def of_batch(self, maker: Maker, config: Config) -> Caller:
        """Raises ApiError if whoever made the batch would now be refused."""
        account, version = self._accounts.user(maker.user)
        key = Key("", maker.user, 0, lineage=f"page-{maker.user}") if not maker.key else None
        key_id = maker.key
        while key_id and (key := self._accounts.key(key_id)):
            key_id = key.replaced_by
        is_gone = key and key.declared and key.hash not in config.keys
        if not (account and key and is_usable(key, now=self._clock())) or is_gone:
            raise ApiError(401, "invalid_api_key", "Its API key is no longer valid.")
        if maker.identity and maker.identity != (account.identity and account.identity.id):
            raise ApiError(401, "invalid_api_key", "The sign-in that made it was unlinked.")
        caller = self._caller(key, account, version, config)
        return (
            self.as_person(caller, Named(maker.person))
            if maker.person and key.people_tier
            else caller
        )

    def as_person(self, caller: Caller, named: Named | None) -> Caller:
        """Returns the caller for one person behind a front end, such as a user of Open WebUI.

        The person's limits apply on top of the front end's. Raises ApiError if they are banned.
        """
        assert caller.key and caller.key.people_tier and caller.account
        config, now = caller.config, self._clock()
        payer, name = caller.who.payer, named.name if named else UNNAMED
        person = find_person(
            self._accounts, caller.account, named or Named(name), caller.key.people_tier, now
        )
        member = self._accounts.user(person.joined_to)[0] if person.joined_to else None
        account = member or person
        who = Who.behind(payer, name, account.id)
        try:
            refuse_if_banned(account, now)
            refuse_if_lapsed(account, config, now)
        except ApiError as error:
            raise PersonRefusedError(error, name, who) from None
        standing = standing_of(account, config, now, set_tier_of(config, account))
        numbers = standing.tier.numbers
        at_a_time, shared = split_at_a_time(numbers)
        scopes = [*caller.scopes, *(one for one in standing.scopes if one not in caller.scopes)]
        scopes += [Scope(member.id, "member", shared)] if member else []
        return replace(
            caller,
            scopes=(*scopes, Scope(who.sender, "person", at_a_time if member else numbers)),
            who=who if named else Who.behind(payer, None),
            own_salt=self._salt_of(who) if named else None,
            good_until=min(caller.good_until, standing.until, now + SEEN_AGAIN_SECONDS),
            person=name,
            person_tier=standing.tier,
            account=account,
            avoids_borrowed=caller.avoids_borrowed or account.avoids_borrowed,
            details=details_of(
                standing.tier_name, account.group or caller.account.group, account.id
            ),
        )

    def anonymous(self, address: str, tier: str, config: Config) -> Caller:
        who = Who.member(f"anonymous-{self._store.disguise(address)[:12]}")
        limits, salt = config.tiers[tier], self._salt_of(who)
        caller = Caller(who, "anonymous", None, None, tier, limits, None, salt, False, config)
        return replace(caller, details=details_of(tier, None))

    def _salt_of(self, who: Who) -> str | None:
        return who.actor and self._store.disguise(f"salt {who.actor}")

    def _caller(self, key: Key, user: User, version: str, config: Config) -> Caller:
        declared, now = config.keys.get(key.hash), self._clock()
        admin = declared.admin if declared else key.admin
        if not key.revoked:
            refuse_if_banned(user, now)
            if not admin:  # a provider's fault must not lock the operator out
                refuse_if_lapsed(user, config, now)
        standing = standing_of(user, config, now, declared.tier if declared else None)
        who = Who.behind(user.id, None) if key.people_tier else Who.member(user.id)
        return Caller(
            who,
            user.name,
            key,
            version,
            standing.tier_name,
            standing.tier,
            Limits(**key.limits) if key.limits else None,
            self._salt_of(who),
            admin,
            config,
            standing.scopes,
            "admin" if admin else declared.role if declared else key.role,
            standing.until,
            account=user,
            details=details_of(standing.tier_name, user.group),
            created=user.created,
            avoids_borrowed=user.avoids_borrowed,
        )


def ticket_for(request_id: str, caller: Caller, plan: Plan, in_batch: bool = False) -> TicketSpec:
    job, scopes = plan.job, caller.scopes
    person = caller.person_scope
    if person and not (job.operation.generates or job.audio or in_batch):
        # One upload makes a front end send dozens of embedding calls. They must not use up the
        # person's limits for chat, so they get a budget of their own, of the same size.
        numbers = (caller.person_tier or caller.tier).numbers
        budget = {name: numbers[name] for name in _BUDGETS if name in numbers}
        groups = (one for one in scopes if one.kind == "group")
        person, scopes = None, (*groups, Scope(f"{person}:search", "person", budget))
    scopes += caller.scopes_on(plan.model)
    return TicketSpec(
        id=request_id,
        user=caller.who.payer,
        key=caller.meter,
        version=caller.version,
        model=plan.model.id,
        pool=plan.model.pool,
        prompt=job.prompt_estimate,
        output=job.max_tokens,
        sequences=job.sequences,
        width=plan.width,
        limits=caller.tier.numbers,
        key_limits=caller.key_limits.numbers if caller.key_limits else None,
        weight=caller.tier.weight,
        lane="idle" if plan.idle_lane else "main",
        only=plan.model.only,
        avoided=plan.model.avoided or None,
        exact_size=plan.exact_sizes or None,
        prefix_hashes=plan.prefix_hashes,
        counts_as_one=(job.operation.uses_model and not job.operation.generates) or None,
        least_output=plan.least_output or None,
        scopes=scopes or None,
        audio_seconds=job.audio_seconds or None,
        details=caller.details,
        person=person,
        actor=caller.person_scope,
        in_batch=in_batch or None,
        rates=plan.model.settings.cost,
        price_rates=plan.price,
        may_borrow=(caller.may_borrow and not plan.model.settings.adapter) or None,
    )
