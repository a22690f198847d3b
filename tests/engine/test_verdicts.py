"""The columns of a row, at the edges of arithmetic, text and time."""

import json

import polars as pl
import pytest

import pipeline
from tests.support import pair


def leaf(target, observed, **tolerance):
    pairs = pl.DataFrame([pair("d", f'{{"v": {target}}}', f'{{"v": {observed}}}')])
    rules = {"tolerances": [{"field": "/v", **tolerance}]}
    (row,) = pipeline.compare_pairs(pairs, rules).to_dicts()
    return row


@pytest.mark.parametrize(
    ("target", "observed", "tolerance", "deviates", "delta", "allowed"),
    [
        ("4", "4.15", {"tolerance_abs": 0.2}, False, 0.15, 0.2),
        ("4.0", "4.2", {"tolerance_abs": 0.2}, False, 0.2, 0.2),
        ("4.0", "4.2000000000000001", {"tolerance_abs": 0.2}, True, 0.2000000000000001, 0.2),
        ("9007199254740992", "9007199254740993", {}, True, 1, 0),
        ("1700000000000000000", "1700000000000000123", {"tolerance_abs": 1e6}, False, 123, 1e6),
        ("1", f"1.{'0' * 400}1", {}, True, 5e-324, 0),
        ("-100", "-50", {"tolerance_ratio": 0.5}, False, 50, 50),
        ("0", "0.004", {"tolerance_ratio": 0.01, "min_abs": 0.004}, False, 0.004, 0.004),
        ("0e999999999999999999999", "0", {}, False, 0, 0),
        ("NaN", "1", {"tolerance_abs": 9}, True, None, None),
        ("Infinity", "Infinity", {"tolerance_ratio": 1}, False, None, None),
        (
            '"2026-03-01T12:00:00.2Z"',
            '"2026-03-01T13:00:00.5+01:00"',
            {"tolerance_seconds": 0.3},
            False,
            0.3,
            0.3,
        ),
        (
            '"2016-12-31T23:59:60Z"',
            '"2016-12-31T23:59:59Z"',
            {"tolerance_seconds": 1},
            False,
            -1,
            1,
        ),
        (
            '"2026-03-01T12:00:00Z"',
            '"2026-03-01T12:00:00.000000001Z"',
            {"tolerance_seconds": 0},
            True,
            1e-9,
            0,
        ),
        (
            '"2026-03-01T12:00:00"',
            '"2026-03-01T12:00:01"',
            {"tolerance_seconds": 5},
            True,
            None,
            None,
        ),
    ],
)
def test_delta_and_allowed(target, observed, tolerance, deviates, delta, allowed):
    row = leaf(target, observed, **tolerance)
    assert (row["deviates"], row["delta"], row["allowed"]) == (deviates, delta, allowed)


def test_numbers_are_kept_as_written():
    row = leaf("1.50E+3", "1500.000")
    assert (row["target_value"], row["observed_value"]) == ("1.50E+3", "1500.000")


@pytest.mark.parametrize("number", ["1e999", "-1e999", "1e-400", "1e99999999999999999999999"])
def test_a_number_beyond_a_double_is_never_rounded_into_a_verdict(run, number):
    beyond = f'{{"doc_id": "far", "target": {{"v": 0, "w": 1}}, "observed": {{"v": {number}}}}}'
    report = run([beyond, pair("near", {"v": 1}, {"v": 1})])
    assert report.rejects() == [(1, "far", "too_large")]
    assert report.statuses() == [("near", "/v", "in_tolerance")]


def test_unit_is_the_winners_but_the_tolerance_may_be_anothers(run):
    entries = [{"field": "/p/*", "tolerance_abs": 5, "unit": "bar"}, {"field": "/p/a"}]
    report = run(
        [pair("d", {"p": {"a": 1, "b": 1}}, {"p": {"a": 2}})], rules={"tolerances": entries}
    )
    assert report.rows("leaves", "path, allowed, unit, rule") == [
        ("/p/a", 5, None, "/p/*"),
        ("/p/b", None, "bar", None),
    ]


def test_pairs_of_one_shape_are_keyed_by_their_own_values(run):
    def sensors(*ids):
        return {"s": [{"id": id_, "taps": [{"n": id_}]} for id_ in ids]}

    rules = {
        "arrays": [{"field": "/s", "key": "id"}, {"field": "/s/b/taps", "key": "n"}],
        "ignore_fields": ["/s/*/id"],
    }
    report = run(
        [pair(1, sensors("a"), sensors("a")), pair(2, sensors("b"), sensors("b"))], rules=rules
    )
    assert report.rows("leaves", "doc_id, path") == [("1", "/s/a/taps/0/n"), ("2", "/s/b/taps/b/n")]


def test_a_repeated_empty_name_never_meets_an_element_with_no_name(run):
    document = {"a": ["", "", {}, []], "b": ["", ""]}
    rules = {"arrays": [{"field": "/*", "unordered": True}]}
    rows = run([pair("d", document, document)], rules=rules).rows("leaves", "path, target_value")
    assert dict(rows) == {
        "/a/": "",
        "/a/~#1": "{}",
        "/a/~#2": "[]",
        "/a/~#3": "",
        "/b/": "",
        "/b/~#2": "",
    }


def test_only_deviations_keeps_what_is_near_its_limit_and_every_count(run):
    target = dict.fromkeys(["equal", "easy", "near", "over"], 1) | {"text": "a"}
    records = [pair("d", target, target | {"easy": 1.079, "near": 1.08, "over": 2})]
    rules = {"tolerances": [{"field": "/*", "tolerance_abs": 0.1}]}
    whole = run(records, rules=rules).tables()
    short = run(records, rules=rules, only_deviations=True)
    assert short.rows("leaves", "path") == [("/near",), ("/over",)]
    assert (short.rows("documents"), short.rows("paths")) == (whole["documents"], whole["paths"])


def test_short_numbers_subtract_exactly_in_a_batch_of_nothing_else():
    pairs = pl.DataFrame([pair(number, '{"v": 4}', '{"v": 3.96}') for number in range(3)])
    assert pipeline.compare_pairs(pairs)["delta"].to_list() == [-0.04] * 3


def test_keys_of_any_length_are_told_from_values():
    """The cutting takes 64 characters at a time, and a long key reaches over several such words."""
    documents = [{"k" * length: "v" * length, "next": length} for length in range(1, 200)]
    frame = pl.DataFrame({"doc_id": range(199), "document": map(json.dumps, documents)})
    assert pipeline.explode_documents(frame).select("path", "value").rows() == [
        (f"/{key}", str(value)) for document in documents for key, value in document.items()
    ]
