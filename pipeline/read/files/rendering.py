"""Arrow columns written out as JSON text, a column at a time."""

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays import columns
from pipeline.base.arrays.codes import starts_of
from pipeline.base.arrays.columns import TEXT, concat
from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import JsonType
from pipeline.read.records.raw import validated


def to_json(array: pa.Array) -> pa.Array:
    """Null rows stay null. A struct's null field is left out, as it may as well be absent."""
    array = columns.plain(array)
    if pa.types.is_struct(array.type):
        return _objects(array)
    if columns.is_list(array.type):
        return _lists(array)
    if isinstance(array.type, pa.JsonType):
        return columns.each(array.storage, _embedded)
    text = columns.scalar_text(array)
    is_string = columns.scalar_type(array.type) == JsonType.STRING
    return columns.each(text, columns.quote) if is_string else text


def _is_variant(type_: pa.StructType) -> bool:
    """Arrow hands a Parquet VARIANT over as the struct that encodes it."""
    has_header = pa.field("metadata", pa.binary(), nullable=False) in list(type_)
    return has_header and {"metadata"} < set(type_.names) <= {"metadata", "value", "typed_value"}


def _objects(array: pa.Array) -> pa.Array:
    if _is_variant(array.type):
        raise columns.UnreadableTypeError("it is a VARIANT; export it as JSON text")
    members = (
        concat(f",{columns.quote(name)}:", to_json(child)).fill_null("")
        for name, child in zip(array.type.names, array.flatten(), strict=True)
    )
    body = concat(pc.if_else(array.is_valid(), pa.scalar("", TEXT), None), *members)
    return concat(pc.binary_replace_slice(body, 0, 1, "{"), "}")


def _lists(array: pa.Array) -> pa.Array:
    items, lengths = columns.children(array)
    if pa.types.is_map(array.type):
        keys, values = items.flatten()
        quoted = columns.each(columns.scalar_text(columns.plain(keys)), columns.quote)
        texts, brackets = concat(quoted, ":", to_json(values).fill_null("null")), "{}"
    else:
        texts, brackets = to_json(items).fill_null("null"), "[]"
    rows = pa.LargeListArray.from_arrays(starts_of(lengths), texts, mask=array.is_null())
    return concat(brackets[0], pc.binary_join(rows, pa.scalar(",", TEXT)), brackets[1])


def _embedded(text: str) -> str:
    """A column of the JSON type holds JSON. What is none after all counts as a string."""
    try:
        return bytes(validated(text.encode(), "")).decode()
    except RecordError:
        return columns.quote(text)
