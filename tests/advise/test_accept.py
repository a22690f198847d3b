"""Pinned waivers, and the command that writes them."""

import tempfile
from datetime import date
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from tests import reference
from tests.engine import strategies
from tests.engine.test_properties import plain_json
from tests.secrets.test_secrets import everything_in
from tests.support import Report, fleet, pair, query, write, write_lines

OPEN = "SELECT doc_id, path FROM open_drift"
SEEN = "doc_id, path, observed_type, observed_value"
PORTS = [{"n": 1}, {"n": 2}]


@pytest.fixture
def accept(cli):
    """Accepts all that is open."""

    def invoke(*flags, reason="fine", report="report"):
        ids = (one for (one,) in query("SELECT DISTINCT problem_id FROM open_drift", report))
        return cli("accept", report, *ids, f"--reason={reason}", *flags)

    return invoke


def deviating(report):
    return report.rows("leaves", "doc_id, path", "deviates")


def test_a_pin_holds_while_the_value_agrees_under_the_rules(run):
    rules = {
        "tolerances": [{"field": "/gb", "tolerance_abs": 2}],
        "case_insensitive_fields": ["/model"],
        "waivers": [{"observed": {"/gb": 176, "/model": "B"}, "absent": ["/gpu"], "reason": "new"}],
    }
    target = {"gb": 192, "model": "A", "gpu": "x"}
    sides = {
        "as seen": {"gb": 177.0, "model": "b"},
        "worse": {"gb": 32, "model": "C", "gpu": None},
        "as text": {"gb": "176", "model": "B"},
    }
    report = run([pair(name, target, one) for name, one in sides.items()], rules=rules)
    assert deviating(report) == [
        ("as text", "/gb"),
        *(("worse", path) for path in ("/gb", "/gpu", "/model")),
    ]


def test_a_pin_has_a_path_and_no_pattern(run):
    rules = {"waivers": [{"observed": {"/*": 2}, "reason": "why"}]}
    report = run([pair("a", {"*": 1, "v": 1}, {"*": 2, "v": 2})], rules=rules)
    assert deviating(report) == [("a", "/v")]


def test_a_pin_of_a_secret_waives_nothing_and_is_not_copied_into_the_report(run):
    rules = {"waivers": [{"observed": {"/password": "S3CR-b"}, "reason": "why"}]}
    report = run([pair("a", {"password": "S3CR-a"}, {"password": "S3CR-b"})], rules=rules)
    assert deviating(report) == [("a", "/password")]
    assert "cannot be pinned to a secret" in report.warnings[0]
    assert "S3CR" not in everything_in("report")


def test_the_next_run_closes_what_was_accepted_and_says_why(cli, run, accept):
    records = [pair(name, {"gb": 192, "gpu": "x"}, {"gb": 176}) for name in "ab"]
    run(records)
    before = everything_in("report")
    outcome = accept(reason="a module is out")
    assert outcome.out.splitlines()[1:] == [
        "waivers:",
        '  - {ids: ["a", "b"], observed: {/gb: 176}, absent: [/gpu], reason: "a module is out"}',
    ]
    assert everything_in("report") == before

    run(records, rules=write("accepted.yaml", outcome.out), day=2)
    assert cli("check", "report", "--run-date=latest").code == 0
    assert "was accepted: a module is out." in cli("summary", "report").out
    assert query("SELECT DISTINCT change FROM drift_changes WHERE day(run_date) = 2") == [
        ("excused",)
    ]
    assert "as pinned: a module is out" in cli("explain", "accepted.yaml", "/gb").out


def test_it_adds_to_its_own_file_once(run, accept):
    run(fleet(1, observed=2))
    assert accept("--to=rules/accepted.yaml").out == ""
    file = Path("rules/accepted.yaml")
    first = file.read_text()
    accept(f"--to={file}")
    assert file.read_text() == first

    # As an editor on Windows saves it, with a remark of its owner's.
    write(file, "\ufeff" + first.replace("\n", "\r\n") + "# see the ticket")
    run(fleet(2, observed=3), rules=file, day=2)
    assert accept(f"--to={file}").code == 0
    assert "# see the ticket" in file.read_text()
    records = [*fleet(1, observed=2), fleet(2, observed=3)[1]]
    assert deviating(run(records, rules=file, day=3)) == []


def test_what_it_cannot_do_leaves_every_file_alone(cli, run, accept):
    run(fleet(1, observed=2))
    mine = write("mine.yaml", "ignore_fields: [/a]\n")
    accept("--to=edited.yaml")
    edited = write("edited.yaml", Path("edited.yaml").read_text() + "ignore_fields: [/a]\n")
    texts = mine.read_text(), edited.read_text()
    for outcome, message in [
        (accept("--to=mine.yaml"), "accept did not write mine.yaml"),
        (accept("--to=edited.yaml", reason="another"), "as it would not load"),
        (accept("--to=new.json"), "ends in .yaml"),
        (accept("--to=new.yaml", reason=" "), "say why"),
        (accept("--to=new.yaml", "--until=soon"), "--until takes a date"),
        (accept("--to=new.yaml", "--until=2026-02-28"), "is before the date"),
        (cli("accept", "report", "P260301-0000", "--reason=x", "--to=new.yaml"), "P260301-0000"),
    ]:
        assert outcome.code == 2
        assert message in outcome.err
    assert (mine.read_text(), edited.read_text()) == texts
    assert list(Path().glob("new.*")) == []


def test_a_problem_that_has_closed_has_nothing_to_accept(cli, run):
    run(fleet(1, observed=2))
    ((problem,),) = query("SELECT problem_id FROM open_drift")
    run(fleet(1), day=2)
    assert "nothing to accept" in cli("accept", "report", problem, "--reason=x").err
    assert cli("accept", "report", problem, "--reason=x", "--run-date=2026-03-01").code == 0


@pytest.mark.parametrize(
    ("target", "observed", "rules", "obstacle"),
    [
        ({"password": "S3CR-a"}, {"password": "S3CR-b"}, {}, "a secret"),
        (
            {"psk": ["S3CR-a"]},
            {"psk": ["S3CR-b"]},
            {"field": "/psk", "unordered": True},
            "a secret",
        ),
        (
            {"*": PORTS},
            {"*": PORTS[::-1]},
            {"field": "/*", "key": "n", "ordered": True},
            "order",
        ),
    ],
    ids=["a secret", "a secret name", "an order"],
)
def test_what_cannot_be_pinned_needs_an_end(run, accept, target, observed, rules, obstacle):
    records = [pair("a", target | {"v": 1}, observed | {"v": 2})]
    rules = write("rules.json", plain_json({"arrays": [rules] if rules else []}))
    run(records, rules=rules)
    refusal = accept()
    assert (refusal.code, refusal.out) == (2, "")
    assert obstacle in refusal.err
    assert accept("--until=2026-03-02", "--to=accepted.yaml").code == 0
    assert "S3CR" not in Path("accepted.yaml").read_text()
    assert deviating(run(records, rules=[rules, "accepted.yaml"], day=2)) == []
    assert ("a", "/v") in deviating(run(records, rules=[rules, "accepted.yaml"], day=3))


def test_where_accepts_for_some_devices_only(run, accept):
    records = [pair(site, {"v": 1}, {"v": 2}, site=site) for site in ("Oslo", "Lyon")]
    run(records, labels={"site": "/site"})
    accept("--where=site=Oslo", "--to=accepted.yaml")
    run(records, labels={"site": "/site"}, rules="accepted.yaml", day=2)
    assert query(OPEN) == [("Lyon", "/v")]


def test_a_silent_device_is_accepted_as_it_was_last_seen(run, accept):
    run(fleet(2, observed=2))
    run([fleet(1)[0], pair("d1", {"v0": 1}, {})], day=2)
    accept("--to=accepted.yaml")
    run(fleet(2, observed=2), rules="accepted.yaml", day=3)
    assert query(OPEN) == [("d0", "/v0")]


def test_long_keys_long_values_and_numbers_that_json_lacks_are_pinned(run, accept):
    observed = {"k" * 2000: "y\n" * 10_000, "nan": float("nan"), "low": float("-inf")}
    records = [pair("a", dict.fromkeys(observed, 1), observed)]
    run(records)
    assert accept("--to=accepted.yaml").code == 0
    assert deviating(run(records, rules=[{}, "accepted.yaml"], day=2)) == []


def changed(value):
    """Each scalar becomes another, of its own type where that has one."""
    if isinstance(value, dict):
        return {key: changed(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(changed, value))
    if isinstance(value, reference.Number):
        return reference.Number("-77.25" if value != "-77.25" else "1")
    if isinstance(value, str):
        return f"{value} "
    return not value if isinstance(value, bool) else "something"


texts = st.text(st.characters(codec="utf-8"), max_size=8) | st.sampled_from(
    ["null", "007", "yes", "~", "a: b # c", "{...}", "[...]", "&a *a", "!!x", "\x85\u2028", "'\""]
)
documents = st.dictionaries(texts | strategies.keys, strategies.values | texts, max_size=5)


@given(
    st.dictionaries(texts.filter(str.strip), documents, min_size=1, max_size=5),
    texts.filter(lambda text: text.strip() and "\0" not in text),
    st.randoms(use_true_random=True),
)
def test_all_that_is_accepted_is_waived_and_nothing_else(accept, targets, reason, rng):
    def night(day, devices, *rules):
        sure = {"sure": "there"}
        pairs = (pair(one, targets[one] | sure, devices[one] | sure) for one in targets)
        job = pipeline.Job(
            inputs=write_lines(f"{folder}/fleet.jsonl", map(plain_json, pairs)),
            rules=rules,
            out=f"{folder}/report",
            run_date=date(2026, 3, day),
        )
        return Report(pipeline.run(job).report)

    observed = {doc_id: strategies.drift(one, rng) for doc_id, one in targets.items()}
    for one in observed.values():
        one[rng.choice([*one, "extra"])] = rng.choice([reason, {reason: [reason]}, {"a": True}])
    with tempfile.TemporaryDirectory() as folder:
        accepted, file = night(1, observed).rows("leaves", SEEN, "deviates"), f"{folder}/ok.yaml"
        outcome = accept(f"--to={file}", reason=reason, report=f"{folder}/report")
        assert outcome.code == 0, outcome.err

        again = night(2, observed, file)
        assert query(OPEN, f"{folder}/report") == []
        assert again.rows("leaves", SEEN, "waiver IS NOT NULL") == accepted
        assert again.rows("leaves", "DISTINCT waiver", "waiver IS NOT NULL") == [(reason,)]

        # Other values where there were some, then where there were none, and then none at all.
        others = [
            {doc_id: changed(one[doc_id]) for doc_id in targets} for one in (observed, targets)
        ]
        for day, devices in enumerate([*others, {one: {} for one in targets}], start=3):
            differing = night(day, devices, file).rows(
                "leaves", f"deviates, {SEEN}", "status <> 'in_tolerance'"
            )
            assert all(deviates == (tuple(seen) not in accepted) for deviates, *seen in differing)
