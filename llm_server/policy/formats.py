"""Renders a chat as a prompt, for models that have no chat template."""

from dataclasses import replace
from types import MappingProxyType

from jinja2 import TemplateError

from llm_server.config.templates import compile_template
from llm_server.policy.model import Abilities
from llm_server.policy.validation import pick
from llm_server.protocol.errors import invalid, shorten
from llm_server.protocol.events import Json
from llm_server.protocol.job import Job, Operation

STOP_SETS = MappingProxyType(
    {
        "plain": ("\nUser:", "\nAssistant:", "\nuser:", "\nassistant:", "\nUSER:", "\nASSISTANT:"),
        "hashes": ("### INSTRUCTION", "### USER", "### ASSISTANT"),
        "any_hashes": ("###",),
    }
)
PLAIN: Json = {"name": "plain"}

_BUILT_IN: Json = {
    "plain": {
        "system": {"after": "\n"},
        "user": {"before": "User: ", "after": "\n"},
        "assistant": {"before": "Assistant: ", "after": "\n"},
        "closing": "Assistant:",
    },
    "hashes": {
        "system": {"before": "### INSTRUCTION\n", "after": "\n\n"},
        "user": {"before": "### USER\n", "after": "\n\n"},
        "assistant": {"before": "### ASSISTANT\n", "after": "\n\n"},
        "closing": "### ASSISTANT\n",
    },
}
_CHAT_ONLY = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "documents", "chat_template"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    *("reasoning_effort", "include_reasoning", "logprobs", "top_logprobs"),
)


def as_completion(job: Job, spec: Json, abilities: Abilities, adds_bos: bool = False) -> Job:
    """The same job, with its messages rendered in the format `spec`.

    With `adds_bos`, the engine puts the start token before every prompt by itself.
    """
    body = job.read(*_CHAT_ONLY)
    if body.get("tools") and body.get("tool_choice") != "none":
        cause = "this model cannot call tools; it serves /v1/chat/completions, /v1/completions, "
        raise invalid("tools", f"{cause}/v1/responses and /v1/messages without them")
    messages = [{**message, "content": _text(message)} for message in body["messages"]]
    rendered: Json = dict.fromkeys(_CHAT_ONLY)
    if "template" in spec:
        rendered["prompt"] = _from_template(spec, messages, body)
        has_bos = spec.get("bos_token") and rendered["prompt"].startswith(spec["bos_token"])
        if has_bos and abilities.takes("add_special_tokens"):
            rendered["add_special_tokens"] = False
        elif has_bos and adds_bos:
            rendered["prompt"] = rendered["prompt"].removeprefix(spec["bos_token"])
    else:
        rendered["prompt"] = _from_parts(_BUILT_IN.get(spec.get("name", ""), spec), messages, body)
    if not rendered["prompt"]:
        raise invalid("messages", "the messages make an empty prompt")
    if body.get("logprobs"):
        rendered["logprobs"] = body.get("top_logprobs", 0)
    own_stops = STOP_SETS.get(
        "any_hashes" if spec.get("stop_at_any_hashes") else spec.get("name", "")
    )
    return replace(
        job.edited(**rendered),
        operation=Operation.COMPLETIONS if job.operation.generates else job.operation,
        stops=list(dict.fromkeys([*job.stops, *(own_stops or ())])),
        as_chat=True,
        continues=bool(body.get("continue_final_message")),
        top_logprobs=body.get("top_logprobs", 0),
    )


def _text(message: Json) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    if any(part["type"] != "text" for part in content):
        raise invalid("messages", "this model takes text only")
    return "\n".join(part["text"] for part in content)


def _from_parts(parts: Json, messages: list[Json], body: Json) -> str:
    pieces = [parts.get("opening", "")]
    for message in messages:
        role = "tool" if message["role"] == "function" else message["role"]
        around = parts[role] if role in parts else parts.get("user", {})
        if role == "system" and role not in parts:
            around = {"after": "\n"}
        pieces += [around.get("before", ""), message["content"], around.get("after", "")]
    if body.get("continue_final_message"):
        pieces.pop()
    elif body.get("add_generation_prompt", True):
        pieces.append(parts.get("closing", ""))
    return "".join(pieces)


def _from_template(spec: Json, messages: list[Json], body: Json) -> str:
    try:
        prompt = compile_template(spec["template"]).render(
            messages=messages,
            add_generation_prompt=body.get("add_generation_prompt", True),
            bos_token=spec.get("bos_token", ""),
            eos_token=spec.get("eos_token", ""),
            **pick(body, "documents"),
            **body.get("chat_template_kwargs", {}),
        )
    except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
        cause = f"the model's template refused the messages: {shorten(str(error), 200)}"
        raise invalid("messages", cause) from None
    last = messages[-1]["content"].strip()
    if body.get("continue_final_message") and last and last in prompt:
        return prompt[: prompt.rindex(last) + len(last)]
    return prompt


def chat_logprobs(logprobs: Json, top: int) -> Json:
    """A completion's logprobs, in chat's shape."""

    def entry(token: str, logprob: float) -> Json:
        return {"token": token, "logprob": logprob, "bytes": list(token.encode())}

    content = []
    for token, logprob, others in zip(
        logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=False
    ):
        best = sorted((others or {}).items(), key=lambda pair: -pair[1])[:top]
        content.append({**entry(token, logprob), "top_logprobs": [entry(*pair) for pair in best]})
    return {"content": content, "refusal": None}
