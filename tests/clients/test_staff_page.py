"""Bans, invites, front ends' people and reports on the admin's page, in real Chromium."""

import csv
import time

import pytest

from tests.support.browser import HOSTILE, row
from tests.support.client import Client

pytestmark = pytest.mark.slow

TIERS = {"chat": {"tokens_per_day": 100_000, "requests_per_minute": 60}, "batch": {}}


@pytest.fixture(scope="module")
def server(module_stack):
    config = {"groups": {"class": {}}, "anonymous": {"tier": "chat"}}
    return module_stack.server(module_stack.engine(), tiers=TIERS, **config)


@pytest.fixture
def open_view(browser, server):
    return lambda view: browser.sign_in(f"{server.url}/admin#{view}", server.key(admin=True))


def go(browser, view):
    browser.driver.execute_script("location.hash = arguments[0]", view)


def test_a_short_ban_spares_the_invite_and_its_reason_is_not_the_next_members(
    browser, server, open_view
):
    (invite,) = server.admin("invites/create", uses=5)
    ann, bob = (
        Client(server.url, server.admin("redeem", invite=invite["code"], user=name)["key"])
        for name in ("ann", "bob")
    )
    with ann.hold(), bob.hold():
        open_view("queue")
        browser.shows("bob", "#queue")
    browser.act("Ban", row("ann"), reason="spam", until="1h")
    assert server.admin("users/show", user="bob")["invite_is_open"]
    release = browser.hold_next_request("/admin/api/users/show")
    browser.press("Ban", row("ann"))
    go(browser, "member/bob")
    browser.shows("How it has been for them")
    release()
    assert not browser.text("dialog")
    browser.press("Ban")
    browser.shows("Ban bob", "dialog h2")
    assert browser.value("dialog [name=reason]") == ""
    browser.submit("dialog")
    browser.soon(lambda: not server.admin("users/show", user="bob")["invite_is_open"])


def test_a_member_named_like_a_visitor_can_be_banned(browser, server, member, open_view):
    pest = member(server, name := "(anonymous-0123456789ab)")
    with pest.hold(), Client(server.url, None).hold():
        open_view("queue")
        browser.act("Ban", row(name))
        browser.press("Ban", f"//tr[contains(., '(anonymous-') and not(contains(., '{name}'))]")
    assert pest.chat().status_code == 403
    browser.shows("is a visitor without a key", "#notice")


def test_a_person_behind_a_front_end_is_found_moved_banned_and_joined(browser, server, open_view):
    key = server.key("webui", tier="batch", people_tier="chat")
    zoe, other = (
        Client(server.url, key, {"X-OpenWebUI-User-Id": one, "X-OpenWebUI-User-Name": name})
        for one, name in (("42", f"Zo%C3%AB {HOSTILE}"), ("43", "Other"))
    )
    assert zoe.chat().ok and other.chat().ok
    server.key("AC/DC")
    open_view("members")
    browser.fill(".filters", role="person")
    browser.shows("1 to 2 of 2")
    browser.fill(".filters", search="zoe")
    browser.shows("1 to 1 of 1")
    browser.press("webui/42")
    browser.shows(f"Zoë {HOSTILE}", "#profile")
    browser.check_looks("admin-person")
    assert "New key" not in browser.text()
    browser.act("Boost", requests_per_minute="90")
    browser.act("Group", group="class")
    assert zoe.usage()["limits"]["requests_per_minute"] == 90
    browser.act("Tier", tier="batch")
    browser.act("Ban")
    assert (zoe.chat().status_code, other.chat().status_code) == (403, 200)
    browser.act("Unban")
    browser.driver.back()
    browser.shows("1 to 1 of 1")
    assert (browser.value("[name=search]"), browser.value("[name=role]")) == ("zoe", "person")
    browser.press("webui/42")
    browser.act("Join", user="AC/DC")
    browser.shows("AC/DC", "h1")
    browser.act("Rename", name="Zoe")
    browser.shows("Zoe", "h1")
    go(browser, "member/webui%2F43")
    browser.shows("Other", "#profile")
    go(browser, "member/webui%2F42")
    browser.shows("Zoe", "h1")
    go(browser, "member/webui")
    browser.shows("front end for chat", "#keys")
    browser.press("Ban")
    browser.shows("everyone behind it is locked out", "dialog")


def test_the_usage_report(browser, server, member, open_view, tmp_path):
    student = member(server, HOSTILE)
    server.admin("users/group", user=HOSTILE, group="class")
    assert student.chat().ok
    open_view("usage")
    browser.shows(HOSTILE, "#usage")
    assert len(browser.driver.find_elements("css selector", "#usage-chart rect")) >= 28
    browser.check_looks("admin-usage")
    browser.fill(".filters", by="group")
    browser.shows("class", "#usage")
    saved = csv.DictReader(browser.download("Save as CSV", tmp_path / "csv").splitlines())
    assert "class" in [one["group"] for one in saved]
    browser.fill(".filters", month=time.strftime("%Y-%m", time.gmtime(time.time() - 62 * 86400)))
    browser.shows("No usage in this time.")
    browser.fill(".filters", month="", by="user")
    browser.press("<img")
    browser.shows("How it has been for them")
    browser.driver.back()
    browser.shows(HOSTILE, "#usage")
    assert len(browser.driver.find_elements("css selector", "#usage-chart rect")) == 30
    browser.fill(".filters", last_day="01012001")
    browser.shows("comes after the last", "#view")
    assert not browser.text("#usage")


def test_a_lost_reply_makes_no_second_invites_and_revoke_is_up_to_date(browser, server, open_view):
    open_view("invites")
    browser.lose_next_reply("/admin/api/invites/create")
    browser.press("New invites")
    browser.submit("dialog", label="Fair", count="3")
    browser.shows("could not be reached", "dialog")
    browser.submit("dialog")
    codes = browser.take_secret().split()
    assert sum(one["label"] == "Fair" for one in server.admin("invites/list")) == len(codes) == 3
    browser.shows("Fair", "#invites")
    server.admin("redeem", invite=codes[0], user="latecomer")
    browser.press("Revoke", row("Fair"))
    browser.shows("the 1 member who joined", "dialog")


def test_a_second_boost_leaves_the_first_and_the_audit_trail_is_searched(
    browser, server, open_view
):
    server.key("Renée")
    first = server.admin("users/boost", user="Renée", limits={"tokens_per_day": 10**6}, until="1h")
    open_view("member/Ren%C3%A9e")
    browser.act("Boost", requests_per_minute="90")
    boosts = server.admin("users/show", user="Renée")["boosts"]
    assert len(boosts) == 2 and boosts["tokens_per_day"] == first["boosts"]["tokens_per_day"]
    browser.press("Audit")
    browser.fill(".filters", search="renee")
    browser.shows("1 to 3 of 3")
    assert boosts["tokens_per_day"]["until"] not in browser.text()  # it is in local time


def test_an_admin_replaces_a_leaked_key(browser, server, member, open_view):
    leaked = member(server, "lea")
    child = leaked.post("/member/api/keys/create", {"label": "Thief"}).json()["key"]
    open_view("member/lea")
    browser.press("Replace", row("(no label)"))
    browser.shows("Thief", "dialog ul")
    browser.submit("dialog", leaked=True)
    browser.shows("This also ended the key 'Thief'", "dialog")
    keys = leaked.key, child, browser.take_secret()
    assert [Client(server.url, one).chat().status_code for one in keys] == [401, 401, 200]


def test_a_spreadsheet_from_excel_needs_its_encoding(browser, server, open_view, tmp_path):
    (file := tmp_path / "users.csv").write_bytes("user\nJosé\n".encode("cp1252"))
    open_view("members")
    browser.press("Import")
    browser.find("dialog [name=file]").send_keys(str(file))
    browser.submit("dialog")
    browser.shows("CSV UTF-8", "dialog")
    browser.submit("dialog", encoding="windows-1252")
    assert "José" in browser.take_secret()
