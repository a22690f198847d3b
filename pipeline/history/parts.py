"""Finds the objects and elements that are all missing, or all unexpected. Each is a part.

A report has rows for leaves alone. So `/memory/a3` is missing if as many leaves below it are
missing as the device has there.
"""

from collections.abc import Callable
from itertools import count

import polars as pl

_IS_ONE_SIDED = pl.col("status").is_in(["missing_in_observed", "unexpected_in_observed"])
_PATH = pl.col("path").cast(pl.String)

PART = _PATH.str.split("/").list.head(pl.col("part_depth") + 1).list.join("/")
"""The part that a row lies in. Its depth is stored, as a path might have to be masked later."""


def part_depths(rows: pl.DataFrame, leaves_of: Callable[[pl.Series], pl.DataFrame]) -> pl.Series:
    """Returns the `part_depth` of each row: 2 for the leaves of `/memory/a3`, if that is a part.

    `leaves_of` takes some ids, and returns the `doc_id` and `path` of all their leaves. If it can
    only give all the paths of the fleet, fewer parts are found, but no wrong one.
    """
    depths = pl.repeat(None, len(rows), dtype=pl.Int64, eager=True).alias("part_depth")
    some = rows["doc_id", "path", "status"].with_row_index("row").filter(_IS_ONE_SIDED)
    some, leaves = some.with_columns(in_outer_part=pl.lit(None, pl.UInt32)), None
    for depth in count(1):
        part = _PATH.str.extract(f"^((?:/[^/]*){{{depth}}})/")
        some = some.with_columns(part=part).drop_nulls("part")
        some = some.with_columns(pl.len().over("doc_id", "part", "status").alias("len"))
        # A part of a part is wanted only if it has all the same leaves, as it then says more.
        some = some.filter(
            pl.col("len") > 1, (pl.col("len") == pl.col("in_outer_part")).fill_null(True)
        )
        if some.is_empty():
            break
        leaves = leaves_of(some["doc_id"].unique()) if leaves is None else leaves
        key = ["doc_id", "part"] if "doc_id" in leaves else ["part"]
        leaves = leaves.with_columns(part=part).join(some, key, "semi")
        sizes = leaves.group_by(key).len().with_columns(in_outer_part="len")
        some = some.drop("in_outer_part").join(sizes, [*key, "len"], "left", maintain_order="left")
        depths.scatter(some.drop_nulls("in_outer_part")["row"], depth)
    return depths
