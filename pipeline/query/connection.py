"""Opens a snapshot of a report in DuckDB, with views over only the files in its manifests."""

import logging
import os
import shlex
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, NoReturn, Self

import duckdb
import msgspec

from pipeline.history.snapshot import Run, Snapshot, read_report
from pipeline.history.states import History
from pipeline.query.database import (
    NO_HIVE,
    Columns,
    Database,
    ReportFiles,
    duckdb_path,
    empty_table_sql,
    open_database,
    scan_run,
    schema_option,
    translate_errors,
)
from pipeline.query.views import (
    MANIFEST_COLUMNS,
    RUN_DATE,
    STATE_VIEWS,
    create_views_sql,
    dated_scan,
    known_columns,
    listed_state_views,
    referenced_names,
)
from pipeline.report.format import MANIFEST
from pipeline.report.tables import TABLES
from pipeline.support.errors import UsageError
from pipeline.support.sql import list_literal, literal
from pipeline.support.storage import Location, translate_s3_errors

Warn = Callable[[str], None]
QueryResult = tuple[list[str], Iterator[Any]]
"""The column names and the rows."""

_MEMORY_LIMIT = "1280MiB"
"""Keeps a command under 2 GiB, as DuckDB does not count all the memory that it holds."""
DEFER_BINDING = " WITH (defer_binding)"
"""Puts off binding a view until it is used, as binding looks at every file."""
_ROWS_PER_FETCH = 2048
_READ_BY_PREVIOUS_RUNS = ("rules_hash", "numbered_ids")


def open_report(report: str | os.PathLike[str]) -> duckdb.DuckDBPyConnection:
    """An in-memory DuckDB connection with every view of `twindiff query`, over all dates.

    It shows the runs that are published now. Open the report again to see later ones.
    """

    def connect(snapshot: Snapshot) -> Database:
        reader = ReportReader(snapshot, logging.getLogger("pipeline").warning, memory=None)
        with translate_errors(reader.db, snapshot):
            reader.db.execute(reader.views_sql(STATE_VIEWS))
        return reader.db

    with translate_s3_errors():
        return read_report(Location.of(report), connect)


@contextmanager
def run_query(report: Location, sql: str, warn: Warn) -> Iterator[QueryResult]:
    """Runs an analyst's SQL, and yields the result of its last statement."""

    def start(snapshot: Snapshot) -> tuple[ExitStack, QueryResult]:
        with ExitStack() as stack:
            db = stack.enter_context(ReportReader(snapshot, warn).open(referenced_names(sql))).db
            if not db.extract_statements(sql):
                raise UsageError("the SQL holds no statement")
            result = stream_result(db.execute(sql))
            return stack.pop_all(), result

    try:
        # The query can be retried until its first rows are yielded.
        connection, result = read_report(report, start)
        with connection:
            yield result
    except duckdb.Error as error:
        raise UsageError(str(error)) from None


def stream_result(result: Database) -> QueryResult:
    """Fetches the first rows now, and the rest as they are wanted."""
    columns = [column[0] for column in result.description or ()]
    batches = iter(lambda: result.fetchmany(_ROWS_PER_FETCH), [])
    return columns, chain(next(batches, []), chain.from_iterable(batches))


@contextmanager
def open_last_date(snapshot: Snapshot) -> Iterator[Database]:
    """Opens a database with only the tables of the snapshot's last date."""
    run = snapshot.runs[-1]
    run.require_intact()
    db = open_database(ReportFiles(run.report), _MEMORY_LIMIT)
    with db, translate_errors(db, snapshot):
        for table in TABLES:
            db.execute(f"CREATE VIEW {table.name} AS {scan_run(run, table)}")
        yield db


class ReportReader:
    """A database with views over all of a snapshot. A file is opened when a query needs it."""

    def __init__(self, snapshot: Snapshot, warn: Warn, memory: str | None = _MEMORY_LIMIT) -> None:
        report = snapshot.report

        def warn_once(*_: int) -> None:
            if len(self.history.built_dates) == 1:
                warn(
                    "the stored history is missing, damaged or behind the dates, so it is worked"
                    f" out again; twindiff refresh {shlex.quote(str(report))} would store it"
                )

        self.snapshot = snapshot
        self.history: History = History(snapshot, progress=warn_once)
        self._files = ReportFiles(report)
        self._files.keep_alive = self.history
        self.db = open_database(self._files, memory)
        self.db.execute("SET TimeZone = 'UTC'")

    @contextmanager
    def open(self, wanted: Container[str] = ()) -> Iterator[Self]:
        """Creates the views, and closes the database after the block."""
        with self.db, translate_errors(self.db, self.snapshot):
            try:
                self.db.execute(self.views_sql(wanted))
                yield self
            except duckdb.Error as error:
                # Of an exception in a file system, DuckDB passes on only the text.
                raise self._files.error or error from None

    def views_sql(self, wanted: Container[str]) -> str:
        """Returns the SQL that creates the views. A history view works only if it is `wanted`."""
        tables = self._table_queries() | {"manifests": self._load_manifests()}
        return create_views_sql(tables, listed_state_views(self.history, wanted), DEFER_BINDING)

    def _table_queries(self) -> dict[str, str]:
        tables, runs = known_columns(self.snapshot), self.snapshot.runs
        # Another release may have written more columns, so one date of each release is inspected.
        by_release = {(run.manifest.tool_version, run.tables): run for run in runs if run.manifest}
        for run in by_release.values():
            for table in run.tables:
                file = literal(duckdb_path(run.folder / run.files_of(table)[0]))
                # A damaged file is reported later, by a query that needs it.
                with suppress(duckdb.Error):
                    found = self.db.sql(f"FROM read_parquet({file}, {NO_HIVE})")
                    for name, type_ in zip(found.columns, found.types, strict=True):
                        tables[table].setdefault(name, str(type_))
        tables = {name: columns for name, columns in tables.items() if columns}
        return {name: self._table_query(name, columns, runs) for name, columns in tables.items()}

    def _table_query(self, table: str, columns: Columns, runs: Sequence[Run]) -> str:
        files = [
            self._file_path(run, name)
            for run in runs
            for name in (run.files_of(table) if run.manifest else [MANIFEST])
        ]
        if not files:
            return empty_table_sql({**RUN_DATE, **columns})
        arguments = list_literal(files), schema_option(columns)
        return dated_scan(self.snapshot.report, "read_parquet", *arguments)

    def _file_path(self, run: Run, name: str) -> str:
        if name in run.missing_files or run.manifest is None:
            return self._files.add(run.run_date, partial(_raise_damage, run, name))
        if run.may_be_exposed:
            return self._files.add(run.run_date, partial(run.file, name))
        return duckdb_path(run.folder / name)

    def _load_manifests(self) -> str:
        """Copies the manifests into the database, and returns a query for them.

        The copies keep matching the snapshot's files, even if a date is rerun meanwhile.
        """
        runs = self.snapshot.runs
        rows = [
            {"run_date": run.run_date}
            | {name: getattr(run.manifest, name) for name in MANIFEST_COLUMNS}
            for run in runs
            if run.manifest
        ]
        structure = msgspec.json.encode([RUN_DATE | MANIFEST_COLUMNS]).decode()
        self.db.execute(
            "CREATE SCHEMA snapshot; CREATE TABLE snapshot.manifests AS"
            f" SELECT unnest(from_json(?, {literal(structure)}), max_depth := 2)",
            [msgspec.json.encode(rows).decode()],
        )
        lost = (self._lost_manifest_row(run) for run in runs if run.manifest is None)
        return " UNION ALL BY NAME ".join(["FROM snapshot.manifests", *lost])

    def _lost_manifest_row(self, run: Run) -> str:
        """Returns a row whose columns raise an error, but for those that `previous_runs` reads."""
        fails = f"error({literal(str(run.damage(MANIFEST)))})"
        columns = (
            f"{'NULL' if name in _READ_BY_PREVIOUS_RUNS else fails}::{type_} AS {name}"
            for name, type_ in MANIFEST_COLUMNS.items()
        )
        return f"SELECT DATE '{run.run_date}' AS run_date, {', '.join(columns)}"


def _raise_damage(run: Run, name: str) -> NoReturn:
    raise run.damage(name)
