"""Which model a batch's row is for."""

import pytest

from llm_server.batches.binding import bind, bound_model
from llm_server.config.settings import from_document
from llm_server.engines import ABILITIES
from llm_server.policy.catalog import Catalog
from llm_server.policy.changes import Changes
from llm_server.policy.engine_card import EngineCard
from llm_server.protocol.job import Operation


@pytest.mark.parametrize("name", ["Qwen", "qwen"])
def test_two_ids_that_differ_only_in_letter_case_stay_apart(name):
    cards = [
        EngineCard(one, one, "vllm", 8, 1, one, {one: 4096}, up=True, workers=["w"])
        for one in ("Qwen", "qwen")
    ]
    catalog = Catalog(from_document({"data_dir": ""}), cards, ABILITIES)
    bound = bind(catalog, Operation.CHAT, ())
    assert bound_model(bound, name, catalog, Operation.CHAT, (), Changes()).id == name
