"""Reads Parquet files, a bounded number of rows at a time."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import BinaryIO

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.engine.columns import is_shredded, read_shredded_variants
from pipeline.read.files.streams import (
    chunk_bytes,
    decoded_size,
    dictionary_columns,
    map_children,
    to_chunks,
)
from pipeline.read.files.units import BATCH_RECORDS, Chunk, Format, InputFile, Slice, even_starts
from pipeline.read.records.addresses import WantedFields
from pipeline.support.errors import UsageError

_FIRST_ROWS, _ROWS_PER_READ = 16, 128
_MIN_ROWS_KEPT_IN_ARROW = 1000
"""The rows of smaller files go through JSON text, in which many files can share one batch."""
_MIN_ROWS_PER_COLUMN, _DICTIONARY_ENTRIES_PER_ROW = 4, 8
"""Each read has a cost for every column and dictionary entry, so it takes enough rows to pay."""
_MAX_READERS_PER_ROW_GROUP = 4
"""Each reader has to decode all the rows before its own, so more readers would gain little."""
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_NANOSECOND_RANGE_IN_MS = 2**63 // 10**6
_YEAR_10000_IN_MS = 253_402_300_800_000


class Parquet(Format):
    name = "parquet"
    extensions = ("parquet", "parq", "pq")
    is_text = False

    def read(self, slice_: Slice, wanted: WantedFields) -> Iterator[Chunk]:
        source = str(slice_.file.location)
        with _open_with_metadata(slice_.file) as (stream, metadata):
            starts = _row_group_starts(metadata)
            rows = range(starts[-1])[slice_.start : slice_.stop]
            if not rows:
                return
            groups = range(bisect_right(starts, rows.start) - 1, bisect_left(starts, rows.stop))
            unit = _int96_unit(_parquet_file(stream, metadata, "ms"), groups, source)
            file = _parquet_file(stream, metadata, unit)
            to_utc = _int96_converter(file)
            batches = _slice_batches(
                _read_batches(file, groups), rows.start - starts[groups[0]], len(rows)
            )
            batches = (_with_partitions(to_utc(batch), slice_.file) for batch in batches)
            if shredded := _shredded_columns(file.schema_arrow, wanted):
                batches = read_shredded_variants(batches, shredded, slice_.file.location, rows)
            keep_in_arrow = starts[-1] >= _MIN_ROWS_KEPT_IN_ARROW
            yield from to_chunks(batches, wanted, source, keep_in_arrow=keep_in_arrow)

    def slice_starts(self, file: InputFile, count: int, workers: int) -> list[int]:
        with _open_with_metadata(file) as (_, metadata):
            *starts, rows = _row_group_starts(metadata)
        readers = min(count, workers, _MAX_READERS_PER_ROW_GROUP)
        if len(starts) < readers:
            return even_starts(rows, readers)
        return [starts[group] for group in even_starts(len(starts), count)]


@contextmanager
def _open_with_metadata(file: InputFile) -> Iterator[tuple[BinaryIO, pq.FileMetaData]]:
    with file.location.open(read_ahead=False) as stream:
        try:
            yield stream, pq.read_metadata(stream)
        except pa.ArrowNotImplementedError as error:
            # Polars writes 128-bit integers, for which Arrow refuses the whole file.
            stream.seek(0)
            fixes = "".join(
                f"; cast the column {name!r} of type {type_} to a decimal"
                for name, type_ in pl.read_parquet_schema(stream).items()
                if "Int128" in str(type_)
            )
            raise UsageError(f"cannot read {file.location}: {error}{fixes}") from None


def _row_group_starts(metadata: pq.FileMetaData) -> list[int]:
    """Returns the first row of each group, and last the number of rows."""
    sizes = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
    return [0, *accumulate(sizes)]


def _with_partitions(batch: pa.RecordBatch, file: InputFile) -> pa.RecordBatch:
    for key, value in file.partitions:
        if key not in batch.schema.names and value != _NULL_PARTITION:
            batch = batch.append_column(key, pa.repeat(value, len(batch)))
    return batch


def _parquet_file(stream: BinaryIO, metadata: pq.FileMetaData, int96_unit: str) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream,
        metadata=metadata,
        buffer_size=1 << 20,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        arrow_extensions_enabled=True,
        page_checksum_verification=True,
    )


def _shredded_columns(schema: pa.Schema, wanted: WantedFields) -> list[int]:
    fields = enumerate(schema)
    return [index for index, field in fields if is_shredded(field.type) and wanted.has(field.name)]


def _slice_batches(
    reads: Iterator[pa.RecordBatch], skip: int, count: int
) -> Iterator[pa.RecordBatch]:
    for read in reads:
        yield (wanted := read.slice(min(skip, len(read)), count))
        skip, count = max(skip - len(read), 0), count - len(wanted)
        if not count:
            return


def _read_batches(file: pq.ParquetFile, groups: range) -> Iterator[pa.RecordBatch]:
    """Yields small batches, even after small rows, as only decoding shows how large a row is."""
    max_bytes = chunk_bytes(file.schema_arrow)
    for read in file.iter_batches(_FIRST_ROWS, groups, use_threads=False):
        fitting = max_bytes * len(read) // max(decoded_size(read), 1)
        entries = sum(len(column.dictionary) for column in dictionary_columns(read))
        for_columns = _MIN_ROWS_PER_COLUMN * file.metadata.num_columns
        worthwhile = max(_ROWS_PER_READ, for_columns, entries // _DICTIONARY_ENTRIES_PER_ROW)
        file.reader.set_batch_size(max(min(fitting, worthwhile, BATCH_RECORDS), 1))
        yield read


def _int96_converter(file: pq.ParquetFile) -> Callable[[pa.RecordBatch], pa.RecordBatch]:
    """Returns a function that puts a batch's INT96 times in UTC.

    They are the legacy timestamps that Spark writes by default, and Arrow reads them with no zone.
    """
    is_int96 = [column.physical_type == "INT96" for column in file.schema]
    if not any(is_int96):
        return lambda batch: batch

    def to_utc(batch: pa.RecordBatch) -> pa.RecordBatch:
        leaves = iter(is_int96)
        return pa.record_batch(
            [_mark_as_utc(one, leaves) for one in batch.columns], batch.schema.names
        )

    return to_utc


def _mark_as_utc(array: pa.Array, is_int96: Iterator[bool]) -> pa.Array:
    """Marks INT96 times as UTC. `is_int96` has a flag for each leaf type, or Parquet column."""
    stored = array.storage if isinstance(array, pa.ExtensionArray) else array
    if stored.type.num_fields:
        return map_children(stored, lambda child: _mark_as_utc(child, is_int96))
    return array.cast(pa.timestamp(stored.type.unit, "UTC")) if next(is_int96) else array


def _int96_unit(in_milliseconds: pq.ParquetFile, groups: range, source: str) -> str:
    """Picks the unit for INT96 times. In nanoseconds, Spark's 9999-12-31 silently overflows."""
    legacy = [column.path for column in in_milliseconds.schema if column.physical_type == "INT96"]
    unit = "ns"
    for batch in in_milliseconds.iter_batches(row_groups=groups, columns=legacy) if legacy else ():
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            extremes = (pc.max(pc.abs(times.cast(pa.int64()))) for times in _timestamps(column))
            farthest = max((extreme.as_py() or 0 for extreme in extremes), default=0)
            if farthest >= _YEAR_10000_IN_MS:
                raise UsageError(
                    f"{source}: cannot read the column {name!r} of type INT96: it has a timestamp"
                    " past the year 9999, on whose meaning writers and readers disagree"
                )
            unit = "us" if farthest >= _NANOSECOND_RANGE_IN_MS else unit
    return unit


def _timestamps(array: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _timestamps(child)
    elif pa.types.is_nested(array.type):
        yield from _timestamps(array.values)
    elif pa.types.is_timestamp(array.type):
        yield array
