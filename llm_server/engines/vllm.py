"""vLLM: OpenAI's API, plus its own samplers, live counts, a tokenizer and LoRA adapters."""

import logging
import math
import re
from contextlib import suppress
from typing import ClassVar

import orjson
import requests

from llm_server.engines.base import CacheBlocks, Discovery, Vitals
from llm_server.engines.control import Cancellation, Events
from llm_server.engines.openai import OpenAiEngine
from llm_server.policy.costs import Prices
from llm_server.policy.model import Abilities
from llm_server.protocol.errors import ApiError, engine_error, invalid, shorten
from llm_server.protocol.events import Json, Usage
from llm_server.protocol.job import Job, Operation
from llm_server.standalone.pacer import contract

ADAPTER_LOAD_SECONDS = 300.0  # it may have to download the adapter

PACER_FLAGS = {"--scheduling-policy": "priority", "--scheduler-cls": contract.SCHEDULER}
# Without the pacer: chat goes first, and one prompt takes only a chunk of each step.
SCHEDULING_FLAGS = {
    "--scheduling-policy": "priority",
    "--long-prefill-token-threshold": str(contract.FIXED_CHUNK),
    "--max-num-batched-tokens": str(contract.FIXED_STEP),
}

# The cache's use is among them because reading a long prompt moves no counter until its end.
_PROGRESS = re.compile(
    r"(?m)^vllm:(?:generation_tokens_total|prompt_tokens_total|kv_cache_usage_perc)(?:{.*})? (\S+)"
)
_REQUESTS = re.compile(r"(?m)^vllm:num_requests_(?:running|waiting)(?:{.*})? (\S+)")
_WAITING = re.compile(r"(?m)^vllm:num_requests_waiting(?:{.*})? (\S+)")
_KV_TOKENS = re.compile(r'(?m)^vllm:cache_config_info{.*\bkv_cache_size_tokens="(\d{1,12})"')
_RAM_HITS = re.compile(r"(?m)^vllm:external_prefix_cache_hits_total(?:{.*})? (\S+)")
_CACHE = re.compile(r"(?m)^vllm:cache_config_info{(.*)}")
_PACER = re.compile(rf"(?m)^{contract.GAUGE}(?:{{.*}})? (\S+)")
_PRICE = re.compile(rf'(?m)^{contract.PRICE_GAUGE}{{.*\bterm="(\w+)".*}} (\S+)')
_RAM_TOKENS = re.compile(
    r'(?m)^vllm:kv_offload_config_info{.*\bcpu_kv_cache_size_tokens="(\d{1,12})"'
)
PACER_STATES = {contract.PACING: "on", contract.UNSUITED: "unsuited", contract.FAILED: "failed"}

_log = logging.getLogger(__name__)


class VllmEngine(OpenAiEngine):
    """A vLLM server."""

    listing_seconds, may_ignore_fields = 0, False
    abilities = Abilities()
    stream_options: ClassVar[Json] = {"include_usage": True, "continuous_usage_stats": True}

    def check_health(self) -> None:
        response = self.request("GET", "/health")
        if response.status_code == 404:  # behind a proxy that passes only /v1
            super().check_health()
        else:
            response.raise_for_status()

    def discover(self) -> Discovery:
        cards = sorted(self.model_cards(), key=lambda card: bool(card.get("parent")))
        contexts = {card["id"]: card.get("max_model_len") for card in cards}
        for card in cards:
            contexts[card["id"]] = card.get("max_model_len") or contexts.get(card.get("parent"))
        # It has only the routes that its model can serve, and those answer GET with 405.
        embeds, generates, reranks = (
            self.request("GET", path).status_code == 405
            for path in ("/v1/embeddings", "/v1/completions", "/v1/rerank")
        )
        if not (embeds or generates or reranks):
            hears = self.request("GET", Operation.TRANSCRIBE.engine_path).status_code == 405
            return contexts, "speech" if hears else None
        if reranks and not embeds and not generates:
            return contexts, "rerank"
        return contexts, None if embeds == generates else "embed" if embeds else "generate"

    def read_vitals(self) -> Vitals | None:
        response = self.request("GET", "/metrics")
        if response.status_code >= 500:
            response.raise_for_status()
        return parse_vitals(response.content.decode(errors="replace")) if response.ok else None

    def own_fields(self, job: Job) -> Json:
        fields = super().own_fields(job)
        if job.priority is not None:
            fields["priority"] = job.priority
        if job.priority == 0 and self.settings.chat_speed and job.operation.generates:
            fields["vllm_xargs"] = {"chat_speed": self.settings.chat_speed}  # for the pacer
        if job.skips_ram and job.operation.generates:
            fields["kv_transfer_params"] = contract.SKIP_RAM
        if job.stream and job.operation is Operation.CHAT:
            # vLLM sends no chunk while a parser holds text back, so we could not count its tokens.
            asked = job.read("include_reasoning", "logprobs", "tool_choice", "tools")
            if asked.get("tools") and asked.get("tool_choice") != "none":
                fields["return_token_ids"] = True  # makes every step send a chunk
            # Logprobs would give the reasoning away, and only vLLM knows whether it has any.
            if asked.get("include_reasoning") is False and not asked.get("logprobs"):
                fields["include_reasoning"] = None
        return fields

    def run(self, job: Job, totals: Usage, cancellation: Cancellation) -> Events:
        if job.operation is Operation.EMBEDDINGS and job.read("dimensions"):
            return self._embed_to_size(job, totals, cancellation)
        return super().run(job, totals, cancellation)

    def _embed_to_size(self, job: Job, totals: Usage, cancellation: Cancellation) -> Events:
        """Runs an embeddings job that asks for a number of `dimensions`.

        If the model cannot shorten its vectors, vLLM refuses the field even when it equals the
        model's own size. In that case the job is sent again without the field.
        """
        try:
            yield from super().run(job, totals, cancellation)
            return
        except ApiError as refusal:
            if "does not support matryoshka" not in refusal.message.lower():
                raise
        sample, own = job.edited(input="a", dimensions=None, encoding_format=None), 0
        for deltas in super().run(sample, Usage(), cancellation):
            own = len(orjson.loads(bytes(deltas[0].embedding))) if deltas else own
            yield []
        if job.read("dimensions")["dimensions"] != own:
            raise invalid("dimensions", f"this model's embeddings always have {own} dimensions")
        yield from super().run(job.edited(dimensions=None), totals, cancellation)

    def has_model(self, name: str) -> bool:
        try:
            return any(card["id"] == name for card in self.model_cards())
        except requests.RequestException:
            return False

    def load_adapter(self, name: str, source: str) -> None:
        body = {"lora_name": name, "lora_path": source}
        try:
            response = self.request(
                "POST", "/v1/load_lora_adapter", ADAPTER_LOAD_SECONDS, json=body
            )
        except requests.RequestException as error:
            raise _load_failed(name, str(error)) from None
        if not response.ok and "already been loaded" not in response.text:
            raise _load_failed(
                name, f"status {response.status_code}: {shorten(response.text, 300)}"
            )

    def unload_adapter(self, name: str) -> None:
        try:
            self.request("POST", "/v1/unload_lora_adapter", json={"lora_name": name})
        except requests.RequestException as error:
            _log.warning("cannot unload the adapter %s: %s", name, error)


def parse_vitals(metrics: str) -> Vitals | None:
    """Reads the few lines of /metrics that we need; a full parse takes ten times as long."""
    try:
        inside = list(map(float, _REQUESTS.findall(metrics)))
        waiting = sum(map(float, _WAITING.findall(metrics)))
        progress = tuple(map(float, _PROGRESS.findall(metrics)))
        ram_hits = round(sum(map(float, _RAM_HITS.findall(metrics))))
        pacers = [round(float(value)) for value in _PACER.findall(metrics)]
    except (ValueError, OverflowError):
        return None
    # With data parallelism each replica has a line, and a cache, of its own.
    kv_tokens = sum(map(int, _KV_TOKENS.findall(metrics)))
    pacer = PACER_STATES.get(min(pacers)) if pacers else None
    requests = sum(inside) if inside else None
    ram_tokens = sum(map(int, _RAM_TOKENS.findall(metrics))) or None
    blocks, prices = _cache_blocks(metrics), _prices(metrics) if pacer == "on" else None
    cache = kv_tokens or None
    return Vitals(progress, requests, cache, waiting, pacer, blocks, ram_tokens, prices, ram_hits)


def _prices(metrics: str) -> Prices | None:
    with suppress(TypeError, ValueError):
        terms = {term: float(seconds) for term, seconds in _PRICE.findall(metrics)}
        if all(0 <= seconds < math.inf for seconds in terms.values()):
            return Prices(**terms)
    return None


def _cache_blocks(metrics: str) -> CacheBlocks | None:
    ranks = _CACHE.findall(metrics)
    labels = dict(re.findall(r'(\w+)="([^"]*)"', ranks[0] if ranks else ""))
    with suppress(KeyError, ValueError):
        numbers = int(labels["num_gpu_blocks"]), int(labels["block_size"])
        if 0 < (full_requests := float(labels["kv_cache_max_concurrency"])) < math.inf:
            has_mamba = labels.get("mamba_block_size", "None") != "None"
            return CacheBlocks(*numbers, full_requests, len(ranks), has_mamba)
    return None


def _load_failed(name: str, cause: str) -> ApiError:
    needs = "vLLM needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
    _log.error("cannot load the adapter %s (%s): %s", name, needs, cause)
    return engine_error(f"The engine could not load the adapter `{name}`.")


def is_too_old(version: str) -> bool:
    """Whether this vLLM version is too old to be used on a GPU.

    Before 0.35, /tokenize and image decoding had no size limits.
    """
    found = re.search(r"(\d+)\.(\d+)", version)
    return found is not None and (int(found[1]), int(found[2])) < (0, 35)
