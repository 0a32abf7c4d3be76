"""The admin's page in real Chromium, and the staff's through nginx."""

import pytest
from selenium.webdriver import ActionChains, Keys

from tests.support.browser import HOSTILE, row
from tests.support.client import Client
from tests.support.launched import launch
from tests.support.nginx import Nginx

pytestmark = pytest.mark.slow

TIERS = {"chat": {"tokens_per_day": 100_000, "requests_per_minute": 60}, "batch": {}}


@pytest.fixture
def server(stack):
    config = {"groups": {"class": {"tokens_per_week": 10**6}}, "site": {"name": "Our GPU"}}
    return stack.server(engines={"main": {"launch": launch(), "slots": 1}}, tiers=TIERS, **config)


def open_as_admin(browser, server, view=""):
    browser.driver.get(f"{server.url}/admin#{view}")
    browser.submit("#sign-in", key=server.key("root", admin=True))
    browser.shows("root · admin")


def test_the_overview_and_a_queue_that_holds_still(browser, server, member):
    pest, ann = member(server, HOSTILE, limits={"requests_per_minute": 4}), member(server, "ann")
    reply_id = ann.chat().json()["id"]
    open_as_admin(browser, server, "queue")
    with pest.hold(), pest.hold():
        browser.shows(f"{HOSTILE}\t1\t1", "#queue")
        before = browser.find("#queue button").location
        with member(server, "0 sorts first").hold():
            browser.shows("0 sorts first", "#queue")
            assert browser.find("#queue button").location == before
            browser.check_looks("admin-queue")
    assert [pest.chat().status_code for _ in range(5)][-1] == 429
    browser.press("Ban")
    browser.shows(f"Ban {HOSTILE}", "dialog h2")
    browser.submit("dialog", reason="spam", until="7d")
    browser.shows("is banned")
    assert pest.chat().status_code == 403 and ann.chat().ok
    browser.press("Overview")
    browser.shows("requests per minute", "#refused")
    browser.shows("ann", "#top")
    browser.check_looks("admin-overview")
    browser.press("Find a request")
    browser.submit("dialog", request=reply_id)
    browser.press("ann", "//dialog")
    browser.shows("How it has been for them")
    browser.press("Audit")
    browser.shows(f"Banned {HOSTILE} (", "#audit")
    browser.check_looks("admin-audit")


def test_members_are_paged_and_each_form_shows_what_holds_now(browser, server):
    server.admin("keys/import", csv="user\n" + "\n".join(f"member {at:02}" for at in range(60)))
    made = server.admin(
        "keys/create", user="zoe", label="Bot", expires="2099-01-01", limits={"tokens_per_day": 500}
    )
    zoe = Client(server.url, made["key"])
    open_as_admin(browser, server, "members")
    browser.press("Next")
    browser.shows("26 to 50 of 62")
    browser.check_looks("admin-members")
    browser.press("New member")
    browser.submit("dialog", user="Zoe")
    browser.shows("already", "dialog")
    ActionChains(browser.driver).send_keys(Keys.ESCAPE).perform()
    browser.fill(".filters", search="zo")
    browser.shows("1 to 1 of 1")
    browser.find("#users a").send_keys(Keys.ENTER)
    browser.press("Edit")
    assert browser.find("dialog [name=tokens_per_day]").get_property("value") == "500"
    browser.check_looks("admin-dialog")
    browser.submit("dialog", requests_per_minute="100")
    browser.shows("has no effect")
    key = zoe.usage()["key"]
    assert (key["expires"], key["limits"]["tokens_per_day"]) == (made["expires"], 500)
    browser.act("Boost", requests_per_minute="90")
    browser.act("Group", group="class")
    assert zoe.usage()["limits"] == zoe.usage()["limits"] | {
        "requests_per_minute": 90,
        "tokens_per_week": 10**6,
    }
    zoe.chat()
    browser.act("Tier", tier="batch", until="1d")
    browser.shows("batch until", "#profile")
    browser.check_looks("admin-member")
    browser.press("New key")
    ActionChains(browser.driver).double_click(
        browser.find("dialog button:not([type=button])")
    ).perform()
    assert Client(server.url, browser.take_secret()).chat().ok
    assert len(server.admin("keys/list", user="zoe")) == 2
    browser.act("Delete")
    browser.shows("No member fits.")  # the search is kept
    browser.fill(".filters", search=" ")
    browser.shows("of 61")


def test_invites_by_batch_engines_and_an_outage_that_ends(browser, server):
    open_as_admin(browser, server, "invites")
    browser.act("New invites", label="Fair", count="10")
    codes = browser.take_secret().split()
    keys = [
        server.admin("redeem", invite=code, user=name)["key"]
        for code, name in zip(codes, ("ann", "bob"), strict=False)
    ]
    assert len(codes) == 10 and server.admin("invites/list")[0]["expires"]
    browser.driver.refresh()
    browser.shows("ann\nbob", "#invites")
    browser.check_looks("admin-invites")
    browser.act("Revoke", with_members=True)
    assert {row["status"] for row in server.admin("invites/list")} == {"revoked"}
    assert [Client(server.url, key).chat().status_code for key in keys] == [401, 401]
    browser.press("Engines")
    server.write(engines={"main": {"launch": launch("new")}})
    browser.shows("Pending until a restart", "#engines")
    browser.check_looks("admin-engines")
    browser.act("Restart")
    browser.soon(lambda: "tiny" not in browser.text("#engines"))
    browser.act("Pause", message="Back soon")
    browser.shows("Back soon", "#engines")
    server.stop()
    browser.shows("could not be reached", "#outage")
    server.start()
    browser.soon(lambda: not browser.find("#outage").is_displayed())


def test_a_moderator_works_through_nginx_where_admin_is_closed(
    browser, stack, server, need, tmp_path
):
    nginx = stack.enter_context(Nginx(need("nginx"), tmp_path, server.port))
    pest, admin = Client(server.url, server.key("pest")), server.key(admin=True)
    assert nginx.send("POST", "/admin/api/users/list", key=admin).status == 404
    for path in (
        "/staff/api/keys/create",
        "/staff/../admin/api/keys/create",
        "//admin/api/keys/create",
    ):
        assert nginx.send("POST", path, {"user": "x"}, admin).status in (403, 404)
    browser.driver.get(f"{nginx.url}/staff#member/pest")
    browser.submit("#sign-in", key=pest.key)
    browser.shows("This needs an admin key")
    browser.submit("#sign-in", key=server.key("helper", role="moderator"))
    browser.act("Ban")
    assert pest.chat().status_code == 403 and "New key" not in browser.text()
    browser.act("Unban")
    assert pest.chat().ok


def test_an_engine_is_stopped_and_a_card_is_lent_and_reclaimed(browser, stack):
    engines = {"main": {"launch": launch() | {"gpus": [1], "gpu_memory": "20GiB"}}}
    server = stack.server(engines=engines, gpus=[48, 48])
    open_as_admin(browser, server, "engines")
    browser.shows("main, 20.0 GiB", "#gpus")
    browser.act("Stop", message="New fans.", until="2h")
    browser.shows("stopped", "#engines")
    browser.act("Resume")
    browser.press("Lend", row("Card 1"))
    browser.submit("dialog", start="tonight")
    browser.shows("time of day", "dialog")
    browser.submit("dialog", start="now", until="2h", message=HOSTILE)
    browser.shows("lent", "#engines")
    browser.shows(HOSTILE, "#engines")
    browser.check_looks("admin-cards")
    browser.act("Reclaim")
    server.wait_for_engines("up")
