"""Joins the two sides of the long table on their paths."""

import polars as pl

from pipeline.engine.explode.documents import NO_VALUE, REORDERED
from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import collect

TARGET_IS_LEAF = pl.col("target_slot") != NO_VALUE
OBSERVED_IS_LEAF = pl.col("observed_slot") != NO_VALUE
TYPES_DIFFER = (pl.col("target_type") != pl.col("observed_type")).fill_null(False)
IS_JOINED = TARGET_IS_LEAF | OBSERVED_IS_LEAF | TYPES_DIFFER

_KEY = ["template", "path"]
_SLOTS = pl.col("target_slot", "observed_slot")
_MAX_ROWS_WITHOUT_STREAMING = 2000
"""The streaming engine joins in half the time, but starting it adds 7% to a small request."""


def join(table: LongTable) -> pl.DataFrame:
    """Returns a row for each `template` and `path` that is a leaf, or has two different types.

    Each side has a type, which is null where it lacks the path, and a slot. A template's rows
    are in the order of its target, with those that only the observed document has at the end.
    """
    target, observed = table.target, table.observed
    if table.ordered_elements is not None:
        slot = pl.lit(REORDERED, target["slot"].dtype)
        arrays = _find_reordered_arrays(table.ordered_elements).with_columns(slot=slot)
        target, observed = (side.update(arrays, on=_KEY) for side in (target, observed))
    left, right = _prefix_columns(target, "target"), _prefix_columns(observed, "observed")
    joined = left.join(right, on=_KEY, how="full", coalesce=True, maintain_order="left_right")
    joined = joined.with_columns_seq(_SLOTS.fill_null(NO_VALUE)).filter(IS_JOINED)
    is_large = len(table.target) > _MAX_ROWS_WITHOUT_STREAMING
    rows = joined.collect(engine="streaming") if is_large else collect(joined)
    return rows.sort("template", maintain_order=True).rechunk()


def _find_reordered_arrays(elements: pl.DataFrame) -> pl.DataFrame:
    """Returns the `ordered` arrays whose shared elements stand in two different orders."""
    observed = elements.filter("is_observed").select(*_KEY, rank=pl.int_range(pl.len()))
    shared = elements.filter(is_observed=False).join(observed, _KEY, maintain_order="left")
    goes_back = pl.col("rank").diff().over("template", "array") < 0
    return shared.filter(goes_back).select("template", path="array").unique()


def _prefix_columns(rows: pl.DataFrame, side: str) -> pl.LazyFrame:
    return rows.lazy().select(*_KEY, pl.col("type", "slot").name.prefix(f"{side}_"))
