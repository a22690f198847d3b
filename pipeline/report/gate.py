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
        findings.append(_at_least(limits.min_documents, counts.documents))
    if limits.max_absent is not None:
        findings.append(_absent(history.last(2), limits.max_absent))
    return history.runs[-1].run_date, findings


def _at_least(least: int, documents: int) -> Finding:
    short = least - documents
    by = f", {short:,} too few" if short > 0 else ""
    return Finding(short <= 0, f"--min-documents {least}: {documents:,} documents{by}")


def _absent(history: Snapshot, limit: Limit) -> Finding:
    if len(history.runs) == 1:
        return Finding(True, f"{limit.flag} {limit.text}: there is no earlier run")
    previous, tonight = history.runs
    documents = require_whole(previous).counts.documents
    with connect(history) as db:
        ((absent,),) = db.execute(
            "SELECT count(*) FROM absent_documents WHERE run_date = ?", [tonight.run_date]
        ).fetchall()
    return _at_most(limit, absent, documents, f"documents of {previous.run_date} are absent")


def _at_most(limit: Limit, count: int, whole: int, what: str) -> Finding:
    excess = count - limit.of(whole)
    by = f", {excess:,} more than the {limit.of(whole):,} allowed" if excess > 0 else ""
    found = f"{count:,} of {whole:,} {what} ({count / whole:.2%})"
    return Finding(excess <= 0, f"{limit.flag} {limit.text}: {found}{by}")
