"""The routes that run a job."""

from llm_server.policy.changes import Changes
from llm_server.policy.dialects import messages, responses
from llm_server.policy.dialects.base import Dialect
from llm_server.protocol.events import Json
from llm_server.protocol.job import Operation
from llm_server.protocol.replies.base import ReplyOptions
from llm_server.protocol.replies.messages import MessagesCountReply, MessagesReply
from llm_server.protocol.replies.openai import (
    ChatReply,
    CompletionReply,
    CountReply,
    EmbeddingsReply,
)
from llm_server.protocol.replies.responses import ResponsesCountReply, ResponsesReply
from llm_server.protocol.replies.speech import SpeechReply
from llm_server.protocol.replies.vllm import RerankReply, TextReply, TokensReply


def _to_rerank(body: Json, reply: ReplyOptions, changes: Changes) -> Json:
    documents = [one if isinstance(one, str) else one["text"] for one in body["documents"]]
    reply.echo = {"top_n": body.get("top_n")}
    if body.get("return_documents", True):
        reply.echo["documents"] = documents
    return {**body, "documents": documents}


DIALECTS = (
    Dialect("/v1/chat/completions", "chat", Operation.CHAT, ChatReply),
    Dialect("/v1/completions", "completions", Operation.COMPLETIONS, CompletionReply),
    Dialect(
        "/v1/responses",
        "responses",
        Operation.CHAT,
        ResponsesReply,
        responses.to_chat,
        responses.NAMES,
    ),
    Dialect(
        "/v1/messages", "messages", Operation.CHAT, MessagesReply, messages.to_chat, messages.NAMES
    ),
    Dialect("/v1/embeddings", "embeddings", Operation.EMBEDDINGS, EmbeddingsReply),
    Dialect("/v1/token_count", "token_count", Operation.COUNT, CountReply),
    Dialect(
        "/v1/messages/count_tokens",
        "messages",
        Operation.COUNT,
        MessagesCountReply,
        messages.to_chat,
        messages.NAMES,
    ),
    Dialect(
        "/v1/responses/input_tokens",
        "responses",
        Operation.COUNT,
        ResponsesCountReply,
        responses.to_chat,
        responses.NAMES,
    ),
    Dialect("/tokenize", "tokenize", Operation.TOKENIZE, TokensReply),
    Dialect("/detokenize", "detokenize", Operation.DETOKENIZE, TextReply),
    Dialect("/v1/rerank", "rerank", Operation.RERANK, RerankReply, _to_rerank),
    Dialect("/v1/audio/transcriptions", "speech", Operation.TRANSCRIBE, SpeechReply),
    Dialect("/v1/audio/translations", "speech", Operation.TRANSLATE, SpeechReply),
)
