"""VARIANT columns as the JSON that they hold. Arrow gives their encoding, which DuckDB reads."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays.columns import TEXT, UnreadableTypeError
from pipeline.base.errors import UsageError
from pipeline.base.storage import Location

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_ROWS_AT_ONCE = 128
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_HEADERS = [bytes([flags << 4 | 1]) for flags in range(16) if not flags & 2]
"""The first byte of `metadata`: version 1, and any flags but the reserved one."""


def may_be_variant(type_: pa.DataType) -> bool:
    """Arrow has no type for it, so it comes as a struct of these names."""
    if not pa.types.is_struct(type_):
        return False
    has_its_names = {"metadata"} < set(type_.names) <= {"metadata", "value", "typed_value"}
    return has_its_names and all(one.type in _BYTES for one in type_ if one.name != "typed_value")


def is_shredded(type_: pa.DataType) -> bool:
    """A writer may keep the commonest members of a VARIANT as columns of their own."""
    return may_be_variant(type_) and "typed_value" in type_.names


def holds_variants(array: pa.Array) -> bool:
    """A VARIANT's `metadata` is required. Once Polars has made it optional, its bytes tell."""
    if not may_be_variant(array.type):
        return False
    if is_shredded(array.type) or not array.type["metadata"].nullable:
        return True
    first_bytes = pc.binary_slice(array.drop_null().field("metadata"), 0, 1)
    return set(first_bytes.unique().to_pylist()) <= set(_HEADERS)


def variant_text(array: pa.Array) -> pa.Array:
    if is_shredded(array.type):
        raise UnreadableTypeError("a shredded VARIANT is read only as a whole column of a file")
    with _duckdb() as db:
        encoded = db.from_arrow(pa.table(array.flatten(), array.type.names))
        texts = encoded.select("variant_bytes_to_variant(metadata || value)::JSON")
        return texts.to_arrow_table()[0].combine_chunks().cast(TEXT)


def with_shredded_read(
    batches: Iterator[pa.RecordBatch], columns: list[int], file: Location, rows: range
) -> Iterator[pa.RecordBatch]:
    """Takes some `rows` of a Parquet file. DuckDB joins shreds only from the file itself."""
    with _duckdb() as db:
        path = file.path
        if not file.is_local:
            db.register_filesystem(file.fs)
            path = file.fs.unstrip_protocol(path)
        table = db.read_parquet(glob.escape(path), hive_partitioning=False)
        if bare := [table.columns[index] for index in columns if table.types[index] != "VARIANT"]:
            raise UsageError(
                f"{file}: the column {bare[0]!r} is a shredded VARIANT that has lost its"
                " annotation, as when pyarrow or Polars rewrites a file; give the original"
            )
        as_text = table.select(", ".join(f"#{column + 1}::JSON" for column in columns))
        texts = as_text.limit(len(rows), rows.start).to_arrow_reader(_ROWS_AT_ONCE)
        ahead = texts.schema.empty_table()
        for batch in batches:
            while len(ahead) < len(batch):
                ahead = pa.concat_tables([ahead, pa.table(texts.read_next_batch())])
            for column, text in zip(columns, ahead[: len(batch)].columns, strict=True):
                as_json = pa.json_(TEXT).wrap_array(text.combine_chunks().cast(TEXT))
                batch = batch.set_column(column, batch.schema.names[column], as_json)
            ahead = ahead[len(batch) :]
            yield batch


@contextmanager
def _duckdb() -> Iterator["DuckDBPyConnection"]:
    import duckdb

    try:
        with duckdb.connect(config={"threads": 1}) as db:
            db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield db
    except duckdb.Error as error:
        # Its message may quote a value.
        raise OSError(f"DuckDB cannot read a VARIANT in it ({type(error).__name__})") from None
