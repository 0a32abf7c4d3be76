"""A model's entry in /v1/models. No standard names its limits, so each has several names."""

from collections.abc import Sequence
from dataclasses import asdict

from llm_server.config.limits import Limits
from llm_server.config.settings import Rates
from llm_server.policy.model import Model, tightest
from llm_server.policy.validation import pick
from llm_server.protocol.events import Json
from llm_server.protocol.job import Operation

_OUTPUTS = {"speech": "transcription", "embed": "embeddings", "rerank": "rerank"}
_PARAMETERS = {
    "chat": ("max_tokens", "temperature", "top_p", "stop", "seed", "response_format"),
    "tools": ("tools", "tool_choice"),
    "reasoning": ("reasoning", "reasoning_effort", "include_reasoning"),
}


def capabilities_of(model: Model) -> dict[str, bool]:
    """What is not known, as of an engine that we did not launch, is left out."""
    chats = Operation.CHAT in model.operations
    launches = [one.launch for one in model.engines if one.launch]
    known: dict[str, bool | None] = {}
    for name in ("tools", "images", "reasoning"):
        told = [getattr(launch, name) for launch in launches]
        known[name] = max((one for one in told if one is not None), default=None)
    known |= model.settings.capabilities
    we_render = bool(model.settings.prompt_format) or not model.abilities.chat
    for name in ("tools", "images"):
        lacks = model.engines and not any(model.can(one, name) for one in model.engines)
        if we_render or lacks:
            known[name] = False
    return {
        "chat": chats,
        **{
            name: bool(chats and can) for name, can in known.items() if can is not None or not chats
        },
        "embeddings": model.task == "embed",
        "rerank": model.task in ("embed", "rerank"),
        "transcription": model.task == "speech",
    }


def limits_and_capabilities(model: Model, limits: Sequence[Limits]) -> Json:
    """`limits` are the caller's."""
    can, context = capabilities_of(model.lasting), model.lasting.context
    limits, settings = model.with_own_limits(limits), model.settings
    most = tightest(*(own.max_output_tokens for own in limits), context) if can["chat"] else None
    inputs = ["audio"] if can["transcription"] else ["text", *["image"] * can.get("images", False)]
    priced = ["minute"] if can["transcription"] else ["input", "output"]
    mistrals = {"completion_chat": "chat", "function_calling": "tools", "vision": "images"}
    litellms = {"function_calling": "tools", "vision": "images", "reasoning": "reasoning"}
    return {
        **dict.fromkeys(("context_length", "context_window", "max_context_length"), context),
        **dict.fromkeys(("max_model_len", "max_input_tokens"), context),
        **dict.fromkeys(("max_output_tokens", "max_completion_tokens", "max_tokens"), most),
        "capabilities": can | {name: can[ours] for name, ours in mistrals.items() if ours in can},
        **{f"supports_{name}": can[ours] for name, ours in litellms.items() if ours in can},
        "cost": asdict(settings.cost or Rates()),
        **({"price": pick(asdict(settings.price), *priced)} if settings.price else {}),
        # OpenRouter's names, which most editors read.
        "top_provider": {"context_length": context, "max_completion_tokens": most},
        "architecture": {
            "input_modalities": inputs,
            "output_modalities": [_OUTPUTS.get(model.task or "", "text")],
        },
        "supported_parameters": [
            name for need, names in _PARAMETERS.items() if can.get(need) for name in names
        ],
    }
