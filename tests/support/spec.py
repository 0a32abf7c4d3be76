"""Validates replies against OpenAI's own spec."""

import json
from functools import cache
from pathlib import Path

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

DATA = Path(__file__).parents[1] / "data"
CLIENT_CASES = json.loads((DATA / "client-cases.json").read_text())
REQUEST_CASES = json.loads((DATA / "request-cases.json").read_text())


def _modernize(node):
    if isinstance(node, list):
        return list(map(_modernize, node))
    if not isinstance(node, dict):
        return node
    node = {name: _modernize(value) for name, value in node.items()}
    if isinstance(node.get("exclusiveMinimum"), bool):
        del node["exclusiveMinimum"]
    return {"anyOf": [node, {"type": "null"}]} if node.pop("nullable", None) is True else node


@cache
def _schemas():
    schemas = json.loads((DATA / "openai-schemas.json").read_text())
    # Where the spec is stricter than OpenAI's service.
    completion = schemas["CreateCompletionResponse"]["properties"]["choices"]["items"]["properties"]
    completion["finish_reason"]["nullable"] = True
    logprobs = completion["logprobs"]["anyOf"][0]["properties"]
    logprobs["token_logprobs"]["items"]["nullable"] = logprobs["top_logprobs"]["items"][
        "nullable"
    ] = True
    vector = schemas["Embedding"]["properties"]
    vector["embedding"] = {"anyOf": [vector["embedding"], {"type": "string"}]}
    return _modernize(schemas)


def check(name, payload):
    schema = {"$ref": f"#/components/schemas/{name}", "components": {"schemas": _schemas()}}
    error = best_match(Draft202012Validator(schema).iter_errors(payload))
    assert error is None, f"{error.json_path}: {error.message[:600]}"
    return payload
