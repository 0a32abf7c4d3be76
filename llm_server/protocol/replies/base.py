from dataclasses import dataclass, field

from llm_server.protocol.errors import ApiError
from llm_server.protocol.events import Delta, Json, Usage
from llm_server.protocol.json_body import object_or_none
from llm_server.protocol.sse import DONE, comment, data_event


@dataclass(slots=True)
class ReplyOptions:
    """What a reply must know of its request."""

    model: str
    include_usage: bool = False
    reasoning_field: str = "reasoning"
    legacy_functions: bool = False
    context_length: int | None = None
    echo: Json = field(default_factory=dict)  # request fields that the reply repeats
    tools: dict[str, Json] = field(default_factory=dict)  # by the name that the engine sees
    prompt_estimate: int = 0  # for a stream that must give a count before the engine has
    secret: str = ""  # goes into the reply's ids, if the reply is kept


class Reply:
    """One reply. `whole` writes a plain one; the other methods write the parts of a stream."""

    text: str | None = None  # `whole` sets it if the reply is to be plain text, and not its JSON

    def __init__(self, request_id: str, created: int, options: ReplyOptions, usage: Usage) -> None:
        self.request_id = request_id
        self.created = created
        self.options = options
        self.usage = usage  # the worker keeps it current

    @staticmethod
    def error_body(error: ApiError) -> Json:
        return error.for_openai()

    def whole(self, choices: list[Delta]) -> Json:
        raise NotImplementedError

    def piece(self, delta: Delta) -> bytes:
        raise NotImplementedError

    def end(self) -> bytes:
        return DONE

    def failure(self, error: ApiError) -> bytes:
        # No [DONE] follows: a client that skips error events must not see a clean end.
        return data_event(self.error_body(error))

    def keep_alive(self, status: str) -> bytes:
        return comment(status)


def custom_input(arguments: str) -> str:
    """The text for a custom tool, which the engine was shown as a function of one argument."""
    text = (object_or_none(arguments) or {}).get("input")
    return text if isinstance(text, str) else arguments
