"""A device that does not report is neither fine nor fixed."""

from pathlib import Path

import pytest

from tests.support import FAULTS, pair

FOLDER = FAULTS / "silent"
GATE = ("check", "report", "--run-date", "latest", "--max-nonconforming", "100%")


@pytest.fixture
def night(cli):
    def run_night(day, observed):
        feeds = ("--target", FOLDER / "target.jsonl", "--observed", FOLDER / observed)
        settings = ("--run-date", f"2026-03-0{day}", "--metrics", "twindiff.prom", "--json")
        return cli("run", *feeds, "--out", "report", *settings)

    return run_night


def rows(cli, query):
    found = cli("query", "report", f"{query} ORDER BY ALL", "--format", "json").json
    return [tuple(row.values()) for row in found]


def test_it_is_counted_in_the_summary_the_manifest_and_the_metrics(cli, night):
    assert night(1, "night1.jsonl").json["silent"] == 0
    outcome = night(2, "night2.jsonl")
    assert outcome.json["silent"] == 1
    assert "1 not judged (1 silent)" in outcome.err
    assert "twindiff_silent 1.0" in Path("twindiff.prom").read_text()
    assert rows(cli, "SELECT run_date, silent FROM runs") == [("2026-03-01", 0), ("2026-03-02", 1)]


def test_it_is_absent_for_as_long_as_it_is_silent_and_its_drift_is_not_fixed(cli, night):
    for day, observed in enumerate(["night1", "night2", "night2", "night1"], start=1):
        night(day, f"{observed}.jsonl")
    assert rows(cli, "SELECT run_date, doc_id, silent FROM absent_documents") == [
        ("2026-03-02", "b", True),
        ("2026-03-03", "b", True),
    ]
    telnet = "SELECT change FROM drift_changes WHERE path = '/telnet' AND run_date = '2026-03-02'"
    assert rows(cli, telnet) == [("unknown",)]
    cli("html", "report", "--out", "page.html", "--run-date", "2026-03-02")
    assert "silent: it did not report" in Path("page.html").read_text()


@pytest.mark.parametrize("nights_before", [0, 1])
@pytest.mark.parametrize(
    ("flag", "passing", "failing"),
    [("--max-absent", 1, 0), ("--max-absent", "50%", "49%"), ("--min-documents", 1, 2)],
)
def test_the_gate(cli, night, nights_before, flag, passing, failing):
    if nights_before:
        night(1, "night1.jsonl")
    night(2, "night2.jsonl")
    assert cli(*GATE, flag, passing).code == 0
    failed = cli(*GATE, flag, failing)
    assert failed.code == 3
    assert "silent" in failed.out


def test_a_pair_that_observes_nothing_is_silent(run):
    report = run([pair("empty", {"v": 1}, {}), pair("nothing wanted", {}, {"v": 1})])
    assert report.rows("documents", "presence") == [("silent",), ("untargeted",)]
