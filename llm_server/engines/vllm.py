"""vLLM: OpenAI's API, plus its own samplers, live counts, a tokenizer and LoRA adapters."""

import logging
from typing import ClassVar

import requests

from llm_server.engines.base import Discovery
from llm_server.engines.openai import OpenAiEngine
from llm_server.policy.catalog import Abilities
from llm_server.protocol.errors import ApiError, engine_error, shorten
from llm_server.protocol.events import Json

ADAPTER_LOAD_SECONDS = 300.0  # it may have to download the adapter

_log = logging.getLogger(__name__)


class VllmEngine(OpenAiEngine):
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
        embeds, generates = (
            self.request("GET", path).status_code == 405
            for path in ("/v1/embeddings", "/v1/completions")
        )
        return contexts, None if embeds == generates else "embed" if embeds else "generate"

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


def _load_failed(name: str, cause: str) -> ApiError:
    needs = "vLLM needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
    _log.error("cannot load the adapter %s (%s): %s", name, needs, cause)
    return engine_error(f"The engine could not load the adapter `{name}`.")
