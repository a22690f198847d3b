"""Sets a run that is not going to be published against the run that is."""

from collections.abc import Sequence
from datetime import date

import duckdb

from pipeline.base.report_format import Secrets, published_dates
from pipeline.base.sql_text import list_literal
from pipeline.base.storage import Location
from pipeline.base.tables import LEAVES
from pipeline.history.database import address
from pipeline.history.snapshot import Snapshot, read_report
from pipeline.job.summary import DryRunSummary, Summary
from pipeline.publish.draft import Draft
from pipeline.publish.writer import paths_by_deviations
from pipeline.report.connection import masked_tables

# An element whose name is secret has a number instead, and each run gives out its own. So where
# there are secrets, a numbered deviation that goes is set off against a like one that comes.
_CHANGES = """
WITH unmatched AS (
    SELECT doc_id, path, drafted.doc_id IS NULL AS goes,
        if($has_secrets, regexp_replace(path, '/~#[0-9]+', '/~#', 'g'), path) AS unnumbered
    FROM (SELECT doc_id, path FROM leaves WHERE deviates) published
    FULL JOIN (SELECT doc_id, path FROM {drafted} WHERE deviates) drafted USING (doc_id, path)
    WHERE published.doc_id IS NULL OR drafted.doc_id IS NULL
),
numbered AS (
    SELECT *, row_number() OVER (PARTITION BY doc_id, unnumbered, goes ORDER BY path) AS nth
    FROM unmatched WHERE unnumbered <> path
)
SELECT goes, path, count(*) FROM (
    SELECT goes, path FROM unmatched WHERE unnumbered = path
    UNION ALL
    SELECT goes, path FROM numbered QUALIFY count(*) OVER (PARTITION BY doc_id, unnumbered, nth) = 1
)
GROUP BY ALL ORDER BY 3 DESC, path
"""

Counts = dict[str, int]


def against_the_published(
    summary: Summary, draft: Draft, files: Sequence[str], report: Location, secrets: Secrets
) -> DryRunSummary:
    """`files` are the draft's, and `secrets` what it hides."""
    leaves = [draft.folder / name for name in files if name.startswith(f"{LEAVES.name}/")]

    def compare(snapshot: Snapshot) -> tuple[date, Counts, Counts]:
        is_published = any(run.run_date == draft.run_date for run in snapshot.runs)
        snapshot = snapshot.until(draft.run_date if is_published else None)
        # A published path may hold a name that only the new rules call secret.
        fields = snapshot.secrets.fields | secrets.fields
        with masked_tables(snapshot, Secrets(fields, arrays=secrets.arrays)) as db:
            return snapshot.runs[-1].run_date, *_differences(db, leaves, has_secrets=bool(fields))

    if report.is_dir() and published_dates(report):
        compared_with, hidden, revealed = read_report(report, compare)
    else:
        compared_with, hidden, revealed = None, {}, dict(paths_by_deviations(draft))
    return DryRunSummary(
        **vars(summary), compared_with=compared_with, hidden=hidden, revealed=revealed
    )


def _differences(
    db: duckdb.DuckDBPyConnection, leaves: list[Location], *, has_secrets: bool
) -> tuple[Counts, Counts]:
    files = f"read_parquet({list_literal(map(address, leaves))}, hive_partitioning = false)"
    rows = db.execute(_CHANGES.format(drafted=files), {"has_secrets": has_secrets}).fetchall()
    hidden = {path: count for goes, path, count in rows if goes}
    return hidden, {path: count for goes, path, count in rows if not goes}
