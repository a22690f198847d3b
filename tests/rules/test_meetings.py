"""Where two options meet, neither lets a deviation slip past the other."""

import json

import polars as pl
import pytest

import pipeline
from tests.support import fleet, pair, write

FOLDED_USERS = {"arrays": [{"field": "/users", "key": "name"}], "case_insensitive_strings": True}
TERMS = {"until": "2099-01-01", "reason": "why"}


def leaves(target, observed, rules, *columns):
    """Those that are no element's key."""
    frame = pl.DataFrame([pair("d", json.dumps(target), json.dumps(observed))])
    found = pipeline.compare_pairs(frame, rules).filter(~pl.col("path").str.ends_with("/name"))
    return sorted(found.select("path", *(columns or ["status"])).rows())


def users(*elements):
    return {"users": [{"name": name} | members for name, members in elements]}


@pytest.mark.parametrize("member", ["ids", "when", "fields"])
@pytest.mark.parametrize("in_an_override", [False, True])
def test_a_selector_that_is_null_is_an_error(run, member, in_an_override):
    waivers = {"waivers": [{"ids": ["a"], "fields": ["/v"], member: None} | TERMS]}
    rules = {"overrides": [{"when": {"site": "a"}} | waivers]} if in_an_override else waivers
    with pytest.raises(pipeline.UsageError, match=rf"waivers\[0\].{member}: this is empty"):
        run(fleet(1), rules=rules, labels={"site": "/site"})


def test_an_override_whose_labels_are_commented_out_is_an_error(run):
    rules = write("rules.yaml", "overrides:\n- when:\n    # site: Oslo\n  allow_unexpected: true")
    with pytest.raises(pipeline.UsageError, match=r"overrides\[0\].when: this is empty"):
        run(fleet(1), rules=rules)


@pytest.mark.parametrize("pattern", ["/users/Straße/uid", "**/STRASSE/*", "^/users/STRASSE/u"])
@pytest.mark.parametrize(
    ("rules", "column", "value"),
    [
        (lambda p: {"tolerances": [{"field": p, "tolerance_abs": 1}]}, "deviates", False),
        (lambda p: {"expect": [{"field": p, "min": 2}]}, "deviates", False),
        (lambda p: {"critical_fields": [p]}, "severity", "critical"),
        (lambda p: {"secret_fields": [p]}, "target_value", "***"),
        (lambda p: {"waivers": [{"fields": [p]} | TERMS]}, "waiver", "why"),
    ],
)
def test_patterns_match_a_folded_name_in_any_case(pattern, rules, column, value):
    sides = users(("Straße", {"uid": 1})), users(("STRASSE", {"uid": 2}))
    found = leaves(*sides, FOLDED_USERS | rules(pattern), column)
    assert [row[1] for row in found if row[0].endswith("/uid")] == [value]


def test_keys_and_names_that_are_not_folded_stay_exact():
    rules = {"ignore_fields": ["/users/Ops/uid", "/users/*/Shell"]}
    keys, names = {"users": {"ops": {"uid": 1}}}, users(("ops", {"uid": 1, "shell": "sh"}))
    assert leaves(keys, keys, FOLDED_USERS | rules) == [("/users/ops/uid", "in_tolerance")]
    assert leaves(names, names, FOLDED_USERS | rules) == [("/users/ops/shell", "in_tolerance")]
    assert len(leaves(names, names, {"arrays": FOLDED_USERS["arrays"]} | rules)) == 2


@pytest.mark.parametrize(
    ("observed", "row"),
    [
        (users(("GUEST", {})), ("/users/guest", "unexpected_in_observed")),
        (users(), ("/users/guest", "in_tolerance")),
        ({}, ("/users/guest", "in_tolerance")),
        ({"users": {"Guest": {"uid": 1}}}, ("/users/Guest", "unexpected_in_observed")),
        ({"users": {"guest": 1}}, ("/users/Guest", "in_tolerance")),
    ],
)
def test_an_expectation_has_one_row_at_the_name_as_the_pair_spells_it(observed, row):
    rules = FOLDED_USERS | {"expect": [{"field": "/users/Guest", "present": False}]}
    found = leaves({}, observed, rules, "status", "expected")
    assert [one[:2] for one in found if one[2]] == [row]


def test_an_array_below_a_folded_name_is_named():
    arrays = [*FOLDED_USERS["arrays"], {"field": "/users/Ops/groups", "unordered": True}]
    sides = (users(("Ops", {"groups": groups})) for groups in ([1, 2], [2, 1]))
    assert {status for _, status in leaves(*sides, FOLDED_USERS | {"arrays": arrays})} == {
        "in_tolerance"
    }


def test_a_second_element_of_one_name_escapes_no_policy():
    rules = {
        "arrays": [{"field": "/users", "key": "name"}],
        "allow_unexpected": True,
        "expect": [
            {"field": "/users/ops/keys", "present": False},
            {"field": "/users/ops/uid", "min": 1},
        ],
        "critical_fields": ["/users/ops/sudo"],
        "forbid_unexpected": ["/users/ops/sudo"],
        "ignore_fields": ["/users/ops/note"],
    }
    observed = users(("ops", {"uid": 5}), ("ops", {"sudo": True, "keys": ["k"], "note": 1}))
    assert leaves({}, observed, rules, "deviates", "severity") == [
        ("/users/ops/keys", False, None),
        ("/users/ops/uid", False, None),
        ("/users/ops~#2/keys", True, "major"),
        ("/users/ops~#2/keys/0", False, "major"),
        ("/users/ops~#2/note", False, "major"),
        ("/users/ops~#2/sudo", True, "critical"),
        ("/users/ops~#2/uid", True, "major"),
    ]


@pytest.mark.parametrize(
    ("may_be_empty", "status"),
    [
        ("/*", "unexpected_in_observed"),
        ("/acl/*", "unexpected_in_observed"),
        ("/acl/b", "in_tolerance"),
    ],
)
def test_the_better_pattern_says_whether_an_empty_extra_is_forbidden(may_be_empty, status):
    rules = {"forbid_unexpected": ["/acl/*"], "empty_equals_absent": [may_be_empty, "**/a"]}
    assert leaves({"acl": {"a": []}}, {"acl": {"b": None}}, rules) == [
        ("/acl/a", "in_tolerance"),
        ("/acl/b", status),
    ]


@pytest.mark.parametrize(
    ("target", "observed", "row"),
    [
        ({"v": 5}, {"v": 4}, ("out_of_tolerance", ">= target and <= 9")),
        ({}, {"v": 4}, ("in_tolerance", "<= 9")),
        ({"v": None}, {"v": 10}, ("out_of_tolerance", "<= 9")),
        ({}, {}, ("missing_in_observed", "<= 9")),
    ],
)
def test_a_fixed_bound_holds_where_the_target_gives_none(target, observed, row):
    rules = {"expect": [{"field": "/v", "min": "target", "max": 9}]}
    assert leaves(target, observed, rules, "status", "expected") == [("/v", *row)]


def test_a_regular_expression_may_end_in_a_comment():
    rules = {
        "ignore_fields": ["^(?x) /tmp  # scratch"],
        "expect": [{"field": "/*", "matches": "(?x) a+ | b  # one of two"}],
    }
    assert leaves({}, {"tmp": "", "x": "aa", "y": "aab", "z": "b\n"}, rules) == [
        ("/x", "in_tolerance"),
        ("/y", "out_of_tolerance"),
        ("/z", "out_of_tolerance"),
    ]
