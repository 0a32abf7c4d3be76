import json
import subprocess
import tomllib

import pytest
import yaml

from llm_server.config.limits import Limits
from llm_server.config.settings import from_document
from llm_server.engines import ABILITIES
from llm_server.policy.catalog import Catalog
from llm_server.policy.client_settings import Connection, settings_for, shortfalls_for_agents
from llm_server.policy.engine_card import EngineCard
from tests.support.processes import ROOT


def test_the_docs_show_the_same_settings_as_the_page():
    docs = (ROOT / "docs/clients.md").read_text()
    for one in settings_for(Connection("https://llm.example.org", "MODEL", 131072, 32000)):
        assert f"\n{one.text}\n```" in docs, one.tool


def test_a_models_name_stays_text_in_each_format():
    name = "a \"b\" 'c' $(d) #é"
    texts = {one.tool: one.text for one in settings_for(Connection("http://h", name, 9, 2))}
    assert tomllib.loads(texts["Codex"])["model"] == name
    assert list(json.loads(texts["opencode"])["provider"]["community"]["models"]) == [name]
    assert yaml.safe_load(texts["Continue"])["models"][0]["model"] == name
    shell = ["sh", "-c", texts["Claude Code"] + '\nprintf %s "$ANTHROPIC_MODEL"']
    assert subprocess.run(shell, capture_output=True, text=True).stdout == name


def model_with(context, **settings):
    config = from_document({"data_dir": "", "models": {"m": settings}})
    card = EngineCard("1", "main", "vllm", 8, 1, "m", {"m": context}, up=True, workers=["w"])
    return Catalog(config, [card], ABILITIES).find("m", ())


@pytest.mark.parametrize(("cost", "context"), [(1, 199_000), (4, 49_000)])
def test_the_context_is_no_more_than_a_minutes_tokens_can_pay_for(cost, context):
    model = model_with(262_144, cost={"input": cost, "output": cost})
    limits = [Limits(tokens_per_minute=200_000)]
    assert Connection.to("", model, limits).context == context
    assert bool(shortfalls_for_agents(model, limits)) == (cost == 4)


@pytest.mark.parametrize("name", ["tokens_per_month", "requests_per_day", "requests_per_minute"])
def test_any_limit_that_is_too_small_for_an_agent_is_named(name):
    (line,) = shortfalls_for_agents(model_with(131_072), [Limits(**{name: 5})])
    assert name in line


def test_a_context_that_is_not_known_is_called_a_guess():
    (line,) = shortfalls_for_agents(model_with(None), [])
    assert "is a guess" in line
