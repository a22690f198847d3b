"""Peers over several nights: where a target is held, and where it follows its group."""

import shutil
from datetime import date
from pathlib import Path

import pytest

from tests.secrets.test_secrets import everything_in
from tests.support import query, write_lines
from tests.targets.test_peers import deviations, devices, having

OPEN = "SELECT doc_id, day(since) FROM open_drift"
HELD = "path, agreed, target_value, day(held_since)", "held_since IS NOT NULL"
GATE = "check", "report", "--run-date=latest"


def changes(day):
    return query(f"SELECT doc_id, change, cause FROM drift_changes WHERE day(run_date) = {day}")


def titles(cli):
    return [problem["title"] for problem in cli("problems", "report", "--format=json").json]


def accept_all(cli, *more):
    ids = [one for (one,) in query("SELECT DISTINCT problem_id FROM open_drift")]
    outcome = cli("accept", "report", *ids, "--reason=as planned", "--to=accepted.yaml", *more)
    assert outcome.code == 0, outcome.err


@pytest.mark.parametrize("only_deviations", [False, True])
@pytest.mark.parametrize("spread", ["bbbaaaaaaa", "bb--aaaaaa"], ids=["present", "nothing"])
@pytest.mark.sample(2)
def test_a_path_that_loses_its_majority_keeps_its_target(cli, night, spread, only_deviations):
    for day, values in enumerate(["baaaaaaaaa", spread, spread], start=1):
        report = night(having(values), day=day, only_deviations=only_deviations)
    assert report.rows("peer_paths", *HELD) == [("/v", "value", "a", 2)]
    assert report.manifest["peers"]["remembered"] == "2026-03-02"
    changed = [f"A{n}" for n, value in enumerate(spread) if value != "a"]
    assert query(OPEN) == [(doc_id, 1 if doc_id == "A0" else 2) for doc_id in changed]
    assert "its peers had a until 03-01" in cli("show", "report", "A1").out
    assert cli(*GATE).code == 3

    report = night(having("aaaaaaaaaa"), day=4, only_deviations=only_deviations)
    assert report.rows("peer_paths", *HELD) == []
    assert [one[:2] for one in changes(4)] == [(doc_id, "fixed") for doc_id in changed]


def test_a_fault_that_reaches_every_device_is_one_open_problem(cli, night):
    for day, values in enumerate(["bbaaaaaaaa", "bbbbaaaaaa", "bbbbbbbbbb"], start=1):
        night(having(values), day=day)
    assert titles(cli) == [
        '10 devices have "b" at /v (their peers had "a" until 03-01), since 03-01 or earlier.'
    ]
    assert cli("summary", "report", "--format=json").json["moved_paths"] == []


@pytest.mark.parametrize(
    ("after", "held"),
    [
        ({"disks": ["a"]}, [("/disks/1", "value", "b", 2)]),
        ({"debug": True}, [("/debug", "absent", None, 2)]),
        ({"serial": None}, [("/serial", "present", None, 2)]),
    ],
    ids=["a lost element", "a new path", "a lost serial"],
)
def test_what_is_there_is_held_like_a_value(night, after, held):
    states = [{"disks": ["a", "b"], "serial": n, "up": True} for n in range(10)]
    night(devices(states))
    changed = [{k: v for k, v in (one | after).items() if v is not None} for one in states[:4]]
    report = night(devices(changed + states[4:]), day=2)
    assert report.rows("peer_paths", *HELD) == held
    assert [doc_id for doc_id, *_ in deviations(report)] == ["A0", "A1", "A2", "A3"]


def test_a_new_path_deviates_as_a_leaf_and_as_a_container(night):
    usual = {"a": 1, "b": 1}
    night(devices([usual] * 6))
    report = night(devices([usual | {"c": []}, usual | {"c": [1]}, *[usual] * 4]), day=2)
    assert [row[:2] for row in deviations(report)] == [("A0", "/c"), ("A1", "/c/0")]


def test_a_group_that_moves_at_once_is_followed_and_told(cli, night):
    night(having("aaaaaaaaaa") + having("aaaaa", model="B"))
    night(having("acbbbbbbbb") + having("aaaaa", model="B"), day=2)
    assert changes(2) == [("A0", "new", "target"), ("A1", "new", "device")]
    assert query("SELECT count(followed) FROM problems") == [(0,)]
    assert "their target followed, at /v." in cli("summary", "report").out
    for model, paths in {"A": ["/v"], "B": []}.items():
        summary = cli("summary", "report", "--format=json", f"--where=model={model}").json
        assert summary["moved_paths"] == paths
    outcome = cli(*GATE, "--grace=3")
    assert outcome.code == 3
    assert "no device gets --grace" in outcome.err


@pytest.mark.parametrize("nights", [("aaaaa", "-----"), ("-----", "abcde")], ids=["lost", "gained"])
def test_a_path_that_a_whole_group_loses_or_gains_is_a_move(cli, night, nights):
    for day, values in enumerate(nights, start=1):
        night(having(values), day=day)
    assert cli("summary", "report", "--format=json").json["moved_paths"] == ["/v"]
    assert cli(*GATE).code == 0


def test_a_reading_that_wanders_within_its_tolerance_is_no_move(cli, night):
    rules = {"tolerances": [{"field": "/bar", "tolerance_abs": 1}]}
    for day, bar in enumerate([4, 4.5], start=1):
        report = night(devices({"bar": bar + n / 10} for n in range(5)), rules=rules, day=day)
    assert report.rows("peer_paths", "target_value, change") == [("4.7", None)]


def test_a_serial_number_that_comes_back_is_a_repair(night):
    for day, values in enumerate(["abcde", "-bcde", "abcde"], start=1):
        night(having(values), day=day)
    assert changes(2) == [("A0", "new", "device")]
    assert changes(3) == [("A0", "fixed", "device")]


def test_a_small_group_is_judged_from_its_second_date(cli, night):
    assert night(having("aaa")).counts["untargeted"] == 3
    assert cli(*GATE).code == 3
    assert cli("summary", "report").code == cli("html", "report", "--out=page.html").code == 0
    night(having("bba"), day=2)
    assert query(OPEN) == [("A0", 2), ("A1", 2)]


def test_a_group_that_shrinks_fixes_nothing(night):
    for day, values in enumerate(["baaaa", "baaa", "b"], start=1):
        night(having(values) + having("aaaaa", model="B"), day=day)
    assert changes(2) == [("A0", "persisting", None)]
    assert changes(3) == [("A0", "unknown", None)]


def test_a_group_that_is_missed_keeps_its_targets_through_a_prune(cli, night):
    others = having("aaaaa", model="B")
    night(having("aaaaa") + others)
    for day in (2, 3):
        night(others, day=day)
    assert cli("prune", "report", "--keep-days=1").code == 0
    night(having("bbaaa") + others, day=4)
    assert titles(cli) == [
        '2 devices have "b" at /v (their peers had "a" until 03-01), since 03-04.'
    ]


def test_a_held_target_outlasts_silence_a_prune_a_rerun_and_a_refresh(cli, night):
    for day, values in enumerate(["baaaaaaaaa", "bbbaaaaaaa"], start=1):
        night(having(values), day=day)
    night(having("bbbaaaaaaa")[1:], day=3)
    assert cli("prune", "report", "--keep-days=1").code == 0
    for day in (3, 4):
        night(having("bbbbbbbbbb"), day=day)
    for file in Path("report/_history").glob("step.*/*"):
        file.unlink()
    assert cli("refresh", "report").code == 0
    assert query(OPEN) == [("A0", 1), ("A1", 2), ("A2", 2), *((f"A{n}", 3) for n in range(3, 10))]


def test_a_backfill_reads_the_date_before_it_and_changes_no_later_leaves(night):
    night(having("aaaaa"))
    later = night(having("bbaaa"), day=3)
    leaves = later.leaves()
    assert night(having("ccccc"), day=2).manifest["peers"]["remembered"] == "2026-03-01"
    assert later.leaves() == leaves


def test_a_rerun_does_not_remember_the_run_that_it_replaces(night):
    night(having("aaaaa"))
    report = night(having("bbaaa"))
    assert "remembered" not in report.manifest["peers"]
    assert deviations(report) == []


def test_a_damaged_date_is_passed_over(night):
    for day in (1, 2):
        night(having("aaaaa"), day=day)
    shutil.rmtree("report/run_date=2026-03-02/peer_paths")
    report = night(having("bbaaa"), day=3)
    assert report.manifest["peers"]["remembered"] == "2026-03-01"
    assert [doc_id for doc_id, *_ in deviations(report)] == ["A0", "A1"]


def test_a_dry_run_remembers_too(cli, night):
    night(having("aaaaa"))
    write_lines("export.jsonl", having("bbaaa"))
    flags = "--observed=export.jsonl", "--observed-at=/state", "--label=model=/model"
    flags += "--peers-by=model", "--out=report", "--run-date=2026-03-02"
    assert cli("run", *flags, "--dry-run", "--json").json["drifting"] == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"rules": {"arrays": [{"field": "/dimms", "key": "slot"}], "ignore_fields": ["/v"]}},
        {"peers_by": (), "peers": True},
    ],
    ids=["other paths", "other groups"],
)
def test_what_was_agreed_under_other_settings_is_not_held(night, settings):
    states = [{"dimms": [{"slot": "a", "gb": 16}], "v": 1, "up": True} for _ in range(5)]
    night(devices(states))
    states[:2] = [one | {"v": 2} for one in states[:2]]
    report = night(devices(states), day=2, **settings)
    assert report.rows("peer_paths", "path", "held_since IS NOT NULL OR change = 'moved'") == []
    assert deviations(report) == []


def test_a_secret_that_loses_its_majority_has_the_commonest_for_its_target(cli, night):
    for day, values in enumerate(["aaaaa", "bbaaa"], start=1):
        report = night(devices({"password": f"S3CR-{v}", "up": True} for v in values), day=day)
    assert report.rows("peer_paths", *HELD) == [("/password", "value", "***", 2)]
    assert query(OPEN) == [("A0", 2), ("A1", 2)]
    assert "S3CR" not in everything_in("report") + cli("summary", "report").out


def test_a_held_value_that_becomes_a_secret_is_not_copied_forward(night):
    others = having("aaaaa", model="B")
    for model in "AC":
        others += devices([{"door": "S3CR", "up": True}] * 5, model=model)
    night(others)
    states = [{"door": door, "up": True} for door in ("x", "y", "S3CR", "S3CR", "S3CR")]
    report = night(others[:5] + devices(states), rules={"secret_fields": ["/door"]}, day=2)
    assert "S3CR" not in everything_in(report.folder)
    assert query(OPEN) == [("A0", 2), ("A1", 2)]


def test_an_element_that_a_secret_names_is_still_missed(night):
    rules = {"arrays": [{"field": "/keys", "unordered": True}], "secret_fields": ["/keys"]}
    whole = {"keys": ["S3CR-a", "S3CR-b"], "up": True}
    night(devices([whole] * 5), rules=rules)
    night(devices([whole | {"keys": ["S3CR-a"]}] * 2 + [whole] * 3), rules=rules, day=2)
    assert query(OPEN) == [("A0", 2), ("A1", 2)]
    assert "S3CR" not in everything_in("report")


def test_a_group_with_a_secret_label_is_held_to_the_targets_of_its_open_deviations(night):
    for day, values in enumerate(["baaaa", "bbbbb"], start=1):
        records = devices({"v": v, "psk": "S3CR"} for v in values)
        night(records, labels={"psk": "/state/psk"}, peers_by="psk", day=day)
    assert len(query(OPEN)) == 5
    assert "S3CR" not in everything_in("report")


def test_a_held_target_gives_way_to_a_majority_that_is_accepted(cli, night):
    for day, values in enumerate(["bbaaaaaaaa", "bbbbbbbbba"], start=1):
        night(having(values), day=day)
    ((problem,),) = query("SELECT DISTINCT problem_id FROM open_drift")
    accept_all(cli)
    report = night(having("bbbbbbbbba"), rules="accepted.yaml", day=3)
    assert report.rows("peer_paths", "target_value, held_since, change", "path = '/v'") == [
        ("b", None, "accepted")
    ]
    assert query(OPEN) == [("A9", 3)]
    told = f"SELECT state, title FROM problems WHERE day(run_date) = 3 AND problem_id = '{problem}'"
    ((state, title),) = query(told)
    assert state == "closed"
    assert title.endswith("was accepted: as planned.")
    assert deviations(night(having("bbbbbbbbbb"), day=4)) == []


def test_a_waiver_that_ends_moves_no_target(cli, night):
    for day, values in enumerate(["bbaaaaaaaa", "bbbbbbbbbb"], start=1):
        night(having(values), day=day)
    accept_all(cli, "--until=2026-03-03")
    assert deviations(night(having("bbbbbbbbbb"), rules="accepted.yaml", day=3)) == []
    assert len(deviations(night(having("bbbbbbbbbb"), rules="accepted.yaml", day=4))) == 10


@pytest.mark.parametrize("stubs", [8, 10])
def test_an_outage_of_most_of_a_group_moves_no_target_and_repairs_nothing(cli, night, stubs):
    states = [dict.fromkeys("abcdef", 1) | {"tls": n > 0} for n in range(10)]
    night(devices(states))
    report = night(devices([{"unreachable": True}] * stubs + states[stubs:]), day=2)
    assert report.counts["conforming"] == 10 - stubs
    assert "fixed" not in [change for _, change, _ in changes(2)]
    night(devices(states), day=3)
    assert query(OPEN) == [("A0", 1)]


def test_a_group_that_has_lost_most_of_its_settings_for_good_can_be_accepted(cli, night):
    night(devices([dict.fromkeys("abcdefg", 1)] * 5))
    night(devices([{"a": 1}] * 5), day=2)
    accept_all(cli)
    night(devices([{"a": 1}] * 5), rules="accepted.yaml", day=3)
    assert night(devices([{"a": 1}] * 5), day=4).counts["conforming"] == 5


def test_a_minority_that_is_accepted_moves_no_target(cli, night):
    for day, values in enumerate(["aaaaaaaaaa", "bbbbaaaaaa"], start=1):
        night(having(values), day=day)
    accept_all(cli)
    night(having("bbbbaaaaaa"), rules="accepted.yaml", day=3)
    assert cli(*GATE).code == 0
    night(having("bbbbbbbbbb"), rules="accepted.yaml", day=4)
    assert query(OPEN) == [(f"A{n}", 4) for n in range(4, 10)]


def test_a_group_that_is_gone_for_a_year_is_forgotten(night):
    night(having("aaaaa") + having("aaaaa", model="B"), run_date=date(2025, 2, 1))
    report = night(having("aaaaa", model="B"))
    assert report.rows("peer_paths", "DISTINCT labels.model") == [("B",)]
