"""The gate: is a night's report good enough?"""

from dataclasses import dataclass
from datetime import date

from pipeline.base.storage import Location
from pipeline.report.connection import connect, read_report
from pipeline.report.damage import require_whole
from pipeline.report.limits import Limit, Limits
from pipeline.report.snapshot import Snapshot


@dataclass(frozen=True)
class Finding:
    passed: bool
    text: str


def check(report: Location, wanted: date | None, limits: Limits) -> tuple[date, list[Finding]]:
    """Holds one date to each limit. None is the newest."""
    return read_report(report, lambda snapshot: _check(snapshot.until(wanted), limits))


def _check(history: Snapshot, limits: Limits) -> tuple[date, list[Finding]]:
    counts = require_whole(history.runs[-1]).counts
    nonconforming = counts.documents - counts.conforming
    findings = [
        _at_most(
            limits.max_nonconforming, nonconforming, counts.documents, "documents do not conform"
        ),
        _at_most(limits.max_rejects, counts.rejects, counts.records, "records were rejected"),
    ]
    if limits.min_documents is not None:
        findings.append(_at_least(limits.min_documents, counts.documents, counts.silent or 0))
    if limits.max_absent is not None:
        findings.append(_absent(history.last(2), limits.max_absent))
    return history.runs[-1].run_date, findings


def _at_least(least: int, documents: int, silent: int) -> Finding:
    seen = documents - silent
    besides = f" beside {silent:,} silent" if silent else ""
    by = f", {least - seen:,} too few" if seen < least else ""
    return Finding(seen >= least, f"--min-documents {least}: {seen:,} documents{besides}{by}")


def _absent(history: Snapshot, limit: Limit) -> Finding:
    """On the first date only the silent are absent, and a percentage is of its own documents."""
    earlier, tonight = history.runs[0], history.runs[-1]
    documents = require_whole(earlier).counts.documents
    with connect(history) as db:
        ((absent, silent),) = db.execute(
            "SELECT count(*), count(*) FILTER (silent) FROM absent_documents WHERE run_date = ?",
            [tonight.run_date],
        ).fetchall()
    of_them = f", {silent:,} of them silent" if silent else ""
    return _at_most(
        limit, absent, documents, f"documents of {earlier.run_date} are absent{of_them}"
    )


def _at_most(limit: Limit, count: int, whole: int, what: str) -> Finding:
    excess = count - limit.of(whole)
    by = f", {excess:,} more than the {limit.of(whole):,} allowed" if excess > 0 else ""
    found = f"{count:,} of {whole:,} {what} ({count / whole:.2%})"
    return Finding(excess <= 0, f"{limit.flag} {limit.text}: {found}{by}")
