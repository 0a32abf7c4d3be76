"""Which host serves files and batches: the one whose folder has the files.

Until there is a file, it is the first host that has started with `batches:`. From then on it is
that folder, also while its host is down, until the operator runs `batches move-here`.
"""

import socket

from llm_server.batches.folder import BatchFolder
from llm_server.protocol.events import Json
from llm_server.store.batches import BatchBooks
from llm_server.store.core import Store


class Keeper:
    """This host's claim."""

    def __init__(self, store: Store, data_dir: str) -> None:
        self._books = BatchBooks(store)
        self._folder = BatchFolder(data_dir)
        self._name = f"{socket.gethostname()}:{data_dir}"

    def other_host(self) -> str | None:
        """The host that serves them, unless that is this one. It writes nothing to Redis."""
        if keeper := self._books.keeper():
            is_here = self._folder.root.exists() and keeper[0] == self._folder.own_id()
            return None if is_here else keeper[1]
        host = self._books.host()
        return None if host == self._name else host

    def claim(self) -> bool:
        """Whether this host may run batches now. Of two copies of the folder, only one may."""
        if not (keeper := self._books.keeper()) and self._folder.owners():
            self._books.note_keeper(self._folder.own_id(), self._name)
            return not self.other_host() and bool(self._books.claim_host(self._name, replace=True))
        if self.other_host() or self._books.claim_host(self._name) != self._name:
            return False
        if keeper and keeper[1] != self._name:
            self._books.note_keeper(keeper[0], self._name, replace=True)
        return True

    def move_here(self) -> Json:
        before = self.other_host()
        self._books.note_keeper(self._folder.own_id(), self._name, replace=True)
        self._books.claim_host(self._name, replace=True)
        notice = before and f"Files that were not copied from {before} are out of members' reach."
        return {"host": self._name} | ({"notice": notice} if notice else {})
