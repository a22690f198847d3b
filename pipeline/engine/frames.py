"""What the engine's Polars frames have in common.

Paths, types and statuses are enums: they print as words, and are joined and copied as integers.
Work is done once for a group of pairs, and then handed to each of them:

>>> rows = pl.DataFrame({"group": [0, 0, 1], "path": ["/a", "/b", "/c"]})
>>> for_every_pair(rows, "group", np.array([1, 0, 1])).select("pair", "path").rows()
[(1, '/a'), (1, '/b'), (0, '/c'), (2, '/c')]

Keeps a batch within memory, where its rows far outnumber its bytes.

That happens when many devices share one large target, when expectations demand many rows, and when
a long key stands above many leaves. A step that is about to grow asks for room first.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import TypeVar

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import Flags, Ints, spread
from pipeline.report.tables import SEVERITIES, STATUS_NAMES
from pipeline.support.errors import RecordError
from pipeline.syntax.values import TYPE_NAMES

TYPE = pl.Enum(TYPE_NAMES)
STATUS = pl.Enum(STATUS_NAMES)
SEVERITY = pl.Enum(SEVERITIES)


def for_every_pair(rows: pl.DataFrame, group: str, group_of_pair: Ints) -> pl.DataFrame:
    """Repeats each row for every `pair` of its group.

    A row's copies stand together. Such runs are quicker to judge, and make far smaller files.
    """
    pairs_by_group = np.argsort(group_of_pair, kind="stable").astype(np.int32)
    row, place = spread(np.bincount(group_of_pair), rows[group].to_numpy())
    pair = pl.Series("pair", pairs_by_group.take(place))
    return rows.drop(group)[row].hstack([pair])


def copy_groups(rows: pl.DataFrame, group: str, wanted: Ints) -> tuple[Ints, pl.DataFrame]:
    """Returns the rows of each wanted group in turn, and for each row its position in `wanted`."""
    position, row = spread(np.bincount(rows[group].to_numpy(), minlength=wanted.max() + 1), wanted)
    return position, rows.drop(group)[row]


def faults_by_pair(faults: dict[int, RecordError], group_of_pair: Ints) -> dict[int, RecordError]:
    pairs = np.flatnonzero(np.isin(group_of_pair, list(faults))).tolist()
    return {pair: faults[group_of_pair[pair]] for pair in pairs}


def collect(rows: pl.LazyFrame) -> pl.DataFrame:
    """A batch is small enough that planning and streaming would cost more than they save."""
    return rows.collect(engine="in-memory", optimizations=pl.QueryOptFlags.none())


def by_rule(things: Iterable[object], rows: pl.DataFrame) -> Flags:
    """Takes something for each rule. Returns whether that of each row's `rule_id` is true."""
    return np.array([bool(thing) for thing in things], np.bool_).take(rows["rule_id"].to_numpy())


def count_by_rule(
    rows: pl.DataFrame, rules: Sized, weights: Ints | Flags | None = None
) -> list[int]:
    """Returns how many rows each `rule_id` has, each row counting as its weight."""
    counts: list[int] = (
        np.bincount(rows["rule_id"].to_numpy(), weights, len(rules)).astype(int).tolist()
    )
    return counts


def sparse(values: pl.Series, row: pl.Series, length: int) -> pl.Series:
    """Returns an enum column that has these values at these rows, and is null elsewhere."""
    return nulls(values.dtype, length).scatter(row, values)


def codes_of(column: pl.Series) -> Ints:
    """Takes an enum, or its codes."""
    return (column if column.dtype.is_integer() else column.to_physical()).to_numpy()


def nulls(type_: pl.DataType, length: int) -> pl.Series:
    return pl.Series([None], dtype=type_).new_from_index(0, length)


def words(texts: Sequence[str | None]) -> pl.Series:
    """Returns texts as an enum of just those."""
    return pl.Series(texts, dtype=pl.Enum(sorted({text for text in texts if text is not None})))


def written_over(rows: pl.DataFrame, parts: list[pl.DataFrame]) -> pl.DataFrame:
    """Each of the parts has some columns for some of the rows, by their `row`."""
    if not parts:
        return rows
    changed = pl.concat(parts).sort("row")
    row, columns = changed["row"], changed.drop("row")
    return rows.with_columns(rows[column.name].clone().scatter(row, column) for column in columns)


GAP = "?"
"""In a reshaped document and its shape: a scalar that only uses up the number of an element."""


Result = TypeVar("Result")

MOST_ROWS = 1 << 20
MOST_SHAPE_BYTES = 16 << 20


class NoRoomError(Exception):
    def __init__(self, parts: int = 2) -> None:
        """`parts` is how many the batch should be cut into."""
        super().__init__(parts)
        self.parts = parts


def require_room(needed: int, most: int, pairs: int) -> None:
    """A single pair always has room: it is held to limits of its own."""
    if needed > most and pairs > 1:
        raise NoRoomError(2 * needed // most)


def in_parts(batch: pa.Table, work: Callable[[pa.Table], Result]) -> Iterator[Result]:
    """Yields the result for the whole batch or, if it has no room, for each of its parts."""
    try:
        results = [work(batch)] if len(batch) else []
    except NoRoomError as error:
        rows = -(-len(batch) // error.parts)
    else:
        yield from results
        return
    for start in range(0, len(batch), rows):
        yield from in_parts(batch[start : start + rows], work)
