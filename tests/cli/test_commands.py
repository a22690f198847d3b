"""`run`, `diff` and `query` as a person or a script sees them."""

import csv
import io
import json
import os
import pty
import subprocess
import sys

import pytest

from pipeline import __version__
from tests.support import SAMPLES, fleet, pair, start, write, write_lines

HOSTILE = "=1+1\x1b[2J\u202e[bold]\n"


def test_run_speaks_on_stderr_and_prints_json_on_request(cli):
    outcome = cli(
        "run", write_lines("f.jsonl", [*fleet(3, observed=2), "{"]), "--out", "report", "--json"
    )
    summary = outcome.json
    assert (outcome.code, outcome.out.count("\n")) == (0, 1)
    assert (summary["documents"], summary["nonconforming"], summary["rejects"]) == (3, 3, 1)
    assert summary["worst_paths"] == [{"path": "/v0", "deviations": 3}]
    assert "worst paths  /v0 (3)" in outcome.err
    assert "\x1b" not in outcome.err


def test_a_terminal_gets_a_progress_bar():
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    process = start(
        "run", SAMPLES / "fleet.jsonl", "--out", "report", stderr=terminal, env=environment
    )
    shown = b""
    while b"worst paths" not in shown:
        shown += os.read(screen, 4096)
    process.communicate()
    for descriptor in (screen, terminal):
        os.close(descriptor)
    assert "━" in shown.decode(errors="replace")


def test_help_loads_no_engine():
    command = [sys.executable, "-X", "importtime", "-m", "pipeline", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "typer" in imports
    assert not [name for name in ("polars", "duckdb", "pyarrow", "numpy") if name in imports]


def test_version(cli):
    assert cli("--version").out == f"twindiff {__version__}\n"


def test_diff_of_two_documents(cli):
    files = (
        write("t.json", '\ufeff{"a": [1, 2], "m": "x"}'),
        write("o.json", '{"a": [1, 2.5], "m": "x"}'),
    )
    assert cli("diff", *files).code == 3
    rules = write("r.yaml", "overrides: [{when: {m: x}, default_tolerance_ratio: 0.2}]")
    outcome = cli("diff", *files, "--rules", rules, "--label", "m=/m", "--json")
    assert (outcome.code, outcome.json["counts"]["in_tolerance"]) == (0, 3)
    assert outcome.json["leaves"][1] == {
        "doc_id": "o.json:1",
        "path": "/a/1",
        "status": "in_tolerance",
        "deviates": False,
        "target_type": "number",
        "observed_type": "number",
        "target_value": "2",
        "observed_value": "2.5",
        "delta": 0.5,
        "allowed": 0.5,
        "unit": None,
        "rule": None,
        "expected": None,
        "severity": None,
        "waiver": None,
        "waiver_place": None,
        "target_source": None,
    }


@pytest.mark.parametrize(
    ("request_", "code", "message"),
    [
        (pair(1, {}, {}, tolerance=[]), 2, "tolerance (did you mean tolerances?)"),
        (pair(1, {}, {}, max_fields=0), 2, "invalid_rules: max_fields"),
        (pair(1, {"a": 1}, {"a": 1}, max_fields=1), 2, "too_many_fields"),
        (pair(1, json.loads('{"a":' * 70 + "1" + "}" * 70), {}), 2, "nested deeper than 64"),
        ({"target": {}}, 2, "no observed"),
        ([], 2, "not a JSON object"),
        (None, 1, "cannot read r.json"),
    ],
)
def test_diff_refuses_a_bad_request(cli, request_, code, message):
    if request_ is not None:
        write("r.json", json.dumps(request_))
    outcome = cli("diff", "r.json")
    assert (outcome.code, message in outcome.err, outcome.out) == (code, True, ""), outcome.err


@pytest.fixture
def report(run):
    run([pair(HOSTILE, {HOSTILE: -5}, {HOSTILE: HOSTILE})])
    return "report"


def test_query_formats(cli, report):
    query = "SELECT doc_id, target_value, -1.5 n, run_date, NULL n, 'nan'::DOUBLE x FROM leaves"
    assert cli("query", report, query, "--format", "json").json == [
        {
            "doc_id": HOSTILE,
            "target_value": "-5",
            "n": -1.5,
            "run_date": "2026-03-01",
            "n_1": None,
            "x": None,
        }
    ]
    rows = list(csv.reader(io.StringIO(cli("query", report, query, "--format", "csv").out)))
    assert rows[1] == [f"'{HOSTILE}", "-5", "-1.5", "2026-03-01", "", "nan"]
    assert cli("query", report, "FROM rejects", "--format", "json").json == []


def test_text_from_devices_stays_text_in_a_terminal(cli, report):
    shown = [
        cli("query", report, "FROM leaves").out,
        cli("diff", "fleet.jsonl").out,
        cli("run", "fleet.jsonl", "--out", "again").err,
        cli("query", report, "SELECT observed_value::INT FROM leaves").err,
    ]
    for text in shown:
        assert r"=1+1\x1b[2J\u202e[bold]" in text
        assert "\x1b" not in text


def test_query_lists_the_views_and_reads_files(cli, report):
    assert "near_limit        One row is a leaf in tolerance" in cli("query", report).out
    script = write("q.sql", "\ufeffCREATE TABLE t AS FROM runs;\r\nSELECT documents FROM t; -- end")
    assert cli("query", report, "--file", script, "--format", "json").json == [{"documents": 1}]


def test_query_streams_and_stops_when_its_reader_does(report):
    with start("query", report, "FROM range(100000000000)", "--format", "csv") as process:
        assert [process.stdout.readline() for _ in range(2)] == ["range\n", "0\n"]
        process.stdout.close()
        assert process.stderr.read() == ""


def test_a_dates_folder_is_not_taken_for_the_report(cli, report):
    folder = f"{report}/run_date=2026-03-01"
    for outcome in (cli("query", folder, "SELECT 1"), cli("run", "fleet.jsonl", "--out", folder)):
        assert (outcome.code, "give the folder above it" in outcome.err) == (2, True)


def test_query_mistakes(cli, report):
    outcome = cli("query", report, "SELECT pth FROM leaves")
    assert (outcome.code, 'Referenced column "pth" not found' in outcome.err) == (2, True)
    assert cli("query", "nowhere", "SELECT 1")[::2] == (2, "error: there is no report at nowhere\n")


def test_a_run_of_an_earlier_date_says_how_to_read_it(cli, run):
    run([pair("a", {"v": 1}, {"v": 2})], day=2)
    said = cli("run", "fleet.jsonl", "--out", "report", "--run-date", "2026-03-01").err
    assert "The report has a later date, 2026-03-02" in said
    assert "twindiff suggest report --run-date 2026-03-01" in said
