"""Headless Chromium, which can resolve no name."""

from selenium import webdriver

from tests.support.programs import require


def chromium(*flags):
    options = webdriver.ChromeOptions()
    options.binary_location = require("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", offline, *flags):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(require("chromedriver")))
