"""The tables of a date and of a state as Polars frames, a file at a time."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

import polars as pl

from pipeline.base.storage import Location
from pipeline.base.tables import Table, Type
from pipeline.history.partitions import in_batches
from pipeline.history.snapshot import Run
from pipeline.history.state_folders import State, StateWriter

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
        return query(_with_all_columns(run.file(file), table)).collect(engine="in-memory")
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
    rows = _with_all_columns(file, table).filter(keep)
    return rows.select(schema_of(table).names()).collect(engine="in-memory")


def _with_all_columns(file: Location, table: Table) -> pl.LazyFrame:
    """A column that has been added since the file was written is null."""
    rows = scan(file)
    found = rows.collect_schema()
    lacking = {name: type_ for name, type_ in schema_of(table).items() if name not in found}
    nulls = (pl.lit(None, type_).alias(name) for name, type_ in lacking.items())
    return rows.with_columns(nulls) if lacking else rows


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
