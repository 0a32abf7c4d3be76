"""The pages in real Chromium. Set SCREENSHOTS to a folder to keep pictures of them."""

import os
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.support.select import Select

from tests.support.client import Client, script
from tests.support.processes import wait_for

HOSTILE = '<img src=x onerror="document.title=1">'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def text(self, selector="body"):
        return self.driver.execute_script(f"return document.querySelector('{selector}').innerText")

    def shows(self, text, selector="body"):
        wait_for(lambda: text in self.text(selector), what=lambda: self.text())

    def submit(self, form, **values):
        for name, value in values.items():
            self.find(f"#{form} [name={name}]").send_keys(value)
        self.find(f"#{form} button:not([type=button])").click()

    def press(self, table, label, *answers):
        found = f"//*[@id='{table}']//button[starts-with(., '{label}')]"
        self.driver.find_element("xpath", found).click()
        for answer in answers:
            dialog = self.driver.switch_to.alert
            if answer is not True:
                dialog.send_keys(answer)
            dialog.accept()

    def check_looks(self, name):
        """On a desk in light and on a phone in dark."""
        backgrounds, command = set(), self.driver.execute_cdp_cmd
        for width, scheme in ((375, "dark"), (1000, "light")):
            screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
            command("Emulation.setDeviceMetricsOverride", screen)
            preference = {"name": "prefers-color-scheme", "value": scheme}
            command("Emulation.setEmulatedMedia", {"features": [preference]})
            assert self.find("html").get_property("scrollWidth") <= width
            backgrounds.add(self.find("body").value_of_css_property("background-color"))
            if folder := os.environ.get("SCREENSHOTS"):
                screen["height"] = self.find("html").get_property("scrollHeight")
                command("Emulation.setDeviceMetricsOverride", screen)
                self.driver.save_screenshot(Path(folder) / f"{name}-{scheme}.png")
        assert len(backgrounds) == 2
        assert not self.driver.find_elements("css selector", "[onerror]")


def open_chromium(chromium, chromedriver):
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    for flag in (
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        *QUIET,
        *as_root,
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    return webdriver.Chrome(options, webdriver.ChromeService(chromedriver))


@pytest.fixture(scope="module")
def driver(need):
    with open_chromium(need("chromium"), need("chromedriver")) as driver:
        yield driver


@pytest.fixture
def browser(driver):
    yield Browser(driver)
    assert [entry for entry in driver.get_log("browser") if entry["source"] != "network"] == []


@pytest.fixture
def server(stack):
    tiers = {"chat": {"tokens_per_day": 100_000, "requests_per_minute": 60}, "batch": {}}
    site = {"name": "Our GPU", "notice": f"Be kind. {HOSTILE}"}
    return stack.server(stack.engine(), slots=1, tiers=tiers, site=site)


def test_the_front_page(browser, server, member):
    client = member(server, "secret-name")
    with client.hold(), client.hold():
        server.wait_for_queue(1, 1)
        browser.driver.get(server.url)
    assert all(text in browser.text() for text in (HOSTILE, "tiny", "100,000", f"{server.url}/v1"))
    assert "secret-name" not in browser.driver.page_source
    assert "default-src 'none'" in client.get("/").headers["Content-Security-Policy"]
    browser.check_looks("home")


def test_a_member_joins_chats_and_replaces_their_key(browser, server):
    browser.driver.get(f"{server.url}/member")
    browser.submit("sign-in", key="wrong")
    browser.shows("This API key is not valid.")
    browser.submit("redeem", invite=server.admin("invites/create")[0]["code"], user=HOSTILE)
    browser.shows(HOSTILE, "#name")
    key = browser.text("#secret-text")
    assert Client(server.url, key).chat(temperature=9).status_code == 400
    browser.submit("chat", message=script(say=[HOSTILE, "never"], hang_after=1))
    browser.shows(HOSTILE, ".turn.assistant")
    browser.find("#stop").click()
    server.wait_for_queue(0)
    browser.submit("chat", message=script(say=["All ", "well."]))
    browser.shows("All well.")
    browser.shows("aborted", "#recent")
    browser.shows("9 is greater than the maximum of 2", "#recent")
    assert float(browser.find("#chart rect:last-child").get_dom_attribute("height")) > 0
    browser.check_looks("member")
    browser.press("signed-in", "Replace", True)
    new = wait_for(lambda: (shown := browser.text("#secret-text")) != key and shown)
    assert [Client(server.url, one).chat().status_code for one in (key, new)] == [401, 200]
    assert browser.driver.current_url == f"{server.url}/member"


def test_an_admin_watches_and_acts(browser, server, member):
    client = member(server, HOSTILE)
    assert client.chat().ok
    browser.driver.get(f"{server.url}/admin")
    browser.submit("sign-in", key=client.key)
    browser.shows("This needs an admin key.")
    browser.find("#sign-in [name=key]").clear()
    browser.submit("sign-in", key=server.key("root", admin=True))
    browser.shows(HOSTILE, "#top")
    with client.hold(), client.hold():
        browser.shows(f"{HOSTILE}\twaiting", "#queue")
        browser.check_looks("admin")

    def act(action, *steps):
        if steps:
            browser.press(*steps)
        browser.shows(action, "#audit")

    act("engines/pause", "engines", "Pause", "Back soon")
    assert "Back soon" in client.get("/").text
    act("engines/resume", "engines", "Resume")
    act("users/ban", "users", "Ban", "spam", "7d")
    assert client.chat().status_code == 403
    act("users/unban", "users", "Unban")
    Select(browser.find("#users select")).select_by_visible_text("batch")
    act("users/tier")
    assert client.usage()["tier"] == "batch"
    browser.press("users", "Keys")
    browser.shows("active", "#keys")
    act("keys/update", "keys", "Limits", '{"tokens_per_day": 500}')
    assert client.usage()["limits"] == {"tokens_per_day": 500}
    act("keys/revoke", "keys", "Revoke", True)
    assert client.chat().status_code == 401
    browser.submit("create-invites", label="fair")
    browser.shows("inv-", "#secret-text")
    browser.submit("create-key", user="dee")
    browser.shows("sk-llm-", "#secret-text")
    assert Client(server.url, browser.text("#secret-text")).chat().ok


def test_a_page_of_another_origin_reads_replies_errors_and_headers(browser, stack, server):
    browser.driver.get(f"{stack.engine().url}/health")
    fetch = """const [url, key, done] = arguments;
      const headers = {Authorization: `Bearer ${key}`, "X-Stainless-Os": "a"};
      fetch(url, {method: "POST", headers, body: '{"prompt": "a"}'})
        .then((reply) => done([reply.status, reply.headers.get("X-Request-Id").length]));"""
    for key, status in ((server.key(), 200), ("wrong", 401)):
        seen = browser.driver.execute_async_script(fetch, f"{server.url}/v1/completions", key)
        assert seen == [status, 24]
