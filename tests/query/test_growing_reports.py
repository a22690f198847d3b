"""Dates that different releases wrote open together, whichever of them is the later."""

import json
import shutil
from datetime import date
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.query.views import describe_views
from tests.support import ROOT, fleet

OLD = date(2026, 3, 7)


def grow(report):
    """Makes a date what a later release might write: with one more column and one more table."""
    for file in (report.folder / "leaves").iterdir():
        rows = pq.read_table(file, partitioning=None)
        pq.write_table(rows.add_column(1, "mood", pa.repeat("calm", len(rows))), file)
    name = f"notes/{report.manifest['run_id']}-00000.parquet"
    (report.folder / "notes").mkdir()
    pq.write_table(pa.table({"note": ["hello"]}), report.folder / name)
    manifest = report.manifest | {"files": [*report.manifest["files"], name]}
    (report.folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture(params=[6, 8], ids=["grown first", "grown last"])
def grown(cli, request, run):
    shutil.copytree(ROOT / "tests/reports/format-1", "report")
    grow(run(fleet(2, observed=2), day=request.param))
    cli("refresh", "report")
    return date(2026, 3, request.param)


def every_view(db):
    views = [*describe_views(), "notes"]
    return {view: db.sql(f"FROM {view} ORDER BY ALL").to_arrow_table() for view in views}


@pytest.mark.sample(1)
def test_every_view_in_our_commands_and_in_a_stock_duckdb(cli, grown):
    with pipeline.open_report("report") as db:
        views = every_view(db)
        moods = db.execute("SELECT DISTINCT run_date, mood FROM leaves").fetchall()
    assert dict(moods) == {OLD: None, grown: "calm"}
    assert views["notes"].to_pylist() == [{"run_date": grown, "note": "hello"}]
    assert len(views["deviations"]) == 15 + 2
    with duckdb.connect() as db:
        db.execute(cli("views", "report").out)
        assert every_view(db) == views


@pytest.mark.sample(1)
def test_every_command(cli, run, grown):
    for view in [*describe_views(), "notes"]:
        assert cli("query", "report", f"FROM {view}").code == 0
    for day in (OLD, grown):
        assert cli("html", "report", "--out", "page.html", "--run-date", day).code == 0
        assert f"Fleet drift on {day}" in Path("page.html").read_text()
        assert cli("check", "report", "--run-date", day, "--max-absent", "0").code == 3
    run(fleet(1), day=9)
    assert (
        f"removed: {min(OLD, grown)}, {max(OLD, grown)}."
        in cli("prune", "report", "--keep-days", 0).err
    )


@pytest.mark.parametrize("view", ["leaves", "deviations", "absent_documents"])
@pytest.mark.sample(2)
def test_a_filter_on_the_date_skips_the_other_dates_files(cli, run, grown, view):
    run(fleet(3), day=9)
    run(fleet(2, observed=2), day=10)
    for file in Path("report").glob("run_date=2026-03-0[678]/*/*.parquet"):
        file.write_text("this would fail a query that opened it")
    query = f"SELECT count(*) AS n FROM {view} WHERE run_date = '2026-03-10'"
    expected = 1 if view == "absent_documents" else 2
    assert cli("query", "report", query, "--format", "json").json == [{"n": expected}]
