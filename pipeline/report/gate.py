"""The gate: is a night's report good enough?"""

import math
import re
from dataclasses import dataclass, replace
from datetime import date
from fractions import Fraction
from typing import NamedTuple

from pipeline.base.errors import UsageError
from pipeline.base.figures import counted, percent
from pipeline.base.report_format import Secrets
from pipeline.base.sql_text import list_literal
from pipeline.base.storage import Location
from pipeline.base.vocabulary import SEVERITIES, Severity
from pipeline.history.snapshot import Snapshot, read_report
from pipeline.report.connection import Warn
from pipeline.report.date_reader import DateReader, Where


@dataclass(frozen=True)
class Limit:
    """A count, or a percentage of some whole."""

    flag: str
    text: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9]+|[0-9]*\.?[0-9]+ ?%", self.text):
            raise UsageError(f"{self.flag} takes a count such as 10, or a percentage such as 0.5%")

    def of(self, whole: int) -> int:
        if self.text.endswith("%"):
            return math.floor(Fraction(self.text.removesuffix("%")) * whole / 100)
        return int(self.text)


@dataclass(frozen=True)
class Limits:
    max_nonconforming: Limit
    max_rejects: Limit
    min_documents: int | None
    max_absent: Limit | None
    severity: Severity | None = None
    """The least that counts for `max_nonconforming`."""
    max_untargeted: Limit | None = None
    grace: int | None = None
    """For so many days, a deviation that a moved target opened does not count."""


@dataclass(frozen=True)
class LimitResult:
    """How a date did against one limit."""

    flag: str
    limit: str
    count: int
    passed: bool
    text: str


_NOTHING_COMPARED = LimitResult("compared", "1", 0, False, "no document was compared")
"""No flag sets this limit, so it is listed only where it fails."""
_UNDECIDED = "have open drift on which their peers no longer agree"
_UNDER_ONLY_DEVIATIONS = (
    "under --only-deviations a moved target cannot always be seen, so some get no --grace"
)
_UNDER_PEERS = "under peers nothing is a rollout, so no device gets --grace"


class _Counts(NamedTuple):
    documents: int
    silent: int
    untargeted: int
    nonconforming: int
    severe: int
    """The seen documents with a deviation of the severity that counts, or worse."""
    in_grace: int
    """The documents that conform only by the grace."""
    rejects: int
    records: int


def check(
    report: Location, wanted: date | None, limits: Limits, where: Where, warn: Warn
) -> tuple[date, list[LimitResult]]:
    """Holds one date to each limit. None is the newest. `where`, grace and peers need history."""

    def hold(snapshot: Snapshot) -> tuple[date, list[LimitResult]]:
        # Labels are all that the gate ever quotes, so without `where` there is nothing to mask.
        snapshot = snapshot if where else replace(snapshot, secrets=Secrets())
        with DateReader(snapshot.until(wanted), where, warn).opened() as reader:
            counts = _counts(reader, limits.severity, _grace(reader, limits.grace, warn))
            outcomes = [
                _nonconforming(counts, limits),
                _at_most(
                    limits.max_rejects, counts.rejects, counts.records, "records were rejected"
                ),
            ]
            if limits.min_documents is not None:
                outcomes.append(_at_least(limits.min_documents, counts))
            if limits.max_absent is not None:
                outcomes.append(_absent(reader, counts, limits.max_absent))
            undecided = _undecided(reader)
            if limit := limits.max_untargeted:
                what = "documents had nothing to judge" + (
                    f", or {_UNDECIDED}" if undecided else ""
                )
                count = counts.untargeted + undecided
                outcomes.append(_at_most(limit, count, counts.documents, what))
            elif undecided:
                warn(f"documents {_UNDECIDED} ({undecided:,}); only --max-untargeted counts them")
            splits, _ = reader.split_paths()
            if splits:
                warn(f"peers no longer agree on {counted(splits, 'path')}, which summary names")
            if counts.documents == counts.silent + counts.untargeted:
                outcomes.append(_NOTHING_COMPARED)
            return reader.run_date, outcomes

    return read_report(report, hold)


def _grace(reader: DateReader, days: int | None, warn: Warn) -> int | None:
    """Returns the days that hold. A majority that has moved may be a fault that has spread."""
    if days and reader.manifest.peers:
        warn(_UNDER_PEERS)
        return None
    if days and reader.may_miss_moved_targets(days):
        warn(_UNDER_ONLY_DEVIATIONS)
    return days


def _counts(reader: DateReader, severity: Severity | None, grace: int | None) -> _Counts:
    """An older date may have stored a silent document as conforming."""
    severity = severity or SEVERITIES[0]
    (row,) = reader.rows(
        f"""SELECT
            count(*) AS documents,
            count(*) FILTER (presence = 'silent') AS silent,
            count(*) FILTER (presence = 'untargeted') AS untargeted,
            count(*) FILTER (NOT conforms OR presence = 'silent') AS nonconforming,
            count(*) FILTER (
                NOT conforms AND presence IS DISTINCT FROM 'silent'
                AND list_contains($counted, coalesce(severity, 'major'))
            ) AS severe,
            count(*) FILTER (in_grace) AS in_grace,
            (SELECT count(*) FROM rejects) AS rejects
        FROM ({_documents(reader, grace)})""",
        counted=list(SEVERITIES[SEVERITIES.index(severity) :]),
    )
    # A device may have several records, and which are whose is not kept. So each gets its share.
    fleet = reader.manifest.counts
    good_records = (fleet.records - fleet.rejects) * row["documents"] // fleet.documents
    return _Counts(**row, records=good_records + row["rejects"])


def _undecided(reader: DateReader) -> int:
    """Such a device may conform, but only because its fault has spread."""
    if not reader.manifest.peers:
        return 0
    (row,) = reader.rows(
        """SELECT count(DISTINCT doc_id) AS devices
        FROM _history.latest_drift SEMI JOIN _history.latest_devices USING (doc_id)
        WHERE is_undecided"""
    )
    return int(row["devices"])


def _documents(reader: DateReader, grace: int | None) -> str:
    """Returns a query for the date's documents, judged without the deviations that have grace."""
    documents = f"FROM {reader.chosen('documents')} WHERE run_date = tonight()"
    if not grace:
        return f"SELECT *, false AS in_grace {documents}"
    return f"""SELECT presence, has_drift AND worst IS NULL AS in_grace,
            conforms OR coalesce(in_grace, false) AS conforms,
            coalesce({list_literal(SEVERITIES)}[worst], severity) AS severity
        FROM ({documents}) LEFT JOIN (
            SELECT doc_id, true AS has_drift, max(_history.severity_rank(severity)) FILTER (
                opened_by IS DISTINCT FROM 'target' OR tonight() - since >= {grace}
            ) AS worst
            FROM _history.latest_drift WHERE change IN ('new', 'persisting') GROUP BY doc_id
        ) USING (doc_id)"""


def _nonconforming(counts: _Counts, limits: Limits) -> LimitResult:
    count, what = counts.nonconforming, "do not conform"
    if limits.severity:
        silent = 0 if limits.max_absent else counts.silent
        or_worse = "" if limits.severity == SEVERITIES[-1] else " or worse"
        count = counts.severe + silent
        what = f"have {limits.severity} drift{or_worse}{' or are silent' if silent else ''}"
    result = _at_most(limits.max_nonconforming, count, counts.documents, f"documents {what}")
    in_grace = f"; {counts.in_grace:,} more within the grace period" if counts.in_grace else ""
    return replace(result, text=result.text + in_grace)


def _at_least(least: int, counts: _Counts) -> LimitResult:
    seen = counts.documents - counts.silent
    besides = f" beside {counts.silent:,} silent" if counts.silent else ""
    by = f", {least - seen:,} too few" if seen < least else ""
    return LimitResult(
        "--min-documents", str(least), seen, seen >= least, f"{seen:,} documents{besides}{by}"
    )


def _absent(reader: DateReader, counts: _Counts, limit: Limit) -> LimitResult:
    """On the first date only the silent are absent, and a percentage is of its own documents."""
    for step in reader.steps[-2:-1]:
        reader.history.runs[step.run_date].require_whole()
    (row,) = reader.rows(
        f"""SELECT count(*) AS absent, count(*) FILTER (silent) AS silent,
            (SELECT previous_run_date FROM previous_runs WHERE run_date = tonight()) AS earlier,
            (SELECT count(doc_id) FROM {reader.chosen("_history.previous_documents")}
                WHERE run_date = tonight()) AS documents
        FROM {reader.chosen("absent_documents")} WHERE run_date = tonight()"""
    )
    of_them = f", {row['silent']:,} of them silent" if row["silent"] else ""
    what = f"documents of {row['earlier'] or reader.run_date} are absent{of_them}"
    whole = row["documents"] if row["earlier"] else counts.documents
    return _at_most(limit, row["absent"], whole, what)


def _at_most(limit: Limit, count: int, whole: int, what: str) -> LimitResult:
    excess = count - limit.of(whole)
    by = f", {excess:,} more than the {limit.of(whole):,} allowed" if excess > 0 else ""
    is_fine_grained = 0 < min(count, whole - count) < whole / 10_000
    share = percent(count, whole) if is_fine_grained or not whole else f"{count / whole:.2%}"
    found = f"{count:,} of {whole:,} {what} ({share}){by}"
    return LimitResult(limit.flag, limit.text, count, excess <= 0, found)
