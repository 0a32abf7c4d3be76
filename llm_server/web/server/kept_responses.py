"""The Responses API's memory: puts kept items into a request, and keeps its reply."""

import logging
from contextlib import suppress
from typing import Any

import orjson

from llm_server.accounts.who import Who
from llm_server.config.settings import Config
from llm_server.policy.changes import Changes
from llm_server.policy.dialects.responses import NOTHING_KEPT, input_items, is_reference
from llm_server.protocol.errors import ApiError, invalid, shorten
from llm_server.protocol.events import Json
from llm_server.protocol.replies.base import ReplyOptions
from llm_server.protocol.words import size_text
from llm_server.store.connection import StoreUnavailableError
from llm_server.store.responses import KeptResponses, Part, ResponseKey

MAX_REFERENCED = 2000  # responses that one request may draw on

_log = logging.getLogger(__name__)


class ResponseMemory:
    """One user's kept responses, for the length of one request."""

    def __init__(self, kept: KeptResponses, who: Who, config: Config) -> None:
        self._kept = kept
        self._who = who
        self._settings = config.responses
        self._most_bytes = config.http.max_body_bytes
        self.bytes_read = 0
        self._outputs: dict[ResponseKey, Json] = {}
        self._used: list[tuple[ResponseKey, Part]] = []
        self._to_keep: tuple[ResponseKey, bytes] | None = None
        self._previous: object = None
        self._store: object = None

    @property
    def _user(self) -> str:
        return self._who.needs_owner()

    def get(self, identifier: str) -> Json:
        response = self._output(identifier) if self._settings.keep_seconds else None
        if not response or response["id"] != identifier:
            cause = (
                self._gone("response", identifier) if self._settings.keep_seconds else NOTHING_KEPT
            )
            raise ApiError(404, "not_found", f"{cause[0].upper()}{cause[1:]}.")
        return response

    def delete(self, identifier: str) -> None:
        self.get(identifier)
        self._kept.renew(self._user, [*self._used, (self._used[0][0], "input")], 0)

    def expand(self, body: Json) -> Json:
        """The request with its earlier turns and referenced items written out in `input`."""
        given = body.get("input")
        if not self._settings.keep_seconds or not isinstance(given, str | list | None):
            return body
        body = dict(body)
        self._previous, self._store = (
            body.pop("previous_response_id", None),
            body.pop("store", None),
        )
        if not isinstance(self._store, bool | None):
            raise invalid("store", "this must be true or false")
        items = [self._resolved(at, item) for at, item in enumerate(input_items(given or []))]
        if self._previous:
            items = self._history(self._previous) + items
        if self._outputs:
            self._kept.renew(self._user, self._used, self._settings.keep_seconds)
            body["input"], self._outputs = items, {}
        return body

    def prepare(self, request_id: str, body: Json, reply: ReplyOptions, changes: Changes) -> None:
        """Encrypts the request's input, ready for `keep` to store when the reply is done.

        Doing this now means that a waiting request holds no parsed copy of its input.
        """
        settings = self._settings
        if self._previous:
            reply.echo["previous_response_id"] = self._previous
        if not settings.keep_seconds or self._store is False:
            return
        if not self._who.owner:
            changes.note("store", "set to false: the front end has named no person")
            return
        key = ResponseKey.new(self._user, request_id)
        sealed = key.seal("input", orjson.dumps(input_items(body["input"])))
        echoed = len(orjson.dumps(reply.echo))  # the reply repeats the tools and instructions
        if len(sealed) + echoed > min(settings.user_bytes, settings.total_bytes) / 2:
            changes.note("store", "set to false: the conversation is too large to keep")
        else:
            self._to_keep, reply.secret = (key, sealed), key.secret

    def keep(self, response: Json) -> None:
        """Stores the finished response, together with its input.

        Call it before the reply's end is sent, since the client's next request may refer to it at
        once.
        """
        if self._to_keep:
            key, given = self._to_keep
            output, kept = key.seal("output", orjson.dumps(response)), False
            with suppress(StoreUnavailableError):
                continued = ResponseKey.of(self._user, self._previous)
                kept = self._kept.keep(key, output, given, self._settings, continued)
            if not kept:
                _log.warning("the response of request %s could not be kept", key.request_id)

    def _history(self, identifier: object) -> list[Json]:
        response, key = self._output(identifier), ResponseKey.of(self._user, identifier)
        given = self._read(key, "input") if key and response else None
        if not response or given is None:
            message = f"{self._gone('response', identifier)} - 'previous_response_id'"
            raise ApiError(400, "previous_response_not_found", message, "previous_response_id")
        return [*given, *response["output"]]

    def _resolved(self, index: int, item: Any) -> Any:
        if not isinstance(item, dict) or not is_reference(item):
            return item
        for kept in (self._output(item.get("id")) or {}).get("output", ()):
            if kept["id"] == item["id"]:
                self._spend(len(orjson.dumps(kept)))  # each time: a reference can be repeated
                return kept
        message = f"{self._gone('item', item.get('id'))} - 'input[{index}]'"
        raise ApiError(404, "not_found", message, f"input[{index}]")

    def _output(self, identifier: object) -> Json | None:
        key = ResponseKey.of(self._user, identifier)
        if key and key not in self._outputs and (found := self._read(key, "output")):
            if len(self._outputs) == MAX_REFERENCED:
                raise invalid("input", f"a request may refer to at most {MAX_REFERENCED} responses")
            self._outputs[key] = found
        return self._outputs.get(key) if key else None

    def _read(self, key: ResponseKey, part: Part) -> Any:
        text = self._kept.read(key, part)
        self._spend(len(text or b""))
        self._used += [(key, part)] if text else []
        return orjson.loads(text) if text else None

    def _spend(self, size: int) -> None:
        self.bytes_read += size
        if self.bytes_read > self._most_bytes:
            message = f"The kept items that this needs are over {size_text(self._most_bytes)}."
            raise ApiError(413, "request_too_large", message)

    def _gone(self, what: str, identifier: object) -> str:
        # The end of the id is a secret. Cut it off, because this message is stored in a receipt.
        shown, seconds = shorten(str(identifier), 26), self._settings.keep_seconds
        if (key := ResponseKey.of(self._user, identifier)) and self._kept.was_evicted(key):
            return f"your {what} '{shown}' was deleted early, since the room for responses was full"
        return f"you have no {what} '{shown}'; one ends {seconds:g} s after its last use"
