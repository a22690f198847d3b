"""Parquet files, a bounded number of rows at a time."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.errors import UsageError
from pipeline.read.chunks import Chunk
from pipeline.read.files import Slice
from pipeline.read.tables import Wanted, chunk_of

_CHUNK_BYTES = 2 << 20
_MAX_ROWS = 10_000
_PROBED_ROWS = 16
_FEWEST_ROWS_KEPT_IN_ARROW = 1000
"""The rows of smaller files go through JSON text, in which many files can share one batch."""
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_NANOSECOND_RANGE_IN_MS = 2**63 // 10**6
_YEAR_10000_IN_MS = 253_402_300_800_000


def read_parquet(part: Slice, wanted: Wanted) -> Iterator[Chunk]:
    with part.file.location.open(read_ahead=False) as stream:
        metadata = pq.read_metadata(stream)
        groups = _row_groups(metadata, part)
        if not groups:
            return
        source = str(part.file.location)
        file = _open(stream, metadata, _int96_unit(_open(stream, metadata, "ms"), groups, source))
        keep_structs = metadata.num_rows >= _FEWEST_ROWS_KEPT_IN_ARROW
        for batch in file.iter_batches(_rows_a_chunk(file, groups), groups, use_threads=False):
            for key, value in part.file.partitions:
                if key not in batch.schema.names and value != _NULL_PARTITION:
                    batch = batch.append_column(key, pa.repeat(value, len(batch)))
            yield chunk_of(batch, wanted, source, keep_structs=keep_structs)


def _open(stream: BinaryIO, metadata: pq.FileMetaData, int96_unit: str) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream,
        metadata=metadata,
        buffer_size=1 << 20,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96_unit,
        arrow_extensions_enabled=True,
        page_checksum_verification=True,
    )


def _row_groups(metadata: pq.FileMetaData, part: Slice) -> list[int]:
    """Those that fall in the slice, if the rows were spread evenly over the file's bytes."""
    groups, rows_before = [], 0
    counts = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    total = max(sum(counts), 1)
    for group, rows in enumerate(counts):
        position = part.file.size * rows_before // total
        if rows and part.start <= position and (part.stop is None or position < part.stop):
            groups.append(group)
        rows_before += rows
    return groups


def _rows_a_chunk(file: pq.ParquetFile, groups: list[int]) -> int:
    """The footer's sizes hide what a dictionary saves, so a few rows are measured too."""
    sizes = (file.metadata.row_group(group) for group in groups)
    stated = max(size.total_byte_size // size.num_rows for size in sizes)
    probe = next(file.iter_batches(_PROBED_ROWS, groups[:1], use_threads=False))
    row_bytes = max(stated, probe.nbytes // len(probe), 1)
    return int(min(max(_CHUNK_BYTES // row_bytes, 1), _MAX_ROWS))


def _int96_unit(in_milliseconds: pq.ParquetFile, groups: list[int], source: str) -> str:
    """Read as nanoseconds, Spark's 9999-12-31 would silently wrap round into another century."""
    legacy = [one.path for one in in_milliseconds.schema if one.physical_type == "INT96"]
    unit = "ns"
    for batch in in_milliseconds.iter_batches(row_groups=groups, columns=legacy) if legacy else ():
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            extremes = (pc.max(pc.abs(times.cast(pa.int64()))) for times in _timestamps(column))
            farthest = max((one.as_py() or 0 for one in extremes), default=0)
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
