"""A report that a release wrote opens, whole, in every later one. Never rewrite `reports/`."""

import json
import re
import shutil
from datetime import date
from operator import itemgetter
from pathlib import Path

import pytest

import pipeline
from pipeline.query.views import describe_views
from tests.secrets.test_secrets import everything_in
from tests.support import (
    ROOT,
    all_if_thorough,
    fleet,
    history_files,
    pair,
    query,
    write,
    write_lines,
)

REPORTS = ROOT / "tests/reports"


def answers_of(name):
    """What the release that wrote a report said of it."""
    return list(map(json.loads, (REPORTS / f"{name}-answers.jsonl").read_text().splitlines()))


@pytest.mark.parametrize(
    ("name", "last_day", "rows"), [("format-1", 7, (1, 15, 1)), ("def4c54", 5, (4, 22, 1))]
)
def test_it_opens_untouched_and_can_be_continued(cli, run, name, last_day, rows):
    shutil.copytree(REPORTS / name, "report")
    files = sorted(Path("report").rglob("*"))
    for more in (0, 1):
        with pipeline.open_report("report") as db:
            found = {view: len(db.execute(f"FROM {view}").fetchall()) for view in describe_views()}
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
    answers = [asked for asked in answers_of("def4c54") if asked["command"][0] != "check"]
    answers = [asked for asked in answers if "FROM findings ORDER BY ALL" not in asked["command"]]
    # Where the history is not stored, each command works it out again, which is slow.
    for asked in answers if is_stored else all_if_thorough(answers, else_every=8):
        command, *arguments = asked["command"]
        outcome = cli(command, "report", *arguments)
        assert outcome.code == asked["exit"], outcome.err
        answer = corrected(asked["answer"], arguments)
        assert as_released(outcome.json, answer) == answer, asked["command"]


def corrected(answer, arguments):
    """Its `--where` gave the whole fleet's warnings, and its `deviations` had unjudged devices."""
    if isinstance(answer, dict):
        gone = ["findings", "all_findings", *(["warnings"] if "--where" in arguments else [])]
        return {name: value for name, value in answer.items() if name not in gone}
    if "FROM deviations" in arguments[0]:
        silent = query("SELECT run_date::TEXT, doc_id FROM documents WHERE presence <> 'compared'")
        return [row for row in answer if (row["run_date"], row["doc_id"]) not in silent]
    return answer


def test_the_gate_counts_on_def4c54_what_that_release_did(cli):
    """But the silent and the absent now count only towards the limit that they are given."""
    shutil.copytree(REPORTS / "def4c54", "report")
    for asked in (asked for asked in answers_of("def4c54") if asked["command"][0] == "check"):
        outcome = cli("check", "report", *asked["command"][1:])
        then, now = (
            [one["count"] for one in it["limits"]] for it in (asked["answer"], outcome.json)
        )
        then[0] -= 0 if "--severity" in asked["command"] else outcome.json["silent"]
        assert (outcome.code, now) == (asked["exit"], then)


OF_AFA9D8F = {"layers": (4, 2, 3), "peers": (14, 1, 3)}
"""Two of four dates are pruned, and a device with drift has been absent since. In `layers`, one
more is rejected and one is untargeted, though stored as conforming. In `peers`, two have too few.
"""


@pytest.mark.parametrize("is_migrated", [False, True], ids=["as it was", "migrated"])
@pytest.mark.parametrize("name", OF_AFA9D8F)
def test_the_history_that_afa9d8f_stored_gives_its_answers(cli, name, is_migrated):
    shutil.copytree(REPORTS / f"afa9d8f-{name}", "report")
    if is_migrated:
        assert "Stored the history of 2 dates." in cli("refresh", "report").err
        assert not history_files(pattern="*.parquet")
    for asked in answers_of(f"afa9d8f-{name}"):
        command, *arguments = asked["command"]
        outcome = cli(command, "report", *arguments)
        assert not (is_migrated and outcome.err)
        answer = without_undecided(asked["answer"])
        found = as_released(in_any_order(outcome.json), answer := in_any_order(answer))
        assert found == answer, asked["command"]


def in_any_order(answer):
    """The problems' order has changed, and a title no longer says how far off a setting is."""
    if isinstance(answer, dict):
        return {name: in_any_order(one) for name, one in answer.items() if name != "urgency"}
    if isinstance(answer, list):
        is_of_problems = answer and isinstance(answer[0], dict) and "urgency" in answer[0]
        rows = (
            sorted(answer, key=itemgetter("run_date", "problem_id")) if is_of_problems else answer
        )
        return list(map(in_any_order, rows))
    return re.sub(r": \d+ (over|under)\.$", ".", answer) if isinstance(answer, str) else answer


@pytest.mark.parametrize("table", ["drift", "problems", "notes"])
def test_what_afa9d8f_kept_of_pruned_dates_is_not_removed_if_it_is_damaged(cli, run, table):
    shutil.copytree(REPORTS / "afa9d8f-layers", "report")
    (file,) = history_files(pattern=f"pruned.*.{table}.*")
    backup = file.read_bytes()
    file.write_bytes(backup[1:])
    assert "kept of the dates up to 2026-03-02, are damaged" in cli("refresh", "report").err
    file.write_bytes(backup)
    assert cli("refresh", "report").code == 0
    assert query("SELECT min(since)::TEXT FROM open_drift") == [("2026-03-01",)]


def without_undecided(answer):
    """That and `findings` are gone, and so are titles that left out what the peers last had."""
    if isinstance(answer, list):
        return list(map(without_undecided, answer))
    if not isinstance(answer, dict):
        return answer
    gone = [
        "undecided",
        "findings",
        "all_findings",
        *(["title"] if answer.get("undecided") else []),
    ]
    return {name: without_undecided(one) for name, one in answer.items() if name not in gone}


@pytest.mark.parametrize("is_stored", [True, False], ids=["with its steps", "without"])
def test_drift_that_afa9d8f_left_undecided_is_open_until_a_run_judges_it(cli, run, is_stored):
    shutil.copytree(REPORTS / "afa9d8f-peers", "report")
    for file in [] if is_stored else Path("report/_history").glob("step.*"):
        file.unlink()
    ticket = "SELECT doc_id, since::TEXT, problem_id FROM open_drift WHERE path = '/tls'"
    assert query(ticket) == [("s1", "2026-03-01", "P260301-423e")]
    devices = [{"doc_id": f"s{n}", "model": "a", "tls": False, "ram_gb": 64} for n in range(1, 11)]
    observed, labels = write_lines("o.jsonl", devices), {"model": "/model"}
    run(observed=observed, labels=labels, peers_by="model", day=5)
    assert query(ticket)[0] == ("s1", "2026-03-01", "P260301-423e")
    assert len(query(ticket)) == 10


@pytest.mark.parametrize(("name", "counts"), OF_AFA9D8F.items())
def test_a_report_of_afa9d8f_has_the_three_counts_and_is_carried_on(cli, run, name, counts):
    shutil.copytree(REPORTS / f"afa9d8f-{name}", "report")
    summary = cli("summary", "report", "--format", "json").json
    assert (summary["conforming"], summary["drifting"], summary["not_judged"]) == counts
    last = "WHERE run_date = '2026-03-04'"
    assert query(f"SELECT conforming, drifting, not_judged FROM runs {last}") == [counts]
    assert query(f"SELECT sum(conforming) FROM label_summary {last}") == [counts[:1]]
    assert query(f"SELECT count(DISTINCT doc_id) FROM deviations {last}") == [counts[1:2]]
    assert query(f"SELECT sum(deviations) FROM path_summary {last}") == [counts[1:2]]

    tickets = "SELECT doc_id, path, since, problem_id FROM open_drift"
    before = query(tickets)
    run(fleet(1), name="pumps", day=5)
    assert query(tickets) == before
    assert query("SELECT not_judged FROM runs WHERE run_date = '2026-03-05'") == [(sum(counts),)]


def as_released(found, answer):
    """Leaves out the columns and members that have been added since."""
    if isinstance(found, dict) and isinstance(answer, dict):
        return {name: as_released(found[name], answer[name]) for name in found if name in answer}
    if isinstance(found, list) and isinstance(answer, list) and len(found) == len(answer):
        return list(map(as_released, found, answer))
    return found


@pytest.fixture
def _of_1f8fed4():
    """Its first date is pruned. On the second, `quiet` is silent and stored as conforming, `lost`
    is untargeted, and `list` has a secret in an array, which that release left in clear.
    """
    shutil.copytree(REPORTS / "1f8fed4", "report")


@pytest.mark.usefixtures("_of_1f8fed4")
def test_a_silent_document_that_was_stored_as_conforming_passes_no_gate(cli):
    gate = cli("check", "report", "--run-date", "latest", "--where", "site=Oslo")
    assert (gate.code, "1 of 2 devices do not conform" in gate.out) == (3, True)
    with pipeline.open_report("report") as db:
        figures = db.sql("SELECT conforming, seen, seen_conforming_share FROM runs").fetchall()
    assert figures == [(1, 3, 1 / 3)]
    assert cli("summary", "report", "--format", "json").json["seen_conforming_share"] == 1 / 3


@pytest.mark.usefixtures("_of_1f8fed4")
def test_what_an_earlier_release_kept_of_pruned_dates_is_carried_on(cli, run):
    assert "S3CR" not in cli("show", "report", "list").out
    run(fleet(1), day=3)
    assert "2026-03-02: masked secrets in leaves" in cli("scrub", "report").out
    assert "S3CR" not in everything_in("report")
    problems = cli("problems", "report", "--format", "json").json
    assert sum(problem["devices"] for problem in problems) == 3
    assert query(
        "SELECT doc_id, path, observed_value, since::TEXT, labels.site FROM open_drift"
    ) == [
        ("list", "/wifi/0/psk", "***", "2026-03-02", "Lyon"),
        ("lost", "/v", "2", "2026-03-01", "Bergen"),
        ("quiet", "/fw", "1.0", "2026-03-01", "Oslo"),
    ]


def test_the_history_that_b0607da_stored_keeps_its_ids_and_is_carried_on(cli, run):
    """Its first date is pruned. `a` has had a fault since then, and `b` lags behind a rollout."""
    shutil.copytree(REPORTS / "b0607da", "report")
    told = "SELECT problem_id, cause, title FROM problems WHERE run_date = '2026-03-02'"
    assert query(told) == [
        ("P260301-6cb9", None, "a has 2 at /v, not 1, since 03-01 or earlier."),
        (
            "P260302-b269",
            "target",
            "The target of /w moved to 2 on 03-02: 0 of 1 device has followed.",
        ),
    ]
    assert "Stored the history of 1 date." in cli("refresh", "report").err
    devices = [{"doc_id": "a", "v": 2, "dns": [1]}, {"doc_id": "b", "v": 1, "w": 1}]
    write("a.yaml", "{v: 1, dns: [1]}")
    write("b.yaml", "{v: 1, w: 2}")
    rules = {"arrays": [{"field": "/dns", "unordered": True}]}
    run(observed=write_lines("f.jsonl", devices), layers="{id}.yaml", rules=rules, day=3)
    assert query("SELECT doc_id, since::TEXT, problem_id, target_source FROM open_drift") == [
        ("a", "2026-03-01", "P260301-6cb9", "a.yaml"),
        ("b", "2026-03-02", "P260302-b269", "b.yaml"),
    ]
    assert query("SELECT count(DISTINCT rules_hash) FROM runs") == [(1,)]


def untidy_fleet(day):
    """The records of `afa9d8f-untidy`, whose dates are the first three.

    That release tore the second night's change into the two old strays' problems. It also stored
    the names of `api_keys`, which are secret now.
    """
    for number in range(30):
        target = {"a": 1, "b": 1, "c": 1, "api_keys": ["S3CRET-1"]}
        wrong = {0: "a", 1: "b"}.get(number, "abc" if number >= 10 and day >= 2 else "")
        keys = {"api_keys": ["S3CRET-1", "S3CRET-2"]} if number in (2, 3) and day >= 2 else {}
        yield pair(f"d{number}", target, target | dict.fromkeys(wrong, 2) | keys)


UNTIDY_RULES = {"arrays": [{"field": "/api_keys", "unordered": True}]}
TICKETS = "SELECT doc_id, split_part(path, '/', 2) AS key, problem_id FROM open_drift ORDER BY ALL"


@pytest.mark.parametrize(
    "event", ["nothing", "refresh", "scrub", "rerun", "backfill", "prune", "damage", "a failure"]
)
def test_problems_that_afa9d8f_grouped_otherwise_keep_their_ids(cli, run, event):
    shutil.copytree(REPORTS / "afa9d8f-untidy", "report")
    (asked,) = answers_of("afa9d8f-untidy")
    tickets = [tuple(row.values()) for row in asked["answer"]]
    if event == "a failure":
        (file,) = Path("report").glob("*03-02/leaves/*")
        moved = file.rename("elsewhere")
        assert cli("refresh", "report").code == 2
        moved.rename(file)
    elif event != "nothing":
        assert cli("refresh", "report").code == 0
        assert not history_files(pattern="*.parquet")
    if event == "scrub":
        assert "masked secrets" in cli("scrub", "report").out
        assert "S3CRET" not in everything_in("report")
    elif event in ("rerun", "backfill"):
        run_date = date(2026, 3, 2) if event == "rerun" else date(2026, 2, 28)
        run(untidy_fleet(2), rules=UNTIDY_RULES, run_date=run_date)
    elif event == "prune":
        assert cli("prune", "report", "--keep-days", 0).code == 0
    elif event == "damage":
        for file in Path("report/_history").glob("*/problems.*"):
            file.unlink()
    assert query(TICKETS) == tickets
    run(untidy_fleet(4), rules=UNTIDY_RULES, day=4)
    assert query(TICKETS) == tickets


def test_today_the_fleet_of_that_report_is_grouped_otherwise(run):
    for day in (1, 2):
        run(untidy_fleet(day), rules=UNTIDY_RULES, day=day)
    (asked,) = answers_of("afa9d8f-untidy")
    then = {row["problem_id"] for row in asked["answer"] if row["doc_id"] == "d10"}
    now = {problem_id for doc_id, _, problem_id in query(TICKETS) if doc_id == "d10"}
    assert (len(then), len(now)) == (2, 1)
