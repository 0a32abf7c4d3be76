"""Batches on the member's page and on the admin's, in real Chromium."""

import json

import pytest

from tests.support import batches
from tests.support.batches import line, lines, start, state
from tests.support.browser import HOSTILE, row
from tests.support.client import Client, chat_body, script

pytestmark = pytest.mark.slow

TIERS = {"default": {}, "small": {"idle_tokens_per_day": 30, "max_output_tokens": 4}}
LONG = lines(2000, chat_body(script(pause=0.02), max_tokens=5))


@pytest.fixture(scope="module")
def server(module_stack):
    return module_stack.server(module_stack.engine(), slots=2, tiers=TIERS, batches={})


@pytest.fixture
def client(browser, server, member):
    client = member(server)
    browser.sign_in(f"{server.url}/member", client.key)
    return client


@pytest.fixture
def choose(browser, tmp_path):
    def choose(name, text):
        (tmp_path / name).write_text(text)
        browser.press("New batch")
        browser.find("dialog [name=file]").send_keys(str(tmp_path / name))

    return choose


def test_a_file_is_handed_in_and_its_results_are_collected(browser, client, choose, tmp_path):
    bodies = {"good": {"prompt": "a", "max_tokens": 2}, "bad": {"prompt": "a", "temperature": 9}}
    choose(
        f"{HOSTILE}.jsonl",
        "\n".join(line(name, body, "/v1/completions") for name, body in bodies.items()),
    )
    browser.soon(lambda: browser.value("dialog [name=endpoint]") == "/v1/completions")
    browser.check_looks("batch-dialog")
    browser.submit("dialog")
    browser.shows("partly failed", "#batches")
    assert all(text in browser.text("#batches") for text in ("<img", "2 of 2", "1 failed"))
    for label, name in (("Results", "good"), ("Errors", "bad")):
        assert json.loads(browser.download(label, tmp_path / label))["custom_id"] == name
    browser.find("#batch-list summary").click()
    browser.check_looks("batch-done")
    browser.press("Delete", row("<img"))
    browser.shows("cannot be undone", "dialog")
    assert len(client.get("/v1/files").json()["data"]) == 3
    browser.submit("dialog")
    browser.soon(lambda: "<img" not in browser.text("#files"))


def test_progress_a_likely_end_and_a_cancel(browser, client, choose, tmp_path):
    choose("long.jsonl", LONG)
    browser.submit("dialog")
    browser.shows("likely done", "#batches")
    assert "of 2,000" in browser.text("#batches")
    browser.check_looks("batch-running")
    browser.act("Cancel", row("long.jsonl"))
    browser.shows("cancelled", "#batches")
    assert "not run" in browser.text("#batches") and "2,000 of" not in browser.text("#batches")
    assert "row-0" in browser.download("Results", tmp_path / "results")


def test_an_upload_that_is_given_up_starts_nothing_and_a_bad_file_says_why(browser, client, choose):
    choose("unwanted.jsonl", lines(1))
    release = browser.hold_next_request("/v1/files")
    browser.submit("dialog")
    browser.shows("Uploading", "dialog")
    browser.press("Cancel", "//dialog")
    browser.soon(lambda: not browser.text("dialog"))
    release()
    assert client.get("/v1/batches").json()["data"] == []
    choose("bad.jsonl", lines(1) + "not JSON\n" * 9)
    browser.lose_next_reply("/v1/batches")
    browser.submit("dialog")
    browser.shows("could not be reached", "dialog")
    browser.submit("dialog")
    browser.shows("Line 2: This line is not JSON", "#batches")
    assert "More lines have mistakes" in browser.text("#batches")
    assert [len(client.get(f"/v1/{one}").json()["data"]) for one in ("files", "batches")] == [1, 1]


def test_a_paused_batch_says_why_and_a_moderator_cancels_it(browser, server):
    client = Client(server.url, server.key(HOSTILE, tier="small"))
    batch = start(client, lines(100))
    browser.soon(lambda: state(client, batch)["paused"])
    browser.sign_in(f"{server.url}/member", client.key)
    browser.shows("It goes on by itself", "#batches")
    browser.sign_in(f"{server.url}/staff#batches", server.key(role="viewer"))
    browser.shows("idle-lane tokens", "#batches")
    assert HOSTILE in browser.text("#batches") and "Cancel" not in browser.text("#batches")
    browser.sign_in(f"{server.url}/staff#batches", server.key(role="moderator"))
    browser.shows(batch, "#batches")
    browser.check_looks("admin-batches")
    browser.act("Cancel", row(batch))
    browser.soon(lambda: state(client, batch)["status"] == "cancelled")


@pytest.mark.slow
def test_deleting_the_only_file_of_the_last_page_shows_the_page_before(browser, server, member):
    owner = member(server)
    for _ in range(21):
        assert batches.upload(owner, batches.lines(1)).ok
    browser.sign_in(f"{server.url}/member", owner.key)
    browser.find("#batch-list summary").click()
    browser.shows("1 to 20 of 21")
    browser.press("Next", "//details")
    browser.shows("21 to 21 of 21")
    browser.act("Delete", "//*[@id='files']")
    browser.shows("1 to 20 of 20")
