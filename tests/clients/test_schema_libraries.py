import pytest

from tests.support.library_schemas import library_schemas
from tests.support.policy import chat
from tests.support.slow_grammars import is_accepted


@pytest.mark.slow
def test_the_guard_refuses_only_what_was_measured_to_be_slow(need, tmp_path):
    """`bench/run schemas` has their times."""
    need("node")
    schemas = library_schemas(tmp_path)
    assert len(schemas) > 100
    assert {name for name, schema in schemas.items() if not is_accepted(schema)} == {"zod line"}
    tools = [
        {"function": {"name": f"t{at}", "parameters": one}}
        for at, one in enumerate(schemas.values())
    ]
    tools[0]["function"]["strict"] = True
    assert len(chat(tools=tools).sent["tools"]) == len(schemas)
