"""The tokens with which we ask a provider again whether a member still belongs."""

import time
from hashlib import sha256
from os import urandom

import orjson
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from llm_server.protocol.events import Json
from llm_server.store.core import Store

CLAIM_SECONDS = 60


class SignInTokens:
    """Each member's token from their sign-in provider, and when to check the member again.

    Tokens are encrypted with the provider's client secret, which is in the config and not in Redis.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tokens, self._due = f"{store.prefix}sign_in_tokens", f"{store.prefix}rechecks"

    def keep(self, user: str, token: Json, client_secret: str) -> None:
        nonce = urandom(12)
        sealed = _cipher(client_secret).encrypt(nonce, orjson.dumps(token), user.encode())
        self._store.call("HSET", self._tokens, user, nonce + sealed)

    def read(self, user: str, client_secret: str) -> Json | None:
        if not (stored := self._store.call("HGET", self._tokens, user)):
            return None
        try:
            plain = _cipher(client_secret).decrypt(stored[:12], stored[12:], user.encode())
        except InvalidTag:  # the secret was changed
            return None
        token: Json = orjson.loads(plain)
        return token

    def forget(self, user: str) -> None:
        self._store.call("HDEL", self._tokens, user)
        self._store.call("ZREM", self._due, user)

    def recheck_in(self, user: str, seconds: float) -> None:
        self._store.call("ZADD", self._due, time.time() + seconds, user)
        self._store.call("DEL", f"{self._store.prefix}recheck:{user}")

    def claim_due(self) -> str | None:
        """Claims one user whose recheck is due and returns their id, or None if there is none.

        Only one process gets each user, because a provider revokes a refresh token that is used
        twice.
        """
        for found in self._store.call("ZRANGEBYSCORE", self._due, 0, time.time(), "LIMIT", 0, 20):
            user = found.decode()
            claim = f"{self._store.prefix}recheck:{user}"
            if self._store.call("SET", claim, 1, "NX", "EX", CLAIM_SECONDS):
                return str(user)
        return None


def _cipher(client_secret: str) -> AESGCM:
    return AESGCM(sha256(f"sign-in tokens {client_secret}".encode()).digest())
