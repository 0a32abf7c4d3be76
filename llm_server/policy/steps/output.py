"""Decides what the model is to write: how it samples, how much, and how many choices."""

from llm_server.policy import sampling, tools
from llm_server.policy.steps.draft import Draft
from llm_server.policy.validation import note_dropped, out_of_bounds

_STREAM_OPTIONS = frozenset({"include_usage"})


def apply_operators_values(draft: Draft) -> None:
    draft.body = sampling.with_model_values(draft.body, draft.model.settings, draft.changes)


def read_samplers(draft: Draft) -> None:
    draft.fields |= sampling.sampler_fields(draft.body, draft.changes)
    draft.fields |= tools.format_fields(draft.body, draft.changes)


def set_length(draft: Draft) -> None:
    body, job, model, changes = draft.body, draft.job, draft.model, draft.changes
    cap = draft.tightest("max_output_tokens", model.context)
    job.max_tokens, draft.limit_field = sampling.output_limit(
        body, cap, job.operation.takes_messages, draft.config.out_of_range, changes
    )
    job.min_tokens = min(body.get("min_tokens", 0), job.max_tokens)
    if job.min_tokens < body.get("min_tokens", 0):
        changes.change("min_tokens", f"capped at {job.max_tokens}")
    if job.min_tokens and not model.abilities.takes("min_tokens"):
        changes.change("min_tokens", "dropped: this model's engine does not take it")
        job.min_tokens = 0
    if changes.strict and draft.limit_field:
        job.exact_within = model.context or 2**31
    job.stops = sampling.stops(body, model.settings, changes)


def shape_reply(draft: Draft) -> None:
    body, reply, options = draft.body, draft.reply, draft.body.get("stream_options", {})
    draft.job.stream = body.get("stream", False)
    if "stream_options" in body and not draft.job.stream:
        draft.changes.note("stream_options", "dropped: this is not a stream")
    note_dropped(options, _STREAM_OPTIONS, "stream_options", draft.changes)
    reply.include_usage = bool(options.get("include_usage"))
    reply.tools |= {name: {} for name in tools.custom_tools(body)}
    reply.legacy_functions = tools.uses_legacy_functions(body)


def set_choices(draft: Draft) -> None:
    """Each choice takes a slot, so `n` and the prompts that run at a time are bounded together."""
    job, model = draft.job, draft.model
    job.n = draft.body.get("n", 1)
    most = draft.tightest("concurrent", model.widest) or 1
    if draft.body.get("service_tier") == "flex":
        most = min(most, max(1, min(engine.slots for engine in model.engines) // 2))
    if not model.abilities.lists:
        most = 1
    if job.n > most:
        rules = draft.config.out_of_range
        job.n = draft.fields["n"] = out_of_bounds("n", job.n, most, rules, draft.changes)
    job.prompts_at_once = min(job.prompts, most // job.n)
