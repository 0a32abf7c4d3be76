"""The audit trail: who changed what, and when."""

import re
import time
from collections import defaultdict
from collections.abc import Mapping

from llm_server.accounts.users import ids_matching
from llm_server.accounts.values import Clock, Rows, time_text
from llm_server.config.text import for_search
from llm_server.protocol.events import Json
from llm_server.store.accounts import Accounts
from llm_server.store.ledger import Ledger

SEARCHED_ENTRIES = 100_000  # the latest
_PAGE = 200

# What is recorded although it is no admin operation.
OTHER_SENTENCES = {
    "sign_in/join": "joined as {user}, through {provider}",
    "sign_in/link": "linked {user} to an account at {provider}",
    "sign_in/move": "took their sign-in over from a second account",
    "sign_in/tier": "moved {user} to the tier {tier}, by their groups",
    "sign_in/left": "ended the access of {user}, who is no longer in the group",
    "sign_in/back": "let {user} in again, who is back in the group",
    "restore": "restored a backup of {users} users",
}


class AuditTrail:
    """Writes and lists its entries. `sentences` says each action in words."""

    def __init__(
        self,
        ledger: Ledger,
        accounts: Accounts,
        sentences: Mapping[str, str],
        clock: Clock = time.time,
    ) -> None:
        self._accounts = accounts
        self._ledger = ledger
        self._sentences = sentences
        self._clock = clock

    def record(self, action: str, details: Json, actor: str) -> None:
        now = time_text(self._clock())
        self._ledger.add_audit({"time": now, "by": actor, "action": action, "details": details})

    def listing(self, limit: int = 100, offset: int = 0, search: str = "") -> list[Json]:
        if not (search := for_search(search.strip())):
            return Rows(self._read(limit, offset), self._ledger.audit_size())
        starts = range(0, min(self._ledger.audit_size(), SEARCHED_ENTRIES), _PAGE)
        entries = (entry for start in starts for entry in self._read(_PAGE, start))
        wanted = self._with_other_names(search)
        found = [one for one in entries if wanted.search(for_search(f"{one['by']}\n{one['text']}"))]
        return Rows(found[offset : offset + limit], len(found))

    def _with_other_names(self, search: str) -> re.Pattern[str]:
        """Entries have the name that a member had at the time."""
        renamed = [one for one in self._accounts.users() if len(one.all_names) > 1]
        matching = ids_matching(renamed, search)
        names = [name for one in renamed if one.id in matching for name in one.all_names]
        whole_names = (rf"(?<!\w){re.escape(for_search(name))}(?!\w)" for name in names)
        return re.compile("|".join([re.escape(search), *whole_names]))

    def _read(self, limit: int, offset: int) -> list[Json]:
        return [
            one | {"text": in_words(one, self._sentences)}
            for one in self._ledger.audit(limit, offset)
        ]


def in_words(entry: Json, sentences: Mapping[str, str]) -> str:
    details, sentence = entry["details"], sentences.get(entry["action"], str(entry["action"]))
    if entry["action"] == "users/group" and "group" not in details:
        sentence = "took {user} out of their group"
    rest = [
        _said(name, value)
        for name, value in details.items()
        if f"{{{name}}}" not in sentence
        and name not in ("id", "only")
        and value not in (False, "", [])
    ]
    main = sentence.format_map(defaultdict(lambda: "?", details))
    return f"{main} ({'; '.join(rest)})" if rest else main


def _said(name: str, value: object) -> str:
    name = name.replace("_", " ")
    if isinstance(value, dict):
        return ", ".join(_said(*pair) for pair in value.items())
    if isinstance(value, list):
        more = f", and {len(value) - 5} more" if len(value) > 5 else ""
        return f"{name}: {', '.join(map(str, value[:5]))}{more}"
    if value is True:
        return name
    return f"{name}: {value:,}" if isinstance(value, int) else f"{name}: {value or 'none'}"
