"""The tools that are on offer at the end of a conversation that adds and withdraws some.

A chat template shows one list, at the prompt's start, so each change to it costs the engine's cache
of the conversation. Nothing else may change it: tools keep the order in which they were loaded.
"""

from llm_server.policy.tools import MAX_TOOLS
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json


class ToolList:
    """Functions by name. A *deferred* one is known, but not offered until something loads it."""

    def __init__(self) -> None:
        self._known: dict[str, Json] = {}
        self._offered: dict[str, None] = {}
        self._ever_offered: set[str] = set()

    def declare(self, function: Json, is_deferred: bool = False) -> None:
        self._known[function["name"]] = function
        if len(self._known) > MAX_TOOLS:
            raise invalid("tools", f"a request may hold at most {MAX_TOOLS:,} tools")
        if not is_deferred:
            self.load(function["name"])

    def load(self, name: str) -> None:
        if name in self._known:
            self._offered[name] = None
            self._ever_offered.add(name)

    def note_call(self, name: str) -> None:
        """A deferred tool that was called, as after a forced choice, was on offer and stays so."""
        if name not in self._ever_offered:
            self.load(name)

    def withdraw(self, name: str) -> None:
        self._offered.pop(name, None)

    def withdraw_all(self) -> None:
        self._offered.clear()

    def for_chat(self) -> list[Json]:
        return [{"function": self._known[name]} for name in self._offered]
