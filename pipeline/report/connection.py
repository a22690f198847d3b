"""Opens a snapshot of a report in DuckDB, with every view over just the files that it lists."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

import duckdb
import msgspec

from pipeline.base.errors import TransientError
from pipeline.base.report_format import MANIFEST, DamagedDateError
from pipeline.base.storage import Location, s3_errors
from pipeline.history.database import (
    Columns,
    address,
    dated_scan,
    file_literal,
    list_literal,
    literal,
    no_rows,
)
from pipeline.history.snapshot import Run, Snapshot
from pipeline.report.damage import damage_behind
from pipeline.report.memory import DEFAULT_MEMORY, limit_memory, out_of_memory
from pipeline.report.stand_ins import StandIns
from pipeline.report.views import MANIFEST_COLUMNS, MANIFESTS, QUESTIONS, known_columns, script

Result = TypeVar("Result")

_RETRIES = 5


class RerunError(TransientError):
    """A date was rerun or removed while it was read."""


def open_report(report: str | os.PathLike[str]) -> duckdb.DuckDBPyConnection:
    """An in-memory DuckDB connection with every view of `twindiff query`, over all dates.

    It shows the runs that are published now. Open the report again to see later ones.
    """
    with s3_errors():
        return read_report(Location.of(report), lambda snapshot: _Reader(snapshot, None).db)


def read_report(report: Location, read: Callable[[Snapshot], Result]) -> Result:
    """Calls `read`, and again on a new snapshot if a date is rerun under its feet."""
    for _ in range(_RETRIES):
        snapshot = Snapshot.of(report)
        try:
            return read(snapshot)
        except RerunError:
            continue
        except DamagedDateError:
            if not snapshot.is_outdated():
                raise
    raise RerunError(f"{report} kept changing while it was read; try again")


@contextmanager
def connect(
    snapshot: Snapshot, questions: Sequence[str] = QUESTIONS, *, masks_secrets: bool = False
) -> Iterator[duckdb.DuckDBPyConnection]:
    """Within the block, a failure that lies with the report's files is raised as such."""
    reader = _Reader(snapshot, DEFAULT_MEMORY, questions, masks_secrets)
    with reader.db, reader.explaining_failures():
        yield reader.db


class _Reader:
    def __init__(
        self,
        snapshot: Snapshot,
        memory: str | None,
        questions: Sequence[str] = QUESTIONS,
        masks_secrets: bool = False,
    ) -> None:
        self._snapshot, self._stand_ins = snapshot, StandIns()
        # By default DuckDB spills into the working folder, which under cron may be anywhere.
        spill = os.path.join(tempfile.gettempdir(), f"twindiff-{os.urandom(8).hex()}")
        self.db = duckdb.connect(
            config={"temp_directory": spill, "autoinstall_known_extensions": False}
        )
        limit_memory(self.db, memory)
        self.db.register_filesystem(self._stand_ins)
        if not snapshot.report.is_local:
            self.db.register_filesystem(snapshot.report.fs)
        self.db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        with self.explaining_failures():
            tables = {name: self._table(name, one) for name, one in self._columns().items() if one}
            if masks_secrets and snapshot.secrets.fields:
                from pipeline.history.masking import masked

                tables = masked(self.db, snapshot, tables)
            self.db.execute(script(tables | {MANIFESTS: self._manifests()}, questions))

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except duckdb.OutOfMemoryException as error:
            raise out_of_memory(error) from None
        except duckdb.Error as error:
            if self._snapshot.is_outdated():
                report = self._snapshot.report
                raise RerunError(f"{report} changed while it was read; try again") from None
            damage = self._stand_ins.damage_behind(error)
            if damage := damage or damage_behind(error, self._snapshot, self.db):
                raise damage from None
            raise

    def _columns(self) -> dict[str, dict[str, str]]:
        """Another release may have written more, which one date of each release tells."""
        tables = known_columns(self._snapshot)
        runs = self._snapshot.runs
        by_release = {(one.manifest.tool_version, one.tables): one for one in runs if one.manifest}
        for run in by_release.values():
            for table in run.tables:
                file = file_literal(run.folder / run.files_of(table)[0])
                # A damaged file is for the queries that need it to report.
                with suppress(duckdb.Error):
                    found = self.db.sql(f"FROM read_parquet({file}, hive_partitioning = false)")
                    for name, type_ in zip(found.columns, found.types, strict=True):
                        tables[table].setdefault(name, str(type_))
        return tables

    def _table(self, table: str, columns: Columns) -> str:
        files = [
            self._address(run, name)
            for run in self._snapshot.runs
            for name in (run.files_of(table) if run.manifest else [MANIFEST])
        ]
        return self._scan(files, columns) if files else no_rows(columns)

    def _manifests(self) -> str:
        """They are copied in, so that they stay those of the listed files whatever is rerun."""
        runs = self._snapshot.runs
        rows = [
            {"run_date": run.run_date}
            | {name: getattr(run.manifest, name) for name in MANIFEST_COLUMNS}
            for run in runs
            if run.manifest
        ]
        structure = msgspec.json.encode([{"run_date": "DATE", **MANIFEST_COLUMNS}]).decode()
        self.db.execute("CREATE SCHEMA snapshot")
        self.db.execute(
            "CREATE TABLE snapshot.manifests AS"
            f" SELECT unnest(from_json(?, {literal(structure)}), max_depth := 2)",
            [msgspec.json.encode(rows).decode()],
        )
        lost = (self._lost_manifest(run) for run in runs if run.manifest is None)
        return " UNION ALL BY NAME ".join(["FROM snapshot.manifests", *lost])

    def _lost_manifest(self, run: Run) -> str:
        """Returns a row that fails whoever reads more of it than `previous_runs` does.

        Every date's history goes through that view, which takes the date and the rules' hash.
        """
        fails = f"error({literal(str(run.damage(MANIFEST)))})"
        columns = (
            f"{'NULL' if name == 'rules_hash' else fails}::{type_} AS {name}"
            for name, type_ in MANIFEST_COLUMNS.items()
        )
        return f"SELECT DATE '{run.run_date}' AS run_date, {', '.join(columns)}"

    def _address(self, run: Run, name: str) -> str:
        if run.manifest is None or name in run.gone:
            return self._stand_ins.address_for(run, name)
        return address(run.folder / name)

    def _scan(self, files: list[str], columns: Columns) -> str:
        """Told the columns, DuckDB gives NULL for those that a file lacks, and opens none early."""
        schema = ", ".join(
            f"{name}: {{name: {name}, type: {literal(type_)}, default_value: NULL}}"
            for name, type_ in zip(map(literal, columns), columns.values(), strict=True)
        )
        report = self._snapshot.report
        return dated_scan(report, "read_parquet", list_literal(files), f"schema = MAP {{{schema}}}")
