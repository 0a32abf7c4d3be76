"""Reports by month and class, the audit trail, and what bounds a moderator."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from llm_server.accounts.values import time_text
from llm_server.accounts.who import FRONT_END_SHARES, Who
from llm_server.admin.guard import CHANGES_PER_HOUR, INVITED_PER_DAY
from llm_server.protocol.errors import ApiError
from llm_server.reports.profiles import explain_recent
from llm_server.scheduling.refusals import explain
from llm_server.store.ledger import AUDIT_DAYS, Ledger
from llm_server.store.queue import Refusal
from llm_server.web.server import brakes
from tests.support.policy import chat


def test_earlier_days_go_by_the_present_group_and_the_report_says_so(office, shared_redis):
    office.configure(groups={"class": {}})
    office.do("keys/create", user="ann")
    office.do("users/group", user="ann", group="class")
    office.now = datetime(2030, 1, 9, tzinfo=UTC).timestamp()
    prefix, ann = office.store.prefix, office.parts.accounts.named("ann").id
    for moment in ((2029, 10, 31), (2029, 11, 1), (2029, 11, 30), (2029, 12, 1)):
        day = int(datetime(*moment, tzinfo=UTC).timestamp()) // 86400
        shared_redis.client.hset(f"{prefix}usage:{day}:{ann}", "requests key tiny", 5)
        shared_redis.client.zadd(f"{prefix}usage_index", {f"{day}:{ann}": day})
    report = office.parts.usage.rows(month="2029-11", by=["group"])
    assert [(row["group"], row["requests"]) for row in report] == [("class", 10)]
    assert "present group" in report.notices[0]
    ranged = office.do("usage", first_day="2029-11-30", last_day="2029-12-01", by=["month"])
    assert [(row["month"], row["requests"]) for row in ranged] == [("2029-11", 5), ("2029-12", 5)]
    with pytest.raises(ApiError, match="2030-01"):
        office.do("usage", month="November")


def test_a_moderator_cannot_flood_the_audit_trail(office):
    office.do("keys/create", user="Zoë")
    for _ in range(CHANGES_PER_HOUR):
        office.do("users/unban", "moderator", user="Zoë")
    with pytest.raises(ApiError, match="changes an hour"):
        office.do("users/unban", "moderator", user="Zoë")
    (entry,) = office.do("audit", search="made the key")
    assert "Zoë" in entry["text"] and office.do("audit", search="zoe")


def test_a_moderators_invites_are_capped(office):
    office.do("invites/create", "moderator", count=2, uses=INVITED_PER_DAY // 2)
    with pytest.raises(ApiError, match="places in invites"):
        office.do("invites/create", "moderator")


def test_a_second_boost_does_not_stretch_the_first(office):
    office.do("keys/create", user="ann")
    office.do("users/boost", user="ann", limits={"concurrent": 99}, until="1h")
    office.do("users/boost", user="ann", limits={"queued": 999}, until="7d")
    boosts = office.parts.users.existing("ann").boosts
    assert boosts["queued"][1] - boosts["concurrent"][1] > 6 * 86400


def test_users_by_role(office):
    office.do("keys/create", user="ann", role="moderator")
    office.do("keys/create", user="bob")
    assert [row["user"] for row in office.do("users/list", role="moderator")] == ["ann"]


def test_audit_entries_go_by_their_age(office):
    ledger = Ledger(office.store)
    for days in (AUDIT_DAYS + 2, AUDIT_DAYS - 2, 0):
        ledger.add_audit({"time": time_text(office.now - days * 86400), "days": days})
    ledger.prune_usage(30)
    assert [entry["days"] for entry in ledger.audit(10)] == [0, AUDIT_DAYS - 2]


def test_a_profile_counts_repeated_refusals_and_names_the_longest_wait():
    waits = [("slots", 1500), ("slots", 1500), ("own_limit", 40_000)]
    receipts = [{"waited_for": cause, "queued_ms": ms} for cause, ms in waits]
    receipts.append({"queued_ms": 0, "cause": "Too many requests.", "repeats": 280})
    waited, refused = explain_recent(receipts)
    assert waited.startswith("3 of their last 284") and "the limit on requests at once" in waited
    assert refused.startswith("Refused or failed: 281")


def test_a_budget_that_classmates_hold_is_named_as_the_cause():
    refusal = Refusal("tokens_held", 5000, wait=1000, scope="group")
    message = explain(refusal, chat().plan).message
    assert "also other members'" in message and "Your group shares" in message


def test_a_slow_schema_pauses_its_sender_and_not_the_others_on_the_key(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(brakes, "time", clock)
    monkeypatch.setattr(brakes, "gevent", clock)
    pauses, starts = brakes.SchemaPauses(), []
    for person in ("ann", "bob", "ann"):
        pauses.take_turn(Who.behind("webui", person), brakes.ENGINE_LOOP_SHARE)
        starts.append(clock.now)
    assert starts == pytest.approx([0, 1 / FRONT_END_SHARES, 1])


def test_people_beyond_the_bound_are_summed_and_the_report_says_so(office, shared_redis):
    office.do("keys/create", user="webui", front_end=True)
    prefix, webui, day = (
        office.store.prefix,
        office.parts.accounts.named("webui").id,
        office.store.today(),
    )
    shared_redis.client.zadd(f"{prefix}usage_index", {f"{day}:{webui}": day})
    field = "requests@main key tiny\tdefault\t\tothers"
    shared_redis.client.hset(f"{prefix}usage_details:{day}:{webui}", field, 7)
    report = office.parts.usage.rows(by=["person"])
    assert [(row["person"], row["requests"]) for row in report] == [("(others)", 7)]
    assert "has the sum of the rest" in report.notices[0]


def test_former_names_are_found_in_lists_and_in_the_audit_trail(office):
    key = office.do("keys/create", user="webui", front_end=True)["key"]
    office.caller(key, "ann-1")
    office.do("users/rename", user="webui", name="chat")
    office.do("users/rename", user="chat", name="portal")
    for search in ("webui", "chat", "portal"):
        found = [row["user"] for row in office.do("users/list", search=search)]
        assert found == ["portal", "webui/ann-1"]
        assert len(office.do("audit", search=search)) == 3
    assert office.do("users/show", user="portal/ann-1")["front_end"] == "portal"
