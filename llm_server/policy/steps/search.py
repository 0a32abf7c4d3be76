"""Fits inputs to embed or rank to the model, so that one odd chunk does not fail a whole search."""

from llm_server.policy.prompt_size import likely_tokens
from llm_server.policy.steps.draft import Draft
from llm_server.policy.validation import note_dropped
from llm_server.protocol.errors import invalid
from llm_server.protocol.job import Operation

TEMPLATE_TOKENS = 128  # about the most that a ranking model's template puts around a pair


def refuse_foreign_ids(draft: Draft) -> None:
    """LangChain sends the ids of OpenAI's tokenizer, which mean other words to any other model."""
    given = draft.body.get("input")
    has_ids = isinstance(given, list) and not isinstance(given[0], str)
    if has_ids and not draft.body.get("own_token_ids"):
        raise invalid(
            "input",
            "these token ids may be another model's, which would give meaningless vectors. Send "
            "text: in LangChain, set check_embedding_ctx_length=False. If they are this model's "
            "own ids, add `own_token_ids: true`",
        )


def fill_blanks(draft: Draft) -> None:
    """Replaces each empty input with a space.

    Engines refuse an empty text, and dropping it would shift the indexes of the other results.
    """
    body, operation = draft.body, draft.job.operation
    for name in (operation.input_field, "query") if operation.uses_model else ():
        texts = body.get(name)
        if texts == "" or (isinstance(texts, list) and "" in texts):
            body[name] = [" " if text == "" else text for text in texts] if texts else " "
            draft.changes.note(name, "an empty text sent as a space")


def read_instruction(draft: Draft) -> None:
    """Moves a rerank request's `chat_template_kwargs.instruction` to `instruction`.

    vLLM accepts it in either place. Other template variables are dropped, as rerankers have none.
    """
    if draft.job.operation is Operation.RERANK:
        variables = draft.body.pop("chat_template_kwargs", {})
        note_dropped(variables, frozenset({"instruction"}), "chat_template_kwargs", draft.changes)
        if variables.get("instruction") is not None:
            draft.body["instruction"] = variables["instruction"]


def lower_caps(draft: Draft) -> None:
    """vLLM refuses a cap that is above what the model can read."""
    body, context = draft.body, draft.model.context
    for name in ("max_tokens_per_doc", "max_tokens_per_query", "truncate_prompt_tokens"):
        most = context and context - (name != "truncate_prompt_tokens")
        if body.get(name) == 0:  # it means no cap
            del body[name]
        elif most and body.get(name, 0) > most:
            body[name] = most
            draft.changes.note(name, f"lowered to {most}, to fit the model's context")


def cut_long_documents(draft: Draft) -> None:
    """Cohere ranks a long document by its start, where vLLM would refuse the whole request."""
    body, context = draft.body, draft.model.context
    if draft.job.operation is not Operation.RERANK or not context or draft.changes.strict:
        return
    beside = (body["query"] + body.get("instruction", "")).encode()
    longest = max(len(document.encode()) for document in body["documents"])
    may_overflow = len(beside) + longest + TEMPLATE_TOKENS > context  # a token has a byte or more
    if may_overflow and draft.model.abilities.takes("truncate_prompt_tokens"):
        # The document is cut first: cutting the whole pair would take the template's end off.
        room = context - likely_tokens(beside) - min(TEMPLATE_TOKENS, context // 32)
        room = max(room, context // 2)
        body["max_tokens_per_doc"] = min(body.get("max_tokens_per_doc", room), room)
        body.setdefault("truncate_prompt_tokens", -1)
        if draft.body["max_tokens_per_doc"] < max(map(_tokens_of, body["documents"])):
            draft.changes.note("documents", "long ones cut to fit")


def _tokens_of(text: str) -> int:
    return likely_tokens(text.encode())
