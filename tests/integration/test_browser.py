"""The page in headless Chromium, and once in Firefox."""

import csv
import random
import shlex
import shutil
import uuid
from datetime import date, timedelta
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

import pipeline
from pipeline.support.formatting import format_count
from tests.support import ROOT, fleet, pair, run_the_demo, unpacked, write, write_lines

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

        def open_page(report="report", day="latest", where=None, **options):
            flags = ["--run-date", day, *(["--where", where] if where else [])]
            assert cli("html", report, "--out", "page.html", *flags).code == 0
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
    """20,000 noisy pumps. From the second night, 2,000 have eight other settings, and from the
    third, 3,000 in Oslo are back on old firmware.
    """
    rng = random.Random(min(night, 3))
    for number in range(20_000):
        target = {"firmware": "2.4.1", "pump": {f"p{n}": 4 for n in range(8)}}
        readings = {name: round(rng.gauss(4, 0.055), 3) for name in target["pump"]}
        site = ["Oslo", "Lyon", "Pune", "Austin", "São Paulo"][number % 5]
        is_rolled_back = night >= 3 and site == "Oslo" and number % 20 != 0
        if number == 12347 and night >= 3:
            readings = dict.fromkeys(readings, 4) | {f"p{n}": 4.2 for n in range(6)} | {"p0": 7}
        observed = {"firmware": "1.9.9" if is_rolled_back else "2.4.1", "pump": readings}
        target["net"] = {f"n{n}": "on" for n in range(8)}
        observed["net"] = dict.fromkeys(
            target["net"], "off" if night > 1 and number % 10 == 1 else "on"
        )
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


def in_sql(report, where):
    """The heading that a filter has to give, and its rows."""
    with pipeline.open_report(report) as db:
        rows = db.sql(f"SELECT doc_id, path FROM open_drift WHERE {where} ORDER BY ALL").fetchall()
    devices = format_count(len({doc_id for doc_id, _ in rows}), "device")
    return f"{format_count(len(rows), 'open deviation')} on {devices}", rows


def find(page, words, heading):
    page.fill("#words", words)
    expect(page.locator("#results h2")).to_contain_text(heading)


def pick(page, picker, choice):
    page.click(f".picker[data-kind={picker}] summary")
    page.locator(".picker[open] a", has_text=f"{choice} (").click()
    expect(page.locator("#chips")).to_contain_text(choice)


def column(page, name, within="#results"):
    return page.locator(f"{within} td[data-name={name}]").all_text_contents()


def download(page, within="#results"):
    with page.expect_download() as started:
        page.locator(f"{within} button", has_text="Download").click()
    with open(started.value.path(), encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def tile(page, name):
    return page.locator(".figures a", has_text=name).first


def feeds(run, observed, day=1, targets=None, **settings):
    """Takes each device's reading, or None if it is silent. Its target is 1."""
    target = write_lines("t.jsonl", ({"doc_id": one, "v": 1} for one in targets or observed))
    heard = ({"doc_id": one, "v": v} for one, v in observed.items() if v is not None)
    run_date = date(2026, 2, 28) + timedelta(day)
    run(target=target, observed=write_lines("o.jsonl", heard), run_date=run_date, **settings)


@pytest.mark.parametrize("day", ["2026-03-03", "2026-03-04"], ids=["when new", "the next night"])
def test_the_first_screen_has_the_mass_fault_its_site_and_the_lone_device(large, show, day):
    page = show(large, day)
    for words in (
        '3,000 devices, all with site Oslo, have "1.9.9" at /firmware',
        "pump-12347 has 7 at /pump/p0, not 4, since 03-03: 3 bar over, 30 times",
    ):
        expect(page.locator(".problem summary", has_text=words)).to_be_in_viewport(ratio=1)


def test_eight_settings_on_2000_devices_are_one_problem_with_its_date_and_its_list(large, show):
    page = show(large, permissions=["clipboard-read", "clipboard-write"])
    problem = page.locator(".problem", has_text="/net/")
    expect(problem).to_have_count(1)
    expect(problem).to_contain_text("and differ at 7 more paths, since 03-02.")
    problem.locator("summary").click()
    _, rows = in_sql(large, "path LIKE '/net/%'")
    assert sorted((row["doc_id"], row["path"]) for row in download(page, ".problem[open]")) == rows
    page.click("text=Copy 2,000 ids")
    expect(problem.locator("output")).to_have_text("Copied.")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied.split("\n") == sorted({doc_id for doc_id, _ in rows})
    page.click(".problem[open] .more")
    assert len(column(page, "Device", ".problem[open]")) == 100


def test_a_device_says_since_when_and_why(large, show):
    page = show(large)
    find(page, "pump-12347", "6 deviations")
    assert sorted(column(page, "Path")) == [f"/pump/p{n}" for n in range(6)]
    assert column(page, "Since")[0].startswith("2026-03-03 the device changed P260303-")
    with pipeline.open_report(large) as db:
        (healthy,) = db.execute(
            "SELECT min(doc_id) FROM documents WHERE conforms AND run_date = '2026-03-04'"
        ).fetchone()
    find(page, healthy, "conforms")
    assert page.locator("#partial").count() == 0


def test_filters_have_the_rows_that_sql_gives(run, show):
    rng = random.Random(0)
    target = {"firmware": "a", "firmware_url": "a", "pump": {"mode": "a", "mode_set": "a"}}

    def device(number):
        def value():
            return rng.choice(["a", "a", "b", 1])

        observed = {"firmware": value(), "firmware_url": value(), "pump": {"mode_set": value()}}
        observed["pump"] |= {"mode": value()} if number % 9 else {}
        site = rng.choice(["plant-1", "plant-10", "plant-11", "São Paulo"])
        return pair(f"p{number}", target, observed, site=site, model=rng.choice("xy"))

    settings = {"labels": {"site": "/site", "model": "/model"}}
    settings["rules"] = {"critical_fields": ["/pump/mode"]}
    run(map(device, range(300)), **settings)
    run(map(device, range(20, 300)), day=2, **settings)
    page = show()
    typed = {
        "site=plant-1 /firmware": "labels.site = 'plant-1' AND path = '/firmware'",
        "/pump/mode": "path = '/pump/mode'",
        "out_of_tolerance": "status = 'out_of_tolerance'",
        "type mismatch site=São Paulo": "status = 'type_mismatch' AND labels.site = 'São Paulo'",
        "site=plant-1 site=plant-11 model=x critical": "labels.site IN ('plant-1', 'plant-11')"
        " AND labels.model = 'x' AND severity = 'critical'",
        "p21 /firmware p22 p23": "doc_id IN ('p21', 'p22', 'p23') AND path = '/firmware'",
        "PLANT-1": "labels.site LIKE 'plant-1%'",
    }
    for words, where in typed.items():
        heading, rows = in_sql("report", where)
        find(page, words, heading)
        lines = [(row["doc_id"], row["path"]) for row in download(page) if row["path"]]
        assert sorted(lines) == rows

    heading, _ = in_sql("report", "since = '2026-03-02'")
    find(page, "new", heading.replace("open deviations", "deviations (new)"))
    find(page, "/pump", "0 open deviations")
    expect(page.locator("#results")).to_contain_text("These contain it: /pump/mode")
    page.click("#clear")
    pick(page, "label", "site=plant-1")
    pick(page, "status", "missing")
    where = "labels.site = 'plant-1' AND status = 'missing_in_observed'"
    expect(page.locator("#results h2")).to_have_text(in_sql("report", where)[0])
    page.locator(".chip", has_text="missing").click()
    page.locator("#results td[data-name=Path] a").get_by_text(
        "/pump/mode", exact=True
    ).first.click()
    where = "labels.site = 'plant-1' AND path = '/pump/mode'"
    expect(page.locator("#results h2")).to_have_text(in_sql("report", where)[0])


def test_filters_on_20000_devices(large, show):
    page = show(large)
    for words, where in {"rack=r1": "labels.rack = 'r1'", "Oslo": "labels.site = 'Oslo'"}.items():
        find(page, words, in_sql(large, where)[0])
    assert page.locator("#labels td").first.text_content() == "site=Oslo"


def test_an_id_that_no_device_has_and_a_device_that_is_long_gone(cli, run, show):
    feeds(run, {"pump-12340": 1, "pump-5": 2, "pump-6": 2})
    feeds(run, {"pump-12340": 1, "pump-6": None}, day=37)
    page = show()
    find(page, "pump-1234", "No such device")
    for doc_id, presence in {"pump-5": "absent", "pump-6": "silent"}.items():
        said = f"Last seen on 2026-03-01; {presence} on 2026-04-06, with 1 open deviation."
        assert said in cli("show", "report", doc_id).out
        find(page, doc_id, f"{presence}, last seen on 2026-03-01 with 1 deviation")
        assert column(page, "Observed") == ["2"]


def test_drifting_devices_that_go_silent_stay_in_the_trend_and_the_problems(run, show):
    rules = {"critical_fields": ["/v"]}
    for day, reading in enumerate([2, None, None, 2], start=1):
        feeds(run, {"a": 1, "b": reading}, day=day, rules=rules)
    page = show(day="2026-03-03")
    assert len({circle.get_attribute("cy") for circle in page.locator("svg circle").all()}) == 1
    assert page.get_attribute("svg", "aria-label").endswith("to 50% on 2026-03-03")
    expect(page.locator(".problem summary")).to_contain_text("critical 1 not seen b has 2 at /v")
    assert "Every device conforms" not in page.inner_text("main")
    find(page, "b", "silent, last seen on 2026-03-01 with 1 deviation")
    assert column(page, "Status") == ["not seen since 2026-03-01, out of tolerance critical"]
    expect(show().locator("#changes")).to_contain_text("0 new deviations, 1 still open")


def test_rejected_and_untargeted_devices_are_said(run, show):
    unjudged = [pair(f"u{n}", {}, {"v": 1}) for n in range(4)]
    unjudged += [pair(f"r{n}", {"v": 1}, 5) for n in range(4)]
    run(fleet(12) + unjudged, rules={"allow_unexpected": True})
    page = show()
    notice = page.locator("#notices li", has_text="Not judged")
    expect(notice).to_contain_text("Not judged: 4 rejected, 4 untargeted.")
    expect(notice).to_be_in_viewport()
    assert "Every" not in page.inner_text("main")
    page.click("text=4 untargeted")
    expect(page.locator("#results h3")).to_contain_text("4 devices match")


def test_one_path_with_two_severities(run, show):
    rules = {"minor_fields": ["/v0"]}
    rules["overrides"] = [{"when": {"role": "core"}, "critical_fields": ["/v0"]}]
    records = [one | {"role": "edge" if n > 2 else "core"} for n, one in enumerate(fleet(43, 2))]
    run(records, rules=rules, labels={"role": "/role"})
    page = show()
    expect(page.locator(".problem .badge").first).to_have_text("3 critical, 40 minor")
    find(page, "critical", "3 open deviations")
    find(page, "minor", "40 open deviations")


@pytest.mark.parametrize("viewport", [PHONE, {"width": 1280, "height": 720}])
def test_a_waiver_that_ends_soon_is_on_the_first_screen_and_two_are_two(run, show, viewport):
    def waiver(until, reason, *numbers):
        return {"ids": [f"d{number}" for number in numbers], "until": until, "reason": reason}

    others = [waiver("2027-01-01", f"other {n}", n, n + 30) for n in range(10, 40)]
    ours = [waiver("2026-03-03", "seals", 1), waiver("2026-09-09", "seals", 2, 3, 4)]
    run(fleet(99, observed=2), rules={"waivers": [*others, *ours]})
    page = show(viewport=viewport)
    notice = page.locator("#notices li", has_text="waiver")
    expect(notice).to_have_text("A waiver for 1 device ends on 2026-03-03: seals")
    expect(notice).to_be_in_viewport(ratio=1)
    rows = page.locator("#waivers tr", has_text="seals").all_inner_texts()
    assert [row.split()[-3:] for row in rows] == [
        ["2026-03-03", "1", "1"],
        ["2026-09-09", "3", "3"],
    ]
    notice.locator("a").click()
    expect(page.locator("#results h2")).to_have_text("1 deviation (waived) on 1 device")


def test_where_not_all_fits_every_partial_count_says_so(run, show):
    rng = random.Random(0)
    target = {f"v{n}": "" for n in range(40)}
    for day, wrong in enumerate([target, list(target)[:38]], start=1):
        records = (
            pair(f"it's {n}", target, target | {key: rng.randbytes(30).hex() for key in wrong})
            for n in range(1500)
        )
        run(records, day=day)
    page = show()
    assert Path("page.html").stat().st_size > 1_700_000
    expect(page.locator("#partial")).to_contain_text("of the 60,000 rows")
    page.click(".problem summary")
    expect(page.locator(".problem[open] .warning")).to_contain_text("twindiff problems report")
    expect(page.locator(".problem[open] .actions")).to_contain_text("Download only")
    page.click("text=3,000 fixed")
    expect(page.locator("#results h2")).to_have_text("3,000 deviations (fixed)")
    expect(page.locator("#results .warning")).to_contain_text("Only 200 of them fit")
    page.click("#clear")
    find(page, "/v1 abc", "At least")
    expect(page.locator("#results .warning")).to_contain_text("--where")
    page.click(".picker[data-kind=path] summary")
    expect(page.locator(".picker[open] a").first).to_contain_text("(at least ")
    find(page, "it's 999", "38 deviations")
    command = r"twindiff show report --run-date 2026-03-02 'it'\''s 999'"
    expect(page.locator("#results code").last).to_have_text(command)


def test_the_silent_are_all_found_where_the_devices_do_not_fit(run, show):
    rng = random.Random(0)
    ids = [str(uuid.UUID(int=rng.getrandbits(128))) for _ in range(50_000)]
    feeds(run, dict.fromkeys(ids, 1) | dict.fromkeys(ids[::1000]))
    page = show()
    expect(page.locator("#partial")).to_contain_text("--where")
    page.fill("#words", "silent")
    expect(page.locator("#results h3")).to_contain_text("50 devices match")
    find(page, ids[1], "Not on this page")


def test_an_old_drifter_is_found_under_new_and_one_control_clears_all(run, show):
    feeds(run, {"old-one": 2, "new-one": 1})
    feeds(run, {"old-one": 2, "new-one": 3}, day=2)
    page = show()
    page.click("text=1 new deviation")
    expect(page.locator("#results h2")).to_have_text("1 deviation (new) on 1 device")
    find(page, "old-one", "1 deviation")
    assert column(page, "Observed") == ["2"]
    expect(page.locator("#results")).to_contain_text("the other filters are not applied")
    page.click("text=Clear all")
    expect(page.locator("#overview")).to_be_visible()
    assert (page.input_value("#words"), page.locator(".chip").count()) == ("", 0)


def is_left_to_right(path):
    first, second = (part.bounding_box()["x"] for part in path.locator("bdi").all()[-2:])
    return first < second


def test_other_scripts_and_long_ids_can_be_read_and_found(run, show):
    persian, japanese, long = "پمپ\u200cشش", "東京\u3000第一", "x" * 500
    hebrew = {"אא": {"בב": "גג"}}
    records = [pair(one, {"v": 1}, {"v": 2}) for one in (persian, f"{long}-1", f"{long}-2")]
    records += [pair("j", {"w": "a"}, {"w": japanese}), pair("h", hebrew, {"אא": {"בב": "דד"}})]
    run([*records, pair(f"{long}-3", {"v": 1}, 5)])
    page = show()
    assert "\\u" not in page.inner_text("main")
    assert page.inner_text("#not-judged td").endswith("x-3")
    assert is_left_to_right(page.locator(".problem .data", has_text="אא"))
    find(page, persian, f"{persian}: 1 deviation")
    page.fill("#words", persian.replace("\u200c", ""))
    expect(page.locator("#results td").first).to_have_text(persian)
    for typed in (japanese, "東京 第一"):
        find(page, typed, "1 open deviation")
        assert column(page, "Observed") == [f'"{japanese}"']
    find(page, "/v", "3 open deviations")
    assert column(page, "Device") == [f"{long}-1", f"{long}-2", persian]
    find(page, "h", "1 deviation")
    assert is_left_to_right(page.locator("#results td[data-name=Path]"))


def test_paper_has_every_problem_and_the_filter(show):
    run_the_demo("report")
    page = show()
    assert page.locator(".problem:visible").count() == 8
    find(page, "site=Oslo /firmware", "69 open deviations")
    page.emulate_media(media="print")
    assert page.locator(".problem:visible").count() == 9
    assert page.locator(".chip:visible").all_inner_texts() == [
        "label site=Oslo \u00d7",
        "path /firmware \u00d7",
    ]
    expect(page.locator("#results .more")).to_be_visible()


def test_the_keyboard_alone_keeps_its_place(show):
    run_the_demo("report")
    page = show()

    def tab_to(words):
        for _ in range(150):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent").startswith(words):
                return page.keyboard.press("Enter")
        raise AssertionError(f"{words} cannot be reached")

    tab_to("Show 1 more")
    expect(page.locator(".problem summary").nth(8)).to_be_focused()
    tab_to("pump-111")
    expect(page.locator("#results")).to_be_focused()
    tab_to("site=")
    expect(page.locator("#results h2")).to_contain_text("open deviation")
    expect(page.locator("#results")).to_be_focused()
    page.keyboard.press("Shift+Tab")
    expect(page.locator("#clear")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#not-judged a", has_text="pump-111")).to_be_focused()

    page.focus("#words")
    tab_to("Path")
    expect(page.locator(".picker[open] a").first).to_be_visible()
    tab_to("/firmware")
    expect(page.locator("#results")).to_be_focused()
    tab_to("Show more")
    expect(page.locator("#results tbody tr").nth(25).locator("a").first).to_be_focused()


def test_the_filter_when_scrolled_down_after_back_and_when_cleared(large, show):
    page = show(large)
    page.locator(".problem summary").first.click()
    expect(page.locator(".problem[open] td").first).to_be_visible()
    page.focus("#words")
    page.evaluate("scrollTo(0, 900)")
    before = page.inner_text("main")
    find(page, "pump-12347", "6 deviations")
    expect(page.locator("#results td").first).to_be_in_viewport()
    find(page, "pump-12347 /pump/p0", "1 open deviation")
    page.fill("#words", "")
    expect(page.locator("#overview")).to_be_visible()
    assert page.inner_text("main") == before
    assert page.evaluate("scrollY") == 900

    find(page, "/firmware", "3,000 open deviations")
    page.keyboard.press("Enter")
    expect(page.locator("#words")).to_have_value("")
    page.locator("#results td a").first.click()
    expect(page.locator("#results h2")).to_contain_text("deviation")
    page.go_back()
    expect(page.locator("#results h2")).to_contain_text("3,000 open deviations")
    Path("away.html").write_text("elsewhere")
    page.goto(Path("away.html").resolve().as_uri())
    page.go_back()
    expect(page.locator("#results h2")).to_contain_text("3,000 open deviations")
    expect(page.locator(".chip")).to_contain_text("/firmware")


def test_the_demo(show):
    run_the_demo("report")
    page = show()
    assert page.locator("svg circle").count() == 6
    expect(page.locator("#problems")).to_contain_text("260 of 298 devices have followed")
    find(page, "site=Oslo", "open deviation")
    expect(page.locator("#results h3")).to_contain_text("75 devices match")
    find(page, "silent", "2 open deviations")
    assert len(column(page, "Standing")) == 5
    page.click("#clear")
    pick(page, "status", "waived")
    expect(page.locator("#results td").first).to_have_text("pump-12")


def test_neither_ignoring_a_path_nor_moving_its_target_is_a_repair(run, show):
    run(fleet(10, observed=2, leaves=2))
    met = [one | {"target": one["observed"]} for one in fleet(10, observed=2, leaves=2)]
    run(met, rules={"ignore_fields": ["/v0"]}, day=2)
    page = show()
    expect(page.locator("#changes")).to_contain_text("10 only by moving the target")
    assert page.locator("#ended td").all_inner_texts() == [
        *("/v0", "not known to be fixed", "10"),
        *("/v1", "the target moved to meet it", "10"),
    ]
    assert page.locator("#ended .good").count() == 0
    assert "repair" not in page.inner_text("main")


@pytest.mark.parametrize(
    ("media", "width"), [("print", 680), ("screen", 375)], ids=["paper", "phone"]
)
def test_no_figure_is_cut_off(show, media, width):
    run_the_demo("report")
    page = show(viewport=PHONE | {"width": width})
    page.locator(".problem summary", has_text="pump-22").click()
    page.emulate_media(media=media)
    expect(page.locator(".problem[open] td[data-name=Allowed]").last).to_have_text("2.7 (21\u00d7)")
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
    assert tile(page, "Conforming").locator("small").inner_text() == "99.995% of the 19,999 judged"
    find(page, "odd", "4 deviations")
    assert page.locator("mark").all_text_contents() == ["A", "B", " ", r"\xa0"]
    assert column(page, "Delta")[:2] == ["+12,100 bar", "+0.10001 bar"]
    assert column(page, "Allowed")[1] == "0.1"


def test_a_row_names_its_layer(run, show):
    base = write("<b>base.yaml", "v: 1")
    run(observed=write_lines("o.jsonl", [{"doc_id": "a", "v": 2}]), layers=base)
    page = show()
    expect(page.locator(".problem summary")).to_contain_text("(set by <b>base.yaml)")
    find(page, "base.yaml", "1 open deviation")
    assert column(page, "Wanted") == ["1 <b>base.yaml"]
    assert download(page)[0]["source"] == "<b>base.yaml"


def test_a_row_says_how_many_peers_agree_or_until_when_they_did(run, show):
    for day, values in enumerate(["baaaa", "bbaaa"], start=1):
        devices = (
            {"doc_id": f"d{n}", "v": v, "up": 1} | ({"serial": n} if n else {})
            for n, v in enumerate(values)
        )
        run(observed=write_lines("o.jsonl", devices), peers=True, day=day)
    page = show(day="2026-03-01")
    find(page, "d0", "2 deviations")
    assert column(page, "Wanted") == [
        "present 4 of its 5 peers have it",
        '"a" 4 of its 5 peers have a',
    ]
    page = show()
    find(page, "d1", "1 deviation")
    assert column(page, "Wanted") == ['"a" its peers had a until 03-01']


def test_the_paths_at_which_peers_moved_are_listed(run, show):
    for day in (1, 2):
        devices = ({"doc_id": n, "<b>": day, "up": 1} for n in range(5))
        run(observed=write_lines("o.jsonl", devices), peers=True, day=day)
    expect(show().locator("#moves tbody")).to_have_text("/<b>15")


def test_the_command_beside_a_problem_accepts_it(cli, run, show):
    run(fleet(2, observed=2))
    page = show()
    page.locator(".problem summary").click()
    expect(page.locator(".problem .accept")).to_be_visible()
    _, *arguments = shlex.split(page.locator(".problem .accept code").inner_text())
    assert cli(*arguments).code == 0
    assert run(fleet(2, observed=2), rules="accepted.yaml", day=2).counts["conforming"] == 2
    expect(show().locator("#waivers")).to_contain_text("when the value changes")


def test_light_and_dark(run, show):
    run(fleet(1))
    background = "getComputedStyle(document.body).backgroundColor"
    light, dark = (show(color_scheme=scheme).evaluate(background) for scheme in ("light", "dark"))
    assert light != dark


def test_text_from_devices_stays_text_on_the_page_and_in_a_spreadsheet(run, show):
    text = '="></td></script><img src=x onerror=alert(1)>{{7*7}}{1}&q=#'
    records = [pair(one, {text: text}, {text: ""}, site=one, **{text: 1}) for one in (text, "007")]
    run(records, labels={text: "/site"})
    page = show()
    page.click(".problem summary")
    rows = download(page, ".problem")
    assert [(row["doc_id"], row[f"'{text}"]) for row in rows] == [("'007",) * 2, (f"'{text}",) * 2]
    page.locator(".problem td[data-name=Device] a").last.click()
    expect(page.locator("#results h2")).to_have_text(f"{text}: 1 deviation")
    assert column(page, "Wanted") == [f'"{text}"']
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)


def style(locator, name):
    return locator.evaluate("(one, name) => getComputedStyle(one)[name]", name)


def test_a_first_look_has_three_counts_plain_words_and_the_critical_problems(show):
    run_the_demo("report")
    page = show()
    assert page.locator(".figures b").all_inner_texts() == ["180", "114", "6"]
    assert len({style(count, "color") for count in page.locator(".figures b").all()}) == 3
    critical, major = (page.locator(f".problem.{name}").first for name in ("critical", "major"))
    expect(critical).to_be_in_viewport(ratio=1)
    assert style(critical, "backgroundColor") != style(major, "backgroundColor")
    expect(page.locator("#changes")).to_have_text("46 new deviations, 87 still open, 111 fixed.")
    for jargon in ("leaf", "leaves", "joined", "waivers["):
        assert jargon not in page.inner_text("body")


def at_sites(run, observed, day=1, more=(), **settings):
    """Takes each device's reading. Its target is 1, and its site is named before its dash."""
    records = [pair(one, {"v": 1}, {"v": v}, site=one.split("-")[0]) for one, v in observed.items()]
    run([*records, *more], labels={"site": "/site"}, day=day, **settings)


@pytest.mark.parametrize("day", ["2026-03-02", "2026-03-05"], ids=["that night", "later"])
def test_a_closed_problem_is_found_by_its_id(cli, run, show, day):
    for night, v in {1: 2, 2: 1, 5: 1, 20: 1}.items():
        at_sites(run, {"Oslo-1": v, "Oslo-2": v, "Lyon-1": v}, day=night)
    (problem,) = cli("problems", "report", "--run-date=2026-03-02", "--format=json").json
    ticket, page = problem["problem_id"], show(day=day)
    find(page, ticket.lower(), f"{ticket}: closed on 2026-03-02")
    expect(page.locator("#results")).to_contain_text(problem["title"])
    assert problem["title"].endswith("was repaired.")
    assert column(page, "Device") == ["Lyon-1", "Oslo-1", "Oslo-2"]
    assert column(page, "Standing") == ["conforms"] * 3

    page = show(day=day, where="site=Lyon")
    find(page, ticket, "closed here on 2026-03-02")
    expect(page.locator("#results")).to_contain_text("The drift of Lyon-1 at /v")
    assert "Oslo-" not in unpacked("page.html")

    page = show(day=day)
    page.fill("#words", f"{ticket}, P260101-0000")
    expect(page.locator("#results h2")).to_contain_text(["closed on", "is not on this page"])

    page = show()
    find(page, ticket, "is not on this page")
    _, *arguments = shlex.split(page.inner_text("#results code"))
    assert "was repaired" in cli(*arguments).out


def test_a_closed_problem_is_found_by_a_click(run, show):
    for day, v in enumerate([2, 1], start=1):
        at_sites(run, {"Oslo-1": v}, day=day)
    page = show()
    page.click(".problem summary")
    expect(page.locator(".problem td").first).to_have_text("Oslo-1")
    page.click("text=1 fixed")
    page.click("#results td[data-name=Since] a")
    expect(page.locator("#results h2")).to_contain_text("closed on 2026-03-02")
    expect(page.locator("#results")).to_contain_text("was repaired.")


def test_the_page_of_one_site_does_not_deny_the_devices_of_another(run, show):
    at_sites(run, {"Oslo-1": 2, "Lyon-1": 2})
    page = show(where="site=Oslo")
    find(page, "Lyon-1", "Not among these devices")
    expect(page.locator("#results")).to_contain_text("No device with site=Oslo has the id Lyon-1.")


def test_the_page_of_one_site_has_only_the_number_of_rejects_of_no_known_site(run, show):
    rejects = [pair("OTHER-1", {"v": 1}, 5), "{", pair("Oslo-2", {"v": 1}, 5, site="Oslo")]
    at_sites(run, {"Oslo-1": 1}, more=rejects)
    page = show(where="site=Oslo")
    assert tile(page, "Not judged").locator("b").inner_text() == "1"
    expect(page.locator("#notices")).to_contain_text(
        "1 record could not be compared. The fleet has 2 rejected records of no known site."
    )
    expect(page.locator("#rejects tbody tr")).to_have_count(1)
    assert "OTHER-1" not in unpacked("page.html")


def test_a_site_of_two_words_an_id_in_capitals_and_a_list_of_ids(run, show):
    observed = {"New York-1": 2, "New York-2": 1, "York-1": 2, "pump-22": 2, "pump-220": 1}
    at_sites(run, observed)
    at_sites(run, observed | {"York-2": 2}, day=2)
    page = show()
    find(page, "new york", "1 open deviation on 1 device")
    expect(page.locator(".chip")).to_contain_text("site=New York")
    assert column(page, "Device") == ["New York-1"]
    find(page, "PUMP-22", "pump-22: 1 deviation")
    for typed in ("pump-22,York-1", "pump-22, York-1", "New York-1; pump-22"):
        page.click("#clear")
        find(page, typed, "2 open deviations on 2 devices")
    page.click("#clear")
    find(page, "pump, New York", "2 open deviations on 2 devices")
    find(page, "pump-22 pump-220 pump-9", "1 open deviation")
    assert column(page, "Standing") == ["1 deviation", "conforms"]
    expect(page.locator("#results .warning")).to_have_text("No device has the id pump-9.")


def test_of_300000_deviations_every_path_has_rows_and_its_true_count(run, show):
    rng, paths = random.Random(0), [f"v{number}" for number in range(16)]

    def device(number):
        wrong = {path: rng.random() for path in paths if rng.random() < 0.95}
        return pair(number, dict.fromkeys(paths, 2), dict.fromkeys(paths, 2) | wrong)

    run(map(device, range(20_000)), rules={"critical_fields": ["/v0", "/v1", "/v2", "/v3"]})
    with pipeline.open_report("report") as db:
        counts = db.sql("SELECT path, count(*) FROM open_drift GROUP BY ALL").fetchall()
    assert sum(count for _, count in counts) > 300_000
    page = show()
    expect(page.locator("#partial")).to_be_visible()
    page.click(".picker[data-kind=path] summary")
    expect(page.locator(".picker[open] a")).to_have_count(16)
    listed = page.locator(".picker[open] a").all_text_contents()
    assert sorted(listed) == sorted(f"{path} ({count:,})" for path, count in counts)
    for path, count in counts:
        page.fill("#words", path)
        expect(page.locator("#results h2")).to_have_text(f"{count:,} open deviations")
        expect(page.locator("#results td[data-name=Path]").first).to_have_text(path)


def test_of_the_waivers_that_end_soon_the_widest_is_first(run, show):
    idle = [{"ids": [f"gone{n}"], "until": "2026-03-02", "reason": f"idle {n}"} for n in range(3)]
    wide = {"ids": [f"d{n}" for n in range(100)], "until": "2026-03-05", "reason": "seals"}
    run(fleet(100, observed=2), rules={"waivers": [*idle, wide]})
    page = show()
    first = page.locator("#notices li", has_text="waiver").first
    expect(first).to_have_text("A waiver for 100 devices ends on 2026-03-05: seals")
    first.locator("a").click()
    expect(page.locator(".chip")).to_contain_text("waiver seals")


def test_the_note_that_explains_the_figures_is_beside_them(run, show):
    notes = ["all drift counts as new", "a moved target cannot always be seen"]
    for day, note in enumerate(notes, start=1):
        run(fleet(3, observed=2), day=day, only_deviations=day == 2)
        changes = show(viewport=PHONE).locator("#changes")
        expect(changes).to_contain_text(note)
        expect(changes).to_be_in_viewport(ratio=1)


def test_rows_under_an_expectation_are_the_worst_first_and_a_setting_is_not_far(run, show):
    rules = {"default_tolerance_ratio": 0.02, "expect": [{"field": "/bar", "max": 4.5}]}
    target = {"bar": 4.0, "flow": 100.5, "qos": 1}
    wrong = [{"qos": 0}, {"flow": 103.5}, {"bar": 4.9}, {"bar": 9.4}]
    run((pair(f"d{n}", target, target | one) for n, one in enumerate(wrong)), rules=rules)
    page = show()
    find(page, "out_of_tolerance", "4 open deviations")
    assert column(page, "Observed") == ["9.4", "4.9", "103.5", "0"]
    assert column(page, "Allowed") == ["", "", "2.07 (1.4\u00d7)", "0.02"]


def test_a_download_has_silent_devices_a_waivers_reason_and_numbers(run, show):
    rules = {"waivers": [{"ids": ["waived"], "until": "2026-09-09", "reason": "=new seals"}]}
    observed = {"far": 184.0, "text": "184.0", "waived": 2, "fine": 1, "quiet": 1, "lost": 2}
    feeds(run, observed, rules=rules)
    feeds(run, observed | {"quiet": None, "lost": None}, day=2, rules=rules)
    page = show()
    find(page, "silent", "1 open deviation")
    assert [(row["doc_id"], row["path"], row["presence"]) for row in download(page)] == [
        ("lost", "/v", "silent"),
        ("quiet", "", "silent"),
    ]
    find(page, "184", "2 open deviations")
    assert [row["observed"] for row in download(page)] == ["184.0", '"184.0"']
    page.goto(f"{page.url.partition('#')[0]}#state=waived")
    expect(page.locator("#results h2")).to_contain_text("(waived)")
    assert [row["reason"] for row in download(page)] == ["'=new seals"]


def test_show_more_does_a_bounded_amount_of_work(large, show):
    """A browser's time goes with the rows of the table that grows."""
    page = show(large)
    page.click(".problem summary:has-text('/net/')")
    tables, more = page.locator(".problem[open] tbody"), page.locator(".problem[open] .more")
    shown = [0]
    while shown[-1] < 3000:
        more.click()
        sizes = tables.evaluate_all("(all) => all.map((one) => one.rows.length)")
        assert max(*sizes, sum(sizes) - shown[-1]) <= 500
        shown.append(sum(sizes))
    expect(more).to_have_text(f"Show more: {16_000 - shown[-1]:,} rows left")


def test_the_focus_is_never_hidden_and_escape_closes_a_picker(show):
    run_the_demo("report")
    page = show(viewport={"width": 1100, "height": 400})
    find(page, "site=Oslo site=Lyon /firmware", "69 open deviations")
    page.locator("#results .more").focus()
    is_on_top = """(() => {
        const [{ x, y, width, height }] = document.activeElement.getClientRects();
        const onTop = document.elementFromPoint(x + width / 2, y + height / 2);
        return document.activeElement.contains(onTop);
    })()"""
    for _ in range(70):
        page.keyboard.press("Shift+Tab")
        assert page.evaluate(is_on_top)

    picker = page.locator(".picker[data-kind=status]")
    for leave in ("Escape", "Shift+Tab"):
        picker.locator("summary").click()
        expect(picker.locator("a").first).to_be_visible()
        if leave == "Escape":
            page.evaluate("document.activeElement.blur()")
        page.keyboard.press(leave)
        expect(page.locator(".picker[open]")).to_have_count(0)


def test_on_a_phone_long_words_wrap_and_the_chart_can_be_read(run, show):
    word = "x" * 120
    waiver = {"ids": [f"{word}-2"], "until": "2026-03-05", "reason": word}
    more = [pair(f"{word}-3", {word: 1}, {}, site=word), pair(f"{word}-4", {"v": 1}, 5, site=word)]
    for day in (1, 2, 3):
        at_sites(run, {f"{word}-1": word, f"{word}-2": 2}, day, more, rules={"waivers": [waiver]})
    page = show(where=f"site={word}", viewport=PHONE)
    for summary in page.locator("main summary").all():
        summary.click()
    labels = [label.bounding_box() for label in page.locator("svg text").all()]
    assert min(label["height"] for label in labels) >= 12
    assert all(0 <= label["x"] <= 375 - label["width"] for label in labels)
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    for typed in (f"site={word}", f"{word}-1", f"y{word}"):
        find(page, typed, "")
        assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_the_page_works_as_a_local_file_in_firefox(cli):
    run_the_demo("report")
    cli("html", "report", "--out", "page.html")
    options = webdriver.FirefoxOptions()
    options.binary_location = shutil.which("firefox-esr") or shutil.which("firefox")
    options.add_argument("--headless")
    service = webdriver.FirefoxService(str(ROOT / "build/geckodriver/bin/geckodriver"))
    with webdriver.Firefox(options, service) as browser:

        def texts(selector):
            script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.innerText)"
            return browser.execute_script(script, selector)

        browser.get(Path("page.html").resolve().as_uri())
        browser.find_element("css selector", ".problem summary").click()
        WebDriverWait(browser, 10).until(lambda _: texts(".problem td"))
        assert texts(".problem td[data-name=Observed]") == ["84", "121.4"]
        browser.find_element("id", "words").send_keys("site=Oslo /firmware")
        heading = ["69 open deviations on 69 devices"]
        WebDriverWait(browser, 10).until(lambda _: texts("#results h2") == heading)
