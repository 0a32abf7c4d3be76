"""What a model needs from vLLM, told from its config and its chat template. No I/O.

vLLM does not choose parsers itself. Without them, tool calls are refused, and reasoning is left in
the answer. `model_type` alone does not tell which are right, so the template is read too.
"""

import re
from typing import NamedTuple

import msgspec

from llm_server.protocol.events import Json

_DECODERS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ChatModel")


class Parser(NamedTuple):
    """One row: vLLM's name for a parser, and the models that it suits. Both are regexes."""

    name: str
    model_type: str
    template: str = ""


# In each table, the first row that fits is taken.
TOOL_PARSERS = (
    Parser("qwen3_coder", ".*", "<function=.*<parameter="),  # Qwen3-Coder, 3.5, 3.6, Nemotron 3
    Parser("gemma4", "gemma4.*"),
    Parser("openai", "gpt_oss"),
    Parser("llama4_pythonic", "llama4.*"),
    Parser("glm47", "glm4_moe.*"),
    Parser("deepseek_v4", "deepseek_v4"),
    Parser("deepseek_v32", "deepseek_v32"),
    Parser("deepseek_v31", "deepseek_v3", r"\bthinking\b"),
    Parser("deepseek_v3", "deepseek_v3"),
    Parser("granite4", "granite.*", "<tool_call>"),
    Parser("granite", "granite.*", r"<\|tool_call\|>|available_tools"),
    Parser("hermes", ".*", "<tool_call>"),  # Qwen2.5, Qwen3, and many models that are tuned so
    Parser("mistral", "mistral3?|ministral3?", r"\[TOOL_CALLS\]|^$"),  # some have no template
    Parser("llama3_json", "llama", "ipython"),
)
# The qwen3 parser takes a whole answer for reasoning, unless the model really thinks. Instruct
# models' templates can mention <think> too, but neither switch it nor open it for the answer.
_THINKS = r"enable_thinking|add_generation_prompt.*<think>"
REASONING_PARSERS = (
    Parser("gemma4", "gemma4.*"),
    Parser("openai_gptoss", "gpt_oss"),
    Parser("glm45", "glm4_moe.*"),
    Parser("deepseek_v4", "deepseek_v4"),
    Parser("deepseek_v3", "deepseek_v32"),
    Parser("deepseek_v3", "deepseek_v3", r"\bthinking\b"),
    Parser("nemotron_v3", "nemotron_h", _THINKS),
    Parser("mistral", "mistral3?|ministral3?", r"\[THINK\]"),
    Parser("granite_thinking_parser", "granite.*", _THINKS),
    Parser("deepseek_r1", ".*", "\uff5cAssistant\uff5c><think>"),  # R1, and what is distilled of it
    Parser("qwen3", "qwen3.*", _THINKS),
    Parser("deepseek_r1", "qwen2", "add_generation_prompt.*<think>"),  # QwQ
)


class ModelTraits(msgspec.Struct, frozen=True):
    """What a model's files say about it. It has the defaults if they cannot be read."""

    model_type: str = ""
    task: str | None = None  # as in a model's settings
    generates_text: bool = True  # else it is an encoder, which must read each prompt whole
    sees_images: bool = False
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    window: int = 0  # the tokens that its sliding-window layers look back
    window_layers: float = 0  # how many of those it has for each layer that sees all


def traits_of(config: Json, template: str, embeds: bool = False) -> ModelTraits:
    """`embeds` says that it is an embedding model, whatever its architecture."""
    kind, text = str(config.get("model_type", "")), config.get("text_config") or config
    architecture = (config.get("architectures") or _DECODERS)[0]
    if kind == "whisper":
        return ModelTraits(kind, "speech", generates_text=False)
    if embeds or not architecture.endswith(_DECODERS):
        # Some chat models have odd names, such as ChatGLMModel, so a name alone proves nothing.
        task = "embed" if embeds or "bert" in kind else None
        task = "rerank" if architecture.endswith("ForSequenceClassification") else task
        return ModelTraits(kind, task, generates_text=False)
    layers = text.get("layer_types") or []
    sliding, full = layers.count("sliding_attention"), layers.count("full_attention")
    if not layers and kind.startswith("gemma3"):  # its first configs leave the pattern out
        sliding, full = text.get("sliding_window_pattern", 6) - 1, 1
    return ModelTraits(
        kind,
        # Other speech models have a decoder too, and only their engine can tell them apart.
        "generate" if config and "audio_config" not in config else None,
        sees_images="vision_config" in config,
        tool_parser=_choose(TOOL_PARSERS, kind, template),
        reasoning_parser=_choose(REASONING_PARSERS, kind, template),
        window=(text.get("sliding_window") or 0) if sliding and full else 0,
        window_layers=sliding / full if full else 0,
    )


def _choose(table: tuple[Parser, ...], kind: str, template: str) -> str | None:
    for row in table:
        if re.fullmatch(row.model_type, kind) and re.search(row.template, template, re.DOTALL):
            return row.name
    return None
