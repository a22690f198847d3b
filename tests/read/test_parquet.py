"""What each Parquet type means."""

import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from tests.support import FAULTS, sql

NOON = datetime(2026, 3, 1, 12, 0, 0, 500_000)
VALUES = {
    "float32": (pa.array([4.15], pa.float32()), "number", "4.15"),
    "float16": (pa.array(np.array([0.1], np.float16)), "number", "0.1"),
    "infinity": (pa.array([float("-inf")]), "number", "-Infinity"),
    "nan": (pa.array([float("nan")], pa.float32()), "number", "NaN"),
    "uint64": (pa.array([2**64 - 1], pa.uint64()), "number", "18446744073709551615"),
    "decimal": (pa.array([Decimal("1E-20")], pa.decimal256(50, 21)), "number", f"0.{'0' * 19}10"),
    "boolean": (pa.array([True]), "boolean", "true"),
    "text": (pa.array(['"\\\n東']), "string", '"\\\n東'),
    "dictionary": (pa.array(["a"]).dictionary_encode(), "string", "a"),
    "binary": (pa.array([b"\xff\0"]), "string", "/wA="),
    "uuid": (pa.array([uuid.UUID(int=1).bytes], pa.uuid()), "string", str(uuid.UUID(int=1))),
    "date": (pa.array([date(2026, 3, 1)]), "string", "2026-03-01"),
    "time": (pa.array([time(12, 0, 10)], pa.time64("us")), "string", "12:00:10"),
    "local": (pa.array([NOON]), "string", "2026-03-01T12:00:00.5"),
    "zoned": (
        pa.array([NOON.replace(tzinfo=UTC)], pa.timestamp("ns", "Asia/Tokyo")),
        "string",
        "2026-03-01T12:00:00.5Z",
    ),
    "nanoseconds": (
        pa.array([1], pa.timestamp("ns", "UTC")),
        "string",
        "1970-01-01T00:00:00.000000001Z",
    ),
    "json": (pa.array(["1.50"], pa.json_()), "number", "1.50"),
    "no json": (pa.array(['1, "x": 2'], pa.json_()), "string", '1, "x": 2'),
    "empty list": (pa.array([[]], pa.list_(pa.int8())), "array", "[]"),
    "empty map": (pa.array([[]], pa.map_(pa.int8(), pa.int8())), "object", "{}"),
}


def write_pairs(side, rows=1, **options):
    side = pa.concat_arrays([side] * rows)
    pq.write_table(
        pa.table({"doc_id": range(len(side)), "target": side, "observed": side}),
        "f.parquet",
        **options,
    )
    return "f.parquet"


def struct(**fields):
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


@pytest.mark.parametrize("rows", [1, 1000], ids=["as text", "in Arrow"])
@pytest.mark.parametrize(("array", "type_", "text"), VALUES.values(), ids=VALUES)
def test_values(run, array, type_, text, rows):
    report = run(inputs=write_pairs(struct(v=array), rows))
    assert report.rows("leaves", "DISTINCT status, target_type, target_value") == [
        ("in_tolerance", type_, text)
    ]


def test_null_is_absent_in_a_struct_and_null_in_a_list_or_map(run):
    nulls = {"field": pa.array([None], pa.int8()), "list": pa.array([[None, 1]])}
    side = struct(**nulls, map=pa.array([[(7, None)]], pa.map_(pa.int8(), pa.string())))
    rows = run(inputs=write_pairs(side)).rows("leaves", "path, target_value")
    assert rows == [("/list/0", "null"), ("/list/1", "1"), ("/map/7", "null")]


@pytest.mark.parametrize(
    ("moment", "text"),
    [
        (pa.array([datetime(9999, 12, 31, 3)]), "9999-12-31T03:00:00Z"),
        (pa.array([1], pa.timestamp("ns")), "1970-01-01T00:00:00.000000001Z"),
    ],
)
def test_sparks_legacy_timestamps_neither_wrap_nor_lose_digits(run, moment, text):
    file = write_pairs(struct(v=moment), use_deprecated_int96_timestamps=True, store_schema=False)
    assert run(inputs=file).rows("leaves", "target_value") == [(text,)]


@pytest.mark.parametrize("rows", [1, 1000])
def test_legacy_timestamps_are_in_utc_at_any_depth(run, rows):
    side = struct(
        before=pa.array(["1"], pa.json_()) if rows == 1 else pa.array([1]),
        list=pa.array([[{"at": NOON}]]),
        map=pa.array([[("at", NOON)]], pa.map_(pa.string(), pa.timestamp("us"))),
    )
    file = write_pairs(side, rows, use_deprecated_int96_timestamps=True, store_schema=False)
    assert run(inputs=file).rows("leaves", "DISTINCT path, target_value") == [
        ("/before", "1"),
        ("/list/0/at", "2026-03-01T12:00:00.5Z"),
        ("/map/at", "2026-03-01T12:00:00.5Z"),
    ]


def test_time_tolerances_apply_to_what_spark_writes(run):
    rules = {"tolerances": [{"field": "/*", "tolerance_seconds": 60}]}
    report = run(inputs=FAULTS / "int96-10s.parquet", rules=rules)
    assert report.rows("leaves", "status, abs(delta)") == [("in_tolerance", 10)]


def test_a_legacy_timestamp_that_readers_disagree_on_is_refused(run):
    side = struct(v=pa.array([9 * 10**18], pa.timestamp("us")))
    with pytest.raises(pipeline.UsageError, match="column 'target' of type INT96"):
        run(inputs=write_pairs(side, use_deprecated_int96_timestamps=True, store_schema=False))


@pytest.mark.parametrize("rows", [1, 1000])
def test_a_type_that_cannot_be_read_is_named(run, rows):
    with pytest.raises(pipeline.UsageError, match=r"column 'target' .* duration\[s\]"):
        run(inputs=write_pairs(struct(v=pa.array([1], pa.duration("s"))), rows))


def test_a_type_that_arrow_lacks_is_named_and_not_retried(run):
    pl.DataFrame({"wide": pl.Series([1], dtype=pl.Int128)}).write_parquet("f.parquet")
    with pytest.raises(pipeline.UsageError, match="column 'wide' of type Int128"):
        run(inputs="f.parquet")


def test_infinite_dates(run):
    side = "{'a': 'infinity'::DATE, 'b': '-infinity'::TIMESTAMPTZ}"
    sql(f"COPY (SELECT {side} AS target, '{{}}' AS observed) TO 'f.parquet'")
    values = run(inputs="f.parquet").rows("leaves", "target_value")
    assert values == [("-infinity",), ("infinity",)]


def test_options_and_bad_rows(run):
    table = {
        "doc_id": ["own", "plain", "broken", "absent"],
        "target": [b'{"v": 1}', b'{"v": 1}', b'{"v": "\xff"}', None],
        "observed": [{"v": 2}] * 4,
        "tolerances": [[{"field": "/v", "tolerance_abs": 1.0, "unit": None}], None, None, None],
        "unread": pa.array([1] * 4, pa.duration("s")),
    }
    pq.write_table(pa.table(table), "f.parquet")
    report = run(inputs="f.parquet")
    assert report.rows("documents", "doc_id, conforms, own_rules") == [
        ("own", True, True),
        ("plain", False, False),
    ]
    assert report.rejects() == [(3, "broken", "invalid_json"), (4, "absent", "invalid_record")]
