"""Any server that speaks OpenAI's API: llama.cpp, SGLang, tabbyAPI, and hosted APIs."""

import math
import secrets
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, ClassVar

import gevent
import msgspec
import orjson
import requests
from urllib3 import encode_multipart_formdata

from llm_server.config.engine_settings import EngineSettings
from llm_server.engines import trials
from llm_server.engines.base import Discovery, Engine
from llm_server.engines.choices import ChoiceReader, believable, read_usage
from llm_server.engines.control import Cancellation, EngineFaultError, Events, while_ticking
from llm_server.engines.http import Call
from llm_server.engines.refusals import engine_refusal
from llm_server.engines.tokenizer import tokenize_here
from llm_server.engines.transcripts import completed
from llm_server.engines.watchdog import Watchdog
from llm_server.policy.model import Abilities
from llm_server.protocol.events import Delta, Json, Usage
from llm_server.protocol.job import Job, Operation
from llm_server.protocol.sse import SseParser

_CONTEXT_NAMES = ("max_model_len", "context_length", "context_window")
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, OverflowError)
# An error inside a stream has no status. tabbyAPI and LoRAX say in words what it would have been.
_STATUSES = {
    **dict.fromkeys(("context_length_exceeded", "invalid_request_error"), 400),
    **dict.fromkeys(("validation", "template_error"), 422),
    "overloaded": 429,
}


class OpenAiEngine(Engine):
    """An engine with OpenAI's routes and fields, and nothing more."""

    abilities = Abilities(
        fields=frozenset(
            {"temperature", "top_p", "frequency_penalty", "presence_penalty", "seed", "n"}
            | {"logit_bias", "logprobs", "top_logprobs", "echo", "suffix", "reasoning_effort"}
            | {"tools", "tool_choice", "parallel_tool_calls", "response_format"}
            | {"encoding_format", "dimensions"}
            | {"chat_template_kwargs", "continue_final_message", "add_generation_prompt"}
        ),
        counts=False,
        adapters=False,
    )
    stream_options: ClassVar[Json] = {"include_usage": True}

    # How long its list of models, which is also its health check, is believed. A hosted API counts
    # each call.
    listing_seconds: ClassVar[float] = 60
    may_ignore_fields: ClassVar[bool] = True

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self._listing: list[Json] | requests.HTTPError = []
        self._listed_at = -math.inf
        self._obeys: dict[tuple[str, str], bool] = {}  # by model and field

    def check_health(self) -> None:
        if self.listing_seconds and self.settings.url.startswith("http:"):
            try:
                self.client.check_port()  # between listings, this shows a nearby server's end
            except EngineFaultError:
                self.doubt()  # it may come back with another model
                self._obeys.clear()
                raise requests.ConnectionError from None
        self.model_cards()

    def doubt(self) -> None:
        self._listed_at = -math.inf

    def discover(self) -> Discovery:
        return {card["id"]: card.get("max_model_len") for card in self.model_cards()}, None

    def model_cards(self) -> list[Json]:
        is_failure = isinstance(self._listing, requests.HTTPError)
        seconds = 0 if self.settings.launch else self.listing_seconds
        if time.monotonic() - self._listed_at >= (seconds / 12 if is_failure else seconds):
            try:
                self._listing = self._list_models()
            except requests.HTTPError as error:
                # An API that limits our rate is there, and its last list still holds.
                if is_failure or not self._listing or error.response.status_code != 429:
                    self._listing = error
            self._listed_at = time.monotonic()
        if isinstance(self._listing, requests.HTTPError):
            raise self._listing
        return self._listing

    def _list_models(self) -> list[Json]:
        response = self.request("GET", "/v1/models")
        if response.status_code in (404, 405) and self.settings.models:  # the config names them
            self.request("GET", "/health").raise_for_status()
            return [{"id": name, "max_model_len": None} for name in self.settings.models]
        response.raise_for_status()
        listing = response.json()
        cards: list[Json] = listing if isinstance(listing, list) else listing["data"]
        for card in cards:
            if not isinstance(card, dict) or not isinstance(card.get("id"), str):
                raise ValueError("its list of models is malformed")
            sizes = (card.get(name) for name in _CONTEXT_NAMES)
            card["max_model_len"] = next(
                (n for n in sizes if type(n) is int and 0 < n < 2**31), None
            )
        return cards

    def ask_for_a_token(self, timeout: float) -> bool:
        path, body = "/v1/completions", {"prompt": "a", "max_tokens": 1}
        if self.probe_task == "embed":
            path, body = "/v1/embeddings", {"input": "a"}
        elif self.probe_task == "rerank":
            path, body = "/v1/rerank", {"query": "a", "documents": ["a"]}
        answer = self.request("POST", path, timeout, json={"model": self.probe_model, **body})
        return answer.status_code < 500

    def run(self, job: Job, totals: Usage, cancellation: Cancellation) -> Events:
        if not job.operation.uses_model and not self.abilities.counts:
            return tokenize_here(job, totals, cancellation)
        if job.operation.takes_audio:
            return self._transcribe(job, totals, cancellation)
        events = (self._streamed if job.stream else self._plain)(job, totals, cancellation)
        is_doubtful = self.may_ignore_fields and job.operation.generates
        return self._after_trials(job, cancellation, events) if is_doubtful else events

    def _after_trials(self, job: Job, cancellation: Cancellation, events: Events) -> Events:
        def post(path: str, body: Json) -> requests.Response:
            return self.request("POST", path, trials.TRIAL_SECONDS, json=body)

        for field in trials.fields_to_try(job):
            if field.partition(".")[0] in self.settings.supported_fields:
                continue
            if (job.model, field) not in self._obeys:
                try:
                    trial = partial(trials.is_obeyed, field, job, post)
                    self._obeys[job.model, field] = yield from while_ticking(trial, cancellation)
                except (requests.RequestException, LookupError, *_MALFORMED):
                    raise EngineFaultError(f"The engine failed a trial of `{field}`.") from None
            if not self._obeys[job.model, field]:
                raise trials.ignored(field)
        yield from events

    def own_fields(self, job: Job) -> Json:
        """What is added to the job's body as it is sent."""
        # The body has a salt if another of the model's engines takes one.
        unknown: Json = {} if self.abilities.takes("cache_salt") else {"cache_salt": None}
        if not job.operation.generates:
            return unknown
        limit = "max_completion_tokens" if "max_tokens" in job.withheld else "max_tokens"
        return {
            **unknown,
            **(_only_the_named_tool(job) if self.may_ignore_fields else {}),
            "stream": job.stream,
            limit: None if job.fills_context or job.max_tokens < 0 else job.max_tokens,
            "min_tokens": job.min_tokens or None,
            "stop": job.stops or None,
            "stream_options": self.stream_options if job.stream else None,
        }

    def _prepare(self, job: Job, fields: Json) -> Call:
        body = job.body_with(fields) if fields else job.body
        return self.client.prepare(job.operation.engine_path, body)

    def _plain(self, job: Job, totals: Usage, cancellation: Cancellation) -> Events:
        call = self._prepare(job, self.own_fields(job))
        body = yield from self.whole_body(call, job, cancellation)
        if call.status != 200:
            raise engine_refusal(call.status, body, job)
        try:
            parse = _parse_embeddings if job.operation is Operation.EMBEDDINGS else orjson.loads
            deltas = _READERS[job.operation](parse(body), totals)
        except _MALFORMED as error:
            raise EngineFaultError("The engine's reply was malformed.") from error
        yield deltas

    def _transcribe(self, job: Job, totals: Usage, cancellation: Cancellation) -> Events:
        """Sends a recording to the engine and yields its text.

        It never asks for a stream, because only a plain reply gives the recording's length.
        """
        form = {name: str(value) for name, value in orjson.loads(job.body).items()}
        reply = yield from self._send_recording(form, job, cancellation)
        try:
            if form["response_format"] == "verbose_json":
                form |= {"response_format": "json"}
                plain = yield from self._send_recording(form, job, cancellation)
                reply = gevent.get_hub().threadpool.apply(completed, (reply, str(plain["text"])))
            seconds = reply.get("duration") or (reply.get("usage") or {}).get("seconds") or 0
            totals.audio_seconds = believable(math.ceil(float(seconds))) or job.audio_seconds
            delta = Delta(0, str(reply["text"]), "stop", made=0, result=reply)
        except _MALFORMED as error:
            raise EngineFaultError("The engine's reply was malformed.") from error
        yield [delta]

    def _send_recording(
        self, form: dict[str, str], job: Job, cancellation: Cancellation
    ) -> Generator[list[Delta], None, Any]:
        # The recording is sent from where it is, in place of this mark, and is never copied.
        mark = secrets.token_hex(16).encode()
        body, kind = encode_multipart_formdata({**form, "file": ("audio", mark)})
        before, _, after = body.partition(mark)
        pieces = before, job.audio, after
        call = self.client.prepare(job.operation.engine_path, *pieces, content_type=kind)
        answer = yield from self.whole_body(call, job, cancellation)
        if call.status != 200:
            raise engine_refusal(call.status, answer, job)
        try:
            return orjson.loads(answer)
        except ValueError as error:
            raise EngineFaultError("The engine's reply was malformed.") from error

    def _streamed(self, job: Job, totals: Usage, cancellation: Cancellation) -> Events:
        fields = self.own_fields(job)
        # Where `include_reasoning` is kept from the engine, we hide the reasoning in its place.
        reader = ChoiceReader(hide_reasoning="include_reasoning" in fields)
        call, parser, watchdog = self._prepare(job, fields), SseParser(), Watchdog(self, job)
        live, refusal = "continuous_usage_stats" in self.stream_options, b""
        try:
            with self.sending(call, cancellation):
                while not call.complete:
                    piece = call.read()
                    if call.status != 200:
                        refusal, piece = (refusal + piece)[:1_000_000], b""
                    deltas, error = _read_chunks(parser.feed(piece), reader, totals, live)
                    if deltas:
                        self.progress_at = time.monotonic()
                        yield deltas
                        watchdog.heard(live)  # only now: a slow client is not the engine's pause
                    if error:
                        raise engine_refusal(_status_of(error), error, job)
                    if not deltas and not call.complete:
                        watchdog.check()
                        yield []
        except _MALFORMED as malformed:
            raise EngineFaultError("The engine's reply was malformed.") from malformed
        if call.status != 200:
            raise engine_refusal(call.status, refusal, job)


def _read_chunks(
    events: list[bytes], reader: ChoiceReader, totals: Usage, live: bool
) -> tuple[list[Delta], Json | None]:
    """The deltas in a stream's events, and the error that came after them, if any."""
    deltas: list[Delta] = []
    for data in events:
        if data == b"[DONE]":
            continue
        chunk = orjson.loads(data)
        if "choices" not in chunk and (chunk.get("error") or chunk.get("object") == "error"):
            return deltas, chunk
        usage, choices = chunk.get("usage"), chunk.get("choices") or ()
        for choice in choices:
            deltas.append(delta := reader.read(choice))
            if usage and live:
                delta.made = believable(usage.get("completion_tokens"))
                delta.prompt_tokens = believable(usage.get("prompt_tokens")) or 0
        if usage and not (live and choices):
            read_usage(usage, totals)
    return deltas, None


def _read_choices(reply: Json, totals: Usage) -> list[Delta]:
    read_usage(reply.get("usage") or {}, totals)
    read = ChoiceReader().read
    return [
        read({**one, "finish_reason": one.get("finish_reason") or "stop"})
        for one in reply["choices"]
    ]


class _Embedding(msgspec.Struct):
    """One of an engine's embeddings. Its numbers stay unparsed, since we only pass them on."""

    index: int
    embedding: msgspec.Raw


class _Embeddings(msgspec.Struct):
    """An engine's reply with embeddings."""

    data: list[_Embedding]
    usage: Json | None = None


_parse_embeddings: Callable[[bytes], Any] = msgspec.json.Decoder(_Embeddings).decode


def _read_embeddings(reply: _Embeddings, totals: Usage) -> list[Delta]:
    read_usage(reply.usage or {}, totals)
    return [Delta(item.index, "", "stop", embedding=item.embedding) for item in reply.data]


def _read_count(reply: Json, totals: Usage) -> list[Delta]:
    totals.prompt = int(reply["count"])
    return []


def _read_scores(reply: Json, totals: Usage) -> list[Delta]:
    usage = reply.get("usage") or {}
    totals.prompt = believable(usage.get("prompt_tokens") or usage.get("total_tokens")) or 0
    return [
        Delta(one["index"], "", "stop", result={"relevance_score": float(one["relevance_score"])})
        for one in reply["results"]
    ]


def _read_tokens(reply: Json, totals: Usage) -> list[Delta]:
    result = {"tokens": list(reply["tokens"]), "token_strs": reply.get("token_strs")}
    return [Delta(0, result=result)]


_READERS: dict[Operation, Callable[[Any, Usage], list[Delta]]] = {
    Operation.RERANK: _read_scores,
    Operation.TOKENIZE: _read_tokens,
    Operation.DETOKENIZE: lambda reply, _: [Delta(0, str(reply["prompt"]))],
    Operation.CHAT: _read_choices,
    Operation.COMPLETIONS: _read_choices,
    Operation.EMBEDDINGS: _read_embeddings,
    Operation.COUNT: _read_count,
}


def _status_of(chunk: Json) -> int:
    error = chunk.get("error", chunk)
    error = error if isinstance(error, dict) else chunk
    if isinstance(error.get("code"), int):
        return int(error["code"])
    named = (_STATUSES.get(str(error.get(name))) for name in ("code", "type", "error_type"))
    return next(filter(None, named), 500)


def _only_the_named_tool(job: Job) -> Json:
    """Says a choice of one tool in another way, since llama.cpp silently reads that as `auto`."""
    if not isinstance(choice := job.read("tool_choice").get("tool_choice"), dict):
        return {}
    name, tools = choice["function"]["name"], job.read("tools")["tools"]
    named = [tool for tool in tools if tool["function"]["name"] == name]
    return {"tools": named, "tool_choice": "required"}
