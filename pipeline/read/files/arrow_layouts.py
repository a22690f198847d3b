"""Arrow has several layouts for the same values. Here they become the few that the rest knows.

Arrays are rebuilt by hand, as Arrow's casts of nested types cannot be trusted: they lose the
elements of a list view, and refuse a null struct in a map if it has a required field.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from pipeline.base.arrays import columns
from pipeline.base.arrays.codes import starts_of
from pipeline.base.arrays.columns import TEXT
from pipeline.read.records.addresses import Wanted

_REFUSED = ("arrow.opaque", "pandas.period")
"""What these store is not what they mean, so they keep their type until they are refused."""


def with_usual_layouts(
    batches: Iterable[pa.RecordBatch], wanted: Wanted
) -> Iterator[pa.RecordBatch]:
    """Takes batches of one schema. An unusual column that is not `wanted` becomes nulls."""
    unusual: list[int] | None = None
    for batch in batches:
        if unusual is None:
            unusual = [
                index for index, type_ in enumerate(batch.schema.types) if _is_unusual(type_)
            ]
        for index in unusual:
            name = batch.schema.field(index).name
            column = _usual(batch[index]) if wanted.has(name) else pa.nulls(len(batch))
            batch = batch.set_column(index, name, column)
        yield batch


def _is_unusual(type_: pa.DataType) -> bool:
    """A string view counts too, as a slice of it would keep all the text of its batch."""
    if types.is_dictionary(type_):
        return _is_unusual(type_.value_type)
    return (
        isinstance(type_, pa.BaseExtensionType | pa.ListViewType | pa.LargeListViewType)
        or types.is_string_view(type_)
        or types.is_binary_view(type_)
        or types.is_run_end_encoded(type_)
        or any(_is_unusual(type_.field(index).type) for index in range(type_.num_fields))
    )


def _usual(array: pa.Array) -> pa.Array:
    type_ = array.type
    if types.is_string_view(type_) or types.is_binary_view(type_):
        return array.cast(TEXT if types.is_string_view(type_) else pa.large_binary())
    if not _is_unusual(type_) or types.is_union(type_):
        return array
    if isinstance(type_, pa.BaseExtensionType):
        return _without_extension(array)
    if types.is_dictionary(type_):
        return pa.DictionaryArray.from_arrays(array.indices, _usual(array.dictionary))
    if types.is_run_end_encoded(type_):
        first, count = array.find_physical_offset(), array.find_physical_length()
        rows = np.arange(array.offset, array.offset + len(array))
        runs = np.searchsorted(array.run_ends.slice(first, count), rows, side="right")
        return _usual(array.values.slice(first, count)).take(runs)
    return with_children(array, _usual)


def _without_extension(array: pa.Array) -> pa.Array:
    """Returns what an extension type stores. JSON and UUIDs keep their types."""
    type_ = array.type
    # PostgreSQL's driver hands NUMERIC over as text, so that no digit is lost.
    is_numeric = isinstance(type_, pa.OpaqueType) and type_.type_name == "numeric"
    if is_numeric or isinstance(type_, pa.JsonType):
        return pa.json_(TEXT).wrap_array(array.storage.cast(TEXT))
    if isinstance(type_, pa.Bool8Type):
        return pc.not_equal(array.storage, 0)
    is_kept = isinstance(type_, pa.UuidType) or type_.extension_name in _REFUSED
    return array if is_kept else _usual(array.storage)


def with_children(array: pa.Array, changed: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Changes the fields of a struct, the keys and values of a map, or the elements of a list."""
    is_null = array.is_null()
    if types.is_struct(array.type):
        children = [changed(array.field(index)) for index in range(array.type.num_fields)]
        fields = [old.with_type(new.type) for old, new in zip(array.type, children, strict=True)]
        return pa.StructArray.from_arrays(children, fields=fields, mask=is_null)
    items, lengths = columns.children(array)
    if types.is_map(array.type):
        keys, values = map(changed, items.flatten())
        return pa.MapArray.from_arrays(starts_of(lengths), keys, values, mask=is_null)
    return pa.LargeListArray.from_arrays(starts_of(lengths), changed(items), mask=is_null)
