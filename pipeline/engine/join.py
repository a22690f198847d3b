"""Joins the two sides of the long table on their paths."""

import polars as pl

from pipeline.engine.explode.documents import NO_VALUE
from pipeline.engine.explode.table import LongTable

TARGET_IS_LEAF = pl.col("target_slot") != NO_VALUE
OBSERVED_IS_LEAF = pl.col("observed_slot") != NO_VALUE
TYPES_DIFFER = (pl.col("target_type") != pl.col("observed_type")).fill_null(False)
IS_JOINED = TARGET_IS_LEAF | OBSERVED_IS_LEAF | TYPES_DIFFER


def join(table: LongTable) -> pl.DataFrame:
    """Returns a row for each `template` and `path` that is a leaf, or has two different types.

    Each side has a type, which is null where it lacks the path, and a slot. A template's rows
    are in the order of its target, with those that only the observed document has at the end.
    """
    target = table.target.lazy().select("template", "path", target_type="type", target_slot="slot")
    observed = table.observed.lazy().rename({"type": "observed_type", "slot": "observed_slot"})
    joined = (
        target.join(
            observed,
            on=["template", "path"],
            how="full",
            coalesce=True,
            maintain_order="left_right",
        )
        .with_columns(pl.col("target_slot", "observed_slot").fill_null(NO_VALUE))
        .filter(IS_JOINED)
        # This engine's join takes two thirds of the time of the other's.
        .collect(engine="streaming")
    )
    return joined.sort("template", maintain_order=True).rechunk()
