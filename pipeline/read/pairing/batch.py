"""Makes batches of records, and keeps them in spill files until the ids of the run are settled.

A batch is some thousand records as an Arrow table, which is spilled and compared as one.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw
from msgspec.structs import asdict, astuple

from pipeline.engine.arrays import Ints, bytes_and_offsets, offsets_of, slice_bytes
from pipeline.read.files.units import BATCH_BYTES, BATCH_RECORDS, STRUCT_TO_JSON, Chunk
from pipeline.read.layout import Feed
from pipeline.read.records.reader import Record
from pipeline.report.tables import SIDES
from pipeline.support.errors import RecordError
from pipeline.support.storage import Location

LABELS = pa.map_(pa.string(), pa.string())
ERROR_COLUMNS = ("reason", "message", "cause")
"""The attributes of a bad record's `RecordError`. They are null for a good one."""
NO_ID = RecordError("invalid_record", "the record has no id, and others have one")

_DETAIL_TYPES = {
    "rank": pa.string(),
    "target_id": pa.string(),
    "labels": LABELS,
    "options": pa.large_binary(),
    "is_silent": pa.bool_(),
    "refusals": pa.map_(pa.string(), pa.int32()),
    "target_cells": pa.string(),
    "observed_cells": pa.string(),
}
_COMPARED_SCHEMA = pa.schema(
    {"doc_id": pa.string(), **_DETAIL_TYPES, **dict.fromkeys(SIDES, pa.large_binary())}
)
_KEY_COLUMNS = ["record", "doc_id", "is_numbered", "reason", "rank", "target_id", "size"]
_MAX_RECORDS_PER_FILE = 250_000


class SourceFile(NamedTuple):
    name: str
    """The FILE of a FILE:NUMBER id."""
    source: str


class FileRecords(NamedTuple):
    """Some records of one file, and their numbers in that file."""

    origin: SourceFile
    numbers: Sequence[int]
    records: Sequence[Record]


def to_batch(groups: Sequence[FileRecords], sides: Sequence[pa.Array] | None = None) -> pa.Table:
    """Builds a batch. `sides` that have stayed in Arrow replace the records' own."""
    records = list(chain.from_iterable(group.records for group in groups))
    fields = dict(
        zip(Record.__struct_fields__, zip(*map(astuple, records), strict=True), strict=True)
    )

    def column(name: str, type_: pa.DataType) -> pa.Array:
        """Builds a column, quickly if the field is the same in every record, as most are."""
        values = fields[name]
        if values.count(values[0]) == len(values):
            return pa.array(values[:1], type_).take(np.zeros(len(values), np.int32))
        return pa.array(values, type_)

    def error_column(name: str) -> pa.Array:
        if not any(fields["error"]):
            return pa.nulls(len(records), pa.string())
        return pa.array([error and getattr(error, name) for error in fields["error"]], pa.string())

    of_record = np.repeat(np.arange(len(groups)), [len(group.records) for group in groups])
    origins = zip(*(group.origin for group in groups), strict=True)
    name, source = (pa.array(values).take(of_record) for values in origins)
    numbers = list(chain.from_iterable(group.numbers for group in groups))
    doc_id = column("doc_id", pa.string())
    errors = {name: error_column(name) for name in ERROR_COLUMNS}
    is_numbered = pc.and_(doc_id.is_null(), errors["reason"].is_null())
    sides = sides or [_to_binary_array(fields[side]) for side in SIDES]
    return pa.table(
        {
            "record": pa.array(numbers, pa.int64()),
            "doc_id": pc.if_else(is_numbered, name, doc_id),
            "is_numbered": is_numbered,
            "source": source,
            **errors,
            **{name: column(name, type_) for name, type_ in _DETAIL_TYPES.items()},
            "size": sum(map(_sizes, sides)),
            **dict(zip(SIDES, sides, strict=True)),
        }
    )


def batch_of_one(record: Record, name: str) -> pa.Table:
    """Builds a batch, of only the compared columns, from the one good record of a file."""
    doc_id = f"{name}:1" if record.doc_id is None else record.doc_id
    sides = {side: bytes(getattr(record, side)) for side in SIDES}
    return pa.Table.from_pylist([asdict(record) | sides | {"doc_id": doc_id}], _COMPARED_SCHEMA)


def _to_binary_array(texts: Sequence[Raw]) -> pa.Array:
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    return slice_bytes(np.frombuffer(b"".join(texts), np.uint8), offsets_of(lengths))


def _sizes(side: pa.Array) -> Ints:
    """Returns about how many bytes of JSON each document is."""
    if side.type == pa.large_binary():
        return np.diff(bytes_and_offsets(side)[1])
    return np.full(len(side), side.nbytes * STRUCT_TO_JSON // len(side))


def _reject_missing_ids(batch: pa.Table) -> pa.Table:
    """Makes a reject of each record that has no id. The batch may be just its keys."""
    if not pc.any(lacks_id := batch["is_numbered"]).as_py():
        return batch
    cells = {name: getattr(NO_ID, name) for name in ERROR_COLUMNS}
    for name, cell in (cells | {"doc_id": None, "is_numbered": False}).items():
        if name in batch.column_names:
            column = pc.if_else(lacks_id, cell, batch[name])
            batch = batch.set_column(batch.column_names.index(name), name, column)
    return batch


def number_records(batch: pa.Table, lines_before: int) -> pa.Table:
    """Gives each record its number in its file, which also completes a FILE:NUMBER id."""
    number = pc.add(batch["record"], lines_before)
    doc_id = batch["doc_id"]
    if pc.any(batch["is_numbered"]).as_py():
        whole = pc.binary_join_element_wise(doc_id, number.cast(pa.string()), ":")
        doc_id = pc.if_else(batch["is_numbered"], whole, doc_id)
    return batch.set_column(0, "record", number).set_column(1, "doc_id", doc_id)


@dataclass(frozen=True)
class SpillFile:
    feed: Feed
    location: Location
    length: int
    size: int
    lines_before: int = 0
    """The lines in the file's earlier slices. A slice cannot know them, and numbers from 1."""
    needs_ids: bool = False
    """Whether some record of its feed has an id, so that one without is a reject."""
    listed_labels: frozenset[str] | None = None
    """The names of the inventory's labels, if there is an inventory and these are devices."""

    @property
    def inventory_rows(self) -> Location:
        """The file with the `labels` of each `row` that the inventory lists, if it lists any."""
        return self.location.add_suffix(".listed")

    def batches(self) -> Iterator[pa.Table]:
        with self.location.open(read_ahead=False) as stream:
            file = pa.ipc.open_file(stream)
            for index in range(file.num_record_batches):
                yield self._complete_ids(pa.table(file.get_batch(index)))

    def keys(self) -> pa.Table:
        """Returns the few columns that settle ids, which lie in a small file of their own."""
        with self.location.add_suffix(".keys").open() as stream:
            return self._complete_ids(pa.ipc.open_stream(stream).read_all())

    def _complete_ids(self, records: pa.Table) -> pa.Table:
        checked = _reject_missing_ids(records) if self.needs_ids else records
        return number_records(checked, self.lines_before)


class SpillWriter(ExitStack):
    """Gathers records into batches, and batches into spill files of about `file_bytes`."""

    def __init__(self, feed: Feed, prefix: Location, file_bytes: int, *, compress: bool) -> None:
        super().__init__()
        self.files: list[SpillFile] = []
        self._feed, self._prefix, self._file_bytes = feed, prefix, file_bytes
        self._options = pa.ipc.IpcWriteOptions(
            compression="lz4" if compress else None, use_threads=False
        )
        self._pending: list[FileRecords] = []
        self._pending_records = self._pending_bytes = 0
        self._schema: pa.Schema | None = None

    def add(self, group: FileRecords, chunk: Chunk) -> None:
        """Adds the records of one chunk."""
        if chunk.sides:
            self.flush()
            self._write(to_batch([group], chunk.sides))
        elif group.records:
            self._pending.append(group)
            self._pending_records += len(group.records)
            sides = chain.from_iterable(map(attrgetter(*SIDES), group.records))
            self._pending_bytes += max(sum(map(len, sides)), chunk.size)
            if self._pending_bytes >= BATCH_BYTES or self._pending_records >= BATCH_RECORDS:
                self.flush()

    def flush(self) -> None:
        if self._pending:
            self._write(to_batch(self._pending))
            self._pending, self._pending_records, self._pending_bytes = [], 0, 0

    def _write(self, batch: pa.Table) -> None:
        is_full = self.files and (
            self.files[-1].size >= self._file_bytes
            or self.files[-1].length >= _MAX_RECORDS_PER_FILE
        )
        if is_full or batch.schema != self._schema:
            self._start_file(batch)
        self._records.write_table(batch)
        self._keys.write_table(batch.select(_KEY_COLUMNS))
        file = self.files[-1]
        size = pc.sum(batch["size"]).as_py()
        self.files[-1] = replace(file, length=file.length + len(batch), size=file.size + size)

    def _start_file(self, batch: pa.Table) -> None:
        self.close()
        location = self._prefix.add_suffix(f"-{len(self.files)}")
        self.files.append(SpillFile(self._feed, location, 0, 0))
        self._schema = batch.schema
        records = self.enter_context(location.create())
        keys = self.enter_context(location.add_suffix(".keys").create())
        self._records = self.enter_context(
            pa.ipc.new_file(records, batch.schema, options=self._options)
        )
        self._keys = self.enter_context(pa.ipc.new_stream(keys, batch.select(_KEY_COLUMNS).schema))


def write_batches(location: Location, batches: Iterator[pa.RecordBatch]) -> None:
    """Writes batches as an Arrow stream. With no batches, no file is made."""
    if (first := next(batches, None)) is not None:
        with location.create() as stream, pa.ipc.new_stream(stream, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)


def read_batches(location: Location) -> Iterator[pa.RecordBatch]:
    with location.open() as stream:
        yield from pa.ipc.open_stream(stream)
