"""The views of a report as SQL, which needs nothing but a stock DuckDB from 1.1 on."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from itertools import groupby
from string import Template

from pipeline.history.old_reports import filled_in
from pipeline.history.snapshot import Snapshot
from pipeline.history.state_folders import MARKER, Name, State
from pipeline.history.states import History
from pipeline.history.tables import DEVICES, DRIFT, EPISODES, PROBLEMS, TOTALS, VERSION
from pipeline.query.database import NO_HIVE, address, can_glob, no_rows
from pipeline.report.format import HISTORY, MANIFEST, DamagedDateError
from pipeline.report.tables import DOCUMENTS, LEAVES, STATUS_NAMES, TABLES, Table
from pipeline.support.sql import identifier, list_literal, literal, sql_file
from pipeline.support.storage import Location

VIEWS = (
    *("runs", "previous_runs", "deviations", "near_limit", "path_summary", "label_summary"),
    *("absent_documents", "sightings", "drift_changes", "open_drift", "episodes", "problems"),
)
"""The files of `sql/`, each after those that it builds on."""

STATE_VIEWS = {
    f"{which}_{table.name}": (which, table)
    for which, tables in {
        "all": (DEVICES, DRIFT, PROBLEMS, TOTALS),
        "latest": (DEVICES, DRIFT),
        "monthly": (EPISODES,),
        "pruned": (DEVICES, TOTALS),
    }.items()
    for table in tables
}
"""What `sql/` sees of the history, in the private schema `_history`: which states, which table."""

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
_LARGEST_MANIFEST = 64 << 20


def meanings() -> dict[str, str]:
    return {
        **{table.name: table.meaning for table in TABLES},
        "manifests": "One row is a date, with the counts and warnings of its manifest.",
        **{name: sql_file(name).partition("\n")[0].removeprefix("-- ") for name in VIEWS},
    }


def known_columns(snapshot: Snapshot) -> dict[str, dict[str, str]]:
    """Returns this release's tables with their columns, and any other table with none."""
    known = {table.name: table.sql_types for table in TABLES}
    return known | {name: {} for run in snapshot.runs for name in run.tables if name not in known}


def script(tables: Mapping[str, str], states: Mapping[str, str], options: str = "") -> str:
    """Takes a query for each table and each private view. Returns SQL that makes all views.

    Analysts get the tables as they are stored. `sql/` builds on those in the schema `_today`,
    which have filled in what old dates lack.
    """
    queries = {identifier(name): query for name, query in tables.items()}
    filled = (name for name in (LEAVES.name, DOCUMENTS.name) if name in tables)
    queries |= {f"_today.{name}": filled_in(name, f"FROM main.{name}") for name in filled}
    queries |= {f"_history.{name}": query for name, query in states.items()}
    queries |= {identifier(name): sql_file(name) for name in VIEWS}
    return "CREATE SCHEMA IF NOT EXISTS _history;\nCREATE SCHEMA IF NOT EXISTS _today;\n" + "".join(
        f"\nCREATE OR REPLACE VIEW {name}{options} AS\n{query.strip()};\n"
        for name, query in queries.items()
    )


def names_in(sql: str) -> set[str]:
    """Returns the words of a query, and the names of the views that those build on.

    >>> "latest_drift" in names_in("FROM Open_Drift"), "latest_drift" in names_in("FROM leaves")
    (True, False)
    """
    words = set(re.findall(r"\w+", sql.lower()))
    for name in reversed(VIEWS):
        if name in words:
            words.update(re.findall(r"(?:FROM|JOIN) (?:_history\.)?(\w+)", sql_file(name)))
    return words


def dated_scan(report: Location, reader: str, *arguments: str) -> str:
    """Returns a query that calls a reader, with `run_date` from the name of each file's folder."""
    call = f"{reader}({', '.join(arguments)}"
    if "=" not in report.path:
        options = "hive_partitioning = true, hive_types = {run_date: DATE}"
        return f"SELECT run_date, * EXCLUDE (run_date) FROM {call}, {options})"
    # DuckDB would take a `key=value` folder above the report for a column, even over one of ours.
    run_date = "regexp_extract(filename, '.*run_date=([0-9-]{10})', 1)::DATE AS run_date"
    return f"SELECT {run_date}, * EXCLUDE (filename) FROM {call}, {NO_HIVE}, filename = true)"


def last_of_each_month(steps: Sequence[Name]) -> list[Name]:
    return [max(month) for _, month in groupby(steps, lambda step: step.run_date.replace(day=1))]


def state_rows(
    table: Table, states: Iterable[State], spell: Callable[[Location], str] = address
) -> str:
    """Returns a query for one table of some states."""
    files = [spell(file) for state in states for file in state.files_of(table)]
    return _state_scan(list_literal(files)) if files else no_rows(RUN_DATE | table.sql_types)


def listed_states(
    history: History,
    wanted: Container[str] = STATE_VIEWS,
    spell: Callable[[Location], str] = address,
) -> dict[str, str]:
    """Returns the private views over the states as they are now. Those that lack are worked out.

    A state that cannot be, or a view that is not `wanted`, fails the query that reads it.
    """
    found: dict[Name, State | DamagedDateError] = {}

    def view(which: str, table: Table) -> str:
        in_line = history.leading_to(history.steps[max(history.steps)])
        names = {
            "all": list(history.steps.values()),
            "latest": in_line[-1:],
            "monthly": last_of_each_month(in_line),
            "pruned": [history.pruned] if history.pruned else [],
        }[which]
        history.read_markers(names)
        for name in (name for name in reversed(names) if name not in found):
            try:
                found[name] = history.state(name, check_files=False)
            except DamagedDateError as error:
                found[name] = error
        states = [state for name in names if isinstance(state := found[name], State)]
        failures = (
            _failing(table, literal(str(failure)), f"DATE '{name.run_date}'")
            for name in names
            if isinstance(failure := found[name], DamagedDateError)
        )
        return "\nUNION ALL\n".join([state_rows(table, states, spell), *failures])

    unwanted = literal("name a view in the SQL itself, so that its history is opened")
    return {
        name: view(which, table) if name in wanted else _failing(table, unwanted, "NULL::DATE")
        for name, (which, table) in STATE_VIEWS.items()
    }


def _state_scan(source: str, *options: str) -> str:
    arguments = ", ".join([source, NO_HIVE, "filename = true", *options])
    columns = f"{_DATE_OF_A_STATE} AS run_date, * EXCLUDE (filename)"
    return f"SELECT {columns} FROM read_parquet({arguments})"


def _failing(table: Table, message: str, run_date: str, rows: str = "range(1)") -> str:
    """Every column fails, so that no filter but one on the date lets DuckDB skip the row."""
    columns = (f"error(message)::{type_} AS {name}" for name, type_ in table.sql_types.items())
    source = f"(SELECT {run_date} AS run_date, {message} AS message FROM {rows})"
    return f"SELECT run_date, {', '.join(columns)} FROM {source} WHERE error(message)"


def stock_sql(history: History) -> str:
    """On a disk this goes by globs, so that it sees later dates. Elsewhere it lists the files."""
    snapshot, report, tables = history.snapshot, history.snapshot.report, {}

    def source(pattern: str, files: Iterable[Location]) -> str:
        if can_glob(report):
            return literal(f"{address(report)}/{_ANY_DATE}/{pattern}")
        for run in (run for run in snapshot.runs if run.manifest is None):
            raise run.damage(MANIFEST)
        return list_literal(map(_stock_address, files))

    for table, columns in known_columns(snapshot).items():
        # The empty query brings the columns that no date has yet.
        parts = [no_rows(RUN_DATE | columns)] if columns else []
        if files := [run.folder / name for run in snapshot.runs for name in run.files_of(table)]:
            found = source(f"{table}/*.parquet", files)
            parts.append(dated_scan(report, "read_parquet", found, "union_by_name = true"))
        tables[table] = "\nUNION ALL BY NAME\n".join(parts)
    manifests = source(MANIFEST, (run.folder / MANIFEST for run in snapshot.runs))
    types = ", ".join(f"{name}: {literal(type_)}" for name, type_ in MANIFEST_COLUMNS.items())
    options = f"columns = {{{types}}}, maximum_object_size = {_LARGEST_MANIFEST}"
    tables["manifests"] = dated_scan(report, "read_json", manifests, options)
    if can_glob(report) and history.is_stored():
        return script(tables, _globbed_states(report))
    return script(tables, listed_states(history, spell=_stock_address))


def _stock_address(file: Location) -> str:
    return address(file) if file.is_local else file.fs.unstrip_protocol(file.path)


def _globbed_states(report: Location) -> dict[str, str]:
    folders = f"{address(report / HISTORY)}/{_ANY_STATE}"
    mend = "run `twindiff refresh`, or after an upgrade or if it is read-only, `twindiff views`"
    behind = literal(f"the history of {report} is behind its dates; {mend}")
    terms = {"markers": literal(f"{folders}/{MARKER}"), "version": VERSION}
    views = {"states": Template(sql_file("history/stored_states")).substitute(terms)}
    for name, (which, table) in STATE_VIEWS.items():
        needed = f"_history.states WHERE is_{which}"
        files = literal(f"{folders}/{table.name}.*.parquet")
        is_needed = f"parse_filename(parse_dirpath(filename)) IN (SELECT folder FROM {needed})"
        failing = _failing(table, behind, f"error({behind})::DATE", f"{needed} AND folder IS NULL")
        rows = f"{_state_scan(files, 'union_by_name = true')} WHERE {is_needed}"
        views[name] = f"{failing}\nUNION ALL BY NAME\n{rows}"
    return views
