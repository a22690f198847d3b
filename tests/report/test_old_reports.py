"""A report that a release wrote opens, whole, in every later one. Never rewrite `reports/`."""

import json
import shutil
from pathlib import Path

import pytest

import pipeline
from pipeline.report.views import meanings
from tests.support import ROOT, fleet

REPORTS = ROOT / "tests/reports"
ANSWERS = list(map(json.loads, (REPORTS / "def4c54-answers.jsonl").read_text().splitlines()))
"""What commit def4c54 itself said of its report."""


@pytest.mark.parametrize(
    ("name", "last_day", "rows"), [("format-1", 7, (1, 15, 1)), ("def4c54", 5, (4, 47, 1))]
)
def test_it_opens_untouched_and_can_be_continued(cli, run, name, last_day, rows):
    shutil.copytree(REPORTS / name, "report")
    files = sorted(Path("report").rglob("*"))
    for more in (0, 1):
        with pipeline.open_report("report") as db:
            found = {view: len(db.execute(f"FROM {view}").fetchall()) for view in meanings()}
        assert found["runs"] == rows[0] + more
        assert (found["deviations"], found["rejects"]) == rows[1:]
        page = cli("html", "report", "--out", "page.html")
        assert page.code == 0
        assert cli("check", "report", "--run-date", f"2026-03-0{last_day}").code == 3
        assert ("twindiff refresh report would store it" in page.err) == (not more)
        assert (sorted(Path("report").rglob("*")) == files) == (not more)
        run(fleet(1), day=8)


@pytest.mark.parametrize("is_stored", [False, True], ids=["worked out", "stored"])
def test_the_answers_of_def4c54_stay(cli, is_stored):
    shutil.copytree(REPORTS / "def4c54", "report")
    if is_stored:
        assert "Stored the history of 4 dates." in cli("refresh", "report").err
    for asked in ANSWERS:
        command, *arguments = asked["command"]
        outcome = cli(command, "report", *arguments)
        assert outcome.code == asked["exit"], outcome.err
        assert outcome.json == asked["answer"], asked["command"]
