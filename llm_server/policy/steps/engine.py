"""Fits the request to what this model's engine takes, and writes the engine's request."""

import orjson

from llm_server.policy import quirks
from llm_server.policy.abilities import within_abilities
from llm_server.policy.field_quirks import with_known_changes
from llm_server.policy.formats import PLAIN, as_completion
from llm_server.policy.quirks import Quirk
from llm_server.policy.steps.draft import Draft
from llm_server.policy.validation import pick
from llm_server.protocol.job import TOKENIZER_OPTIONS

FOR_TEMPLATES = frozenset(
    {"add_generation_prompt", "continue_final_message", "chat_template_kwargs", "documents"}
)


def fit_to_engine(draft: Draft) -> None:
    model, operation, is_chat = draft.model, draft.job.operation, "messages" in draft.fields
    if is_chat:
        # With no template at hand we guess the plain format: for an engine that takes no chats, or
        # to count tokens for one that does not count.
        guessed = not model.abilities.chat or not (operation.uses_model or model.abilities.counts)
        guessed = guessed and not model.worker_renders
        draft.prompt_format = model.settings.prompt_format or (PLAIN if guessed else None)
    we_render = bool(draft.prompt_format) or (is_chat and model.worker_renders)

    known = [] if we_render else model.quirks
    text_only = we_render or not model.abilities.images
    for quirk in [Quirk.NO_IMAGES, *known] if text_only else known:
        if changed := quirks.adapt(quirk, draft.fields, draft.new_images):
            quirks.report(quirk, draft.changes)
            draft.fields = pick({**draft.fields, **changed}, *draft.fields)

    used_by_us = frozenset([operation.input_field] if operation.uses_model else TOKENIZER_OPTIONS)
    used_by_us |= FOR_TEMPLATES if we_render else frozenset()
    draft.fields = within_abilities(draft.fields, model, used_by_us, draft.changes)


def write_job(draft: Draft) -> None:
    job, model, fields, echo = draft.job, draft.model, draft.fields, draft.reply.echo
    if model.any_takes("cache_salt") and job.operation.uses_model and not job.audio:
        fields["cache_salt"] = draft.salt
    if adapter := model.settings.adapter:
        job.adapter = adapter.path or adapter.hub
    job.context = model.context if model.worker_renders else None
    job.keep_stop = bool(fields.get("include_stop_str_in_output"))
    job.body = orjson.dumps({"model": model.id, **fields})
    if draft.prompt_format:
        draft.job = as_completion(job, draft.prompt_format, model.abilities)
    if model.common_quirks:
        draft.job = with_known_changes(draft.job, model.common_quirks, draft.changes)
    for name in echo.keys() & {"temperature", "top_p", "max_output_tokens"}:
        echo[name] = job.max_tokens if name == "max_output_tokens" else fields.get(name)
