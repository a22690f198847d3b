"""Connects DuckDB to a report's files, translates its errors, and builds the SQL to scan files."""

import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, date, datetime
from functools import partial
from threading import Lock, get_ident
from typing import Any

import duckdb
from fsspec import AbstractFileSystem

from pipeline.history.old_reports import upgrade_query
from pipeline.history.snapshot import Run, Snapshot
from pipeline.report.format import DamagedDateError, ManifestCounts
from pipeline.report.tables import Table
from pipeline.support.errors import TransientError, TwindiffError, UsageError
from pipeline.support.sql import identifier, list_literal, literal
from pipeline.support.storage import Location

Database = duckdb.DuckDBPyConnection
Columns = Mapping[str, str]
"""Column names with their DuckDB types."""

NO_HIVE = "hive_partitioning = false"
_MEMORY_VARIABLE = "TWINDIFF_MEMORY"
_BYTES_PER_THREAD = 200 << 20
"""Each thread needs some memory that it cannot spill."""
_MAX_ROWS_FOR_ONE_THREAD = 250_000
"""Up to about two of DuckDB's row groups, more threads cost CPU time and save hardly any."""


class ReportFiles(AbstractFileSystem):  # type: ignore[misc]
    """A file system for what DuckDB cannot open itself: files in a bucket, and those of `add`."""

    protocol = "twindiff"
    cachable = False

    def __init__(self, report: Location) -> None:
        super().__init__()
        self.report = report
        self.keep_alive: object = None
        """The owner of scratch files that the database reads. It must outlive the queries."""
        self.error: TwindiffError | None = None
        self._finders: dict[str, Callable[[], Location]] = {}
        self._sizes: dict[str, int] = {}
        self._lock = Lock()
        """DuckDB calls from several threads, and finding a file may write a masked copy of it."""

    def register_with(self, db: Database) -> None:
        db.register_filesystem(self)
        if not self.report.is_local:
            db.register_filesystem(self.report.fs)

    def add(self, run_date: date, find: Callable[[], Location]) -> str:
        """Returns a path for DuckDB. `find` is called only if a query needs that date."""
        path = f"{len(self._finders)}/run_date={run_date}/file"
        self._finders[path] = find
        return f"{self.protocol}://{path}"

    def glob(self, path: str, **_: Any) -> list[str]:
        return [self._strip_protocol(path)]

    def size(self, path: str) -> int:
        if path not in self._sizes:
            file = self._find(path)
            self._sizes[path] = file.fs.size(file.path)
        return self._sizes[path]

    def modified(self, path: str) -> datetime:
        """Returns a fixed time, as no file of a report is ever changed."""
        return datetime.fromtimestamp(0, UTC)

    def open(self, path: str, *_: Any, **__: Any) -> "_SharedFile":
        return _SharedFile(self._find(path))

    def _find(self, url: str) -> Location:
        path = self._strip_protocol(url)
        try:
            with self._lock:
                return self._finders.get(path, lambda: replace(self.report, path=path))()
        except TwindiffError as error:
            self.error = error
            raise


class _SharedFile:
    """A file with a position for each thread, as DuckDB's threads share one handle."""

    def __init__(self, file: Location) -> None:
        self._read = partial(file.fs.cat_file, file.path)
        self._positions: dict[int, int] = {}

    def seek(self, position: int) -> None:
        self._positions[get_ident()] = position

    def read(self, size: int) -> bytes:
        start = self._positions[get_ident()]
        self._positions[get_ident()] += size
        return bytes(self._read(start=start, end=start + size)) if size else b""


def open_database(files: ReportFiles, default_memory: str | None) -> Database:
    # By default DuckDB spills into the working folder, which under cron may be anywhere.
    spill = os.path.join(tempfile.gettempdir(), f"twindiff-{os.urandom(8).hex()}")
    db = duckdb.connect(config={"temp_directory": spill, "autoinstall_known_extensions": False})
    db.execute("SET enable_progress_bar = false")
    files.register_with(db)
    if limit := os.environ.get(_MEMORY_VARIABLE) or default_memory:
        try:
            ((size, threads),) = db.execute(
                "SELECT parse_formatted_bytes(?), current_setting('threads')", [limit]
            ).fetchall()
        except duckdb.Error:
            wanted = "takes a size such as 4GB or 512MiB"
            raise UsageError(f"{_MEMORY_VARIABLE} {wanted}, not {limit!r}") from None
        threads = max(min(threads, size // _BYTES_PER_THREAD), 1)
        db.execute(f"SET threads = {threads}; SET memory_limit = '{size}B'")
    return db


def limit_threads(db: Database, report: Location, counts: ManifestCounts) -> None:
    """Uses one thread for a small date on a disk. A bucket keeps all threads, which mostly wait."""
    if report.is_local and counts.documents + counts.deviations <= _MAX_ROWS_FOR_ONE_THREAD:
        db.execute("SET threads = 1")


@contextmanager
def translate_errors(db: Database, snapshot: Snapshot) -> Iterator[None]:
    """Turns a DuckDB error into one of ours, if the report or the machine is the cause."""
    try:
        yield
    except duckdb.OutOfMemoryException as error:
        cause = str(error).partition("\n")[0]
        advice = f"set {_MEMORY_VARIABLE} higher, as to 8GB, or make room in TMPDIR"
        raise TransientError(f"{cause}; {advice}") from None
    except duckdb.Error as error:
        if snapshot.is_outdated():
            changed = f"{snapshot.report} changed while it was read; try again"
            raise TransientError(changed) from None
        if damage := next(_find_damage(error, snapshot, db), None):
            raise damage from None
        if isinstance(error, duckdb.IOException):
            raise TransientError(str(error)) from None
        raise


def _find_damage(
    error: duckdb.Error, snapshot: Snapshot, db: Database
) -> Iterator[DamagedDateError]:
    listed = [(run, name) for run in reversed(snapshot.runs) for name in run.files]
    suspects = [(run, name) for run, name in listed if (run.folder / name).path in str(error)]
    if not suspects and type(error) is duckdb.Error:
        # For a broken footer or page header, DuckDB names neither the file nor a kind of error.
        suspects = [(run, name) for run, name in listed if name not in run.missing_files]
    for run, name in suspects:
        file = literal(duckdb_path(run.folder / name))
        try:
            db.execute(f"SELECT max(hash(rows)) FROM read_parquet({file}) rows").fetchall()
        except duckdb.Error:
            yield run.damage(name)


def can_glob(folder: Location) -> bool:
    """Whether DuckDB can glob in the folder. It cannot in one with a backslash in its path."""
    return folder.is_local and "\\" not in folder.path


def duckdb_path(location: Location) -> str:
    """Returns a file's path for `open_database`'s DuckDB, with the characters of a glob escaped."""
    if can_glob(location):
        return re.sub(r"[*?\[]", r"[\g<0>]", location.path)
    return location.path if location.is_local else f"{ReportFiles.protocol}://{location.path}"


def empty_table_sql(columns: Columns) -> str:
    nulls = ", ".join(f"NULL::{type_} AS {identifier(name)}" for name, type_ in columns.items())
    return f"SELECT {nulls} WHERE false"


def schema_option(columns: Columns) -> str:
    """Returns `read_parquet`'s option that makes missing columns NULL, and opens no file early."""
    entries = (
        f"{name}: {{name: {name}, type: {literal(type_)}, default_value: NULL}}"
        for name, type_ in zip(map(literal, columns), columns.values(), strict=True)
    )
    return f"schema = MAP {{{', '.join(entries)}}}"


def scan_run(run: Run, table: Table) -> str:
    """Returns a query for one table of a date, as today's release would have written it."""
    return upgrade_query(
        table.name, scan_files(map(run.file, run.files_of(table.name)), table.sql_types)
    )


def scan_draft(folder: Location, files: Iterable[str], table: Table) -> str:
    """Returns a query for one table of a draft. `files` are named as in a manifest."""
    names = (name for name in files if name.startswith(f"{table.name}/"))
    return scan_files((folder / name for name in names), table.sql_types)


def scan_files(parquet_files: Iterable[Location], columns: Columns) -> str:
    if not (paths := list(map(duckdb_path, parquet_files))):
        return empty_table_sql(columns)
    return f"FROM read_parquet({list_literal(paths)}, {schema_option(columns)}, {NO_HIVE})"
