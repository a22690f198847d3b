"""`run --dry-run`."""

import json
from pathlib import Path

import pytest

from tests.support import pair, write, write_lines

RECORDS = [
    pair(f"d{n}", {"rpm": 100, "seq": 0, "c": 70}, {"rpm": 100 + n, "seq": n + 1, "c": 70})
    for n in range(4)
]
RULES = {
    "ignore_fields": ["/seq"],
    "tolerances": [{"field": "/rpm", "tolerance_abs": 2}],
    "expect": [{"field": "/c", "max": 60}],
}


@pytest.fixture
def dry_run(cli):
    def invoke(day, rules=RULES):
        rules_file = write("new.json", json.dumps(rules))
        flags = "--out", "report", "--run-date", f"2026-03-0{day}", "--metrics", "m.prom", "--json"
        return cli("run", "fleet.jsonl", "--rules", rules_file, "--dry-run", *flags)

    return invoke


def test_it_counts_what_would_go_and_come_and_touches_nothing(run, dry_run):
    run(RECORDS)
    before = {path: path.lstat().st_mtime_ns for path in Path("report").rglob("*")}
    outcome = dry_run(1)
    assert list(outcome.json["hidden"].items()) == [("/seq", 4), ("/rpm", 2)]
    assert outcome.json["revealed"] == {"/c": 4}
    assert outcome.json["leaves"]["in_tolerance"] == 3
    assert "6 deviations would go\n            4  /seq\n" in outcome.err
    assert {path: path.lstat().st_mtime_ns for path in Path("report").rglob("*")} == before
    assert not Path("m.prom").exists()


def test_it_goes_by_that_date_or_else_the_newest(run, dry_run):
    run(RECORDS[:1], day=2)
    run(RECORDS, day=3, only_deviations=True)
    for day, compared_with, hidden in [(2, "2026-03-02", 1), (1, "2026-03-03", 4)]:
        found = dry_run(day).json
        assert (found["compared_with"], found["hidden"]["/seq"]) == (compared_with, hidden)


def test_with_no_report_every_deviation_would_come(dry_run):
    write_lines("fleet.jsonl", RECORDS)
    found = dry_run(1).json
    assert (found["compared_with"], found["hidden"]) == (None, {})
    assert found["revealed"] == {"/c": 4, "/rpm": 1}
    assert not Path("report").exists()


def test_a_published_name_that_the_new_rules_call_secret_is_not_shown(run, dry_run):
    rules = {"arrays": [{"field": "/keys", "unordered": True}]}
    run([pair("a", {"keys": ["SECRET"], "v": 1}, {"keys": [], "v": 1})], rules=rules)
    outcome = dry_run(1, rules | {"secret_fields": ["/keys"], "ignore_fields": ["/keys/*"]})
    assert outcome.json["hidden"] == {"/keys/~#1": 1}
    assert "SECRET" not in outcome.err


@pytest.mark.parametrize("naming", [{"unordered": True}, {"key": "token"}])
def test_a_path_that_only_becomes_secret_neither_goes_nor_comes(run, dry_run, naming):
    def keys(*names):
        return {"keys": [{"token": one, "on": 1} if "key" in naming else one for one in names]}

    rules = {"arrays": [{"field": "/keys"} | naming]}
    records = [pair(n, keys("z", f"m{n}", "b"), keys("b", f"a{n}")) for n in range(3)]
    assert run(records, rules=rules).counts["deviations"] >= 9
    secret = "/keys/*/token" if "key" in naming else "/keys"
    found = dry_run(1, rules | {"secret_fields": [secret]}).json
    assert (found["hidden"], found["revealed"]) == ({}, {})
