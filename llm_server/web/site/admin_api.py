"""The admin API. Under /staff, which nginx leaves open, no key is more than a moderator."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import orjson
from flask import Blueprint, Response, request
from werkzeug.exceptions import MethodNotAllowed, NotFound

from llm_server.accounts.callers import Caller
from llm_server.accounts.keys import made_before, secret_from
from llm_server.accounts.roles import tiers_of_moderators
from llm_server.accounts.values import Rows
from llm_server.accounts.who import Who
from llm_server.admin.operation import Operation
from llm_server.admin.table import OPERATIONS
from llm_server.config.settings import MIB
from llm_server.protocol.errors import ApiError, invalid, shorten
from llm_server.protocol.events import Json
from llm_server.reports.tables import as_csv, json_pieces
from llm_server.reports.usage import Report
from llm_server.store.accounts import hash_secret, id_of_hash
from llm_server.web.server.authentication import offered_keys
from llm_server.web.server.responses import PRIVATE, in_turns, json_response
from llm_server.web.server.service import Service
from llm_server.web.site.member_api import member_routes, retry_seed
from llm_server.web.site.sign_in import sign_in_routes


def account_routes(service: Service) -> Blueprint:
    routes = Blueprint("accounts", __name__)

    @routes.route("/admin/api/<path:operation>", methods=["GET", "POST"])
    @routes.route("/staff/api/<path:operation>", methods=["GET", "POST"])
    def admin(operation: str) -> Response:
        try:
            caller = service.caller(request.environ)
        except ApiError as error:
            if error.status == 401 and operation == "keys/rotate" and (made := _successor(service)):
                return json_response({"data": made}, headers=PRIVATE)
            raise
        if not caller.role or not caller.key:
            message = "This needs an admin key, or a moderator's or viewer's."
            raise ApiError(403, "admin_key_required", message)
        public = request.path.startswith("/staff")
        role = "moderator" if public and caller.role == "admin" else caller.role
        if operation == "session":
            return json_response({"data": _session(caller, role)}, headers=PRIVATE)
        if not (row := OPERATIONS.get(operation)):
            raise NotFound
        if request.method != "POST" and row.audit:
            raise MethodNotAllowed(["POST"])
        most = 8 * MIB if role == "admin" else 65536
        arguments = service.small_body(request.environ, caller.who, most)
        arguments = _with_query(arguments, row)
        actor = f"{caller.name} ({caller.key.id})"
        seed = retry_seed(service, caller.key.id, arguments)
        result = service.admin().asked_by(caller.key, seed).start(operation, arguments, actor, role)
        if row.streams:
            return _streamed(result)
        if isinstance(result, list) and request.accept_mimetypes.best == "text/csv":
            return Response(as_csv(result), mimetype="text/csv", headers=list(PRIVATE))
        more = (
            {"total": result.total, "notices": result.notices} if isinstance(result, Rows) else {}
        )
        return json_response({"data": result, **more}, headers=PRIVATE)

    routes.register_blueprint(member_routes(service))
    routes.register_blueprint(sign_in_routes(service))
    return routes


def _successor(service: Service) -> Json | None:
    """For an admin who has replaced their own key, lost the reply, and asks again with the old."""
    sender = Who.member(service.address_of(request.environ))
    arguments = service.small_body(request.environ, sender, 4096)
    arguments = _with_query(arguments, OPERATIONS["keys/rotate"])
    for offered in offered_keys(request.environ):
        seed = retry_seed(service, key_id := id_of_hash(hash_secret(offered)), arguments)
        made = made_before(service.accounts, seed and secret_from(seed), now=time.time())
        old = service.accounts.key(key_id)
        # A key that was ended for another reason must not fetch the keys that it once made.
        new = made and service.accounts.key(made["id"])
        if old and new and new.meter == old.meter:
            return made
    return None


def _with_query(arguments: Json, operation: Operation) -> Json:
    """Adds the arguments in the URL, each as the type that the operation wants."""
    known = {one.name: one for one in operation.arguments}
    for name, texts in request.args.lists():
        if name not in known or known[name].secret:
            where = "belongs in the body" if name in known else "is unknown"
            raise invalid(shorten(name), f"this argument {where}")
        kind = known[name].schema.get("type")
        if name in arguments or (len(texts) > 1 and kind != "array"):
            raise invalid(name, "this argument is given twice")
        arguments[name] = ",".join(texts).split(",") if kind == "array" else texts[0]
        if kind in ("integer", "boolean", "object"):
            with suppress(orjson.JSONDecodeError):  # the schema will say what is wrong with it
                arguments[name] = orjson.loads(texts[0])
    return arguments


def _streamed(rows: Report) -> Response:
    if request.accept_mimetypes.best == "text/csv":
        pieces: Iterator[bytes] = map(str.encode, rows.as_csv())
        name = f'attachment; filename="usage-{rows.period[0]}-to-{rows.period[1]}.csv"'
        headers = [*PRIVATE, ("Content-Disposition", name)]
        return Response(in_turns(pieces), mimetype="text/csv", headers=headers)
    more = orjson.dumps(rows.notices), orjson.dumps(rows.period)
    pieces = chain([b'{"data":'], json_pieces(rows), [b',"notices":%b,"period":%b}' % more])
    return Response(in_turns(pieces), mimetype="application/json", headers=list(PRIVATE))


def _session(caller: Caller, role: str) -> Json:
    """What the page needs to know to draw its forms."""
    config = caller.config
    return {
        "user": caller.name,
        "key": caller.key and caller.key.id,
        "role": role,
        "tiers": {name: tier.numbers for name, tier in config.tiers.items()},
        "invite_tiers": tiers_of_moderators(config),
        "default_tier": config.default_tier,
        "batches": bool(config.batches),
        "groups": list(config.groups),
        "public_url": config.public_url,
    }
