"""The views of a report: its tables and manifests, and the questions in `sql/` on top of them."""

from collections.abc import Iterable, Mapping
from importlib.resources import files

from pipeline.base.report_format import Counts
from pipeline.base.tables import TABLES
from pipeline.history.database import identifier
from pipeline.history.snapshot import Snapshot

QUESTIONS = (
    *("runs", "previous_runs", "deviations", "near_limit", "path_summary", "label_summary"),
    *("absent_documents", "sightings", "drift_changes", "open_drift", "episodes", "findings"),
)
"""The files of `sql/`, each after those that it builds on."""

MANIFESTS = "manifests"
MANIFEST_COLUMNS = {
    "run_id": "VARCHAR",
    "rules_hash": "VARCHAR",
    "only_deviations": "BOOLEAN",
    "warnings": "VARCHAR[]",
    "counts": f"STRUCT({', '.join(f'{name} BIGINT' for name in Counts.__struct_fields__)})",
}


def known_columns(snapshot: Snapshot) -> dict[str, dict[str, str]]:
    """Returns this release's tables with their columns, and any other table with none."""
    known = {table.name: {one.name: one.type.sql for one in table.columns} for table in TABLES}
    return known | {name: {} for run in snapshot.runs for name in run.tables if name not in known}


def script(tables: Mapping[str, str], questions: Iterable[str] = QUESTIONS) -> str:
    """Takes a query for each table and for the manifests. Returns SQL that creates the views."""
    queries = {**tables, **{name: _question(name) for name in questions}}
    return "\n".join(
        f"CREATE OR REPLACE VIEW {identifier(name)} AS\n{query.strip()};\n"
        for name, query in queries.items()
    )


def meanings() -> dict[str, str]:
    first_lines = {name: _question(name).partition("\n")[0] for name in QUESTIONS}
    return {
        **{table.name: table.meaning for table in TABLES},
        MANIFESTS: "One row is a date, with the counts and warnings of its manifest.",
        **{name: line.removeprefix("-- ") for name, line in first_lines.items()},
    }


def _question(name: str) -> str:
    return (files("pipeline") / "sql" / f"{name}.sql").read_text("utf-8")
