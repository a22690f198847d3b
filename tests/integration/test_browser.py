"""The page in headless Chromium."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.support import SAMPLES, pair

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.fixture
def show(cli):
    """Opens the report's page, and checks at the end that it fetched and broke nothing."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        requests, complaints = set(), []

        def open_page(**options):
            assert cli("html", "report", "--out", "page.html").code == 0
            page = browser.new_page(offline=True, **options)
            page.on("request", lambda request: requests.add(request.url))
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda complaint: complaints.append(complaint))
            page.goto(Path("page.html").resolve().as_uri())
            return page

        yield open_page
        browser.close()
    assert (len(requests), complaints) == (1, [])


@pytest.fixture
def nights(run):
    for file in sorted((SAMPLES / "nights").iterdir()):
        run(
            inputs=file,
            rules=SAMPLES / "rules.yaml",
            labels={"site": "/site"},
            day=int(file.stem[-2:]),
        )


def shown(page, section):
    return page.locator(f"#{section} tbody tr:visible td:first-child").all_inner_texts()


def test_the_sections_and_the_filter(nights, show):
    page = show()
    assert page.locator(".figures b").all_inner_texts() == ["71.1%", "6", "1", "2", "1"]
    assert page.locator("svg circle").count() == 6
    assert shown(page, "absent") == ["pump-27", "pump-34"]
    page.fill("#words", "PUMP-22")
    assert (shown(page, "new"), shown(page, "absent")) == (["pump-22"] * 3, [])
    page.select_option("#status", "missing_in_observed")
    assert shown(page, "documents") == ["/sensors/bearing/id", "/sensors/bearing/limit_c"]
    assert page.inner_text("#new output") == "2 of 6 rows match"


def test_light_dark_and_narrow(nights, show):
    background = "getComputedStyle(document.body).backgroundColor"
    assert show(color_scheme="light").evaluate(background) != show(color_scheme="dark").evaluate(
        background
    )
    phone = show(viewport={"width": 375, "height": 700})
    assert phone.evaluate("document.documentElement.scrollWidth") == 375


def test_text_from_devices_stays_text(run, show):
    text = '"></td></script><img src=x onerror=alert(1)>{{7*7}}'
    run([pair(text, {text: text}, {text: ""}, site=text, **{text: 1})], labels={text: "/site"})
    page = show()
    assert (shown(page, "new"), shown(page, "labels")) == ([text], [text])
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
