"""INT96, the legacy timestamps that Spark writes by default: instants in UTC, with no unit."""

from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.base.errors import UsageError

_NANOSECOND_RANGE_IN_MS = 2**63 // 10**6
_YEAR_10000_IN_MS = 253_402_300_800_000


def int96_in_utc(file: pq.ParquetFile) -> Callable[[pa.RecordBatch], pa.RecordBatch]:
    """Returns a function that puts a batch's INT96 times in UTC. Arrow reads them with no zone."""
    is_int96 = [column.physical_type == "INT96" for column in file.schema]
    if not any(is_int96):
        return lambda batch: batch
    leaves = iter(is_int96)
    schema = pa.schema([_zoned(field, leaves) for field in file.schema_arrow])
    return lambda batch: batch.cast(schema)


def _zoned(field: pa.Field, is_int96: Iterator[bool]) -> pa.Field:
    """Takes one flag for each leaf of the field, as Parquet has one column for each."""
    type_ = field.type
    stored = type_.storage_type if isinstance(type_, pa.BaseExtensionType) else type_
    if not stored.num_fields:
        return field.with_type(pa.timestamp(stored.unit, "UTC")) if next(is_int96) else field
    before = [stored.field(index) for index in range(stored.num_fields)]
    after = [_zoned(child, is_int96) for child in before]
    if after == before:
        return field
    if pa.types.is_struct(stored):
        return field.with_type(pa.struct(after))
    is_map = pa.types.is_map(stored)
    return field.with_type(pa.map_(*after[0].type) if is_map else pa.large_list(*after))


def int96_unit(in_milliseconds: pq.ParquetFile, groups: range, source: str) -> str:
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
