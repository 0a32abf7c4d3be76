"""The HTTP API of petals-infra/chat.petals.dev. It neither streams, counts nor stops."""

import os
import sys
from urllib.parse import urlencode

import orjson
import requests

from llm_server.engines.base import Discovery, Engine
from llm_server.engines.control import Cancellation, EngineFaultError, Events, while_ticking
from llm_server.engines.model_files import own_prompt_format
from llm_server.engines.refusals import ContextError
from llm_server.engines.tokenizer import count_tokens, tokenize_here, without_end_token
from llm_server.policy.model import Abilities
from llm_server.protocol.events import Delta, Json, Usage
from llm_server.protocol.job import Job
from llm_server.protocol.stops import StopMatcher

_PATH = "/api/v1/generate"


class PetalsEngine(Engine):
    """A Petals swarm, reached through its web server."""

    abilities = Abilities(
        fields=frozenset({"temperature", "top_p", "top_k", "repetition_penalty"}),
        max_stops=sys.maxsize,  # `run` cuts the reply at them
        streams=False,
        chat=False,
        embeddings=False,
        adapters=False,
        lists=False,
    )

    def check_health(self) -> None:
        # It has no health route; any answer that is not a proxy's error shows that it is there.
        if (status := self.request("GET", _PATH).status_code) in (502, 503, 504):
            raise requests.HTTPError(f"status {status}")

    def discover(self) -> Discovery:
        return dict.fromkeys(self.settings.models), "generate"

    def ask_for_a_token(self, timeout: float) -> bool:
        form = {"model": self.probe_model, "inputs": "a", "max_new_tokens": 1}
        return self.request("POST", _PATH, timeout, data=form).ok

    def prompt_format(self, job: Job) -> Json | None:
        source = job.tokenizer or job.model
        return own_prompt_format(os.path.dirname(source) if os.path.isabs(source) else source)

    def adds_start_token(self, job: Job) -> bool:
        return count_tokens(job.tokenizer or job.model, "", Cancellation()) > 0

    def run(self, job: Job, totals: Usage, cancellation: Cancellation) -> Events:
        if not job.operation.uses_model:
            yield from tokenize_here(job, totals, cancellation)
            return
        body, tokenizer = (
            job.read("prompt", *self.abilities.fields or ()),
            job.tokenizer or job.model,
        )
        prompt = body["prompt"] if isinstance(body["prompt"], str) else body["prompt"][0]
        size = yield from while_ticking(
            lambda: count_tokens(tokenizer, prompt, cancellation), cancellation
        )
        _check_fit(job, size)
        form = urlencode(_form(job, prompt, body)).encode()
        call = self.client.prepare(_PATH, form, content_type="application/x-www-form-urlencoded")
        reply = yield from self.whole_body(call, job, cancellation)
        output = _output(reply)
        # The server knows no stops. What it made after one is neither shown nor charged.
        kept, stop = StopMatcher(job.stops, keep_stop=True).feed(output)
        output = kept if stop else output
        made = min(count_tokens(tokenizer, output, cancellation, add_special=False), job.max_tokens)
        totals.prompt, totals.completion = size, made
        text = output.removesuffix(stop) if stop else without_end_token(tokenizer, output)
        finish = "length" if text == output and made == job.max_tokens else "stop"
        yield [Delta(0, text, finish, stop=stop)]


def _check_fit(job: Job, size: int) -> None:
    """The server does not check, and its swarm fails."""
    if job.context and size + job.max_tokens > job.context:
        message = (
            f"This model's maximum context length is {job.context} tokens. The prompt has {size} "
            f"input tokens, and the output limit is {job.max_tokens}."
        )
        error = ContextError(400, "context_length_exceeded", message, job.input_field)
        error.room = job.context - size
        raise error


def _form(job: Job, prompt: str, body: Json) -> Json:
    form: Json = {"model": job.model, "inputs": prompt, "max_new_tokens": job.max_tokens}
    temperature = body.get("temperature", 1)
    form["do_sample"] = int(temperature > 0)
    if temperature > 0:
        form["temperature"] = temperature
        form |= {name: body[name] for name in ("top_p", "top_k") if body.get(name, 0) > 0}
    if "repetition_penalty" in body:
        form["repetition_penalty"] = body["repetition_penalty"]
    return form


def _output(reply: bytes) -> str:
    try:
        answer = orjson.loads(reply)
        if answer["ok"] and isinstance(answer["outputs"], str):
            return answer["outputs"]
    except (ValueError, TypeError, KeyError):
        pass
    # Its traceback can hold paths and the prompt, so it is neither shown nor logged.
    raise EngineFaultError("The engine failed.")
