"""Targets from what most devices have on one night."""

import pytest

from pipeline.targets.peers import majority
from tests.secrets.test_secrets import everything_in
from tests.support import write, write_lines

AGREED = "path, agreed, target_value, agreeing, distinct_values"


def devices(states, model="A", **more):
    return [
        {"doc_id": f"{model or 'x'}{number}", "model": model, "state": state, **more}
        for number, state in enumerate(states)
    ]


def having(values, **more):
    """A device for each character: its value at /v, or a dash for none."""
    return devices(({"up": True} | ({} if v == "-" else {"v": v}) for v in values), **more)


def deviations(report):
    return report.rows("leaves", "doc_id, path, status, target_value", "deviates")


def test_each_kind_of_agreement(night):
    states = [
        {"bios": "2.19", "volts": volts, "serial": f"S{n}", "disks": [1], "note": n % 2 or {"a": 1}}
        for n, volts in enumerate([229, 230, 230.5, 231, 250])
    ]
    states[0] |= {"bios": "2.4", "debug": True}
    states[1] |= {"disks": "none"}
    del states[2]["serial"]
    report = night(devices(states), rules={"tolerances": [{"field": "/volts", "tolerance_abs": 2}]})
    assert report.rows("peer_paths", AGREED) == [
        ("/bios", "value", "2.19", 4, 2),
        ("/debug", "absent", None, 4, 1),
        ("/disks", "container", None, 4, 1),
        ("/disks/0", "value", "1", 4, 1),
        ("/note", "nothing", None, None, 1),
        ("/note/a", "nothing", None, None, 1),
        ("/serial", "present", None, 4, 4),
        ("/volts", "value", "230.5", 4, 5),
    ]
    assert deviations(report) == [
        ("A0", "/bios", "out_of_tolerance", "2.19"),
        ("A0", "/debug", "unexpected_in_observed", None),
        ("A1", "/disks", "type_mismatch", None),
        ("A1", "/disks/0", "missing_in_observed", "1"),
        ("A2", "/serial", "missing_in_observed", None),
        ("A4", "/volts", "out_of_tolerance", "230.5"),
    ]
    assert report.rows("leaves", "doc_id", "path IN ('/serial', '/note', '/note/a')") == [("A2",)]
    assert report.manifest["peers"] == {"by": ["model"], "agreement": 0.8}


@pytest.mark.parametrize(
    ("agreement", "agreed"),
    [(None, "present"), ("70%", "value"), (0.7, "value"), ("70.01", "present"), (100, "present")],
)
def test_most_is_the_share_or_more(night, agreement, agreed):
    report = night(having("aaaaaaabbb"), agreement=agreement)
    assert report.rows("peer_paths", "agreed", "path = '/v'") == [(agreed,)]


def test_the_median_is_exact_where_doubles_tie(night):
    digits = (f'"v": 1.0000000000000000000{n}' for n in (5, 1, 6, 3, 2, 4))
    records = [f'{{"doc_id": {n}, "model": "A", "state": {{{v}}}}}' for n, v in enumerate(digits)]
    report = night(records, rules={"tolerances": [{"field": "/v", "tolerance_abs": 2e-20}]})
    assert report.rows("peer_paths", AGREED) == [("/v", "value", "1.00000000000000000003", 5, 6)]
    assert [doc_id for doc_id, *_ in deviations(report)] == ["2"]


def test_a_device_with_nothing_to_be_held_to_is_untargeted_and_passes_no_gate(cli, night):
    records = having("aaaaa") + having("aaaa", model="B") + having("a", model=None)
    records += having("a", model="C") + devices(({"v": n} for n in range(6)), model="D")
    report = night(records, rules={"allow_unexpected": True})
    assert report.counts["untargeted"] == 12
    assert report.warnings[-4:] == [
        "there are no peers for 1 device with no label model",
        "there are no peers for 1 device, as no other reported",
        "a group of under 5 is judged from its second date on, so this one leaves 4 devices"
        " untargeted",
        "the peers of 6 devices agree on no value; twindiff init FILE prints a job that fits a"
        " file",
    ]
    assert cli("check", "report", "--run-date=latest", "--max-untargeted=11").code == 3


@pytest.mark.parametrize("agreement", ["80%", "100%"])
def test_a_stub_has_no_vote_and_is_compared(night, agreement):
    facts = dict.fromkeys("abcde", 1)
    report = night(devices([facts] * 6 + [{"a": 1, "unreachable": True}] * 4), agreement=agreement)
    assert report.rows("peer_paths", "DISTINCT agreed, devices") == [("value", 6)]
    assert report.rows("leaves", "path, count(*)", "deviates GROUP BY path") == [
        (path, 4) for path in ("/b", "/c", "/d", "/e", "/unreachable")
    ]


def test_peers_agree_on_no_order(cli):
    write_lines("export.jsonl", having("aaaaa"))
    write("rules.yaml", "arrays: [{field: /ports, key: name, ordered: true}]")
    outcome = cli("run", "--observed=export.jsonl", "--peers", "--rules=rules.yaml", "--out=report")
    assert outcome.code == 2
    assert "ordered: true at /ports needs a target array" in outcome.err


def test_only_the_latest_good_record_of_a_device_that_reported_votes(night):
    superseded = having("bbbbb", at=1)
    bad = [
        {"doc_id": "wide", "model": "A", "state": {f"k{n}": n for n in range(11)}},
        '{"doc_id": "huge", "model": "A", "state": {"v": "b", "n": 1e999}}',
        {"doc_id": "cut", "model": "A", "state": "{"},
    ]
    listed = "".join(f"{name},A\n" for name in ("A0", "A1", "silent"))
    report = night(
        [*superseded, *having("aaaab", at=2), *bad],
        latest_by="/at",
        inventory=write("fleet.csv", f"id,model\n{listed}"),
        rules={"max_fields": 10},
    )
    assert report.rows("peer_paths", "path, devices, agreeing") == [("/up", 5, 5), ("/v", 5, 4)]
    assert report.rows("rejects", "doc_id") == [("cut",), ("huge",), ("wide",)]
    assert deviations(report) == [("A4", "/v", "out_of_tolerance", "a")]
    assert report.counts["silent"] == 1


def test_a_presets_silent_device_is_no_peer(run):
    states = [{"reported": {"v": v}} for v in (1, 1, 1, 1, 2)] + [{"desired": {"v": 3}}] * 3
    shadows = ({"thingName": f"t{n}", "state": state} for n, state in enumerate(states))
    report = run(observed=write_lines("s.jsonl", shadows), preset="aws-shadow", peers=True)
    assert report.rows("peer_paths", "labels, devices") == [({}, 5)]
    assert deviations(report) == [("t4", "/v", "out_of_tolerance", "1")]
    assert report.counts["silent"] == 3


def test_a_group_votes_under_the_overrides_that_all_of_it_has(night):
    rules = {"overrides": [{"when": {"model": "A"}, "case_insensitive_strings": True}]}
    report = night(having("aaAAb") + having("aaAAb", model="B"), rules=rules)
    assert report.rows("peer_paths", "labels.model, agreed", "path = '/v'") == [
        ("A", "value"),
        ("B", "present"),
    ]
    assert [doc_id for doc_id, *_ in deviations(report)] == ["A4"]


def test_an_expectation_catches_what_the_majority_has_wrong(night):
    report = night(having("bbbba"), rules={"expect": [{"field": "/v", "one_of": ["a"]}]})
    assert [doc_id for doc_id, *_ in deviations(report)] == ["A0", "A1", "A2", "A3"]


def test_a_secret_of_one_device_is_secret_for_its_group(cli, night):
    records = devices({"psk": f"S3CR-{v}", "keys": [f"S3CR-{v}"]} for v in "aaaab")
    records[0]["role"] = "vault"
    secret = {"when": {"role": "vault"}, "secret_fields": ["/psk", "/keys"]}
    rules = {"arrays": [{"field": "/keys", "unordered": True}], "overrides": [secret]}
    report = night(records, rules=rules, labels={"model": "/model", "role": "/role"})
    assert report.rows("peer_paths", "path, agreed, target_value") == [
        ("/keys/~#1", "value", "***"),
        ("/keys/~#2", "absent", None),
        ("/psk", "value", "***"),
    ]
    assert report.rows("documents", "doc_id", "NOT conforms") == [("A4",)]
    shown = cli("show", "report", "A4").out
    assert "4 of its 5 peers share another" in shown
    cli("html", "report", "--out", "page.html")
    assert "S3CR" not in everything_in("report", "page.html") + shown


@pytest.mark.parametrize("for_all", [True, False])
def test_a_secret_label_makes_groups_and_is_not_shown(night, for_all):
    records = devices({"psk": f"S3CR-{n // 5}", "v": n // 5 + (n == 0)} for n in range(10))
    secret = {"secret_fields": ["/psk"]}
    report = night(
        records,
        rules=secret if for_all else {"overrides": [{"when": {"model": "A"}} | secret]},
        labels={"psk": "/state/psk", "model": "/model"},
        peers_by="psk",
    )
    assert deviations(report) == [("A0", "/v", "out_of_tolerance", "0")]
    assert "S3CR" not in everything_in("report")


def test_shards_and_shares_change_nothing(night, monkeypatch):
    records = [one for model in "ABCDEFG" for one in having("aaaaaaab-a", model=model)]
    whole = night(records, out="whole")
    monkeypatch.setattr(majority, "PARTITION_BYTES", 1000)
    files = [write_lines(f"parts/{n}.jsonl", records[n::3]) for n in range(3)]
    parts = night([], out="parts-out", workers=2, observed=files)
    assert parts.tables() == whole.tables()
    assert parts.rows("peer_paths") == whole.rows("peer_paths")


def test_the_commands_say_how_many_agree(cli, night):
    states = [{"bios": "2.19.1", "serial": n} for n in range(24)]
    states[0]["bios"], states[1]["debug"] = "2.4.0", 1
    del states[2]["serial"]
    night(devices(states), only_deviations=True)
    problems = cli("problems", "report", "--format=json").json
    assert sorted(problem["title"].partition(", since")[0] for problem in problems) == [
        'A0 has "2.4.0" at /bios (23 of its 24 peers have "2.19.1")',
        "A1 has 1 at /debug (23 of its 24 peers lack it)",
        "A2 lacks /serial (23 of its 24 peers have it)",
    ]
    assert "23 of its 24 peers have 2.19.1" in cli("show", "report", "A0").out
    for problem in problems:
        assert "23 of its 24 peers" in cli("problems", "report", problem["problem_id"]).out


def test_a_dry_run_shows_what_another_share_would_find(cli, night):
    night(having("aaaaaaabbb"))
    flags = "--observed=export.jsonl", "--observed-at=/state", "--peers", "--out=report"
    found = cli("run", *flags, "--agreement=70%", "--dry-run", "--json").json
    assert found["revealed"] == {"/v": 3}


def test_a_missing_secret_is_told_as_missing(cli, night):
    night(having("-aaaa"), rules={"secret_fields": ["/v"]})
    assert "4 of its 5 peers have it" in cli("summary", "report").out


def test_a_later_secret_is_masked_in_what_the_peers_agreed_on(cli, night):
    states = [{"door": "S3CR", "keys": ["S3CR-all", f"S3CR-{n}"], "v": 1} for n in range(5)]
    rules = {"arrays": [{"field": "/keys", "unordered": True}]}
    night(devices(states), rules=rules, only_deviations=True)
    night(devices(states), rules=rules | {"secret_fields": ["/door", "/keys"]}, day=2)
    for table in ("peer_paths", "paths", "leaves"):
        assert "S3CR" not in cli("query", "report", f"FROM {table}").out
    assert "2026-03-01: would mask" in cli("scrub", "report", "--dry-run").out
