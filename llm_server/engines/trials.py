"""Finds out whether an engine obeys a field that some ignore in silence, by trying it once."""

from collections.abc import Callable

import requests

from llm_server.protocol.errors import invalid
from llm_server.protocol.events import Json
from llm_server.protocol.job import Job, Operation

TRIAL_SECONDS = 120.0

Post = Callable[[str, Json], requests.Response]

_PROMPT = "The trial of a field"
_QUESTION = "Say hello in plain words. Do not write JSON."
_OUTPUT_LIMITS = 400, 4000  # a model may spend all of the first on thinking
_SCHEMA = {
    "type": "object",
    "properties": {"trial": {"type": "boolean"}},
    "required": ["trial"],
    "additionalProperties": False,
}


def fields_to_try(job: Job) -> list[str]:
    """As `unsupported_fields` names them."""
    given = job.read("echo", "suffix", "response_format")
    names = [name for name in ("echo", "suffix") if given.get(name)]
    wanted = given.get("response_format")
    return [*names, f"response_format.{wanted['type']}"] if wanted else names


def is_obeyed(field: str, job: Job, post: Post) -> bool:
    """Raises requests.RequestException if the engine gave no answer that tells."""
    body: Json = {"model": job.model, "prompt": _PROMPT, "max_tokens": 1}
    if field == "echo":
        reply = _reply(post, Operation.COMPLETIONS, body | {"echo": True})
        return not reply or _PROMPT in reply["choices"][0]["text"]
    if field == "suffix":
        reply = _reply(post, Operation.COMPLETIONS, body | {"suffix": _PROMPT * 8})
        without = reply and _reply(post, Operation.COMPLETIONS, body)
        return not reply or not without or _prompt_tokens(reply) > _prompt_tokens(without)
    wanted: Json = {"type": field.partition(".")[2]}
    if wanted["type"] == "json_schema":
        wanted["json_schema"] = {"name": "trial", "schema": _SCHEMA, "strict": True}
    body |= {"prompt": _QUESTION, "response_format": wanted}
    if job.operation is Operation.CHAT:
        body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
    for limit in _OUTPUT_LIMITS:
        if not (reply := _reply(post, job.operation, body | {"max_tokens": limit})):
            break
        choice = reply["choices"][0]
        if text := (choice.get("text") or choice.get("message", {}).get("content") or "").strip():
            return text.startswith("{") and ("json_schema" not in wanted or '"trial"' in text)
    return True


def ignored(field: str) -> Exception:
    name = field.partition(".")[0]
    cause = f"this model's engine ignored `{field}` when we tried it"
    return invalid(name, f"{cause}. If it does obey it, the operator can set `supported_fields`")


def _reply(post: Post, operation: Operation, body: Json) -> Json | None:
    """None if the engine refuses the request. It then does not ignore the field in silence."""
    response = post(operation.engine_path, body)
    if response.status_code in (400, 404, 405, 422):
        return None
    response.raise_for_status()
    reply: Json = response.json()
    return reply


def _prompt_tokens(reply: Json) -> int:
    return int((reply.get("usage") or {}).get("prompt_tokens") or 0)
