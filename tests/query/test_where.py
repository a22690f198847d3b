"""A gate passes no device that nobody judged, with `--where` or without."""

import json
from datetime import date

import pytest

from tests.support import pair, unpacked, write, write_lines

LABELS = {"site": "/site"}


def device(doc_id, site=None, observed=1):
    return pair(doc_id, {"v": 1}, {"v": observed}, **({"site": site} if site else {}))


def bad(doc_id, site=None):
    return device(doc_id, site) | {"observed": None}


@pytest.fixture
def gate(cli):
    def check(*flags):
        return cli("check", "report", "--run-date", "latest", *flags).code

    return check


def test_rejects_have_the_labels_that_are_known(run):
    too_wide = device("wide", "Oslo") | {"max_fields": 1}
    records = [device("a"), bad("read", "Oslo"), bad("listed", "Oslo"), bad("none"), too_wide, "{"]
    inventory = write("list.csv", "id,site\na,Oslo\nlisted,Bergen")
    assert run(records, labels=LABELS, inventory=inventory).rows("rejects", "record, labels") == [
        (2, {"site": "Oslo"}),
        (3, {"site": "Bergen"}),
        (4, None),
        (5, {"site": "Oslo"}),
        (6, None),
    ]


@pytest.mark.parametrize(
    ("reject", "codes"),
    [
        (bad("new", "Oslo"), (3, 0)),
        (bad("known"), (3, 0)),
        (bad("known", "Bergen"), (0, 3)),
        (bad("new"), (3, 3)),
        ("{", (3, 3)),
        (bad(1.5, "Oslo"), (3, 0)),
    ],
)
def test_a_reject_counts_for_every_value_that_it_may_have(run, gate, reject, codes):
    good = [device("o", "Oslo"), device("b", "Bergen")]
    run([*good, device("known", "Oslo")], labels=LABELS)
    run([*good, reject], labels=LABELS, day=2)
    assert (gate("--where", "site=Oslo"), gate("--where", "site=Bergen")) == codes
    assert gate("--where", "site=Olso") == 2


def test_a_device_that_loses_its_label_stays_where_it_was(run, gate):
    run([device("o", "Oslo"), device("x", "Oslo")], labels=LABELS)
    for day in (2, 3):
        run([device("o", "Oslo"), device("x", observed=2)], labels=LABELS, day=day)
        assert gate("--where", "site=Oslo") == 3


@pytest.mark.parametrize("observed", [[], [{"doc_id": "o", "site": "Oslo", "w": 1}]])
def test_a_gate_that_covers_no_compared_document_fails(cli, run, gate, observed):
    bergen = {"doc_id": "b", "site": "Bergen"}
    targets = [bergen] if observed else [bergen, {"doc_id": "o", "site": "Oslo"}]
    feeds = {"target": write_lines("t.jsonl", targets)}
    run(**feeds, observed=write_lines("o.jsonl", [bergen, *observed]), labels=LABELS)
    lenient = "--max-nonconforming", "100%"
    outcome = cli("check", "report", "--run-date", "latest", *lenient, "--where", "site=Oslo")
    assert outcome.code == 3
    assert "no device was judged" in outcome.out
    assert gate(*lenient) == 0


def test_untargeted_devices_have_a_limit_of_their_own(run, gate):
    run([device("a"), *(pair(name, {}, {}) for name in "xyz")])
    limits = [[], *(["--max-untargeted", limit] for limit in ("3", "2", "75%", "74%"))]
    assert [gate(*limit) for limit in limits] == [3, 0, 3, 0, 3]


def test_a_device_of_the_previous_run_is_absent_however_long_ago_that_was(cli, run, gate):
    run([device("a", "Oslo"), device("b", "Oslo")], labels=LABELS, run_date=date(2025, 3, 1))
    run([device("a", "Oslo")], labels=LABELS)
    for where in ([], ["--where", "site=Oslo"]):
        assert [gate(*where, "--max-absent", limit) for limit in ("49%", "50%")] == [3, 0]
    assert ": 1 long absent" in cli("check", "report", "--run-date=latest", "--max-absent=0").out


def test_a_share_of_the_records_is_the_same_for_a_where_that_matches_all(run, gate):
    good = [{"doc_id": name, "site": "Oslo"} for name in "ab"]
    feeds = {
        "target": write_lines("t.jsonl", good),
        "observed": write_lines("o.jsonl", [*good, "{"]),
    }
    run(**feeds, labels=LABELS)
    for where in ([], ["--where", "site=Oslo"]):
        assert [gate(*where, "--max-rejects", limit) for limit in ("19%", "20%")] == [3, 0]


def test_what_where_shows_names_nothing_of_other_devices(cli, run):
    waiver = {"ids": ["OTHER-1"], "until": "2026-03-02", "reason": "OTHER seals"}
    records = [device("o", "Oslo", 2), device("OTHER-1", "OTHER", 2), bad("OTHER-2", "OTHER")]
    inventory = write("list.csv", "id,hall\no,1")
    report = run(records, labels=LABELS, inventory=inventory, rules={"waivers": [waiver]})
    assert "OTHER-1" in " ".join(report.warnings)
    cli("html", "report", "--where", "site=Oslo", "--out", "page.html")
    summary = cli("summary", "report", "--where", "site=Oslo", "--format", "json").json
    assert "OTHER" not in unpacked("page.html") + json.dumps(summary)
    assert "about the whole fleet" in summary["warnings"][0]


def test_a_reject_of_no_known_site_counts_but_is_only_a_number(cli, run, gate):
    run([device("o", "Oslo"), device("OTHER-1", observed=2)], labels=LABELS)
    run([device("o", "Oslo"), bad("OTHER-1"), "{"], labels=LABELS, day=2)
    where = "--where", "site=Oslo"
    assert [gate(*where, "--max-rejects", limit) for limit in "12"] == [3, 0]
    summary = cli("summary", "report", *where).out
    assert "0 not judged" in summary
    assert "Rejected: 0 records, and 2 that may be of any device." in summary
    cli("html", "report", *where, "--out", "page.html")
    shown = summary + cli("problems", "report", *where).out + unpacked("page.html")
    assert [word for word in ("OTHER", "fleet.jsonl") if word in shown] == []
