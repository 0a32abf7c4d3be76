"""The policy's entry point: a request's body to the engine's job, or a refusal."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import orjson

from llm_server.config.settings import Config, Limits
from llm_server.policy import quirks, sampling, tools
from llm_server.policy.abilities import within_abilities
from llm_server.policy.catalog import Catalog, Model, tightest
from llm_server.policy.changes import Changes
from llm_server.policy.dialects import DIALECTS
from llm_server.policy.dialects.base import Dialect
from llm_server.policy.formats import PLAIN, as_completion
from llm_server.policy.grammar_cost import MAX_READING_MS, QUICK_READING_MS
from llm_server.policy.messages import Conversation
from llm_server.policy.prompt_size import PromptSizes, marks, tokens_by_bytes
from llm_server.policy.quirks import Quirk
from llm_server.policy.spellings import respelled
from llm_server.policy.validation import note_dropped, out_of_bounds, pick, request_schema
from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.events import Json
from llm_server.protocol.job import TOKENIZER_OPTIONS, Job, Operation
from llm_server.protocol.replies.base import ReplyOptions

MAX_PROMPTS = 1024
MAX_TOKENIZED_BYTES = 512 * 1024
MAX_INPUTS = 2048  # of embeddings, or documents to rank
MAX_INPUTS_AT_ONCE = 128
MAX_ECHOED_LOGPROBS = 300_000
LOGPROB_BYTES = 70
WIDE_EMBEDDING = 4096
# No text has 32 bytes a token, so a prompt of 8 times the context by our estimate cannot fit.
HOPELESS_CONTEXTS, HOPELESS_TOKENS = 8, 1_000_000

_STREAM_OPTIONS = frozenset({"include_usage"})
_TEMPLATE_SWITCHES = frozenset(
    {"enable_thinking", "thinking", "preserve_thinking", "clear_thinking"}
)
_FOR_TEMPLATES = frozenset(
    {"add_generation_prompt", "continue_final_message", "chat_template_kwargs", "documents"}
)
_OF_INPUTS = (
    *("encoding_format", "dimensions", "truncate_prompt_tokens", "query", "max_tokens_per_doc"),
    *TOKENIZER_OPTIONS,
)


@dataclass(slots=True)
class Plan:
    """All that policy has decided about one request."""

    job: Job
    model: Model
    reply: ReplyOptions
    width: int  # the slots that one of its prompts takes
    idle_lane: bool
    limit_field: str | None  # the field that set the output limit, if the client did
    affinity: str | None = None  # not used: `marks` show which conversation it continues
    sizes: Sequence[int] = ()  # each prompt's likely tokens
    exact_sizes: bool = False  # the prompts are token ids
    marks: str | None = None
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
) -> Plan:
    schema = request_schema(dialect.schema)
    if dialect.operation.generates or dialect.operation.takes_messages:
        body = respelled(body, schema.fields, changes)
    try:
        body = schema.accept(body, config.out_of_range, changes)
    except ApiError as error:
        respelt = {
            ours: theirs
            for ours, theirs in changes.names.items()
            if ours in body and theirs != dialect.names.get(ours)
        }
        raise dialect.in_own_words(error, respelt) if respelt else error from None
    model = catalog.resolve(body.get("model", ""), dialect.operation, limits)
    if dialect.operation not in model.operations:
        routes = ", ".join(known.path for known in DIALECTS if known.operation in model.operations)
        raise invalid("model", f"`{model.id}` does not serve {dialect.path}; it serves {routes}")
    if body.get("model") and body["model"] not in model.names:
        if catalog.find(body["model"], limits):
            changes.note("model", f"read as {model.id}")
        else:
            changes.change("model", "replaced by the catch-all model")
    reply = ReplyOptions(
        model.id,
        reasoning_field=model.settings.reasoning_field or config.reasoning_field,
        context_length=model.context,
    )
    planner = _Planner(dialect.operation, model, limits, config, changes)
    try:
        return planner.plan(dialect.translate(body, reply, changes), salt, reply)
    except ApiError as error:
        raise dialect.in_own_words(error, changes.names) from None


class _Planner:
    """Builds one Plan, from a request in chat's or completions' fields."""

    def __init__(
        self,
        operation: Operation,
        model: Model,
        limits: Sequence[Limits],
        config: Config,
        changes: Changes,
    ) -> None:
        self._model = model
        self._limits = limits
        self._config = config
        self._changes = changes
        self._job = Job(operation, model.id, b"", tokenizer=model.settings.tokenizer)
        self._sizes = PromptSizes()
        self._new_images = 0

    def plan(self, body: Json, salt: str, reply: ReplyOptions) -> Plan:
        job, model = self._job, self._model
        generates = job.operation.generates
        if generates:
            body = sampling.with_model_values(body, model.settings, self._changes)
        fields = self._input_fields(body)
        limit_field, width = None, int(job.operation.uses_model)
        if generates:
            fields |= sampling.sampler_fields(body, self._changes)
            fields |= tools.format_fields(body, self._changes)
            limit_field = self._set_output(body, reply)
            width = self._set_batches(body, fields)
        elif job.operation.uses_model:
            job.prompts_at_once = min(job.prompts, model.widest, MAX_INPUTS_AT_ONCE)
        spec = self._prompt_format() if "messages" in fields else None
        rendered = bool(spec) or ("messages" in fields and model.worker_renders)
        known = [] if rendered else model.quirks
        text_only = rendered or not model.abilities.images
        fields = self._adapted(fields, [Quirk.NO_IMAGES, *known] if text_only else known)
        fields = within_abilities(fields, model, self._used_by_us(rendered), self._changes)
        grammar_ms = self._fit_grammars(fields) if generates else 0
        if "messages" in fields:
            self._measure_chat(fields)
        self._refuse_if_hopeless(max(self._sizes.by_bytes, default=0))
        if model.abilities.takes("cache_salt") and job.operation.uses_model:
            fields["cache_salt"] = salt
        if adapter := model.settings.adapter:
            job.adapter = adapter.path or adapter.hub
        job.context = model.context if model.worker_renders else None
        job.keep_stop = bool(fields.get("include_stop_str_in_output"))
        job.body = orjson.dumps({"model": model.id, **fields})
        if spec:
            job = as_completion(job, spec, model.abilities)
        for name in reply.echo.keys() & {"temperature", "top_p", "max_output_tokens"}:
            reply.echo[name] = job.max_tokens if name == "max_output_tokens" else fields.get(name)
        idle_lane = body.get("service_tier") == "flex"
        job.prompt_estimate = reply.prompt_estimate = self._estimate()
        seed = orjson.dumps([salt, model.id, pick(fields, *_FOR_TEMPLATES, "suffix")])
        return Plan(
            *(job, model, reply, width, idle_lane, limit_field),
            sizes=[min(size, model.context or size) for size in self._sizes.likely],
            exact_sizes=self._sizes.exact,
            marks=marks(self._sizes.text, seed) if generates and self._sizes.text else None,
            least_output=job.max_tokens if fields.get("ignore_eos") else job.min_tokens,
            new_images=self._new_images,
            changes=self._changes,
            grammar_ms=grammar_ms,
            bulk_bytes=self._count_logprobs(fields) * LOGPROB_BYTES + self._embedding_bytes(fields),
        )

    def _fit_grammars(self, fields: Json) -> float:
        """How long they stop the engine's streams at a time. It reads them anew for each prompt."""
        if not self._model.abilities.takes("structured_outputs"):  # the estimates are vLLM's
            return 0
        job, each = self._job, tools.grammar_reading_ms(fields)
        if each <= QUICK_READING_MS:
            if each:
                job.prompts_at_once = min(job.prompts_at_once, int(QUICK_READING_MS / each))
            return each * job.prompts_at_once
        if job.prompts > 1 and each * job.prompts > MAX_READING_MS:
            raise invalid(job.input_field, "this output format is too slow for so many prompts")
        return each * job.prompts

    def _embedding_bytes(self, fields: Json) -> int:
        if self._job.operation is not Operation.EMBEDDINGS:
            return 0
        each = 6 if fields.get("encoding_format") == "base64" else 22
        return int(self._job.prompts * fields.get("dimensions", WIDE_EMBEDDING) * each)

    def _refuse_if_hopeless(self, largest: int) -> None:
        """Before the engine's request is made, which takes several copies of a huge prompt."""
        context = self._model.context
        if not (context and self._job.operation.uses_model):
            return
        if largest > max(HOPELESS_CONTEXTS * context, HOPELESS_TOKENS):
            limit = f"This model's maximum context length is {context} tokens"
            message = f"{limit}, and the prompt has about {largest}."
            raise ApiError(400, "context_length_exceeded", message, self._job.input_field)

    def _count_logprobs(self, fields: Json) -> int:
        """The most that the reply can hold."""
        job, asked = self._job, fields.get("logprobs")
        if asked is None or asked is False:
            return 0
        each = 1 + int(fields.get("top_logprobs", 0) if asked is True else asked)
        echoed = min(max(self._sizes.likely), self._model.context or 2**31) if job.echoed else 0
        if echoed * each > MAX_ECHOED_LOGPROBS:  # the engine sends them all in one piece
            cause = f"a prompt's tokens x (1 + logprobs) may be {MAX_ECHOED_LOGPROBS:,} at most"
            raise invalid("echo", f"{cause}; lower `logprobs`")
        return (echoed + job.max_tokens) * each * job.sequences

    def _prompt_format(self) -> Json | None:
        """None where the engine or its worker renders it. Counting for an engine, we must guess."""
        abilities = self._model.abilities
        ours = not abilities.chat or not (self._job.operation.uses_model or abilities.counts)
        ours = ours and not self._model.worker_renders
        return self._model.settings.prompt_format or (PLAIN if ours else None)

    def _adapted(self, fields: Json, known: Sequence[Quirk]) -> Json:
        for quirk in known:
            if changed := quirks.adapt(quirk, fields, self._new_images):
                quirks.report(quirk, self._changes)
                fields = pick({**fields, **changed}, *fields)
        return fields

    def _used_by_us(self, rendered: bool) -> frozenset[str]:
        """Fields that stay although the engine does not know them."""
        used = _FOR_TEMPLATES if rendered else frozenset()
        if not self._job.operation.uses_model:
            return used | frozenset(TOKENIZER_OPTIONS)
        return used | {self._job.operation.input_field}

    def _tightest(self, name: str, *others: int | None) -> int | None:
        return tightest(*(getattr(own, name) for own in self._limits), *others)

    def _input_fields(self, body: Json) -> Json:
        operation = self._job.operation
        if operation is Operation.DETOKENIZE:
            return {"tokens": list(map(int, body["tokens"]))}  # JSON Schema takes 1.0 for 1
        if not operation.uses_model and ("messages" in body) == ("prompt" in body):
            raise invalid("messages", "give either messages or a prompt")
        if "messages" in body:
            return self._conversation_fields(body)
        name = "prompt" if operation.takes_messages else operation.input_field
        prompts = _prompts(name, body[name], MAX_PROMPTS if operation.generates else MAX_INPUTS)
        if not self._model.abilities.batches and not isinstance(prompts[0], str):
            raise invalid(name, "this model's engine takes text, not token ids")
        self._job.prompts = len(prompts)
        self._sizes = PromptSizes.of_prompts(prompts, body.get("suffix", "").encode())
        if not operation.generates:
            cut = body.get("truncate_prompt_tokens")
            most = self._model.context if cut == -1 else cut
            self._sizes = self._sizes.pooled(body.get("query", "").encode(), most)
        if body.get("echo"):
            self._job.echoed = [
                len(prompt) if isinstance(prompt, str) else None for prompt in prompts
            ]
        return pick(body, name, *_OF_INPUTS)

    def _conversation_fields(self, body: Json) -> Json:
        conversation = Conversation(body["messages"], self._changes)
        settings, self._new_images = self._model.settings, conversation.new_images
        if self._job.operation is Operation.TOKENIZE:  # its reply spells the whole prompt out
            if (settings.prompt_format or {}).keys() & {"opening", "template", "system"}:
                raise invalid("messages", "this model's prompt format is private; send a `prompt`")
            if len(orjson.dumps(body)) > MAX_TOKENIZED_BYTES:
                raise invalid("messages", f"at most {MAX_TOKENIZED_BYTES} bytes can be tokenized")
        elif settings.system_prompt:
            conversation.add_system_prompt(settings.system_prompt)
        fields = {
            "messages": conversation.messages,
            **tools.tool_fields(body, self._changes),
            **pick(body, "documents", "add_generation_prompt", "continue_final_message"),
        }
        if not self._job.operation.generates:
            fields |= pick(body, *TOKENIZER_OPTIONS)
        if conversation.prefilled:
            fields["continue_final_message"] = True
        if fields.get("continue_final_message"):
            fields.setdefault("add_generation_prompt", False)
        if switches := self._switches(body.get("chat_template_kwargs", {})):
            fields["chat_template_kwargs"] = switches
        return fields

    def _switches(self, given: Json) -> Json:
        """Only true or false gets through, since a template would run any text that it is given."""
        added = (*self._config.template_switches, *self._model.settings.template_switches)
        allowed = _TEMPLATE_SWITCHES.union(added) if given else _TEMPLATE_SWITCHES
        note_dropped(given, allowed, "chat_template_kwargs", self._changes)
        switches = pick(given, *sorted(allowed)) if given else {}
        for name, value in switches.items():
            if value in ("true", "false"):  # from a settings page that has only text fields
                switches[name] = value == "true"
            elif not isinstance(value, bool):
                raise invalid(f"chat_template_kwargs.{name}", "this must be true or false")
        return switches

    def _measure_chat(self, fields: Json) -> None:
        texts = (one["content"] for one in fields["messages"] if isinstance(one["content"], str))
        self._refuse_if_hopeless(tokens_by_bytes(sum(map(len, texts))))
        self._sizes = PromptSizes.of_chat(fields)

    def _set_output(self, body: Json, reply: ReplyOptions) -> str | None:
        job, changes = self._job, self._changes
        cap = self._tightest("max_output_tokens", self._model.context)
        job.max_tokens, limit_field = sampling.output_limit(
            body, cap, job.operation.takes_messages, self._config.out_of_range, changes
        )
        job.min_tokens = min(body.get("min_tokens", 0), job.max_tokens)
        if job.min_tokens < body.get("min_tokens", 0):
            changes.change("min_tokens", f"capped at {job.max_tokens}")
        if job.min_tokens and not self._model.abilities.takes("min_tokens"):
            changes.change("min_tokens", "dropped: this model's engine does not take it")
            job.min_tokens = 0
        if changes.strict and limit_field:
            job.exact_within = self._model.context or 2**31
        job.stops = sampling.stops(body, self._model.settings, changes)
        job.stream = body.get("stream", False)
        if "stream_options" in body and not job.stream:
            changes.note("stream_options", "dropped: this is not a stream")
        note_dropped(body.get("stream_options", {}), _STREAM_OPTIONS, "stream_options", changes)
        reply.include_usage = bool(body.get("stream_options", {}).get("include_usage"))
        reply.tools |= {name: {} for name in tools.custom_tools(body)}
        reply.legacy_functions = tools.uses_legacy_functions(body)
        return limit_field

    def _set_batches(self, body: Json, fields: Json) -> int:
        job = self._job
        job.n = body.get("n", 1)
        most = self._tightest("concurrent", self._model.widest) or 1
        if body.get("service_tier") == "flex":
            most = min(most, max(1, min(engine.slots for engine in self._model.engines) // 2))
        if not self._model.abilities.batches:
            most = 1
        if job.n > most:
            rules = self._config.out_of_range
            job.n = fields["n"] = out_of_bounds("n", job.n, most, rules, self._changes)
        job.prompts_at_once = min(job.prompts, most // job.n)
        return int(job.n)

    def _estimate(self) -> int:
        if not self._job.operation.uses_model:
            return 0
        most, largest = self._tightest("max_prompt_tokens"), max(self._sizes.by_bytes)
        if most and largest > most:
            message = f"The prompt is about {largest} tokens; your limit is {most}."
            raise ApiError(400, "context_length_exceeded", message, self._job.input_field)
        # Whether a prompt fits is the engine's decision, but it never reads more than its context.
        return sum(min(size, self._model.context or size) for size in self._sizes.by_bytes)


def _prompts(name: str, value: str | list[object], most: int) -> list[str] | list[list[int]]:
    kinds = {str} if isinstance(value, str) else set(map(type, value))
    if kinds not in ({str}, {int}, {list}):
        raise invalid(name, "a list must hold only texts, only token ids, or only lists of ids")
    prompts = [value] if isinstance(value, str) or kinds == {int} else value
    if len(prompts) > most:
        raise invalid(name, f"{len(prompts)} prompts is greater than the maximum of {most}")
    return prompts  # type: ignore[return-value]
