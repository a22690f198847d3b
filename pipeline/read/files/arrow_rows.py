"""Arrow rows as records, whatever table they are of."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import pyarrow as pa
from msgspec import Raw

from pipeline.base.arrays import columns
from pipeline.base.arrays.json_columns import to_json
from pipeline.base.arrays.variants import holds_variants, is_shredded, may_be_variant, variant_text
from pipeline.base.errors import RecordError, UsageError
from pipeline.base.vocabulary import MAX_RECORD_BYTES
from pipeline.read.files.units import STRUCT_TO_JSON, TOO_LARGE, Chunk
from pipeline.read.records.addresses import Wanted
from pipeline.read.records.nesting import nested_columns
from pipeline.read.records.raw import EMPTY_OBJECT, Members, Text

_NOT_READ = Raw(b"null")
_MOST_FIELDS = 500
"""The engine pays for each field of a struct in every batch, so wider ones go to it as text."""
TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def chunk_of(batch: pa.RecordBatch, wanted: Wanted, source: str, *, keep_in_arrow: bool) -> Chunk:
    arrays = _columns_of(batch, wanted, source)
    is_large = batch.nbytes * json_bytes_a_byte(batch.schema) > MAX_RECORD_BYTES
    sides = _sides_in_arrow(arrays, wanted, source) if keep_in_arrow and not is_large else None
    values: dict[str, list[Any]] = {}
    for name, array in arrays.items():
        with _naming_the_column(name, array, source):
            if sides and name in wanted.sides:
                is_there = array.is_valid().to_pylist()
                values[name] = [EMPTY_OBJECT if there else None for there in is_there]
            elif name in wanted.sides and (text := _as_text(array)) is not None:
                values[name] = [None if cell is None else Text(cell) for cell in text.to_pylist()]
            elif wanted.has(name):
                array.validate(full=True)
                texts = to_json(array).cast(pa.large_binary()).to_pylist()
                values[name] = [text and Raw(text) for text in texts]
            else:
                values[name] = [_NOT_READ] * len(batch)
    records: list[Members] = [{} for _ in range(len(batch))]
    for name, column in values.items():
        for record, value in zip(records, column, strict=True):
            if value is not None:
                record[name] = value
    entries = [_within_limit(record) for record in records] if is_large else records
    return Chunk(len(batch), batch.nbytes, list(enumerate(entries, start=1)), sides)


def _columns_of(batch: pa.RecordBatch, wanted: Wanted, source: str) -> dict[str, pa.Array]:
    uses = Counter(batch.schema.names)
    if repeated := [name for name, count in uses.items() if count > 1 and wanted.has(name)]:
        raise UsageError(f"{source}: two columns are named {repeated[0]!r}")
    arrays = dict(zip(batch.schema.names, map(columns.plain, batch.columns), strict=True))
    try:
        return nested_columns(arrays, wanted.nest) if wanted.nest else arrays
    except RecordError as fault:
        raise UsageError(f"{source}: {fault.message}") from None


def json_bytes_a_byte(schema: pa.Schema) -> int:
    """Returns about how much JSON a byte of such rows stands for. Structs leave out the keys."""
    return STRUCT_TO_JSON if any(map(pa.types.is_nested, schema.types)) else 1


def _sides_in_arrow(
    arrays: dict[str, pa.Array], wanted: Wanted, source: str
) -> tuple[pa.Array, ...] | None:
    """Returns both sides if they are structs or maps, which the engine can take as they are."""
    if len(wanted.sides) < 2 or wanted.others is None or not wanted.others.isdisjoint(wanted.sides):
        return None
    sides = tuple(arrays.get(name, pa.nulls(0)) for name in wanted.sides)
    if not all(map(_holds_objects, (side.type for side in sides))):
        return None
    for name, side in zip(wanted.sides, sides, strict=True):
        with _naming_the_column(name, side, source):
            side.validate(full=True)
            _require_readable(side.type)
    return sides


@contextmanager
def _naming_the_column(name: str, array: pa.Array, source: str) -> Iterator[None]:
    try:
        yield
    except (columns.UnreadableTypeError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        # Arrow's own messages may quote a value.
        cause = {
            pa.ArrowInvalid: "its values are not valid for that type, as text that is not UTF-8",
            pa.ArrowNotImplementedError: "it has no counterpart in JSON",
        }.get(type(error), error)
        raise UsageError(
            f"{source}: cannot read the column {name!r} of type {array.type}: {cause}"
        ) from None


def _within_limit(record: Members) -> Members | RecordError:
    return record if sum(map(len, record.values())) <= MAX_RECORD_BYTES else TOO_LARGE


def _holds_objects(type_: pa.DataType) -> bool:
    is_object = pa.types.is_struct(type_) or pa.types.is_map(type_)
    return is_object and _field_count(type_) <= _MOST_FIELDS and _is_plain_data(type_)


def _field_count(type_: pa.DataType) -> int:
    return 1 + sum(_field_count(type_.field(index).type) for index in range(type_.num_fields))


def _is_plain_data(type_: pa.DataType) -> bool:
    """Embedded JSON has to be parsed, and dictionaries cannot change within a scratch file."""
    if isinstance(type_, pa.JsonType) or may_be_variant(type_) or pa.types.is_dictionary(type_):
        return False
    return all(_is_plain_data(type_.field(index).type) for index in range(type_.num_fields))


@lru_cache(maxsize=16)
def _require_readable(type_: pa.DataType) -> None:
    to_json(pa.nulls(0, type_))


def _as_text(array: pa.Array) -> pa.Array | None:
    """Writers that know no JSON type store a side as a string, and some as bare bytes."""
    if isinstance(array.type, pa.JsonType):
        array = array.storage
    elif holds_variants(array) and not is_shredded(array.type):
        array = variant_text(array)
    return array.cast(pa.large_binary()) if array.type in TEXT_TYPES else None
