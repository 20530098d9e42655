"""A real Chromium, for tests of what a page puts on the screen."""

import shutil
import time
from contextlib import contextmanager

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
DESKTOP, PHONE = {"width": 1100, "height": 900}, {"width": 390, "height": 844}


@contextmanager
def chromium():
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH, as from `apt-get install chromium`")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@contextmanager
def opened(browser, path, **options):
    """Far from UTC. Any error, dialog or request fails the test when the page is closed."""
    page = browser.new_page(**{"viewport": DESKTOP, "timezone_id": "Asia/Tokyo"} | options)
    page.set_default_timeout(60_000)
    faults, address = [], path.as_uri()
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url == address or faults.append(request.url))
    page.goto(address)
    yield page
    page.close()
    assert not faults


def settle(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def until(page, script):
    """Playwright's own wait evaluates text in the page, which a report's own policy forbids."""
    deadline = time.monotonic() + 60
    while not page.evaluate(script):
        assert time.monotonic() < deadline, script
        page.wait_for_timeout(20)


def fits(page, width):
    """No sideways scroll, and every chart is drawn as wide as its box."""
    until(
        page,
        """() => [...document.querySelectorAll(".chart")].every(
            chart => Math.abs(chart.querySelector("svg").clientWidth - chart.clientWidth) < 2)""",
    )
    return page.evaluate("document.documentElement.scrollWidth") <= width


def facts(page):
    terms, texts = (page.locator(f"header {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(terms, texts, strict=True))
