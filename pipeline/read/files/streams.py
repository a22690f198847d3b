"""Turns streams of Arrow batches, from a file, a table or a frame, into chunks of records.

There are three steps. Arrow's many layouts for the same values are normalized to the few that the
engine knows. The batches are resized to the size of a chunk. Then each row becomes a record.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw
from pyarrow import types

from pipeline.engine import columns
from pipeline.engine.arrays import offsets_of
from pipeline.engine.columns import TEXT, to_json
from pipeline.read.files.units import (
    BATCH_BYTES,
    BATCH_RECORDS,
    STRUCT_TO_JSON,
    TOO_LARGE,
    Chunk,
    Format,
    Slice,
    even_starts,
)
from pipeline.read.options import ArrowStream
from pipeline.read.records.addresses import WantedFields
from pipeline.read.records.flat import nest_columns
from pipeline.read.records.raw import EMPTY_OBJECT, Members, Text
from pipeline.support.errors import RecordError, TransientError, UsageError, format_error_type
from pipeline.syntax.values import MAX_RECORD_BYTES

_REFUSED_EXTENSIONS = ("arrow.opaque", "pandas.period")
"""Extension types whose storage is not their meaning. They keep their type, to be refused later."""
_NOT_READ = Raw(b"null")
_MAX_STRUCT_FIELDS = 500
"""Each field of a struct costs the engine time in every batch, so wider structs go as text."""
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_MIN_BYTES_PER_COLUMN = 8 << 10
"""Nulls take room too, so a very wide table needs larger chunks to get a thousand rows in one."""
_ROWS_PER_READ = 1024
_CONVERSION_ERRORS = (ValueError, TypeError, OverflowError, NotImplementedError)

_Fixer = Callable[[pa.Field], pa.Field]
"""Returns the type that a column should be read as, or raises a `UsageError`."""


class Stream(Format):
    """Rows that are not in a file. They cannot be sliced, and the run's own process reads them."""

    name = "stream"
    extensions = ()
    is_text = False
    is_file = False

    def __init__(self, opener: Callable[[], ArrowStream], fix_field: _Fixer | None = None) -> None:
        self._opener, self._fix_field = opener, fix_field or (lambda field: field)

    def read(self, slice_: Slice, wanted: WantedFields) -> Iterator[Chunk]:
        source = slice_.file.location.shown

        def fix_if_wanted(field: pa.Field) -> pa.Field:
            return self._fix_field(field) if wanted.has(field.name) else field

        return to_chunks(_read_stream(self._opener, fix_if_wanted, source), wanted, source)


def _read_stream(
    opener: Callable[[], ArrowStream], fix_field: _Fixer, source: str
) -> Iterator[pa.RecordBatch]:
    """Yields a stream's rows in small batches, as a frame comes as one, too large to copy whole."""
    reader, rows = None, 0
    try:
        # Through Arrow's C interface, a reader's error would lose its type.
        given, reader_type = opener(), pa.RecordBatchReader
        with given if isinstance(given, reader_type) else reader_type.from_stream(given) as reader:
            kept = [index for index, field in enumerate(reader.schema) if not _is_row_number(field)]
            fields = [fix_field(reader.schema[index]) for index in kept]
            for batch in reader:
                for start in range(0, len(batch), _ROWS_PER_READ):
                    yield _cast_to(fields, batch.select(kept).slice(start, _ROWS_PER_READ))
                rows += len(batch)
    except UsageError:
        raise
    except Exception as error:
        if reader is None and isinstance(error, _CONVERSION_ERRORS):
            raise UsageError(
                f"cannot read {source} as a table in Arrow ({type(error).__name__}); give any"
                " column of dicts, of mixed types or of other Python objects as text"
            ) from error
        position = f" past row {rows:,}" if rows else ""
        raise TransientError(
            f"cannot read {source}{position}: {format_error_type(error)}"
        ) from error


def _cast_to(fields: list[pa.Field], batch: pa.RecordBatch) -> pa.RecordBatch:
    """Casts only the columns whose type differs, as a cast can fail even to the same type."""
    for index, field in enumerate(fields):
        if field.type != batch[index].type:
            batch = batch.set_column(index, field, batch[index].cast(field.type))
    return batch


def _is_row_number(field: pa.Field) -> bool:
    """Whether a column is the index that a filtered pandas frame brings along."""
    return bool(field.name == "__index_level_0__" and pa.types.is_integer(field.type))


def to_chunks(
    batches: Iterable[pa.RecordBatch],
    wanted: WantedFields,
    source: str,
    *,
    keep_in_arrow: bool = True,
) -> Iterator[Chunk]:
    for batch in _resize_batches(_normalize_layouts(batches, wanted)):
        yield chunk_of(batch, wanted, source, keep_in_arrow=keep_in_arrow)


def _normalize_layouts(
    batches: Iterable[pa.RecordBatch], wanted: WantedFields
) -> Iterator[pa.RecordBatch]:
    """Normalizes batches of one schema. An unusual column that is not `wanted` becomes nulls."""
    unusual: list[int] | None = None
    for batch in batches:
        if unusual is None:
            unusual = [n for n, type_ in enumerate(batch.schema.types) if _is_unusual(type_)]
        for index in unusual:
            name = batch.schema.field(index).name
            column = _normalize(batch[index]) if wanted.has(name) else pa.nulls(len(batch))
            batch = batch.set_column(index, name, column)
        yield batch


def _is_unusual(type_: pa.DataType) -> bool:
    """Whether a type needs normalizing. A string view does: a slice would keep its batch's text."""
    if types.is_dictionary(type_):
        return _is_unusual(type_.value_type)
    return (
        isinstance(type_, pa.BaseExtensionType | pa.ListViewType | pa.LargeListViewType)
        or types.is_string_view(type_)
        or types.is_binary_view(type_)
        or types.is_run_end_encoded(type_)
        or any(_is_unusual(type_.field(index).type) for index in range(type_.num_fields))
    )


def _normalize(array: pa.Array) -> pa.Array:
    type_ = array.type
    if types.is_string_view(type_) or types.is_binary_view(type_):
        return array.cast(TEXT if types.is_string_view(type_) else pa.large_binary())
    if not _is_unusual(type_) or types.is_union(type_):
        return array
    if isinstance(type_, pa.BaseExtensionType):
        return _without_extension(array)
    if types.is_dictionary(type_):
        return pa.DictionaryArray.from_arrays(array.indices, _normalize(array.dictionary))
    if types.is_run_end_encoded(type_):
        first, count = array.find_physical_offset(), array.find_physical_length()
        rows = np.arange(array.offset, array.offset + len(array))
        runs = np.searchsorted(array.run_ends.slice(first, count), rows, side="right")
        return _normalize(array.values.slice(first, count)).take(runs)
    return map_children(array, _normalize)


def _without_extension(array: pa.Array) -> pa.Array:
    """Returns what an extension type stores. JSON and UUIDs keep their types."""
    type_ = array.type
    # PostgreSQL's driver hands NUMERIC over as text, so that no digit is lost.
    is_numeric = isinstance(type_, pa.OpaqueType) and type_.type_name == "numeric"
    if is_numeric or isinstance(type_, pa.JsonType):
        return pa.json_(TEXT).wrap_array(array.storage.cast(TEXT))
    if isinstance(type_, pa.Bool8Type):
        return pc.not_equal(array.storage, 0)
    is_kept = isinstance(type_, pa.UuidType) or type_.extension_name in _REFUSED_EXTENSIONS
    return array if is_kept else _normalize(array.storage)


def map_children(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Applies `change` to a struct's fields, a map's keys and values, or a list's elements.

    The array is rebuilt by hand, as Arrow's casts of nested types cannot be trusted: they lose the
    elements of a list view, and refuse a null struct in a map if it has a required field.
    """
    is_null = array.is_null()
    if types.is_struct(array.type):
        children = [change(array.field(index)) for index in range(array.type.num_fields)]
        fields = [old.with_type(new.type) for old, new in zip(array.type, children, strict=True)]
        return pa.StructArray.from_arrays(children, fields=fields, mask=is_null)
    items, lengths = columns.flatten_lists(array)
    if types.is_map(array.type):
        keys, values = map(change, items.flatten())
        return pa.MapArray.from_arrays(offsets_of(lengths), keys, values, mask=is_null)
    return pa.LargeListArray.from_arrays(offsets_of(lengths), change(items), mask=is_null)


def _resize_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Joins small batches and splits large ones, so that each is about the size of a chunk."""
    pending: list[pa.RecordBatch] = []
    size = rows = max_bytes = 0

    def flush() -> Iterator[pa.RecordBatch]:
        batch = pa.concat_batches(pending) if len(pending) > 1 else pending[0]
        starts = even_starts(rows, max(size // max_bytes, 1))
        return (batch[start:stop] for start, stop in pairwise([*starts, rows]))

    for incoming in filter(len, batches):
        max_bytes = max_bytes or chunk_bytes(incoming.schema)
        pending.append(incoming)
        size, rows = size + decoded_size(incoming), rows + len(incoming)
        if size >= max_bytes or rows >= BATCH_RECORDS:
            yield from flush()
            pending, size, rows = [], 0, 0
    if pending:
        yield from flush()


def chunk_bytes(schema: pa.Schema) -> int:
    """Returns how many bytes of rows with this schema make a chunk."""
    leaves = sum(map(_leaf_count, schema.types))
    return max(BATCH_BYTES // _json_bytes_per_byte(schema), _MIN_BYTES_PER_COLUMN * leaves)


def _leaf_count(type_: pa.DataType) -> int:
    return sum(_leaf_count(type_.field(index).type) for index in range(type_.num_fields)) or 1


def _json_bytes_per_byte(schema: pa.Schema) -> int:
    """Returns about how many bytes of JSON a byte of these rows stands for. Structs omit keys."""
    return STRUCT_TO_JSON if any(map(pa.types.is_nested, schema.types)) else 1


def decoded_size(batch: pa.RecordBatch) -> int:
    size: int = batch.nbytes
    for column in dictionary_columns(batch):
        lengths = pc.binary_length(column.dictionary).take(column.indices)
        size += pc.sum(lengths, min_count=0).as_py() - column.dictionary.nbytes
    return size


def dictionary_columns(batch: pa.RecordBatch) -> list[pa.Array]:
    """Returns the dictionary columns of text. Parquet restores those that were written as such."""
    return [
        batch[index]
        for index, type_ in enumerate(batch.schema.types)
        if types.is_dictionary(type_) and type_.value_type in _TEXT_TYPES
    ]


def chunk_of(
    batch: pa.RecordBatch, wanted: WantedFields, source: str, *, keep_in_arrow: bool
) -> Chunk:
    arrays = _columns_of(batch, wanted, source)
    is_large = batch.nbytes * _json_bytes_per_byte(batch.schema) > MAX_RECORD_BYTES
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
    entries = [_reject_if_too_large(record) for record in records] if is_large else records
    return Chunk(len(batch), batch.nbytes, list(enumerate(entries, start=1)), sides)


def _columns_of(batch: pa.RecordBatch, wanted: WantedFields, source: str) -> dict[str, pa.Array]:
    uses = Counter(batch.schema.names)
    if repeated := [name for name, count in uses.items() if count > 1 and wanted.has(name)]:
        raise UsageError(f"{source}: two columns are named {repeated[0]!r}")
    arrays = dict(
        zip(batch.schema.names, map(columns.decode_dictionary, batch.columns), strict=True)
    )
    try:
        return nest_columns(arrays, wanted.nest) if wanted.nest else arrays
    except RecordError as error:
        raise UsageError(f"{source}: {error.message}") from None


def _sides_in_arrow(
    arrays: dict[str, pa.Array], wanted: WantedFields, source: str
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


def _reject_if_too_large(record: Members) -> Members | RecordError:
    return record if sum(map(len, record.values())) <= MAX_RECORD_BYTES else TOO_LARGE


def _holds_objects(type_: pa.DataType) -> bool:
    is_object = pa.types.is_struct(type_) or pa.types.is_map(type_)
    return is_object and _field_count(type_) <= _MAX_STRUCT_FIELDS and _is_plain_data(type_)


def _field_count(type_: pa.DataType) -> int:
    return 1 + sum(_field_count(type_.field(index).type) for index in range(type_.num_fields))


def _is_plain_data(type_: pa.DataType) -> bool:
    """Whether a type can stay in Arrow.

    Embedded JSON has to be parsed, and dictionaries cannot change within a scratch file.
    """
    if (
        isinstance(type_, pa.JsonType)
        or columns.may_be_variant(type_)
        or types.is_dictionary(type_)
    ):
        return False
    return all(_is_plain_data(type_.field(index).type) for index in range(type_.num_fields))


@lru_cache(maxsize=16)
def _require_readable(type_: pa.DataType) -> None:
    to_json(pa.nulls(0, type_))


def _as_text(array: pa.Array) -> pa.Array | None:
    """Returns a side that is stored as JSON text: typed as such, or as strings or bare bytes."""
    if isinstance(array.type, pa.JsonType):
        array = array.storage
    elif columns.holds_variants(array) and not columns.is_shredded(array.type):
        array = columns.variant_text(array)
    return array.cast(pa.large_binary()) if array.type in _TEXT_TYPES else None
