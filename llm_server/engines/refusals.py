"""Turns an engine's errors into ours, without its internals."""

import re
from typing import Any

import orjson

from llm_server.engines.control import EngineBusyError, EngineFaultError
from llm_server.protocol.errors import ApiError, invalid, shorten
from llm_server.protocol.job import Job

# The wordings of vLLM, llama.cpp, SGLang and LoRAX.
_CONTEXT = re.compile(
    r"maximum (context|model) length|context (size|length|window)|max_model_len"
    r"|`inputs` (tokens|must have less)"
)
_CONTEXT_SIZE = re.compile(r"(?:context length (is|of) |max_total_tokens=|must be <= )(\d+)")
_PROMPT_SIZE = re.compile(
    r"(?<!least )\b(\d+) "
    r"(?:in the (?:messages|prompt)|input tokens|`inputs`|tokens from the input)(?![\w)])"
)
_REFUSED_WITH_A_500 = re.compile(
    r"image input is not supported|raise_exception|Jinja Exception"
)  # llama.cpp
_FIRST_PROBLEM = re.compile(r"""'msg': (?:'([^']*)'|"([^"]*)")""")
_INTERNALS = re.compile(r'Traceback \(most.*|File "/.*|\(parameter=.*|\[type=.*', re.DOTALL)
_PATH = re.compile(r"""(?<![\w.:/#-])/(?!v1/)[\w.@+-]+(?:/[\w.@+-]+)+""")


class ModelMissingError(EngineFaultError):
    """The engine does not know the model, as after a restart that lost its adapters."""

    def __init__(self) -> None:
        super().__init__("The engine does not have this model.")


class TemplateRefusedError(ApiError):
    """The model has no chat template, or the engine will not take the one we sent."""

    own_format: dict[str, Any] | None = None  # the template that we sent


class ToolsOffError(ApiError):
    """The engine was started without a parser for tool calls."""


class ContextError(ApiError):
    """The prompt, or the prompt with its output limit, does not fit the model's context."""

    room: int | None = None  # the output that would fit, if the engine said enough to tell
    blames_output = False


def engine_refusal(status: int, payload: bytes | dict[str, Any], job: Job) -> Exception:
    message, param, code = _read(payload)
    if status == 404 and "model" in message.lower():
        return ModelMissingError()
    if status in (404, 405, 501) and message:  # without JSON, it is a proxy's page
        cause = f"`{job.model}` does not serve this route - 'model'"
        return ApiError(400, None, cause, "model")
    if status in (429, 503):
        return EngineBusyError()
    if status == 500 and _REFUSED_WITH_A_500.search(message):
        status = 400
    if status not in (400, 413, 422):
        return EngineFaultError(f"The engine failed (status {status}).")
    shown = shorten(_PATH.sub("...", _INTERNALS.sub("", message)).strip(), 500)
    if job.audio and re.search(r"(?i)audio", message):
        is_long = re.search(r"(?i)duration|exceeds|too long", message)
        return invalid(
            "file", "the recording is too long" if is_long else "this audio cannot be decoded"
        )
    if code == "context_length_exceeded" or _CONTEXT.search(message):
        return _context_error(shown, job)
    unusable = "chat template" in message.lower() and re.search(
        "no longer|untrusted|not set", message
    )
    if unusable or "template not found" in message:
        return TemplateRefusedError(400, None, "This model has no chat template.", "messages")
    if "tool-call-parser" in message:
        cause = "tool calling is not switched on for this model; ask the operator - 'tools'"
        return ToolsOffError(400, None, cause, "tools")
    return ApiError(400, None, shown or "The engine refused the request.", param)


def _read(payload: bytes | dict[str, Any]) -> tuple[str, str | None, object]:
    """The error's message, param and code."""
    try:
        error: Any = orjson.loads(payload) if isinstance(payload, bytes) else payload
        error = error[0] if isinstance(error, list) and error else error  # as Gemini sends it
        error = error.get("error", error)
        if isinstance(error, str):
            return error[:4000], None, None
        message = str(error.get("message") or error.get("detail") or "")[:4000]
        if isinstance(more := error.get("metadata"), dict) and more.get("raw"):
            message += f": {str(more['raw'])[:2000]}"  # where OpenRouter has its provider's words
        param = error.get("param")
    except (ValueError, AttributeError):
        return "", None, None
    if problem := _FIRST_PROBLEM.search(message):
        message = problem[1] or problem[2] or ""  # the rest of pydantic's dump repeats the input
    param = shorten(param.removeprefix("body.")) if isinstance(param, str) else None
    return message, param, error.get("code")


def _context_error(message: str, job: Job) -> ContextError:
    error = ContextError(400, "context_length_exceeded", message, job.input_field)
    context, prompt = _CONTEXT_SIZE.search(message), _PROMPT_SIZE.search(message)
    if context and prompt:
        spare = context[1] == "of"  # SGLang refuses an exact fit too
        error.room = int(context[2]) - int(prompt[1]) - spare
    error.blames_output = f"requested {job.max_tokens} output tokens" in message
    return error
