import json
import subprocess
import tomllib

import yaml

from llm_server.policy.client_settings import Connection, settings_for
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
