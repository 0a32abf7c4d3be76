"""The routes of signing in at a provider.

Between its start and its callback, all that we know is in a signed cookie, so a stranger's attempts
store nothing. The page then collects its session from a second cookie: no URL ever holds it.
"""

import hmac
import logging
import time
from urllib.parse import urlsplit

from flask import Blueprint, Response, request
from itsdangerous import BadData, URLSafeTimedSerializer

from llm_server.accounts.identities import UnconfirmedError
from llm_server.accounts.leaks import maker_id
from llm_server.accounts.own_keys import check_may_link
from llm_server.accounts.providers import Provider, ProviderError
from llm_server.accounts.standing import is_usable
from llm_server.protocol.errors import ApiError, shorten
from llm_server.protocol.events import Json
from llm_server.web.server.responses import PRIVATE, json_response
from llm_server.web.server.service import Service
from llm_server.web.site.pages import site_url

ATTEMPT_SECONDS = 600
ATTEMPTS_PER_MINUTE = 300  # for one address, behind which a whole class may sit

_BEGUN, _OUTCOME = "llm_sign_in", "llm_signed_in"
_log = logging.getLogger(__name__)


def sign_in_routes(service: Service) -> Blueprint:
    routes = Blueprint("sign_in", __name__, url_prefix="/member")

    def signer(cookie: str) -> URLSafeTimedSerializer:
        return URLSafeTimedSerializer(service.secret_for("cookies"), salt=cookie)

    def with_cookie(response: Response, cookie: str, value: Json | None) -> Response:
        response.set_cookie(
            cookie,
            signer(cookie).dumps(value) if value else "",
            max_age=ATTEMPT_SECONDS if value else 0,
            path="/member",
            secure=site_url(service).startswith("https:"),
            httponly=True,
            samesite="Lax",
        )
        return response

    def read_cookie(cookie: str) -> Json:
        try:
            return dict(signer(cookie).loads(request.cookies.get(cookie, ""), ATTEMPT_SECONDS))
        except BadData:
            return {}

    def provider_named(name: str) -> tuple[Provider, str]:
        address = service.address_of(request.environ)
        service.authenticator.limit_attempts("sign-ins", address, ATTEMPTS_PER_MINUTE, 60)
        return service.provider(name), f"{site_url(service)}/member/callback/{name}"

    def begin(
        name: str, key_id: str | None, confirmed: bool, offline: bool = True
    ) -> tuple[str, Json]:
        provider, callback = provider_named(name)
        try:
            begun = provider.begin(callback, offline)
        except ProviderError as error:
            raise _failed(provider, error) from None
        wishes = {"link": key_id, "offline": offline, "confirmed": confirmed}
        return begun.pop("url"), begun | {"provider": name, **wishes}

    def to_provider(url: str, begun: Json) -> Response:
        return with_cookie(
            Response(status=303, headers=[("Location", url), *PRIVATE]), _BEGUN, begun
        )

    def to_page(outcome: Json) -> Response:
        response = Response(status=303, headers=[("Location", "/member"), *PRIVATE])
        return with_cookie(with_cookie(response, _BEGUN, None), _OUTCOME, outcome)

    @routes.get("/sign-in/<name>")
    def start(name: str) -> Response:
        try:
            url, begun = begin(name, None, "confirmed" in request.args)
        except ApiError as error:
            return to_page({"problem": error.message})
        return to_provider(url, begun)

    @routes.post("/api/link/<name>")
    def link(name: str) -> Response:
        caller = service.caller(request.environ)
        if not (key := caller.key):
            raise ApiError(401, "invalid_api_key", "Send the key that you want to link.")
        check_may_link(key, caller.account, caller.config)
        site, origin = urlsplit(caller.config.public_url or ""), urlsplit(request.origin or "")
        if site.hostname and origin.hostname not in (None, site.hostname):
            # The provider sends them back to that address, where this page's cookie is not seen.
            cause = f"A sign-in can be linked only at {caller.config.public_url}/member."
            raise ApiError(400, None, f"{cause} Open that page, and sign in there with this key.")
        url, begun = begin(name, key.id, "confirmed" in request.args)
        return with_cookie(json_response({"url": url}, headers=PRIVATE), _BEGUN, begun)

    @routes.get("/callback/<name>")
    def callback(name: str) -> Response:
        begun = read_cookie(_BEGUN)
        try:
            check_state(name, begun)
            if request.args.get("error") == "invalid_scope" and begun.get("offline"):
                # Authelia advertises `offline_access`, but refuses it to most clients. Try again
                # without it.
                return to_provider(*begin(name, begun["link"], begun["confirmed"], offline=False))
            return to_page({"key": finish(name, begun)})
        except UnconfirmedError as question:
            again = {"provider": name, "is_link": bool(begun["link"])}
            return to_page({"question": question.message, "verb": question.verb, **again})
        except ApiError as error:
            return to_page({"problem": error.message})

    def check_state(name: str, begun: Json) -> None:
        state = request.args.get("state", "").encode(errors="replace")
        if begun.get("provider") != name or not hmac.compare_digest(state, begun["state"].encode()):
            raise ApiError(
                400, None, "This sign-in was not started here, or took too long. Try again."
            )

    def finish(name: str, begun: Json) -> str:
        provider, callback_url = provider_named(name)
        if not (code := request.args.get("code")):
            said = (request.args.get(part) for part in ("error", "error_description"))
            cause = shorten(": ".join(filter(None, said)) or "no code", 300).rstrip(".")
            raise ApiError(403, None, f"{provider.settings.title} did not sign you in: {cause}.")
        key = service.accounts.key(begun["link"]) if begun["link"] else None
        if begun["link"] and not (key and is_usable(key, now=time.time())):
            raise ApiError(401, "invalid_api_key", "The key that you were linking has ended.")
        try:
            profile, token = provider.finish(callback_url, code, begun)
        except ProviderError as error:
            raise _failed(provider, error) from None
        link_to, linked_by = (key.user, maker_id(key)) if key else (None, None)
        wishes = link_to, linked_by, bool(begun.get("confirmed"))
        return service.identities().sign_in(provider, profile, token, *wishes)

    @routes.post("/api/session")
    def collect() -> Response:
        response = with_cookie(
            json_response(read_cookie(_OUTCOME), headers=PRIVATE), _OUTCOME, None
        )
        # The page calls this whenever it loads, which it also does after a sign-out. Drop any
        # unfinished link here too, in case the sign-out request never reached us.
        return with_cookie(response, _BEGUN, None) if read_cookie(_BEGUN).get("link") else response

    @routes.post("/api/sign-out")
    def sign_out() -> Response:
        if key := service.caller(request.environ).key:
            service.identities().sign_out(key)
        # Else whoever sits there next could finish a link that was begun.
        return with_cookie(json_response({}, headers=PRIVATE), _BEGUN, None)

    return routes


def _failed(provider: Provider, error: ProviderError) -> ApiError:
    _log.warning("a sign-in at %s failed: %s", provider.settings.name, error)
    return ApiError(
        502, "sign_in_failed", f"{provider.settings.title} gave no usable answer ({error})."
    )
