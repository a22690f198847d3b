"""Opens a snapshot of a report in DuckDB, with every view over just the files that it lists."""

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
    address,
    explaining_failures,
    no_rows,
    open_database,
    run_rows,
    schema_option,
)
from pipeline.query.views import (
    MANIFEST_COLUMNS,
    RUN_DATE,
    STATE_VIEWS,
    dated_scan,
    known_columns,
    listed_states,
    names_in,
    script,
)
from pipeline.report.format import MANIFEST
from pipeline.report.tables import TABLES
from pipeline.support.errors import UsageError
from pipeline.support.sql import list_literal, literal
from pipeline.support.storage import Location, s3_errors

Warn = Callable[[str], None]
Table = tuple[list[str], Iterator[Any]]
"""The names of some columns, and their rows."""

MEMORY = "1280MiB"
"""DuckDB does not count all that it holds, and with this a command stays under 2 GiB."""
WHEN_USED = " WITH (defer_binding)"
"""Binding a view looks at every file, so that waits."""
_ROWS_AT_ONCE = 2048
_OF_PREVIOUS_RUNS = ("rules_hash", "numbered_ids")


def open_report(report: str | os.PathLike[str]) -> duckdb.DuckDBPyConnection:
    """An in-memory DuckDB connection with every view of `twindiff query`, over all dates.

    It shows the runs that are published now. Open the report again to see later ones.
    """

    def connect(snapshot: Snapshot) -> Database:
        reader = Reader(snapshot, logging.getLogger("pipeline").warning, memory=None)
        with explaining_failures(reader.db, snapshot):
            reader.db.execute(reader.views(STATE_VIEWS))
        return reader.db

    with s3_errors():
        return read_report(Location.of(report), connect)


@contextmanager
def query(report: Location, sql: str, warn: Warn) -> Iterator[Table]:
    """Yields the columns and rows of an analyst's SQL: of several statements, the last one's."""

    def start(snapshot: Snapshot) -> tuple[ExitStack, Table]:
        with ExitStack() as stack:
            db = stack.enter_context(Reader(snapshot, warn).opened(names_in(sql))).db
            if not db.extract_statements(sql):
                raise UsageError("the SQL holds no statement")
            table = table_of(db.execute(sql))
            return stack.pop_all(), table

    try:
        # Until the first rows are handed on, the query can start again.
        connection, table = read_report(report, start)
        with connection:
            yield table
    except duckdb.Error as error:
        raise UsageError(str(error)) from None


def table_of(result: Database) -> Table:
    """Fetches the first rows now, and the rest as they are wanted."""
    columns = [column[0] for column in result.description or ()]
    batches = iter(lambda: result.fetchmany(_ROWS_AT_ONCE), [])
    return columns, chain(next(batches, []), chain.from_iterable(batches))


@contextmanager
def last_date(snapshot: Snapshot) -> Iterator[Database]:
    """Opens just the tables of the snapshot's last date."""
    run = snapshot.runs[-1]
    run.require_whole()
    with open_database(ReportFiles(run.report), MEMORY) as db, explaining_failures(db, snapshot):
        for table in TABLES:
            db.execute(f"CREATE VIEW {table.name} AS {run_rows(run, table)}")
        yield db


class Reader:
    """The views over all of a snapshot's dates. A date's file is opened when a query needs it."""

    def __init__(self, snapshot: Snapshot, warn: Warn, memory: str | None = MEMORY) -> None:
        report = snapshot.report

        def say_it_is_behind(*_: int) -> None:
            if len(self.history.worked_out) == 1:
                warn(
                    "the stored history is missing, damaged or behind the dates, so it is worked"
                    f" out again; twindiff refresh {shlex.quote(str(report))} would store it"
                )

        self.snapshot = snapshot
        self.history: History = History(snapshot, progress=say_it_is_behind)
        self._files = ReportFiles(report)
        self._files.in_use = self.history
        self.db = open_database(self._files, memory)
        self.db.execute("SET TimeZone = 'UTC'")

    @contextmanager
    def opened(self, wanted: Container[str] = ()) -> Iterator[Self]:
        with self.db, explaining_failures(self.db, self.snapshot):
            try:
                self.db.execute(self.views(wanted))
                yield self
            except duckdb.Error as error:
                # DuckDB hands on only the text of what a file system raises.
                raise self._files.failure or error from None

    def views(self, wanted: Container[str]) -> str:
        """Returns SQL that makes the views. Of the history's, only those `wanted` have rows."""
        tables = self._tables() | {"manifests": self._manifests()}
        return script(tables, listed_states(self.history, wanted), WHEN_USED)

    def _tables(self) -> dict[str, str]:
        """Another release may have written more columns, which one date of each release tells."""
        tables, runs = known_columns(self.snapshot), self.snapshot.runs
        by_release = {(run.manifest.tool_version, run.tables): run for run in runs if run.manifest}
        for run in by_release.values():
            for table in run.tables:
                file = literal(address(run.folder / run.files_of(table)[0]))
                # A damaged file is for the queries that need it to report.
                with suppress(duckdb.Error):
                    found = self.db.sql(f"FROM read_parquet({file}, {NO_HIVE})")
                    for name, type_ in zip(found.columns, found.types, strict=True):
                        tables[table].setdefault(name, str(type_))
        return {
            name: self._table(name, columns, runs) for name, columns in tables.items() if columns
        }

    def _table(self, table: str, columns: Columns, runs: Sequence[Run]) -> str:
        files = [
            self._address(run, name)
            for run in runs
            for name in (run.files_of(table) if run.manifest else [MANIFEST])
        ]
        return self._scan(files, columns)

    def _address(self, run: Run, name: str) -> str:
        if name in run.gone or run.manifest is None:
            return self._files.add(run.run_date, partial(_fail, run, name))
        if run.may_be_exposed:
            return self._files.add(run.run_date, partial(run.file, name))
        return address(run.folder / name)

    def _scan(self, files: list[str], columns: Columns) -> str:
        if not files:
            return no_rows({**RUN_DATE, **columns})
        arguments = list_literal(files), schema_option(columns)
        return dated_scan(self.snapshot.report, "read_parquet", *arguments)

    def _manifests(self) -> str:
        """They are copied in, so that they stay those of the listed files whatever is rerun."""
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
        lost = (self._lost_manifest(run) for run in runs if run.manifest is None)
        return " UNION ALL BY NAME ".join(["FROM snapshot.manifests", *lost])

    def _lost_manifest(self, run: Run) -> str:
        """Returns a row that fails whoever reads more of it than `previous_runs` does."""
        fails = f"error({literal(str(run.damage(MANIFEST)))})"
        columns = (
            f"{'NULL' if name in _OF_PREVIOUS_RUNS else fails}::{type_} AS {name}"
            for name, type_ in MANIFEST_COLUMNS.items()
        )
        return f"SELECT DATE '{run.run_date}' AS run_date, {', '.join(columns)}"


def _fail(run: Run, name: str) -> NoReturn:
    raise run.damage(name)
