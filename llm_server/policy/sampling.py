"""Samplers, stops and the output limit."""

from collections.abc import Mapping

from llm_server.config.settings import ModelSettings
from llm_server.policy.changes import Changes
from llm_server.policy.field_quirks import EFFORTS
from llm_server.policy.formats import STOP_SETS
from llm_server.policy.validation import out_of_bounds
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json

FALLBACK_OUTPUT_TOKENS = 8192  # where neither the tier nor the engine gives a cap
COMPLETION_OUTPUT_TOKENS = 16  # OpenAI's default
# More than 1024 tokens of bad words kill vLLM's engine, and it tokenizes each word twice.
MAX_BAD_WORD_BYTES = 500

_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens", "max_new_tokens")
_SAMPLERS = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "seed", "n", "logprobs", "top_logprobs"}
    | {"frequency_penalty", "presence_penalty", "repetition_penalty", "length_penalty"}
    | {"logit_bias", "allowed_token_ids", "stop_token_ids", "bad_words", "ignore_eos"}
    | {"include_stop_str_in_output", "skip_special_tokens", "spaces_between_special_tokens"}
    | {"add_special_tokens", "return_tokens_as_token_ids", "echo", "suffix"}
    | {"reasoning_effort", "include_reasoning", "thinking_token_budget"}
)


def with_model_values(body: Json, settings: ModelSettings, changes: Changes) -> Json:
    if not settings.defaults and not settings.forced:
        return body
    merged = {**settings.defaults, **body}
    if "max_tokens" not in body and any(body.get(name, 0) > 0 for name in _LIMIT_FIELDS):
        merged.pop("max_tokens", None)
    for name, value in settings.forced.items():
        for field in _LIMIT_FIELDS if name == "max_tokens" else (name,):
            if body.get(field, value) != value:
                changes.change(field, f"set to {value} by the operator")
            merged.pop(field, None)
        merged[name] = value
    return merged


def sampler_fields(body: Json, changes: Changes) -> Json:
    if body.get("use_beam_search"):
        raise invalid("use_beam_search", "beam search is not offered")
    fields = {
        name: value
        for name, value in body.items()
        if name in _SAMPLERS and value not in ([], {}, "")
    }
    if fields.get("top_p") == 0:
        changes.change("top_p", "raised to 0.01")
        fields["top_p"] = 0.01
    if fields.get("temperature") == 0 and fields.get("n", 1) > 1:
        changes.change("temperature", "raised to 0.01, since n is more than 1")
        fields["temperature"] = 0.01
    if fields.get("repetition_penalty") == 0:
        changes.change("repetition_penalty", "dropped: 0 means off")
        del fields["repetition_penalty"]
    if fields.get("reasoning_effort", "none") not in EFFORTS:
        changes.change("reasoning_effort", "dropped: an unknown value")
        del fields["reasoning_effort"]
    if "top_logprobs" in fields and not fields.get("logprobs"):
        report = changes.change if fields.pop("top_logprobs") else changes.note
        report("top_logprobs", "dropped: logprobs is off")
    if bias := fields.get("logit_bias"):
        fields["logit_bias"] = {token: max(-100, min(100, by)) for token, by in bias.items()}
        if fields["logit_bias"] != bias:
            changes.change("logit_bias", "clamped to -100..100")
    if words := fields.get("bad_words"):
        if not all(word.strip() for word in words):
            raise invalid("bad_words", "a word is empty")
        if sum(len(word.encode()) + 2 for word in words) > MAX_BAD_WORD_BYTES:
            raise invalid(
                "bad_words", f"the words are longer than {MAX_BAD_WORD_BYTES} bytes in all"
            )
    return fields


def stops(body: Json, settings: ModelSettings, changes: Changes) -> list[str]:
    given = body.get("stop", [])
    if given == [] and not (settings.stop or settings.stop_sets):
        return []
    given = [given] if isinstance(given, str) else given
    if not all(given):
        changes.note("stop", "dropped where empty")
    from_sets = (stop for name in settings.stop_sets for stop in STOP_SETS[name])
    return list(dict.fromkeys([*filter(None, given), *settings.stop, *from_sets]))


def output_limit(
    body: Json, cap: int | None, is_chat: bool, out_of_range: Mapping[str, str], changes: Changes
) -> tuple[int, str | None]:
    """The limit for each choice, and the field that asked for it."""
    asked = {name: body[name] for name in _LIMIT_FIELDS if name in body}
    if asked.get("max_tokens") == 0 and not body.get("echo"):
        asked["max_tokens"] = out_of_bounds("max_tokens", 0, 1, out_of_range, changes)
    for alias in ("max_completion_tokens", "max_new_tokens"):
        if asked.get(alias, 1) < 1:
            changes.change(alias, "dropped: not positive")
            del asked[alias]
    if not asked:
        default = (cap or FALLBACK_OUTPUT_TOKENS) if is_chat else COMPLETION_OUTPUT_TOKENS
        return min(default, cap or default), None
    field = "max_completion_tokens"
    if field not in asked:
        field = max(asked, key=asked.__getitem__)
    for other, value in asked.items():
        if value != asked[field]:
            changes.change(other, f"overridden by {field}")
    cap = cap or 2**24  # keeps the store's sums exact
    if asked[field] > cap:
        changes.change(field, f"capped at {cap}")
    return min(asked[field], cap), field
