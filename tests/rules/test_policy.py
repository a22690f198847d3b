"""Expectations, severity, waivers and the lists of patterns, beyond the worked examples."""

import json
from datetime import date

import jsonschema
import polars as pl
import pytest

import pipeline
from tests.support import FAULTS, ROOT, fleet, pair, write, write_lines

WAIVER = {"until": "2027-01-01", "reason": "why"}


def expect(**members):
    return {"expect": [{"field": "/v", **members}]}


def waive(**members):
    return {"waivers": [WAIVER | members]}


@pytest.mark.parametrize(
    ("condition", "value", "expected", "delta"),
    [
        ({"max": 60}, "60.0000000000000000001", "<= 60", 1e-19),
        ({"min": 0.1, "max": 0.3}, "0.05", ">= 0.1 and <= 0.3", -0.05),
        ({"max": "target"}, "4.15", "<= target", 0.15),
        ({"max": 9007199254740992}, "9007199254740993", "<= 9007199254740992", 1),
        ({"min": 0}, "NaN", ">= 0", None),
        ({"max": 0}, "Infinity", "<= 0", None),
        ({"min_version": "2.4"}, '"2.4.0-rc.1"', "version >= 2.4", None),
        ({"one_of": ["auto", 1, None]}, "true", 'one of "auto", 1, null', None),
        ({"matches": "a|b"}, '"a\\n"', "matches a|b", None),
        (
            {"after": "-36h", "before": "+0d"},
            '"2026-03-01T00:00:00.000000001Z"',
            "after -36h and before +0d",
            None,
        ),
    ],
)
def test_what_a_failing_row_shows(run, condition, value, expected, delta):
    record = f'{{"doc_id": "d", "target": {{"v": 4}}, "observed": {{"v": {value}}}}}'
    report = run([record], rules=expect(**condition, unit="u"))
    assert report.rows("leaves", "status, expected, delta, allowed, rule, unit, severity") == [
        ("out_of_tolerance", expected, delta, None, "/v", "u", "major")
    ]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (expect(min=1, one_of=[1]), "expect[0]: give one kind of condition"),
        (expect(unit="bar"), "expect[0]: give one kind of condition"),
        (expect(min=2, max=1), "expect[0]: min is above max"),
        (expect(max="60"), "expect[0].max: expected a number without quotes, or target"),
        (expect(maximum=60), "expect[0].maximum: unknown option"),
        (expect(matches="(a"), "expect[0].matches: bad regular expression: unclosed group"),
        (expect(matches="a)|(b"), "bad regular expression: unopened group"),
        (expect(matches=r"(a)\1"), "backreferences are not supported"),
        (expect(min_version="latest"), "expect[0].min_version: expected a version"),
        (expect(one_of=[]), "expect[0].one_of: list should have at least 1 item"),
        (expect(one_of=[[1]]), "expect[0].one_of[0]: expected a string, a number"),
        (expect(after="30d"), "expect[0].after: expected a date"),
        (expect(after="2026-03-01T12:00:00"), "a time with its offset"),
        (expect(after="+2d", before="+47h"), "after is later than before"),
        ({"ignore_fields": ["^/a(?!b)"]}, "ignore_fields[0]: bad regular expression: look-around"),
        ({"secret_fields": ["**"]}, "secret_fields[0]: a pattern starts with /, **/ or ^"),
        ({"arrays": [{"field": "/a", "key": []}]}, "arrays[0].key: expected a member's name"),
        ({"waivers": [{"ids": ["a"], "reason": "why"}]}, "waivers[0]: give until, or pin"),
        (waive(fields=["/a"], absent=["/a"]), "waivers[0]: observed and absent name their own"),
        (waive(observed={"a.b": 1}), "a path starts with /; did you mean /a/b?"),
        (waive(observed={"/a": {"b": 1}}), "give what lies in an object or array by its own path"),
        (waive(observed={}), "waivers[0].observed: dictionary should have at least 1 item"),
        (
            {"waivers": [{"ids": ["a"], "until": "2027-01-01"}]},
            "waivers[0].reason: this is required",
        ),
        (waive(ids=["a"], reason=" "), "waivers[0].reason: say why"),
        (waive(), "waivers[0]: give at least one of fields, when and ids"),
        (waive(ids=[], fields=["/a"]), "waivers[0].ids: list should have at least 1 item"),
        (waive(ids=["a"], until="2027-02-30"), "waivers[0].until: expected a date"),
        (waive(ids=["a"], **{"from": "2027-01-02"}), "waivers[0]: from is later than until"),
        (waive(when={"site": "Oslo"}), "waivers[0].when.site: no such label"),
    ],
)
def test_a_wrong_entry_is_refused_with_its_file_and_place(cli, rules, message):
    files = "--rules", write("good.json", "{}"), "--rules", write("bad.json", json.dumps(rules))
    outcome = cli("run", "not-there.jsonl", "--out", "report", *files)
    assert outcome.code == 2
    assert "the rules file bad.json is not valid" in outcome.err
    assert message in outcome.err


def test_versions_ids_and_dates_mean_what_they_say_without_quotes(run):
    texts = {
        "r.yaml": "expect: [{field: /v, min_version: 2.10}, {field: /t, after: 2026-03-01}]\n"
        "waivers: [{ids: [007], from: 2026-03-01, until: 2027-01-01, reason: 1432}]",
        "r.toml": 'expect = [{field = "/v", min_version = 2.10},'
        ' {field = "/t", after = 2026-03-01}]\n'
        'waivers = [{ids = ["007"], from = 2026-03-01, until = 2027-01-01, reason = 1432}]',
    }
    records = [pair(doc_id, {}, {"v": "2.9", "t": "2026-03-01"}) for doc_id in ("007", 7)]
    reports = [
        run(records, rules=write(name, text), out=name + ".out") for name, text in texts.items()
    ]
    for report in reports:
        assert report.rows("leaves", "doc_id, waiver", "severity = 'major'") == [
            ("007", "1432"),
            ("7", None),
        ]
    assert len({report.manifest["rules_hash"] for report in reports}) == 1


def test_later_rules_files_lie_over_earlier_ones(cli, run):
    first = {"default_tolerance_ratio": 0.5, "ignore_fields": ["/v0"], "null_is_absent": True}
    second = {"default_tolerance_ratio": 0, "ignore_fields": ["/v1"]}
    write_lines("in/fleet.jsonl", fleet(1, observed=2, leaves=3))
    files = [write(f"in/{n}.json", json.dumps(one)) for n, one in enumerate([first, second])]
    report = run(inputs="in", rules=files)
    assert report.statuses() == [("d0", "/v2", "out_of_tolerance")]
    assert report.rejects() == []
    whole = {"ignore_fields": ["/v0", "/v1"], "null_is_absent": True}
    assert (
        report.manifest["rules_hash"]
        == run(inputs="in/fleet.jsonl", rules=whole).manifest["rules_hash"]
    )
    flags = [word for file in reversed(files) for word in ("--rules", file)]
    assert cli("diff", "in/fleet.jsonl", *flags).code == 0
    assert "yes, by ignore_fields /v1" in cli("explain", files[0], "/v1", "--rules", files[1]).out


def test_rules_with_no_new_option_keep_the_hash_of_the_first_release(run):
    (file,) = (ROOT / "tests/reports/format-1").glob("*/manifest.json")
    first = json.loads(file.read_text())
    assert run(fleet(1), rules=first["rules"]).manifest["rules_hash"] == first["rules_hash"]


def test_a_device_cannot_excuse_itself(run):
    rules = {
        "critical_fields": ["/valves/0/open", "/limit"],
        "forbid_unexpected": ["/users/*"],
        "expect": [{"field": "**/telnet", "present": False}],
    }
    target = {"valves": [{"id": "a", "open": 0}], "limit": 1, "dns": [1, 2], "users": {}}
    observed = {"valves": [{"id": "a", "open": 1}], "limit": 2, "dns": [2, 1], "spare": None}
    observed |= {"users": {"root": 0}, "net": {"telnet": {"on": True}}}
    own = {
        "ignore_fields": ["/limit", "/net/*"],
        "default_tolerance_ratio": 1,
        "allow_unexpected": True,
        "null_is_absent": True,
        "arrays": [{"field": "/dns", "unordered": True}],
    }
    waiving = pair("e", target, observed, waivers=[WAIVER | {"ids": ["e"]}])
    renaming = pair("f", target, observed, arrays=[{"field": "/valves", "key": "id"}])
    dropping = pair("g", target, observed | {"users": {"root": None}}, null_is_absent=True)
    report = run([pair("d", target, observed, **own), waiving, renaming, dropping], rules=rules)
    assert report.rows("leaves", "path, deviates") == [
        ("/dns/1", False),
        ("/dns/2", False),
        ("/limit", True),
        ("/net/telnet/on", True),
        ("/users/root", True),
        ("/valves/0/id", False),
        ("/valves/0/open", True),
    ]
    assert report.rows("rejects", "doc_id, reason") == [(one, "invalid_rules") for one in "efg"]


def test_diff_says_where_policy_belongs(cli):
    outcome = cli("diff", write_lines("r.json", [pair("d", {}, {}, secret_fields=["/a"])]))
    assert outcome.code == 2
    assert "invalid_rules: only a rules file may set secret_fields" in outcome.err


def test_no_policy_makes_a_silent_device_look_well(run):
    rules = {
        "expect": [{"field": "/debug", "present": False}, {"field": "/c", "max": 60}],
        "empty_equals_absent": ["/*"],
        "critical_fields": ["/debug"],
    } | waive(fields=["/*"])
    targets = write_lines("t.jsonl", [{"doc_id": one, "debug": 1, "tags": []} for one in "ab"])
    report = run(target=targets, observed=write_lines("o.jsonl", [{"doc_id": "a"}]), rules=rules)
    assert report.rows("leaves", "doc_id, path, status, waiver") == [
        ("a", "/c", "missing_in_observed", "why"),
        ("a", "/debug", "in_tolerance", None),
        ("a", "/tags", "in_tolerance", None),
        ("b", "/debug", "missing_in_observed", None),
        ("b", "/tags", "missing_in_observed", None),
    ]
    assert report.rows("documents", "presence, conforms, severity, waived") == [
        ("silent", False, "critical", 0),
        ("silent", False, None, 1),
    ]
    assert report.counts["waived"] == 1


def test_an_expectation_alone_is_something_to_judge(run):
    records = [pair("a", {}, {"v": 1}), pair("b", {}, {"w": 1})]
    rules = {"expect": [{"field": "**/v", "max": 1}, {"field": "/w", "max": "target"}]}
    report = run(records, rules=rules)
    assert report.rows("documents", "doc_id, presence") == [("a", "compared"), ("b", "untargeted")]


def test_waivers_go_by_the_run_date_and_give_notice(run):
    rules = waive(ids=["d0"], until="2026-03-10", **{"from": "2026-03-02"})
    found = {}
    for day in (11, 10, 3, 2, 1):
        report = run(fleet(1, observed=2), rules=rules, day=day)
        found[day] = report.counts["conforming"], report.warnings
    assert found == {
        1: (0, []),
        2: (1, []),
        3: (1, ["waivers[0] (why) ends on 2026-03-10"]),
        10: (1, ["waivers[0] (why) ends on 2026-03-10"]),
        11: (0, ["waivers[0] (why) ended on 2026-03-10"]),
    }


@pytest.mark.parametrize(
    ("rules", "warning"),
    [
        (
            {"expect": [{"field": "/x/*", "max": 1}]},
            "the pattern /x/* of the rules matched no path",
        ),
        ({"numeric_strings": ["/box"]}, "matched no path; did you mean /box/*?"),
        ({"critical_fields": ["/box"], "ignore_fields": ["/box"]}, "did you mean /box/*?"),
        ({"allow_unexpected": ["/box", "/box.n"]}, "/box.n of the rules matched no path; did you"),
        ({"minor_fields": ["/**/n"]}, "matched no path; did you mean **/n?"),
        ({"secret_fields": ["^/x"]}, "the pattern ^/x of the rules matched no path"),
        (waive(fields=["/x"]), "the pattern /x of the rules matched no path"),
        (waive(ids=["other"]), "waivers[0] (why) matched no document"),
        (expect(max="target"), "for /v never applied: the target has no number there"),
        (expect(max=1) | {"ignore_fields": ["/v"]}, "for /v never applied: its paths"),
        ({"expect": [{"field": "**/box", "max": 1}]}, "its paths hold containers"),
        (
            {"expect": [{"field": "/box/*", "present": True}]},
            "cannot see a path that both sides lack",
        ),
        ({"expect": [{"field": "/bx/*/n", "present": True}]}, "/bx/*/n of the rules matched no"),
    ],
)
def test_policy_that_does_nothing_says_so(run, rules, warning):
    document = {"v": "text", "box": {"n": 1}}
    (found,) = run([pair("d", document, document)], rules=rules).warnings
    assert warning in found


def test_policy_that_acts_through_a_container_is_not_idle(run):
    lists = "secret_fields", "critical_fields", "minor_fields", "forbid_unexpected"
    rules = {name: ["/box"] for name in (*lists, "allow_unexpected")}
    rules["expect"] = [{"field": "**/box", "present": False}]
    assert run([pair("d", {"v": 1}, {"v": 1, "box": {"n": 1}})], rules=rules).warnings == []


def test_numeric_strings_mend_an_export_that_quotes_its_numbers(run):
    folder = FAULTS / "quoted"
    feeds = {"target": folder / "want.jsonl", "observed": folder / "have.jsonl"}
    report = run(**feeds, id_at="/id", rules=[folder / "rules.json", {"numeric_strings": ["/*"]}])
    assert report.rows("leaves", "doc_id, path, observed_type", "deviates") == [
        ("2", "/rpm", "string")
    ]
    assert report.warnings == []


def test_a_hash_that_reads_as_a_huge_number_still_equals_itself(run):
    report = run([pair("d", {"v": "12e4567"}, {"v": "12e4567"})], rules={"numeric_strings": ["/*"]})
    assert report.statuses() == [("d", "/v", "in_tolerance")]


def test_many_expectations_on_many_small_pairs_are_compared_in_parts(run):
    rules = {"expect": [{"field": f"/x{n}", "present": False} for n in range(1100)]}
    report = run(fleet(1000), rules=rules, only_deviations=True)
    assert report.counts["in_tolerance"] == 1101 * 1000


def test_diff_shows_the_policy_columns_that_say_something(cli):
    rules = write("rules.json", json.dumps(expect(max=60) | waive(fields=["/v"])))
    request = write_lines("request.json", [pair("d", {}, {"v": 61})])
    outcome = cli("diff", request, "--rules", rules, "--run-date", "2026-03-01")
    header, _, row, *_ = outcome.out.splitlines()
    assert header.split()[-3:] == ["unit", "expected", "waiver"]
    assert row.split() == ["/v", "out_of_tolerance", "61", "1.0", "<=", "60", "why"]
    assert outcome.code == 0
    assert cli("diff", request, "--rules", rules, "--run-date", "2027-01-02").code == 3


def test_compare_pairs_takes_a_run_date():
    pairs = pl.DataFrame({"target": ["{}"], "observed": ['{"v": "2026-03-31"}']})
    for day, deviates in ((1, False), (2, True)):
        leaves = pipeline.compare_pairs(pairs, expect(after="+30d"), run_date=date(2026, 3, day))
        assert leaves.select("expected", "deviates").rows() == [("after +30d", deviates)]
    with pytest.raises(pipeline.UsageError, match="run_date has to be a datetime"):
        pipeline.compare_pairs(pairs, run_date="2026-03-01")


def test_explain(cli):
    rules = {
        "expect": [{"field": "**/v", "min": 1}, {"field": "/a/v", "max": "target", "unit": "V"}],
        "tolerances": [{"field": "/a/*", "tolerance_abs": 1}],
        "critical_fields": ["^/a"],
    } | waive(ids=["d"])
    assert cli("explain", write("rules.json", json.dumps(rules)), "/a/v").out.splitlines() == [
        "path       /a/v",
        "ignored    no",
        "listed     critical_fields ^/a",
        "wins       expect[1] /a/v",
        "loses      expect[0] **/v: it has fewer literal segments",
        "wins       tolerances[0] /a/* (tolerance_abs 1)",
        "expected   <= target",
        "otherwise  if the target has no number there, the values are compared:",
        "numbers    within 1, from /a/*",
        "strings    equal",
        "unit       V",
        "severity   critical",
        "waiver     waivers[0] for d until 2027-01-01: why",
    ]


def test_the_schema_knows_the_policy(cli):
    validator = jsonschema.Draft202012Validator(cli("schema").json)
    for line in (ROOT / "tests/policy.jsonl").read_text().splitlines():
        validator.validate(json.loads(line)["rules"])
    for bad in (expect(max="60"), expect(one_of=[[1]]), {"waivers": [{"ids": ["a"]}]}):
        assert not validator.is_valid(bad)
