"""Turns a request's key into a caller with limits."""

import math
import time
from contextlib import suppress
from wsgiref.types import WSGIEnvironment

from llm_server.accounts.callers import Caller, Callers
from llm_server.accounts.keys import KEY_PREFIX
from llm_server.accounts.naming import person_named
from llm_server.accounts.standing import is_usable
from llm_server.accounts.who import Who
from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Json
from llm_server.runtime.process import Process
from llm_server.store.accounts import Accounts, has_passed, hash_secret
from llm_server.web.server.addresses import client_address, subscriber

MAX_CACHED = 20_000


class Authenticator:
    """Finds the caller from a request's key, and limits failed attempts."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._accounts = Accounts(process.store)
        self._callers = Callers(process.store)
        self._cache: dict[str, Caller] = {}
        # Cached callers for people behind front ends, each with the version of the front end's
        # account. Changing a person's account also changes that version, which invalidates the
        # entry.
        self._people: dict[str, tuple[str | None, Caller]] = {}

    def identify(self, environ: WSGIEnvironment, cached: bool = False) -> Caller:
        """A `cached` caller may be out of date; the queue's scripts check its version."""
        config = self._process.config
        offered = offered_keys(environ)
        cause = None
        for secret in offered:
            digest = hash_secret(secret)
            caller = self._cache.get(digest) if cached else None
            if caller is None or caller.config is not config or caller.good_until <= time.time():
                self._cache.pop(digest, None)
                caller = self._callers.with_key(digest, config)
            if caller is None or caller.key is None:
                cause = cause or ("is not valid" if secret.startswith(KEY_PREFIX) else None)
            elif caller.key.session and not is_usable(caller.key, now=time.time()):
                cause = "stood for a sign-in, which has ended"
            elif caller.key.revoked:
                cause = "was revoked"
            elif has_passed(caller.key.expires, time.time()):
                cause = "has expired"
            else:
                if len(self._cache) >= MAX_CACHED:
                    self._cache.clear()
                self._cache[digest] = caller
                return caller
            self._cache.pop(digest, None)
        address = subscriber(client_address(environ, config.trusted_networks))
        if config.anonymous_tier and not cause:
            return self._callers.anonymous(address, config.anonymous_tier, config)
        self.limit_attempts("failed sign-ins", address, config.http.failed_sign_ins_per_minute, 60)
        message = f"This API key {cause or 'is not valid'}."
        if not offered:
            message = "No API key was sent. Send it as `Authorization: Bearer KEY`."
        raise ApiError(401, "invalid_api_key", message)

    def forget(self, caller: Caller) -> None:
        if caller.key:
            self._cache.pop(caller.key.hash, None)

    def who_by_headers(self, caller: Caller, environ: WSGIEnvironment) -> Who:
        """As far as is known before the body is read, and without the store. It owns nothing."""
        if caller.who.actor:
            return caller.who
        with suppress(ApiError):  # `as_person` will say what is wrong
            if named := person_named(environ, {}):
                return Who.behind(caller.who.payer, named.name)
        return caller.who

    def as_person(self, caller: Caller, environ: WSGIEnvironment, body: Json) -> Caller:
        """The caller, narrowed to the person that it names if its key is a front end."""
        if not caller.key or not caller.key.people_tier:
            return caller
        named = person_named(environ, body)
        index = f"{caller.key.hash} {named.name if named else ''}"
        version, found = self._people.get(index, (None, None))
        is_old = not found or found.config is not caller.config or found.good_until <= time.time()
        if not found or is_old or version != caller.version:
            if len(self._people) >= MAX_CACHED:
                self._people.clear()
            found = self._callers.as_person(caller, named)
            self._people[index] = caller.version, found
        return found

    def limit_attempts(self, kind: str, address: str, limit: int, seconds: int) -> None:
        if wait := self._accounts.count_attempt(kind, address, limit, seconds):
            message = f"Too many {kind} from you. Try again in {math.ceil(wait)} s."
            raise ApiError(429, "rate_limit_exceeded", message, retry_after=wait)


def offered_keys(environ: WSGIEnvironment) -> list[str]:
    scheme, _, token = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    bearer = token if scheme.lower() == "bearer" else ""
    keys = (bearer, environ.get("HTTP_X_API_KEY", ""), environ.get("HTTP_API_KEY", ""))
    # WSGI hands over a header's bytes as Latin-1.
    return [
        key.encode("latin-1").strip().decode("utf-8", "surrogateescape")
        for key in dict.fromkeys(keys)
        if key
    ]
