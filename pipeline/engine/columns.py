"""Arrow columns as JSON: what each Parquet type means to twindiff.

VARIANT columns as the JSON that they hold. Arrow gives their encoding, which DuckDB reads.

Writes Arrow columns as JSON text.
"""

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

from pipeline.engine.arrays import Ints, starts_of
from pipeline.support.errors import RecordError, UsageError
from pipeline.support.storage import Location
from pipeline.syntax.json_text import validated
from pipeline.syntax.values import JsonType

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

TEXT = pa.large_string()


class UnreadableTypeError(Exception):
    """An Arrow type that has no meaning as JSON."""


def plain(array: pa.Array) -> pa.Array:
    """Returns the values of a dictionary, and any other array as it is."""
    return plain(array.dictionary_decode()) if types.is_dictionary(array.type) else array


def is_list(type_: pa.DataType) -> bool:
    return types.is_nested(type_) and not (types.is_struct(type_) or types.is_union(type_))


def children(array: pa.Array) -> tuple[pa.Array, Ints]:
    """The elements of a list column, or the entries of a map column, and each row's count."""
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
    """Each value as the report shows it, strings without quotes. Nulls stay null."""
    type_ = array.type
    if type_ in _CAST_AS_IS or types.is_integer(type_):
        return array.cast(TEXT)
    if types.is_floating(type_):
        return _floats(array)
    if types.is_decimal(type_):
        return each(array, "{:f}".format)
    if isinstance(type_, pa.UuidType):
        return each(array.storage, lambda value: str(uuid.UUID(bytes=value)))
    if type_ in _BINARY or types.is_fixed_size_binary(type_):
        return each(array.cast(pa.large_binary()), lambda value: base64.b64encode(value).decode())
    if types.is_date(type_) or types.is_timestamp(type_):
        return _instants(array)
    if types.is_time(type_):
        return _without_trailing_zeros(array.cast(TEXT))
    raise UnreadableTypeError(f"{type_} has no counterpart in JSON")


def quote(text: str) -> str:
    return msgspec.json.encode(text).decode()


def concat(*parts: pa.Array | str) -> pa.Array:
    texts = (pa.scalar(part, TEXT) if isinstance(part, str) else part for part in (*parts, ""))
    return pc.binary_join_element_wise(*texts)


def each(array: pa.Array, spell: Callable[[Any], str]) -> pa.Array:
    spelled = [None if value is None else spell(value) for value in array.to_pylist()]
    return pa.array(spelled, TEXT)


def _floats(array: pa.Array) -> pa.Array:
    """The shortest decimal that reads back as the same float, at the column's own width."""
    if types.is_float16(array.type):
        array = each(array, lambda value: str(np.float16(value))).cast(pa.float64())
    floats = pl.Series(array)
    text = floats.cast(pl.String)
    if np.isinf(floats.to_numpy()).any():
        text = text.replace({"inf": "Infinity", "-inf": "-Infinity"})
    return text.to_arrow()


def _instants(array: pa.Array) -> pa.Array:
    """Through NumPy, whose calendar does not end with the year 9999."""
    is_date = types.is_date(array.type)
    array = array.cast(pa.date32()) if is_date else array
    moments = array.to_numpy(zero_copy_only=False)
    spelled = pa.array(np.datetime_as_string(moments), TEXT, mask=np.isnat(moments))
    expanded = pc.replace_substring_regex(spelled, r"^([0-9]{5})", r"+\1")
    text = concat(_without_trailing_zeros(expanded), "" if is_date or not array.type.tz else "Z")
    # DuckDB writes its infinite dates as the greatest integer and its negative.
    ticks = array.view(pa.int32() if is_date else pa.int64())
    greatest = 2 ** (ticks.type.bit_width - 1) - 1
    for tick, word in ((greatest, "infinity"), (-greatest, "-infinity")):
        text = pc.if_else(pc.equal(ticks, tick), pa.scalar(word, TEXT), text)
    return text


def _without_trailing_zeros(times: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(times, r"(\.[0-9]*[1-9])0+$|\.0+$", r"\1")


_CAST_AS_IS = (pa.string(), TEXT, pa.bool_(), pa.null())
_BINARY = (pa.binary(), pa.large_binary())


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


def as_json(side: pa.ChunkedArray) -> pa.Array:
    """Takes a batch's `target` or `observed`, which is JSON already unless it stayed in Arrow."""
    documents = side.combine_chunks()
    if documents.type == pa.large_binary():
        return documents
    return to_json(documents).cast(pa.large_binary())


def to_json(array: pa.Array) -> pa.Array:
    """Null rows stay null. A struct's null field is left out, as it may as well be absent."""
    array = plain(array)
    if holds_variants(array):
        return variant_text(array)
    if pa.types.is_struct(array.type):
        return _objects(array)
    if is_list(array.type):
        return _lists(array)
    if isinstance(array.type, pa.JsonType):
        return each(array.storage, _embedded)
    text = scalar_text(array)
    is_string = scalar_type(array.type) == JsonType.STRING
    return _quoted(text) if is_string else text


def _quoted(texts: pa.Array) -> pa.Array:
    needs_escapes = pc.any(pc.match_substring_regex(texts, r'["\\\x00-\x1f]')).as_py()
    return each(texts, quote) if needs_escapes else concat('"', texts, '"')


def _objects(array: pa.Array) -> pa.Array:
    by_type: dict[pa.DataType, list[int]] = {}
    for position, field in enumerate(array.type):
        by_type.setdefault(field.type, []).append(position)
    fields = array.flatten()
    keys = pa.array([f"{quote(name)}:" for name in array.type.names], TEXT)
    # Fields of one type are written in one go, and only where they are not null. So the struct of
    # a mixed fleet, with thousands of fields that few rows have, costs little more than its values.
    cells, members = [np.empty(0, np.int64)], [pa.nulls(0, TEXT)]
    for positions in by_type.values():
        stacked = pa.concat_arrays([plain(fields[position]) for position in positions])
        is_there = stacked.is_valid()
        nth, row = np.divmod(pc.indices_nonzero(is_there).to_numpy().astype(int), len(array) or 1)
        field = np.take(positions, nth)
        cells.append(row * len(fields) + field)
        members.append(concat(keys.take(field), to_json(stacked.filter(is_there))))
    cell = np.concatenate(cells)
    in_order = pa.concat_arrays(members).take(np.argsort(cell, kind="stable"))
    lengths = np.bincount(cell // (len(fields) or 1), minlength=len(array))
    return _joined(array, in_order, lengths, "{}")


def _lists(array: pa.Array) -> pa.Array:
    items, lengths = children(array)
    if pa.types.is_map(array.type):
        keys, values = items.flatten()
        quoted = _quoted(scalar_text(plain(keys)))
        texts, brackets = concat(quoted, ":", to_json(values).fill_null("null")), "{}"
    else:
        texts, brackets = to_json(items).fill_null("null"), "[]"
    return _joined(array, texts, lengths, brackets)


def _joined(array: pa.Array, texts: pa.Array, lengths: Ints, brackets: str) -> pa.Array:
    rows = pa.LargeListArray.from_arrays(starts_of(lengths), texts, mask=array.is_null())
    return concat(brackets[0], pc.binary_join(rows, pa.scalar(",", TEXT)), brackets[1])


def _embedded(text: str) -> str:
    """A column of the JSON type holds JSON. What is none after all counts as a string."""
    try:
        return bytes(validated(text.encode(), "")).decode()
    except RecordError:
        return quote(text)
