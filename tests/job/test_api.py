"""The public Python interface."""

import polars as pl
import pytest

import pipeline
from tests.support import pair


def test_every_public_name_is_there_and_documented():
    assert all(getattr(pipeline, name).__doc__ for name in pipeline.__all__)


def test_compare_pairs_gives_the_leaves_table(run):
    records = [
        pair("a", {"v": 4.0, "w": [1]}, {"v": 4.2, "w": []}),
        pair("b", {"v": 1.0, "w": []}, {"v": 2.0, "w": [1]}),
    ]
    rules = {"tolerances": [{"field": "/v", "tolerance_abs": 0.2, "unit": "bar"}]}
    leaves = pipeline.compare_pairs(pl.DataFrame(records), rules)
    assert leaves.sort("doc_id", "path").to_dicts() == run(records, rules=rules).leaves()
    assert set(leaves.dtypes) == {pl.String, pl.Boolean, pl.Float64}
    assert pipeline.compare_pairs(pl.DataFrame(records).clear()).schema == leaves.schema


def test_compare_pairs_names_every_bad_row():
    records = [pair("a", "{}", "{}"), pair("a", "{}", "{}"), pair("b", "{", "{}")]
    with pytest.raises(pipeline.UsageError, match=r"(?s)row 2: duplicate_id.*row 3: invalid_json"):
        pipeline.compare_pairs(pl.DataFrame(records))


def test_compare_pairs_gives_the_warnings_of_diff():
    pairs = pl.DataFrame([pair("a", '{"rpm": 1}', '{"rpm": 1}'), pair("b", "{}", "{}")])
    with pytest.warns(pipeline.TwindiffWarning) as caught:
        pipeline.compare_pairs(pairs, {"ignore_fields": ["/RPM"]})
    assert [str(one.message) for one in caught] == [
        "1 of 2 documents have no target leaf left to judge",
        "the pattern /RPM of the rules matched no path; did you mean /rpm?",
    ]


def test_explode_documents():
    frame = pl.DataFrame({"state": ['{"a/b": [1.50, {}], "s": "x"}', "{}"]})
    assert sorted(pipeline.explode_documents(frame, "state").rows()) == [
        ("frame:1", "/a~1b/0", "1.50", "number"),
        ("frame:1", "/a~1b/1", "{}", "object"),
        ("frame:1", "/s", "x", "string"),
    ]
