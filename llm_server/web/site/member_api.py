"""What members can do for themselves."""

import time
from dataclasses import replace
from functools import partial

from flask import Blueprint, Response, request
from werkzeug.exceptions import NotFound

from llm_server.accounts.callers import Caller
from llm_server.accounts.keys import KEY_PREFIX, made_before
from llm_server.accounts.own_keys import may_manage, member_schemas
from llm_server.accounts.standing import limits_of_group
from llm_server.accounts.users import change_existing
from llm_server.accounts.who import Who
from llm_server.policy.client_settings import Connection, settings_for, shortfalls_for_agents
from llm_server.policy.validation import pick
from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.events import Json
from llm_server.protocol.job import Operation
from llm_server.web.server.authentication import offered_keys
from llm_server.web.server.responses import PRIVATE, json_response
from llm_server.web.server.service import Service
from llm_server.web.site.pages import base_url, model_statuses, site_url

ROTATIONS_PER_HOUR = 10
KEY_CHANGES_PER_HOUR = 60
MAX_BODY_BYTES = 16384


def retry_seed(service: Service, *context: object) -> str | None:
    """Derives a secret from the Idempotency-Key header and `context`, or None with no header.

    A retry derives the same secret, so it can get the same new key or codes without our storing
    them.
    """
    if not (attempt := request.headers.get("Idempotency-Key")):
        return None
    if not 16 <= len(attempt) <= 256:
        raise invalid("Idempotency-Key", "this header must be 16 to 256 random characters")
    seed = ascii((request.path, attempt, *context))
    return "".join(service.secret_for(f"key {half} {seed}") for half in "ab")[:48]


def _borrowed_choice(service: Service, caller: Caller) -> Json | None:
    """None unless members' own computers could serve this caller."""
    hosts = sorted({card.run_by for card in service.catalog.cards if card.run_by})
    if not (hosts and caller.tier.borrowed_engines):
        return None
    return {"allow": not caller.avoids_borrowed, "run_by": hosts}


def member_routes(service: Service) -> Blueprint:
    routes = Blueprint("members", __name__)

    def repeatable_secret(*context: object) -> str | None:
        seed = retry_seed(service, *context)
        return seed and KEY_PREFIX + seed

    @routes.get("/member/api/account")
    def account() -> Response:
        caller = service.caller(request.environ)
        keys = service.own_keys(caller).listing(caller.name)
        user = service.accounts.user(caller.who.payer)[0]
        identity = user.identity if user else None
        spent = service.profiles().spent_by_key(caller.who.payer)
        report = service.usage(caller) | {
            "keys": [key | {"spent": spent.get(key["id"])} for key in keys],
            "key_names": service.own_keys(caller).names(),
            "batches": bool(caller.config.batches),
            "max_keys": caller.tier.max_keys,
            "may_manage": bool(caller.key and may_manage(caller.key)),
            "signed_in": bool(caller.key and caller.key.session),
            "identity": identity and {"provider": identity.provider, "name": identity.name},
            "borrowed": _borrowed_choice(service, caller),
            "base_url": base_url(service),
            "models": model_statuses(service, caller.limits, caller.tier.may_swap),
        }
        return json_response(report, headers=PRIVATE)

    @routes.get("/member/api/settings")
    def settings() -> Response:
        caller, name = service.caller(request.environ), request.args.get("model", "")
        model = service.catalog.resolve(name, Operation.CHAT, caller.limits)
        group = caller.account and limits_of_group(caller.account.group, service.config)
        limits = (*caller.limits, group) if group else caller.limits
        connection = Connection.to(site_url(service), model, limits)
        tools = [one._asdict() for one in settings_for(connection)]
        shortfalls = shortfalls_for_agents(model, limits)
        return json_response({"tools": tools, "shortfalls": shortfalls}, headers=PRIVATE)

    @routes.post("/member/api/borrowed")
    def choose_borrowed() -> Response:
        caller = service.caller(request.environ)
        if not caller.key:
            raise ApiError(401, "invalid_api_key", "This needs an API key.")
        allow = service.small_body(request.environ, caller.who, 4096).get("allow")
        if not isinstance(allow, bool):
            raise invalid("allow", "this must be true or false")
        if allow and not may_manage(caller.key):  # any key may choose more privacy
            raise ApiError(403, None, "Only a key that may manage your keys can allow this again.")
        payer = caller.who.payer
        service.authenticator.limit_attempts("key changes", payer, KEY_CHANGES_PER_HOUR, 3600)
        change_existing(service.accounts, payer, partial(replace, avoids_borrowed=not allow))
        return json_response({"allow": allow}, headers=PRIVATE)

    @routes.post("/member/api/redeem")
    def redeem() -> Response:
        config = service.config
        address = service.address_of(request.environ)
        service.authenticator.limit_attempts(
            "invite attempts", address, config.http.invite_tries_per_hour, 3600
        )
        arguments = service.small_body(request.environ, Who.member(address), 4096)
        secret = repeatable_secret(str(arguments.get("invite")).strip().lower())
        return json_response(service.admin().redeem(arguments, secret), headers=PRIVATE)

    @routes.post("/member/api/rotate")
    def rotate() -> Response:
        # Check for a retry before authenticating. If the first reply was lost, the client sends the
        # old key again, which is revoked by now.
        secret = repeatable_secret(offered_keys(request.environ))
        if made := made_before(service.accounts, secret, now=time.time()):
            return json_response(made, headers=PRIVATE)
        caller = service.caller(request.environ)
        if not caller.key:
            raise ApiError(401, "invalid_api_key", "Send the key that you want to replace.")
        service.authenticator.limit_attempts(
            "rotations", caller.who.payer, ROTATIONS_PER_HOUR, 3600
        )
        wishes = service.small_body(request.environ, caller.who, 4096)
        result = service.own_keys(caller).rotate(caller.key, secret, wishes)
        service.admin().record("keys/rotate", pick(result, "id", "user", "ended"), caller.name)
        return json_response(result, headers=PRIVATE)

    @routes.get("/member/api/keys/<key_id>/made")
    def made_with(key_id: str) -> Response:
        own = service.own_keys(service.caller(request.environ))
        return json_response({"data": own.made_with(key_id)}, headers=PRIVATE)

    @routes.post("/member/api/keys/<action>")
    def change_keys(action: str) -> Response:
        if (name := f"keys/{action}") not in member_schemas():
            raise NotFound
        caller = service.caller(request.environ)
        own = service.own_keys(caller)
        arguments = service.small_body(request.environ, caller.who, MAX_BODY_BYTES)
        # The asking key's id goes into the secret. Otherwise a capped key could repeat an uncapped
        # key's request, and be given the key which that request made.
        secret = repeatable_secret(caller.key and caller.key.id, arguments)
        if made := made_before(service.accounts, secret, now=time.time()):
            return json_response(made, headers=PRIVATE)
        service.authenticator.limit_attempts(
            "key changes", caller.who.payer, KEY_CHANGES_PER_HOUR, 3600
        )
        result = own.perform(name, arguments, secret)
        details = pick(arguments, "label", "limits") | pick(result, "id", "user", "ended")
        service.admin().record(name, details, caller.name)
        return json_response(result, headers=PRIVATE)

    return routes
