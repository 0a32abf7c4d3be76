"""The little that Redis knows of batches. Their files and journals are on disk."""

from llm_server.store.core import Store

HOST_SECONDS = 30


class BatchBooks:
    """Which lines have been paid for, and which host serves batches."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._host_key = f"{store.prefix}batches:host"
        self._folder_key = f"{store.prefix}batches:folder"

    def unpaid(self, batch: str, lines: list[int]) -> list[int]:
        bits = self._store.call("GET", f"{self._store.prefix}batch_paid:{batch}") or b""
        bits = bits.ljust(max(lines, default=0) // 8 + 1, b"\0")
        return [line for line in lines if not bits[line // 8] & (128 >> line % 8)]

    def paid_rows(self) -> dict[str, str]:
        """For each unfinished batch, a bit for each row, in hexadecimal."""
        store, found = self._store, {}
        for name in sorted(store.keys_starting("batch_paid:")):
            is_unfinished = store.call("TTL", store.prefix + name) == -1
            if is_unfinished and (bits := store.call("GET", store.prefix + name)):
                found[name.partition(":")[2]] = bits.hex()
        return found

    def forget(self, batch: str) -> None:
        # Not at once: after a power cut, the batch may not be as finished on disk as it seemed.
        self._store.call("EXPIRE", f"{self._store.prefix}batch_paid:{batch}", 7 * 86400)

    def keeper(self) -> tuple[str, str] | None:
        """The id of the folder that has the files, and where it was last seen. None at first."""
        found = self._store.call("GET", self._folder_key)
        folder, _, host = (found or b"").decode().partition(" ")
        return (folder, host) if found else None

    def note_keeper(self, folder: str, host: str, replace: bool = False) -> None:
        self._store.call("SET", self._folder_key, f"{folder} {host}", *([] if replace else ["NX"]))

    def claim_host(self, name: str, replace: bool = False) -> str:
        """The host that runs batches now, which is this one unless another does."""
        only_if_free = [] if replace else ["NX"]
        self._store.call("SET", self._host_key, name, *only_if_free, "EX", HOST_SECONDS)
        if (host := self.host() or name) == name:
            self._store.call("EXPIRE", self._host_key, HOST_SECONDS)
        return host

    def host(self) -> str | None:
        return (self._store.call("GET", self._host_key) or b"").decode() or None
