"""Runs the policy with no server."""

import json

from llm_server.config.settings import from_document
from llm_server.engines import ABILITIES
from llm_server.policy.catalog import Catalog
from llm_server.policy.changes import Changes
from llm_server.policy.dialects import DIALECTS
from llm_server.policy.engine_card import EngineCard
from llm_server.policy.plan import plan_request
from llm_server.protocol.json_body import parse_object

HELLO = [{"role": "user", "content": "Hello"}]
CONTEXT, CAP = 4096, 1000


def plan(body, path="/v1/chat/completions", strict=False, kind="vllm", context=CONTEXT, **document):
    """The plan, with `sent` (the engine's request) and `changed`."""
    tiers = {"default": {"max_output_tokens": CAP, "concurrent": 4}}
    config = from_document({"data_dir": "", "tiers": tiers, **document})
    card = EngineCard("1", "main", kind, 8, 1, "tiny", {"tiny": context}, up=True, workers=["w"])
    dialect = next(dialect for dialect in DIALECTS if dialect.path == path)
    changes, catalog = Changes(strict, dialect.names), Catalog(config, [card], ABILITIES)
    request, limits = parse_object(json.dumps(body).encode()), [config.tiers["default"]]
    made = plan_request(dialect, request, limits, "salt", catalog, config, changes)
    return Outcome(made, changes)


def chat(config=None, strict=False, **fields):
    return plan({"messages": HELLO, **fields}, strict=strict, **(config or {}))


class Outcome:
    def __init__(self, made, changes):
        self.plan, self.job, self.changed = made, made.job, changes.fields
        self.sent = json.loads(made.job.body)
