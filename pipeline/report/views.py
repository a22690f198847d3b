"""The views of a report, and the same as SQL that needs nothing but a stock DuckDB from 1.1 on."""

from collections.abc import Iterable, Mapping
from string import Template

from pipeline.base.report_format import HISTORY, MANIFEST
from pipeline.base.sql_text import identifier, list_literal, literal, sql_file
from pipeline.base.storage import Location
from pipeline.base.tables import TABLES
from pipeline.base.vocabulary import STATUS_NAMES
from pipeline.history.snapshot import Snapshot
from pipeline.history.standing import standings
from pipeline.history.states import History
from pipeline.history.tables import COLUMNS, VERSION
from pipeline.report.database import address, can_glob, no_rows

VIEWS = (
    *("runs", "previous_runs", "deviations", "near_limit", "path_summary", "label_summary"),
    *("absent_documents", "sightings", "drift_changes", "open_drift", "episodes", "findings"),
    "problems",
)
"""The files of `sql/`, each after those that it builds on."""

_HELPERS = {
    "absent_documents": ["history/previous_documents"],
    "problems": [
        f"telling/problem_{part}"
        for part in ("deviations", "devices", "paths", "labels", "facts", "titles")
    ],
}
"""The private views that a public one needs."""

STATE_VIEWS = (
    *("all_devices", "all_drift", "all_problems", "all_followers"),
    *("latest_devices", "latest_drift", "monthly_episodes", "pruned_devices", "pruned_notes"),
)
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
    """Takes a query for each table and each private view. Returns SQL that makes all views."""
    queries = {identifier(name): query for name, query in tables.items()}
    queries |= {f"_history.{name}": query for name, query in states.items()}
    queries["_history.standings"] = standings()
    for name in VIEWS:
        for helper in _HELPERS.get(name, ()):
            queries[f"_history.{helper.partition('/')[2]}"] = sql_file(helper)
        queries[identifier(name)] = sql_file(name)
    return f"CREATE SCHEMA IF NOT EXISTS _history;\n\n{sql_file('telling/macros')}" + "".join(
        f"\nCREATE OR REPLACE VIEW {name}{options} AS\n{query.strip()};\n"
        for name, query in queries.items()
    )


def dated_scan(report: Location, reader: str, *arguments: str) -> str:
    """Returns a query that calls a reader, with `run_date` from the name of each file's folder."""
    call = f"{reader}({', '.join(arguments)}"
    if "=" not in report.path:
        options = "hive_partitioning = true, hive_types = {run_date: DATE}"
        return f"SELECT run_date, * EXCLUDE (run_date) FROM {call}, {options})"
    # DuckDB would take a `key=value` folder above the report for a column, even over one of ours.
    run_date = "regexp_extract(filename, '.*run_date=([0-9-]{10})', 1)::DATE AS run_date"
    options = "hive_partitioning = false, filename = true"
    return f"SELECT {run_date}, * EXCLUDE (filename) FROM {call}, {options})"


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
    return script(tables, _stock_states(history, manifests))


def _stock_address(file: Location) -> str:
    return address(file) if file.is_local else file.fs.unstrip_protocol(file.path)


def _stock_states(history: History, manifests: str) -> dict[str, str]:
    report, files = history.snapshot.report, sorted(history.in_use(), key=str)
    folder = report / HISTORY
    by_glob = can_glob(report) and files and all(file.parent() == folder for file in files)

    def source(table: str) -> str | None:
        if by_glob:
            return literal(f"{address(folder)}/*.{table}.????????.parquet")
        found = [file for file in files if table in ("*", file.path.split(".")[-3])]
        return list_literal(map(_stock_address, found)) if found else None

    listing = f"glob({source('*')})" if files else f"({no_rows({'file': 'VARCHAR'})})"
    mend = "run `twindiff refresh`, or after an upgrade or if it is read-only, `twindiff views`"
    message = literal(f"the history of {report} is behind its dates; {mend}")
    terms = {"files": listing, "manifests": manifests, "message": message}
    states = {
        "files": Template(sql_file("history/stock_files")).substitute(
            terms, version=VERSION, tables=list_literal(COLUMNS)
        )
    }
    for view in STATE_VIEWS:
        which, table = view.split("_")
        chosen = {"all": "kind = 'step'", "pruned": "kind = 'pruned'"}.get(which, f"is_{which}")
        needed = f"(FROM _history.files WHERE {chosen} AND name = '{table}')"
        # Every column fails, so that no filter lets DuckDB skip the row.
        columns = (RUN_DATE | COLUMNS[table]).items()
        errors = ", ".join(f"error(message)::{type_} AS {name}" for name, type_ in columns)
        states[view] = (
            f"SELECT {errors} FROM {needed} WHERE if(file IS NULL, error(message), false)"
        )
        if found := source(table):
            options = "union_by_name = true, filename = true, hive_partitioning = false"
            states[view] += (
                f"\nUNION ALL BY NAME\nSELECT needed.run_date, rows.* EXCLUDE (filename)"
                f" FROM read_parquet({found}, {options}) rows"
                f" JOIN {needed} needed ON file = filename"
            )
    return states
