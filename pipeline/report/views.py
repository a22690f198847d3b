"""A report as views in DuckDB: its tables, and the questions in `sql/` on top of them."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from importlib.resources import files

import duckdb

from pipeline.base import tables
from pipeline.base.report_format import (
    MANIFEST,
    choose_date,
    date_folder,
    folder_dates,
    read_manifest,
)
from pipeline.base.storage import Location
from pipeline.base.vocabulary import STATUS_NAMES

TABLES = [one.name for one in tables.TABLES]
TABLE_MEANINGS = {
    "leaves": "One row is a date and a path of a document, with both values and the verdict.",
    "documents": "One row is a date and a pair, with its counts and labels.",
    "paths": "One row is a date and a path, with its counts over the whole run.",
    "rejects": "One row is a date and a bad record: where it is, and why.",
    "manifests": "One row is a date, with the counts and warnings of its manifest.",
}
QUESTIONS = (
    *("runs", "previous_runs", "deviations", "near_limit", "path_summary", "label_summary"),
    *("drift_changes", "absent_documents", "open_drift"),
)
"""The files of `sql/`, each after those that it builds on."""

_LARGEST_MANIFEST = 32 << 20
_COUNTS = ("records", "documents", "conforming", "rejects", "deviations", *STATUS_NAMES)
_MANIFEST_COLUMNS = {
    "run_id": "VARCHAR",
    "rules_hash": "VARCHAR",
    "only_deviations": "BOOLEAN",
    "warnings": "VARCHAR[]",
    "counts": f"STRUCT({', '.join(f'{name} BIGINT' for name in _COUNTS)})",
}


def open_report(report: str | os.PathLike[str]) -> duckdb.DuckDBPyConnection:
    """An in-memory DuckDB connection with every view of `twindiff query`, over all dates."""
    return connect(Location.of(report))


def connect(report: Location) -> duckdb.DuckDBPyConnection:
    script = views_sql(report)
    # By default DuckDB spills into the working folder, which under cron may be anywhere.
    spill = os.path.join(tempfile.gettempdir(), f"twindiff-{os.urandom(8).hex()}")
    db = duckdb.connect(config={"temp_directory": spill, "autoinstall_known_extensions": False})
    if not report.is_local:
        db.register_filesystem(report.fs)
    db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
    db.execute(script)
    return db


def views_sql(report: Location) -> str:
    """Statements that need nothing but a stock DuckDB."""
    queries = dict(_tables(report)) | {name: _question(name) for name in QUESTIONS}
    return "\n".join(
        f"CREATE OR REPLACE VIEW {name} AS\n{query.strip()};\n" for name, query in queries.items()
    )


def meanings() -> dict[str, str]:
    first_lines = {name: _question(name).partition("\n")[0] for name in QUESTIONS}
    return TABLE_MEANINGS | {name: line.removeprefix("-- ") for name, line in first_lines.items()}


def _question(name: str) -> str:
    return (files("pipeline") / "sql" / f"{name}.sql").read_text("utf-8")


def _tables(report: Location) -> Iterator[tuple[str, str]]:
    sources = _sources(report)
    columns = ", ".join(f"{name}: '{type_}'" for name, type_ in _MANIFEST_COLUMNS.items())
    json_options = f"columns = {{{columns}}}, maximum_object_size = {_LARGEST_MANIFEST}"
    for table in TABLES:
        yield table, _dated(f"read_parquet({sources[table]}", report)
    yield "manifests", _dated(f"read_json({sources[MANIFEST]}, {json_options}", report)


def _dated(reader: str, report: Location) -> str:
    """Closes an open call to a reader, with `run_date` from the name of each file's folder."""
    if "=" not in report.path:
        options = "hive_partitioning = true, hive_types = {run_date: DATE}"
        return f"SELECT run_date, * EXCLUDE (run_date) FROM {reader}, {options})"
    # DuckDB would take a `key=value` folder above the report for a column, even over one of ours.
    run_date = "regexp_extract(filename, '.*run_date=([0-9-]{10})', 1)::DATE AS run_date"
    options = "hive_partitioning = false, filename = true"
    return f"SELECT {run_date}, * EXCLUDE (filename) FROM {reader}, {options})"


def _sources(report: Location) -> dict[str, str]:
    """On a disk, globs, which see later dates too. Elsewhere, the files that the manifests name."""
    newest = choose_date(report, None)
    # DuckDB's globs cannot pass through a folder with a backslash in its name.
    if report.is_local and "\\" not in report.path:
        read_manifest(report, newest)
        root = re.sub(r"[*?\[]", r"[\g<0>]", report.path) + "/run_date=*"
        globs = {table: f"{table}/*.parquet" for table in TABLES} | {MANIFEST: MANIFEST}
        return {name: _literal(f"{root}/{pattern}") for name, pattern in globs.items()}
    listed: defaultdict[str, list[str]] = defaultdict(list)
    for run_date in folder_dates(report):
        manifest, folder = read_manifest(report, run_date), date_folder(report, run_date).path
        address = folder if report.is_local else report.fs.unstrip_protocol(folder)
        for name in [*manifest["files"], MANIFEST] if manifest else ():
            listed[name.partition("/")[0]].append(_literal(f"{address}/{name}"))
    return {name: f"[{', '.join(found)}]" for name, found in listed.items()}


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
