"""The report's tables, and their rows for one comparison."""

from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Ints, factorize
from pipeline.base.report_format import NEAR_LIMIT
from pipeline.base.vocabulary import STATUS_NAMES, TYPE_NAMES, Status
from pipeline.engine.compare import Comparison

WORD = pa.dictionary(pa.int32(), pa.large_string())
"""Text with few distinct values, which Parquet can write without looking at each row."""

COUNTS = (*STATUS_NAMES, "deviations")

SCHEMAS = {
    "leaves": pa.schema(
        [
            *(pa.field(name, WORD, nullable=False) for name in ("doc_id", "path", "status")),
            pa.field("deviates", pa.bool_(), nullable=False),
            *((name, WORD) for name in ("target_type", "observed_type")),
            *((name, pa.string_view()) for name in ("target_value", "observed_value")),
            *((name, pa.float64()) for name in ("delta", "allowed")),
            *((name, WORD) for name in ("unit", "rule")),
        ]
    ),
    "documents": pa.schema(
        [
            ("doc_id", pa.string()),
            ("conforms", pa.bool_()),
            *((name, pa.int64()) for name in STATUS_NAMES),
            ("own_rules", pa.bool_()),
            ("labels", pa.map_(pa.string(), pa.string())),
            ("deviations", pa.int64()),
        ]
    ),
    "paths": pa.schema([("path", pa.large_string()), *((name, pa.int64()) for name in COUNTS)]),
    "rejects": pa.schema(
        [
            ("source", pa.string()),
            ("record", pa.int64()),
            *((name, pa.string()) for name in ("doc_id", "reason", "message")),
        ]
    ),
}

_IS_WORTH_A_LOOK = (pl.col("status") != Status.IN_TOLERANCE) | (
    (pl.col("allowed") > 0) & (pl.col("delta").abs() >= NEAR_LIMIT * pl.col("allowed"))
)


class Tables(NamedTuple):
    leaves: pa.Table
    documents: pa.Table
    paths: pa.Table
    rejects: pa.Table


def tables_of(comparison: Comparison, *, only_deviations: bool = False) -> Tables:
    rows = comparison.rows
    shown = rows.filter(_IS_WORTH_A_LOOK) if only_deviations else rows
    return Tables(
        _leaves(shown, comparison), _documents(comparison), _paths(comparison), _rejects(comparison)
    )


def _leaves(rows: pl.DataFrame, comparison: Comparison) -> pa.Table:
    def words(codes: str, spellings: pa.Array) -> pa.Array:
        indices = rows[codes].to_physical().to_arrow().cast(pa.int32(), safe=False)
        return pa.DictionaryArray.from_arrays(
            indices, spellings.cast(pa.large_string()), safe=False
        )

    def as_is(name: str) -> pa.Array:
        return rows[name].to_arrow(compat_level=pl.CompatLevel.newest())

    path, used = factorize(rows["path"].to_numpy())
    rows = rows.with_columns(path=path)
    columns = [
        words("pair", comparison.records["doc_id"].combine_chunks()),
        words("path", comparison.paths.take(used)),
        words("status", pa.array(STATUS_NAMES)),
        as_is("deviates"),
        *(words(name, pa.array(TYPE_NAMES)) for name in ("target_type", "observed_type")),
        *map(as_is, ("target_value", "observed_value", "delta", "allowed")),
        *(words(name, as_is(name).dictionary) for name in ("unit", "field")),
    ]
    return pa.table(columns, schema=SCHEMAS["leaves"])


def _documents(comparison: Comparison) -> pa.Table:
    records = comparison.records
    counts = _counts(comparison.rows, "pair", len(records))
    columns = {name: records[name] for name in ("doc_id", "labels")} | counts
    columns |= {"conforms": counts["deviations"] == 0, "own_rules": records["options"].is_valid()}
    table = pa.table(columns, schema=SCHEMAS["documents"])
    return table.filter(~np.isin(np.arange(len(records)), list(comparison.faults)))


def _paths(comparison: Comparison) -> pa.Table:
    counts = _counts(comparison.rows, "path", len(comparison.paths))
    used = np.flatnonzero(sum(counts[name] for name in STATUS_NAMES))
    columns = [comparison.paths.take(used), *(counts[name][used] for name in COUNTS)]
    return pa.table(columns, schema=SCHEMAS["paths"])


def _rejects(comparison: Comparison) -> pa.Table:
    pairs = sorted(comparison.faults)
    places = comparison.records.select(["source", "record", "doc_id"]).take(
        pa.array(pairs, pa.int64())
    )
    faults = [comparison.faults[pair] for pair in pairs]
    why = [[fault.reason for fault in faults], [fault.message for fault in faults]]
    return pa.table([*places.columns, *why], schema=SCHEMAS["rejects"])


def _counts(rows: pl.DataFrame, owner: str, owners: int) -> dict[str, Ints]:
    """Most rows are in tolerance, so those are counted as what the others leave over."""
    others = rows.select(owner, "status", "deviates").filter(
        pl.col("status") != Status.IN_TOLERANCE
    )
    cells = others[owner].to_numpy() * np.int64(len(Status)) + others["status"].to_numpy()
    by_status = np.bincount(cells, minlength=owners * len(Status)).reshape(owners, len(Status))
    in_all = np.bincount(rows[owner], minlength=owners)
    by_status[:, Status.IN_TOLERANCE] = in_all - by_status.sum(axis=1)
    deviations = np.bincount(others.filter("deviates")[owner], minlength=owners)
    return dict(zip(COUNTS, [*by_status.T, deviations], strict=True))
