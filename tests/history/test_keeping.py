"""The stored history: who writes it, and what kills, damage, `prune` and secrets do to it."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from datetime import date, timedelta
from pathlib import Path

import duckdb
import pytest

import pipeline
from pipeline.query.views import VIEWS
from pipeline.report.format import today
from tests.secrets.test_secrets import RULES, assert_no_secret_in, device, everything_in
from tests.support import (
    IS_THOROUGH,
    all_if_thorough,
    fleet,
    history_files,
    pair,
    start,
    stored_states,
    wait_until,
    without_history,
    write,
    write_lines,
)

HISTORY = Path("report/_history")
OF_THE_HISTORY = ("sightings", "drift_changes", "open_drift", "episodes", "problems")
BEHIND = "twindiff refresh report would store it"


def rows(cli, query):
    outcome = cli("query", "report", f"{query} ORDER BY ALL", "--format", "json")
    assert outcome.code == 0, outcome.err
    return [tuple(row.values()) for row in outcome.json]


def prune_before(cli, day):
    outcome = cli("prune", "report", "--keep-days", (today() - date(2026, 3, day)).days)
    assert outcome.code == 0, outcome.err


def files():
    return {path: path.lstat().st_mtime_ns for path in Path("report").rglob("*")}


@pytest.fixture
def night(run):
    """Feeds, in which only the observed record has the site, and a device at None is silent."""
    waiver = {"fields": ["/w"], "until": "2027-01-01", "reason": "known"}

    def run_night(day, **readings):
        targets = ({"doc_id": name, "v": 1, "w": 1} for name in readings)
        observed = (
            {"doc_id": name, "site": name.upper(), "state": {"v": reading, "w": 2}}
            for name, reading in readings.items()
            if reading is not None
        )
        feeds = {"target": write_lines("t.jsonl", targets)}
        feeds["observed"] = write_lines("o.jsonl", observed)
        rules, labels = {"waivers": [waiver]}, {"site": "/site"}
        return run(**feeds, observed_at="/state", labels=labels, rules=rules, day=day)

    return run_night


COMMANDS = [
    *(["summary", "--run-date", f"2026-03-0{day}", "--format", "json"] for day in (3, 4)),
    *(["show", name, "--json"] for name in "abcd"),
    ["check", "--run-date", "latest", "--where", "site=B"],
    ["check", "--run-date", "2026-03-03", "--max-nonconforming", "100%", "--max-absent", "25%"],
]
QUERIES = [
    *(f"FROM {view}" for view in ("open_drift", "episodes")),
    *(f"FROM {view} WHERE run_date >= '2026-03-03'" for view in VIEWS if view != "episodes"),
]


def told(cli, commands):
    return [cli(command, "report", *more)[:2] for command, *more in commands]


def answers(cli):
    """The exit code and output of each command, and then the rows of each query."""
    with pipeline.open_report("report") as db:
        tables = [db.sql(f"{query} ORDER BY ALL").fetchall() for query in QUERIES]
    return told(cli, COMMANDS) + tables


@pytest.fixture
def nights(cli, once, night):
    def run_nights():
        night(1, a=1, b=2, c=2, d=1)
        night(2, a=2, b=None, c=2, d=1)
        night(3, a=2, b=None, c=1)
        night(4, a=2, b=None, c=3)
        return answers(cli)

    return once(run_nights)


@pytest.fixture
def before(nights):
    """The answers about the four nights, before anything is done to them."""
    return nights


def test_prune_changes_no_answer_about_the_dates_that_it_keeps(cli, before):
    assert [code for code, _ in before[6:8]] == [3, 3]
    prune_before(cli, 3)
    assert answers(cli) == before
    for folder in HISTORY.glob("step.*"):
        shutil.rmtree(folder)
    assert answers(cli) == before


@pytest.mark.parametrize("upset", ["rerun", "damage", "second prune"])
def test_a_rollout_that_began_on_the_first_kept_date_outlives_its_state(cli, run, upset):
    """d0 follows at once, and d1 is back from a date that the first prune takes."""

    def night(day, target, without=None):
        states = [target, *[1] * 11]
        records = (pair(f"d{n}", {"fw": target}, {"fw": fw}) for n, fw in enumerate(states))
        run([one for one in records if one["doc_id"] != without], day=day)

    night(1, 1)
    night(2, 1, without="d1")
    night(3, 2, without="d1")
    night(4, 2)
    questions = [
        f"FROM {view} WHERE run_date >= '2026-03-03'" for view in ("problems", "drift_changes")
    ]
    before = [rows(cli, question) for question in questions]
    assert "1 of 12 devices have followed" in str(before)
    if upset == "second prune":
        prune_before(cli, 2)
    prune_before(cli, 3)
    if upset == "damage":
        for file in history_files(pattern="step.*/*"):
            garble(file)
    else:
        night(3, 2, without="d1")
    assert [rows(cli, question) for question in questions] == before
    assert cli("check", "report", "--run-date", "latest", "--grace", 5).code == 0


def test_prune_says_how_much_room_it_needs(cli, before):
    """A limit on the size of files stands in for a full disk."""
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    command = [sys.executable, "-Bc", f"{limit}; from pipeline.cli import main; main()"]
    outcome = subprocess.run([*command, "prune", "report", "--keep-days=0"], capture_output=True)
    assert outcome.returncode == 1
    assert b"there is no room left in report" in outcome.stderr
    assert b"takes up to 1 MB here" in outcome.stderr
    assert answers(cli) == before


@pytest.mark.parametrize(
    "name",
    [
        "step.2026-13-45.000000000000000.000000000000000.drift.00000000.parquet",
        "pruned.2026-13-45.0.0.notes.00000000.parquet",
        "pruned.2026-13-45.0.00000000/state.json",
        "step.2026-03-04.0.00000000",
        "notes/drift.0.parquet",
        ".DS_Store",
    ],
)
def test_a_stray_file_in_the_history_changes_nothing(cli, before, name):
    write(HISTORY / name, "")
    assert answers(cli) == before
    assert cli("refresh", "report").err == "Nothing was behind.\n"
    with stock_duckdb(cli) as db:
        assert len(db.sql("FROM open_drift").fetchall()) == 3


def test_a_rerun_after_prune_has_no_cause_for_what_it_newly_finds(cli, night, nights):
    prune_before(cli, 3)
    night(3, a=2, b=2, c=1, d=5)
    changes = "SELECT doc_id, change, cause FROM drift_changes WHERE run_date = '2026-03-03'"
    assert rows(cli, changes) == [
        ("a", "persisting", None),
        ("b", "persisting", None),
        ("c", "fixed", "device"),
        ("d", "new", None),
    ]


@pytest.mark.parametrize("day", [1, 2])
@pytest.mark.sample(1)
def test_a_date_that_is_no_newer_than_the_pruned_ones_stands_alone(cli, night, before, day):
    prune_before(cli, 3)
    arguments = ("--out", "report", "--run-date", f"2026-03-0{day}")
    outcome = cli("run", write_lines("f.jsonl", [pair("e", {"v": 1}, {"v": 2})]), *arguments)
    assert "this date stands alone" in outcome.err
    assert answers(cli) == before
    alone = cli("summary", "report", "--run-date", f"2026-03-0{day}", "--format", "json").json
    assert alone["previous_run_date"] is None
    assert [alone["new"], alone["absent"]] == [1, 0]


def test_a_date_that_is_removed_by_hand_leaves_the_history(cli, nights):
    Path("report/run_date=2026-03-03").unlink()
    assert rows(cli, "SELECT since, runs FROM open_drift WHERE doc_id = 'c'") == [("2026-03-01", 3)]


def garble(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 3] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize("harm", [Path.unlink, garble, lambda file: file.write_bytes(b"")])
@pytest.mark.parametrize("pattern", ["*/*", "*-04.*/drift.*", "*/devices.*", "*/state.json"])
@pytest.mark.sample(1)
def test_readers_work_out_what_is_missing_or_damaged_and_refresh_stores_it(
    cli, before, harm, pattern
):
    for file in HISTORY.glob(pattern):
        harm(file)
    untouched = files()
    assert cli("summary", "report").err.count(BEHIND) == 1
    assert cli("query", "report", "FROM open_drift").err.count(BEHIND) == 1
    assert cli("query", "report", "FROM leaves").err == ""
    commands = all_if_thorough(COMMANDS, else_every=3)
    assert told(cli, commands) == all_if_thorough(before[: len(COMMANDS)], else_every=3)
    assert files() == untouched
    assert "Stored the history" in cli("refresh", "report").err
    assert cli("summary", "report")[1:] == (cli("summary", "report").out, "")
    assert cli("refresh", "report").err == "Nothing was behind.\n"
    assert len(stored_states()) == 4


def test_what_is_kept_of_pruned_dates_cannot_be_worked_out_so_its_loss_is_said(cli, nights):
    prune_before(cli, 3)
    for file in HISTORY.glob("*/*.parquet"):
        garble(file)
    assert "it is cut at 2026-03-02" in cli("summary", "report").out
    for outcome in (cli("refresh", "report"), cli("query", "report", "FROM open_drift")):
        assert outcome.code == 2
        assert "_history/pruned.*, kept of the dates up to 2026-03-02, are damaged" in outcome.err
    for folder in HISTORY.glob("pruned.*"):
        shutil.rmtree(folder)
    assert cli("refresh", "report").code == 0


def test_a_masked_copy_of_the_pruned_dates_that_was_never_finished_is_no_damage(cli, before):
    prune_before(cli, 3)
    (folder,) = HISTORY.glob("pruned.*")
    name, _, checksum = folder.name.rpartition(".")
    unfinished = shutil.copytree(folder, HISTORY / f"{name}-0123.{checksum}")
    (unfinished / "state.json").unlink()
    assert cli("refresh", "report").code == 0
    assert answers(cli) == before


@pytest.mark.parametrize("harm", [Path.unlink, garble])
@pytest.mark.parametrize("table", ["drift", "problems", "state"])
@pytest.mark.sample(1)
def test_refresh_and_views_name_a_damaged_file_of_the_pruned_dates(cli, before, harm, table):
    prune_before(cli, 3)
    (file,) = HISTORY.glob(f"pruned.*/{table}.*")
    backup = file.read_bytes()
    harm(file)
    for command, code in (("refresh", 2), ("views", 0)):
        outcome = cli(command, "report")
        assert outcome.code == code
        assert "kept of the dates up to 2026-03-02, are damaged" in outcome.err
    file.write_bytes(backup)
    assert cli("refresh", "report").err == "Nothing was behind.\n"
    assert answers(cli) == before


def test_views_warns_of_a_date_that_was_damaged_after_its_history_was_stored(cli, nights):
    next(Path("report").glob("run_date=2026-03-02/leaves/*")).write_bytes(b"")
    warning = cli("views", "report").err
    assert "may fail to load these views" in warning
    assert "2026-03-02" in warning


def test_a_reader_opens_the_files_of_its_own_date_alone(cli, before):
    for file in Path("report").glob("run_date=2026-03-0[123]/*/*.parquet"):
        garble(file)
    for file in HISTORY.glob("step.2026-03-0[123]*/*"):
        file.unlink()
    assert cli("summary", "report", "--format", "json")[:] == (*before[1], "")
    assert cli("show", "report", "b", "--json")[:] == (*before[3], "")
    assert cli("check", "report", "--run-date", "latest", "--where", "site=B")[:] == (
        *before[6],
        "",
    )
    assert cli("query", "report", "FROM open_drift").err == ""
    for view in ("sightings", "drift_changes", "problems"):
        assert rows(cli, f"FROM {view} WHERE run_date = '2026-03-04'")


def test_a_run_whose_history_cannot_be_stored_warns_and_is_published(cli):
    write(HISTORY, "a file, where the folder should be")
    outcome = cli("run", write_lines("f.jsonl", fleet(2, observed=2)), "--out", "report", "--json")
    assert outcome.code == 0
    (warning,) = outcome.json["warnings"]
    assert "its history was not stored" in warning
    assert len(rows(cli, "FROM open_drift")) == 2


def test_a_backfill_that_is_killed_within_its_history(cli, run):
    for day in range(2, 7):
        run(fleet(2, observed=2), day=day)
    before = set(HISTORY.iterdir())
    process = start("run", "fleet.jsonl", "--out", "report", "--run-date", "2026-03-01")
    wait_until(lambda: len(set(HISTORY.iterdir()) - before) > 1)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert BEHIND in cli("summary", "report").err
    assert rows(cli, "SELECT DISTINCT since, runs FROM open_drift") == [("2026-03-01", 6)]
    run(fleet(2, observed=2), day=7)
    assert cli("summary", "report").err == ""
    assert len(stored_states()) == 7
    assert len([path for path in Path("report/.runs").iterdir() if path.is_dir()]) == 7


def test_runs_at_once_leave_the_history_whole(cli):
    file, days = write_lines("f.jsonl", fleet(2, observed=2)), (3, 1, 2, 2)
    runs = [start("run", file, "--out", "report", "--run-date", f"2026-03-0{day}") for day in days]
    assert ["warning" in process.communicate()[1] for process in runs] == [False] * 4
    outcome = cli("query", "report", "SELECT DISTINCT runs FROM open_drift", "--format", "json")
    assert (outcome.json, outcome.err) == ([{"runs": 3}], "")
    assert len(stored_states()) == 3
    second = json.loads(Path("report/run_date=2026-03-02/manifest.json").read_text())
    assert len(second["replaces"]) == 1


def test_the_page_is_written_while_dates_are_rerun_and_pruned(cli, run):
    days = [today() - timedelta(age) for age in range(6, -1, -1)]
    for day in days:
        run(fleet(3, observed=2), run_date=day)

    def keep_changing():
        rng = random.Random(1)
        for kept in (5, 4, 3) if IS_THOROUGH else [3]:
            start("prune", "report", "--keep-days", kept).communicate()
            day = rng.choice(days[-kept:])
            start("run", "fleet.jsonl", "--out", "report", "--run-date", day).communicate()

    changes, codes = threading.Thread(target=keep_changing), []
    changes.start()
    while changes.is_alive():
        codes.append(cli("html", "report", "--out", "page.html").code)
        assert f"The history starts on {days[0]}" in Path("page.html").read_text()
    assert set(codes) == {0}


def test_a_rerun_names_the_runs_that_it_replaces(cli, run):
    first, second = run(fleet(1)).manifest, run(fleet(2)).manifest
    assert first["replaces"] == []
    outcome = cli("run", "fleet.jsonl", "--out", "report", "--run-date", "2026-03-01", "--json")
    assert f"replaces     the run {second['run_id']} of this date" in outcome.err
    assert outcome.json["replaces"] == [first["run_id"], second["run_id"]]
    third = json.loads(Path("report/run_date=2026-03-01/manifest.json").read_text())
    assert third["replaces"] == [
        {name: manifest[name] for name in ("run_id", "started_at")} for manifest in (first, second)
    ]


def test_show_on_an_earlier_date(cli, nights):
    def shown(day):
        return cli("show", "report", "c", "--run-date", f"2026-03-0{day}", "--json").json

    assert [row["runs"] for row in shown(2)["deviations"]] == [2]
    assert shown(2)["episodes"] == []
    assert shown(3)["deviations"] == []
    assert [row["closed"] for row in shown(3)["episodes"]] == ["2026-03-03"]
    assert cli("show", "report", "c", "--run-date", "2026-03-09").code == 2


def test_show_has_the_episodes_of_every_month(cli, run):
    days = [date(2026, 1, 30) + timedelta(11 * number) for number in range(8)]
    for number, day in enumerate(days):
        run(fleet(1, observed=2 - number % 2), run_date=day)
    episodes = cli("show", "report", "d0", "--json").json["episodes"]
    assert [row["closed"] for row in episodes] == list(map(str, days[::-2]))


@pytest.mark.parametrize("is_named_by_a_rerun", [False, True])
def test_no_secret_outlives_the_dates_that_held_it(cli, run, is_named_by_a_rerun):
    """d0 is gone from the second night on, d1 is repaired, and d2 breaks."""
    labels, open_rules = {"psk": "/target/wifi/psk"}, {"arrays": RULES["arrays"]}
    secret_rules = open_rules | {"secret_fields": RULES["secret_fields"]}

    def healthy(number):
        return device(number) | {"observed": device(number)["target"]}

    run([device(0), device(1), healthy(2)], rules=open_rules, labels=labels)
    later = [healthy(1), device(2)]
    run(later, rules=open_rules if is_named_by_a_rerun else secret_rules, labels=labels, day=2)
    if not is_named_by_a_rerun:
        assert_no_secret_in(everything_in(*HISTORY.glob("step.2026-03-02*")))
    prune_before(cli, 2)
    if is_named_by_a_rerun:
        run(later, rules=secret_rules, labels=labels, day=2)
    assert_no_secret_in(everything_in("report"))
    carried = "SELECT path, observed_value, labels.psk, since FROM open_drift WHERE doc_id = 'd0'"
    assert [row for row in rows(cli, carried) if row[0].startswith(("/keys", "/pin"))] == [
        ("/keys/~#1", None, "***", "2026-03-01"),
        ("/keys/~#2" if is_named_by_a_rerun else "/keys/~#3", "***", "***", "2026-03-01"),
        ("/pin", "***", "***", "2026-03-01"),
    ]


def stock_duckdb(cli):
    db = duckdb.connect()
    db.execute(cli("views", "report").out)
    return db


def test_a_stock_duckdb_sees_later_dates_and_fails_while_the_history_is_behind(cli, run):
    run(fleet(2, observed=2))
    with stock_duckdb(cli) as db:
        run(fleet(2, observed=2), day=2)
        prune_before(cli, 2)
        assert db.sql("SELECT DISTINCT runs FROM open_drift").fetchall() == [(2,)]
        with without_history("report"):
            run(fleet(3, observed=2), day=3)
        for view in OF_THE_HISTORY:
            keys = {"sightings": "doc_id = 'd2'", "problems": "state = 'opened'"}
            key = keys.get(view, "path = '/new'")
            day = "closed" if view == "episodes" else "run_date"
            for rest in ("LIMIT 1", f"WHERE {key}", f"WHERE {day} = '2026-03-03'"):
                for columns in ("*", "count(*)"):
                    with pytest.raises(duckdb.Error, match="run `twindiff refresh`"):
                        db.sql(f"SELECT {columns} FROM {view} {rest}").fetchall()
        assert db.sql("SELECT count(*) FROM deviations").fetchall() == [(5,)]
        cli("refresh", "report")
        assert db.sql("SELECT max(runs) FROM open_drift").fetchall() == [(3,)]


def test_views_of_a_report_that_cannot_be_written_come_from_the_cache(cli, run, monkeypatch):
    """Root may write anywhere, so a file stands where the report's work folder has to be."""
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("cache"))
    run(fleet(2, observed=2), out="first")
    with without_history("first"):
        run(fleet(2, observed=2), out="first", day=2)
    shutil.copytree("first", "report", ignore=shutil.ignore_patterns(".runs"))
    write("report/.runs", "")
    untouched = files()
    assert "report cannot be written" in cli("views", "report").err
    with stock_duckdb(cli) as db:
        assert db.sql("SELECT DISTINCT runs FROM open_drift").fetchall() == [(2,)]
    assert files() == untouched
    assert len(list(Path("cache/twindiff").glob("*/*"))) == 1


def test_many_threads_read_one_file_of_the_history(run):
    """DuckDB's threads share a handle, and once read at each other's positions."""
    report = run(fleet(4000, observed=2, leaves=200))
    with pipeline.open_report("report") as db:
        db.execute("SET threads = 8")
        for _ in range(5):
            found = db.sql("SELECT count(hash(drift)) FROM open_drift drift").fetchall()
            assert found == [(report.counts["deviations"],)]
