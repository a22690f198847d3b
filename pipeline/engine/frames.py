"""What the engine's Polars frames have in common: types, helpers and limits on their size.

Paths, types and statuses are enums: they print as text, and are joined and copied as integers. Work
is done once for a group of pairs, and then repeated for each pair:

>>> rows = pl.DataFrame({"group": [0, 0, 1], "path": ["/a", "/b", "/c"]})
>>> repeat_for_pairs(rows, "group", np.array([1, 0, 1])).select("pair", "path").rows()
[(1, '/a'), (1, '/b'), (0, '/c'), (2, '/c')]
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import TypeVar

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import Bools, Ints, join_indices
from pipeline.report.tables import SEVERITIES, STATUS_NAMES
from pipeline.support.errors import RecordError
from pipeline.syntax.values import TYPE_NAMES

TYPE = pl.Enum(TYPE_NAMES)
STATUS = pl.Enum(STATUS_NAMES)
SEVERITY = pl.Enum(SEVERITIES)

GAP = "?"
"""A placeholder in a reshaped document and its shape, which only uses up an element's number."""
MAX_BATCH_ROWS = 1 << 20
MAX_SHAPE_BYTES = 16 << 20
_Result = TypeVar("_Result")


def repeat_for_pairs(rows: pl.DataFrame, group: str, group_of_pair: Ints) -> pl.DataFrame:
    """Repeats each row for every `pair` of its group.

    A row's copies stand together, as runs of one path are quicker to judge and compress far better.
    """
    pairs_by_group = np.argsort(group_of_pair, kind="stable").astype(np.int32)
    row, position = join_indices(np.bincount(group_of_pair), rows[group].to_numpy())
    pair = pl.Series("pair", pairs_by_group.take(position))
    return rows.drop(group)[row].hstack([pair])


def copy_groups(rows: pl.DataFrame, group: str, wanted: Ints) -> tuple[Ints, pl.DataFrame]:
    """Returns the rows of each wanted group in turn, and for each row its position in `wanted`."""
    sizes = np.bincount(rows[group].to_numpy(), minlength=wanted.max() + 1)
    position, row = join_indices(sizes, wanted)
    return position, rows.drop(group)[row]


def errors_by_pair(errors: dict[int, RecordError], group_of_pair: Ints) -> dict[int, RecordError]:
    pairs = np.flatnonzero(np.isin(group_of_pair, list(errors))).tolist()
    return {pair: errors[group_of_pair[pair]] for pair in pairs}


def collect(rows: pl.LazyFrame) -> pl.DataFrame:
    """Collects without planning or streaming, which cost more than they save on one batch."""
    return rows.collect(engine="in-memory", optimizations=pl.QueryOptFlags.none())


def flag_by_rule(values: Iterable[object], rows: pl.DataFrame) -> Bools:
    """Takes a value for each rule. Returns for each row whether its rule's value is true."""
    return np.array([bool(value) for value in values], np.bool_).take(rows["rule_id"].to_numpy())


def count_by_rule(
    rows: pl.DataFrame, rules: Sized, weights: Ints | Bools | None = None
) -> list[int]:
    """Returns how many rows each `rule_id` has, each row counting as its weight."""
    sums = np.bincount(rows["rule_id"].to_numpy(), weights, len(rules))
    counts: list[int] = sums.astype(int).tolist()
    return counts


def sparse_column(values: pl.Series, row: pl.Series, length: int) -> pl.Series:
    """Returns an enum column that has these values at these rows, and is null elsewhere."""
    return null_column(values.dtype, length).scatter(row, values)


def codes_of(column: pl.Series) -> Ints:
    """Returns the codes of an enum column, or an integer column as it is."""
    return (column if column.dtype.is_integer() else column.to_physical()).to_numpy()


def null_column(type_: pl.DataType, length: int) -> pl.Series:
    return pl.Series([None], dtype=type_).new_from_index(0, length)


def to_categories(texts: Sequence[str | None]) -> pl.Series:
    """Returns the texts as an enum column, whose categories are just these texts."""
    return pl.Series(texts, dtype=pl.Enum(sorted({text for text in texts if text is not None})))


def overwrite_rows(rows: pl.DataFrame, updates: list[pl.DataFrame]) -> pl.DataFrame:
    """Overwrites cells of `rows`. Each update has the `row` numbers, and some of the columns."""
    if not updates:
        return rows
    changed = pl.concat(updates).sort("row")
    row, columns = changed["row"], changed.drop("row")
    return rows.with_columns(rows[column.name].clone().scatter(row, column) for column in columns)


class BatchTooLargeError(Exception):
    def __init__(self, partitions: int = 2) -> None:
        super().__init__(partitions)
        self.partitions = partitions


def check_size(needed: int, limit: int, pairs: int) -> None:
    """Raises if the batch has to be split. A single pair is held to limits of its own."""
    if needed > limit and pairs > 1:
        raise BatchTooLargeError(2 * needed // limit)


def run_in_partitions(batch: pa.Table, work: Callable[[pa.Table], _Result]) -> Iterator[_Result]:
    """Yields the result for the whole batch or, if that is too large, for each partition.

    A batch's rows can far outnumber its bytes: when many devices share one large target, when
    expectations require many rows, or when a long key stands above many leaves. So each step that
    multiplies rows calls `check_size` first.
    """
    try:
        results = [work(batch)] if len(batch) else []
    except BatchTooLargeError as error:
        rows = -(-len(batch) // error.partitions)
    else:
        yield from results
        return
    for start in range(0, len(batch), rows):
        yield from run_in_partitions(batch[start : start + rows], work)
