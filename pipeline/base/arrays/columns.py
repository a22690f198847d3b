"""Arrow columns as JSON: what each Parquet type means to twindiff."""

import base64
import uuid
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from pipeline.base.arrays.codes import Ints
from pipeline.base.vocabulary import JsonType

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
