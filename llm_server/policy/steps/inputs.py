"""Reads what the model is to work on: messages, prompts, or inputs to embed or rank."""

import orjson

from llm_server.policy import tools
from llm_server.policy.messages import Conversation
from llm_server.policy.prompt_size import PromptSizes
from llm_server.policy.steps.draft import Draft
from llm_server.policy.truncation import TRUNCATED, without_oldest
from llm_server.policy.validation import note_dropped, pick
from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json
from llm_server.protocol.job import TOKENIZER_OPTIONS, Operation
from llm_server.protocol.words import size_text

MAX_PROMPTS = 1024
MAX_TOKENIZED_BYTES = 512 * 1024
MAX_INPUTS = 2048  # of embeddings, or documents to rank
MAX_INPUTS_AT_ONCE = 128

_TEMPLATE_SWITCHES = frozenset(
    {"enable_thinking", "thinking", "preserve_thinking", "clear_thinking"}
)
_OF_INPUTS = (
    *("encoding_format", "dimensions", "query", "instruction", "use_activation", "padding"),
    *("truncate_prompt_tokens", "truncation_side", "max_tokens_per_doc", "max_tokens_per_query"),
    *TOKENIZER_OPTIONS,
)


def read_input(draft: Draft) -> None:
    body, operation = draft.body, draft.job.operation
    if operation is Operation.DETOKENIZE:
        draft.fields = {"tokens": list(map(int, body["tokens"]))}  # JSON Schema takes 1.0 for 1
    elif not operation.uses_model and ("messages" in body) == ("prompt" in body):
        raise invalid("messages", "give either messages or a prompt")
    elif "messages" in body:
        _read_conversation(draft)
    else:
        _read_prompts(draft)


def drop_oldest_turns(draft: Draft) -> None:
    """For `truncation: auto`. A reply gets room for its limit, up to an eighth of the context."""
    if draft.body.get("truncation") != "auto":
        return
    if not (context := draft.tightest("max_prompt_tokens", draft.model.context)):
        return
    rule, job = draft.model.image_rule, draft.job
    job.truncation_step = max(context // 4, 1)
    size = PromptSizes.of_chat(draft.fields, rule).likely[0]
    excess = size + min(job.max_tokens, context // 8) - context
    messages = draft.fields["messages"]
    if excess > 0 and (kept := without_oldest(messages, excess, job.truncation_step, rule)):
        draft.fields["messages"] = kept
        draft.changes.note("messages", TRUNCATED)


def _read_prompts(draft: Draft) -> None:
    body, job, model = draft.body, draft.job, draft.model
    name = "prompt" if job.operation.takes_messages else job.operation.input_field
    prompts = _as_list(name, body[name], MAX_PROMPTS if job.operation.generates else MAX_INPUTS)
    if not model.abilities.lists and not isinstance(prompts[0], str):
        raise invalid(name, "this model's engine takes text, not token ids")
    if job.operation.generates and "" in prompts and not body.get("suffix"):
        raise invalid(name, "a prompt may be empty only beside a `suffix`")
    job.prompts = len(prompts)
    draft.sizes = PromptSizes.of_prompts(prompts, body.get("suffix", "").encode())
    if not job.operation.generates:
        cut = body.get("truncate_prompt_tokens")
        most = model.context if cut == -1 else cut
        beside = body.get("query", "") + body.get("instruction", "")
        padded = (model.context or 0) if body.get("padding") == "max_length" else 0
        draft.sizes = draft.sizes.pooled(beside.encode(), most, padded)
        if job.operation.uses_model:
            job.prompts_at_once = min(job.prompts, model.widest, MAX_INPUTS_AT_ONCE)
    if body.get("echo"):
        job.echoed = [len(prompt) if isinstance(prompt, str) else None for prompt in prompts]
    draft.fields = pick(body, name, *_OF_INPUTS)
    if job.operation.generates and body[name] == "" and model.abilities.lists:
        draft.fields[name] = prompts  # vLLM takes an empty prompt only in a list


def _as_list(name: str, value: str | list[object], most: int) -> list[str] | list[list[int]]:
    kinds = {str} if isinstance(value, str) else set(map(type, value))
    if kinds not in ({str}, {int}, {list}):
        raise invalid(name, "a list must hold only texts, only token ids, or only lists of ids")
    prompts = [value] if isinstance(value, str) or kinds == {int} else value
    if len(prompts) > most:
        raise invalid(name, f"{len(prompts)} prompts is greater than the maximum of {most}")
    return prompts  # type: ignore[return-value]


def _read_conversation(draft: Draft) -> None:
    body, settings, operation = draft.body, draft.model.settings, draft.job.operation
    conversation = Conversation(body["messages"], draft.changes)
    draft.new_images = conversation.new_images
    if operation is Operation.TOKENIZE:  # its reply spells the whole prompt out
        if (settings.prompt_format or {}).keys() & {"opening", "template", "system"}:
            raise invalid("messages", "this model's prompt format is private; send a `prompt`")
        if len(orjson.dumps(body)) > MAX_TOKENIZED_BYTES:
            raise invalid("messages", f"at most {size_text(MAX_TOKENIZED_BYTES)} can be tokenized")
    elif settings.system_prompt:
        conversation.add_system_prompt(settings.system_prompt)
    fields = draft.fields = {
        "messages": conversation.messages,
        **tools.tool_fields(body, draft.changes),
        **pick(body, "documents", "add_generation_prompt", "continue_final_message"),
    }
    if not operation.generates:
        fields |= pick(body, *TOKENIZER_OPTIONS)
    if conversation.prefilled:
        fields["continue_final_message"] = True
    if fields.get("continue_final_message"):
        fields.setdefault("add_generation_prompt", False)
    if (given := body.get("chat_template_kwargs")) and (switches := _switches(given, draft)):
        fields["chat_template_kwargs"] = switches


def _switches(given: Json, draft: Draft) -> Json:
    """Only true or false gets through, since a template would run any text that it is given."""
    added = (*draft.config.template_switches, *draft.model.settings.template_switches)
    allowed = _TEMPLATE_SWITCHES.union(added)
    note_dropped(given, allowed, "chat_template_kwargs", draft.changes)
    switches = pick(given, *sorted(allowed))
    for name, value in switches.items():
        if value in ("true", "false"):  # from a settings page that has only text fields
            switches[name] = value == "true"
        elif not isinstance(value, bool):
            raise invalid(f"chat_template_kwargs.{name}", "this must be true or false")
    return switches
