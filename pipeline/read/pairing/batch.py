"""A batch: some thousand records as an Arrow table, which is spilled and compared as one."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw
from msgspec.structs import asdict, astuple

from pipeline.base.arrays.codes import Ints, pieces, starts_of, unpack
from pipeline.base.errors import RecordError
from pipeline.base.vocabulary import SIDES
from pipeline.read.files.units import STRUCT_TO_JSON
from pipeline.read.records.reader import Record

LABELS = pa.map_(pa.string(), pa.string())
FAULT_COLUMNS = ("reason", "message", "cause")
"""The attributes of a bad record's `RecordError`. They are null for a good one."""
NO_ID = RecordError("invalid_record", "the record has no id, and others have one")

_DETAILS = {
    "rank": pa.string(),
    "target_id": pa.string(),
    "labels": LABELS,
    "options": pa.large_binary(),
    "is_silent": pa.bool_(),
    "refusals": pa.map_(pa.string(), pa.int32()),
    "target_cells": pa.string(),
    "observed_cells": pa.string(),
}
_COMPARED = pa.schema(
    {"doc_id": pa.string(), **_DETAILS, **dict.fromkeys(SIDES, pa.large_binary())}
)


class Origin(NamedTuple):
    name: str
    """The FILE of a FILE:NUMBER id."""
    source: str


class Part(NamedTuple):
    """Some records of one file, and beside them their numbers in it."""

    origin: Origin
    numbers: Sequence[int]
    records: Sequence[Record]


def to_batch(parts: Sequence[Part], sides: Sequence[pa.Array] | None = None) -> pa.Table:
    """`sides` that have stayed in Arrow stand in for the records' own."""
    records = list(chain.from_iterable(part.records for part in parts))
    fields = dict(
        zip(Record.__struct_fields__, zip(*map(astuple, records), strict=True), strict=True)
    )

    def column(name: str, type_: pa.DataType) -> pa.Array:
        """Most fields are the same in every record, which is quickly seen."""
        values = fields[name]
        if values.count(values[0]) == len(values):
            return pa.array(values[:1], type_).take(np.zeros(len(values), np.int32))
        return pa.array(values, type_)

    def fault(name: str) -> pa.Array:
        if not any(fields["fault"]):
            return pa.nulls(len(records), pa.string())
        return pa.array([fault and getattr(fault, name) for fault in fields["fault"]], pa.string())

    part = np.repeat(np.arange(len(parts)), [len(part.records) for part in parts])
    name, source = (
        pa.array(column).take(part) for column in zip(*(p.origin for p in parts), strict=True)
    )
    doc_id, faults = column("doc_id", pa.string()), {name: fault(name) for name in FAULT_COLUMNS}
    is_numbered = pc.and_(doc_id.is_null(), faults["reason"].is_null())
    sides = sides or [_end_to_end(fields[side]) for side in SIDES]
    return pa.table(
        {
            "record": pa.array(
                list(chain.from_iterable(part.numbers for part in parts)), pa.int64()
            ),
            "doc_id": pc.if_else(is_numbered, name, doc_id),
            "is_numbered": is_numbered,
            "source": source,
            **faults,
            **{name: column(name, type_) for name, type_ in _DETAILS.items()},
            "size": sum(map(_sizes, sides)),
            **dict(zip(SIDES, sides, strict=True)),
        }
    )


def batch_of_one(record: Record, name: str) -> pa.Table:
    """Takes a good record that is alone in its file. It gets only the columns that are compared."""
    doc_id = f"{name}:1" if record.doc_id is None else record.doc_id
    sides = {side: bytes(getattr(record, side)) for side in SIDES}
    return pa.Table.from_pylist([asdict(record) | sides | {"doc_id": doc_id}], _COMPARED)


def _end_to_end(texts: Sequence[Raw]) -> pa.Array:
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    return pieces(np.frombuffer(b"".join(texts), np.uint8), starts_of(lengths))


def _sizes(side: pa.Array) -> Ints:
    """Returns about how many bytes of JSON each document is."""
    if side.type == pa.large_binary():
        return np.diff(unpack(side)[1])
    return np.full(len(side), side.nbytes * STRUCT_TO_JSON // len(side))


def rejecting_numbered(batch: pa.Table) -> pa.Table:
    """Makes a reject of each record that has no id. The batch may be just its keys."""
    if not pc.any(lacks_id := batch["is_numbered"]).as_py():
        return batch
    cells = {name: getattr(NO_ID, name) for name in FAULT_COLUMNS}
    for name, cell in (cells | {"doc_id": None, "is_numbered": False}).items():
        if name in batch.column_names:
            column = pc.if_else(lacks_id, cell, batch[name])
            batch = batch.set_column(batch.column_names.index(name), name, column)
    return batch


def numbered(batch: pa.Table, lines_before: int) -> pa.Table:
    """Gives each record its number in its file, which also completes a FILE:NUMBER id."""
    number = pc.add(batch["record"], lines_before)
    doc_id = batch["doc_id"]
    if pc.any(batch["is_numbered"]).as_py():
        whole = pc.binary_join_element_wise(doc_id, number.cast(pa.string()), ":")
        doc_id = pc.if_else(batch["is_numbered"], whole, doc_id)
    return batch.set_column(0, "record", number).set_column(1, "doc_id", doc_id)
