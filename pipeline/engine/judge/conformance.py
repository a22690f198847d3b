"""The last step: decides which rows count against their document.

The steps before it go by types, values and rules, and cannot tell two devices apart. Whatever
depends on which device a row is of, or on the night, belongs here.
"""

from dataclasses import dataclass
from datetime import date

import polars as pl
import pyarrow as pa


@dataclass(frozen=True)
class Context:
    pairs: pa.Table
    """By `pair`: its `doc_id`, its `labels`, and all else that was read with it."""
    run_date: date


def decide(rows: pl.DataFrame, context: Context) -> pl.DataFrame:
    """Adds `deviates`."""
    deviates = (pl.col("status") != "in_tolerance") & ~pl.col("is_excused")
    return rows.with_columns(deviates=deviates).drop("is_excused")
