"""What the steps work on."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from llm_server.config.limits import Limits
from llm_server.config.settings import Config
from llm_server.policy.changes import Changes
from llm_server.policy.model import Model, tightest
from llm_server.policy.prompt_size import PromptSizes
from llm_server.protocol.events import Json
from llm_server.protocol.job import Job
from llm_server.protocol.replies.base import ReplyOptions


@dataclass(slots=True)
class Draft:
    """A request on its way to being a plan. Steps read `body`, and fill in the rest."""

    body: Json  # what the client asked for, in the fields of chat or completions
    model: Model
    limits: Sequence[Limits]
    salt: str  # keeps this caller's prompts apart from others' in the engine's cache
    config: Config
    changes: Changes
    job: Job
    reply: ReplyOptions
    fields: Json = field(default_factory=dict)  # what the engine will get
    sizes: PromptSizes = field(default_factory=PromptSizes)
    width: int = 0  # the slots that one of its prompts takes, if that is not its `n`
    new_images: int = 0  # in the user's latest message
    limit_field: str | None = None  # the field that set the output limit, if the client did
    prompt_format: Json | None = None  # if we make the prompt of its messages
    grammar_ms: float = 0
    bulk_bytes: int = 0

    def tightest(self, limit: str, *others: int | None) -> int | None:
        """The lowest of the caller's limits of this name, and of the others."""
        return tightest(*[getattr(own, limit) for own in self.limits], *others)
