"""What is kept on disk about a file and a batch, and how OpenAI's API shows each. No I/O."""

import secrets
from typing import Any, ClassVar

import msgspec

from llm_server.protocol.events import Json

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings")
MAX_FILE_BYTES = 200 * 1024 * 1024
MAX_LINES = 50_000
WINDOW_SECONDS, LONGEST_WINDOW_SECONDS = 86400, 7 * 86400
FINAL = ("completed", "failed", "expired", "cancelled")
_MOMENTS = ("in_progress", "finalizing", "cancelling", *FINAL)


def new_name(now: float) -> str:
    """Returns the unique part of a new file's or batch's id.

    It starts with the time, so ids sort by age and a listing reads only the records on its page.
    """
    return f"{round(now * 1e6):014x}{secrets.token_hex(5)}"


class Unrun(msgspec.Struct):
    """What the error file of a batch that never ran is made from, when it is fetched."""

    batch: str
    endpoint: str
    error: Json


class File(msgspec.Struct):
    """An uploaded file, or one of a batch's results."""

    ID_START: ClassVar[str] = "file-"

    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    expires_at: int
    unrun: Unrun | None = None  # if set, what is on disk is that batch's input

    def for_openai(self) -> Json:
        shown = {name: one for name, one in msgspec.structs.asdict(self).items() if name != "unrun"}
        # OpenAI's SDK waits for this status, though the spec calls it deprecated.
        return shown | {"object": "file", "status": "processed"}


class Batch(msgspec.Struct):
    """One batch. Only the runner changes it, once it is made."""

    ID_START: ClassVar[str] = "batch_"

    id: str
    owner: str  # the id of the member, or of a front end's person
    user: str  # the id of the key's user
    # The id of the key that made the batch. It is None if the batch was made in a sign-in session
    # on the member's page, because the batch must go on after that session ends.
    key: str | None
    person: str | None  # as a front end named them
    endpoint: str
    input_file_id: str
    created_at: int
    keep_seconds: int  # of its results
    metadata: Json | None = None
    network: str | None = None  # where it was made, disguised; for `networks_per_day`
    identity: str | None = None  # the id of the sign-in that made it. It ends if that is unlinked
    window_seconds: int = WINDOW_SECONDS
    seconds_held: float = 0  # for which it has waited for an absence that the operator planned
    strict: bool = False  # it was made with X-Strict
    models: dict[str, str] = {}  # what names meant when it was made; see binding.py
    status: str = "validating"
    moments: dict[str, int] = {}  # by status
    errors: list[Json] = []  # what is wrong with its file
    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    paused: str | None = None  # why it does not go on just now
    resumes_at: int | None = None  # if that is known
    expected_end: int | None = None
    file_name: str | None = None  # of its input
    end_cause: str | None = None  # why lines were not run; else their commonest error

    @property
    def expires_at(self) -> int:
        """The window grows while the operator keeps its model away, by a week at most."""
        added = min(int(self.seconds_held), LONGEST_WINDOW_SECONDS)
        return self.created_at + self.window_seconds + added

    def result_id(self, kind: str) -> str:
        """`kind` is output or errors."""
        return f"file-{self.id.removeprefix('batch_')}{kind[0]}"

    def enter(self, status: str, now: float) -> None:
        self.status, self.moments = status, {**self.moments, status: int(now)}

    def for_openai(self) -> Json:
        is_final, tokens = self.status in FINAL, self.input_tokens + self.output_tokens
        shown: dict[str, Any] = {
            "id": self.id,
            "object": "batch",
            "endpoint": self.endpoint,
            "errors": {"object": "list", "data": self.errors} if self.errors else None,
            "input_file_id": self.input_file_id,
            "completion_window": f"{self.window_seconds // 3600}h",
            "status": self.status,
            "output_file_id": self.result_id("output") if is_final and self.completed else None,
            "error_file_id": self.result_id("errors") if is_final and self.failed else None,
            "created_at": self.created_at,
            "expires_at": self.expires_at,
            **{f"{status}_at": self.moments.get(status) for status in _MOMENTS},
            "request_counts": {
                "total": self.total,
                "completed": self.completed,
                "failed": self.failed,
            },
            "usage": {
                "input_tokens": self.input_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": tokens,
            },
            "metadata": self.metadata,
        }
        shown |= {"input_file_name": self.file_name, "end_cause": self.end_cause}
        ours = {"paused": self.paused, "resumes_at": self.resumes_at if self.paused else None}
        ours["expected_end_at"] = self.expected_end
        return shown | {name: None if is_final else value for name, value in ours.items()}
