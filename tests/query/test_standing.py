"""Each known device conforms, drifts or is not judged, and only the first passes by default."""

from datetime import date

import duckdb
import polars as pl
import pytest

import pipeline
from pipeline.report.format import today
from tests.support import fleet, pair, query, write, write_lines

RIGHT, WRONG = {"v": 1}, {"v": 2}
RULES = {"critical_fields": ["/lock"], "allow_unexpected": True}
COUNTS = "SELECT conforming, drifting, not_judged FROM runs"


@pytest.fixture
def gate(cli):
    return lambda *flags: cli("check", "report", "--run-date", "latest", *flags)


@pytest.fixture
def _one_of_each(once, run):
    """On the second night 4 conform, 1 drifts, and 1, 2, 1 and 3 are not judged."""
    first = [pair(name, RIGHT, RIGHT) for name in ("gone-1", "gone-2", "broken")]
    second = [
        pair("drifts", RIGHT, WRONG),
        pair("mute", {"v": 1, "w": 1}, {}),
        pair("broken", RIGHT, "{"),
        *(pair(f"stray-{n}", {}, {"x": 1}) for n in range(3)),
    ]
    nights = enumerate((first, second), start=1)
    once(lambda: [run([*fleet(4), *records], rules=RULES, day=day) for day, records in nights])


@pytest.mark.usefixtures("_one_of_each")
@pytest.mark.parametrize(
    ("flags", "count", "whole"),
    [
        ([], 7, 11),
        (["--severity=critical"], 6, 11),
        (["--max-absent=4"], 4, 8),
        (["--max-untargeted=3"], 4, 8),
        (["--max-absent=4", "--max-untargeted=3"], 1, 5),
    ],
)
def test_what_has_no_limit_of_its_own_does_not_conform(gate, flags, count, whole):
    flags = [*flags, "--max-rejects=1"]
    passing = gate(*flags, "--max-nonconforming", count)
    assert (passing.code, f"{count} of {whole} devices do not conform" in passing.out) == (0, True)
    least = -(-100 * count // whole)
    for limit, code in [(count - 1, 3), (f"{least}%", 0), (f"{least - 1}%", 3)]:
        assert gate(*flags, "--max-nonconforming", limit).code == code


@pytest.mark.usefixtures("_one_of_each")
def test_the_gate_keeps_drift_and_not_judged_apart(gate):
    assert gate("--max-untargeted=25%").out.splitlines() == [
        "2026-03-02 fails the gate",
        "  4 conforming (80% of the 5 judged), 1 drifting, 7 not judged"
        " (1 silent, 2 absent, 1 rejected, 3 untargeted)",
        "  FAILED --max-nonconforming 0: 4 of 8 devices do not conform (50.00%), 4 more than the 0"
        " allowed: 1 drifting and 3 not judged (1 silent, 2 absent)",
        "  FAILED --max-rejects 0: 1 of 10 records were rejected (10.00%), 1 more than the 0"
        " allowed",
        "  ok     --max-untargeted 25%: 3 of 12 devices had nothing to judge (25.00%)",
    ]
    assert "more than the 3 allowed: 1 silent, 2 absent, 1 rejected" in gate("--max-absent=3").out


def test_an_absent_device_fails_every_night_for_thirty_days(run, gate):
    run(fleet(3))
    for day, code in [(date(2026, 3, 2), 3), (date(2026, 3, 31), 3), (date(2026, 4, 1), 0)]:
        run(fleet(2), run_date=day)
        assert [gate().code, gate("--max-absent=0").code] == [code, code]


def test_a_backfill_changes_the_counts_of_later_dates(run, gate):
    run(fleet(1), day=2)
    run(fleet(3), day=1)
    assert (query(COUNTS), gate().code) == ([(1, 0, 2), (3, 0, 0)], 3)


def test_a_gate_on_critical_drift_needs_critical_fields_on_that_date(run, gate):
    by_site = {"overrides": [{"when": {"site": "Oslo"}, "critical_fields": ["/v"]}]}
    records = [pair("a", RIGHT, WRONG, site="Lyon")]
    run(records, rules=by_site, labels={"site": "/site"})
    assert gate("--severity=critical").code == 0
    run(records, rules={"minor_fields": ["/v"]}, day=2)
    refused = gate("--severity=critical")
    assert (refused.code, "have no critical_fields" in refused.err) == (2, True)
    assert gate("--severity=major").code == 0


def test_rows_of_devices_that_are_not_judged_are_no_drift(cli):
    records = [
        pair("drifts", {"v": 1, "w": 1}, {"v": 3, "w": 1}),
        *(pair(f"mute-{n}", {"w": 1, "x": 1}, "{ }") for n in range(3)),
        pair("stray", {}, {"v": 9, "y": 1}),
    ]
    arguments = "run", write_lines("f.jsonl", records), "--out", "report", "--json"
    assert cli(*arguments, "--dry-run").json["revealed"] == {"/v": 1}
    assert cli(*arguments).json["worst_paths"] == [{"path": "/v", "deviations": 1}]
    assert query("SELECT count(*) FROM leaves WHERE deviates") == [(9,)]
    assert query("SELECT doc_id, path FROM deviations") == [("drifts", "/v")]
    assert query("SELECT path, documents, deviations, worst_delta FROM path_summary") == [
        ("/v", 1, 1, 2),
        ("/w", 1, 0, None),
    ]
    ignoring = write("rules.yaml", "ignore_fields: [/x, /y]")
    assert cli(*arguments, "--dry-run", "--rules", ignoring).json["hidden"] == {}


def test_an_empty_report_repairs_nothing(run):
    for day, state in enumerate([{"v": 1, "debug": 1}, {"v": None, "debug": None}], start=1):
        schema = {"v": pl.Int8, "debug": pl.Int8}
        rows = {"doc_id": ["a"], "target": [RIGHT], "observed": [state]}
        run(inputs=pl.DataFrame(rows, schema_overrides={"observed": pl.Struct(schema)}), day=day)
    assert query("SELECT path, change FROM drift_changes WHERE run_date = '2026-03-02'") == [
        ("/debug", "unknown")
    ]


@pytest.mark.parametrize(
    ("target", "observed", "rules", "why"),
    [
        ("{}", '{"v": 1}', "allow_unexpected: true", "the target has no leaf left to judge"),
        ('{"v": 1}', '{"v": 1}', "ignore_fields: [/v]", "the target has no leaf left to judge"),
        ('{"v": []}', "{}", "empty_equals_absent: [/v]", "the observed document is empty"),
        ("{}", "{}", "expect: [{field: /t, present: false}]", "the observed document is empty"),
    ],
)
def test_one_pair_with_nothing_to_judge_does_not_conform(cli, target, observed, rules, why):
    files = write("t.json", target), write("o.json", observed), "--rules", write("r.yaml", rules)
    outcome = cli("diff", *files, "--json")
    assert (outcome.code, outcome.json["conforms"]) == (3, False)
    assert outcome.json["not_judged"].startswith(why)
    assert f"Not judged: {why}" in cli("diff", *files).out
    frame = pl.DataFrame({"doc_id": ["a"], "target": [target], "observed": [observed]})
    ((conforms, presence),) = (
        pipeline.compare(frame, "r.yaml").documents["conforms", "presence"].rows()
    )
    assert (conforms, presence) == (False, "silent" if observed == "{}" else "untargeted")


@pytest.mark.parametrize("way", ["no record", "a target alone", "an empty report"])
def test_a_device_that_the_inventory_drops_has_left(run, gate, way):
    def night(day, listed, states):
        named = "ab" if way != "no record" else states
        states = states | ({} if "b" in states or way != "an empty report" else {"b": {}})
        return run(
            target=write_lines("t.jsonl", ({"doc_id": one} | RIGHT for one in named)),
            observed=write_lines("o.jsonl", ({"doc_id": one} | states[one] for one in states)),
            inventory=write("list.csv", "\n".join(["id", *listed])),
            day=day,
        )

    night(1, "ab", {"a": RIGHT, "b": WRONG})
    night(2, "ab", {"a": RIGHT})
    assert (gate().code, query("SELECT doc_id FROM open_drift")) == (3, [("b",)])
    night(3, "a", {"a": RIGHT})
    assert [gate().code, gate("--max-absent=0").code] == [0, 0]
    assert query("FROM open_drift") == query("FROM drift_changes WHERE change = 'fixed'") == []
    ((state, title),) = query("SELECT state, title FROM problems WHERE run_date = '2026-03-03'")
    assert (state, "repaired" in title) == ("closed", False)
    assert query("SELECT doc_id, day(opened), day(closed) FROM episodes") == [("b", 1, 3)]
    run([pair("a", RIGHT, RIGHT)], day=4)
    assert gate().code == 0
    night(5, "a", {"a": RIGHT, "b": WRONG})
    assert gate().code == 3
    assert query("SELECT doc_id, day(since), cause FROM open_drift") == [("b", 5, None)]


def test_a_date_whose_records_have_no_ids_stands_alone(cli, run):
    def without_ids(*states):
        return [{"target": RIGHT, "observed": state} for state in states]

    nights = [fleet(2, observed=2), without_ids(WRONG, RIGHT), without_ids(RIGHT, WRONG), fleet(1)]
    for day, records in enumerate(nights, start=1):
        run(records, day=day)
    changes = (
        "SELECT day(run_date), doc_id, change FROM drift_changes WHERE run_date > '2026-03-01'"
    )
    previous = "SELECT day(run_date), day(previous_run_date) FROM previous_runs"
    expected = {
        changes: [
            (2, "fleet.jsonl:1", "new"),
            (3, "fleet.jsonl:2", "new"),
            (4, "d0", "fixed"),
            (4, "d1", "unknown"),
        ],
        previous: [(1, None), (2, None), (3, None), (4, 1)],
        "SELECT doc_id, day(closed) FROM episodes": [("d0", 4), ("d1", None)],
        COUNTS: [(0, 2, 0), (1, 0, 1), (1, 1, 0), (1, 1, 0)],
    }
    with duckdb.connect() as stock:
        stock.execute(cli("views", "report").out)
        for sql, rows in expected.items():
            assert query(sql) == stock.sql(f"{sql} ORDER BY ALL").fetchall() == rows
    summary = cli("summary", "report", "--run-date", "2026-03-03").out
    assert "have no ids, so this date is compared with no other" in summary


def test_prune_keeps_the_history_behind_a_date_that_stands_alone(cli, run):
    run(fleet(1, observed=2))
    run([{"target": RIGHT, "observed": RIGHT}], day=2)
    assert "removed: 2026-03-01" in cli("prune", "report", "--keep-days", 0).err
    run(fleet(1, observed=2), run_date=today())
    assert query("SELECT doc_id, since FROM open_drift") == [("d0", date(2026, 3, 1))]
