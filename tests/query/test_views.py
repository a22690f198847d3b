"""Each view in `sql/`, over three nights with a day skipped."""

from datetime import date

import duckdb
import pytest

import pipeline
from pipeline.query.views import VIEWS
from tests.support import ROOT, fleet, pair, write_lines

FIRST, SECOND, FIFTH = (date(2026, 3, day) for day in (1, 2, 5))
NIGHTS = {
    FIRST: {"lasting": 13, "mended": 14, "silent": 12, "broken": 12, "back": 12, "again": 12},
    SECOND: {"lasting": 13, "mended": 7, "silent": 12, "broken": 12, "again": 10},
    FIFTH: {"lasting": 15, "mended": 10.8, "broken": None, "back": 7, "again": "10"},
}


@pytest.fixture(scope="module", params=[False, True], ids=["all leaves", "only deviations"])
def rows(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nights")
    for run_date, readings in NIGHTS.items():
        records = [
            pair(name, {"v": 10, "ok": 1}, v and {"v": v, "ok": 1}, site="a" if name < "c" else "b")
            for name, v in readings.items()
        ]
        rules = {
            "tolerances": [{"field": "/v", "tolerance_abs": 1}],
            "null_is_absent": run_date == FIFTH,
        }
        job = pipeline.Job(
            inputs=write_lines(folder / "night.jsonl", records),
            out=folder / "report",
            rules=rules,
            run_date=run_date,
            layout=pipeline.Layout(labels={"site": "/site"}),
            only_deviations=request.param,
        )
        pipeline.run(job)
    with pipeline.open_report(folder / "report") as db:
        yield lambda query: db.execute(f"{query} ORDER BY ALL").fetchall()


def test_runs(rows):
    counts = "in_tolerance, out_of_tolerance, type_mismatch, rejects"
    assert rows(f"SELECT run_date, documents, conforming_share, {counts} FROM runs") == [
        (FIRST, 6, 0, 6, 6, 0, 0),
        (SECOND, 5, 0.2, 6, 4, 0, 0),
        (FIFTH, 4, 0.25, 5, 2, 1, 1),
    ]
    assert rows("SELECT count(DISTINCT rules_hash) FROM runs") == [(2,)]


def test_previous_runs(rows):
    assert rows("FROM previous_runs") == [
        (FIRST, None, False),
        (SECOND, FIRST, False),
        (FIFTH, SECOND, True),
    ]


def test_deviations(rows):
    assert rows(
        f"SELECT doc_id, allowance_used, labels FROM deviations WHERE run_date = '{FIFTH}'"
    ) == [
        ("again", None, {"site": "a"}),
        ("back", 3, {"site": "a"}),
        ("lasting", 5, {"site": "b"}),
    ]


def test_near_limit(rows):
    assert rows("SELECT run_date, doc_id, allowance_used FROM near_limit") == [
        (FIFTH, "mended", 0.8)
    ]


def test_path_summary(rows):
    columns = (
        "path, documents, in_tolerance, type_mismatch, failure_rate, typical_delta, worst_delta"
    )
    assert rows(f"SELECT {columns} FROM path_summary WHERE run_date = '{FIFTH}'") == [
        ("/ok", 4, 4, 0, 0, None, None),
        ("/v", 4, 1, 1, 0.75, 4, 5),
    ]


def test_label_summary(rows):
    assert rows(f"FROM label_summary WHERE run_date = '{FIFTH}'") == [
        (FIFTH, "site", "a", 2, 0, 0),
        (FIFTH, "site", "b", 2, 1, 0.5),
    ]


def test_drift_changes(rows):
    assert rows(
        f"SELECT doc_id, path, change, rules_changed FROM drift_changes WHERE run_date = '{FIFTH}'"
    ) == [
        ("again", "/v", "new", True),
        ("back", "/v", "persisting", True),
        ("broken", "/v", "unknown", True),
        ("lasting", "/v", "persisting", True),
        ("mended", "/v", "fixed", True),
        ("silent", "/v", "unknown", True),
    ]
    assert rows(
        f"SELECT DISTINCT change, rules_changed FROM drift_changes WHERE run_date = '{FIRST}'"
    ) == [("new", False)]


def test_absent_documents(rows):
    assert rows("SELECT run_date, doc_id, reject_reason FROM absent_documents") == [
        (SECOND, "back", None),
        (FIFTH, "broken", "invalid_record"),
        (FIFTH, "silent", None),
    ]


def test_open_drift(rows):
    assert rows("SELECT doc_id, path, since, runs FROM open_drift") == [
        ("again", "/v", FIFTH, 1),
        ("back", "/v", FIRST, 2),
        ("broken", "/v", FIRST, 2),
        ("lasting", "/v", FIRST, 3),
        ("silent", "/v", FIRST, 2),
    ]


def test_every_view_works_on_empty_tables(run):
    run(fleet(1), only_deviations=True)
    with pipeline.open_report("report") as db:
        counts = {
            view: db.execute(f"SELECT count(*) FROM {view}").fetchall()[0][0] for view in VIEWS
        }
    assert {view for view, count in counts.items() if count} == {
        "runs",
        "previous_runs",
        "path_summary",
        "sightings",
    }
    assert sorted(VIEWS) == sorted(path.stem for path in (ROOT / "sql").glob("*.sql"))


@pytest.mark.parametrize(
    "folder", ["it's [a] *? {b}; --", "status=x/run_date=2020-01-01/r", "a\\b[c]", "東\n京"]
)
@pytest.mark.sample(2)
def test_the_views_in_a_stock_duckdb(cli, run, folder):
    run(fleet(2, observed=5), out=folder)
    with duckdb.connect() as db:
        db.execute(cli("views", folder).out)
        assert db.execute("SELECT DISTINCT run_date, status FROM open_drift").fetchall() == [
            (FIRST, "out_of_tolerance")
        ]
