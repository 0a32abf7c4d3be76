"""The front page and the member's page, in real Chromium."""

import pytest

from tests.support.browser import HOSTILE
from tests.support.client import Client, script
from tests.support.nginx import Nginx
from tests.support.providers import OpenIdProvider

pytestmark = pytest.mark.slow

TIERS = {"chat": {"tokens_per_day": 100_000, "requests_per_minute": 60}, "batch": {}}


@pytest.fixture
def server(stack):
    site = {"name": "Our GPU", "notice": f"Be kind. {HOSTILE}"}
    return stack.server(stack.engine(), slots=1, tiers=TIERS, site=site)


def sign_in(browser, server, key):
    browser.driver.get(f"{server.url}/member")
    browser.submit("#sign-in", key=key)
    browser.shows("Base URL")


def test_the_front_page(browser, server, member):
    client = member(server, "secret-name")
    with client.hold(), client.hold():
        server.wait_for_queue(1, 1)
        browser.driver.get(server.url)
    assert all(text in browser.text() for text in (HOSTILE, "tiny", "100,000", f"{server.url}/v1"))
    assert "secret-name" not in browser.driver.page_source
    assert "default-src 'none'" in client.get("/").headers["Content-Security-Policy"]
    browser.check_looks("home")
    browser.shows("no wait")  # it refreshes by itself


def test_a_member_joins_and_chats(browser, server):
    browser.driver.get(f"{server.url}/member")
    browser.submit("#redeem", invite=server.admin("invites/create")[0]["code"], user=HOSTILE)
    key = browser.take_secret()
    browser.shows(HOSTILE, "#name")
    assert browser.text("#base-url") == f"{server.url}/v1"
    assert Client(server.url, key).chat(temperature=9).status_code == 400
    browser.submit("#chat", message=script(say=[HOSTILE, "never"], hang_after=1))
    browser.shows(HOSTILE, ".turn.assistant")
    browser.press("Stop")
    browser.shows("You stopped the reply.")
    browser.shows("aborted", "#recent")
    left = Client(server.url, key).usage()["remaining"]["tokens_per_day"]["remaining"]
    assert left > 99_000
    browser.shows(f"{left:,}", "#quota")
    browser.press("New chat")
    server.admin("keys/update", key=key, limits={"max_output_tokens": 3})
    browser.submit(
        "#chat", message=script(reasoning=["Hm"], say=["All ", "well", ", and ", "so on"])
    )
    browser.shows("The reply was cut")
    assert HOSTILE not in browser.text("#conversation") and "Reasoning" in browser.text(
        ".turn.assistant"
    )
    browser.shows("9 is greater than the maximum of 2", "#recent")
    # The page draws its chart anew after each reply, so a bar can go between two looks at it.
    today = ".chart rect:last-child"
    browser.soon(lambda: float(browser.find(today).get_dom_attribute("height")) > 0)
    browser.check_looks("member")


def test_nothing_outlives_a_sign_out_and_a_ban_gives_its_reason(browser, stack):
    engine = stack.engine()
    server = stack.server(engine, tiers=TIERS, anonymous={"tier": "chat"})
    sign_in(browser, server, f"\u201c{server.key('ann')}\u201d")
    browser.submit("#chat", message="Ann's secret")
    browser.shows("ok", "#recent")
    server.admin("users/ban", user="ann", reason="Too much")
    browser.submit("#chat", message="Ann's other secret")
    browser.shows("suspended: Too much")
    for wrong, cause in (("mistyped", "is not valid"), ("k\u00e9y\u2026", "no key or invite has")):
        browser.submit("#sign-in", key=wrong)
        browser.shows(cause)
    browser.submit("#sign-in", key=server.key("bob"))
    browser.submit("#chat", message="Hello")
    browser.shows("ok", "#recent")
    assert "Ann" not in browser.driver.page_source + str(engine.last)
    browser.press("Sign out")
    browser.shows("I have a key")
    assert browser.driver.execute_script("return sessionStorage.length") == 0


def test_a_lost_reply_locks_nobody_out(browser, server):
    browser.driver.get(f"{server.url}/member")
    browser.lose_next_reply("/member/api/redeem")
    browser.submit("#redeem", invite=server.admin("invites/create")[0]["code"], user="ann")
    browser.shows("could not be reached")
    browser.submit("#redeem")
    old = browser.take_secret()
    browser.lose_next_reply("/member/api/rotate")
    browser.press("Replace")
    browser.submit("dialog")
    browser.shows("could not be reached", "dialog")
    browser.driver.refresh()
    new = browser.take_secret()
    assert [Client(server.url, one).chat().status_code for one in (old, new)] == [401, 200]
    browser.shows("ann", "#name")


def test_a_failed_send_keeps_both_texts_and_a_wait_counts_down(browser, server):
    sign_in(browser, server, key := server.key("ann"))
    browser.submit("#chat", message=script(first=1.5, error_after=0))
    browser.fill("#chat", message="My next thought")
    browser.shows("was not answered")
    assert browser.find("#chat textarea").get_property("value") == "My next thought"
    server.admin("keys/update", key=key, limits={"requests_per_minute": 1})
    Client(server.url, key).chat()
    browser.submit("#chat")
    first = browser.soon(lambda: "Try again in" in (text := browser.text("#chat-problem")) and text)
    browser.soon(lambda: browser.text("#chat-problem") != first)
    assert browser.find("#chat textarea").get_property("value") == "My next thought"


def test_only_models_that_would_answer_are_offered(browser, stack):
    kinds = {"embed": ["--embed"], "barred": [], "down": [], "good": []}
    engines = {name: stack.engine("--model", name, *more) for name, more in kinds.items()}
    tiers = {"chat": {"models": ["embed", "down", "good"]}}
    server = stack.server(
        engines={name: {"url": one.url} for name, one in engines.items()}, tiers=tiers
    )
    server.wait_for_engines("up", "up", "up", "up")
    engines["down"].stop()
    server.wait_for_engines("up", "down", "up", "up")
    sign_in(browser, server, server.key())
    assert browser.find("#chat select").text.split() == ["good"]
    browser.driver.get(server.url)
    assert '"model": "good"' in browser.text("#snippet-1")


def test_signing_in_through_nginx_and_managing_keys(browser, stack, server, need, tmp_path):
    need("node")
    nginx = stack.enter_context(Nginx(need("nginx"), tmp_path, server.port))
    provider = stack.enter_context(OpenIdProvider(tmp_path, f"{nginx.url}/member/callback/uni"))
    settings = provider.settings | {"tiers": {"*": "chat"}, "label": "Our University"}
    server.write(sign_in={"uni": settings}, public_url=nginx.url)
    provider.be("1", preferred_username="ada")
    browser.soon(
        lambda: browser.driver.get(f"{nginx.url}/member") or "University" in browser.text()
    )
    browser.check_looks("signed-out")
    browser.press("Sign in with Our University")
    browser.shows("ada", "#name")
    browser.act("New key", label="Laptop", tokens_per_day="5000")
    client = Client(server.url, browser.take_secret())
    assert client.usage()["limits"]["tokens_per_day"] == 5000
    browser.act("Edit", tokens_per_day="")
    assert client.usage()["limits"]["tokens_per_day"] == 100_000
    browser.act("Revoke")
    assert client.chat().status_code == 401
    session = Client(
        server.url, browser.driver.execute_script("return sessionStorage['key:/member']")
    )
    browser.press("Sign out")
    browser.shows("I have a key")
    assert session.chat().status_code == 401 and not browser.driver.get_cookie("llm_signed_in")


def test_a_page_of_another_origin_reads_replies_errors_and_headers(browser, stack, server):
    browser.driver.get(f"{stack.engine().url}/health")
    fetch = """const [url, key, done] = arguments;
      const headers = {Authorization: `Bearer ${key}`, "X-Stainless-Os": "a"};
      fetch(url, {method: "POST", headers, body: '{"prompt": "a"}'})
        .then((reply) => done([reply.status, reply.headers.get("X-Request-Id").length]));"""
    for key, status in ((server.key(), 200), ("wrong", 401)):
        seen = browser.driver.execute_async_script(fetch, f"{server.url}/v1/completions", key)
        assert seen == [status, 24]
