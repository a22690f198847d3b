"""Secrets that are named late, or dropped from the rules: what is shown, and what is stored."""

import json
import random
import shutil
import subprocess
import sys
from datetime import date
from itertools import count
from pathlib import Path

import pytest

import pipeline
from pipeline.job.upkeep import scrub
from pipeline.query.views import describe_views
from pipeline.report.format import today
from pipeline.support.storage import Location
from tests.secrets.test_secrets import assert_no_secret_in, everything_in
from tests.support import IS_THOROUGH, pair, query, write, write_lines

DOOR = {"secret_fields": ["/door"]}
NOTHING = {"not_secret": ["/*"]}
"""With these rules, a date is written as one was before anything was secret by default."""


def locks(number=2):
    sides = {"door": "S3CR-1", "v": 1}, {"door": "S3CR-2", "v": 2}
    return [pair(f"d{n}", *sides) for n in range(number)]


def stored_dates():
    folders = Path("report").glob("run_date=*")
    return {file: file.read_bytes() for one in folders for file in one.rglob("*") if file.is_file()}


def answers():
    """Every view, less the ids of the runs."""
    with pipeline.open_report("report") as db:
        columns = "COLUMNS(lambda name: name <> 'run_id')"
        return {
            view: db.sql(f"SELECT {columns} FROM {view} ORDER BY ALL").fetchall()
            for view in describe_views()
        }


def prune_before(cli, day):
    assert cli("prune", "report", "--keep-days", (today() - date(2026, 3, day)).days).code == 0


def secret(rng):
    return f"S3CR-{rng.randrange(3)}"


PLANTS = {
    "by name": lambda rng: {"wifi": {"ssid": "plant", "psk": secret(rng)}},
    "in a list": lambda rng: {"tokens": [secret(rng), secret(rng)]},
    "beside a name": lambda rng: {
        "env": rng.sample(
            [{"name": "DB_PASSWORD", "value": secret(rng)}, {"name": "TZ", "value": "UTC"}], 2
        )
    },
    "in a URL": lambda rng: {"hubs": [f"mqtts://pump:{secret(rng)}@hub", "mqtts://spare"]},
    "in JSON": lambda rng: {"applied": json.dumps({"db": {"password": secret(rng)}})},
    "by a rule that is dropped": lambda rng: {"safe": {"Code": secret(rng)}},
    "by a late rule": lambda rng: {"locks": [{"id": secret(rng), "level": rng.randrange(2)}]},
    "by a late rule, in JSON": lambda rng: {"log": json.dumps({"door": secret(rng)})},
}
LATE = ["/locks/*/id", "**/door"]
ARRAYS = [
    *({"field": field, "unordered": True} for field in ("/tokens", "/hubs")),
    {"field": "/env", "key": "name"},
    {"field": "/locks", "key": "id"},
]


def draw_nights(rng, with_peers):
    """Yields the records of four nights. The last device is gone after the first."""

    def document():
        parts = (plant(rng) for plant in PLANTS.values())
        return {"rpm": rng.choice([900, 900, 5])} | {k: v for one in parts for k, v in one.items()}

    usual = document()
    for night in range(4):
        records = []
        for number in range(8 if night else 9):
            observed = document() if number > 6 or (number > 3 and not with_peers) else usual
            sides = usual, {} if number == 3 and night == 2 else observed
            records.append(pair(f"d{number}", *sides, site=rng.choice("AB")))
        yield [*records, '{"doc_id": "cut", "target": {"door": "S3CR']


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sample(2)
def test_no_secret_is_shown_or_left_whenever_it_is_named(cli, seed):
    rng, said, with_peers = random.Random(seed), [], seed % 3 == 2
    base = {"arrays": [entry for entry in ARRAYS if rng.random() < 0.6]}
    base["expect"] = [{"field": "/locks/*/id", "matches": "S3CR-[01]"}] * (seed % 2)
    flags = ["--label=site=/site", "--label=lock=/observed/locks/0/id", "--label=l=/observed/log"]
    flags += ["--only-deviations"] * (rng.random() < 0.3)
    # The defaults may come late too, as they do with an upgrade.
    first = NOTHING if rng.random() < 0.5 and "--only-deviations" not in flags else {}
    named = [first | {"secret_fields": ["/safe/code"]}, first, {"secret_fields": LATE}, {}]

    def ask(*arguments, codes=(0,)):
        outcome = cli(*arguments)
        assert outcome.code in codes, outcome.err
        said.append(outcome.out + outcome.err)
        return outcome

    def run_night(day, records, rules, out):
        source = [write_lines("in/fleet.jsonl", records)]
        if with_peers:
            source = ["--observed", *source, "--observed-at=/observed", "--peers"]
        file = write("in/rules.json", json.dumps(base | rules))
        return ask(
            "run", *source, *flags, "--rules", file, "--out", out, f"--run-date=2026-03-0{day}"
        )

    def read_everything():
        for day in (2, 4):
            at = "report", f"--run-date=2026-03-0{day}"
            ask("html", *at, "--out", "page.html")
            said.append(everything_in("page.html"))
            for command in ("summary", "problems"):
                ask(command, *at, "--format=json")
            ask("show", at[0], "d8", at[1], "--json")
            ask("check", *at, "--where=lock=none", codes=(2,))
            ask("suggest", *at)
        ask("query", "report", "FROM leaves")
        said.append(repr(found := answers()))
        assert_no_secret_in("".join(said))
        return found

    nights, prunes_after = list(draw_nights(rng, with_peers)), rng.choice([2, 4])
    for day, records in enumerate(nights, start=1):
        run_night(day, records, NOTHING, "plain")
    for day, (records, rules) in enumerate(zip(nights, named, strict=True), start=1):
        if day == 3:
            said.clear()
        before = stored_dates()
        outcome = run_night(day, records, rules, "report")
        assert before.items() <= stored_dates().items()
        assert ("twindiff scrub report" in outcome.err) == (day >= 3)
        if day >= 3:
            assert_no_secret_in(everything_in("report/_history"))
        if day == prunes_after:
            prune_before(cli, 2)

    before, shown = stored_dates(), read_everything()
    assert "Would scrub 1 date." in ask("scrub", "report", "--dry-run").out
    assert stored_dates() == before
    assert "Scrubbed 1 date." in ask("scrub", "report").out
    assert_no_secret_in(everything_in("report"))
    assert read_everything() == shown
    assert ask("scrub", "report").out == "No date holds a secret.\n"

    statuses = """SELECT run_date, doc_id, status, deviates, count(*), split_part(path, '/', 2)
        FROM leaves WHERE run_date > '2026-03-01' GROUP BY ALL ORDER BY ALL"""
    masked, plain = (cli("query", name, statuses).out for name in ("report", "plain"))
    assert "out_of_tolerance" in plain
    assert with_peers or masked == plain


def test_a_secret_that_is_named_late_reads_as_one_that_always_was(cli, run):
    rng = random.Random(1)
    rules = {"arrays": ARRAYS, "secret_fields": ["/safe", *LATE]}
    nights = list(draw_nights(rng, with_peers=False))[1:]
    tables = "leaves", "paths", "path_summary", "documents", "episodes"
    for out, earlier in (("always", rules), ("report", {"arrays": ARRAYS} | NOTHING)):
        for day, records in enumerate(nights, start=1):
            run(records, rules=earlier if day < 3 else rules, day=day, out=out)
    for table in tables:
        columns = "COLUMNS(lambda name: name <> 'problem_id')"
        sql = f"SELECT {columns} FROM {table} ORDER BY ALL"
        late, always = (cli("query", name, sql) for name in ("report", "always"))
        assert late.code == 0
        assert late.out == always.out, table


def test_a_pattern_holds_until_not_secret_names_it(run):
    def door(day, rules):
        return run(locks(1), rules=rules, day=day).rows(
            "leaves", "observed_value", "path = '/door'"
        )

    assert door(1, DOOR) == [("***",)]
    assert door(1, {}) == [("***",)]
    assert door(2, {"not_secret": ["/*"]}) == [("***",)]
    assert door(3, {"not_secret": ["/door"]}) == [("S3CR-2",)]
    assert door(4, {}) == [("S3CR-2",)]


def test_a_pattern_holds_when_the_arrays_that_it_goes_by_are_lost_with_it(run):
    records = [pair("a", {"v": 1}, {"vpn": [{"id": "main", "k": "S3CR"}]})]
    run(records, rules={"arrays": [{"field": "/vpn", "key": "id"}], "secret_fields": ["/vpn/main"]})
    run(records, day=2)
    run(records, day=3)
    assert_no_secret_in(everything_in("report"))


def test_a_remembered_pattern_keeps_an_idle_condition_out_of_the_manifest(run):
    run(locks(), rules={"secret_fields": ["/lock/door", "/door"]})
    run(locks(), rules={"expect": [{"field": "/*/door", "one_of": ["S3CR"]}]}, day=2)
    assert_no_secret_in(everything_in("report"))


def test_a_backfill_names_a_secret_for_the_later_dates(cli, run):
    run(locks(), day=2)
    run(locks(), rules=DOOR, day=1)
    assert_no_secret_in(repr(answers()) + everything_in("report/_history"))
    assert cli("scrub", "report").out.startswith("2026-03-02: masked secrets in leaves\n")


def test_the_gate_uses_the_history_that_was_stored_under_a_later_secret(cli, run):
    run(locks())
    run(locks(), rules=DOOR, day=2)
    assert cli("check", "report", "--run-date", "latest").err == ""


def test_a_backfill_does_not_change_what_the_newest_date_shows(cli, run):
    records = [pair("a", {"pin": 1, "door": "S3CR"}, {"pin": 17, "door": "S3CR"})]
    run(records, rules=DOOR | {"not_secret": ["/pin"]}, day=2)
    run(records, rules={"not_secret": ["/door"]}, day=1)
    shown = query("SELECT observed_value FROM leaves")
    assert sorted(shown) == [("***",), ("***",), ("***",), ("17",)]


def test_what_is_not_scrubbed_is_shown_again_when_it_is_no_secret_after_all(run):
    run(locks(1))
    run(locks(1), rules=DOOR, day=2)
    run(locks(1), rules={"not_secret": ["/door"]}, day=3)
    found = query("SELECT run_date::TEXT, observed_value FROM drift_changes WHERE path = '/door'")
    assert [value for _, value in found] == ["S3CR-2", "***", "S3CR-2"]


def test_a_new_secret_that_no_date_holds_leaves_the_history_as_it_is(cli, run):
    for day in (1, 2, 3):
        run(locks(), day=day)
    prune_before(cli, 2)
    before = set(Path("report/_history").glob("*.parquet"))
    run(locks(), rules={"secret_fields": ["/safe"]}, day=4)
    assert before <= set(Path("report/_history").iterdir())
    assert cli("scrub", "report").out == "No date holds a secret.\n"


def test_a_variable_that_has_lost_its_name_is_taken_for_a_secret(cli, run):
    sides = ({"env": [{"name": "DB_PASSWORD", "value": f"S3CR-{n}"}], "v": n} for n in (1, 2))
    record, other = pair("gone", *sides), pair("stays", {"v": 1}, {"v": 1})
    run([record, other], rules=NOTHING)
    run([other], rules=NOTHING, day=2)
    prune_before(cli, 2)
    run([other], day=3)
    assert query("SELECT path, observed_value FROM open_drift") == [
        ("/env/0/value", "***"),
        ("/v", "2"),
    ]
    assert_no_secret_in(everything_in("report"))


@pytest.mark.parametrize("pattern", ["leaves/*", "manifest.json"])
def test_a_damaged_date_is_named_after_the_others_are_scrubbed(cli, run, pattern):
    for day in (1, 2):
        run(locks(), day=day)
    next(Path("report/run_date=2026-03-01").glob(pattern)).write_bytes(b"{")
    run(locks(), rules=DOOR, day=3)
    assert_no_secret_in(everything_in("report/_history") + cli("summary", "report").out)
    outcome = cli("scrub", "report")
    assert outcome.code == 2
    assert "2026-03-02: masked" in outcome.out
    assert "the run of 2026-03-01 in report is damaged" in outcome.err


def test_a_rerun_during_scrub_is_not_written_over(run):
    for day, rules in enumerate([{}, {}, DOOR], start=1):
        run(locks(), rules=rules, day=day)
    with pytest.raises(pipeline.TransientError, match="try again"):
        scrub(Location.of("report"), lambda *_: run(locks(3), day=2), dry_run=False)
    assert query("SELECT documents FROM runs WHERE run_date = '2026-03-02'") == [(3,)]


KILLED_AT_A_CHANGE = """
import os, signal, sys
from pipeline.cli import main

left = int(sys.argv.pop())

def count_down(event, arguments):
    global left
    if event in ("os.rename", "os.remove", "os.rmdir", "os.symlink") and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count_down)
main()
"""


@pytest.mark.parametrize("keeps_links", [True, False], ids=["as written", "copied"])
def test_a_kill_at_any_change_to_a_file_leaves_every_date_whole(cli, run, monkeypatch, keeps_links):
    monkeypatch.setenv("TMPDIR", str(Path.cwd()))
    for day, rules in enumerate([{}, DOOR], start=1):
        run(locks(), rules=rules, day=day, out="first")
    rows = "SELECT run_date, doc_id, path, observed_value FROM leaves ORDER BY ALL"
    expected = cli("query", "first", rows).out
    for changes in count(0, 1) if IS_THOROUGH else (9, 12, 20, 1000):
        shutil.rmtree("report", ignore_errors=True)
        shutil.copytree("first", "report", symlinks=keeps_links)
        command = sys.executable, "-c", KILLED_AT_A_CHANGE, "scrub", "report", str(changes)
        has_ended = subprocess.run(command, capture_output=True).returncode == 0
        assert cli("query", "report", rows).out == expected
        assert cli("scrub", "report").code == 0
        assert query("SELECT DISTINCT since::TEXT, runs FROM open_drift") == [("2026-03-01", 2)]
        assert_no_secret_in(everything_in("report"))
        if has_ended or changes > 45:
            break
