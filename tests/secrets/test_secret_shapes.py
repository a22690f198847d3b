"""Secrets hold where a document, a device or a date is not as the rules expect."""

import json
import subprocess
import sys

import polars as pl
import pytest

import pipeline
from tests.secrets.test_secrets import assert_no_secret_in, everything_in
from tests.support import pair

KEYED = {"arrays": [{"field": "/vpn", "key": "id"}]}
UNORDERED = {"arrays": [{"field": "/vpn", "unordered": True}]}
LISTED = {"vpn": [{"id": "main", "key": "S3CR", "host": "open"}]}


@pytest.mark.parametrize(
    ("pattern", "rules", "document"),
    [
        ("/vpn/key", {}, LISTED),
        ("/vpn/key", KEYED, LISTED),
        ("^/vpn/key$", KEYED, LISTED),
        ("/vpn/main/key", {}, LISTED),
        ("/vpn/MAIN/key", KEYED | {"case_insensitive_fields": ["/vpn/*/id"]}, LISTED),
        ("/vpn/key", KEYED, {"vpn": [[{"key": "S3CR"}], {"key": "S3CR", "host": "open"}]}),
        ("/vpn/key", UNORDERED, {"vpn": ["key=S3CR"], "host": "open"}),
        ("**/vpn/*/key", {}, {"a": {"vpn": "S3CR", "host": "open"}}),
        ("/vpn/*/key", {}, {"vpn": {"a": '{"key": "S3CR"}', "b": "open"}}),
        ("**/key", {}, {"a": ' [{"k\\u0065y": "S3CR"}]', "b": '{"host": "open"}'}),
        ("**/key", {}, {"a": json.dumps({"b": json.dumps({"key": "S3CR"})}), "b": "open"}),
        ("**/key", {}, {"a": '{"b": {"key": "S3CR"}, "b": 1}', "b": "open key"}),
        ("**/key", {}, {"a": '{"b": {"key": "S3CR', "b": "[open"}),
        ("**/key", {}, {"a": "[" * 300 + '{"key": "S3CR"}' + "]" * 300, "b": "open"}),
        ("/VPN/Key", {}, LISTED),
        ("^/VPN/.*/Key", {}, LISTED),
        ("/straße/key", {}, {"STRASSE": {"key": "S3CR", "host": "open"}}),
        ("/vpn/*/key", {}, {"vpn": {"key": "S3CR", "host": "open"}}),
        ("/*/*/key", {}, {"key": "S3CR", "host": "open"}),
        ("/keys/*", {}, {"keys": "S3CR", "host": "open"}),
        ("**/key", {}, {"a": '{"KEY": "S3CR"}', "b": "open"}),
        ("**/key", UNORDERED, {"vpn": ['{"key": "S3CR"}', "open"]}),
    ],
)
def test_a_secret_in_another_shape_is_hidden_and_its_neighbour_is_not(pattern, rules, document):
    frame = pl.DataFrame([pair("d", "{}", json.dumps(document))])
    leaves = pipeline.compare_pairs(frame, rules | {"secret_fields": [pattern]})
    assert_no_secret_in(leaves.write_json())
    assert leaves["observed_value"].str.contains("open").any()


@pytest.mark.parametrize("labels", [{}, {"model": "AP"}, {"site": "Bergen"}, {"model": "X"}])
def test_an_overrides_secrets_hold_for_the_whole_fleet(run, labels):
    override = {"when": {"model": "AP", "site": "Oslo"}, "secret_fields": ["/vpn/main"], **KEYED}
    report = run(
        [pair("d", LISTED, {}, **labels), pair("other", {"v": 1}, {}, model="X", site="Bergen")],
        rules={"overrides": [override | {"allow_unexpected": True}]},
        labels={"model": "/model", "site": "/site"},
    )
    assert report.rows("leaves", "target_value", "path = '/vpn/0/key'") == [("***",)]


def test_conditions_labels_and_rejects_of_another_shape(run):
    text = '{"key": "S3CR"}'
    rules = {
        "secret_fields": ["/vpn/key", "/note/key"],
        "expect": [{"field": "/vpn", "one_of": ["key=S3CR"]}, {"field": "/*", "one_of": [text]}],
        "waivers": [{"when": {"unseen": "S3CR"}, "until": "2027-01-01", "reason": "why"}],
    }
    rules["secret_fields"].append("**/key")
    labels = {"vpn": "/observed/vpn", "unseen": "/target/key", "all": "/observed"}
    records = [
        pair("d", {}, {"vpn": "key=S3CR", "other": 1}),
        pair("cut", {}, '{"elsewhere": "S3CR'),
        pair("lost", None, {"vpn": "key=S3CR"}),
    ]
    report = run(records, rules=rules, labels=labels)
    assert report.rows("rejects", "labels.all") == [("***",), ("***",)]
    assert_no_secret_in(everything_in("report"))


@pytest.mark.parametrize(
    ("then", "own", "now", "document"),
    [
        ({}, {}, KEYED | {"secret_fields": ["/vpn/main"]}, LISTED),
        ({"secret_fields": ["/vpn/main"]}, {}, KEYED | {"secret_fields": ["/vpn/main"]}, LISTED),
        (KEYED, {}, {"secret_fields": ["/vpn/key"]}, LISTED),
        ({}, KEYED, {"secret_fields": ["**/id"]}, {"vpn": [{"id": "S3CR", "host": "a"}]}),
        (UNORDERED, {}, {"secret_fields": ["/vpn/key"]}, {"vpn": ["key=S3CR"]}),
        ({}, {}, {"secret_fields": ["/vpn/key"]}, {"vpn": "key=S3CR"}),
        ({}, {}, {"secret_fields": ["**/key"]}, {"a": '{"key": "S3CR"}'}),
    ],
)
@pytest.mark.sample(2)
def test_an_older_date_of_another_shape_is_masked(cli, run, then, own, now, document):
    run([pair("d", document, {}, **own)], rules=then)
    run([pair("other", {"v": 1}, {"v": 1})], rules=now, day=2)
    cli("html", "report", "--run-date", "2026-03-01", "--out", "page.html")
    shown = [
        cli("show", "report", "d", "--json"),
        cli("summary", "report", "--run-date", "2026-03-01", "--format", "json"),
        cli("query", "report", "FROM open_drift"),
        cli("query", "report", "FROM leaves UNION ALL BY NAME FROM paths"),
        cli("scrub", "report"),
    ]
    assert [outcome.code for outcome in shown] == [0] * 5
    assert_no_secret_in(everything_in("page.html", "report") + "".join(one.out for one in shown))


def test_a_crash_does_not_quote_the_library():
    program = "import pipeline.cli as cli; cli.app = lambda **_: int('s3' + 'cr'); cli.main()"
    crash = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert crash.returncode == 1
    assert crash.stderr.startswith("error: ValueError in <string>, line 1; set TWINDIFF_DEBUG=1")
    assert_no_secret_in(crash.stderr)
