"""Rows of an Arrow table as records, so that one reader serves Parquet, frames and JSON."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw

from pipeline import columns
from pipeline.errors import RecordError, UsageError
from pipeline.read.chunks import TOO_LARGE, Chunk
from pipeline.read.raw import EMPTY_OBJECT, Members, Text, Value, validated
from pipeline.vocabulary import MAX_RECORD_BYTES, JsonType

_NOT_READ = Raw(b"null")
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_BYTE_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


class Wanted(NamedTuple):
    """The columns that a run looks at."""

    sides: tuple[str, ...]
    """Those that are a whole side."""
    others: frozenset[str] | None
    """Those that hold an id, a label or options, or have a side within. None is all."""


def chunk_of(batch: pa.RecordBatch, wanted: Wanted, source: str, *, keep_structs: bool) -> Chunk:
    arrays = dict(zip(batch.schema.names, map(columns.plain, batch.columns), strict=True))
    is_large = batch.nbytes > MAX_RECORD_BYTES // 4
    keep_structs = keep_structs and not is_large and _can_stay_in_arrow(arrays, wanted)
    values: dict[str, list[Value | None]] = {}
    for name, array in arrays.items():
        with _naming_the_column(name, array, source):
            if keep_structs and name in wanted.sides:
                array.validate(full=True)
                _to_json(array[:0])
                values[name] = [
                    EMPTY_OBJECT if there else None for there in array.is_valid().to_pylist()
                ]
            elif name in wanted.sides and (text := _as_text(array)) is not None:
                values[name] = [None if one is None else Text(one) for one in text.to_pylist()]
            elif name in wanted.sides or wanted.others is None or name in wanted.others:
                array.validate(full=True)
                values[name] = [one and Raw(one) for one in _to_json(array).to_pylist()]
            else:
                values[name] = [_NOT_READ] * len(batch)
    rows = zip(*values.values(), strict=True)
    records = [{k: v for k, v in zip(values, row, strict=True) if v is not None} for row in rows]
    entries = [_within_limit(record) for record in records] if is_large else records
    structs = (arrays[wanted.sides[0]], arrays[wanted.sides[1]]) if keep_structs else None
    return Chunk(len(batch), list(enumerate(entries, start=1)), structs)


@contextmanager
def _naming_the_column(name: str, array: pa.Array, source: str) -> Iterator[None]:
    try:
        yield
    except (columns.UnreadableTypeError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        # Arrow's own messages may quote a value.
        is_ours = isinstance(error, columns.UnreadableTypeError)
        cause = (
            error
            if is_ours
            else "its values are not valid for that type, as text that is not UTF-8"
        )
        raise UsageError(
            f"{source}: cannot read the column {name!r} of type {array.type}: {cause}"
        ) from None


def _within_limit(record: Members) -> Members | RecordError:
    return record if sum(map(len, record.values())) <= MAX_RECORD_BYTES else TOO_LARGE


def _can_stay_in_arrow(arrays: dict[str, pa.Array], wanted: Wanted) -> bool:
    if len(wanted.sides) < 2 or wanted.others is None or not wanted.others.isdisjoint(wanted.sides):
        return False
    types = [arrays[side].type if side in arrays else pa.null() for side in wanted.sides]
    are_objects = all(pa.types.is_struct(type_) or pa.types.is_map(type_) for type_ in types)
    return are_objects and all(map(_is_plain_data, types))


def _is_plain_data(type_: pa.DataType) -> bool:
    """Embedded JSON has to be parsed, and dictionaries cannot change within a scratch file."""
    if isinstance(type_, pa.JsonType) or pa.types.is_dictionary(type_):
        return False
    return all(_is_plain_data(type_.field(index).type) for index in range(type_.num_fields))


def _as_text(array: pa.Array) -> pa.Array | None:
    """Writers that know no JSON type store a side as a string, and some as bare bytes."""
    if isinstance(array.type, pa.JsonType):
        array = array.storage
    return array.cast(pa.large_binary()) if array.type in _TEXT_TYPES + _BYTE_TYPES else None


def _to_json(array: pa.Array) -> pa.Array:
    return columns.render(array, _scalars, "null")


def _scalars(array: pa.Array) -> pa.Array:
    if isinstance(array.type, pa.JsonType):
        texts = array.storage.cast(columns.TEXT)
        parsed = pa.array([text and _if_valid(text) for text in texts.to_pylist()], columns.TEXT)
        return pc.if_else(pc.not_equal(parsed, ""), parsed, columns.quoted(texts))
    text = columns.scalar_text(array)
    return columns.quoted(text) if columns.scalar_type(array.type) == JsonType.STRING else text


def _if_valid(text: str) -> str:
    """A column of the JSON type holds JSON. What is none after all counts as a string."""
    try:
        return bytes(validated(text.encode(), "")).decode()
    except RecordError:
        return ""
