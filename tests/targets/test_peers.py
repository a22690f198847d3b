"""Targets from what most devices have: one night of them, and then their history."""

from pathlib import Path

import pytest

from pipeline.targets.peers import majority
from tests.job.test_secrets import everything_in
from tests.support import query, write, write_lines

AGREED = "path, agreed, target_value, agreeing, distinct_values"
CHANGES = "SELECT doc_id, change, cause FROM drift_changes WHERE run_date = '2026-03-0{}'"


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


@pytest.fixture
def night(run):
    def run_peers(records, **settings):
        usual = {"observed_at": "/state", "labels": {"model": "/model"}, "peers_by": "model"}
        return run(**usual | {"observed": write_lines("export.jsonl", records)} | settings)

    return run_peers


@pytest.mark.without_history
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
@pytest.mark.without_history
def test_most_is_the_share_or_more(night, agreement, agreed):
    report = night(having("aaaaaaabbb"), agreement=agreement)
    assert report.rows("peer_paths", "agreed", "path = '/v'") == [(agreed,)]


@pytest.mark.without_history
def test_the_median_is_exact_where_doubles_tie(night):
    digits = (f'"v": 1.0000000000000000000{n}' for n in (5, 1, 6, 3, 2, 4))
    records = [f'{{"doc_id": {n}, "model": "A", "state": {{{v}}}}}' for n, v in enumerate(digits)]
    report = night(records, rules={"tolerances": [{"field": "/v", "tolerance_abs": 2e-20}]})
    assert report.rows("peer_paths", AGREED) == [("/v", "value", "1.00000000000000000003", 5, 6)]
    assert [doc_id for doc_id, *_ in deviations(report)] == ["2"]


def test_a_device_with_too_few_peers_is_untargeted_and_passes_no_gate(cli, night):
    records = having("aaaaa") + having("aaaa", model="B") + having("a", model=None)
    report = night(records, rules={"allow_unexpected": True})
    assert report.counts["untargeted"] == 5
    assert report.rows("peer_paths", "DISTINCT labels") == [({"model": "A"},)]
    assert report.warnings[-2:] == [
        "there are no peers for 1 device with no label model",
        "there are too few peers for 4 devices, as a group needs 5 that reported;"
        " a wider label would give larger groups",
    ]
    assert cli("check", "report", "--run-date=latest", "--max-untargeted=4").code == 3


@pytest.mark.without_history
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


@pytest.mark.without_history
def test_a_presets_silent_device_is_no_peer(run):
    states = [{"reported": {"v": v}} for v in (1, 1, 1, 1, 2)] + [{"desired": {"v": 3}}] * 3
    shadows = ({"thingName": f"t{n}", "state": state} for n, state in enumerate(states))
    report = run(observed=write_lines("s.jsonl", shadows), preset="aws-shadow", peers=True)
    assert report.rows("peer_paths", "labels, devices") == [({}, 5)]
    assert deviations(report) == [("t4", "/v", "out_of_tolerance", "1")]
    assert report.counts["silent"] == 3


@pytest.mark.without_history
def test_a_group_votes_under_the_overrides_that_all_of_it_has(night):
    rules = {"overrides": [{"when": {"model": "A"}, "case_insensitive_strings": True}]}
    report = night(having("aaAAb") + having("aaAAb", model="B"), rules=rules)
    assert report.rows("peer_paths", "labels.model, agreed", "path = '/v'") == [
        ("A", "value"),
        ("B", "present"),
    ]
    assert [doc_id for doc_id, *_ in deviations(report)] == ["A4"]


@pytest.mark.without_history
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
    monkeypatch.setattr(majority, "SHARE_BYTES", 1000)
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


@pytest.mark.without_history
def test_a_dry_run_shows_what_another_share_would_find(cli, night):
    night(having("aaaaaaabbb"))
    flags = "--observed=export.jsonl", "--observed-at=/state", "--peers", "--out=report"
    found = cli("run", *flags, "--agreement=70%", "--dry-run", "--json").json
    assert found["revealed"] == {"/v": 3}


@pytest.mark.parametrize("only_deviations", [False, True])
@pytest.mark.parametrize("spread", ["bbbaaaaaaa", "bbb---aaaa"], ids=["present", "nothing"])
@pytest.mark.sample(1)
def test_a_spreading_fault_is_never_fixed(cli, night, spread, only_deviations):
    for day, values in enumerate(["baaaaaaaaa", spread, spread], start=1):
        night(having(values), day=day, only_deviations=only_deviations)
    assert query(CHANGES.format(2)) == query(CHANGES.format(3)) == [("A0", "unknown", None)]
    held = "SELECT doc_id, since::VARCHAR, undecided FROM open_drift"
    assert query(held) == [("A0", "2026-03-01", True)]
    assert query("SELECT state, undecided FROM problems WHERE run_date = '2026-03-03'") == [
        ("ongoing", 1)
    ]
    assert "its peers no longer agree" in cli("show", "report", "A0").out
    on = [cli("summary", "report", f"--run-date=2026-03-0{day}").out for day in (2, 3)]
    assert "Peers no longer agree on 1 path, as when a fault spreads: /v." in on[0]
    assert "no longer agree on" not in on[1]
    assert "[major, 1 whose peers no longer agree]" in on[1]

    night(having("bbaaaaaaaa"), day=4, only_deviations=only_deviations)
    assert query(held) == [("A0", "2026-03-01", False), ("A1", "2026-03-04", False)]
    night(having(spread), day=5, only_deviations=only_deviations)
    night(having("aaaaaaaaaa"), day=6, only_deviations=only_deviations)
    assert [change for _, change, _ in query(CHANGES.format(6))] == ["fixed", "fixed"]


def test_a_strict_gate_does_not_pass_because_a_fault_has_spread(cli, night):
    night(having("baaaa") + having("aaaaa", model="B"))
    night(having("bbaaa") + having("aaaaa", model="B"), day=2)
    gate = "check", "report", "--run-date=latest"
    assert "only --max-untargeted counts them" in cli(*gate).err
    strict = cli(*gate, "--max-untargeted=0")
    assert strict.code == 3
    assert "1 of 10 devices had nothing to judge, or have open drift on which" in strict.out
    assert cli(*gate, "--max-untargeted=0", "--where=model=A").code == 3
    assert cli(*gate, "--max-untargeted=0", "--where=model=B").code == 0


def test_the_gate_warns_of_a_fault_that_came_to_many_at_once(cli, night):
    night(having("aaaaa") + having("aaaaa", model="B"))
    night(having("bbaaa") + having("aaaaa", model="B"), day=2)
    gate = "check", "report", "--run-date=latest"
    assert "peers no longer agree on 1 path" in cli(*gate).err
    assert cli(*gate, "--where=model=B").err == ""


def test_a_missing_secret_is_told_as_missing(cli, night):
    night(having("-aaaa"), rules={"secret_fields": ["/v"]})
    assert "4 of its 5 peers have it" in cli("summary", "report").out


@pytest.mark.without_history
def test_a_warning_says_when_no_value_was_compared(run):
    observed = write_lines("o.jsonl", ({"doc_id": n, "v": n} for n in range(5)))
    (warning,) = run(observed=observed, peers=True).warnings
    assert warning.startswith("peers agree on no value")


def test_a_majority_that_moved_gives_no_grace(cli, night):
    night(having("aaaaa"))
    night(having("bbbba"), day=2)
    outcome = cli("check", "report", "--run-date=latest", "--grace=3")
    assert outcome.code == 3
    assert "no device gets --grace" in outcome.err


def test_held_drift_outlasts_silence_prune_and_a_refresh(cli, night):
    for day, values in enumerate(["baaaaaaaaa", "bbbaaaaaaa"], start=1):
        night(having(values), day=day)
    night(having("bbbbaaaaaa")[1:], day=3)
    assert cli("prune", "report", "--keep-days=1").code == 0
    night(having("bbbaaaaaaa"), day=4)
    for file in Path("report/_history").glob("step.*"):
        file.unlink()
    assert cli("refresh", "report").code == 0
    assert query("SELECT doc_id, since::VARCHAR, undecided FROM open_drift") == [
        ("A0", "2026-03-01", True)
    ]


def test_a_serial_number_that_comes_back_is_a_repair(night):
    for day, values in enumerate(["abcde", "-bcde", "abcde"], start=1):
        night(having(values), day=day)
    assert query(CHANGES.format(2)) == [("A0", "new", "device")]
    assert query(CHANGES.format(3)) == [("A0", "fixed", "device")]


def test_a_majority_that_moves_is_no_rollout(cli, night):
    night(having("aaaaaaaaab"))
    night(having("acbbbbbbbb"), day=2)
    assert query(CHANGES.format(2)) == [
        ("A0", "new", "target"),
        ("A1", "new", "device"),
        ("A9", "fixed", "target"),
    ]
    assert query("SELECT count(followed) FROM problems") == [(0,)]
    summary = cli("summary", "report").out
    assert "rollout" not in summary
    assert "moved target" not in summary.partition("\n\n")[0]


def test_a_group_that_shrinks_fixes_nothing(night):
    night(having("baaaa") + having("aaaaa", model="B"))
    night(having("baaa") + having("aaaaa", model="B"), day=2)
    assert query(CHANGES.format(2)) == [("A0", "unknown", None)]
    assert query("SELECT doc_id FROM open_drift") == [("A0",)]


def test_where_counts_the_splits_of_its_own_groups(cli, night):
    night(having("aaaaa") + having("aaaaa", model="B"))
    night(having("aaabb") + having("aaaaa", model="B"), day=2)
    splits = {
        model: cli("summary", "report", "--format=json", f"--where=model={model}").json
        for model in "AB"
    }
    assert {model: found["split_examples"] for model, found in splits.items()} == {
        "A": ["/v"],
        "B": [],
    }


def test_a_later_secret_is_masked_in_what_the_peers_agreed_on(cli, night):
    states = [{"door": "S3CR", "keys": ["S3CR-all", f"S3CR-{n}"], "v": 1} for n in range(5)]
    rules = {"arrays": [{"field": "/keys", "unordered": True}]}
    night(devices(states), rules=rules, only_deviations=True)
    night(devices(states), rules=rules | {"secret_fields": ["/door", "/keys"]}, day=2)
    for table in ("peer_paths", "paths", "leaves"):
        assert "S3CR" not in cli("query", "report", f"FROM {table}").out
    assert "2026-03-01: would mask" in cli("scrub", "report", "--dry-run").out
