"""VARIANT columns as the JSON that they hold. Arrow gives their encoding, which DuckDB reads."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pyarrow as pa

from pipeline.base.arrays.columns import TEXT, UnreadableTypeError
from pipeline.base.storage import Location

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_ROWS_AT_ONCE = 128


def is_variant(type_: pa.DataType) -> bool:
    if not pa.types.is_struct(type_):
        return False
    headers = (
        pa.field("metadata", binary, nullable=False) for binary in (pa.binary(), pa.large_binary())
    )
    has_its_names = {"metadata"} < set(type_.names) <= {"metadata", "value", "typed_value"}
    return has_its_names and any(header in list(type_) for header in headers)


def is_shredded(type_: pa.DataType) -> bool:
    """A writer may keep the commonest members of a VARIANT as columns of their own."""
    return is_variant(type_) and "typed_value" in type_.names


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
        texts = db.sql(
            f"SELECT {', '.join(f'#{column + 1}::JSON' for column in columns)}"
            " FROM read_parquet(?, hive_partitioning = false) LIMIT ? OFFSET ?",
            params=[glob.escape(path), len(rows), rows.start],
        ).to_arrow_reader(_ROWS_AT_ONCE)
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
