"""The gate: is a night's report good enough?"""

from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from pipeline.base.storage import Location
from pipeline.base.vocabulary import SEVERITIES, Severity
from pipeline.history.snapshot import Snapshot
from pipeline.present.figures import percent
from pipeline.report.connection import connect, read_report
from pipeline.report.damage import require_whole
from pipeline.report.history import History
from pipeline.report.limits import Limit, Limits
from pipeline.report.night import Where, narrow_to_devices


@dataclass(frozen=True)
class Outcome:
    """How a date did against one limit."""

    flag: str
    limit: str
    count: int
    passed: bool
    text: str


class _Counts(NamedTuple):
    documents: int
    silent: int
    nonconforming: int
    rejects: int
    records: int


def check(
    report: Location, wanted: date | None, limits: Limits, where: Where
) -> tuple[date, list[Outcome]]:
    """Holds one date to each limit. None is the newest."""
    return read_report(report, lambda snapshot: _check(snapshot.until(wanted), limits, where))


def _check(snapshot: Snapshot, limits: Limits, where: Where) -> tuple[date, list[Outcome]]:
    found = require_whole(snapshot.runs[-1]).counts
    nonconforming = found.documents - found.conforming
    counts = _Counts(
        found.documents, found.silent or 0, nonconforming, found.rejects, found.records
    )
    # A missed device has the labels that it had when last seen, however long ago.
    needed = snapshot if where else snapshot.last(2 if limits.max_absent else 1)
    for run in needed.runs:
        require_whole(run)
    with connect(
        needed, ("runs", "previous_runs", "absent_documents"), masks_secrets=bool(where)
    ) as db:
        history = History(db, needed)
        if where:
            counts = _of_the_chosen(history, where)
        outcomes = [
            _nonconforming(history, counts, limits),
            _at_most(limits.max_rejects, counts.rejects, counts.records, "records were rejected"),
        ]
        if limits.min_documents is not None:
            outcomes.append(_at_least(limits.min_documents, counts))
        if limits.max_absent is not None:
            outcomes.append(_absent(history, limits.max_absent))
    return history.run_date, outcomes


def _of_the_chosen(history: History, where: Where) -> _Counts:
    """A record with no id may be that of any chosen device that is absent, so it counts as such."""
    narrow_to_devices(history, where)
    (row,) = history.rows(
        """SELECT
            count(*) AS documents,
            count(*) FILTER (presence = 'silent') AS silent,
            count(*) FILTER (NOT conforms) AS nonconforming,
            (SELECT count(*) FROM rejects SEMI JOIN devices USING (doc_id)) + least(
                (SELECT count(*) FROM rejects WHERE doc_id IS NULL),
                (SELECT count(*) FROM devices WHERE presence IN ('absent', 'silent'))
            ) AS rejects
        FROM documents WHERE run_date = $date"""
    )
    return _Counts(**row, records=row["documents"] + row["rejects"])


def _nonconforming(history: History, counts: _Counts, limits: Limits) -> Outcome:
    limit = limits.max_nonconforming
    if limits.severity is None:
        return _at_most(limit, counts.nonconforming, counts.documents, "documents do not conform")
    silent = 0 if limits.max_absent else counts.silent
    what = f"documents have {limits.severity} drift"
    what += " or worse" * (limits.severity != SEVERITIES[-1]) + " or are silent" * bool(silent)
    return _at_most(
        limit, _at_least_as_severe(history, limits.severity) + silent, counts.documents, what
    )


def _at_least_as_severe(history: History, severity: Severity) -> int:
    (row,) = history.rows(
        """SELECT count(*) AS count FROM documents
        WHERE run_date = $date AND NOT conforms AND presence IS DISTINCT FROM 'silent'
        AND list_contains($counted, coalesce(severity, 'major'))""",
        counted=list(SEVERITIES[SEVERITIES.index(severity) :]),
    )
    return int(row["count"])


def _at_least(least: int, counts: _Counts) -> Outcome:
    seen = counts.documents - counts.silent
    besides = f" beside {counts.silent:,} silent" if counts.silent else ""
    by = f", {least - seen:,} too few" if seen < least else ""
    return Outcome(
        "--min-documents", str(least), seen, seen >= least, f"{seen:,} documents{besides}{by}"
    )


def _absent(history: History, limit: Limit) -> Outcome:
    """On the first date only the silent are absent, and a percentage is of its own documents."""
    earlier = history.snapshot.last(2).runs[0].run_date
    (row,) = history.rows(
        f"""SELECT count(*) AS absent, count(*) FILTER (silent) AS silent,
            (SELECT count(doc_id) FROM documents WHERE run_date = '{earlier}') AS documents
        FROM absent_documents WHERE run_date = $date"""
    )
    of_them = f", {row['silent']:,} of them silent" if row["silent"] else ""
    what = f"documents of {earlier} are absent{of_them}"
    return _at_most(limit, row["absent"], row["documents"], what)


def _at_most(limit: Limit, count: int, whole: int, what: str) -> Outcome:
    excess = count - limit.of(whole)
    by = f", {excess:,} more than the {limit.of(whole):,} allowed" if excess > 0 else ""
    is_fine_grained = 0 < min(count, whole - count) < whole / 10_000
    share = percent(count, whole) if is_fine_grained or not whole else f"{count / whole:.2%}"
    found = f"{count:,} of {whole:,} {what} ({share}){by}"
    return Outcome(limit.flag, limit.text, count, excess <= 0, found)
