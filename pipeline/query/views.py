"""Builds the SQL that creates a report's views. It needs only a stock DuckDB, from 1.1 on."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import groupby
from string import Template

from pipeline.history.old_reports import FILLS, upgrade_query
from pipeline.history.snapshot import Snapshot
from pipeline.history.state_folders import MARKER, State, StateName
from pipeline.history.states import History
from pipeline.history.tables import DEVICES, DRIFT, EPISODES, PROBLEMS, TOTALS, VERSION
from pipeline.query.database import NO_HIVE, can_glob, duckdb_path, empty_table_sql
from pipeline.report.format import HISTORY, MANIFEST, DamagedDateError
from pipeline.report.tables import STATUS_NAMES, TABLES, Table
from pipeline.support.sql import identifier, list_literal, literal, sql_file
from pipeline.support.storage import Location

VIEWS = (
    *("runs", "previous_runs", "deviations", "near_limit", "path_summary", "label_summary"),
    *("absent_documents", "sightings", "drift_changes", "open_drift", "episodes", "problems"),
)
"""The files of `sql/`, each after those that it builds on."""

STATE_VIEWS = {
    f"{scope}_{table.name}": (scope, table)
    for scope, tables in {
        "all": (DEVICES, DRIFT, PROBLEMS, TOTALS),
        "latest": (DEVICES, DRIFT),
        "monthly": (EPISODES,),
        "pruned": (DEVICES, TOTALS),
    }.items()
    for table in tables
}
"""The views of the private schema `_history`, which `sql/` reads: which states, and which table."""

RUN_DATE = {"run_date": "DATE"}
_COUNTS = (
    *("records", "documents", "conforming", "rejects", "deviations", *STATUS_NAMES),
    *("silent", "waived", "seen", "untargeted"),
)
MANIFEST_COLUMNS = {
    "run_id": "VARCHAR",
    "rules_hash": "VARCHAR",
    "only_deviations": "BOOLEAN",
    "numbered_ids": "BOOLEAN",
    "warnings": "VARCHAR[]",
    "counts": f"STRUCT({', '.join(f'{name} BIGINT' for name in _COUNTS)})",
}

_ANY_DATE = "run_date=????-??-??"
_ANY_STATE = "*.????-??-??.*.????????"
_DATE_OF_A_STATE = r"regexp_extract(filename, '([0-9-]{10})\.[^/]*/[^/]*$', 1)::DATE"
_MAX_MANIFEST_BYTES = 64 << 20


def describe_views() -> dict[str, str]:
    return {
        **{table.name: table.meaning for table in TABLES},
        "manifests": "One row is a date, with the counts and warnings of its manifest.",
        **{name: sql_file(name).partition("\n")[0].removeprefix("-- ") for name in VIEWS},
    }


def known_columns(snapshot: Snapshot) -> dict[str, dict[str, str]]:
    """Returns this release's tables with their columns, and any other table with none."""
    known = {table.name: table.sql_types for table in TABLES}
    return known | {name: {} for run in snapshot.runs for name in run.tables if name not in known}


def create_views_sql(
    tables: Mapping[str, str], states: Mapping[str, str], options: str = ""
) -> str:
    """Returns the SQL that creates all views, from a query for each table and each state view.

    Analysts get the tables as they are stored. `sql/` builds on the views in the schema `_today`,
    which fill in what old dates lack.
    """
    queries = {identifier(name): query for name, query in tables.items()}
    filled = (table.name for table in TABLES if table.name in FILLS and table.name in tables)
    queries |= {f"_today.{name}": upgrade_query(name, f"FROM main.{name}") for name in filled}
    queries |= {f"_history.{name}": query for name, query in states.items()}
    queries |= {identifier(name): sql_file(name) for name in VIEWS}
    return "CREATE SCHEMA IF NOT EXISTS _history;\nCREATE SCHEMA IF NOT EXISTS _today;\n" + "".join(
        f"\nCREATE OR REPLACE VIEW {name}{options} AS\n{query.strip()};\n"
        for name, query in queries.items()
    )


def referenced_names(sql: str) -> set[str]:
    """Returns the words of a query, and the names of all views that it depends on.

    >>> ["latest_drift" in referenced_names(sql) for sql in ("FROM Open_Drift", "FROM leaves")]
    [True, False]
    """
    words = set(re.findall(r"\w+", sql.lower()))
    for name in reversed(VIEWS):
        if name in words:
            words.update(re.findall(r"(?:FROM|JOIN) (?:_history\.)?(\w+)", sql_file(name)))
    return words


def dated_scan(report: Location, function: str, *arguments: str) -> str:
    """Returns a query that reads files, with `run_date` from the name of each file's folder."""
    call = f"{function}({', '.join(arguments)}"
    if "=" not in report.path:
        options = "hive_partitioning = true, hive_types = {run_date: DATE}"
        return f"SELECT run_date, * EXCLUDE (run_date) FROM {call}, {options})"
    # DuckDB would take a `key=value` folder above the report for a column, even one of ours.
    run_date = "regexp_extract(filename, '.*run_date=([0-9-]{10})', 1)::DATE AS run_date"
    return f"SELECT {run_date}, * EXCLUDE (filename) FROM {call}, {NO_HIVE}, filename = true)"


def last_of_each_month(steps: Sequence[StateName]) -> list[StateName]:
    return [max(month) for _, month in groupby(steps, lambda step: step.run_date.replace(day=1))]


def scan_states(
    table: Table, states: Iterable[State], to_path: Callable[[Location], str] = duckdb_path
) -> str:
    """Returns a query for one table of some states."""
    files = [to_path(file) for state in states for file in state.files_of(table)]
    return (
        _scan_state_files(list_literal(files))
        if files
        else empty_table_sql(RUN_DATE | table.sql_types)
    )


def listed_state_views(
    history: History,
    wanted: Container[str] = STATE_VIEWS,
    to_path: Callable[[Location], str] = duckdb_path,
) -> dict[str, str]:
    """Returns a query for each of `STATE_VIEWS`, over a fixed list of files.

    Missing states are computed. A state that cannot be, or an unwanted view, fails when read.
    """
    found: dict[StateName, State | DamagedDateError] = {}

    def view(scope: str, table: Table) -> str:
        chain = history.steps_up_to(history.steps[max(history.steps)])
        names = {
            "all": list(history.steps.values()),
            "latest": chain[-1:],
            "monthly": last_of_each_month(chain),
            "pruned": [history.pruned] if history.pruned else [],
        }[scope]
        history.read_markers(names)
        for name in (name for name in reversed(names) if name not in found):
            try:
                found[name] = history.state(name, check_files=False)
            except DamagedDateError as error:
                found[name] = error
        states = [state for name in names if isinstance(state := found[name], State)]
        failures = (
            _failing_rows(table, literal(str(failure)), f"DATE '{name.run_date}'")
            for name in names
            if isinstance(failure := found[name], DamagedDateError)
        )
        return "\nUNION ALL\n".join([scan_states(table, states, to_path), *failures])

    unwanted = literal("name a view in the SQL itself, so that its history is opened")
    return {
        name: view(scope, table) if name in wanted else _failing_rows(table, unwanted, "NULL::DATE")
        for name, (scope, table) in STATE_VIEWS.items()
    }


def _scan_state_files(source: str, *options: str) -> str:
    arguments = ", ".join([source, NO_HIVE, "filename = true", *options])
    columns = f"{_DATE_OF_A_STATE} AS run_date, * EXCLUDE (filename)"
    return f"SELECT {columns} FROM read_parquet({arguments})"


def _failing_rows(table: Table, message: str, run_date: str, rows: str = "range(1)") -> str:
    """Returns a query that raises from every column, so only a filter on the date can skip it."""
    columns = (f"error(message)::{type_} AS {name}" for name, type_ in table.sql_types.items())
    source = f"(SELECT {run_date} AS run_date, {message} AS message FROM {rows})"
    return f"SELECT run_date, {', '.join(columns)} FROM {source} WHERE error(message)"


def stock_sql(history: History) -> str:
    """Returns the SQL that creates the views in a stock DuckDB.

    On a disk the views use globs, so that they see later dates. Elsewhere they list the files.
    """
    snapshot, report, tables = history.snapshot, history.snapshot.report, {}

    def source(pattern: str, files: Iterable[Location]) -> str:
        if can_glob(report):
            return literal(f"{duckdb_path(report)}/{_ANY_DATE}/{pattern}")
        for run in (run for run in snapshot.runs if run.manifest is None):
            raise run.damage(MANIFEST)
        return list_literal(map(_stock_path, files))

    for table, columns in known_columns(snapshot).items():
        # The empty query brings the columns that no date has yet.
        parts = [empty_table_sql(RUN_DATE | columns)] if columns else []
        if files := [run.folder / name for run in snapshot.runs for name in run.files_of(table)]:
            found = source(f"{table}/*.parquet", files)
            parts.append(dated_scan(report, "read_parquet", found, "union_by_name = true"))
        tables[table] = "\nUNION ALL BY NAME\n".join(parts)
    manifests = source(MANIFEST, (run.folder / MANIFEST for run in snapshot.runs))
    types = ", ".join(f"{name}: {literal(type_)}" for name, type_ in MANIFEST_COLUMNS.items())
    options = f"columns = {{{types}}}, maximum_object_size = {_MAX_MANIFEST_BYTES}"
    tables["manifests"] = dated_scan(report, "read_json", manifests, options)
    if can_glob(report) and history.is_stored():
        return create_views_sql(tables, _globbed_state_views(report))
    return create_views_sql(tables, listed_state_views(history, to_path=_stock_path))


def _stock_path(file: Location) -> str:
    return duckdb_path(file) if file.is_local else file.fs.unstrip_protocol(file.path)


def _globbed_state_views(report: Location) -> dict[str, str]:
    folders = f"{duckdb_path(report / HISTORY)}/{_ANY_STATE}"
    advice = "run `twindiff refresh`, or after an upgrade or if it is read-only, `twindiff views`"
    behind = literal(f"the history of {report} is behind its dates; {advice}")
    variables = {"markers": literal(f"{folders}/{MARKER}"), "version": VERSION}
    views = {"states": Template(sql_file("history/stored_states")).substitute(variables)}
    for name, (scope, table) in STATE_VIEWS.items():
        needed = f"_history.states WHERE is_{scope}"
        files = literal(f"{folders}/{table.name}.*.parquet")
        is_needed = f"parse_filename(parse_dirpath(filename)) IN (SELECT folder FROM {needed})"
        missing = f"{needed} AND folder IS NULL"
        failing = _failing_rows(table, behind, f"error({behind})::DATE", missing)
        rows = f"{_scan_state_files(files, 'union_by_name = true')} WHERE {is_needed}"
        views[name] = f"{failing}\nUNION ALL BY NAME\n{rows}"
    return views
