"""Makes the tool calls of one choice well-formed, however an engine cuts and labels them."""

import secrets
from dataclasses import dataclass, field

import orjson

from llm_server.protocol.events import Json, tool_name
from llm_server.protocol.json_body import object_or_none

MAX_CALL_ID = 256


@dataclass(slots=True, eq=False)
class _Call:
    """One call as the engine has given it so far."""

    id: object
    name: str = ""
    arguments: str = ""  # those that have not been passed on
    index: int | None = None  # ours; set once the call has been announced
    pieces: list[str] = field(default_factory=list)  # all of its arguments


class ToolCalls:
    """Assembles one choice's tool calls from the pieces that the engine sends.

    Each call is announced once, with its id and its whole name, when its arguments begin.
    """

    def __init__(self) -> None:
        self._by_engine_index: dict[object, _Call] = {}
        self._unannounced: list[_Call] = []
        self._ids: set[str] = set()

    def read(self, pieces: list[Json], whole: bool) -> list[Json]:
        """In a `whole` reply, each piece is a call of its own."""
        out = []
        for position, piece in enumerate(pieces):
            function = piece.get("function") or {}
            name, arguments = function.get("name") or "", function.get("arguments") or ""
            arguments = (
                arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
            )
            key = position if whole else piece.get("index", position)
            call = self._by_engine_index.get(key)
            if call is None or _begins_another(call, piece.get("id"), name, arguments):
                call = self._by_engine_index[key] = _Call(piece.get("id"))
                self._unannounced.append(call)
            call.pieces += [arguments] if arguments else []
            if call.index is not None:
                out += [{"index": call.index, "arguments": arguments}] if arguments else []
                continue
            call.id = call.id or piece.get("id")
            call.name += "" if name == call.name else name  # some engines repeat it in each chunk
            call.arguments += arguments
            if call.name and call.arguments:
                out += self._announce(named_only=True)
        return out

    def finish(self) -> list[Json]:
        return self._announce(named_only=False)

    def _announce(self, named_only: bool) -> list[Json]:
        out = []
        for call in [call for call in self._unannounced if call.name or not named_only]:
            self._unannounced.remove(call)
            usable = isinstance(call.id, str) and 0 < len(call.id) <= MAX_CALL_ID
            own = (
                str(call.id)
                if usable and call.id not in self._ids
                else f"call_{secrets.token_hex(12)}"
            )
            call.index = len(self._ids)
            self._ids.add(own)
            out.append(
                {
                    "index": call.index,
                    "id": own,
                    "name": tool_name(call.name),
                    "arguments": call.arguments,
                }
            )
        return out


def _begins_another(call: _Call, given_id: object, name: str, arguments: str) -> bool:
    """Whether this piece starts a new tool call rather than continuing `call`.

    A new id alone is not enough, because some engines make a new id for each chunk.
    """
    new_id = bool(given_id and call.id and given_id != call.id)
    if name and call.name and name != call.name and (new_id or call.index is not None):
        return True
    opens = arguments.lstrip().startswith("{") or (bool(name) and new_id)
    closed = bool(call.pieces) and call.pieces[-1].rstrip().endswith("}")
    return opens and closed and object_or_none("".join(call.pieces)) is not None
