"""LoRAX: OpenAI's two routes for text, on which `model` names an adapter."""

import os
import time
from contextlib import closing
from dataclasses import replace

from llm_server.engines.base import Discovery
from llm_server.engines.control import Cancellation, Events
from llm_server.engines.openai import OpenAiEngine
from llm_server.policy.model import Abilities
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json, Usage
from llm_server.protocol.job import Job, Operation

BUSY_SECONDS = 5.0


class LoraxEngine(OpenAiEngine):
    """A LoRAX server. It has one base model, and loads an adapter when a request names it."""

    listing_seconds, may_ignore_fields = 0, False
    abilities = Abilities(
        fields=frozenset(
            {"temperature", "top_p", "top_k", "seed", "ignore_eos", "response_format"}
            | {"repetition_penalty", "frequency_penalty", "presence_penalty"}
        ),
        embeddings=False,
        counts=False,
        lists=False,
        images=False,  # it would paste them into a text model's prompt
        cuts_at_stops=False,  # it sends the stop too, and sees one only at a token's end
    )

    def check_health(self) -> None:
        # Its health check makes a token, which would interrupt the batch that it is running.
        busy = time.monotonic() - self.progress_at < BUSY_SECONDS
        self.request("GET", "/info" if busy else "/health").raise_for_status()

    def discover(self) -> Discovery:
        (answer := self.request("GET", "/info")).raise_for_status()
        info = answer.json()
        names = self.settings.models or [str(info["model_id"])]
        return dict.fromkeys(names, int(info["max_total_tokens"])), "generate"

    def adds_start_token(self, job: Job) -> bool:
        tokens = self.request("POST", "/tokenize", json={"inputs": ""})
        return tokens.ok and bool(tokens.json())

    def ask_for_a_token(self, timeout: float) -> bool:
        return self.request("GET", "/health", timeout).ok

    def run(self, job: Job, totals: Usage, cancellation: Cancellation) -> Events:
        if job.operation is Operation.COMPLETIONS and job.read("response_format"):
            raise invalid("response_format", "this engine takes it only with its own chat template")
        # Always a stream: for some models, its plain reply starts with the prompt.
        job = replace(job, stream=job.operation.generates)
        with closing(super().run(job, totals, cancellation)) as events:
            for deltas in events:
                for delta in deltas:
                    if delta.finish == "content_filter":  # its word for a stop string
                        delta.finish = "stop"
                yield deltas

    def own_fields(self, job: Job) -> Json:
        asked = job.read("prompt", "temperature", "top_p", "top_k", "seed", "ignore_eos")
        samples, prompt = asked.get("temperature", 1) > 0, asked.get("prompt")
        return super().own_fields(job) | {
            "model": job.adapter or "",  # the empty name is the base model
            "adapter_source": job.adapter and ("local" if os.path.isabs(job.adapter) else "hub"),
            "prompt": prompt[0] if isinstance(prompt, list) else prompt,
            "n": 1 if samples else None,  # without it, a temperature of 1 is greedy
            # It refuses the values that mean "off", and samples whenever one of these is set.
            "top_p": asked["top_p"] if samples and asked.get("top_p", 1) < 1 else None,
            "top_k": int(asked["top_k"]) if samples and asked.get("top_k", 0) > 0 else None,
            "seed": int(asked["seed"]) % 2**64 if "seed" in asked else None,
            "ignore_eos": None,
            "ignore_eos_token": asked.get("ignore_eos"),
            "stream_options": None,
        }
