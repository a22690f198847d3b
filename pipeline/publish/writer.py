"""Writes one Parquet file in row groups of a useful size, whatever the batches are."""

from contextlib import ExitStack
from types import TracebackType

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.base.storage import Location
from pipeline.publish.rows import SCHEMAS, WORD

_GROUP_ROWS = 80_000
_GROUP_BYTES = 32 << 20


class TableWriter(ExitStack):
    """The file is made when the first rows come, or by `open`."""

    def __init__(self, table: str, location: Location) -> None:
        super().__init__()
        self.location = location
        self._schema = SCHEMAS[table]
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
                    use_dictionary=[field.name for field in self._schema if field.type == WORD],
                    write_statistics=["doc_id", "deviates"],
                    write_batch_size=8192,
                    # Readers should see plain strings, not the way we hold them in memory.
                    store_schema=False,
                )
            )
        return self._file

    def write(self, rows: pa.Table) -> None:
        if len(rows):
            self._pending.append(rows.cast(self._schema))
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
