"""Rules files, their errors and warnings, `explain` and `schema`."""

import json

import jsonschema
import pytest

from tests.support import FAULTS, fleet, pair, write, write_lines

LONG = "0.10000000000000000001"
SAME_RULES = {
    "r.json": '\ufeff{"tolerances": [{"field": "/v", "tolerance_abs": 1e-3, "unit": "no"}],\r\n'
    f'"default_tolerance_ratio": {LONG}}}',
    "r.YAML": "tolerances:\n  - {field: /v, tolerance_abs: 1e-3, unit: no}\n"
    f"default_tolerance_ratio: {LONG}\nallow_unexpected: false",
    "r.toml": f"default_tolerance_ratio = {LONG}\n"
    '[[tolerances]]\nfield = "/v"\ntolerance_abs = 0.0010\nunit = "no"',
}


def test_every_language_gives_the_same_exact_rules(run):
    record = '{"target": {"v": 1, "w": 1}, "observed": {"v": 1.001, "w": 0.89999999999999999999}}'
    hashes = set()
    for name, text in SAME_RULES.items():
        report = run([record], rules=write(name, text))
        assert report.rows("leaves", "status, unit") == [
            ("in_tolerance", "no"),
            ("in_tolerance", None),
        ]
        hashes.add(report.manifest["rules_hash"])
    assert len(hashes) == 1
    assert run([record]).manifest["rules_hash"] not in hashes


def entry(**options):
    return {"tolerances": [{"field": "/a"}, {"field": "/v", **options}]}


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (
            entry(tolerance=1),
            "tolerances[1].tolerance: unknown option; did you mean tolerance_abs?",
        ),
        ({"tolerance": []}, "tolerance: unknown option; did you mean tolerances?"),
        (
            entry(tolerance_abs=-1),
            "tolerances[1].tolerance_abs: expected greater than or equal to 0",
        ),
        (entry(tolerance_abs="0,2"), "tolerances[1].tolerance_abs: expected a number"),
        (entry(tolerance_abs=True), "tolerances[1].tolerance_abs: expected a number"),
        (entry(tolerance_ratio=2), "(the entry for /v)"),
        (entry(tolerance_abs=1, tolerance_seconds=1), "tolerances[1]: give at most one of"),
        (entry(min_abs=1), "tolerances[1]: min_abs needs a tolerance_ratio"),
        (entry(unit="x" * 33), "tolerances[1].unit"),
        ({"arrays": [{"field": "/a", "key": "id", "unordered": True}]}, "arrays[0]: give either"),
        ({"arrays": [{"field": "/a"}]}, "arrays[0]: give either"),
        ({"ignore_fields": ["pump.rpm"]}, "did you mean '/pump/rpm'?"),
        ({"ignore_fields": ["/a~b"]}, "ignore_fields[0]: in a pattern, write ~0"),
        ({"ignore_fields": "/a"}, "ignore_fields: expected a valid list"),
        ({"ignore_fields": ["/a"] * 10_001}, "at most 10000"),
        ({"max_fields": 1_000_001}, "max_fields"),
        ({"case_insensitive_strings": "yes"}, "case_insensitive_strings"),
        ({"overrides": [{"when": {"model": "a"}}]}, "overrides[0].when.model: no such label"),
        ({"allow_unexpected": "member"}, "allow_unexpected: expected true, false or members"),
        ([], "the top level: expected an object"),
    ],
)
@pytest.mark.parametrize("name", ["rules.json", "rules.yaml"])
def test_bad_rules_are_refused_before_any_work(cli, tmp_path, name, rules, message):
    outcome = cli(
        "run", "not-there.jsonl", "--out", "report", "--rules", write(name, json.dumps(rules))
    )
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "report").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.json", '{"max_fields": 5,}', "line 1 column 18"),
        ("r.json", '{"max_fields": 5, "max_fields": 6}', "twice"),
        ("r.json", '{"default_tolerance_ratio": NaN}', "finite"),
        ("r.json", '{"default_tolerance_ratio": 1e-999999999}', "range of a double"),
        ("r.json", "{}".encode("utf-16"), "save the file as UTF-8"),
        ("r.yaml", "max_fields: 5\nmax_fields: 6", "duplicate key"),
        ("r.yaml", "", "is empty"),
        ("r.toml", "\n", "is empty"),
        ("r.toml", "max_fields = ", "not valid TOML"),
    ],
)
def test_files_that_cannot_be_parsed(cli, name, content, message):
    outcome = cli("explain", write(name, content), "/a")
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err


def test_rules_that_did_nothing_are_named_with_their_mend(run):
    document = {"meta": {"seq": 1}, "pump": {"rpm": 1}, "dns": [1]}
    rules = {
        "ignore_fields": ["/meta", "/gone"],
        "tolerances": [{"field": "/pump.rpm"}, {"field": "/Pump/RPM"}, {"field": "/pump/*"}],
        "arrays": [{"field": "/dns/*", "unordered": True}],
        "overrides": [{"when": {"id": "other"}}],
    }
    assert run([pair("d", document, document)], rules=rules, labels={"id": "/doc_id"}).warnings == [
        "the pattern /pump.rpm of the rules matched no path; did you mean /pump/rpm?",
        "the pattern /Pump/RPM of the rules matched no path; did you mean /pump/rpm?",
        "the pattern /meta of the rules matched no path; did you mean /meta/*?",
        "the pattern /gone of the rules matched no path",
        "the pattern /dns/* of the rules matched no array; did you mean /dns?",
        "overrides[0] of the rules applied to no document",
    ]


@pytest.mark.parametrize(
    ("value", "rules", "warning"),
    [
        (
            [{"id": 1}],
            {"arrays": [{"field": "/s", "key": "name"}]},
            "no element of /s has a scalar at its key 'name'; its members are id",
        ),
        ([1], {"arrays": [{"field": "/s", "key": "id"}]}, "for scalars, use unordered: true"),
        (
            "900",
            {"tolerances": [{"field": "/s", "tolerance_ratio": 0.1}]},
            "the tolerance for /s never applied: its values are string, and it needs a number",
        ),
        (
            "2026-03-01T12:00:00",
            {"tolerances": [{"field": "/s", "tolerance_seconds": 60}]},
            "it needs two times with their offsets",
        ),
        (
            1772366400,
            {
                "overrides": [
                    {
                        "when": {"name": "x"},
                        "tolerances": [{"field": "/s", "tolerance_seconds": 60}],
                    }
                ]
            },
            "its values are number, and it needs two times",
        ),
        (
            1,
            {"tolerances": [{"field": "/s", "tolerance_abs": 1}], "ignore_fields": ["/s"]},
            "its paths are ignored, or won by other entries",
        ),
    ],
)
def test_an_entry_that_matched_and_never_applied_says_so(run, value, rules, warning):
    document = {"s": value, "name": "x"}
    (found,) = run(
        [pair("d", document, document)], rules=rules, labels={"name": "/target/name"}
    ).warnings
    assert warning in found


def test_a_tolerance_on_quoted_numbers_says_so(run):
    folder = FAULTS / "quoted"
    feeds = {"target": folder / "want.jsonl", "observed": folder / "have.jsonl"}
    (warning,) = run(**feeds, id_at="/id", rules=folder / "rules.json").warnings
    assert "/rpm never applied: its values are number against string" in warning


def test_an_entry_that_applied_once_or_had_no_chance_is_not_idle(run):
    rules = {
        "tolerances": [{"field": "/*", "tolerance_abs": 1}, {"field": "/gone", "tolerance_abs": 1}],
        "arrays": [{"field": "/s", "key": "id"}, {"field": "/empty", "unordered": True}],
    }
    document = {"s": [{"id": "a"}, {}], "empty": [], "v": 1}
    assert run([pair("d", document | {"gone": 1}, document)], rules=rules).warnings == []


def test_members_excuses_no_extra_element_of_the_targets_arrays(run):
    target = {"badges": ["a"], "none": [], "r": [{"x": 1}]}
    observed = {"badges": ["a", "b"], "none": ["z"], "r": [{"x": 1, "y": 2}, {"x": 3}], "log": [1]}
    report = run([pair("d", target, observed, allow_unexpected="members")])
    assert report.rows("leaves", "path", "deviates") == [("/badges/1",), ("/none/0",), ("/r/1/x",)]


def test_a_records_options_lie_over_overrides_which_lie_over_the_file(run):
    rules = {
        "default_tolerance_ratio": 0.1,
        "overrides": [
            {"when": {"model": [2, 3]}, "default_tolerance_ratio": 0.2},
            {"when": {"model": 3}, "default_tolerance_ratio": 0},
        ],
    }
    records = [pair(f"m{model}", {"v": 10}, {"v": 10}, model=model) for model in (1, 2, 3)]
    records.append(pair("own", {"v": 10}, {"v": 10}, model=3, default_tolerance_ratio=0.5))
    report = run(records, rules=rules, labels={"model": "/model"})
    assert report.rows("leaves", "doc_id, allowed") == [("m1", 1), ("m2", 2), ("m3", 0), ("own", 5)]
    assert report.rows("documents", "doc_id", "own_rules") == [("own",)]


def test_explain(cli):
    rules = {
        "tolerances": [{"field": "/s/*", "tolerance_abs": 1}, {"field": "/s/*/v", "unit": "V"}],
        "arrays": [{"field": "/s", "key": "id"}],
        "overrides": [{"when": {"model": "old"}, "ignore_fields": ["/s/*"]}],
    }
    file = write("rules.json", json.dumps(rules))
    assert cli("explain", file, "/s/a/v").out.splitlines() == [
        "path       /s/a/v",
        "array      the elements of /s are named by their member id",
        "ignored    no",
        "wins       tolerances[1] /s/*/v (unit V)",
        "loses      tolerances[0] /s/* (tolerance_abs 1): it has fewer literal segments",
        "numbers    within 1, from /s/*",
        "strings    equal",
        "unit       V",
    ]
    assert (
        "yes, by overrides[0].ignore_fields /s/*"
        in cli("explain", file, "/s/a/v", "--label", "model=old").out
    )


def test_the_schema_agrees_with_the_validation(cli):
    validator = jsonschema.Draft202012Validator(cli("schema").json)
    good = entry(tolerance_ratio=0.1, min_abs=1) | {"$schema": "s.json", "max_fields": 5000}
    assert validator.is_valid(good | {"overrides": [{"when": {"model": ["a", 2]}}]})
    assert (
        cli(
            "run",
            write_lines("f.jsonl", fleet(1)),
            "--out",
            "r",
            "--rules",
            write("r.json", json.dumps(good)),
        ).code
        == 0
    )
    for bad in (
        {"tolerance": []},
        entry(tolerance_ratio=2),
        entry(tolerance_abs="1"),
        {"max_fields": 0},
    ):
        assert not validator.is_valid(bad)
