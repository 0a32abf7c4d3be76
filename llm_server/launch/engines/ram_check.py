"""Checks a vLLM's cache in RAM at its start, before any member's request reaches it.

One prompt is asked three times: new, from the GPU's cache, and from RAM. It ends with its own
beginning, so the reply goes on to copy from the cache, and damage there changes the reply.
"""

import random
import re
import time
from typing import NamedTuple

import requests

from llm_server.config.engine_settings import EngineSettings
from llm_server.engines.vllm import VllmEngine
from llm_server.standalone.pacer.contract import EMPTY_GPU_CACHE

PROMPT_WORDS = 6000  # several blocks, even of a model with Mamba layers
REPEATED_WORDS, REPLY_TOKENS = 40, 16
REQUEST_SECONDS = 120
TRIES, PAUSE_SECONDS = 5, 0.5  # the copy to RAM, and the counters, may take a moment

_WORDS = "river stone cloud table window garden paper light water house green small open write"
_RAM_HITS = re.compile(r"(?m)^vllm:external_prefix_cache_hits_total(?:{.*})? (\S+)")


class Verdict(NamedTuple):
    """What the check has found."""

    fault: str = ""
    gpu_share: float = 0  # the size of the GPU's cache, as a share of that in RAM


def check_ram_cache(settings: EngineSettings) -> Verdict | None:
    """Returns None, after a pause, if the engine does not answer yet."""
    engine = VllmEngine(settings)
    try:
        engine.check_health()
    except requests.RequestException:
        time.sleep(PAUSE_SECONDS)
        return None
    try:
        return _examine(engine)
    except (requests.RequestException, LookupError, TypeError, ValueError) as error:
        return Verdict(f"Its check failed: {type(error).__name__}: {error}")


def _examine(engine: VllmEngine) -> Verdict:
    model, context = next(iter(engine.discover()[0].items()))
    words = random.choices(_WORDS.split(), k=min(PROMPT_WORDS, (context or PROMPT_WORDS) // 2))
    body = {"model": model, "prompt": " ".join(words + words[:REPEATED_WORDS]), "temperature": 0}
    body |= {"max_tokens": REPLY_TOKENS, "ignore_eos": True}

    def ask(**more: object) -> str:
        reply = engine.request("POST", "/v1/completions", REQUEST_SECONDS, json=body | more)
        reply.raise_for_status()
        return str(reply.json()["choices"][0]["text"])

    ask()
    from_gpu, hits_before = ask(), _ram_hits(engine)
    vitals = engine.read_vitals()  # vLLM tells the size in RAM only after its first step
    if not (vitals and vitals.kv_tokens and vitals.ram_tokens):
        return Verdict("vLLM's /metrics show no cache in RAM.")
    for _ in range(TRIES):
        if ask(vllm_xargs={EMPTY_GPU_CACHE: 1}) != from_gpu:
            return Verdict("A prompt gave other tokens from RAM than from the GPU's cache.")
        time.sleep(PAUSE_SECONDS)
        if _ram_hits(engine) > hits_before:
            return Verdict(gpu_share=vitals.kv_tokens / vitals.ram_tokens)
    return Verdict("A prompt did not come back from RAM.")


def _ram_hits(engine: VllmEngine) -> float:
    return sum(map(float, _RAM_HITS.findall(engine.request("GET", "/metrics").text)))
