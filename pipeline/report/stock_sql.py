"""The views as SQL that needs nothing but a stock DuckDB, from 1.1 on.

On a disk it goes by globs, so that it sees later dates too. Elsewhere it lists today's files.
"""

from pipeline.base.report_format import MANIFEST
from pipeline.base.storage import Location
from pipeline.history.database import address, can_glob, dated_scan, list_literal, literal, no_rows
from pipeline.history.snapshot import Snapshot
from pipeline.report.views import MANIFEST_COLUMNS, MANIFESTS, known_columns, script

_ANY_DATE = "run_date=????-??-??"
_LARGEST_MANIFEST = 32 << 20


def stock_sql(report: Location) -> str:
    snapshot, queries = Snapshot.of(report), {}
    for table, columns in known_columns(snapshot).items():
        # The empty query brings the columns that no date has yet.
        parts = [no_rows(columns)] if columns else []
        if names := [run.folder / name for run in snapshot.runs for name in run.files_of(table)]:
            source = _source(snapshot, f"{table}/*.parquet", names)
            parts.append(dated_scan(report, "read_parquet", source, "union_by_name = true"))
        queries[table] = "\nUNION ALL BY NAME\n".join(parts)
    types = ", ".join(f"{name}: {literal(type_)}" for name, type_ in MANIFEST_COLUMNS.items())
    queries[MANIFESTS] = dated_scan(
        report,
        "read_json",
        _source(snapshot, MANIFEST, [run.folder / MANIFEST for run in snapshot.runs]),
        f"columns = {{{types}}}",
        f"maximum_object_size = {_LARGEST_MANIFEST}",
    )
    return script(queries)


def _source(snapshot: Snapshot, pattern: str, files: list[Location]) -> str:
    if can_glob(snapshot.report):
        return literal(f"{address(snapshot.report)}/{_ANY_DATE}/{pattern}")
    for run in snapshot.runs:
        if run.manifest is None:
            raise run.damage(MANIFEST)
    return list_literal(map(address, files))
