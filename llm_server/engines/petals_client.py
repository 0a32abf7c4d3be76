"""Petals' own client, which we launch. Its program is standalone/petals_client."""

from dataclasses import replace
from typing import ClassVar

from llm_server.engines.base import Discovery
from llm_server.engines.control import Cancellation, Events
from llm_server.engines.openai import OpenAiEngine
from llm_server.policy.model import Abilities
from llm_server.protocol.events import Json, Usage
from llm_server.protocol.job import Job


class PetalsClientEngine(OpenAiEngine):
    """A Petals swarm, reached through our own client of it."""

    listing_seconds, may_ignore_fields = 0, False
    abilities = Abilities(
        fields=frozenset(
            {"temperature", "top_p", "top_k", "min_p", "seed", "ignore_eos", "add_special_tokens"}
            | {"repetition_penalty", "frequency_penalty", "presence_penalty"}
        ),
        max_stops=0,
        chat=False,
        embeddings=False,
        adapters=False,
        lists=False,
    )
    stream_options: ClassVar[Json] = {"include_usage": True, "continuous_usage_stats": True}

    def discover(self) -> Discovery:
        return super().discover()[0], "generate"

    def prompt_format(self, job: Job) -> Json | None:
        # Asked each time: a process can get a job before it has checked the engine itself.
        own: Json | None = self.model_cards()[0]["prompt_format"]
        return own

    def run(self, job: Job, totals: Usage, cancellation: Cancellation) -> Events:
        return super().run(replace(job, stream=job.operation.generates), totals, cancellation)
