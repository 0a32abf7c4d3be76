"""The record of what policy did to a request."""

from collections.abc import Mapping
from urllib.parse import quote

from llm_server.protocol.errors import ApiError, invalid, shorten

MAX_LISTED = 64


def strict_refusal(field: str, what: str) -> ApiError:
    return invalid(field, f"X-Strict is set, and this field would be {what}")


class Changes:
    """The fields of one request that were changed or dropped, and how."""

    def __init__(self, strict: bool = False, names: Mapping[str, str] | None = None) -> None:
        self.strict = strict
        self.names = names or {}  # our name for a field -> the client's
        self.fields: dict[str, str] = {}

    def change(self, field: str, what: str) -> None:
        """Records a change that may alter the answer. With X-Strict, raises a refusal instead."""
        if self.strict:
            raise self.refusal(field, what)
        self.note(field, what)

    def note(self, field: str, what: str) -> None:
        """Records a change that cannot alter the answer, and so is allowed even with X-Strict."""
        if len(self.fields) < MAX_LISTED:
            self.fields[self._shown(field)] = what

    def refusal(self, field: str, what: str) -> ApiError:
        return strict_refusal(self._shown(field), what)

    def header(self) -> str:
        # Bounded, since nginx fails a reply whose headers pass its 4 KB buffer.
        listed = ", ".join(quote(field, safe="[]") for field in self.fields)
        return listed if len(listed) <= 1500 else listed[:1500].rpartition(", ")[0] + ", ..."

    def _shown(self, field: str) -> str:
        return shorten(self.names.get(field, field), 60)
