"""Opens HTML files in Chromium. Test modules import both fixtures."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

DESKTOP_WIDTH, PHONE_WIDTH = 1280, 375
CHROMIUM_ARGUMENTS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="module")
def browser():
    if not (executable_path := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=CHROMIUM_ARGUMENTS)


@pytest.fixture
def open_page(browser):
    """Returns a function of (path, width). A script error, dialog or request fails the test."""
    problems, pages = [], []

    def open_page(path, width=DESKTOP_WIDTH):
        url = Path(path).resolve().as_uri()
        viewport = {"width": width, "height": 800}
        page = browser.new_page(viewport=viewport, has_touch=width == PHONE_WIDTH)
        pages.append(page)
        # In milliseconds. Loading plotly.js can take half a minute beside other tests.
        page.set_default_timeout(120_000)
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        # The content security policy reports each request that it blocks on the console.
        page.on("console", lambda message: message.type == "error" and problems.append(message))
        page.on("request", lambda request: request.url != url and problems.append(request.url))
        page.goto(url)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not problems
