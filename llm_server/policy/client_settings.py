"""Ready settings for members' tools. The member's page and docs/clients.md both show these."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llm_server.config.limits import Limits
from llm_server.config.settings import Rates
from llm_server.policy.costs import USUAL_REPLY
from llm_server.policy.model import Model, tightest
from llm_server.policy.model_list import capabilities_of

# What a coding agent needs. Its own instructions and tools take about 20,000 tokens.
AGENTS_CONTEXT, AGENTS_OUTPUT = 64_000, 8_192
AGENTS_TOKENS_PER_MINUTE, AGENTS_TOKENS_PER_DAY = 100_000, 2_000_000
AGENTS_REQUESTS_PER_MINUTE, AGENTS_REQUESTS_PER_DAY = 10, 200
_UNKNOWN_CONTEXT = 32_768
_LONGEST_OUTPUT = 32_000


@dataclass(frozen=True)
class Connection:
    """What a tool must be told."""

    site: str
    model: str
    context: int
    output: int

    @classmethod
    def to(cls, site: str, model: Model, limits: Sequence[Limits]) -> "Connection":
        limits = model.with_own_limits(limits)
        prompts = [one.max_prompt_tokens for one in limits]
        # A turn that misses the cache must fit in a minute's tokens, or it can never run.
        if a_minute := tightest(*(one.tokens_per_minute for one in limits)):
            rates = model.settings.cost or Rates(1, 1)
            for_prompt = max(a_minute - USUAL_REPLY * rates.output, a_minute / 2)
            prompts.append(int(for_prompt / rates.input) if rates.input else None)
        context = tightest(model.lasting.context or _UNKNOWN_CONTEXT, *prompts) or _UNKNOWN_CONTEXT
        # Agents keep their whole output limit free, so it must leave most of the context to them.
        outputs = (one.max_output_tokens for one in limits)
        output = tightest(*outputs, context // 4, _LONGEST_OUTPUT) or _LONGEST_OUTPUT
        return cls(site, model.id, context, output)

    @property
    def base_url(self) -> str:
        return f"{self.site}/v1"


class Settings(NamedTuple):
    """One tool's settings."""

    tool: str
    where: str
    text: str
    is_agent: bool = False


def settings_for(connection: Connection) -> list[Settings]:
    return [
        Settings("Claude Code", "In your shell, before `claude`", _claude_code(connection), True),
        Settings("Codex", "In ~/.codex/config.toml", _codex(connection), True),
        Settings("opencode", "In ~/.config/opencode/opencode.json", _opencode(connection), True),
        Settings("Continue", "In ~/.continue/config.yaml", _continue(connection)),
        Settings("Open WebUI", "In its environment, at its first start", _open_webui(connection)),
        Settings("OpenAI SDK", "In Python", _openai(connection)),
        Settings("Anthropic SDK", "In Python", _anthropic(connection)),
    ]


def shortfalls_for_agents(model: Model, limits: Sequence[Limits]) -> list[str]:
    """What a member should ask the operator for before they run a coding agent on this model."""
    found = []
    if capabilities_of(model.lasting).get("tools") is False:
        found.append("This model cannot call tools. Ask the operator for one that can.")
    if not (context := model.lasting.context):
        found.append(
            f"This model's context is not known yet, so {_UNKNOWN_CONTEXT:,} is a guess. "
            "Send it a message and look again, or ask the operator."
        )
    elif context < AGENTS_CONTEXT:
        found.append(
            f"This model's context is {context:,} tokens, so an agent will keep forgetting. "
            f"Ask the operator for a model with {AGENTS_CONTEXT:,} or more."
        )
    each = model.settings.cost.input if model.settings.cost else 1
    a_day = round(each * AGENTS_TOKENS_PER_DAY)
    for name, needed in (
        ("max_prompt_tokens", AGENTS_CONTEXT),
        ("max_output_tokens", AGENTS_OUTPUT),
        ("tokens_per_minute", round(each * AGENTS_TOKENS_PER_MINUTE)),
        *((f"tokens_per_{period}", a_day) for period in ("day", "week", "month")),
        ("requests_per_minute", AGENTS_REQUESTS_PER_MINUTE),
        ("requests_per_day", AGENTS_REQUESTS_PER_DAY),
    ):
        given = tightest(*(getattr(one, name) for one in model.with_own_limits(limits)))
        if given and given < needed:
            found.append(f"Your {name} is {given:,}. Ask the operator for {needed:,} or more.")
    return found


def _quoted(text: str) -> str:
    """As a string in JSON, YAML, TOML and Python."""
    return json.dumps(text, ensure_ascii=False)


def _claude_code(connection: Connection) -> str:
    model = shlex.quote(connection.model)
    return f"""\
export ANTHROPIC_BASE_URL={shlex.quote(connection.site)} ANTHROPIC_AUTH_TOKEN=$LLM_KEY
export ANTHROPIC_MODEL={model} ANTHROPIC_DEFAULT_HAIKU_MODEL={model}
export ANTHROPIC_DEFAULT_SONNET_MODEL={model} ANTHROPIC_DEFAULT_OPUS_MODEL={model}
export CLAUDE_CODE_MAX_CONTEXT_TOKENS={connection.context}
export CLAUDE_CODE_MAX_OUTPUT_TOKENS={connection.output}
export ENABLE_TOOL_SEARCH=false   # each tool that it found would make the engine read all again"""


def _codex(connection: Connection) -> str:
    return f"""\
model = {_quoted(connection.model)}
model_provider = "community"
model_context_window = {connection.context}
web_search = "disabled"

[model_providers.community]
name = "Our GPU"
base_url = {_quoted(connection.base_url)}
env_key = "LLM_KEY"
wire_api = "responses\""""


def _opencode(connection: Connection) -> str:
    limit = json.dumps({"context": connection.context, "output": connection.output})
    return f"""\
{{
  "model": {_quoted(f"community/{connection.model}")},
  "provider": {{
    "community": {{
      "npm": "@ai-sdk/openai-compatible",
      "name": "Our GPU",
      "options": {{"baseURL": {_quoted(connection.base_url)}, "apiKey": "{{env:LLM_KEY}}"}},
      "models": {{{_quoted(connection.model)}: {{"limit": {limit}}}}}
    }}
  }}
}}"""


def _continue(connection: Connection) -> str:
    return f"""\
name: Our GPU
version: 1.0.0
schema: v1
models:
  - name: Our GPU
    provider: openai
    model: {_quoted(connection.model)}
    apiBase: {_quoted(connection.base_url)}
    apiKey: YOUR_KEY
    defaultCompletionOptions:
      contextLength: {connection.context}
      maxTokens: {connection.output}"""


def _open_webui(connection: Connection) -> str:
    return f"""\
export OPENAI_API_BASE_URL={shlex.quote(connection.base_url)} OPENAI_API_KEY=$LLM_KEY
export DEFAULT_MODELS={shlex.quote(connection.model)}"""


def _openai(connection: Connection) -> str:
    return f"""\
import os, openai

client = openai.OpenAI(base_url={_quoted(connection.base_url)}, api_key=os.environ["LLM_KEY"])
messages = [{{"role": "user", "content": "Hi"}}]
reply = client.chat.completions.create(model={_quoted(connection.model)}, messages=messages)
print(reply.choices[0].message.content)"""


def _anthropic(connection: Connection) -> str:
    return f"""\
import os, anthropic

client = anthropic.Anthropic(base_url={_quoted(connection.site)}, api_key=os.environ["LLM_KEY"])
messages = [{{"role": "user", "content": "Hi"}}]
model, most = {_quoted(connection.model)}, {connection.output}
with client.messages.stream(model=model, max_tokens=most, messages=messages) as stream:
    print(stream.get_final_text())"""
