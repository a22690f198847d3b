"""Compares a dry run's deviations with those of the published run."""

from dataclasses import replace
from tempfile import TemporaryDirectory

import msgspec

from pipeline.history.snapshot import Run, Snapshot, read_report
from pipeline.history.states import History
from pipeline.history.step import Step
from pipeline.job.summary import DryRunSummary, Summary
from pipeline.query.connection import open_last_date
from pipeline.query.database import scan_draft
from pipeline.report.format import DamagedDateError, Manifest, published_dates
from pipeline.report.stores.store import Draft
from pipeline.report.tables import DOCUMENTS, LEAVES
from pipeline.report.writer import paths_by_drift
from pipeline.support.storage import Location

# An element whose name is secret has a number instead, which differs from run to run. So a hidden
# deviation at /users/~#1/role cancels a revealed one at /users/~#2/role of the same device.
_CHANGED_DEVIATIONS = """
WITH unmatched AS (
    SELECT doc_id, path, drafted.doc_id IS NULL AS is_hidden,
        regexp_replace(path, '/~#[0-9]+', '/~#', 'g') AS unnumbered
    FROM ({published}) published
    FULL JOIN ({drafted}) drafted USING (doc_id, path)
    WHERE published.doc_id IS NULL OR drafted.doc_id IS NULL
),
numbered AS (
    SELECT *, row_number() OVER (PARTITION BY doc_id, unnumbered, is_hidden ORDER BY path) AS nth
    FROM unmatched WHERE unnumbered <> path
)
SELECT is_hidden, path, count(*) FROM (
    SELECT is_hidden, path FROM unmatched WHERE unnumbered = path
    UNION ALL
    SELECT is_hidden, path FROM numbered
    QUALIFY count(*) OVER (PARTITION BY doc_id, unnumbered, nth) = 1
)
GROUP BY ALL ORDER BY 3 DESC, path
"""
_DEVIATIONS = """SELECT doc_id, path FROM ({leaves})
    ANTI JOIN (FROM ({documents}) WHERE presence <> 'compared') USING (doc_id) WHERE deviates"""


def compare_with_published(
    summary: Summary, draft: Draft, manifest: Manifest, report: Location
) -> DryRunSummary:
    """Adds the hidden and revealed deviations to the summary. `manifest` is the draft's."""
    drafted = _DEVIATIONS.format(
        leaves=scan_draft(draft.folder, manifest.files, LEAVES),
        documents=scan_draft(draft.folder, manifest.files, DOCUMENTS),
    )
    published = _DEVIATIONS.format(leaves="FROM leaves", documents="FROM documents")
    query = _CHANGED_DEVIATIONS.format(published=published, drafted=drafted)

    def compare(snapshot: Snapshot) -> DryRunSummary:
        counted = _with_standing(summary, draft, manifest, report, History(snapshot))
        is_published = any(run.run_date == draft.run_date for run in snapshot.runs)
        snapshot = snapshot.until(draft.run_date if is_published else None)
        # A published path may hold a name that only the new rules call secret.
        with open_last_date(snapshot.under(manifest.secrets)) as db:
            rows = db.execute(query).fetchall()
        return DryRunSummary(
            **vars(counted),
            compared_with=snapshot.runs[-1].run_date,
            hidden={path: count for is_hidden, path, count in rows if is_hidden},
            revealed={path: count for is_hidden, path, count in rows if not is_hidden},
        )

    if report.is_dir() and published_dates(report):
        return read_report(report, compare)
    counted = _with_standing(summary, draft, manifest, report, None)
    revealed = dict(paths_by_drift(draft))
    return DryRunSummary(**vars(counted), compared_with=None, hidden={}, revealed=revealed)


def _with_standing(
    summary: Summary, draft: Draft, manifest: Manifest, report: Location, history: History | None
) -> Summary:
    """Adds the history's device counts, such as the absent, to the summary. Stores nothing."""
    earlier = None
    if history and not (manifest.numbered_ids or history.is_pruned(draft.run_date)):
        name = history.last_before(draft.run_date)
        try:
            earlier = history.state(name) if name else None
        except DamagedDateError:
            return summary
    # A dry run writes no more than `--only-deviations` does, and looks back at no date.
    as_written = msgspec.structs.replace(manifest, only_deviations=True)
    run = Run(report, draft.run_date, as_written, secrets=manifest.secrets, draft=draft.folder)
    no_dates = Snapshot(report, (), frozenset(), manifest.secrets, version=0)
    with TemporaryDirectory(prefix="twindiff-") as scratch:
        step = Step(earlier, run, no_dates, None, Location.of(scratch))
        return replace(summary, **vars(step.standing()))
