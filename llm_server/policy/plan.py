"""The policy's entry point: a request's body to the engine's job, or a refusal."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import orjson

from llm_server.config.limits import Limits
from llm_server.config.settings import Config, Price
from llm_server.policy import speech
from llm_server.policy.catalog import Catalog
from llm_server.policy.changes import Changes
from llm_server.policy.dialects import DIALECTS
from llm_server.policy.dialects.base import Dialect
from llm_server.policy.model import Model
from llm_server.policy.prompt_size import prefix_hashes
from llm_server.policy.spellings import respelled
from llm_server.policy.steps import cost, engine, inputs, output, placing, search
from llm_server.policy.steps.draft import Draft
from llm_server.policy.validation import pick, request_schema
from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.events import Json
from llm_server.protocol.job import Job
from llm_server.protocol.replies.base import ReplyOptions

# Each changes the draft, or raises. They run in this order.
STEPS_FOR_TEXT = (
    output.apply_operators_values,
    inputs.read_input,
    placing.choose_by_ability,
    output.read_samplers,
    output.set_length,
    output.shape_reply,
    output.set_choices,
    placing.choose_by_fields,
    engine.fit_to_engine,
    cost.bound_grammars,
    inputs.drop_oldest_turns,
    cost.measure_prompt,
    placing.choose_by_size,
    cost.measure_reply,
    engine.write_job,
)
STEPS_FOR_OTHERS = (  # embeddings, ranking and counting
    placing.choose_by_route,
    search.refuse_foreign_ids,
    search.fill_blanks,
    search.read_instruction,
    search.lower_caps,
    search.cut_long_documents,
    inputs.read_input,
    placing.choose_by_fields,
    engine.fit_to_engine,
    cost.measure_prompt,
    placing.choose_by_size,
    cost.measure_reply,
    engine.write_job,
)
STEPS_FOR_SPEECH = (speech.read_recording, engine.write_job)
_SHAPE_THE_PROMPT = (*sorted(engine.FOR_TEMPLATES), "suffix")  # beside the text itself


@dataclass(slots=True)
class Plan:
    """All that policy has decided about one request."""

    job: Job
    model: Model
    reply: ReplyOptions
    width: int  # the slots that one of its prompts takes
    idle_lane: bool
    limit_field: str | None  # the field that set the output limit, if the client did
    price: Price | None = None
    sizes: Sequence[int] = ()  # each prompt's likely tokens
    exact_sizes: bool = False  # the prompts are token ids
    prefix_hashes: str | None = None
    least_output: int = 0  # the tokens that each choice is made to reach
    new_images: int = 0  # in the user's latest message
    changes: Changes = field(default_factory=Changes)  # a refusal by the engine can add to them
    grammar_ms: float = 0  # how long its grammars will stop the engine's streams
    bulk_bytes: int = 0  # about the most that its logprobs or embeddings can take


def plan_request(
    dialect: Dialect,
    body: Json,
    limits: Sequence[Limits],
    salt: str,
    catalog: Catalog,
    config: Config,
    changes: Changes,
    as_fallback: bool = False,
) -> Plan:
    body = _checked(dialect, body, config, changes)
    model = _model_for(dialect, body.get("model", ""), limits, catalog, changes)
    if model.settings.fallback_only and not as_fallback:
        cause = f"The model `{model.id}` only stands in for others, so you cannot ask for it."
        raise ApiError(404, "model_not_found", cause, "model")
    limits = model.with_own_limits(limits)
    reasoning_field = model.settings.reasoning_field or config.reasoning_field
    reply = ReplyOptions(model.id, reasoning_field=reasoning_field, context_length=model.context)
    job = Job(dialect.operation, model.id, b"", tokenizer=model.settings.tokenizer)
    try:
        body = dialect.translate(body, reply, changes)
        draft = Draft(body, model, limits, salt, config, changes, job, reply)
        steps = STEPS_FOR_TEXT if job.operation.generates else STEPS_FOR_OTHERS
        for step in STEPS_FOR_SPEECH if job.operation.takes_audio else steps:
            step(draft)
    except ApiError as error:
        raise dialect.in_own_words(error, changes.names) from None
    return _plan_of(draft)


def _checked(dialect: Dialect, body: Json, config: Config, changes: Changes) -> Json:
    """The fields that the route knows, under our names for them, and each within its range."""
    schema = request_schema(dialect.schema)
    if dialect.operation.generates or dialect.operation.takes_messages:
        body = respelled(body, schema.fields, changes)
    if dialect.operation.takes_audio:  # its bytes are no JSON
        if not isinstance(audio := body.get("file"), bytes):
            raise invalid("file", "send the recording as the file of a multipart form")
        return schema.accept(body | {"file": ""}, config.out_of_range, changes) | {"file": audio}
    try:
        return schema.accept(body, config.out_of_range, changes)
    except ApiError as error:
        respelt = {
            ours: theirs
            for ours, theirs in changes.names.items()
            if ours in body and theirs != dialect.names.get(ours)
        }
        raise dialect.in_own_words(error, respelt) if respelt else error from None


def _model_for(
    dialect: Dialect, name: str, limits: Sequence[Limits], catalog: Catalog, changes: Changes
) -> Model:
    model = catalog.resolve(name, dialect.operation, limits)
    may_serve = model.task_is_unknown and name in model.names
    if dialect.operation not in model.operations and not may_serve:
        routes = ", ".join(known.path for known in DIALECTS if known.operation in model.operations)
        raise invalid("model", f"`{model.id}` does not serve {dialect.path}; it serves {routes}")
    if name and name not in model.names:
        if catalog.find(name, limits) or dialect.operation.takes_audio:
            changes.note("model", f"read as {model.id}")
        else:
            changes.change("model", "replaced by the catch-all model")
    return model


def _plan_of(draft: Draft) -> Plan:
    job, model, sizes, hashes = draft.job, draft.model, draft.sizes, None
    if job.operation.generates and sizes.text:
        shapes_prompt = pick(draft.fields, *_SHAPE_THE_PROMPT)
        hashes = prefix_hashes(sizes.text, orjson.dumps([draft.salt, model.id, shapes_prompt]))
    return Plan(
        job,
        model,
        draft.reply,
        width=(draft.width or job.n) if job.operation.uses_model else 0,
        idle_lane=draft.body.get("service_tier") == "flex",
        limit_field=draft.limit_field,
        price=speech.price_of(draft) if job.audio else model.settings.price,
        sizes=[min(size, model.context or size) for size in sizes.likely],
        exact_sizes=sizes.exact,
        prefix_hashes=hashes,
        least_output=job.max_tokens if draft.fields.get("ignore_eos") else job.min_tokens,
        new_images=draft.new_images,
        changes=draft.changes,
        grammar_ms=draft.grammar_ms,
        bulk_bytes=draft.bulk_bytes,
    )
