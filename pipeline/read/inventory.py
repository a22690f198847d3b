"""Reads an inventory of devices and their labels, and matches it with the ids of a run.

The matching is done in DuckDB, so that the inventory may be larger than memory.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.read.files.finding import FeedFiles, failing_on_change
from pipeline.read.files.formats.csv import Csv, CsvTable
from pipeline.read.files.units import BATCH_RECORDS, InputFile, Slice, read_errors_as_transient
from pipeline.read.layout import Layout
from pipeline.read.pairing.batch import LABELS, SpillFile, write_batches
from pipeline.read.pairing.ids import keys_of
from pipeline.read.records import raw
from pipeline.read.records.addresses import FeedPointers, WantedFields
from pipeline.read.records.flat import list_some_names, mask_unless_a_name, match_name
from pipeline.support.errors import RecordError, UsageError
from pipeline.support.sql import load_tables
from pipeline.support.storage import Location
from pipeline.syntax.values import MAX_NAME_BYTES

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_Row = tuple[int, dict[str, str]]
"""A line's number, and its cells by their column."""

_SCHEMA = pa.schema({"line": pa.int64(), "doc_id": pa.string(), "labels": LABELS})

_ROUNDED_NUMBER = re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]+")
_MAX_IDS_SHOWN = 5


class _DeviceReader:
    """Reads an inventory file in any format. The caller adds the file's name to the errors."""

    def __init__(self, file: InputFile, id_column: str | None, usual_ids: Collection[str]) -> None:
        """With no `id_column`, a CSV file's header is known by one of the `usual_ids`."""
        self._file, self.id_column = file, id_column
        self._ids = [id_column] if id_column else usual_ids
        self.left_out: list[str] = []
        self.id_column_shown = f"its column {id_column!r}" if id_column else "its first column"
        """How messages name the id column. They quote no header cell, which may be a value."""
        self.labels: set[str] = set()
        """The names of the other columns, in the rows so far."""

    def tables(self) -> Iterator[pa.Table]:
        devices = (self._parse_device(*row) for row in self._rows() if any(row[1].values()))
        while batch := list(islice(devices, BATCH_RECORDS)):
            yield pa.table(list(map(list, zip(*batch, strict=True))), schema=_SCHEMA)

    def _parse_device(
        self, line: int, cells: dict[str, str]
    ) -> tuple[int, str, list[tuple[str, str]]]:
        self.id_column = self.id_column or next(iter(cells))
        if self.id_column not in cells:
            names = list(cells)
            if isinstance(self._file.format, Csv):
                names = [mask_unless_a_name(name, self.id_column) for name in names]
            raise UsageError(
                f"line {line} has no column {self.id_column!r}, only"
                f" {list_some_names(names)}; name the ids' with --inventory-id"
            )
        if not (doc_id := cells.pop(self.id_column)):
            raise UsageError(f"line {line} has no id in {self.id_column_shown}")
        if _ROUNDED_NUMBER.fullmatch(doc_id):
            raise UsageError(
                f"a spreadsheet has rounded the id on line {line}, as in 3.52E+14;"
                " format the column as text, and fill it in again"
            )
        if not all(map(raw.is_short, (doc_id, *cells.values()))):
            raise UsageError(
                f"line {line} has a cell over {MAX_NAME_BYTES >> 10} KiB, which is too long for an"
                " id or a label; shorten it, or leave its column out"
            )
        self.labels.update(cells)
        return line, doc_id, [label for label in cells.items() if label[1]]

    def _rows(self) -> Iterator[_Row]:
        with read_errors_as_transient(self._file):
            if not isinstance(self._file.format, Csv):
                yield from self._record_rows()
                return
            table = CsvTable(self._file, self._ids)
            rows, self.left_out = table.rows(), table.left_out
            _, names = next(rows)
            self.id_column = self.id_column and match_name(self.id_column, names)
            for line, cells in rows:
                yield line, dict(zip(names, map(str.strip, cells), strict=True))

    def _record_rows(self) -> Iterator[_Row]:
        """Reads any format but CSV as input is read, so a value has the text that a label would."""
        blank, lines = dict.fromkeys(self._columns(), ""), 0
        for chunk in self._file.format.read(Slice(self._file), WantedFields((), None)):
            for number, record in chunk.entries:
                try:
                    yield lines + number, blank | self._cells(record)
                except RecordError as error:
                    raise UsageError(f"line {lines + number}: {error.message}") from None
            lines += chunk.length

    def _cells(self, record: raw.Members | RecordError) -> dict[str, str]:
        if isinstance(record, RecordError):
            raise record
        if not raw.is_absent(doc_id := record.get(self.id_column or next(iter(record), ""))):
            raw.id_text(doc_id, "the id")
        return {name: "" if raw.is_absent(v) else raw.scalar_text(v) for name, v in record.items()}

    def _columns(self) -> list[str]:
        """Returns a Parquet file's columns. A record omits nulls, so it cannot show the first."""
        if self._file.format.is_text:
            return []
        with self._file.location.open(read_ahead=False) as stream:
            return [name for name in pq.read_schema(stream).names if name != "__index_level_0__"]


_REPEATED_ID = """
SELECT min(line), max(line) FROM listed
SEMI JOIN (SELECT doc_id FROM listed GROUP BY doc_id HAVING count(*) > 1 LIMIT 1) USING (doc_id)
GROUP BY doc_id
"""
_UNMATCHED = """
CREATE TABLE silent AS SELECT doc_id, labels FROM listed ANTI JOIN keys USING (doc_id);
CREATE TABLE unlisted AS SELECT DISTINCT doc_id FROM keys ANTI JOIN listed USING (doc_id)
"""
_NEARLY_EQUAL_IDS = """
SELECT silent.doc_id, unlisted.doc_id FROM silent JOIN unlisted
    ON ltrim(lower(trim(silent.doc_id)), '0') = ltrim(lower(trim(unlisted.doc_id)), '0')
ORDER BY ALL LIMIT 1
"""
_COLUMN_OF_IDS = """
SELECT name
FROM (SELECT unnest(map_keys(labels)) AS name, unnest(map_values(labels)) AS doc_id FROM listed)
SEMI JOIN unlisted USING (doc_id) GROUP BY name ORDER BY count(*) DESC, name LIMIT 1
"""


@dataclass(frozen=True)
class Coverage:
    """How an inventory and a run's records fit together."""

    file: str
    id_column: str
    devices: int
    without_record: int
    unlisted: int
    unlisted_ids: list[str]
    """The first few of the unlisted ids."""
    spelling: str | None
    """A message about a listed and an unlisted id that differ only in case or leading zeros."""
    left_out: list[str]
    """The rows of a CSV file that are no devices."""


class Inventory:
    """An inventory that has been validated and loaded into the DuckDB table `listed`."""

    def __init__(
        self, db: "DuckDBPyConnection", found: FeedFiles, id_column: str | None, layout: Layout
    ) -> None:
        (file,) = found.files
        reader = _DeviceReader(file, id_column, FeedPointers(layout, "observed").wanted.ids)
        self._db, self._file, self._layout = db, file.location, layout
        with failing_on_change([found]), self._naming_the_file():
            load_tables(db, "listed", chain([_SCHEMA.empty_table()], reader.tables()))
            if not self._count("listed"):
                raise UsageError("it lists no device below the names of its columns")
            if repeated := db.execute(_REPEATED_ID).fetchone():
                raise UsageError(
                    "lines {} and {} have the same id".format(*repeated)
                    + f"; if {reader.id_column_shown} is not the ids' column, give --inventory-id"
                )
        self._id_column, self._id_column_shown = str(reader.id_column), reader.id_column_shown
        self.labels, self._left_out = frozenset(reader.labels), reader.left_out

    def match(
        self, spilled: Sequence[SpillFile], silent: Location
    ) -> tuple[list[SpillFile], Coverage]:
        """Returns the spill files with their labels. The devices with no record go to `silent`."""
        db, layout = self._db, self._layout
        # A golden target's id is no device's.
        has_devices = [file.feed != "target" or layout.target_key is None for file in spilled]
        keys = (rows for rows, wanted in zip(keys_of(spilled), has_devices, strict=True) if wanted)
        empty = pa.schema({"file": pa.int32(), "row": pa.int32(), "doc_id": pa.string()})
        load_tables(
            db, "keys", chain([empty.empty_table()], (key.select(empty.names) for key in keys))
        )
        db.execute(_UNMATCHED)
        with self._naming_the_file():
            if db.execute("FROM unlisted WHERE doc_id = ?", [self._id_column]).fetchone():
                raise UsageError(
                    f"it starts with the device {self._id_column}; put a line above that names"
                    " the columns"
                )
            coverage = self._measure_coverage()
            if coverage.unlisted and coverage.without_record == coverage.devices:
                raise UsageError(f"it lists none of the devices; {self._likely_fix(coverage)}")
        write_batches(silent, self._batches("FROM silent"))
        self._write_labels(spilled)
        return [
            replace(file, listed_labels=self.labels) if wanted else file
            for file, wanted in zip(spilled, has_devices, strict=True)
        ], coverage

    def _likely_fix(self, coverage: Coverage) -> str:
        if found := self._db.execute(_COLUMN_OF_IDS).fetchall():
            return f"their ids are in its column {found[0][0]!r}, so name that with --inventory-id"
        return coverage.spelling or (
            f"no id such as {coverage.unlisted_ids[0]!r} is in {self._id_column_shown}"
            " or in any other, so check --inventory-id and --id-at"
        )

    def _write_labels(self, spilled: Sequence[SpillFile]) -> None:
        rows = self._batches(
            "SELECT file, row, labels FROM keys JOIN listed USING (doc_id) ORDER BY file"
        )
        partitions = (
            (number, batch.filter(pc.field("file") == number))
            for batch in rows
            for number in batch["file"].unique().to_pylist()
        )
        for number, of_file in groupby(partitions, key=itemgetter(0)):
            write_batches(spilled[number].inventory_rows, (batch for _, batch in of_file))

    def _measure_coverage(self) -> Coverage:
        first = self._db.execute(f"FROM unlisted ORDER BY doc_id LIMIT {_MAX_IDS_SHOWN}").fetchall()
        near_misses = self._db.execute(_NEARLY_EQUAL_IDS).fetchall()
        spelling = "it has {!r} where a record has {!r}, and ids have to be equal"
        return Coverage(
            file=self._file.shown,
            id_column=self._id_column,
            devices=self._count("listed"),
            without_record=self._count("silent"),
            unlisted=self._count("unlisted"),
            unlisted_ids=[doc_id for (doc_id,) in first],
            spelling=spelling.format(*near_misses[0]) if near_misses else None,
            left_out=self._left_out,
        )

    def _count(self, table: str) -> int:
        return len(self._db.table(table))

    def _batches(self, query: str) -> Iterator[pa.RecordBatch]:
        yield from self._db.sql(query).to_arrow_reader(BATCH_RECORDS)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            raise UsageError(f"cannot use the inventory {self._file}: {error}") from None
