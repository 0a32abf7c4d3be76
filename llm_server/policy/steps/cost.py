"""Estimates what a request will cost, and refuses one that would cost too much."""

from llm_server.config.limits import Tier
from llm_server.policy import tools
from llm_server.policy.grammar_cost import MAX_READING_MS, QUICK_READING_MS
from llm_server.policy.prompt_size import PromptSizes, tokens_by_bytes
from llm_server.policy.steps.draft import Draft
from llm_server.protocol.errors import ApiError, invalid
from llm_server.protocol.job import Operation

MAX_ECHOED_LOGPROBS = 300_000
LOGPROB_BYTES = 70
WIDE_EMBEDDING = 4096
# No text has 32 bytes a token, so a prompt of 8 times the context by our estimate cannot fit.
HOPELESS_CONTEXTS, HOPELESS_TOKENS = 8, 1_000_000
_MAY_HAVE_GRAMMARS = frozenset({"structured_outputs", "response_format", "tools"})


def bound_grammars(draft: Draft) -> None:
    """vLLM stops all its streams while it reads a grammar, and reads it anew for each prompt."""
    if _MAY_HAVE_GRAMMARS.isdisjoint(draft.fields):
        return
    if not draft.model.any_takes("structured_outputs"):  # the estimates are vLLM's
        return
    factor = max([one.grammar_factor for one in draft.limits if isinstance(one, Tier)] or [1])
    job, each = draft.job, tools.grammar_reading_ms(draft.fields, factor)
    if each > QUICK_READING_MS:
        if job.prompts > 1 and each * job.prompts > factor * MAX_READING_MS:
            raise invalid(job.input_field, "this output format is too slow for so many prompts")
        draft.grammar_ms = each * job.prompts
    elif each:
        job.prompts_at_once = min(job.prompts_at_once, int(QUICK_READING_MS / each))
        draft.grammar_ms = each * job.prompts_at_once


def measure_prompt(draft: Draft) -> None:
    job, context = draft.job, draft.model.context
    if not job.operation.uses_model:
        return
    if messages := draft.fields.get("messages"):
        # Looked at first, since measuring takes several copies of a huge prompt.
        texts = [one["content"] for one in messages if isinstance(one["content"], str)]
        _refuse_if_hopeless(draft, tokens_by_bytes(sum(map(len, texts))))
        draft.sizes = PromptSizes.of_chat(draft.fields, draft.model.image_rule)
    _refuse_if_hopeless(draft, largest := max(draft.sizes.by_bytes))
    if (most := draft.tightest("max_prompt_tokens")) and largest > most:
        message = f"The prompt is about {largest} tokens; your limit is {most}."
        raise ApiError(400, "context_length_exceeded", message, job.input_field)
    # Whether a prompt fits is the engine's decision, but it never reads more than its context.
    estimate = sum([min(size, context or size) for size in draft.sizes.by_bytes])
    job.prompt_estimate = draft.reply.prompt_estimate = estimate


def _refuse_if_hopeless(draft: Draft, tokens: int) -> None:
    context = draft.model.context
    if context and tokens > max(HOPELESS_CONTEXTS * context, HOPELESS_TOKENS):
        limit = f"This model's maximum context length is {context} tokens"
        message = f"{limit}, and the prompt has about {tokens}."
        raise ApiError(400, "context_length_exceeded", message, draft.job.input_field)


def measure_reply(draft: Draft) -> None:
    """Only embeddings and logprobs can make a reply large."""
    job, fields, asked = draft.job, draft.fields, draft.fields.get("logprobs")
    if job.operation is Operation.EMBEDDINGS:
        each = 6 if fields.get("encoding_format") == "base64" else 22
        draft.bulk_bytes = int(job.prompts * fields.get("dimensions", WIDE_EMBEDDING) * each)
    elif asked is not None and asked is not False:
        each = 1 + int(fields.get("top_logprobs", 0) if asked is True else asked)
        echoed = min(max(draft.sizes.likely), draft.model.context or 2**31) if job.echoed else 0
        if echoed * each > MAX_ECHOED_LOGPROBS:  # the engine sends them all in one piece
            cause = f"a prompt's tokens x (1 + logprobs) may be {MAX_ECHOED_LOGPROBS:,} at most"
            raise invalid("echo", f"{cause}; lower `logprobs`")
        draft.bulk_bytes = (echoed + job.max_tokens) * each * job.sequences * LOGPROB_BYTES
