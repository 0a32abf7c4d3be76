"""The routes that run a job."""

from llm_server.policy.dialects import messages, responses
from llm_server.policy.dialects.base import Dialect
from llm_server.protocol.replies.messages import MessagesCountReply, MessagesReply
from llm_server.protocol.replies.openai import (
    ChatReply,
    CompletionReply,
    CountReply,
    EmbeddingsReply,
)
from llm_server.protocol.replies.responses import ResponsesReply

DIALECTS = (
    Dialect("/v1/chat/completions", "chat", "chat", ChatReply),
    Dialect("/v1/completions", "completions", "completions", CompletionReply),
    Dialect(
        "/v1/responses", "responses", "chat", ResponsesReply, responses.to_chat, responses.NAMES
    ),
    Dialect("/v1/messages", "messages", "chat", MessagesReply, messages.to_chat, messages.NAMES),
    Dialect("/v1/embeddings", "embeddings", "embeddings", EmbeddingsReply),
    Dialect("/v1/token_count", "token_count", "count", CountReply),
    Dialect(
        "/v1/messages/count_tokens",
        "messages",
        "count",
        MessagesCountReply,
        messages.to_chat,
        messages.NAMES,
    ),
)
