"""`check`, and the metrics that monitoring reads."""

from datetime import timedelta
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pipeline.report.format import today
from pipeline.support.storage import redact
from tests.support import fleet, pair, write_lines

LENIENT = {"--max-nonconforming": "100%", "--max-rejects": "100%"}


@pytest.mark.parametrize(
    ("flag", "passing", "failing", "message"),
    [
        (
            "--max-nonconforming",
            "6",
            "5",
            "6 of 12 devices do not conform (50.00%), 1 more than the 5 allowed:"
            " 1 drifting and 5 not judged (1 silent, 4 absent)",
        ),
        ("--max-nonconforming", "50%", "49.9%", "1 more than the 5 allowed"),
        (
            "--max-rejects",
            "2",
            "0",
            "2 of 10 records were rejected (20.00%), 2 more than the 0 allowed",
        ),
        ("--max-rejects", "20%", "19%", "1 more than the 1 allowed"),
        ("--min-documents", "7", "10", "7 documents beside 1 silent, 3 too few"),
        ("--max-absent", "5", "4", "5 of 12 devices were missed (41.67%), 1 more"),
        ("--max-absent", "42%", "41%", "1 more than the 4 allowed: 1 silent, 4 absent"),
    ],
)
def test_each_limit(cli, once, run, flag, passing, failing, message):
    tonight = [*fleet(6), pair("x", {"v": 1}, {"v": 2}), pair("y", {"v": 1}, {}), "{", "{"]
    yesterday = today() - timedelta(days=1)
    once(lambda: [run(fleet(10), run_date=yesterday), run(tonight, run_date=today())])

    def check(limit):
        return cli(
            "check", "report", *(word for one in (LENIENT | {flag: limit}).items() for word in one)
        )

    assert check(passing).code == 0
    failed = check(failing)
    (line,) = [line for line in failed.out.splitlines() if "FAILED" in line]
    assert (failed.code, f"{flag} {failing}: " in line, message in line) == (3, True, True), line


def test_both_limits_default_to_nothing(cli, run):
    for records, code in [(fleet(1), 0), (fleet(1, observed=2), 3), ([*fleet(1), "{"], 3)]:
        run(records, run_date=today())
        assert cli("check", "report", "--max-absent", "0").code == code


def test_a_night_with_no_run_does_not_pass_on_the_night_before(cli, run):
    run(fleet(1))
    outcome = cli("check", "report")
    assert (outcome.code, f"no run for {today()}" in outcome.err) == (2, True)
    assert cli("check", "report", "--run-date", "latest").code == 0
    assert cli("check", "report", "--run-date", "latest", "--max-rejects", "0,5%").code == 2


def gauges():
    families = text_string_to_metric_families(Path("twindiff.prom").read_text())
    samples = (sample for family in families for sample in family.samples)
    return {(s.name.removeprefix("twindiff_"), *s.labels.values()): s.value for s in samples}


def test_a_failed_run_does_not_erase_the_last_success(cli):
    arguments = ("--out", "report", "--metrics", "twindiff.prom")
    assert cli("run", "late.jsonl", *arguments).code == 1
    assert gauges()["last_run_success",] == 0
    assert ("last_success_timestamp_seconds",) not in gauges()

    assert cli("run", write_lines("f.jsonl", fleet(3, observed=2)), *arguments).code == 0
    good = gauges()
    assert (good["last_run_success",], good["documents",], good["leaves", "out_of_tolerance"]) == (
        1,
        3,
        3,
    )

    assert cli("run", "f.jsonl", "--rules", "none.json", *arguments).code == 2
    changed = {name for (name, *rest), value in gauges().items() if value != good[name, *rest]}
    assert changed == {
        "last_run_success",
        "last_run_timestamp_seconds",
        "last_run_duration_seconds",
    }


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:se/cr@t@host.example/f.jsonl", "sftp://host.example/f.jsonl"),
        ("https://token@host.example/f?Signature=abc&x=1", "https://host.example/f"),
        ("abfss://fleet@account.example/f", "abfss://fleet@account.example/f"),
        ("abfss://me:secret@account.example/f", "abfss://account.example/f"),
        ("s3://bucket/night-?/a@b.jsonl", "s3://bucket/night-?/a@b.jsonl"),
    ],
)
def test_credentials_in_a_url_are_never_shown(url, shown):
    assert redact(f"cannot read {url} today") == f"cannot read {shown} today"
