"""A report that a release wrote opens, whole, in every later one. Never rewrite `reports/`."""

import shutil

import pytest

import pipeline
from pipeline.report.views import meanings
from tests.support import ROOT, fleet


@pytest.mark.parametrize("report", [ROOT / "tests/reports/format-1"], ids=lambda path: path.name)
def test_it_opens_alone_and_beside_a_new_date(cli, run, report):
    shutil.copytree(report, "report")
    for dates in (1, 2):
        with pipeline.open_report("report") as db:
            rows = {view: db.execute(f"FROM {view}").fetchall() for view in meanings()}
        assert (len(rows["runs"]), len(rows["deviations"]), len(rows["rejects"])) == (dates, 15, 1)
        assert cli("html", "report", "--out", "page.html").code == 0
        assert cli("check", "report", "--run-date", "2026-03-07").code == 3
        run(fleet(1), day=8)
