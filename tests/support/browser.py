"""Real Chromium. Set SCREENSHOTS to a folder to keep pictures of the pages."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urljoin

from selenium import webdriver
from selenium.common import (
    ElementClickInterceptedException,
    ElementNotInteractableException,
    JavascriptException,
    NoSuchElementException,
    StaleElementReferenceException,
)
from selenium.webdriver.support.select import Select

from tests.support.processes import wait_for

HOSTILE = '<img src=x onerror="document.title=1">'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
_NOT_YET = (
    *(ElementClickInterceptedException, ElementNotInteractableException, JavascriptException),
    *(NoSuchElementException, StaleElementReferenceException),
)


def row(text):
    """The table row that has this text, as `within`."""
    return f"//tr[contains(., '{text}')]"


class Browser:
    def __init__(self, driver):
        self.driver = driver

    def soon(self, step):
        def attempt():
            with suppress(*_NOT_YET):
                return step()

        return wait_for(attempt, what=self.text)

    def find(self, selector):
        return self.soon(lambda: self.driver.find_element("css selector", selector))

    def text(self, selector="body"):
        return self.driver.execute_script(
            f"return document.querySelector('{selector}')?.innerText ?? ''"
        )

    def shows(self, text, selector="body"):
        self.soon(lambda: text in self.text(selector))

    def fill(self, form, **values):
        for name, value in values.items():
            field = self.find(f"{form} [name={name}]")
            self.soon(field.is_displayed)
            if field.tag_name == "select":
                Select(field).select_by_value(value)
                # The driver sends only `change`. A person's choice sends `input` too.
                event = "arguments[0].dispatchEvent(new Event('input', {bubbles: true}))"
                self.driver.execute_script(event, field)
            elif value is True:
                field.click()
            else:
                field.clear()
                field.send_keys(value)

    def submit(self, form, **values):
        self.fill(form, **values)
        self.soon(lambda: self.find(f"{form} button:not([type=button])").click() or True)

    def press(self, label, within=""):
        found = f"{within}//*[self::button or self::a][starts-with(., '{label}')]"
        self.soon(lambda: self.driver.find_element("xpath", found).click() or True)

    def act(self, label, within="", /, **values):
        """Opens a dialog, and sends it."""
        self.press(label, within)
        self.submit("dialog", **values)
        self.soon(lambda: not self.text("dialog form"))

    def value(self, selector):
        return self.find(selector).get_property("value")

    def sign_in(self, url, key):
        """Whoever was signed in there before is forgotten."""
        self.driver.get(urljoin(url, "/static/style.css"))
        self.driver.execute_script("sessionStorage.clear()")
        self.driver.get(url)
        self.submit("#sign-in", key=key)
        self.soon(self.find("#signed-in").is_displayed)

    def take_secret(self):
        secret = self.soon(lambda: self.text("#secret-text"))
        self.press("I have saved it")
        return secret

    def lose_next_reply(self, path):
        """The request reaches the server, and the page sees the network fail."""
        self.driver.execute_script(
            """const [path] = arguments, real = fetch;
            fetch = async (url, options) => {
              const reply = await real(url, options);
              if (url !== path) return reply;
              fetch = real;
              throw new TypeError("Failed to fetch");
            };""",
            path,
        )

    def hold_next_request(self, path):
        """It is sent only when the function that this returns is called."""
        self.driver.execute_script(
            """const [path] = arguments, real = fetch;
            const released = new Promise((done) => (window.release = done));
            window.answered = false;
            fetch = async (url, options) => {
              if (url !== path) return real(url, options);
              fetch = real;
              await released;
              return real(url, options).finally(() => setTimeout(() => (answered = true), 300));
            };""",
            path,
        )

        def release():
            self.driver.execute_script("release()")
            self.soon(lambda: self.driver.execute_script("return answered"))

        return release

    def download(self, label, folder, within=""):
        """Presses the button, and gives the text of the file that it saves in this new folder."""
        folder.mkdir()
        behaviour = {"behavior": "allow", "downloadPath": str(folder)}
        self.driver.execute_cdp_cmd("Browser.setDownloadBehavior", behaviour)
        self.press(label, within)

        def saved():
            return [one for one in folder.iterdir() if one.suffix in (".csv", ".jsonl", ".txt")]

        return self.soon(lambda: saved() and saved()[0].read_text())

    def resize(self, width, height=800):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)

    def check_looks(self, name):
        """On a desk in light and on a phone in dark."""
        backgrounds, command = set(), self.driver.execute_cdp_cmd
        for width, scheme in ((375, "dark"), (1000, "light")):
            self.resize(width)
            preference = {"name": "prefers-color-scheme", "value": scheme}
            command("Emulation.setEmulatedMedia", {"features": [preference]})
            assert self.find("html").get_property("scrollWidth") <= width
            backgrounds.add(self.find("body").value_of_css_property("background-color"))
            if folder := os.environ.get("SCREENSHOTS"):
                self.resize(width, self.find("html").get_property("scrollHeight"))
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
    options.accept_insecure_certs = True  # the tests' nginx has a certificate of its own
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    return webdriver.Chrome(options, webdriver.ChromeService(chromedriver))
