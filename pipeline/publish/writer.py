"""Writes one Parquet file in row groups of a useful size, whatever the batches are."""

from contextlib import ExitStack
from functools import cache
from types import TracebackType

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.storage import Location
from pipeline.base.tables import Table, Type

_GROUP_ROWS = 80_000
_GROUP_BYTES = 32 << 20
_WORD = pa.dictionary(pa.int32(), pa.large_string())
_ARROW_TYPES = {
    Type.TEXT: pa.large_string(),
    Type.WORD: _WORD,
    Type.VALUE: pa.string_view(),
    Type.FLAG: pa.bool_(),
    Type.COUNT: pa.int64(),
    Type.DOUBLE: pa.float64(),
    Type.LABELS: pa.map_(pa.string(), pa.string()),
}


@cache
def schema_of(table: Table) -> pa.Schema:
    return pa.schema(
        pa.field(one.name, _ARROW_TYPES[one.type], one.nullable) for one in table.columns
    )


class TableWriter(ExitStack):
    """The file is made when the first rows come, or by `open`."""

    def __init__(self, table: Table, location: Location) -> None:
        super().__init__()
        self.location = location
        self._schema = schema_of(table)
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
                    use_dictionary=[field.name for field in self._schema if field.type == _WORD],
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
        if sum(map(len, self._pending)) >= _GROUP_ROWS or self._pending_bytes >= _GROUP_BYTES:
            self._flush()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool | None:
        self.push(lambda failed, *_: None if failed else self._flush())
        return super().__exit__(kind, error, trace)

    def _flush(self) -> None:
        if self._pending:
            rows = pa.concat_tables(self._pending)
            self.open().write_table(rows.unify_dictionaries())
            self._pending, self._pending_bytes = [], 0
