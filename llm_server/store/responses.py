"""Responses that are kept for `previous_response_id` and item references.

A kept response's ids end in a random secret, which is its encryption key. Only the client gets it:
it is in no receipt, log or Redis key, so Redis and its files alone reveal nothing.
"""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from hashlib import sha256
from typing import Literal

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from llm_server.config.settings import ResponsesSettings
from llm_server.store.core import Store

Part = Literal["input", "output"]

_ID = re.compile(r"[a-z]+_([0-9a-f]{24})([0-9a-f]{32})[0-9a-f]*")  # an item's ends in its position
_NONCE_BYTES = 12


@dataclass(frozen=True)
class ResponseKey:
    """What finds and opens one user's response."""

    user: str
    request_id: str
    secret: str

    @classmethod
    def new(cls, user: str, request_id: str) -> "ResponseKey":
        return cls(user, request_id, os.urandom(16).hex())

    @classmethod
    def of(cls, user: str, identifier: object) -> "ResponseKey | None":
        """From the id of a response, or of one of its items."""
        found = _ID.fullmatch(identifier) if isinstance(identifier, str) else None
        return cls(user, found[1], found[2]) if found else None

    def seal(self, part: Part, text: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher().encrypt(nonce, zstandard.compress(text), part.encode())

    def unseal(self, part: Part, sealed: bytes) -> bytes | None:
        nonce, rest = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
        try:
            return zstandard.decompress(self._cipher().decrypt(nonce, rest, part.encode()))
        except InvalidTag:
            return None

    def _cipher(self) -> AESGCM:
        return AESGCM(sha256(f"{self.user} {self.request_id} {self.secret}".encode()).digest())


class KeptResponses:
    """Stores and reads sealed responses."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def keep(
        self,
        key: ResponseKey,
        output: bytes,
        given: bytes,
        limits: ResponsesSettings,
        continued: ResponseKey | None = None,
    ) -> bool:
        """Stores a response's sealed output and input (`given`). False if they are too large."""
        arguments = {
            "user": key.user,
            "id": key.request_id,
            "milliseconds": round(limits.keep_seconds * 1000),
            "user_bytes": limits.user_bytes,
            "total_bytes": limits.total_bytes,
        }
        arguments |= {"continued": continued.request_id} if continued else {}
        return not self._store.run("keep_response", arguments, output, given)

    def was_evicted(self, key: ResponseKey) -> bool:
        evicted = f"{self._store.prefix}responses_evicted:{key.user}"
        return bool(self._store.call("ZSCORE", evicted, key.request_id))

    def read(self, key: ResponseKey, part: Part) -> bytes | None:
        sealed = self._store.call(
            "GET", f"{self._store.prefix}response:{key.user}:{key.request_id}:{part}"
        )
        return key.unseal(part, sealed) if sealed else None

    def renew(self, user: str, parts: Collection[tuple[ResponseKey, Part]], seconds: float) -> None:
        """Keeps these parts for `seconds` from now. With 0 seconds, it deletes them."""
        ids = [f"{key.request_id}:{part}" for key, part in parts]
        arguments = {"user": user, "ids": ids, "milliseconds": round(seconds * 1000)}
        self._store.run("renew_responses", arguments)
