"""A member's keys on their own page, and the chat on a phone, in real Chromium."""

import re

import pytest
from selenium.webdriver import ActionChains, Keys

from tests.support.browser import HOSTILE, row
from tests.support.client import Client, script


@pytest.fixture(scope="module")
def server(module_stack):
    return module_stack.server(module_stack.engine(), tiers={"default": {"max_keys": 9}})


def made_with(client, **fields):
    return Client(client.url, client.post("/member/api/keys/create", fields).json()["key"])


def statuses(*clients):
    return [one.chat().status_code for one in clients]


def test_replace_shows_what_a_leak_would_end_and_the_new_key_outlasts_esc(browser, server, member):
    owner = member(server, label="Laptop")
    child = made_with(owner, label=HOSTILE)
    browser.sign_in(f"{server.url}/member", owner.key)
    browser.act("Replace", row("Laptop"))
    owner = Client(server.url, browser.take_secret())
    assert statuses(owner, child) == [200, 200]
    browser.shows(owner.key[-4:], "#keys")
    browser.press("Replace", row("Laptop"))
    browser.shows(HOSTILE, "dialog ul")
    browser.check_looks("replace")
    browser.submit("dialog", leaked=True)
    browser.shows("This also ended the key", "dialog")
    for _ in range(3):
        ActionChains(browser.driver).send_keys(Keys.ESCAPE).pause(0.1).perform()
    assert browser.find("#secret-text").is_displayed()
    assert statuses(owner, child, Client(server.url, browser.take_secret())) == [401, 401, 200]


@pytest.mark.slow
def test_the_new_key_is_shown_though_the_leak_ends_the_key_in_use(browser, server, member):
    browser.sign_in(f"{server.url}/member", made_with(member(server, label="Laptop")).key)
    release = browser.hold_next_request("/member/api/keys/rotate")
    browser.press("Replace", row("Laptop"))
    browser.submit("dialog", leaked=True)
    release()  # by now the page has learnt that its own key has ended
    assert browser.find("#secret-text").is_displayed()
    assert Client(server.url, browser.take_secret()).chat().ok
    browser.shows("I have a key")


@pytest.mark.slow
def test_each_key_has_its_spending_and_an_expired_one_can_be_replaced(browser, server, member):
    owner = member(server)
    brief, editor = made_with(owner, label="Brief", expires="2s"), made_with(owner, label="Editor")
    spent = editor.chat().json()["usage"]["total_tokens"]
    browser.soon(lambda: brief.get("/v1/models").status_code == 401)
    browser.sign_in(f"{server.url}/member", owner.key)
    browser.shows("expired", "#keys")
    assert f"{spent} tokens today" in browser.driver.find_element("xpath", row("Editor")).text
    assert "Editor" in browser.text("#recent")
    browser.check_looks("keys")
    browser.press("Replace", row("Brief"))
    browser.shows("lasts as long as this one did", "dialog")
    browser.submit("dialog")
    assert Client(server.url, browser.take_secret()).chat().ok


@pytest.mark.slow
def test_revoke_says_what_holds_now_and_errors_are_in_plain_words(browser, server, member):
    owner = member(server, label="Laptop")
    spare = made_with(owner, label="Spare")
    browser.sign_in(f"{server.url}/member", owner.key)
    browser.shows("Spare", "#keys")
    server.admin("keys/revoke", key=spare.key)
    browser.press("Revoke", row("Laptop"))
    browser.shows("only the operator can give you a new one", "dialog")
    browser.press("Cancel", "//dialog")
    browser.press("New key")
    browser.submit("dialog", tokens_per_day="9" * 18)
    assert re.fullmatch(
        r"Tokens per day: at most [\d,]+\.",
        browser.soon(lambda: browser.text("dialog .problem")),
    )


@pytest.mark.slow
def test_on_a_phone_stop_holds_still_while_the_reply_grows(browser, server):
    browser.sign_in(f"{server.url}/member", server.key())
    browser.resize(375, 650)
    words = [f"line {at}\n" for at in range(200)]
    browser.driver.execute_script(
        "arguments[0].value = arguments[1]",
        browser.find("#chat textarea"),
        script(say=words, pause=0.05),
    )
    browser.submit("#chat")
    places = []
    for word in ("line 1\n", "line 30\n"):
        browser.shows(word, ".turn.assistant")
        places.append(
            browser.driver.execute_script(
                "return arguments[0].getBoundingClientRect().bottom", browser.find("#stop")
            )
        )
    assert places[0] == places[1] <= 650
    browser.press("Stop")
    browser.shows("You stopped the reply.")
    browser.resize(1000)
