"""Worked examples. A record is kept as text, so that its numbers stay as written."""

import json

import pytest

from tests import reference
from tests.support import ROOT, write

CASES = [json.loads(line) for line in (ROOT / "tests/cases.jsonl").read_text("utf-8").splitlines()]
EXPECTED = {json.loads(case["record"])["doc_id"]: case["expected"] for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=EXPECTED)
def test_diff(cli, case):
    outcome = cli("diff", write("request.json", case["record"]), "--json")
    assert {leaf["path"]: leaf["status"] for leaf in outcome.json["leaves"]} == case["expected"]
    conforms = set(case["expected"].values()) == {"in_tolerance"}
    assert (outcome.json["conforms"], outcome.code) == (conforms, 0 if conforms else 3)


def test_all_in_one_run(run):
    report = run([case["record"] for case in CASES])
    rows = [(doc_id, *row) for doc_id, expected in EXPECTED.items() for row in expected.items()]
    assert report.statuses() == sorted(rows)
    assert report.counts["documents"] == len(CASES)


def test_the_reference_comparer():
    for case in CASES:
        rows = reference.compare(reference.parse(case["record"]))
        assert {path: row["status"] for path, row in rows.items()} == case["expected"]


POLICIES = [
    json.loads(line)
    for name in ("policy", "spellings")
    for line in (ROOT / f"tests/{name}.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("case", POLICIES, ids=lambda case: json.loads(case["record"])["doc_id"])
def test_policy(cli, run, case):
    rules = write("rules.json", json.dumps(case["rules"]))
    request = write("request.json", case["record"])
    outcome = cli("diff", request, "--rules", rules, "--run-date", "2026-03-01", "--json")
    assert outcome.code == (3 if case["deviates"] else 0)
    for leaves in (outcome.json["leaves"], run([case["record"]], rules=rules).leaves()):
        assert {leaf["path"]: leaf["status"] for leaf in leaves} == case["expected"]
        assert sorted(leaf["path"] for leaf in leaves if leaf["deviates"]) == case["deviates"]
    rules = reference.parse(json.dumps(case["rules"]))
    rows = reference.compare(reference.parse(case["record"]), rules)
    reference.assert_agrees(leaves, {leaves[0]["doc_id"]: rows})
