"""Readers go by the manifest, and damage costs only what needs the damaged date."""

import shutil
import threading
from datetime import date
from pathlib import Path

import duckdb
import pytest

import pipeline
from pipeline.query.connection import run_query
from pipeline.support.storage import Location
from tests.support import fleet

LENIENT = ("--run-date", "latest", "--max-nonconforming", "100%")


def a_file(folder):
    return next((folder / "documents").iterdir())


def overwrite(file, start, length):
    content = bytearray(file.read_bytes())
    content[start : start + length] = b"\xff" * length
    file.write_bytes(content)


DAMAGE = {
    "file gone": lambda folder: a_file(folder).unlink(),
    "table gone": lambda folder: shutil.rmtree(folder / "documents"),
    "run gone": lambda folder: shutil.rmtree(folder.resolve()),
    "file empty": lambda folder: a_file(folder).write_bytes(b""),
    "file cut": lambda folder: a_file(folder).write_bytes(a_file(folder).read_bytes()[:-20]),
    "footer garbled": lambda folder: overwrite(a_file(folder), -700, 600),
    "page garbled": lambda folder: overwrite(a_file(folder), 4, 30),
    "manifest gone": lambda folder: (folder / "manifest.json").unlink(),
    "manifest cut": lambda folder: (folder / "manifest.json").write_text('{"format_ver'),
    "manifest of another tool": lambda folder: (folder / "manifest.json").write_text("[]"),
}
every_damage = pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)


@pytest.fixture
def nights(once, run):
    """The third night lacks two devices."""
    counts = enumerate((5, 5, 3), start=1)
    return once(lambda: [run(fleet(count, observed=2), day=day).folder for day, count in counts])


def assert_names_the_date_and_the_way_out(outcome, day):
    assert outcome.code == 2
    assert f"the run of 2026-03-0{day} in report is damaged" in outcome.err
    assert "run that date again" in outcome.err


@every_damage
@pytest.mark.sample(2)
def test_damage_of_yesterday_does_not_let_the_gate_pass(cli, run, nights, damage):
    damage(nights[1])
    assert cli("check", "report", *LENIENT, "--max-absent", 0).code == 3
    assert cli("check", "report", *LENIENT).code == 0
    shutil.rmtree("report/_history")
    assert_names_the_date_and_the_way_out(cli("check", "report", *LENIENT), 2)
    run(fleet(5), day=2)
    assert cli("check", "report", *LENIENT, "--max-absent", 0).code == 3


@every_damage
@pytest.mark.sample(4)
def test_only_the_queries_that_need_the_date_fail(cli, nights, damage):
    damage(nights[0])
    assert_names_the_date_and_the_way_out(cli("query", "report", "FROM documents"), 1)
    tonight = "SELECT count(doc_id) AS n FROM deviations WHERE run_date = '2026-03-03'"
    assert cli("query", "report", tonight, "--format", "json").json == [{"n": 3}]
    for view, count in {"absent_documents": 2, "runs": 1}.items():
        tonight = f"FROM {view} WHERE run_date = '2026-03-03'"
        assert len(cli("query", "report", tonight, "--format", "json").json) == count
    assert cli("check", "report", *LENIENT, "--max-absent", 2).code == 0
    assert "Referenced column" in cli("query", "report", "SELECT pth FROM leaves").err


@every_damage
@pytest.mark.sample(1)
def test_the_page_summary_and_show_cut_their_history_at_the_damage(cli, nights, damage):
    shutil.rmtree("report/_history")
    damage(nights[1])
    outcome = cli("html", "report", "--out", "page.html")
    assert outcome.code == 0
    assert "warning: the history is cut, as the run of 2026-03-02" in outcome.err
    for command in (["summary", "report"], ["show", "report", "d0"]):
        assert "it is cut at 2026-03-02, which is damaged" in cli(*command).out
    page = Path("page.html").read_text()
    assert "The history is cut after 2026-03-02" in page
    assert "2026-03-01" not in page
    for_that_date = cli("html", "report", "--out", "page.html", "--run-date", "2026-03-02")
    assert_names_the_date_and_the_way_out(for_that_date, 2)
    assert "is cut" not in cli("html", "report", "--out", "p.html", "--run-date", "2026-03-01").err


@every_damage
@pytest.mark.sample(2)
def test_history_that_was_stored_before_the_damage_stays_valid(cli, run, nights, damage):
    damage(nights[2])
    # The new deviation's cause would have come from the damaged date.
    assert run(fleet(3, observed=2, leaves=2), day=4).warnings == []
    shown = cli("show", "report", "d0", "--json")
    assert shown.err == ""
    assert [row["since"] for row in shown.json["deviations"]] == ["2026-03-01", "2026-03-04"]
    assert cli("html", "report", "--out", "page.html").err == "Wrote page.html for 2026-03-04\n"
    assert len(cli("query", "report", "FROM open_drift", "--format", "json").json) == 8
    assert cli("refresh", "report").code == 0


@every_damage
@pytest.mark.sample(2)
def test_history_that_needs_a_damaged_date_is_not_stored(cli, nights, damage):
    shutil.rmtree("report/_history")
    damage(nights[1])
    assert_names_the_date_and_the_way_out(cli("refresh", "report"), 2)
    assert_names_the_date_and_the_way_out(cli("query", "report", "FROM open_drift"), 2)
    outcome = cli("run", "fleet.jsonl", "--out", "report", "--run-date", "2026-03-04")
    assert outcome.code == 0
    assert "its history was not stored (the run of 2026-03-02 in report is damaged" in outcome.err
    assert "3 drifting, an unknown number not judged" in outcome.err
    assert_names_the_date_and_the_way_out(cli("check", "report", *LENIENT), 2)
    assert "may fail to load these views" in cli("views", "report").err


@every_damage
@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.sample(3)
def test_prune_removes_a_damaged_date(cli, nights, damage, is_stored):
    if not is_stored:
        shutil.rmtree("report/_history")
    damage(nights[0])
    assert cli("prune", "report", "--keep-days", 0).code == 0
    (deviation,) = cli("show", "report", "d0", "--json").json["deviations"]
    assert deviation["since"] == ("2026-03-01" if is_stored else "2026-03-02")
    assert [path.name for path in Path("report").glob("run_date=*")] == ["run_date=2026-03-03"]


def test_prune_keeps_the_last_whole_date_when_the_newest_is_damaged(cli, nights):
    shutil.rmtree(nights[2].resolve())
    assert "Dates removed: 2026-03-01." in cli("prune", "report", "--keep-days", 0).err


def test_the_figures_of_a_lost_manifest_are_not_made_up(cli, nights):
    (nights[1] / "manifest.json").unlink()
    assert_names_the_date_and_the_way_out(cli("query", "report", "FROM runs"), 2)
    changed = cli("query", "report", "FROM previous_runs ORDER BY 1", "--format", "json").json
    assert [row["rules_changed"] for row in changed] == [False, None, None]


def test_the_gate_does_not_vouch_for_a_date_that_has_lost_its_rows(cli, nights):
    shutil.rmtree(nights[2] / "leaves")
    assert_names_the_date_and_the_way_out(cli("check", "report", *LENIENT), 3)


def test_open_report_names_the_date_and_the_way_out(nights):
    a_file(nights[0]).unlink()
    with pipeline.open_report("report") as db:
        changes = db.sql("SELECT count(*) FROM deviations WHERE run_date = '2026-03-03'")
        assert changes.fetchall() == [(3,)]
        with pytest.raises(duckdb.Error, match=r"2026-03-01 .* is gone; run that date again"):
            db.sql("FROM documents").fetchall()


def test_a_report_that_was_copied_twice_counts_each_date_once(cli, run):
    for count in (5, 2):
        folder = run(fleet(count), out="first").folder
        shutil.copytree(folder, f"report/{folder.name}", dirs_exist_ok=True)
    assert len(list(Path("report").glob("*/leaves/*"))) == 2
    counted = cli("query", "report", "SELECT count(*) AS n FROM leaves", "--format", "json")
    assert counted.json == [{"n": 2}]


def test_folders_that_are_no_dates_are_passed_over(cli, run):
    folder = run(fleet(2)).folder
    for name in ("run_date=2026-03-02.bak", "run_date=2026-03-01 (copy)"):
        shutil.copytree(folder, f"report/{name}")
    Path("report/run_date=2026-13-45").mkdir()
    with pipeline.open_report("report") as ours, duckdb.connect() as stock:
        stock.execute(cli("views", "report").out)
        for db in (ours, stock):
            assert (
                db.sql(
                    "SELECT run_date FROM deviations UNION ALL SELECT run_date FROM leaves"
                ).fetchall()
                == [(date(2026, 3, 1),)] * 2
            )


def test_an_open_connection_never_sees_two_runs_of_a_date(run):
    run(fleet(5))
    with pipeline.open_report("report") as db:
        run(fleet(2))
        assert db.sql("SELECT counts.documents FROM manifests").fetchall() == [(5,)]
        with pytest.raises(duckdb.IOException):
            db.sql("FROM leaves").fetchall()
        with pytest.raises(duckdb.Error, match="2026-03-01"):
            db.sql("FROM runs").fetchall()


def test_queries_beside_reruns_each_see_one_run(run):
    def rerun():
        for count in range(2, 12):
            run(fleet(count))

    run(fleet(1))
    reruns = threading.Thread(target=rerun)
    reruns.start()
    counts = "SELECT documents, (SELECT count(*) FROM leaves), (SELECT count(*) FROM documents)"
    seen = set()
    while reruns.is_alive():
        try:
            with run_query(Location.of("report"), f"{counts} FROM runs", print) as (_, rows):
                seen.update(rows)
        except pipeline.TransientError:
            continue
    with run_query(Location.of("report"), f"{counts} FROM runs", print) as (_, rows):
        seen.update(rows)
    assert (11, 11, 11) in seen
    assert [row for row in seen if len(set(row)) > 1] == []
