"""The routes of signing in at a provider.

Between its start and its callback, all that we know is in a signed cookie, so a stranger's attempts
store nothing. The page then collects its session from a second cookie: no URL ever holds it.
"""

import hmac
import logging
import time

from flask import Blueprint, Response, request
from itsdangerous import BadData, URLSafeTimedSerializer

from llm_server.accounts.keys import is_usable
from llm_server.accounts.own_keys import may_manage
from llm_server.accounts.providers import Provider, ProviderError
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

    def begin(name: str, key_id: str | None) -> tuple[str, Json]:
        provider, callback = provider_named(name)
        try:
            begun = provider.begin(callback)
        except ProviderError as error:
            raise _failed(provider, error) from None
        return begun.pop("url"), begun | {"provider": name, "link": key_id}

    def to_page(outcome: Json) -> Response:
        response = Response(status=303, headers=[("Location", "/member"), *PRIVATE])
        return with_cookie(with_cookie(response, _BEGUN, None), _OUTCOME, outcome)

    @routes.get("/sign-in/<name>")
    def start(name: str) -> Response:
        try:
            url, begun = begin(name, None)
        except ApiError as error:
            return to_page({"problem": error.message})
        return with_cookie(
            Response(status=303, headers=[("Location", url), *PRIVATE]), _BEGUN, begun
        )

    @routes.post("/api/link/<name>")
    def link(name: str) -> Response:
        key = service.caller(request.environ).key
        if not key or not may_manage(key):
            raise ApiError(
                403, "not_allowed", "A key with limits of its own cannot link a sign-in."
            )
        url, begun = begin(name, key.id)
        return with_cookie(json_response({"url": url}, headers=PRIVATE), _BEGUN, begun)

    @routes.get("/callback/<name>")
    def callback(name: str) -> Response:
        try:
            return to_page({"key": finish(name, read_cookie(_BEGUN))})
        except ApiError as error:
            return to_page({"problem": error.message})

    def finish(name: str, begun: Json) -> str:
        state = request.args.get("state", "").encode(errors="replace")
        if begun.get("provider") != name or not hmac.compare_digest(state, begun["state"].encode()):
            raise ApiError(
                400, None, "This sign-in was not started here, or took too long. Try again."
            )
        provider, callback_url = provider_named(name)
        if not (code := request.args.get("code")):
            cause = shorten(request.args.get("error", "no code"), 60)
            raise ApiError(403, None, f"{provider.settings.title} did not sign you in: {cause}.")
        key = service.accounts.key(begun["link"]) if begun["link"] else None
        if begun["link"] and not (key and is_usable(key, now=time.time())):
            raise ApiError(401, "invalid_api_key", "The key that you were linking has ended.")
        try:
            profile, token = provider.finish(callback_url, code, begun)
        except ProviderError as error:
            raise _failed(provider, error) from None
        return service.identities().sign_in(provider, profile, token, key.user if key else None)

    @routes.post("/api/session")
    def collect() -> Response:
        return with_cookie(json_response(read_cookie(_OUTCOME), headers=PRIVATE), _OUTCOME, None)

    @routes.post("/api/sign-out")
    def sign_out() -> Response:
        if key := service.caller(request.environ).key:
            service.identities().sign_out(key)
        return json_response({}, headers=PRIVATE)

    return routes


def _failed(provider: Provider, error: ProviderError) -> ApiError:
    _log.warning("a sign-in at %s failed: %s", provider.settings.name, error)
    return ApiError(
        502, "sign_in_failed", f"{provider.settings.title} gave no usable answer ({error})."
    )
