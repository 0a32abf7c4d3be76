"""Models' costs, limits on one model, and budgets in money."""

import csv
import io
import time

import pytest

from tests.support import batches
from tests.support.client import chat_body, error_of, script
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow

TEN_AND_FOUR = {"usage": {"prompt_tokens": 10, "completion_tokens": 4}}
PAID = {"price": {"input": 1000, "output": 10_000}}  # a request of 10 and 4 tokens costs 0.05


@pytest.fixture
def lab(stack):
    def start(models, tier=None, more_tiers=None, **config):
        engines = {
            name: {"url": stack.engine("--model", name, **TEN_AND_FOUR).url}
            for name in ("small", "big")
        }
        tiers = {"default": tier or {}, **(more_tiers or {})}
        return stack.server(engines=engines, models=models, tiers=tiers, batches={}, **config)

    return start


def test_a_cost_counts_in_quotas_and_is_shown_before_and_after(lab, member):
    server = lab({"big": {"cost": {"input": 2, "output": 8}}}, {"tokens_per_day": 150})
    client = member(server, "ann")
    costs = {one["id"]: one["cost"] for one in client.get("/v1/models").json()["data"]}
    assert costs == {"small": {"input": 1, "output": 1}, "big": {"input": 2, "output": 8}}
    assert "counts as 2, and a reply" in client.get("/").text
    assert client.chat(model="big").json()["usage"]["total_tokens"] == 14
    assert client.chat(model="small").ok and client.chat(model="big").ok
    usage = client.usage()
    assert [one["charged_tokens"] for one in usage["recent"]] == [52, 14, 52]
    assert usage["remaining"]["tokens_per_day"]["remaining"] == 150 - 118
    assert "counts as 2" in error_of(client.chat(model="big"), 429)["message"]
    assert client.chat(model="small").ok
    (row,) = [one for one in server.admin("usage", by=["model"]) if one["model"] == "big"]
    assert (row["prompt_tokens"], row["completion_tokens"], row["charged_tokens"]) == (20, 8, 104)


def test_rates_are_those_of_the_admission(lab, member, background):
    server = lab({"big": {"cost": 4}}, {"tokens_per_day": 10_000})
    client = member(server)
    running = background.submit(client.chat, script(pause=0.8), model="big")
    server.wait_for_queue(1)
    server.write(models={"big": {"cost": 100}})
    assert running.result().ok
    wait_for(lambda: client.usage()["remaining"]["tokens_per_day"]["remaining"] == 10_000 - 56)


def test_limits_on_one_model_are_exact_and_leave_the_others_alone(lab, member, background):
    limits = {"requests_per_day": 5, "max_output_tokens": 3}
    server = lab({"big": {"aliases": ["large"]}}, {"per_model": {"large": limits}})
    client = member(server)
    replies = list(background.map(lambda _: client.chat(model="big"), range(12)))
    assert sorted(one.status_code for one in replies) == [200] * 5 + [429] * 7
    assert "your limit on this model" in error_of(client.chat(model="large"), 429)["message"]
    assert client.get("/v1/models/big").json()["max_output_tokens"] == 3
    assert client.usage()["per_model"]["big"]["requests_per_day"]["remaining"] == 0
    assert client.chat(model="small").ok and member(server).chat(model="big").ok
    # Neither the idle lane nor a batch is a way around it.
    assert client.chat(model="big", service_tier="flex").status_code == 429
    batch = batches.start(client, batches.lines(2, chat_body(model="big")))
    wait_for(lambda: "5 requests per day" in (batches.state(client, batch)["paused"] or ""))
    assert batches.state(client, batch)["resumes_at"] % 86400 in (86399, 0, 1)


def test_a_new_limit_on_a_model_counts_what_was_used_before_it(lab, member):
    server = lab({})
    client = member(server)
    assert all(client.chat(model=name).ok for name in ("big", "big", "small"))
    server.write(tiers={"default": {"per_model": {"big": {"tokens_per_month": 100}}}})
    left = wait_for(lambda: client.usage()["per_model"].get("big"))
    assert left["tokens_per_month"]["remaining"] == 100 - 28


def test_a_wait_for_one_models_concurrent_holds_up_no_other(lab, member, background):
    server = lab({}, {"per_model": {"big": {"concurrent": 1}}})
    client = member(server)
    with client.hold(model="big"):
        server.wait_for_queue(1)
        second = background.submit(client.chat, model="big")
        server.wait_for_queue(1, 1)
        assert client.chat(model="small").ok and not second.done()
    assert second.result().ok


def test_a_budget_is_exact_and_no_member_spends_it_all(lab, member, background, hooks):
    server = lab({"big": PAID | {"budget_per_month": 1}}, alerts=hooks.config)

    def spend(client):
        served = sum(background.map(lambda _: client.chat("Hi " * 12, model="big").ok, range(8)))
        while client.chat("Hi " * 12, model="big").ok:
            served += 1
        return served

    first = member(server, "first")
    assert spend(first) in (9, 10) and ("budget", "firing") not in hooks.told()
    assert error_of(first.chat("Hi " * 12, model="big"), 429)["code"] == "insufficient_quota"
    served = spend(member(server)) + spend(member(server)) + spend(member(server))
    assert served in (9, 10, 11)
    wait_for(lambda: ("budget", "firing") in hooks.told())
    report = server.cli("usage", "--by", "model", "--csv").stdout
    (row,) = csv.DictReader(io.StringIO(report))
    assert 0.95 <= float(row["money"]) <= 1
    assert float(row["money"]) == pytest.approx(0.05 * int(row["requests"]))


@pytest.mark.parametrize(
    ("models", "tier"),
    [
        ({"big": PAID | {"budget_per_month": 10, "budget_per_member": 0.12}}, {}),
        ({}, {"per_model": {"big": {"requests_per_day": 2}}}),
    ],
)
def test_a_joined_person_brings_what_they_have_spent_on_a_model(lab, member, models, tier):
    server = lab(models, more_tiers={"people": tier})
    front_end = member(server, "webui", people_tier="people")
    member(server, "ada", tier="people")

    def chat():
        return front_end.chat(model="big", max_tokens=4, headers={"X-End-User": "p1"}).status_code

    assert [chat(), chat(), chat()] == [200, 200, 429]
    server.admin("users/join", person="webui/p1", user="ada")
    assert [chat(), chat()] == [429, 429]


def test_a_batch_pays_from_the_budget_too(lab, member):
    server = lab({"big": PAID | {"budget_per_month": 1, "budget_per_member": 0.17}})
    client = member(server)
    batch = batches.start(client, batches.lines(9, chat_body(model="big")))
    wait_for(
        lambda: batches.state(client, batch)["resumes_at"] and batches.done(client, batch) == 3
    )
    assert client.usage()["per_model"]["big"]["money_per_month"]["remaining"] == 0.02


def test_a_fallback_only_model_is_paid_for_only_as_a_fallback(lab, member):
    big = PAID | {"fallback_only": True, "budget_per_month": 0.25, "cost": 3}
    server = lab({"small": {"fallback": "big"}, "big": big})
    client = member(server)
    assert [one["id"] for one in client.get("/v1/models").json()["data"]] == ["small"]
    assert "only stands in" in error_of(client.chat(model="big"), 404)["message"]
    batch = batches.start(client, batches.lines(1, chat_body(model="big")))
    assert batches.ended(client, batch)["request_counts"]["failed"] == 1
    server.admin("engines/pause", engine="small")
    wait_for(lambda: client.chat(model="small").json().get("model") == "big")
    assert client.chat().json()["model"] == "big"
    receipt = client.usage()["recent"][0]
    assert (receipt["charged_tokens"], receipt["money"]) == (42, 0.05)
    assert client.chat(model="small").status_code == 503  # their half is spent


def test_a_budget_counts_what_a_provider_bills_for_a_reply_that_fails(lab, member):
    server = lab({"big": PAID | {"budget_per_month": 10}})
    client = member(server)
    assert "error" in client.chat(script(cut_after=3), model="big", stream=True, max_tokens=9).text
    (receipt,) = wait_for(lambda: client.usage()["recent"])
    assert receipt["charged_tokens"] == 0 and receipt["money"] > 0.03
    left = client.usage()["per_model"]["big"]["money_per_month"]["remaining"]
    assert left == pytest.approx(5 - receipt["money"])
    (row,) = server.admin("usage", by=["model"])
    assert (row["requests"], row["money"]) == (0, receipt["money"])


def test_no_member_can_send_their_own_requests_to_the_paid_fallback(lab, member, background):
    small = {"fallback": "big", "fallback_after_seconds": 0.3}
    tier = {"per_model": {"small": {"concurrent": 1}}}
    server = lab({"small": small, "big": PAID | {"fallback_only": True}}, tier)
    client = member(server)
    with client.hold(model="small"):
        server.wait_for_queue(1)
        assert client.chat(model="small", headers={"X-Max-Wait": "0"}).status_code == 503
        second = background.submit(client.chat, model="small")
        time.sleep(1.5)  # for a move that should not come
    assert second.result().json()["model"] == "small"
