"""A real browser for the pages."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

VIEWS = [(1200, "screen"), (375, "screen"), (680, "print")]


@contextmanager
def in_a_browser(file, width, media):
    """Every page must fit the width, run no script and ask the network for nothing."""
    if not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
    requests, dialogs = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": width, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        page.goto(file.absolute().as_uri())
        page.emulate_media(media=media)
        assert page.locator("script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        yield page
    assert (dialogs, [url for url in requests if not url.startswith(("file:", "data:"))]) == ([], [])
