"""The gate: is a night's report good enough?"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from fractions import Fraction

from pipeline.history.snapshot import Snapshot, read_report
from pipeline.history.standing import Standing
from pipeline.query.connection import Warn
from pipeline.query.date_reader import DateReader, Where
from pipeline.report.tables import SEVERITIES, Severity
from pipeline.support.errors import UsageError
from pipeline.support.formatting import percent
from pipeline.support.storage import Location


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


_NOTHING_COMPARED = LimitResult("compared", "1", 0, False, "no device was judged")
"""No flag sets this limit, so it is listed only where it fails."""
_UNDER_ONLY_DEVIATIONS = (
    "under --only-deviations a moved target cannot always be seen, so some get no --grace"
)
_UNDER_PEERS = "under peers nothing is a rollout, so no device gets --grace"


@dataclass(frozen=True)
class Outcome:
    """How a date did against all the limits."""

    run_date: date
    standing: Standing
    results: list[LimitResult]

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results)


def check(
    report: Location, wanted: date | None, limits: Limits, where: Where, warn: Warn
) -> Outcome:
    """Holds one date to each limit. None is the newest.

    Only the history knows who is absent, so the gate fails rather than do without a part of it.
    """

    def hold(snapshot: Snapshot) -> Outcome:
        with DateReader(snapshot.until(wanted), where, warn).opened() as reader:
            if limits.severity == "critical":
                _require_critical_fields(reader)
            return Outcome(reader.run_date, reader.standing, list(_results(reader, limits, warn)))

    return read_report(report, hold)


def _require_critical_fields(reader: DateReader) -> None:
    if not any(rules.critical_fields for rules in reader.manifest.rule_layers()):
        raise UsageError(
            f"--severity critical would pass any drift, as the rules of {reader.run_date} have no"
            " critical_fields; list some and run that date again, or leave the flag out"
        )


def _results(reader: DateReader, limits: Limits, warn: Warn) -> Iterator[LimitResult]:
    standing = reader.standing
    known = standing.judged + (standing.not_judged or 0)
    yield _nonconforming(reader, limits, _grace(reader, limits.grace, warn))
    yield _rejects(reader, limits.max_rejects)
    if limits.min_documents is not None:
        yield _at_least(limits.min_documents, standing)
    if limits.max_absent is not None:
        yield _absent(reader, limits.max_absent, known)
    if limit := limits.max_untargeted:
        yield _at_most(limit, standing.untargeted, known, "devices had nothing to judge")
    if not standing.judged:
        yield _NOTHING_COMPARED


def _grace(reader: DateReader, days: int | None, warn: Warn) -> int | None:
    """Returns the days that hold. A majority that has moved may be a fault that has spread."""
    if days and reader.manifest.peers:
        warn(_UNDER_PEERS)
        return None
    if days and reader.may_miss_moved_targets(days):
        warn(_UNDER_ONLY_DEVIATIONS)
    return days


def _nonconforming(reader: DateReader, limits: Limits, grace: int | None) -> LimitResult:
    """Counts the drifting devices, and those not judged that have no limit of their own."""
    standing, severity = reader.standing, limits.severity
    drifting, in_grace = _drifting(reader, severity, grace)
    kinds = [] if limits.max_absent else ["silent", "absent"]
    kinds += [] if limits.max_untargeted else ["untargeted"]
    not_judged = sum(getattr(standing, kind) for kind in kinds)
    or_worse = "" if severity == SEVERITIES[-1] else " or worse"
    parts = [f"{drifting:,} " + (f"with {severity} drift{or_worse}" if severity else "drifting")]
    if not_judged:
        parts.append(f"{not_judged:,} not judged ({standing.reasons(*kinds)})")
    count, whole = drifting + not_judged, standing.judged + not_judged
    result = _at_most(limits.max_nonconforming, count, whole, "devices do not conform")
    detail = f": {' and '.join(parts)}" if count else ""
    detail += f"; {in_grace:,} more within the grace period" if in_grace else ""
    return replace(result, text=result.text + detail)


def _drifting(reader: DateReader, severity: Severity | None, grace: int | None) -> tuple[int, int]:
    """Returns how many drifting devices count, and how many have grace for all their drift."""
    if not (severity or grace):
        return reader.standing.drifting, 0
    (row,) = reader.rows(
        """SELECT
            count(*) FILTER (worst >= severity_rank($severity)) AS counted,
            count(*) FILTER (worst IS NULL) AS in_grace
        FROM (
            SELECT max(severity_rank(severity)) FILTER (
                opened_by IS DISTINCT FROM 'target' OR tonight() - since >= $grace
            ) AS worst
            FROM (FROM _history.latest_drift WHERE change <> 'unknown' OR last_deviated IS NOT NULL)
            SEMI JOIN (FROM _history.latest_devices WHERE presence = 'compared') USING (doc_id)
            WHERE deviates GROUP BY doc_id
        )""",
        severity=severity or SEVERITIES[0],
        grace=grace or 0,
    )
    return row["counted"], row["in_grace"]


def _rejects(reader: DateReader, limit: Limit) -> LimitResult:
    ((rejects,),) = reader.db.execute("SELECT count(*) FROM rejects").fetchall()
    # A device may have several records, and which are whose is not kept. So each gets its share.
    fleet = reader.manifest.counts
    good_records = (fleet.records - fleet.rejects) * reader.standing.documents // fleet.documents
    return _at_most(limit, rejects, good_records + rejects, "records were rejected")


def _at_least(least: int, standing: Standing) -> LimitResult:
    seen = standing.seen
    besides = f" beside {standing.silent:,} silent" if standing.silent else ""
    by = f", {least - seen:,} too few" if seen < least else ""
    return LimitResult(
        "--min-documents", str(least), seen, seen >= least, f"{seen:,} documents{besides}{by}"
    )


def _absent(reader: DateReader, limit: Limit, known: int) -> LimitResult:
    """Two more kinds of device that used to report count here.

    One is rejected: where each sends many records, all could be stale within `--max-rejects 1%`.
    The other was in the previous run, but so long ago that `sightings` has let it go.
    """
    (more,) = reader.rows(
        """SELECT
            count(*) FILTER (presence = 'rejected') AS rejected,
            count(*) FILTER (
                presence = 'gone' AND last_reported = $previous_run_date AND NOT $has_inventory
            ) AS gone
        FROM _history.latest_devices
        WHERE last_reported IS NOT NULL""",
        previous_run_date=reader.totals["previous_run_date"],
        has_inventory=reader.manifest.inventory is not None,
    )
    missed, gone = replace(reader.standing, rejected=more["rejected"]), more["gone"]
    count = missed.silent + missed.absent + missed.rejected + gone
    result = _at_most(limit, count, known + gone, "devices were missed")
    parts = [missed.reasons("silent", "absent", "rejected"), gone and f"{gone:,} long absent"]
    detail = f": {', '.join(filter(None, parts))}" if count else ""
    return replace(result, text=result.text + detail)


def _at_most(limit: Limit, count: int, whole: int, what: str) -> LimitResult:
    excess = count - limit.of(whole)
    by = f", {excess:,} more than the {limit.of(whole):,} allowed" if excess > 0 else ""
    is_fine_grained = 0 < min(count, whole - count) < whole / 10_000
    share = percent(count, whole) if is_fine_grained or not whole else f"{count / whole:.2%}"
    found = f"{count:,} of {whole:,} {what} ({share}){by}"
    return LimitResult(limit.flag, limit.text, count, excess <= 0, found)
