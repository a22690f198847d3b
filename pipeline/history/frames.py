"""Tables as Polars frames, a partition at a time, so that memory stays flat as a fleet grows."""

import io
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path

import polars as pl

from pipeline.base.storage import Location, scratch_folder_of
from pipeline.base.tables import Table, Type
from pipeline.history.snapshot import Run
from pipeline.history.state_folders import State, StateWriter

Query = Callable[[pl.LazyFrame], pl.LazyFrame]

ROWS_A_PARTITION = 250_000
_MOST_PARTITIONS = 256
"""The pieces to which rows are dealt grow with the square of this."""
BYTES_IN_MEMORY = 192 << 20
_SPILLED_PARTS = 32
ID = pl.col("doc_id").hash(0).cast(pl.UInt128) * 2**64 + pl.col("doc_id").hash(1)
"""Stands for a `doc_id`, at a third of the cost to join and to spill. 128 bits do not collide."""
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


def word(text: str | None) -> pl.Expr:
    return pl.lit(text, pl.Categorical)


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
    types = rows.schema
    if types == schema_of(table):
        return rows
    # A null that is given once takes no memory, and costs nothing to filter.
    filled = {column.name for column in rows if column.name in schema_of(table) and column.count()}
    return rows.with_columns(
        (pl.col(name).cast(type_) if name in filled else pl.lit(None, type_).alias(name))
        for name, type_ in schema_of(table).items()
        if types.get(name) != type_
    )[schema_of(table).names()]


def scan(file: Location) -> pl.LazyFrame:
    """Polars is not given a bucket's address, as it would look for credentials in its own way."""
    source = file.path if file.is_local else io.BytesIO(file.read())
    return pl.scan_parquet(source, glob=False, hive_partitioning=False)


def run_frames(run: Run, table: Table, query: Query = lambda rows: rows) -> Iterator[pl.DataFrame]:
    """Yields the rows of each file of a date's table, which any release may have written."""
    for name in run.files_of(table.name):
        try:
            rows = scan(run.file(name))
            found = rows.collect_schema()
            lacking = {name: type_ for name, type_ in schema_of(table).items() if name not in found}
            nulls = (pl.lit(None, type_).alias(name) for name, type_ in lacking.items())
            yield query(rows.with_columns(nulls)).collect(engine="in-memory")
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            if isinstance(error, OSError) and name not in run.gone and not run.report.is_local:
                raise
            raise run.damage(name) from None


def state_frames(
    state: State | None, table: Table, keep: pl.Expr | bool = True
) -> Iterator[pl.DataFrame]:
    """Yields the rows of each file of a state's table, and an empty frame if there is none."""
    files = state.files_of(table) if state else []
    for file in files:
        yield scan(file).filter(keep).select(schema_of(table).names()).collect(engine="in-memory")
    if not files:
        yield no_rows(table)


def write_part(out: StateWriter, table: Table, rows: pl.DataFrame) -> None:
    content = io.BytesIO()
    conformed(rows, table).write_parquet(content, compression_level=1, statistics=False)
    out.add(table, len(rows), content.getvalue())


def write(out: StateWriter, table: Table, frames: Iterable[pl.DataFrame]) -> None:
    for rows in _in_batches(frames):
        write_part(out, table, rows)


def partitions_for(rows: int) -> int:
    return min(rows // ROWS_A_PARTITION + 1, _MOST_PARTITIONS)


class _Spilled:
    """A frame in a file. Words go there as their codes, and a column of nulls not at all."""

    def __init__(self, rows: pl.DataFrame, file: Path) -> None:
        # Codes keep their meaning for as long as some frame has words, as this empty one does.
        self._empty, self._length, self._file = rows.clear(), len(rows), file
        filled = [
            column.to_physical() if column.dtype == pl.Categorical else column
            for column in rows
            if column.count()
        ]
        self._filled = {column.name for column in filled}
        if filled:
            pl.DataFrame(filled).write_ipc(file)

    def read(self, names: Sequence[str]) -> pl.DataFrame:
        types = self._empty[names or self._empty.columns].schema
        stored = [name for name in types if name in self._filled]
        if not stored:
            return pl.DataFrame(schema=types).clear(self._length)
        columns = (
            pl.lit(None, type_).alias(name)
            if name not in self._filled
            else pl.col(name).cat.to(type_)
            if type_ == pl.Categorical
            else name
            for name, type_ in types.items()
        )
        rows = pl.scan_ipc(self._file, glob=False, hive_partitioning=False).select(columns)
        return rows.collect(engine="in-memory")


class Scratch:
    """Where the tables of one step wait: in memory up to a budget, and then in files."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.room: float = BYTES_IN_MEMORY

    def has_room_for(self, rows: pl.DataFrame, owner: object) -> bool:
        """If so, the room is taken for as long as the owner lives."""
        # The estimate of Polars leaves out the 16 bytes that each text has besides its letters.
        size = rows.estimated_size() + 16 * len(rows) * rows.dtypes.count(pl.String())
        if size > self.room:
            return False
        self._take(size)
        weakref.finalize(owner, self._take, -size)
        return True

    def _take(self, size: float) -> None:
        self.room -= size


class Partitions:
    """A table in `count` parts. A part may be made of several pieces."""

    def __init__(self, count: int, scratch: Scratch) -> None:
        self.count, self.scratch = count, scratch
        self._rows = 0
        self._pieces: list[list[pl.DataFrame | _Spilled]] = [[] for _ in range(count)]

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
        table, dropped = self.like(), [] if keeps_ids else ["doc_id"]
        table.deal((rows.with_columns(id=ID).drop(dropped) for rows in frames), "id")
        return table

    def deal(self, frames: Iterable[pl.DataFrame], by: str) -> None:
        """Adds rows, so that those which are equal in one column are in one part."""
        if self.count == 1:
            self.add(0, pl.concat(frames))
            return
        for rows in _in_batches(frames):
            numbered = rows.with_columns(part=pl.col(by).hash() % self.count)
            pieces = numbered.partition_by("part", as_dict=True, include_key=False)
            for number in range(self.count):
                if (number,) in pieces or not self._pieces[number]:
                    self.add(number, pieces.get((number,), rows.clear()))

    def add(self, number: int, rows: pl.DataFrame) -> None:
        self._rows += len(rows)
        if self.count == 1 or self.scratch.has_room_for(rows, self):
            self._pieces[number].append(rows)
            return
        file = Path(self._folder.path, f"{number}.{len(self._pieces[number])}.arrow")
        self._pieces[number].append(_Spilled(rows, file))

    def __len__(self) -> int:
        """Returns the number of rows."""
        return self._rows

    def __iter__(self) -> Iterator[pl.DataFrame]:
        return self.columns()

    def columns(self, *names: str) -> Iterator[pl.DataFrame]:
        """Yields each part, with just these columns if any are named."""
        for pieces in self._pieces:
            frames = [
                piece.read(names) if isinstance(piece, _Spilled) else piece[names or piece.columns]
                for piece in pieces
            ]
            yield pl.concat(frames, rechunk=True) if frames[1:] else frames[0]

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

    @cached_property
    def _folder(self) -> Location:
        return scratch_folder_of(self, within=self.scratch.folder)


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
        if sum(map(len, self._pending)) > 4 * ROWS_A_PARTITION:
            self._pending = [self.grouped(pl.concat(self._pending))]
        if sum(map(len, self._pending)) > 2 * ROWS_A_PARTITION:
            if self._spilled is None:
                self._spilled = Partitions(_SPILLED_PARTS, self._scratch)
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


def _in_batches(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Joins small frames, as each batch makes at least one file."""
    batch: list[pl.DataFrame] = []
    for rows in frames:
        batch.append(rows)
        if sum(map(len, batch)) >= ROWS_A_PARTITION:
            yield pl.concat(batch)
            batch = []
    if batch:
        yield pl.concat(batch)
