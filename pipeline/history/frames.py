"""Tables in partitions of the devices, so that memory stays flat as a fleet grows.

The tables of a date and of a state as Polars frames, a file at a time.
"""

import io
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from uuid import uuid4

import polars as pl

from pipeline.history.old_reports import FILLS
from pipeline.history.snapshot import Run
from pipeline.history.state_folders import State, StateWriter
from pipeline.report.tables import Table, Type
from pipeline.support.storage import Location

ROWS_A_PARTITION = 150_000
BYTES_IN_MEMORY = 384 << 20
_MOST_PARTITIONS = 256
"""The pieces to which rows are dealt grow with the square of this."""
_PARTS_THAT_FIT, _PARTS_OF_TOTALS = 20, 16

_HIGH, _LOW = (pl.col("doc_id").hash(seed).cast(pl.UInt128) for seed in (0, 1))
_ID = _HIGH * pl.lit(2**64, pl.UInt128) + _LOW
"""Stands for a `doc_id`, and costs far less to join and to spill. 128 bits do not collide."""

ONE, COUNT = pl.lit(1, pl.Int64).alias("count"), pl.col("count")
"""`Totals` counts rows by giving each `ONE`, and adding up their `COUNT`."""


class Scratch:
    """Where the tables of one step wait: in memory up to a budget, and then in files."""

    def __init__(self, folder: Location) -> None:
        self.folder = Path(folder.path)
        self.room: float = BYTES_IN_MEMORY

    def keep(self, rows: pl.DataFrame) -> "_Held | _Spilled":
        # The estimate of Polars leaves out the 16 bytes that each text has besides its letters.
        size = rows.estimated_size() + 16 * len(rows) * rows.dtypes.count(pl.String())
        if size > self.room:
            return _Spilled(rows, self.folder / f"{uuid4().hex}.arrow")
        self._take(size)
        weakref.finalize(held := _Held(rows), self._take, -size)
        return held

    def _take(self, size: float) -> None:
        self.room -= size


class _Held:
    def __init__(self, rows: pl.DataFrame) -> None:
        self._rows = rows

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        return self._rows[names] if names else self._rows


class _Spilled:
    """A frame in a file. Words go there as their codes, and a column of nulls not at all."""

    def __init__(self, rows: pl.DataFrame, file: Path) -> None:
        # Codes keep their meaning for as long as some frame has words, as this empty one does.
        self._empty, self._length, self._file = rows.clear(), len(rows), file
        filled = [column for column in rows if column.count()]
        self._filled = {column.name for column in filled}
        if filled:
            codes = (one.to_physical() if one.dtype == pl.Categorical else one for one in filled)
            pl.DataFrame(list(codes)).write_ipc(file)
            weakref.finalize(self, file.unlink, missing_ok=True)

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        empty = self._empty[names] if names else self._empty
        if self._filled.isdisjoint(empty.columns):
            return empty.clear(self._length)
        rows = pl.scan_ipc(self._file, glob=False, hive_partitioning=False)
        return rows.select(map(self._restored, empty)).collect(engine="in-memory")

    def _restored(self, column: pl.Series) -> pl.Expr:
        if column.name not in self._filled:
            return pl.lit(None, column.dtype).alias(column.name)
        stored = pl.col(column.name)
        return stored.cat.to(column.dtype) if column.dtype == pl.Categorical else stored


class Partitions:
    """A table in `count` parts. A part may be made of several pieces."""

    def __init__(self, count: int, scratch: Scratch) -> None:
        self.count, self.scratch = count, scratch
        self._rows = 0
        self._pieces: list[list[_Held | _Spilled]] = [[] for _ in range(count)]

    @classmethod
    def for_rows(cls, rows: int, scratch: Scratch) -> "Partitions":
        if rows <= _PARTS_THAT_FIT * ROWS_A_PARTITION:
            return cls(rows // ROWS_A_PARTITION + 1, scratch)
        # Little of it would fit in memory, which is then better spent on larger parts.
        scratch.room /= 8
        return cls(min(rows // (2 * ROWS_A_PARTITION) + 1, _MOST_PARTITIONS), scratch)

    def like(self, parts: Iterable[pl.DataFrame] = ()) -> "Partitions":
        """Returns another table, whose parts go with these."""
        table = Partitions(self.count, self.scratch)
        for number, part in enumerate(parts):
            table.add(number, part)
        return table

    def dealt(self, frames: Iterable[pl.DataFrame], *, keeps_ids: bool = False) -> "Partitions":
        """Returns another table, in which each device's rows are in the same part as here.

        The rows get an `id` in place of their `doc_id`.
        """

        def with_id(rows: pl.DataFrame) -> pl.DataFrame:
            ids = rows.select(id=_ID).to_series() if len(rows) else pl.Series("id", [], pl.UInt128)
            return (rows if keeps_ids else rows.drop("doc_id")).hstack([ids])

        table = self.like()
        table.deal(map(with_id, frames), "id")
        return table

    def deal(self, frames: Iterable[pl.DataFrame], by: str) -> None:
        """Adds rows, so that those which are equal in one column are in one part."""
        for rows in in_batches(frames, partitions=min(self.count // 10 + 1, 4)):
            if self.count == 1:
                self.add(0, rows)
                continue
            numbered = rows.with_columns(part=pl.col(by).hash() % self.count)
            pieces = numbered.partition_by("part", as_dict=True, include_key=False)
            for number in range(self.count):
                if (number,) in pieces or not self._pieces[number]:
                    self.add(number, pieces.get((number,), rows.clear()))

    def add(self, number: int, rows: pl.DataFrame) -> None:
        self._rows += len(rows)
        self._pieces[number].append(_Held(rows) if self.count == 1 else self.scratch.keep(rows))

    def __len__(self) -> int:
        """Returns the number of rows."""
        return self._rows

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return self.columns()

    def columns(self, *names: str) -> Iterator[pl.DataFrame]:
        """Yields each part, with just these columns if any are named."""
        for pieces in self._pieces:
            yield _joined([piece.read(names) for piece in pieces])

    def drain(self) -> Iterator[pl.DataFrame]:
        """Yields each part for the last time, and so frees its room."""
        while self._pieces:
            yield _joined([piece.read(()) for piece in self._pieces.pop(0)])

    def totals(
        self,
        frames: Iterable[pl.DataFrame],
        by: Sequence[str],
        *aggregates: pl.Expr,
        then: Callable[[pl.DataFrame], pl.DataFrame] = lambda totals: totals,
    ) -> pl.DataFrame:
        totals = Totals(self.scratch, by, *aggregates)
        for rows in frames:
            totals.add(rows)
        return totals.result(then)


class Totals:
    """A group-by over frames that come one at a time.

    The aggregates are applied to each frame, and again to the results. So a count has to be written
    as the sum of a column of ones.
    """

    def __init__(self, scratch: Scratch, by: Sequence[str], *aggregates: pl.Expr) -> None:
        self._scratch, self._by, self._aggregates = scratch, by, aggregates
        self._pending: list[pl.DataFrame] = []
        self._spilled: Partitions | None = None

    def add(self, rows: pl.DataFrame) -> None:
        if sum(map(len, self._pending)) > 2 * ROWS_A_PARTITION:
            self._pending = [self.grouped(pl.concat(self._pending))]
        if len(self._pending) == 1 and len(self._pending[0]) > ROWS_A_PARTITION:
            if self._spilled is None:
                self._spilled = Partitions(_PARTS_OF_TOTALS, self._scratch)
            self._spilled.deal(self._pending, self._by[0])
            self._pending = []
        self._pending.append(self.grouped(rows))

    def result(
        self, then: Callable[[pl.DataFrame], pl.DataFrame] = lambda totals: totals
    ) -> pl.DataFrame:
        """`then` can thin the groups out. It sees together all that share the first key."""
        if self._spilled is None:
            first, *more = self._pending
            return then(self.grouped(pl.concat(self._pending)) if more else first)
        self._spilled.deal(self._pending, self._by[0])
        return pl.concat(then(self.grouped(part)) for part in self._spilled)

    def grouped(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.group_by(self._by).agg(self._aggregates)


def in_batches(frames: Iterable[pl.DataFrame], partitions: int = 1) -> Iterator[pl.DataFrame]:
    """Joins frames up to the size of so many partitions, as each batch makes at least one file."""
    batch: list[pl.DataFrame] = []
    for rows in frames:
        batch.append(rows)
        if sum(map(len, batch)) >= partitions * ROWS_A_PARTITION:
            yield pl.concat(batch)
            batch = []
    if batch:
        yield _joined(batch)


def _joined(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(frames, rechunk=True) if len(frames) > 1 else frames[0]


Query = Callable[[pl.LazyFrame], pl.LazyFrame]

_TYPES: dict[Type, pl.DataType] = {
    Type.TEXT: pl.String(),
    Type.WORD: pl.Categorical(),
    Type.VALUE: pl.String(),
    Type.FLAG: pl.Boolean(),
    Type.COUNT: pl.Int64(),
    Type.DOUBLE: pl.Float64(),
    Type.DAY: pl.Date(),
    Type.LABELS: pl.Map(pl.String, pl.String),
    Type.TEXTS: pl.List(pl.String),
}


@cache
def word(text: str | None) -> pl.Expr:
    return pl.lit(text, pl.Categorical)


def first_that_holds(rules: Sequence[tuple[pl.Expr, str | None]]) -> pl.Expr:
    result = word(None)
    for holds, answer in reversed(rules):
        result = pl.when(holds).then(word(answer)).otherwise(result)
    return result


@cache
def schema_of(table: Table) -> pl.Schema:
    """Ids hardly repeat within a table of the history, so they are plain text."""
    types = {column.name: _TYPES[column.type] for column in table.columns}
    return pl.Schema(types | ({"doc_id": pl.String()} if "doc_id" in types else {}))


@cache
def no_rows(table: Table) -> pl.DataFrame:
    return pl.DataFrame(schema=schema_of(table))


def conformed(rows: pl.DataFrame, table: Table) -> pl.DataFrame:
    """Returns just the table's columns, in their types. One that the rows lack is null."""
    found, schema = dict(zip(rows.columns, rows.dtypes, strict=True)), schema_of(table)
    # A null that is given once takes no memory, and costs nothing to filter.
    changes = [
        pl.col(name).cast(type_)
        if name in found and rows[name].null_count() < len(rows)
        else pl.lit(None, type_).alias(name)
        for name, type_ in schema.items()
        if found.get(name) != type_
    ]
    return (rows.with_columns(changes) if changes else rows)[schema.names()]


def scan(file: Location) -> pl.LazyFrame:
    """Polars is not given a bucket's address, as it would look for credentials in its own way."""
    source = file.path if file.is_local else io.BytesIO(file.read())
    return pl.scan_parquet(source, glob=False, hive_partitioning=False)


def run_frames(run: Run, table: Table, query: Query = lambda rows: rows) -> Iterator[pl.DataFrame]:
    """Yields the rows of each file of a date's table, which any release may have written."""
    return (run_file_rows(run, name, table, query) for name in run.files_of(table.name))


def run_file_rows(run: Run, file: str, table: Table, query: Query) -> pl.DataFrame:
    try:
        return query(_as_todays(run.file(file), table)).collect(engine="in-memory")
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        if isinstance(error, OSError) and file not in run.gone and not run.report.is_local:
            raise
        raise run.damage(file) from None


def state_frames(
    state: State | None, table: Table, keep: pl.Expr | bool = True
) -> Iterator[pl.DataFrame]:
    """Yields the rows of each file of a state's table, and an empty frame if there is none."""
    files = state.facts_of(table) if state else {}
    for file, facts in files.items():
        yield file_rows(file, table, keep) if facts.rows else no_rows(table)
    if not files:
        yield no_rows(table)


def file_rows(file: Location, table: Table, keep: pl.Expr | bool = True) -> pl.DataFrame:
    rows = _as_todays(file, table).filter(keep)
    return rows.select(schema_of(table).names()).collect(engine="in-memory")


def _as_todays(file: Location, table: Table) -> pl.LazyFrame:
    """Scans a file that any release may have written, and fills in what it lacks."""
    rows, schema = scan(file), schema_of(table)
    found = rows.collect_schema()
    nulls = [pl.lit(None, type_).alias(name) for name, type_ in schema.items() if name not in found]
    return rows.with_columns(nulls).with_columns(_fills(table))


@cache
def _fills(table: Table) -> list[pl.Expr]:
    fills, schema = FILLS.get(table.name, {}), schema_of(table)
    return [pl.sql_expr(value).cast(schema[name]).alias(name) for name, value in fills.items()]


def write_part(out: StateWriter, table: Table, rows: pl.DataFrame) -> None:
    out.add(table, len(rows), _parquet(conformed(rows, table)) if len(rows) else _empty_file(table))


def _parquet(rows: pl.DataFrame) -> bytes:
    content = io.BytesIO()
    rows.write_parquet(content, compression_level=1, statistics=False)
    return content.getvalue()


@cache
def _empty_file(table: Table) -> bytes:
    return _parquet(no_rows(table))


def write(out: StateWriter, table: Table, frames: Iterable[pl.DataFrame]) -> None:
    for rows in in_batches(frames):
        write_part(out, table, rows)
