"""A coding agent's request at its real size: 450 KB, with 60 tools."""

import random
from typing import Any

import orjson

from bench.load import chat
from bench.members import prose

TOOLS, BYTES = 60, 450_000


def _tool(number: int, chance: random.Random) -> dict[str, Any]:
    kinds: list[dict[str, Any]] = [
        {"type": "string"},
        {"type": "integer", "minimum": 0},
        {"type": "string", "enum": ["read", "write", "list"]},
        {"type": "array", "items": {"type": "string"}},
        {"type": "boolean"},
    ]
    fields = {
        f"field{at}": one | {"description": prose(chance, 15)} for at, one in enumerate(kinds)
    }
    parameters = {"type": "object", "properties": fields, "required": ["field0"]}
    function = {"name": f"tool{number}", "description": prose(chance, 80), "parameters": parameters}
    return {"type": "function", "function": function}


def _tool_run(number: int, chance: random.Random) -> list[dict[str, Any]]:
    arguments = orjson.dumps({"field0": f"src/module{number}.py", "field1": number}).decode()
    function = {"name": f"tool{number % TOOLS}", "arguments": arguments}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    code = "".join(f'{line:4}\t    x = f("{prose(chance, 5)}")\n' for line in range(40))
    return [
        {"role": "assistant", "content": prose(chance, 30), "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": code},
    ]


def agent_turns(count: int) -> list[bytes]:
    """The bodies of as many turns in a row. Each has one tool run more than the one before."""
    chance = random.Random(0)
    tools = [_tool(number, chance) for number in range(TOOLS)]
    messages = [{"role": role, "content": prose(chance, 2000)} for role in ("system", "user")]
    bodies: list[bytes] = []
    while len(bodies) < count:
        messages += _tool_run(len(messages), chance)
        if len(body := chat(messages=messages, tools=tools, max_tokens=16)) >= BYTES:
            bodies.append(body)
    return bodies
