"""Checks the settings for models' costs and budgets, and for limits that look back over days."""

from llm_server.config.problems import Fail
from llm_server.config.settings import Document

_DAYS_LOOKED_BACK = {"tokens_per_week": 7, "tokens_per_month": 31}


def check_costs(document: Document, fail: Fail) -> None:
    models = document.get("models", {})
    for name, model in models.items():
        if isinstance(cost := model.get("cost"), int | float):
            model["cost"] = {"input": cost, "output": cost}
        if "price" in model and set(model["price"]) not in ({"input", "output"}, {"minute"}):
            fail(("models", name, "price"), "give `input` and `output`, or for speech `minute`")
        for key in model.keys() & {"budget_per_month", "budget_per_member"}:
            if "price" not in model:
                fail(("models", name, key), "a budget needs the model's `price`")
        if model.get("fallback_only"):
            _check_fallback_only(name, document, fail)
    tiers = list(document.get("tiers", {}).values())
    tiers += [one for tier in tiers for one in tier.get("per_model", {}).values()]
    needed = max((_DAYS_LOOKED_BACK.get(name, 0) for tier in tiers for name in tier), default=0)
    if document.get("usage_retention_days", needed) < needed:
        fail(("usage_retention_days",), f"the tiers' limits need at least {needed}")


def _check_fallback_only(name: str, document: Document, fail: Fail) -> None:
    names = {name, *document["models"][name].get("aliases", ())}
    for key in ("default_model", "catch_all_model"):
        if document.get(key) in names:
            fail((key,), f"'{name}' is `fallback_only`, so no request may ask for it")
