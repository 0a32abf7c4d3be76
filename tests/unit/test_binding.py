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


@pytest.mark.parametrize("name", ["old", "OLD[1m]", ""])
def test_a_model_that_still_runs_keeps_its_batch_when_its_id_becomes_an_alias(name):
    cards = [
        EngineCard(one, one, "vllm", 8, 1, one, {one: 4096}, up=True, workers=["w"])
        for one in ("old", "new")
    ]
    before = Catalog(from_document({"data_dir": ""}), cards[:1], ABILITIES)
    config = from_document({"data_dir": "", "models": {"new": {"aliases": ["old"]}}})
    bound, after = bind(before, Operation.CHAT, ()), Catalog(config, cards, ABILITIES)
    assert bound_model(bound, name, after, Operation.CHAT, (), Changes()).id == "old"
    assert after.resolve("old", Operation.CHAT, ()).id == "new"
    assert after.by_ids.resolve("old", Operation.CHAT, ()).id == "old"
