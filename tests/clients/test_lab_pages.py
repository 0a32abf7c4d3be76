"""A lab's pages in real Chromium, through nginx, with two processes."""

import csv
import json

import pytest

from tests.support import batches
from tests.support.browser import HOSTILE, row
from tests.support.client import Client, chat_body, script
from tests.support.nginx import Nginx
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow

TIERS = {
    "default": {"borrowed_engines": True, "per_model": {"tiny": {"requests_per_day": 500}}},
    "person": {"requests_per_minute": 60, "concurrent": 1, "queued": 2},
    "small": {"idle_tokens_per_day": 400, "max_output_tokens": 4, "tokens_per_day": 10_000},
}


@pytest.fixture(scope="module")
def server(module_stack):
    engine = module_stack.engine("--context", 16_384)
    ada = {"url": module_stack.engine("--model", "hers").url, "run_by": "Ada", "models": ["hers"]}
    return module_stack.server(
        engines={"main": {"url": engine.url, "slots": 2}, "ada": ada},
        models={"tiny": {"cost": 2}},
        tiers=TIERS,
        batches={},
        processes=2,
        trusted_proxies=["127.0.0.1"],
    )


@pytest.fixture(scope="module")
def site(module_stack, server, need, tmp_path_factory):
    nginx = Nginx(need("nginx"), tmp_path_factory.mktemp("nginx"), server.port)
    return module_stack.enter_context(nginx).url


@pytest.fixture(scope="module")
def person(server):
    key = server.key("webui", people_tier="person")

    def client(name):
        about = {"X-OpenWebUI-User-Id": f"id-of-{name.lower()}", "X-OpenWebUI-User-Name": name}
        return Client(server.url, key, about)

    return client


@pytest.fixture
def staff(browser, server, site):
    return lambda view: browser.sign_in(f"{site}/staff#{view}", server.key(role="moderator"))


@pytest.fixture
def admin(browser, server):
    """nginx closes this page to the public, so it is reached as through SSH."""
    return lambda view: browser.sign_in(f"{server.url}/admin#{view}", server.key(admin=True))


def test_whoever_floods_through_a_front_end_is_named_and_banned_alone(
    browser, server, person, staff
):
    ann, troll = person("Ann"), person("Troll")
    assert ann.chat().ok
    reply_id = [troll.chat().json() for _ in range(55)][-1]["id"]
    with troll.hold(), troll.hold(), troll.hold():
        server.wait_for_queue(1, 2)
        assert troll.chat().status_code == 429
        staff("overview")
        browser.shows("Troll", "#refused")
        browser.shows("Troll", "#top")
        browser.press("Find a request")
        browser.submit("dialog", request=reply_id)
        browser.shows("Troll", "#found")
        browser.press("Close")
        browser.press("Queue")
        browser.shows("through webui\n\t1\t2", "#queue")
        browser.shows("the limit on requests at once", "#queue")
        browser.press("Ban", row("Troll"))
        browser.shows("Ban Troll (webui/id-of-troll)", "dialog")
        browser.submit("dialog", reason="flood")
        browser.shows("is banned")
    assert troll.chat().status_code == 403 and ann.chat().ok
    browser.driver.execute_script("location.hash = '#member/webui%2Fid-of-ann'")
    browser.shows("of their last 2 requests")


def test_a_join_is_shown_found_and_undone(browser, server, person, member, admin):
    own, behind = member(server, "bea"), person("Beatrix")
    assert own.chat().ok and behind.chat().ok
    admin("member/webui%2Fid-of-beatrix")
    browser.act("Join", user="bea")
    browser.shows("webui/id-of-beatrix", "#profile")
    browser.shows("1 to 2 of 2")
    with behind.hold():
        server.wait_for_queue(1)
        assert server.admin("users/show", user="bea")["running"] == 1
    browser.press("Members")
    browser.fill("[role=search]", search="Beatrix")
    browser.shows("1 to 1 of 1")
    browser.press("bea", "//table")
    browser.act("Unlink")
    browser.soon(lambda: "Also is" not in browser.text("#profile"))


def test_a_batch_that_pauses_shows_its_quota_and_when_it_goes_on(browser, server, site, member):
    client = member(server, tier="small")
    batches.ended(client, batches.start(client, batches.lines(3, chat_body(temperature=9))))
    batch = batches.start(client, batches.lines(100))
    wait_for(lambda: batches.state(client, batch)["resumes_at"])
    browser.sign_in(f"{site}/member", client.key)
    browser.shows("Tokens left today for batches", "#quota")
    browser.shows("It goes on by itself at", "#batches")
    assert all(text in browser.text("#batches") for text in ("in.jsonl", batch, "all failed"))
    assert "The commonest error" in browser.text("#batches") and "temperature" in browser.text()
    assert "other than lines of batches" in browser.text("#recent")
    browser.check_looks("batch-paused")
    server.admin("batches/cancel", batch=batch)
    browser.shows("cancelled by the staff", "#batches")
    client.request("DELETE", f"/v1/files/{batches.state(client, batch)['output_file_id']}")
    browser.shows("Results: no longer kept", "#batches")


def test_batches_beyond_a_page_are_reached_and_filtered(browser, server, site, member, staff):
    client = member(server, "many")
    form = {
        "files": {"file": ("x" * 200 + ".jsonl", batches.lines(1))},
        "data": {"purpose": "batch"},
    }
    fields = {"input_file_id": client.request("POST", "/v1/files", **form).json()["id"]}
    made = [
        client.post("/v1/batches", fields | {"endpoint": "/v1/chat/completions"}) for _ in range(55)
    ]
    staff("batches")
    browser.fill("[role=search]", search="many")
    browser.shows("1 to 50 of 55")
    browser.press("Next")
    browser.shows("51 to 55 of 55")
    browser.sign_in(f"{site}/member", client.key)
    browser.shows("1 to 20 of 55")
    card = browser.find("#batches")
    browser.resize(1000)
    assert card.get_property("scrollWidth") <= card.get_property("clientWidth")
    batches.ended(client, made[-1].json()["id"], 90)


def test_a_lost_reply_makes_one_key_which_is_shown(browser, server, admin):
    admin("members")
    browser.press("New member")
    browser.lose_next_reply("/admin/api/keys/create")
    browser.submit("dialog", user="lucky")
    browser.shows("could not be reached", "dialog")
    browser.submit("dialog")
    assert Client(server.url, browser.take_secret()).chat().ok
    assert len(server.admin("keys/list", user="lucky")) == 1


def test_a_member_gets_settings_costs_and_a_say_on_borrowed_engines(browser, server, site, member):
    client = member(server, "cal", label=HOSTILE, limits={"requests_per_day": 1})
    assert client.chat(script(first=0.2, pause=0.1), stream=True).ok and not client.chat().ok
    browser.sign_in(f"{site}/member", server.key("cal"))
    browser.shows("ANTHROPIC_BASE_URL", "#settings-text")
    assert "16,384" in browser.text("#shortfalls") and "operator" in browser.text("#shortfalls")
    browser.fill("#settings", tool="opencode")
    assert "tiny" in str(json.loads(browser.text("#settings-text"))["provider"])
    browser.fill("#settings", tool="OpenAI SDK")
    assert not browser.text("#shortfalls")
    assert "counts as 2" in browser.text("#costs")
    assert "tiny: requests left today\n\n499" in browser.text("#quota")
    browser.shows("It can be tried again from", "#recent")
    assert "It took" in browser.text("#recent") and "on main" in browser.text("#recent")
    server.admin("keys/rotate", key=client.key)
    browser.sign_in(f"{site}/member", server.key("cal"))
    browser.shows(HOSTILE, "#recent")
    browser.find("#borrowed input").click()
    browser.shows("Saved.")
    assert member(server, "cal").chat(model="hers").status_code == 404
    browser.resize(375)
    assert browser.find("header nav a").size["height"] >= 44
    browser.check_looks("member-lab")


def test_the_history_is_plotted_and_an_hour_says_who(browser, server, member, staff):
    assert member(server, "dee").chat(max_tokens=8000).ok
    wait_for(lambda: "dee" in str(server.admin("history")))
    staff("history")
    browser.shows("tiny:", "#capacity")
    browser.find("#history .column").click()
    browser.shows("Nothing happened", "#hour")
    for column in (":last-child", ":nth-last-child(2)"):  # the hour may have ended meanwhile
        browser.find(f"#history .column{column}").click()
        if "dee" in browser.text("#hour"):
            break
    assert "dee" in browser.text("#heaviest") and "GPU time" in browser.text("#hour")
    browser.check_looks("admin-history")


def test_a_report_names_keys_and_its_file_names_the_period(
    browser, server, member, staff, tmp_path
):
    assert member(server, "eve", label="laptop").chat().ok
    staff("usage")
    browser.fill(".filters", by="key")
    browser.shows("'laptop'", "#usage")
    browser.fill(".filters", month=browser.find("[name=month] option:nth-child(5)").text)
    browser.shows("No usage in this time")
    (header,) = csv.reader(browser.download("Save as CSV", tmp_path / "empty").splitlines())
    assert header[:2] == ["key", "user"] and header[-2:] == ["from", "to"]
    assert "-01-to-" in next((tmp_path / "empty").iterdir()).name


def test_the_front_page_refreshes_its_notice_and_its_curl_line_sets_the_key(browser, server, site):
    browser.driver.get(site)
    assert browser.text("#snippet-1").startswith("KEY=")
    server.write(site={"notice": "Closed on Friday."})
    wait_for(lambda: "Closed on Friday." in browser.text(), 30)
