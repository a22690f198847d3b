"""A scratch file whose rows are in numbered parts, each of which can be read by itself."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

import polars as pl
import pyarrow as pa

from pipeline.base.storage import Location

_BYTES_AT_ONCE = 16 << 20
"""Rows wait until they take so many, so that a part is not countless small reads from a bucket."""
_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class Part(NamedTuple):
    file: Location
    batches: list[int]

    def read(self) -> Iterator[pa.RecordBatch]:
        with self.file.open(read_ahead=False) as stream:
            yield from map(pa.ipc.open_file(stream).get_batch, self.batches)


class PartWriter(ExitStack):
    def __init__(self, file: Location, schema: pa.Schema) -> None:
        super().__init__()
        self._batches = defaultdict[int, list[int]](list)
        self._file, self._schema = file, schema
        self._pending, self._size = defaultdict[int, list[pa.Table]](list), 0
        self._writer = self.enter_context(
            pa.ipc.new_file(self.enter_context(file.create()), schema, options=_OPTIONS)
        )

    def write(self, rows: pl.DataFrame) -> None:
        """Takes the columns of the schema, and each row's `part`."""
        rows = rows.select(*self._schema.names, "part").sort("part").cast({pl.Enum: pl.String})
        table, start = rows.drop("part").to_arrow().cast(self._schema), 0
        for length, part in rows["part"].rle().struct.unnest().rows():
            self._pending[part].append(table.slice(start, length))
            start += length
        self._size += table.nbytes
        if self._size >= _BYTES_AT_ONCE:
            self._flush()

    def finish(self) -> dict[int, Part]:
        self._flush()
        return {number: Part(self._file, batches) for number, batches in self._batches.items()}

    def _flush(self) -> None:
        for part, tables in self._pending.items():
            self._batches[part].append(self._writer.stats.num_record_batches)
            self._writer.write_table(pa.concat_tables(tables).combine_chunks())
        self._pending.clear()
        self._size = 0
