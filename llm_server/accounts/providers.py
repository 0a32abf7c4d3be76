"""Speaks to the sign-in providers, through Authlib: OpenID Connect, Discord and GitHub."""

from base64 import urlsafe_b64decode
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import requests
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import BaseApp, FrameworkIntegration, OAuth2Mixin, OpenIDMixin
from authlib.integrations.requests_client import OAuth2Session
from joserfc import jwt
from joserfc.errors import JoseError
from joserfc.jwk import OctKey

from llm_server.config.settings import SignIn
from llm_server.protocol.errors import shorten
from llm_server.protocol.events import Json
from llm_server.protocol.json_body import object_or_none
from llm_server.protocol.words import fault_text

TIMEOUT_SECONDS = 10
MAX_TEAM_PAGES = 20
USER_AGENT = "DiscordBot (llm-server, 1)"  # Discord blocks any other form; the rest do not mind
_GUEST = 1 << 4  # among a Discord member's flags: they were let into one voice channel only


class ProviderError(Exception):
    """The provider gave no usable answer. Its text holds no secret."""


@dataclass(frozen=True)
class Profile:
    """What a provider says of one person."""

    subject: str
    name: str
    groups: list[str] | None  # None if they are outside the guild or organisation
    name_is_verified: bool = False  # it is an address, which the provider has checked
    # Added to the error for a person who is not let in, to suggest another possible cause.
    hint: str = ""


class _Client(OAuth2Mixin[requests.Response], OpenIDMixin, BaseApp[requests.Response]):
    """Authlib's client, without a web framework's session."""

    client_cls = OAuth2Session


@contextmanager
def _as_provider_error() -> Iterator[None]:
    try:
        yield
    except requests.HTTPError as error:
        raise ProviderError(_refusal_in(error.response)) from None
    except (AuthlibBaseError, JoseError) as error:
        raise ProviderError(
            shorten(f"{error.error} {error.description or ''}".strip(), 200)
        ) from None
    except (requests.RequestException, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ProviderError(fault_text(error)) from None


def _refusal_in(answer: requests.Response | None) -> str:
    if answer is None:
        return "no answer"
    if link := answer.headers.get("X-GitHub-SSO", "").partition("url=")[2]:
        return f"sign in to the organisation's single sign-on first, at {shorten(link, 300)}"
    said = object_or_none(answer.text[:10_000]) or {}
    cause = said.get("error_description") or said.get("message") or said.get("error")
    return f"status {answer.status_code}" + (f": {shorten(str(cause), 200)}" if cause else "")


class Provider:
    """One entry of `sign_in:`. A subclass knows one kind."""

    def __init__(self, settings: SignIn, authorize: str = "", token: str = "", **more: Any) -> None:
        self.settings = settings
        self._client = _Client(
            FrameworkIntegration(settings.name),
            client_id=settings.client_id,
            client_secret=settings.client_secret,
            authorize_url=authorize or None,
            access_token_url=token or None,
            client_kwargs={"code_challenge_method": "S256", "default_timeout": TIMEOUT_SECONDS},
            user_agent=USER_AGENT,
            **more,
        )
        if token:
            self._client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"

    @property
    def realm(self) -> str:
        """The namespace in which a subject (the provider's id for a person) is unique.

        It is made from the provider's kind and URL, so renaming the entry in the config keeps it.
        """
        return f"{self.settings.kind} {(self.settings.issuer or self.settings.url).rstrip('/')}"

    def begin(self, redirect_uri: str, offline: bool = True) -> Json:
        """The `url` to send the browser to, with its `state`, `code_verifier` and any `nonce`.

        Without `offline`, no refresh token is asked for.
        """
        with _as_provider_error():
            asked = self._request() | dict(self.settings.params)
            if not offline:
                asked["scope"] = " ".join(
                    one for one in asked["scope"].split() if one != "offline_access"
                )
            return self._client.create_authorization_url(
                redirect_uri, **{name: one for name, one in asked.items() if one}
            )

    def finish(self, redirect_uri: str, code: str, begun: Json) -> tuple[Profile, Json]:
        with _as_provider_error():
            self._request()
            token = self._client.fetch_access_token(
                redirect_uri, code=code, code_verifier=begun["code_verifier"]
            )
            return self._profile(token, begun.get("nonce")), dict(token)

    def refreshed(self, token: Json) -> Json:
        if "refresh_token" not in token:
            return token
        with _as_provider_error():
            self._request()
            kept = {"refresh_token": token["refresh_token"]}
            return kept | self._client.fetch_access_token(grant_type="refresh_token", **kept)

    def profile(self, token: Json) -> Profile:
        with _as_provider_error():
            return self._profile(token, None)

    def _request(self) -> Json:
        raise NotImplementedError

    def _profile(self, token: Json, nonce: str | None) -> Profile:
        raise NotImplementedError

    def _get(self, url: str, token: Json, may_lack: bool = False) -> Any:
        answer = self._client.get(url, token=_bearer(token))
        if may_lack and answer.status_code == 404:
            return None
        answer.raise_for_status()
        return answer.json()


def _bearer(token: Json) -> Json:
    """Returns only the access token, so that Authlib cannot refresh it without our knowledge."""
    return {"access_token": token["access_token"], "token_type": "Bearer"}


def _claims_of(access_token: str) -> Json:
    """Returns the claims in an access token if it is a JWT, and otherwise an empty dict.

    The signature is not checked, since we received the token directly from the provider.
    """
    with suppress(IndexError, ValueError):
        return object_or_none(urlsafe_b64decode(access_token.split(".")[1] + "==").decode()) or {}
    return {}


class _OpenId(Provider):
    """Any OpenID Connect provider."""

    def __init__(self, settings: SignIn) -> None:
        metadata = f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration"
        super().__init__(settings, server_metadata_url=metadata)

    def _request(self) -> Json:
        metadata = self._client.load_server_metadata()
        if "client_secret_basic" not in metadata.get(
            "token_endpoint_auth_methods_supported", ["client_secret_basic"]
        ):
            self._client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
        offered = metadata.get("scopes_supported", ["profile", "email"])
        usual = [one for one in ("profile", "email", "groups", "offline_access") if one in offered]
        scopes = dict.fromkeys(["openid", *usual, *self.settings.scopes])
        asked = {"scope": " ".join(scopes)}
        if "accounts.google.com" in metadata.get("issuer", ""):
            return asked | {"access_type": "offline", "prompt": "consent"}
        # OpenID Connect issues a refresh token only with `prompt=consent`. Entra is the exception:
        # it does not need the prompt, and with it blocks every user who is not allowed to give
        # consent.
        is_entra = "msgraph_host" in metadata
        return asked | (
            {"prompt": "consent"} if "offline_access" in scopes and not is_entra else {}
        )

    def _signed_claims(self, token: Json, nonce: str | None) -> Json:
        metadata, client_id = self._client.load_server_metadata(), self.settings.client_id
        if "id_token" not in token or metadata.get("id_token_signing_alg_values_supported") != [
            "HS256"
        ]:
            audience: Any = {"aud": {"essential": True, "values": [client_id]}}
            return dict(self._client.parse_id_token(token, nonce, audience) or {})
        # Authentik signs with the client's secret, unless it was given a key.
        claims = jwt.decode(
            token["id_token"], OctKey.import_key(self.settings.client_secret), ["HS256"]
        ).claims
        wanted = {"iss": metadata["issuer"], "aud": client_id} | ({"nonce": nonce} if nonce else {})
        rules: Any = {name: {"essential": True, "value": value} for name, value in wanted.items()}
        jwt.JWTClaimsRegistry(leeway=120, exp={"essential": True}, **rules).validate(claims)
        return dict(claims)

    def _groups_in(self, claims: Json) -> Any:
        claim = self.settings.groups_claim
        groups: Any = claims
        for key in [claim] if claim in claims else claim.split("."):
            groups = groups.get(key) if isinstance(groups, dict) else None
        return groups

    def _profile(self, token: Json, nonce: str | None) -> Profile:
        signed = self._signed_claims(token, nonce)
        if nonce and not signed:
            raise ProviderError("it sent no ID token")
        claims = dict(signed)
        if "userinfo_endpoint" in self._client.load_server_metadata():
            claims |= self._client.userinfo(token=_bearer(token))
        if claims["sub"] != signed.get("sub", claims["sub"]):
            raise ProviderError("its ID token and its user info are about different people")
        if (groups := self._groups_in(claims)) is None:
            groups = self._groups_in(_claims_of(token["access_token"]))  # Keycloak has roles there
        too_many = (
            self.settings.groups_claim in claims.get("_claim_names", ()) or "hasgroups" in claims
        )
        if groups is None and too_many and self.settings.tiers.keys() - {"*"}:
            raise ProviderError(
                "it left out the groups, as they are too many; the operator should use app roles"
            )
        if groups is None and not signed:
            raise ProviderError("it sent neither an ID token nor groups")
        names = [groups] if isinstance(groups, str) else [str(one) for one in groups or ()]
        hint = f" It sent no `{self.settings.groups_claim}` at all; tell the operator." * (
            groups is None
        )
        if claims.get("email") and claims.get("email_verified") in (True, "true"):
            return Profile(str(claims["sub"]), str(claims["email"]), names, True, hint)
        name = claims.get("preferred_username") or claims.get("name") or claims.get("email")
        return Profile(str(claims["sub"]), str(name or "member"), names, False, hint)


class _Discord(Provider):
    """The members of one Discord server. Their groups are their roles' ids."""

    def __init__(self, settings: SignIn) -> None:
        base = settings.url.rstrip("/") or "https://discord.com"
        self._api = f"{base}/api/v10"
        super().__init__(settings, f"{base}/oauth2/authorize", f"{base}/api/oauth2/token")

    def _request(self) -> Json:
        return {"scope": "identify guilds.members.read"}

    def _profile(self, token: Json, nonce: str | None) -> Profile:
        user = self._get(f"{self._api}/users/@me", token)
        url = f"{self._api}/users/@me/guilds/{self.settings.guild}/member"
        member = self._get(url, token, may_lack=True)
        # One who is pending has yet to accept the server's rules.
        inside = member and not member.get("pending") and not member.get("flags", 0) & _GUEST
        return Profile(str(user["id"]), user["username"], list(member["roles"]) if inside else None)


class _GitHub(Provider):
    """The members of one GitHub organisation. Their groups are their teams' slugs."""

    def __init__(self, settings: SignIn) -> None:
        own = settings.url.rstrip("/")
        self._api = f"{own}/api/v3" if own else "https://api.github.com"
        login = f"{own or 'https://github.com'}/login/oauth"
        super().__init__(settings, f"{login}/authorize", f"{login}/access_token")

    def _request(self) -> Json:
        return {"scope": "read:org"}

    def _profile(self, token: Json, nonce: str | None) -> Profile:
        user, org = self._get(f"{self._api}/user", token), self.settings.org
        membership = self._get(f"{self._api}/user/memberships/orgs/{org}", token, may_lack=True)
        if not membership or membership["state"] != "active":
            hint = " If the organisation has single sign-on, pass that first, and then try again."
            return Profile(str(user["id"]), user["login"], None, hint=hint)
        teams = []
        for page in range(1, MAX_TEAM_PAGES + 1):
            teams += (found := self._get(f"{self._api}/user/teams?per_page=100&page={page}", token))
            if len(found) < 100:
                break
        # Anyone can make a team of the same name in an organisation of their own.
        own = [one["slug"] for one in teams if one["organization"]["login"].lower() == org.lower()]
        return Profile(str(user["id"]), user["login"], own)


def provider_for(settings: SignIn) -> Provider:
    return {"oidc": _OpenId, "discord": _Discord, "github": _GitHub}[settings.kind](settings)
