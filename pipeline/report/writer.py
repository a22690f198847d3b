"""Writes a draft's tables in row groups of a useful size, and finishes them after the shards."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from itertools import chain
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.report.stores.store import Draft
from pipeline.report.tables import PATHS, TABLES, ColumnType, Table
from pipeline.support.sql import load_tables, scratch_db
from pipeline.support.storage import Location

_ROW_GROUP_ROWS = 80_000
_ROW_GROUP_BYTES = 32 << 20
_ARROW_TYPES = {
    ColumnType.TEXT: pa.large_string(),
    ColumnType.CATEGORY: pa.dictionary(pa.int32(), pa.large_string()),
    ColumnType.VALUE: pa.string_view(),
    ColumnType.FLAG: pa.bool_(),
    ColumnType.COUNT: pa.int64(),
    ColumnType.DOUBLE: pa.float64(),
    ColumnType.DAY: pa.date32(),
    ColumnType.LABELS: pa.map_(pa.string(), pa.string()),
}
_ROWS_PER_FETCH = 8192
MAX_BYTES_IN_MEMORY = 4 << 20
"""Up to this size the shards' rows are summed in Polars, and beyond it in DuckDB."""
_SAMPLED_PATHS = 20_000


@cache
def schema_of(table: Table) -> pa.Schema:
    return pa.schema(
        pa.field(column.name, _ARROW_TYPES[column.type], column.nullable)
        for column in table.columns
    )


class TableWriter(ExitStack):
    """Writes one Parquet file, which is created by the first row group, or by `open`."""

    def __init__(self, table: Table, location: Location) -> None:
        super().__init__()
        self.location = location
        self._schema = schema_of(table)
        self._dictionary_columns = [
            column.name
            for column in table.columns
            if column.type in (ColumnType.CATEGORY, ColumnType.VALUE)
        ]
        self._file: pq.ParquetWriter | None = None
        self._pending: list[pa.Table] = []
        self._pending_bytes = 0

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def open(self) -> pq.ParquetWriter:
        if self._file is None:
            stream = self.enter_context(self.location.create(durable=True))
            self._file = self.enter_context(
                pq.ParquetWriter(
                    stream,
                    self._schema,
                    compression="zstd",
                    use_dictionary=self._dictionary_columns,
                    write_statistics=["doc_id", "deviates"],
                    write_batch_size=1 << 18,
                    max_rows_per_page=1 << 20,
                    # Readers should see plain strings, not the way we hold them in memory.
                    store_schema=False,
                )
            )
        return self._file

    def write(self, rows: pa.Table) -> None:
        if len(rows):
            self._pending.append(rows.select(self._schema.names).cast(self._schema))
            self._pending_bytes += rows.get_total_buffer_size()
        pending_rows = sum(map(len, self._pending))
        if pending_rows >= _ROW_GROUP_ROWS or self._pending_bytes >= _ROW_GROUP_BYTES:
            self._flush()

    def __exit__(self, *exception: Any) -> bool | None:
        self.push(lambda failed, *_: None if failed else self._flush())
        return super().__exit__(*exception)

    def _flush(self) -> None:
        if self._pending:
            rows = pa.concat_tables(self._pending)
            self.open().write_table(rows.unify_dictionaries())
            self._pending, self._pending_bytes = [], 0


def finish_tables(draft: Draft, written: Sequence[Collection[Table]]) -> list[str]:
    """Writes the summed and the empty tables, and returns the names of all the draft's files.

    `written` has, for each shard, the tables that it wrote.
    """
    files = []
    for table in TABLES:
        shards = [number for number, tables in enumerate(written) if table in tables]
        if table.summed_by or not shards:
            with TableWriter(table, draft.folder / draft.file(table, 0)) as file:
                file.open()
                for rows in _sum_shards(draft, table, shards):
                    file.write(rows)
            shards = [0]
        files += [draft.file(table, number) for number in shards]
    return files


def paths_by_drift(draft: Draft, count: int | None = None) -> list[tuple[str, int]]:
    """Returns the paths at which judged devices deviate, and how many do. The most come first."""
    order, worst = [("drift", "descending"), ("path", "ascending")], []
    for rows in _read_row_groups(draft.folder / draft.file(PATHS, 0)):
        drifting = rows.select(["path", "drift"]).filter(pc.greater(rows["drift"], 0))
        worst.append(drifting.sort_by(order)[:count])
    found = pa.concat_tables(worst).sort_by(order)[:count].to_pylist() if worst else []
    return [(row["path"], row["drift"]) for row in found]


def sample_paths(draft: Draft) -> list[str]:
    groups = _read_row_groups(draft.folder / draft.file(PATHS, 0))
    return next((rows["path"][:_SAMPLED_PATHS].to_pylist() for rows in groups), [])


def _sum_shards(draft: Draft, table: Table, shards: Sequence[int]) -> Iterator[pa.Table]:
    """Sums the shards' rows by `table.summed_by`.

    A fleet's paths are few, unless its keys never repeat. Only then is DuckDB used, to spill:
    starting it would add 8% to a run of ten devices, and 1.5% to one of 100,000.
    """
    key, partial_sums = table.summed_by, [draft.shard_file(table, number) for number in shards]
    groups = (rows for file in partial_sums for rows in _read_row_groups(file))
    first, size = [], 0
    while size <= MAX_BYTES_IN_MEMORY and (rows := next(groups, None)) is not None:
        first.append(rows)
        size += rows.nbytes
    if size <= MAX_BYTES_IN_MEMORY:
        if first:
            yield pl.DataFrame(pa.concat_tables(first)).group_by(key).sum().to_arrow()
        return
    sums = ", ".join(f"sum({name})::BIGINT AS {name}" for name, *_ in table.columns if name != key)
    with scratch_db(draft.scratch) as db:
        load_tables(db, "partial_sums", chain(first, groups))
        summed = db.sql(f"SELECT {key}, {sums} FROM partial_sums GROUP BY {key}")
        yield from map(pa.table, summed.to_arrow_reader(_ROWS_PER_FETCH))


def _read_row_groups(location: Location) -> Iterator[pa.Table]:
    with location.open() as stream:
        file = pq.ParquetFile(stream)
        yield from map(file.read_row_group, range(file.num_row_groups))
