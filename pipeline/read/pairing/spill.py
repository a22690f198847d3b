"""Spill files: the records that were read wait in them until the ids of the run are settled."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.storage import Location
from pipeline.base.vocabulary import SIDES
from pipeline.read.files.units import BATCH_BYTES, BATCH_RECORDS, Chunk
from pipeline.read.layout import Feed
from pipeline.read.pairing.batch import Part, numbered, rejecting_numbered, to_batch

_KEY_COLUMNS = ["record", "doc_id", "is_numbered", "reason", "rank", "target_id", "size"]
_RECORDS_A_FILE = 250_000


@dataclass(frozen=True)
class SpillFile:
    feed: Feed
    location: Location
    length: int
    size: int
    lines_before: int = 0
    """A slice numbers its lines from 1, as it cannot know how many the slices before it have."""
    needs_ids: bool = False
    """Whether some record of its feed has an id, so that one without is a reject."""
    listed_labels: frozenset[str] | None = None
    """The names of the inventory's labels, if there is one and these records are of devices."""

    @property
    def inventory_rows(self) -> Location:
        """Holds the `labels` of each `row` that the inventory lists. With none, it is not there."""
        return self.location.suffixed(".listed")

    def batches(self) -> Iterator[pa.Table]:
        with self.location.open(read_ahead=False) as stream:
            file = pa.ipc.open_file(stream)
            for index in range(file.num_record_batches):
                yield self._named(pa.table(file.get_batch(index)))

    def keys(self) -> pa.Table:
        """Returns the few columns that settle ids, which lie in a small file of their own."""
        with self.location.suffixed(".keys").open() as stream:
            return self._named(pa.ipc.open_stream(stream).read_all())

    def _named(self, records: pa.Table) -> pa.Table:
        return numbered(
            rejecting_numbered(records) if self.needs_ids else records, self.lines_before
        )


class SpillWriter(ExitStack):
    """Gathers records into batches, and batches into spill files of about `file_bytes`."""

    def __init__(self, feed: Feed, prefix: Location, file_bytes: int, *, compress: bool) -> None:
        super().__init__()
        self.files: list[SpillFile] = []
        self._feed, self._prefix, self._file_bytes = feed, prefix, file_bytes
        self._options = pa.ipc.IpcWriteOptions(
            compression="lz4" if compress else None, use_threads=False
        )
        self._pending: list[Part] = []
        self._pending_records = self._pending_bytes = 0
        self._schema: pa.Schema | None = None

    def add(self, part: Part, chunk: Chunk) -> None:
        """Takes the records of one chunk."""
        if chunk.sides:
            self.flush()
            self._write(to_batch([part], chunk.sides))
        elif part.records:
            self._pending.append(part)
            self._pending_records += len(part.records)
            sides = chain.from_iterable(map(attrgetter(*SIDES), part.records))
            self._pending_bytes += max(sum(map(len, sides)), chunk.size)
            if self._pending_bytes >= BATCH_BYTES or self._pending_records >= BATCH_RECORDS:
                self.flush()

    def flush(self) -> None:
        if self._pending:
            self._write(to_batch(self._pending))
            self._pending, self._pending_records, self._pending_bytes = [], 0, 0

    def _write(self, batch: pa.Table) -> None:
        is_full = self.files and (
            self.files[-1].size >= self._file_bytes or self.files[-1].length >= _RECORDS_A_FILE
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
        location = self._prefix.suffixed(f"-{len(self.files)}")
        self.files.append(SpillFile(self._feed, location, 0, 0))
        self._schema = batch.schema
        records = self.enter_context(location.create())
        keys = self.enter_context(location.suffixed(".keys").create())
        self._records = self.enter_context(
            pa.ipc.new_file(records, batch.schema, options=self._options)
        )
        self._keys = self.enter_context(pa.ipc.new_stream(keys, batch.select(_KEY_COLUMNS).schema))
