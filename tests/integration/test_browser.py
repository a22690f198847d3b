"""The page in headless Chromium."""

import random
import shutil
from datetime import date
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

import pipeline
from tests.support import fleet, pair, run_the_demo, write_lines

PHONE = {"width": 375, "height": 700}
PRESSURE = {"tolerances": [{"field": "/pump/*", "tolerance_abs": 0.1, "unit": "bar"}]}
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

        def open_page(report="report", day="latest", **options):
            assert cli("html", report, "--out", "page.html", "--run-date", day).code == 0
            assert Path("page.html").stat().st_size < 2_000_000
            page = browser.new_page(offline=True, **options)
            page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda complaint: complaints.append(complaint))
            page.goto(Path("page.html").resolve().as_uri())
            return page

        yield open_page
        browser.close()
    assert ({url.rpartition("/")[2] for url in requests} - {"away.html"}, complaints) == (
        {"page.html"},
        [],
    )


def pumps(night):
    """20,000 noisy pumps. From the third night, 3,000 in Oslo are back on old firmware."""
    rng = random.Random(min(night, 3))
    for number in range(20_000):
        target = {"firmware": "2.4.1", "pump": {f"p{n}": 4 for n in range(8)}}
        readings = {name: round(rng.gauss(4, 0.055), 3) for name in target["pump"]}
        site = ["Oslo", "Lyon", "Pune", "Austin", "São Paulo"][number % 5]
        is_rolled_back = night >= 3 and site == "Oslo" and number % 20 != 0
        if number == 12347 and night >= 3:
            readings = dict.fromkeys(readings, 4) | {f"p{n}": 4.2 for n in range(6)} | {"p0": 7}
        observed = {"firmware": "1.9.9" if is_rolled_back else "2.4.1", "pump": readings}
        yield pair(f"pump-{number}", target, observed, site=site, rack=f"r{rng.randrange(900)}")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    layout = pipeline.Layout(labels={"site": "/site", "rack": "/rack"})
    for night in (1, 2, 3, 4):
        settings = {"rules": PRESSURE, "layout": layout, "run_date": date(2026, 3, night)}
        inputs = write_lines(folder / "night.jsonl", pumps(night))
        pipeline.run(pipeline.Job(inputs=inputs, out=folder / "report", **settings))
    return folder / "report"


def count(report, where):
    with pipeline.open_report(report) as db:
        query = (
            "SELECT count(*), count(DISTINCT doc_id) FROM deviations WHERE run_date = '2026-03-04'"
        )
        return db.execute(f"{query} AND {where}").fetchone()


def find(page, words, heading):
    page.fill("#words", words)
    expect(page.locator("#results h2")).to_contain_text(heading)


def column(page, name, within="#results"):
    return page.locator(f"{within} td[data-name={name}]").all_text_contents()


@pytest.mark.parametrize("day", ["2026-03-03", "2026-03-04"], ids=["when new", "the next night"])
def test_the_first_screen_has_the_mass_fault_its_site_and_the_lone_device(large, show, day):
    page = show(large, day)
    for words in (
        '3,000 devices, all with site Oslo, have "1.9.9" at /firmware',
        "pump-12347, 3 bar over, 30 times",
    ):
        expect(page.locator(".finding summary", has_text=words)).to_be_in_viewport(ratio=1)


def test_a_finding_opens_to_its_devices_the_worst_first(large, show):
    page = show(large)
    page.locator(".finding summary", has_text="pump-12347").click()
    expect(page.locator(".finding[open] td").first).to_have_text("pump-12347")
    page.click(".finding[open] button")
    assert len(column(page, "Device", ".finding[open]")) == 200


def test_any_device_can_be_looked_up(large, show):
    page = show(large)
    find(page, "pump-12347", "6 deviating leaves")
    assert sorted(column(page, "Path")) == [f"/pump/p{n}" for n in range(6)]
    with pipeline.open_report(large) as db:
        (healthy,) = db.execute(
            "SELECT min(doc_id) FROM documents WHERE conforms AND run_date = '2026-03-04'"
        ).fetchone()
    find(page, healthy, "conforms")
    find(page, "pump-99999", "0 leaves")
    expect(page.locator("#results")).to_contain_text("No device has this id")
    assert page.locator("#partial").count() == 0


def test_a_filter_has_the_true_rows_and_counts(large, show):
    page = show(large)
    filters = {
        "Oslo": "labels.site = 'Oslo'",
        "/firmware": "path = '/firmware'",
        "rack=r1": "labels.rack = 'r1'",
    }
    for words, where in filters.items():
        find(
            page, words, "{:,} leaves with open drift on {:,} devices".format(*count(large, where))
        )


def test_the_failing_site_stands_out_beside_hundreds_of_racks(large, show):
    assert show(large).locator("#labels td").first.inner_text() == "site=Oslo"


def test_the_filter_when_scrolled_down_after_back_and_when_cleared(large, show):
    page = show(large)
    page.locator(".finding summary").first.click()
    expect(page.locator(".finding[open] td").first).to_be_visible()
    page.evaluate("scrollTo(0, 2500)")
    before = page.inner_text("main")
    find(page, "pump-12347", "6 deviating leaves")
    expect(page.locator("#results td").first).to_be_in_viewport()
    find(page, "pump-12347 p0", "1 leaf")
    page.fill("#words", "")
    expect(page.locator("#overview")).to_be_visible()
    assert page.inner_text("main") == before
    assert page.evaluate("scrollY") == 2500

    find(page, "/firmware", "3,000 leaves")
    page.locator("#results td a").first.click()
    expect(page.locator("#results h2")).to_contain_text("deviating lea")
    page.go_back()
    expect(page.locator("#results h2")).to_contain_text("3,000 leaves")
    Path("away.html").write_text("elsewhere")
    page.goto(Path("away.html").resolve().as_uri())
    page.go_back()
    expect(page.locator("#results h2")).to_contain_text("3,000 leaves")
    expect(page.locator("#words")).to_have_value("/firmware")


def test_where_not_all_fits_the_filter_says_so_with_the_command(run, show):
    rng = random.Random(0)
    target = {f"v{n}": "" for n in range(40)}
    run(
        pair(f"it's {n}", target, {key: rng.randbytes(30).hex() for key in target})
        for n in range(1500)
    )
    page = show()
    expect(page.locator("search")).to_contain_text("of the 60,000 open deviations")
    find(page, "/v1", "At least")
    find(page, "it's 999", "40 deviating leaves")
    expect(page.locator("#command")).to_have_text(r"twindiff show report 'it'\''s 999'")
    assert Path("page.html").stat().st_size > 1_700_000


def test_the_demo(show):
    run_the_demo("report")
    page = show()
    assert page.locator("svg circle").count() == 6
    expect(page.locator("#waivers")).to_contain_text("ends on 2026-03-10")
    find(page, "Oslo", "with open drift")
    expect(page.locator("#results")).to_contain_text("75 devices have this in the id or labels")
    find(page, "silent", "1 leaf with open drift")
    assert len(column(page, "Standing")) == 5
    page.fill("#words", "")
    page.select_option("#state", "waived")
    expect(page.locator("#results td").first).to_have_text("pump-12")


def test_ignoring_a_path_is_no_repair(run, show):
    run(fleet(10, observed=2, leaves=2))
    run(fleet(10, observed=2, leaves=2), rules={"ignore_fields": ["/v0"]}, day=2)
    page = show()
    assert page.locator(".figures a", has_text="Fixed").locator("b").inner_text() == "0"
    assert page.locator("#ended td").all_inner_texts() == ["/v0", "not known to be fixed", "10"]
    assert page.locator(".good").count() == 0


def test_a_silent_devices_drift_is_not_seen_and_then_old(run, show):
    targets = write_lines("t.jsonl", [{"doc_id": one, "v": 1} for one in "ab"])
    for day in (1, 2, 3, 4):
        heard = [{"doc_id": "a", "v": 1}, {"doc_id": "b", "v": 2}][: 1 if day in (2, 3) else 2]
        run(target=targets, observed=write_lines("o.jsonl", heard), day=day)
    page = show(day="2026-03-03")
    assert "Every device conforms" not in page.inner_text("main")
    find(page, "b", "silent, last seen on 2026-03-01 with 1 deviating leaf")
    assert column(page, "Status") == ["not seen since 2026-03-01, out of tolerance"]
    assert column(page, "Observed") == ["2"]
    page = show()
    assert page.locator(".figures a", has_text="New drift").locator("b").inner_text() == "0"
    assert page.inner_text(".finding summary").startswith("major old b has 2")


@pytest.mark.parametrize(
    ("media", "width"), [("print", 680), ("screen", 375)], ids=["paper", "phone"]
)
def test_no_figure_is_cut_off(show, media, width):
    run_the_demo("report")
    page = show(viewport=PHONE | {"width": width})
    page.locator(".finding summary", has_text="/pump/flow_lpm").click()
    page.emulate_media(media=media)
    expect(page.locator(".finding[open] td[data-name=Allowed]")).to_have_text("2.7 (21\u00d7)")
    overflowing = """[...document.querySelectorAll("td, summary, .figures a")]
        .filter((one) => one.getBoundingClientRect().right > innerWidth
            || one.scrollWidth > one.clientWidth + 1)
        .map((one) => one.textContent)"""
    assert page.evaluate(overflowing) == []
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_every_difference_shows_and_no_figure_misleads(run, show):
    target = {"long": "x" * 200 + "A", "space": "a b", "pump": {"close": 4, "far": 4}}
    observed = {
        "long": "x" * 200 + "B",
        "space": "a\u00a0b",
        "pump": {"close": 4.10001, "far": 12104},
    }
    run([pair("odd", target, observed), pair("odd2", {"v": 1}, {}), *fleet(19_998)], rules=PRESSURE)
    page = show()
    assert page.locator(".figures b").first.inner_text() == "99.99%"
    find(page, "odd", "4 deviating leaves")
    assert page.locator("mark").all_text_contents() == ["A", "B", " ", r"\xa0"]
    assert column(page, "Delta")[:2] == ["+12,100 bar", "+0.10001 bar"]
    assert column(page, "Allowed")[1] == "0.1"


def test_light_and_dark(run, show):
    run(fleet(1))
    background = "getComputedStyle(document.body).backgroundColor"
    light, dark = (show(color_scheme=scheme).evaluate(background) for scheme in ("light", "dark"))
    assert light != dark


def test_text_from_devices_stays_text(run, show):
    text = '"></td></script><img src=x onerror=alert(1)>{{7*7}}&q=#'
    run([pair(text, {text: text}, {text: ""}, site=text, **{text: 1})], labels={text: "/site"})
    page = show()
    page.click(".finding summary")
    page.click(".finding td a")
    expect(page.locator("#results h2")).to_have_text(f"{text}: 1 deviating leaf")
    assert column(page, "Wanted") == [f'"{text}"']
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
