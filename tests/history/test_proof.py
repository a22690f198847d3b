"""Drift ends only on proof, and what has gone is forgotten."""

import json
from datetime import date, timedelta
from pathlib import Path

import pytest

import pipeline
from tests.support import pair, query, write, write_lines

HOT = {"expect": [{"field": "/sensors/*/c", "max": 60}]}
OF_MODEL_A = {"allow_unexpected": True, "overrides": [{"when": {"model": "A"}} | HOT]}
MOTOR = "/sensors/motor/c"
GATE = ("check", "report", "--run-date", "latest")


def on(day):
    return date(2025, 1, 1) + timedelta(day - 1)


@pytest.fixture
def night(run):
    """Runs `a` with this reading, or with none, beside a device that is fine."""

    def run_night(day, degrees, rules=HOT, model="A", **settings):
        sensors = {} if degrees is None else {"sensors": {"motor": {"c": degrees}}}
        labels = {} if model is None else {"model": model}
        records = [pair("a", {"v": 1}, {"v": 1} | sensors, site="Oslo", **labels)]
        records.append(pair("b", {"v": 1}, {"v": 1}, model="A", site="Lyon"))
        names = {"model": "/model", "site": "/site"}
        return run(records, run_date=on(day), rules=rules, labels=names, **settings)

    return run_night


def changes(day):
    return [
        one for (one,) in query(f"SELECT change FROM drift_changes WHERE run_date = '{on(day)}'")
    ]


def title(day):
    ((text,),) = query(f"SELECT title FROM problems WHERE run_date = '{on(day)}'")
    return text


LOSSES = {
    "the value": {"degrees": None},
    "the value, under --only-deviations": {"degrees": None, "only_deviations": True},
    "the label": {"degrees": 95, "model": None},
    "the label's text": {"degrees": 95, "model": ""},
    "both": {"degrees": None, "model": None},
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.sample(2)
def test_it_stays_open_for_thirty_days_and_is_never_repaired(cli, night, loss):
    night(1, 95, OF_MODEL_A)
    ticket = query(
        "SELECT doc_id, path, observed_value, since, last_seen, problem_id FROM open_drift"
    )
    for day in (2, 31):
        report = night(day, rules=OF_MODEL_A, **loss)
        assert report.rows("documents", "conforms") == [(True,), (True,)]
        assert changes(day) == ["unknown"]
        assert cli(*GATE).code == 3
    assert ticket == query(
        "SELECT doc_id, path, observed_value, since, last_seen, problem_id FROM open_drift"
    )
    night(32, rules=OF_MODEL_A, **loss)
    assert title(32) == f"The drift of a at {MOTOR}, since 01-01 or earlier, is no longer reported."
    assert changes(32) == ["unknown"]
    assert cli(*GATE).code == 0


def test_its_device_drifts_in_every_reader(cli, night):
    critical = HOT | {"critical_fields": ["/sensors/*"]}
    night(1, 95, critical)
    night(2, None, critical, metrics="twindiff.prom")
    assert "twindiff_drifting 1.0" in Path("twindiff.prom").read_text()
    again = ["run", "fleet.jsonl", "--out=report", f"--run-date={on(2)}", "--json", "--rules"]
    again.append(write("rules.json", json.dumps(critical)))
    assert cli(*again, "--dry-run").json["drifting"] == 1
    for where in ([], ["--where", "site=Oslo"]):
        summary = cli("summary", "report", "--format=json", *where).json
        assert (summary["drifting"], summary["problems"][0]["missed"]) == (1, 1)
        for more in ([], ["--severity=critical"], ["--grace=5"], ["--max-absent=100%"]):
            assert cli(*GATE, *where, *more).code == 3
    assert cli(*GATE, "--where", "site=Lyon").code == 0
    tonight = f"WHERE run_date = '{on(2)}'"
    assert query(f"SELECT conforming, drifting FROM runs {tonight}") == [(1, 1)]
    assert query(f"SELECT conforming FROM label_summary {tonight} AND value = 'Oslo'") == [(0,)]
    shown = cli("show", "report", "a").out
    assert "with 1 open deviation" in shown
    assert "not seen after" in shown
    cli("html", "report", "--out", "page.html")
    assert 'Drifting <b class="bad">1</b>' in Path("page.html").read_text()


@pytest.mark.parametrize("only_deviations", [False, True])
@pytest.mark.parametrize(("degrees", "change"), [(50, "fixed"), (96, "persisting")])
@pytest.mark.parametrize("nights_without", [0, 1])
@pytest.mark.sample(3)
def test_a_value_that_is_reported_decides(night, nights_without, degrees, change, only_deviations):
    for day, reading in enumerate([95, *[None] * nights_without, degrees], start=1):
        night(day, reading, only_deviations=only_deviations)
    assert changes(2 + nights_without) == [change]
    assert query("SELECT opened FROM episodes") == [(on(1),)]


@pytest.mark.parametrize(("degrees", "drifting"), [(50, 0), (None, 1)])
def test_a_dry_run_tells_a_repair_from_a_value_that_has_gone(night, degrees, drifting):
    night(2, degrees, out="other")
    tonight = write("tonight.jsonl", Path("fleet.jsonl").read_text())
    night(1, 95)
    job = pipeline.Job(inputs=tonight, out="report", run_date=on(2), rules=HOT, dry_run=True)
    assert pipeline.run(job).drifting == drifting


def test_a_bound_that_was_raised_while_the_value_was_gone_repaired_nothing(night):
    looser = {"expect": [{"field": "/sensors/*/c", "max": 100}]}
    night(1, 95)
    night(2, None, looser)
    night(3, 95, looser)
    assert [changes(2), changes(3)] == [["unknown"], ["excused"]]


def waived(**terms):
    return HOT | {"waivers": [terms | {"reason": "removed"}]}


ENDS = {
    "no expectation": {},
    "another expectation": {"expect": [{"field": "/fans/*/c", "max": 60}]},
    "an override for others": {"overrides": [{"when": {"model": "B"}} | HOT]},
    "an ignore": HOT | {"ignore_fields": ["**/c"]},
    "other names": HOT | {"arrays": [{"field": "/sensors", "key": "id"}]},
    "a waiver of the field": waived(fields=["/sensors/*"], until="2025-02-01"),
    "a waiver of the device": waived(ids=["a"], until="2025-02-01"),
    "a waiver of its label": waived(when={"site": "Oslo"}, until="2025-02-01"),
    "a pin of its value": waived(ids=["a"], observed={MOTOR: 95.0}),
    "a pin of its absence": waived(absent=[MOTOR]),
}
ENDS_NOTHING = {
    "an ignore that yields": HOT | {"ignore_fields": ["/sensors/*"]},
    "a waiver of another field": waived(fields=["/v"], until="2025-02-01"),
    "a waiver of its container alone": waived(fields=["/sensors"], until="2025-02-01"),
    "a waiver of another device": waived(ids=["b"], until="2025-02-01"),
    "a waiver of another label": waived(when={"site": "Lyon"}, until="2025-02-01"),
    "a waiver that has ended": waived(ids=["a"], until="2025-01-02"),
    "a pin of another value": waived(ids=["a"], observed={MOTOR: 70}, until="2025-02-01"),
}


@pytest.mark.parametrize("name", [*ENDS, *ENDS_NOTHING])
def test_the_rules_can_end_it(night, once, name):
    once(lambda: [night(1, 95), night(2, None)])
    night(3, None, (ENDS | ENDS_NOTHING)[name])
    assert changes(3) == ["excused" if name in ENDS else "unknown"]
    assert len(query("FROM open_drift")) == (name in ENDS_NOTHING)


@pytest.mark.parametrize("loss", [LOSSES["the value"], LOSSES["the label"]])
def test_it_can_be_accepted(cli, night, loss):
    night(1, 95, OF_MODEL_A)
    night(2, rules=OF_MODEL_A, **loss)
    ((problem,),) = query("SELECT problem_id FROM open_drift")
    assert cli("accept", "report", problem, "--reason=removed", "--to=accepted.yaml").code == 0
    night(3, rules=[OF_MODEL_A, "accepted.yaml"], **loss)
    assert title(3).endswith("was accepted: removed.")
    assert cli(*GATE).code == 0


def test_the_manifest_has_no_checksum_of_a_pinned_secret(night):
    pins = {"/pin": 1234, "/env/0/value": "hunter2", "/url": "https://u:hunter2@host", "/v": 2}
    assert len(night(1, 95, waived(observed=pins)).manifest["pins"]["waivers[0]"].split()) == 1


@pytest.mark.parametrize(
    ("rules", "target", "observed"),
    [
        ({"expect": [{"field": "**/x", "present": False}]}, {}, {"x": 1}),
        ({"expect": [{"field": "/*", "min": "target"}]}, {"x": 5}, {"x": 1}),
        ({}, {}, {"x": 1}),
        ({}, {"x": 5}, {"x": 1}),
    ],
)
def test_an_unwanted_leaf_or_the_targets_own_is_fixed_by_going(run, rules, target, observed):
    run([pair("a", {"v": 1} | target, {"v": 1} | observed)], run_date=on(1), rules=rules)
    run([pair("a", {"v": 1}, {"v": 1})], run_date=on(2), rules=rules)
    assert changes(2) == ["fixed"]


@pytest.mark.parametrize(
    ("state", "change"), [({"mtu": 1500}, "unknown"), ({"mtu": 9000, "site": "Oslo"}, "fixed")]
)
def test_a_device_that_drops_the_label_of_its_layer(run, state, change):
    write("all.yaml", "mtu: 1500")
    write("sites/Oslo.yaml", "mtu: 9000")
    settings = {"layers": ["all.yaml", "sites/{site}.yaml"], "labels": {"site": "/site"}}
    settings["rules"] = {"ignore_fields": ["/site"]}
    for day, one in enumerate([{"mtu": 1500, "site": "Oslo"}, {"mtu": 1500}, state], start=1):
        devices = [{"doc_id": "a"} | one, {"doc_id": "b", "mtu": 9000, "site": "Oslo"}]
        run(observed=write_lines("o.jsonl", devices), run_date=on(day), **settings)
    assert [changes(2), changes(3)] == [["unknown"], [change]]


@pytest.mark.parametrize(("before", "after"), [("A", "B"), (None, None)])
def test_a_label_that_changes_or_was_never_there_keeps_nothing_open(night, before, after):
    rules = HOT | {"overrides": [{"when": {"model": "A"}, "default_tolerance_ratio": 0.1}]}
    night(1, 95, rules, model=before)
    night(2, 50, rules, model=after)
    assert changes(2) == ["fixed"]


def test_an_absent_devices_drift_is_told_as_no_longer_reported(run, night):
    night(1, 95)
    run([pair("b", {"v": 1}, {"v": 1})], run_date=on(32))
    assert title(32).endswith("is no longer reported.")


@pytest.mark.parametrize("is_taken_out", [False, True])
def test_a_waiver_that_ends_is_told_as_that(night, is_taken_out):
    """The reading changes too, as readings do."""
    rules = waived(ids=["a"], until=str(on(1)))
    night(1, 95, rules)
    night(2, 96, HOT if is_taken_out else rules)
    assert (
        query("SELECT cause FROM open_drift")
        == query("SELECT cause FROM problems")
        == [("waiver",)]
    )
    assert "since 01-02, when a waiver ended" in title(2)


def test_a_value_that_leaves_its_pin_is_the_devices_doing(night):
    for day, degrees in enumerate([70, 95], start=1):
        night(day, degrees, waived(observed={MOTOR: 70}))
    assert query("SELECT cause FROM open_drift") == [("device",)]


@pytest.fixture
def ring(run):
    """Runs a secret array with so many keys that belong there, and returns its open drift."""

    def run_night(day, wanted, *rogues):
        keys = [f"k{number}" for number in range(wanted)]
        rules = {"secret_fields": ["/ring"], "arrays": [{"field": "/ring", "unordered": True}]}
        run([pair("a", {"ring": keys}, {"ring": [*keys, *rogues]})], run_date=on(day), rules=rules)
        return {row[0]: row[1:] for row in query("SELECT path, since, problem_id FROM open_drift")}

    return run_night


def test_deviations_in_a_secret_array_follow_their_numbers(ring):
    ring(1, 7, "x")
    first, second = (ring(2, 7, "x", "y")[f"/ring/~#{number}"] for number in (8, 9))
    assert (first[0], second[0]) == (on(1), on(2))
    assert ring(3, 8, "x", "y") == {"/ring/~#9": first, "/ring/~#10": second}
    assert ring(4, 1, "x", "y") == {"/ring/~#2": first, "/ring/~#3": second}
    assert changes(3) == changes(4) == ["persisting"] * 2


@pytest.mark.parametrize("only_deviations", [False, True])
@pytest.mark.parametrize(
    ("later", "change"), [({"z": 20}, "unknown"), ({"m": 20, "z": 20}, "fixed")]
)
def test_an_element_that_takes_over_a_number_repairs_nothing(run, later, change, only_deviations):
    rules = {"arrays": [{"field": "/u", "key": "n"}], "secret_fields": ["/u/*/n"]}
    rules |= {"expect": [{"field": "/u/*/c", "max": 60}], "allow_unexpected": True}
    for day, sensors in enumerate([{"m": 95, "z": 20}, later], start=1):
        observed = {"v": 1, "u": [{"n": name, "c": degrees} for name, degrees in sensors.items()]}
        records = [pair("a", {"v": 1}, observed)]
        run(records, run_date=on(day), rules=rules, only_deviations=only_deviations)
    assert changes(2) == [change]
    assert len(query("FROM open_drift")) == (change == "unknown")


def test_a_value_that_equals_its_target_is_not_repaired_by_dropping_its_expectation(run):
    for day, rules in enumerate([{"expect": [{"field": "/fw", "min": 5}]}, {}], start=1):
        run([pair("a", {"fw": 3}, {"fw": 3})], run_date=on(day), rules=rules)
    assert changes(2) == ["excused"]


def test_a_rogue_key_is_not_fixed_by_a_shift_that_brings_another(ring):
    (first,) = ring(1, 1, "x").values()
    assert ring(2, 2, "x", "y")["/ring/~#3"] == first
    assert sorted(changes(2)) == ["new", "persisting"]


@pytest.mark.parametrize(("returns_on", "since"), [(366, 1), (367, 367)])
def test_a_device_that_is_gone_for_over_a_year_is_forgotten(run, night, returns_on, since):
    night(1, 95)
    run([pair("b", {"v": 1}, {"v": 1})], run_date=on(100))
    night(returns_on, 95)
    assert query("SELECT since FROM open_drift") == [(on(since),)]


def test_ids_that_keep_changing_are_not_copied_for_ever(run):
    for month in range(18):
        records = [pair(f"{month}-{number}", {"v": 1}, {"v": 2}) for number in range(5)]
        run(records, run_date=on(1 + 31 * month))
    with pipeline.open_report("report") as db:
        for table in ("devices", "drift", "problems"):
            counts = (
                f"SELECT count(*) FROM _history.all_{table} GROUP BY run_date ORDER BY run_date"
            )
            assert len(set(db.sql(counts).fetchall()[-5:])) == 1
