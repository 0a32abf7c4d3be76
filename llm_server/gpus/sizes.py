"""How much GPU memory a model takes: estimated from its files, and corrected by vLLM's log."""

import re
from bisect import bisect_right

import msgspec

from llm_server.config.settings import GIB
from llm_server.protocol.events import Json

# Activations, CUDA graphs and buffers, on each card.
TEXT_WORKING_SPACE, IMAGE_WORKING_SPACE, ENCODER_WORKING_SPACE = 2 * GIB, 3 * GIB, GIB
IN_FLIGHT_TOKENS = 2048  # a sliding-window layer holds these besides its window
KEPT_STATES = 2  # for each conversation of a hybrid: the running one, and one for the next turn

# As the configs of GPT-2 and of Whisper call them.
_OTHER_NAMES = {
    **dict.fromkeys(["n_head", "decoder_attention_heads"], "num_attention_heads"),
    **dict.fromkeys(["n_embd", "d_model"], "hidden_size"),
    **dict.fromkeys(["n_layer", "decoder_layers"], "num_hidden_layers"),
    **dict.fromkeys(["n_positions", "max_target_positions"], "max_position_embeddings"),
}
_NUMBER = r"(-?[\d.,]+)"
_LOGGED = {
    "weights": rf"Model loading took {_NUMBER} GiB",
    "cache": rf"Available KV cache memory: {_NUMBER} GiB",
    "context": rf"Maximum concurrency for {_NUMBER} tokens",
    "sequences": rf"tokens per request: {_NUMBER}x",
}


class ModelSize(msgspec.Struct, frozen=True):
    """A model's sizes in bytes, on one card. The defaults are for one of which nothing is known.

    A *width* is the number of cards that the model is spread over.
    """

    weights: int = 0
    working_space: int = TEXT_WORKING_SPACE
    generates_text: bool = True
    context: int = 131_072  # the most that the model takes
    heads: int = 64
    cache_heads: int = 8  # the cache can be divided among so many cards
    token_cache: float = 128 * 1024  # in the layers that keep every token
    window_cache: float = 0  # for a token in the layers that keep only a window
    window: int = 0
    state_cache: float = 0  # for a conversation, in the layers that keep a state instead
    is_measured: bool = False
    task: str | None = None  # as its files suggest. It is kept here to be known before any start

    def splits_layers(self, width: int) -> bool:
        """Whether each card can take a part of every layer. Otherwise each takes whole layers."""
        return self.heads % width == 0

    def without_cache(self, width: int) -> int:
        return self.weights // width + self.working_space

    def cache_for(self, tokens: int, width: int) -> int:
        """What a conversation of this length takes on each card."""
        in_window = min(tokens, self.window + IN_FLIGHT_TOKENS)
        attention = self.token_cache * tokens + self.window_cache * in_window
        parts = min(width, self.cache_heads) if self.splits_layers(width) else width
        return round(attention / parts + self.state_cache / width)

    def longest_context(self, cache: int, width: int) -> int:
        lengths = range(1, self.context + 1)
        return bisect_right(lengths, cache, key=lambda tokens: self.cache_for(tokens, width))


def estimate(config: Json, weights: int, generates_text: bool, cache_bytes: int = 2) -> ModelSize:
    """`config` is the model's config.json, and `weights` the size of its files of weights.

    `cache_bytes` is the size of one number in the cache.
    """
    text = config.get("text_config") or config.get("llm_config") or config
    text = text | {name: text[other] for other, name in _OTHER_NAMES.items() if text.get(other)}
    dtypes = [one.get(name) for one in (config, text) for name in ("dtype", "torch_dtype")]
    if "float32" in dtypes and "quantization_config" not in config:
        weights //= 2  # vLLM loads them with 16 bits
    heads = text.get("num_attention_heads") or 1
    cache_heads = text.get("num_key_value_heads") or heads
    head = text.get("head_dim") or text.get("hidden_size", 0) // heads
    layer = 2 * cache_heads * head * cache_bytes
    if text.get("kv_lora_rank"):  # MLA keeps one short vector, and each card has all of it
        layer = (text["kv_lora_rank"] + text.get("qk_rope_head_dim", 0)) * cache_bytes
        cache_heads = 1
    full, sliding, recurrent = _count_layers(text)
    state = 4 * text.get("linear_num_value_heads", 0) * text.get("linear_value_head_dim", 0)
    state *= text.get("linear_key_head_dim", 0)
    recording = full * layer * text.get("max_source_positions", 0)  # Whisper keeps what it heard
    working_space = IMAGE_WORKING_SPACE if "vision_config" in config else TEXT_WORKING_SPACE
    return ModelSize(
        weights,
        working_space if generates_text else ENCODER_WORKING_SPACE,
        generates_text,
        text.get("max_position_embeddings") or ModelSize().context,
        heads,
        cache_heads,
        token_cache=full * layer,
        window_cache=sliding * layer,
        window=text.get("sliding_window") or 0,
        state_cache=KEPT_STATES * recurrent * state + recording,
    )


def _count_layers(text: Json) -> tuple[int, int, int]:
    """The layers that keep every token, that keep a window, and that keep a state."""
    model_type = str(text.get("model_type", ""))
    count = text.get("num_hidden_layers", 0)
    if re.search("bert|mpnet|new$|gte", model_type):  # an encoder keeps no cache
        return 0, 0, 0
    if kinds := text.get("layer_types"):
        kinds = kinds[: len(kinds) - (text.get("num_kv_shared_layers") or 0)]
        full = sum(kind in ("full_attention", "attention") for kind in kinds)
        sliding = kinds.count("sliding_attention")
        return full, sliding, len(kinds) - full - sliding
    if pattern := text.get("hybrid_override_pattern"):
        return pattern.count("*"), 0, pattern.count("M")
    if interval := text.get("full_attention_interval"):
        return count // interval, 0, count - count // interval
    if model_type.startswith("gemma3"):  # its first configs leave the pattern out
        full = count // text.get("sliding_window_pattern", 6)
        return full, count - full, 0
    return count, 0, 0


def corrected(size: ModelSize, log: str, width: int, memory: int | None) -> ModelSize:
    """The size as the log of a start shows it, even of a start that failed.

    `memory` is what the engine had on each card, or None if that is not certain.
    """
    logged = {
        name: float(found[-1].replace(",", "").rstrip("."))
        for name, pattern in _LOGGED.items()
        if (found := re.findall(pattern, log))
    }
    if "weights" not in logged:
        return size
    weights, cache = round(logged["weights"] * GIB), round(logged.get("cache", 0) * GIB)
    size = msgspec.structs.replace(size, weights=weights * width, is_measured=True)
    if cache and memory:
        size = msgspec.structs.replace(size, working_space=max(memory - weights - cache, 0))
    expected = size.cache_for(int(logged.get("context", 0)), width) * logged.get("sequences", 0)
    if cache <= 0 or not expected:
        return size
    factor = cache / expected
    return msgspec.structs.replace(
        size,
        token_cache=size.token_cache * factor,
        window_cache=size.window_cache * factor,
        state_cache=size.state_cache * factor,
    )
