"""Parts: the records that were read, waiting in scratch files until their ids are settled."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays.codes import pieces, starts_of
from pipeline.base.storage import Location
from pipeline.base.vocabulary import SIDES
from pipeline.read.files.chunks import Chunk
from pipeline.read.layout import Feed
from pipeline.read.records.reader import Record

BATCH_BYTES = 8 << 20
BATCH_RECORDS = 20_000
LABELS = pa.map_(pa.string(), pa.string())
KEY_COLUMNS = ["record", "doc_id", "is_numbered", "reason", "rank", "target_id", "size"]

_PART_RECORDS = 250_000
_STRUCT_TO_JSON = 2
"""About how many bytes of JSON one byte of an Arrow struct stands for."""


class Origin(NamedTuple):
    name: str
    """The FILE of a FILE:NUMBER id."""
    source: str


@dataclass(frozen=True)
class Part:
    feed: Feed
    location: Location
    length: int
    size: int
    lines_before: int = 0
    """A slice numbers its lines from 1, as it cannot know how many the slices before it have."""

    def batches(self) -> Iterator[pa.Table]:
        with self.location.open(read_ahead=False) as stream:
            file = pa.ipc.open_file(stream)
            for index in range(file.num_record_batches):
                yield numbered(pa.table(file.get_batch(index)), self.lines_before)

    def keys(self) -> pa.Table:
        with self.location.suffixed(".keys").open() as stream:
            return numbered(pa.ipc.open_stream(stream).read_all(), self.lines_before)


def numbered(records: pa.Table, lines_before: int) -> pa.Table:
    """With each record's number in its file, which also completes a FILE:NUMBER id."""
    number = pc.add(records["record"], lines_before)
    doc_id = records["doc_id"]
    if pc.any(records["is_numbered"]).as_py():
        whole = pc.binary_join_element_wise(doc_id, number.cast(pa.string()), ":")
        doc_id = pc.if_else(records["is_numbered"], whole, doc_id)
    return records.set_column(0, "record", number).set_column(1, "doc_id", doc_id)


class PartWriter(ExitStack):
    """Gathers records into batches, and batches into parts of about `part_bytes`."""

    def __init__(self, feed: Feed, prefix: Location, part_bytes: int, *, compress: bool) -> None:
        super().__init__()
        self.parts: list[Part] = []
        self._feed, self._prefix, self._part_bytes = feed, prefix, part_bytes
        self._options = pa.ipc.IpcWriteOptions(
            compression="lz4" if compress else None, use_threads=False
        )
        self._pending: list[tuple[Origin, int, Record]] = []
        self._pending_bytes = 0
        self._schema: pa.Schema | None = None

    def add(self, file: Origin, records: Sequence[tuple[int, Record]], chunk: Chunk) -> None:
        """The records of one chunk, each with its number."""
        rows = [(file, number, record) for number, record in records]
        if chunk.structs:
            self.flush()
            self._write(to_table(rows, chunk.structs))
            return
        self._pending += rows
        sides = sum(len(record.target) + len(record.observed) for _, record in records)
        self._pending_bytes += max(sides, chunk.size)
        if self._pending_bytes >= BATCH_BYTES or len(self._pending) >= BATCH_RECORDS:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            self._write(to_table(self._pending))
            self._pending, self._pending_bytes = [], 0

    def _write(self, batch: pa.Table) -> None:
        is_full = self.parts and (
            self.parts[-1].size >= self._part_bytes or self.parts[-1].length >= _PART_RECORDS
        )
        if is_full or batch.schema != self._schema:
            self._start_part(batch)
        self._records.write_table(batch)
        self._keys.write_table(batch.select(KEY_COLUMNS))
        part = self.parts[-1]
        size = pc.sum(batch["size"]).as_py()
        self.parts[-1] = replace(part, length=part.length + len(batch), size=part.size + size)

    def _start_part(self, batch: pa.Table) -> None:
        self.close()
        location = self._prefix.suffixed(f"-{len(self.parts)}")
        self.parts.append(Part(self._feed, location, 0, 0))
        self._schema = batch.schema
        records = self.enter_context(location.create())
        keys = self.enter_context(location.suffixed(".keys").create())
        self._records = self.enter_context(
            pa.ipc.new_file(records, batch.schema, options=self._options)
        )
        self._keys = self.enter_context(pa.ipc.new_stream(keys, batch.select(KEY_COLUMNS).schema))


def to_table(
    rows: Sequence[tuple[Origin, int, Record]], structs: tuple[pa.Array, pa.Array] | None = None
) -> pa.Table:
    files, numbers, records = zip(*rows, strict=True)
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
            "reason": pa.array([r.fault and r.fault.reason for r in records], pa.string()),
            "message": pa.array([r.fault and r.fault.message for r in records], pa.string()),
            "rank": pa.array([record.rank for record in records], pa.string()),
            "target_id": pa.array([record.target_id for record in records], pa.string()),
            "labels": pa.array([record.labels for record in records], LABELS),
            "options": pa.array([record.options for record in records], pa.large_binary()),
            "size": size,
            **dict(zip(SIDES, sides, strict=True)),
        }
    )
