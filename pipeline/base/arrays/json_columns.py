"""Writes Arrow columns as JSON text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays import columns
from pipeline.base.arrays.codes import Ints, starts_of
from pipeline.base.arrays.columns import TEXT, concat
from pipeline.base.arrays.variants import holds_variants, variant_text
from pipeline.base.errors import RecordError
from pipeline.base.json_text import validated
from pipeline.base.vocabulary import JsonType


def as_json(side: pa.ChunkedArray) -> pa.Array:
    """Takes a batch's `target` or `observed`, which is JSON already unless it stayed in Arrow."""
    documents = side.combine_chunks()
    if documents.type == pa.large_binary():
        return documents
    return to_json(documents).cast(pa.large_binary())


def to_json(array: pa.Array) -> pa.Array:
    """Null rows stay null. A struct's null field is left out, as it may as well be absent."""
    array = columns.plain(array)
    if holds_variants(array):
        return variant_text(array)
    if pa.types.is_struct(array.type):
        return _objects(array)
    if columns.is_list(array.type):
        return _lists(array)
    if isinstance(array.type, pa.JsonType):
        return columns.each(array.storage, _embedded)
    text = columns.scalar_text(array)
    is_string = columns.scalar_type(array.type) == JsonType.STRING
    return _quoted(text) if is_string else text


def _quoted(texts: pa.Array) -> pa.Array:
    needs_escapes = pc.any(pc.match_substring_regex(texts, r'["\\\x00-\x1f]')).as_py()
    return columns.each(texts, columns.quote) if needs_escapes else concat('"', texts, '"')


def _objects(array: pa.Array) -> pa.Array:
    by_type: dict[pa.DataType, list[int]] = {}
    for position, field in enumerate(array.type):
        by_type.setdefault(field.type, []).append(position)
    fields = array.flatten()
    keys = pa.array([f"{columns.quote(name)}:" for name in array.type.names], TEXT)
    # Fields of one type are written in one go, and only where they are not null. So the struct of
    # a mixed fleet, with thousands of fields that few rows have, costs little more than its values.
    cells, members = [np.empty(0, np.int64)], [pa.nulls(0, TEXT)]
    for positions in by_type.values():
        stacked = pa.concat_arrays([columns.plain(fields[position]) for position in positions])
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
    items, lengths = columns.children(array)
    if pa.types.is_map(array.type):
        keys, values = items.flatten()
        quoted = _quoted(columns.scalar_text(columns.plain(keys)))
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
        return columns.quote(text)
