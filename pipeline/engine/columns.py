"""Writes Arrow columns as JSON text, and so defines what each Parquet type means to twindiff."""

import base64
import glob
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from pipeline.engine.arrays import Ints, offsets_of
from pipeline.support.errors import RecordError, UsageError
from pipeline.support.storage import Location
from pipeline.syntax.json_text import validate_json
from pipeline.syntax.values import JsonType

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

TEXT = pa.large_string()
_VARIANT_FIELD_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
_CAST_AS_IS = (pa.string(), TEXT, pa.bool_(), pa.null())
_BINARY = (pa.binary(), pa.large_binary())
_SHREDDED_BATCH_ROWS = 128
_VARIANT_HEADERS = [bytes([flags << 4 | 1]) for flags in range(16) if not flags & 2]
"""The first byte of a VARIANT's `metadata`: version 1, and any flags but the reserved one."""


class UnreadableTypeError(Exception):
    """An Arrow type that has no meaning as JSON."""


def side_to_json(side: pa.ChunkedArray) -> pa.Array:
    """Returns a batch's `target` or `observed` as JSON text, converting it if it is a struct."""
    documents = side.combine_chunks()
    if documents.type == pa.large_binary():
        return documents
    return to_json(documents).cast(pa.large_binary())


def to_json(array: pa.Array) -> pa.Array:
    """Writes each row as JSON. Null rows stay null, and a struct's null field counts as absent."""
    array = decode_dictionary(array)
    if holds_variants(array):
        return variant_text(array)
    if types.is_struct(array.type):
        return _structs_to_json(array)
    if is_list(array.type):
        return _lists_to_json(array)
    if isinstance(array.type, pa.JsonType):
        return _map_to_text(array.storage, _json_or_string)
    text = scalar_text(array)
    is_string = scalar_type(array.type) == JsonType.STRING
    return _quote_all(text) if is_string else text


def _quote_all(texts: pa.Array) -> pa.Array:
    needs_escapes = pc.any(pc.match_substring_regex(texts, r'["\\\x00-\x1f]')).as_py()
    return _map_to_text(texts, quote) if needs_escapes else concat('"', texts, '"')


def _structs_to_json(array: pa.Array) -> pa.Array:
    by_type: dict[pa.DataType, list[int]] = {}
    for position, field in enumerate(array.type):
        by_type.setdefault(field.type, []).append(position)
    fields = array.flatten()
    keys = pa.array([f"{quote(name)}:" for name in array.type.names], TEXT)
    # Fields of one type are written in one go, and only where they are not null. So the struct of
    # a mixed fleet, with thousands of fields that few rows have, costs little more than its values.
    cells, members = [np.empty(0, np.int64)], [pa.nulls(0, TEXT)]
    for positions in by_type.values():
        stacked = pa.concat_arrays([decode_dictionary(fields[position]) for position in positions])
        is_there = stacked.is_valid()
        nth, row = np.divmod(pc.indices_nonzero(is_there).to_numpy().astype(int), len(array) or 1)
        field = np.take(positions, nth)
        cells.append(row * len(fields) + field)
        members.append(concat(keys.take(field), to_json(stacked.filter(is_there))))
    cell = np.concatenate(cells)
    in_order = pa.concat_arrays(members).take(np.argsort(cell, kind="stable"))
    lengths = np.bincount(cell // (len(fields) or 1), minlength=len(array))
    return _join_in_brackets(array, in_order, lengths, "{}")


def _lists_to_json(array: pa.Array) -> pa.Array:
    items, lengths = flatten_lists(array)
    if types.is_map(array.type):
        keys, values = items.flatten()
        quoted = _quote_all(scalar_text(decode_dictionary(keys)))
        texts, brackets = concat(quoted, ":", to_json(values).fill_null("null")), "{}"
    else:
        texts, brackets = to_json(items).fill_null("null"), "[]"
    return _join_in_brackets(array, texts, lengths, brackets)


def _join_in_brackets(array: pa.Array, texts: pa.Array, lengths: Ints, brackets: str) -> pa.Array:
    rows = pa.LargeListArray.from_arrays(offsets_of(lengths), texts, mask=array.is_null())
    return concat(brackets[0], pc.binary_join(rows, pa.scalar(",", TEXT)), brackets[1])


def _json_or_string(text: str) -> str:
    """Returns the text from a column of the JSON type, quoted as a string if it is not valid."""
    try:
        return bytes(validate_json(text.encode(), "")).decode()
    except RecordError:
        return quote(text)


def decode_dictionary(array: pa.Array) -> pa.Array:
    """Decodes a dictionary array, and returns any other array as it is."""
    return (
        decode_dictionary(array.dictionary_decode()) if types.is_dictionary(array.type) else array
    )


def is_list(type_: pa.DataType) -> bool:
    return types.is_nested(type_) and not (types.is_struct(type_) or types.is_union(type_))


def flatten_lists(array: pa.Array) -> tuple[pa.Array, Ints]:
    """Returns the elements of a list column or the entries of a map, and each row's count."""
    if types.is_map(array.type):
        # The same buffers as a list. A cast would lose elements of the type null.
        entries, buffers = array.values, array.buffers()[:2]
        array = pa.Array.from_buffers(
            pa.list_(entries.type), len(array), buffers, offset=array.offset, children=[entries]
        )
    return pc.list_flatten(array), pc.list_value_length(array).fill_null(0).to_numpy()


def scalar_type(type_: pa.DataType) -> JsonType:
    if types.is_integer(type_) or types.is_floating(type_) or types.is_decimal(type_):
        return JsonType.NUMBER
    if types.is_boolean(type_):
        return JsonType.BOOLEAN
    return JsonType.NULL if types.is_null(type_) else JsonType.STRING


def scalar_text(array: pa.Array) -> pa.Array:
    """Returns each value as the report shows it, strings without quotes. Nulls stay null."""
    type_ = array.type
    if type_ in _CAST_AS_IS or types.is_integer(type_):
        return array.cast(TEXT)
    if types.is_floating(type_):
        return _format_floats(array)
    if types.is_decimal(type_):
        return _map_to_text(array, "{:f}".format)
    if isinstance(type_, pa.UuidType):
        return _map_to_text(array.storage, lambda value: str(uuid.UUID(bytes=value)))
    if type_ in _BINARY or types.is_fixed_size_binary(type_):
        binaries = array.cast(pa.large_binary())
        return _map_to_text(binaries, lambda value: base64.b64encode(value).decode())
    if types.is_date(type_) or types.is_timestamp(type_):
        return _format_instants(array)
    if types.is_time(type_):
        return _without_trailing_zeros(array.cast(TEXT))
    raise UnreadableTypeError(f"{type_} has no counterpart in JSON")


def quote(text: str) -> str:
    return msgspec.json.encode(text).decode()


def concat(*parts: pa.Array | str) -> pa.Array:
    texts = (pa.scalar(part, TEXT) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*texts)


def _map_to_text(array: pa.Array, to_text: Callable[[Any], str]) -> pa.Array:
    texts = [None if value is None else to_text(value) for value in array.to_pylist()]
    return pa.array(texts, TEXT)


def _format_floats(array: pa.Array) -> pa.Array:
    """Writes the shortest decimal that reads back as the same float, at the column's own width."""
    if types.is_float16(array.type):
        array = _map_to_text(array, lambda value: str(np.float16(value))).cast(pa.float64())
    floats = pl.Series(array)
    text = floats.cast(pl.String)
    if np.isinf(floats.to_numpy()).any():
        text = text.replace({"inf": "Infinity", "-inf": "-Infinity"})
    return text.to_arrow()


def _format_instants(array: pa.Array) -> pa.Array:
    """Writes dates and timestamps with NumPy, whose calendar does not end with the year 9999."""
    is_date = types.is_date(array.type)
    array = array.cast(pa.date32()) if is_date else array
    moments = array.to_numpy(zero_copy_only=False)
    texts = pa.array(np.datetime_as_string(moments), TEXT, mask=np.isnat(moments))
    expanded = pc.replace_substring_regex(texts, r"^([0-9]{5})", r"+\1")
    text = concat(_without_trailing_zeros(expanded), "" if is_date or not array.type.tz else "Z")
    # DuckDB writes its infinite dates as the greatest integer and its negative.
    ticks = array.view(pa.int32() if is_date else pa.int64())
    greatest = 2 ** (ticks.type.bit_width - 1) - 1
    for tick, name in ((greatest, "infinity"), (-greatest, "-infinity")):
        text = pc.if_else(pc.equal(ticks, tick), pa.scalar(name, TEXT), text)
    return text


def _without_trailing_zeros(times: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(times, r"(\.[0-9]*[1-9])0+$|\.0+$", r"\1")


def may_be_variant(type_: pa.DataType) -> bool:
    """Whether a struct has the fields of a VARIANT, for which Arrow has no type of its own."""
    if not types.is_struct(type_):
        return False
    names_fit = {"metadata"} < set(type_.names) <= {"metadata", "value", "typed_value"}
    return names_fit and all(
        field.type in _VARIANT_FIELD_TYPES for field in type_ if field.name != "typed_value"
    )


def is_shredded(type_: pa.DataType) -> bool:
    """Whether the writer of a VARIANT kept its commonest members as columns of their own."""
    return may_be_variant(type_) and "typed_value" in type_.names


def holds_variants(array: pa.Array) -> bool:
    """Whether a column is a VARIANT. Its bytes decide if Polars has made `metadata` optional."""
    if not may_be_variant(array.type):
        return False
    if is_shredded(array.type) or not array.type["metadata"].nullable:
        return True
    first_bytes = pc.binary_slice(array.drop_null().field("metadata"), 0, 1)
    return set(first_bytes.unique().to_pylist()) <= set(_VARIANT_HEADERS)


def variant_text(array: pa.Array) -> pa.Array:
    """Returns the JSON in a VARIANT column. Arrow gives only the encoding, which DuckDB reads."""
    if is_shredded(array.type):
        raise UnreadableTypeError("a shredded VARIANT is read only as a whole column of a file")
    with _connect_duckdb() as db:
        encoded = db.from_arrow(pa.table(array.flatten(), array.type.names))
        texts = encoded.select("variant_bytes_to_variant(metadata || value)::JSON")
        return texts.to_arrow_table()[0].combine_chunks().cast(TEXT)


def read_shredded_variants(
    batches: Iterator[pa.RecordBatch], columns: list[int], file: Location, rows: range
) -> Iterator[pa.RecordBatch]:
    """Replaces the shredded VARIANT `columns` of the batches with their JSON.

    The batches are these `rows` of a Parquet file. DuckDB reassembles a VARIANT only from the file.
    """
    with _connect_duckdb() as db:
        path = file.path
        if not file.is_local:
            db.register_filesystem(file.fs)
            path = file.fs.unstrip_protocol(path)
        table = db.read_parquet(glob.escape(path), hive_partitioning=False)
        if lost := [table.columns[index] for index in columns if table.types[index] != "VARIANT"]:
            raise UsageError(
                f"{file}: the column {lost[0]!r} is a shredded VARIANT that has lost its"
                " annotation, as when pyarrow or Polars rewrites a file; give the original"
            )
        as_text = table.select(", ".join(f"#{column + 1}::JSON" for column in columns))
        texts = as_text.limit(len(rows), rows.start).to_arrow_reader(_SHREDDED_BATCH_ROWS)
        buffered = texts.schema.empty_table()
        for batch in batches:
            while len(buffered) < len(batch):
                buffered = pa.concat_tables([buffered, pa.table(texts.read_next_batch())])
            for column, text in zip(columns, buffered[: len(batch)].columns, strict=True):
                json_column = pa.json_(TEXT).wrap_array(text.combine_chunks().cast(TEXT))
                batch = batch.set_column(column, batch.schema.names[column], json_column)
            buffered = buffered[len(batch) :]
            yield batch


@contextmanager
def _connect_duckdb() -> Iterator["DuckDBPyConnection"]:
    import duckdb

    try:
        with duckdb.connect(config={"threads": 1}) as db:
            db.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield db
    except duckdb.Error as error:
        # DuckDB's message may quote a value.
        raise OSError(f"DuckDB cannot read a VARIANT in it ({type(error).__name__})") from None
