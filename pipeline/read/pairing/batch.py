"""A batch: some thousand records as an Arrow table, which is spilled and compared as one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays.codes import pieces, starts_of
from pipeline.base.vocabulary import SIDES
from pipeline.read.records.reader import Record

BATCH_BYTES = 8 << 20
BATCH_RECORDS = 20_000
LABELS = pa.map_(pa.string(), pa.string())
FAULT_COLUMNS = ("reason", "message", "cause")
"""The attributes of a bad record's `RecordError`. They are null for a good one."""

_REFUSALS = pa.map_(pa.string(), pa.int32())
_STRUCT_TO_JSON = 2
"""About how many bytes of JSON one byte of an Arrow struct stands for."""


class Origin(NamedTuple):
    name: str
    """The FILE of a FILE:NUMBER id."""
    source: str


def to_batch(
    rows: Sequence[tuple[Origin, int, Record]], structs: tuple[pa.Array, pa.Array] | None = None
) -> pa.Table:
    """Takes records with their files and numbers. `structs` stand in for the records' sides."""
    files, numbers, records = zip(*rows, strict=True)
    faults = [record.fault for record in records]
    is_numbered = [record.doc_id is None and not record.fault for record in records]
    ids = zip(files, records, is_numbered, strict=True)
    if structs:
        sides = list(structs)
        size = np.full(len(rows), sum(side.nbytes for side in sides) * _STRUCT_TO_JSON // len(rows))
    else:
        texts = [[getattr(record, side) for record in records] for side in SIDES]
        lengths = [np.fromiter(map(len, side), np.int64, len(rows)) for side in texts]
        data = [np.frombuffer(b"".join(side), np.uint8) for side in texts]
        sides, size = list(map(pieces, data, map(starts_of, lengths))), lengths[0] + lengths[1]
    return pa.table(
        {
            "record": pa.array(numbers, pa.int64()),
            "doc_id": pa.array(
                [f.name if lacks_id else r.doc_id for f, r, lacks_id in ids], pa.string()
            ),
            "is_numbered": pa.array(is_numbered, pa.bool_()),
            "source": pa.array([file.source for file in files], pa.string()),
            **{
                name: pa.array([one and getattr(one, name) for one in faults], pa.string())
                for name in FAULT_COLUMNS
            },
            "rank": pa.array([record.rank for record in records], pa.string()),
            "target_id": pa.array([record.target_id for record in records], pa.string()),
            "labels": pa.array([record.labels for record in records], LABELS),
            "options": pa.array([record.options for record in records], pa.large_binary()),
            "is_silent": pa.array([record.is_silent for record in records], pa.bool_()),
            "refusals": pa.array([record.refusals for record in records], _REFUSALS),
            "size": size,
            **dict(zip(SIDES, sides, strict=True)),
        }
    )


def numbered(batch: pa.Table, lines_before: int) -> pa.Table:
    """Gives each record its number in its file, which also completes a FILE:NUMBER id."""
    number = pc.add(batch["record"], lines_before)
    doc_id = batch["doc_id"]
    if pc.any(batch["is_numbered"]).as_py():
        whole = pc.binary_join_element_wise(doc_id, number.cast(pa.string()), ":")
        doc_id = pc.if_else(batch["is_numbered"], whole, doc_id)
    return batch.set_column(0, "record", number).set_column(1, "doc_id", doc_id)
