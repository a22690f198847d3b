"""Keeps the ids that an earlier release gave to a date's problems, as tickets go by them.

That release may have grouped by other rules. So where a state replaces one of that release, each
open deviation gets the problem that it had there. The new state says that it `inherits`, and hands
the ids on in turn if it is ever worked out again.
"""

import io
from collections.abc import Iterable, Iterator

import polars as pl

from pipeline.history.frames import no_rows
from pipeline.history.kinds import DEVIATION
from pipeline.history.leaves import IS_NUMBERED, KEY
from pipeline.history.problems import IS_OPEN
from pipeline.history.state_folders import checksum
from pipeline.history.tables import EPISODES
from pipeline.support.storage import Location

_COLUMNS = ["doc_id", "path", "problem_id"]
FIRST_KEY = pl.col("path").cast(pl.String).str.extract("^/([^/]*)").fill_null("")
"""A later key may be named after a secret, and then changes when it is masked."""


def ids_in(drift_files: Iterable[tuple[Location, str]]) -> Iterator[pl.DataFrame]:
    """Takes files with their checksums. Yields the problem of each deviation in the intact ones."""
    none = no_rows(EPISODES)[_COLUMNS]
    yield none
    for file, wanted in drift_files:
        if checksum(content := file.read()) == wanted:
            rows = pl.scan_parquet(io.BytesIO(content))
            if "problem_id" in rows.collect_schema():
                rows = rows.filter("deviates").select(_COLUMNS).drop_nulls()
                yield from rows.cast(none.schema).collect_batches()


def with_inherited_ids(
    assigned: pl.DataFrame, changes: pl.DataFrame, inherited: pl.DataFrame
) -> pl.DataFrame:
    """Takes one partition of each. Deviations that `assigned` leaves where they were move too."""
    rows = changes.with_row_index("row").filter(IS_OPEN)
    inherited = inherited.rename({"problem_id": "inherited"})
    # An element that has become secret since has a number in place of its name.
    near = [pl.col("device"), FIRST_KEY]
    renamed = inherited.join(rows, KEY, "anti").sort("path")
    renamed = renamed.group_by(near).agg(pl.col("inherited").first())
    masked = rows.filter(IS_NUMBERED).join(inherited, KEY, "anti")
    masked = masked.join(renamed, left_on=near, right_on=KEY)
    given = pl.concat([rows.join(inherited, KEY), masked], how="diagonal")

    assigned = assigned.join(given["row", "inherited"], "row", "left")
    moved = given.join(assigned, "row", "anti")[*DEVIATION, "problem_id", "inherited"]
    is_elsewhere = pl.col("problem_id").ne_missing(pl.coalesce("inherited", "problem_id"))
    return (
        pl.concat([assigned, moved.filter(is_elsewhere)], how="diagonal")
        .with_columns(
            problem_id=pl.coalesce("inherited", "problem_id"),
            is_gain=is_elsewhere | pl.col("is_gain"),
        )
        .drop("inherited")
    )
