"""Reads and writes tables as Polars frames, in partitions, so memory stays flat as fleets grow."""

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
from pipeline.report.tables import ColumnType, Table
from pipeline.support.storage import Location

ROWS_PER_PARTITION = 150_000
BYTES_IN_MEMORY = 384 << 20
_MAX_PARTITIONS = 256
"""The number of pieces that `distribute` makes grows with the square of this."""
_MAX_SMALL_PARTITIONS = 20
_TOTALS_PARTITIONS = 16

_HIGH, _LOW = (pl.col("doc_id").hash(seed).cast(pl.UInt128) for seed in (0, 1))
_ID = _HIGH * pl.lit(2**64, pl.UInt128) + _LOW
"""A hash of `doc_id`, which costs far less to join and to spill. 128 bits do not collide."""

ONE, COUNT = pl.lit(1, pl.Int64).alias("count"), pl.col("count")
"""`RunningTotals` counts rows by giving each `ONE`, and adding up their `COUNT`."""

_Query = Callable[[pl.LazyFrame], pl.LazyFrame]
_TYPES: dict[ColumnType, pl.DataType] = {
    ColumnType.TEXT: pl.String(),
    ColumnType.CATEGORY: pl.Categorical(),
    ColumnType.VALUE: pl.String(),
    ColumnType.FLAG: pl.Boolean(),
    ColumnType.COUNT: pl.Int64(),
    ColumnType.DOUBLE: pl.Float64(),
    ColumnType.DAY: pl.Date(),
    ColumnType.LABELS: pl.Map(pl.String, pl.String),
    ColumnType.TEXTS: pl.List(pl.String),
}


class Scratch:
    """Holds the frames of one step: in memory up to a budget, and then in files."""

    def __init__(self, folder: Location) -> None:
        self.folder = Path(folder.path)
        self.free_bytes: float = BYTES_IN_MEMORY

    def keep(self, rows: pl.DataFrame) -> "_InMemory | _Spilled":
        # The estimate of Polars leaves out the 16 bytes that each string takes besides its text.
        size = rows.estimated_size() + 16 * len(rows) * rows.dtypes.count(pl.String())
        if size > self.free_bytes:
            return _Spilled(rows, self.folder / f"{uuid4().hex}.arrow")
        self._reserve(size)
        weakref.finalize(in_memory := _InMemory(rows), self._reserve, -size)
        return in_memory

    def _reserve(self, size: float) -> None:
        self.free_bytes -= size


class _InMemory:
    def __init__(self, rows: pl.DataFrame) -> None:
        self._rows = rows

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        return self._rows[names] if names else self._rows


class _Spilled:
    """A frame in a file. Categories are stored as codes, and all-null columns not at all."""

    def __init__(self, rows: pl.DataFrame, file: Path) -> None:
        # The codes stay valid only while some frame has a categorical column, as `_empty` does.
        self._empty, self._length, self._file = rows.clear(), len(rows), file
        filled = [column for column in rows if column.count()]
        self._filled = {column.name for column in filled}
        if filled:
            codes = [col.to_physical() if col.dtype == pl.Categorical else col for col in filled]
            pl.DataFrame(codes).write_ipc(file)
            weakref.finalize(self, file.unlink, missing_ok=True)

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        empty = self._empty[names] if names else self._empty
        if self._filled.isdisjoint(empty.columns):
            return empty.clear(self._length)
        rows = pl.scan_ipc(self._file, glob=False, hive_partitioning=False)
        return rows.select(map(self._decode, empty)).collect(engine="in-memory")

    def _decode(self, column: pl.Series) -> pl.Expr:
        if column.name not in self._filled:
            return pl.lit(None, column.dtype).alias(column.name)
        stored = pl.col(column.name)
        return stored.cat.to(column.dtype) if column.dtype == pl.Categorical else stored


class Partitions:
    """A table in `count` partitions, each of which may be made of several pieces."""

    def __init__(self, count: int, scratch: Scratch) -> None:
        self.count, self.scratch = count, scratch
        self._rows = 0
        self._pieces: list[list[_InMemory | _Spilled]] = [[] for _ in range(count)]

    @classmethod
    def for_rows(cls, rows: int, scratch: Scratch) -> "Partitions":
        if rows <= _MAX_SMALL_PARTITIONS * ROWS_PER_PARTITION:
            return cls(rows // ROWS_PER_PARTITION + 1, scratch)
        # Few partitions would fit in memory, which is then better spent on larger ones.
        scratch.free_bytes /= 8
        return cls(min(rows // (2 * ROWS_PER_PARTITION) + 1, _MAX_PARTITIONS), scratch)

    def new_like(self, frames: Iterable[pl.DataFrame] = ()) -> "Partitions":
        """Returns a new table with as many partitions, and one of the frames in each."""
        table = Partitions(self.count, self.scratch)
        for number, rows in enumerate(frames):
            table.add(number, rows)
        return table

    def partition_like(
        self, frames: Iterable[pl.DataFrame], *, keep_doc_id: bool = False
    ) -> "Partitions":
        """Returns a new table, in which each device is in the same partition as in this one.

        The rows get an `id` in place of their `doc_id`.
        """

        def with_id(rows: pl.DataFrame) -> pl.DataFrame:
            ids = rows.select(id=_ID).to_series() if len(rows) else pl.Series("id", [], pl.UInt128)
            return (rows if keep_doc_id else rows.drop("doc_id")).hstack([ids])

        table = self.new_like()
        table.distribute(map(with_id, frames), "id")
        return table

    def distribute(self, frames: Iterable[pl.DataFrame], by: str) -> None:
        """Adds rows, each to the partition that the hash of its column `by` picks."""
        for rows in _concat_batches(frames, partitions=min(self.count // 10 + 1, 4)):
            if self.count == 1:
                self.add(0, rows)
                continue
            numbered = rows.with_columns(partition=pl.col(by).hash() % self.count)
            pieces = numbered.partition_by("partition", as_dict=True, include_key=False)
            for number in range(self.count):
                if (number,) in pieces or not self._pieces[number]:
                    self.add(number, pieces.get((number,), rows.clear()))

    def add(self, number: int, rows: pl.DataFrame) -> None:
        self._rows += len(rows)
        self._pieces[number].append(_InMemory(rows) if self.count == 1 else self.scratch.keep(rows))

    def __len__(self) -> int:
        """Returns the number of rows."""
        return self._rows

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return self.columns()

    def columns(self, *names: str) -> Iterator[pl.DataFrame]:
        """Yields each partition, with just these columns if any are named."""
        for pieces in self._pieces:
            yield _concat([piece.read(names) for piece in pieces])

    def drain(self) -> Iterator[pl.DataFrame]:
        """Yields each partition for the last time, and frees its memory or file."""
        while self._pieces:
            yield _concat([piece.read(()) for piece in self._pieces.pop(0)])

    def aggregate(
        self,
        frames: Iterable[pl.DataFrame],
        by: Sequence[str],
        *aggregates: pl.Expr,
        finish: Callable[[pl.DataFrame], pl.DataFrame] = lambda totals: totals,
    ) -> pl.DataFrame:
        totals = RunningTotals(self.scratch, by, *aggregates)
        for rows in frames:
            totals.add(rows)
        return totals.result(finish)


class RunningTotals:
    """A group-by over frames that come one at a time.

    The aggregates are applied to each frame, and again to the results. So a count has to be written
    as the sum of a column of ones.
    """

    def __init__(self, scratch: Scratch, by: Sequence[str], *aggregates: pl.Expr) -> None:
        self._scratch, self._by, self._aggregates = scratch, by, aggregates
        self._pending: list[pl.DataFrame] = []
        self._spilled: Partitions | None = None

    def add(self, rows: pl.DataFrame) -> None:
        if sum(map(len, self._pending)) > 2 * ROWS_PER_PARTITION:
            self._pending = [self.group(pl.concat(self._pending))]
        if len(self._pending) == 1 and len(self._pending[0]) > ROWS_PER_PARTITION:
            if self._spilled is None:
                self._spilled = Partitions(_TOTALS_PARTITIONS, self._scratch)
            self._spilled.distribute(self._pending, self._by[0])
            self._pending = []
        self._pending.append(self.group(rows))

    def result(
        self, finish: Callable[[pl.DataFrame], pl.DataFrame] = lambda totals: totals
    ) -> pl.DataFrame:
        """Returns the groups, through `finish`. Groups with one first key reach it together."""
        if self._spilled is None:
            first, *more = self._pending
            return finish(self.group(pl.concat(self._pending)) if more else first)
        self._spilled.distribute(self._pending, self._by[0])
        return pl.concat(finish(self.group(rows)) for rows in self._spilled)

    def group(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.group_by(self._by).agg(self._aggregates)


def _concat_batches(frames: Iterable[pl.DataFrame], partitions: int = 1) -> Iterator[pl.DataFrame]:
    """Concatenates frames up to the size of some partitions, as each batch costs a file or more."""
    batch: list[pl.DataFrame] = []
    for rows in frames:
        batch.append(rows)
        if sum(map(len, batch)) >= partitions * ROWS_PER_PARTITION:
            yield pl.concat(batch)
            batch = []
    if batch:
        yield _concat(batch)


def _concat(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(frames, rechunk=True) if len(frames) > 1 else frames[0]


@cache
def category(text: str | None) -> pl.Expr:
    return pl.lit(text, pl.Categorical)


def case_when(cases: Sequence[tuple[pl.Expr, str | None]]) -> pl.Expr:
    result = category(None)
    for condition, answer in reversed(cases):
        result = pl.when(condition).then(category(answer)).otherwise(result)
    return result


@cache
def schema_of(table: Table) -> pl.Schema:
    """Returns the Polars schema. `doc_id` is plain text, as ids hardly repeat in the history."""
    types = {column.name: _TYPES[column.type] for column in table.columns}
    return pl.Schema(types | ({"doc_id": pl.String()} if "doc_id" in types else {}))


@cache
def empty_frame(table: Table) -> pl.DataFrame:
    return pl.DataFrame(schema=schema_of(table))


def cast_to_table(rows: pl.DataFrame, table: Table) -> pl.DataFrame:
    """Returns just the table's columns, in their types. A column that the rows lack is null."""
    found, schema = dict(zip(rows.columns, rows.dtypes, strict=True)), schema_of(table)
    # A literal null takes no memory, and costs nothing to filter.
    changes = [
        pl.col(name).cast(type_)
        if name in found and rows[name].null_count() < len(rows)
        else pl.lit(None, type_).alias(name)
        for name, type_ in schema.items()
        if found.get(name) != type_
    ]
    return (rows.with_columns(changes) if changes else rows)[schema.names()]


def scan(file: Location) -> pl.LazyFrame:
    """Scans a Parquet file. We fetch a remote one, as Polars would seek credentials its own way."""
    source = file.path if file.is_local else io.BytesIO(file.read())
    return pl.scan_parquet(source, glob=False, hive_partitioning=False)


def read_run_table(
    run: Run, table: Table, query: _Query = lambda rows: rows
) -> Iterator[pl.DataFrame]:
    """Yields the rows of each file of a date's table, which any release may have written."""
    return (read_run_file(run, name, table, query) for name in run.files_of(table.name))


def read_run_file(run: Run, file: str, table: Table, query: _Query) -> pl.DataFrame:
    try:
        return query(_scan_upgraded(run.file(file), table)).collect(engine="in-memory")
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        if isinstance(error, OSError) and file not in run.missing_files and not run.report.is_local:
            raise
        raise run.damage(file) from None


def read_state_table(
    state: State | None, table: Table, keep: pl.Expr | bool = True
) -> Iterator[pl.DataFrame]:
    """Yields the rows of each file of a state's table, and an empty frame if there is none."""
    files = state.file_infos(table) if state else {}
    for file, facts in files.items():
        yield read_state_file(file, table, keep) if facts.rows else empty_frame(table)
    if not files:
        yield empty_frame(table)


def read_state_file(file: Location, table: Table, keep: pl.Expr | bool = True) -> pl.DataFrame:
    rows = _scan_upgraded(file, table).filter(keep)
    return rows.select(schema_of(table).names()).collect(engine="in-memory")


def _scan_upgraded(file: Location, table: Table) -> pl.LazyFrame:
    """Scans a file that any release may have written, and fills in what it lacks."""
    rows, schema = scan(file), schema_of(table)
    found = rows.collect_schema()
    nulls = [pl.lit(None, type_).alias(name) for name, type_ in schema.items() if name not in found]
    return rows.with_columns(nulls).with_columns(_fill_expressions(table))


@cache
def _fill_expressions(table: Table) -> list[pl.Expr]:
    fills, schema = FILLS.get(table.name, {}), schema_of(table)
    return [pl.sql_expr(value).cast(schema[name]).alias(name) for name, value in fills.items()]


def write_partition(out: StateWriter, table: Table, rows: pl.DataFrame) -> None:
    out.add(
        table,
        len(rows),
        _to_parquet(cast_to_table(rows, table)) if len(rows) else _empty_file(table),
    )


def _to_parquet(rows: pl.DataFrame) -> bytes:
    content = io.BytesIO()
    rows.write_parquet(content, compression_level=1, statistics=False)
    return content.getvalue()


@cache
def _empty_file(table: Table) -> bytes:
    return _to_parquet(empty_frame(table))


def write_table(out: StateWriter, table: Table, frames: Iterable[pl.DataFrame]) -> None:
    for rows in _concat_batches(frames):
        write_partition(out, table, rows)
