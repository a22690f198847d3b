"""The gate, `twindiff check`: tests the counts of one date against limits."""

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
from pipeline.support.formatting import format_percent
from pipeline.support.storage import Location


@dataclass(frozen=True)
class Limit:
    """The value of one flag: a count such as `10`, or a percentage such as `0.5%`."""

    flag: str
    text: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9]+|[0-9]*\.?[0-9]+ ?%", self.text):
            raise UsageError(f"{self.flag} takes a count such as 10, or a percentage such as 0.5%")

    def max_count(self, whole: int) -> int:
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
    """The lowest severity that counts for `max_nonconforming`."""
    max_untargeted: Limit | None = None
    grace: int | None = None
    """The number of days for which a deviation does not count if a moved target opened it."""


@dataclass(frozen=True)
class LimitResult:
    """How a date did against one limit."""

    flag: str
    limit: str
    count: int
    passed: bool
    text: str


@dataclass(frozen=True)
class GateResult:
    """How a date did against all the limits."""

    run_date: date
    standing: Standing
    results: list[LimitResult]

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results)


def check_limits(
    report: Location, wanted: date | None, limits: Limits, where: Where, warn: Warn
) -> GateResult:
    """Tests the `wanted` date, or the newest for None, against each limit.

    Only the history knows which devices are absent, so a damaged history is an error here.
    """

    def check_snapshot(snapshot: Snapshot) -> GateResult:
        with DateReader(snapshot.until(wanted), where, warn).open() as reader:
            if limits.severity == "critical":
                _require_critical_fields(reader)
            results = list(_check_each_limit(reader, limits, warn))
            return GateResult(reader.run_date, reader.standing, results)

    return read_report(report, check_snapshot)


def _require_critical_fields(reader: DateReader) -> None:
    if not any(rules.critical_fields for rules in reader.manifest.rules_and_overrides()):
        raise UsageError(
            f"--severity critical would pass any drift, as the rules of {reader.run_date} have no"
            " critical_fields; list some and run that date again, or leave the flag out"
        )


def _check_each_limit(reader: DateReader, limits: Limits, warn: Warn) -> Iterator[LimitResult]:
    standing = reader.standing
    known = standing.judged + (standing.not_judged or 0)
    yield _check_nonconforming(reader, limits, _grace_days(reader, limits.grace, warn))
    yield _check_rejects(reader, limits.max_rejects)
    if limits.min_documents is not None:
        yield _check_min_documents(limits.min_documents, standing)
    if limits.max_absent is not None:
        yield _check_absent(reader, limits.max_absent, known)
    if limit := limits.max_untargeted:
        yield _check_max(limit, standing.untargeted, known, "devices had nothing to judge")
    if not standing.judged:
        # No flag sets this limit, so it is listed only when it fails.
        yield LimitResult("compared", "1", 0, False, "no device was judged")


def _grace_days(reader: DateReader, days: int | None, warn: Warn) -> int | None:
    """Returns the grace period. Peers get none: a majority that moved may be a spreading fault."""
    if days and reader.manifest.peers:
        warn("under peers nothing is a rollout, so no device gets --grace")
        return None
    if days and reader.may_miss_moved_targets(days):
        warn("under --only-deviations a moved target cannot always be seen, so some get no --grace")
    return days


def _check_nonconforming(reader: DateReader, limits: Limits, grace: int | None) -> LimitResult:
    """Counts the drifting devices, plus the devices not judged that no other limit covers."""
    standing, severity = reader.standing, limits.severity
    drifting, in_grace = _count_drifting(reader, severity, grace)
    presences = [] if limits.max_absent else ["silent", "absent"]
    presences += [] if limits.max_untargeted else ["untargeted"]
    not_judged = sum(getattr(standing, presence) for presence in presences)
    or_worse = "" if severity == SEVERITIES[-1] else " or worse"
    parts = [f"{drifting:,} " + (f"with {severity} drift{or_worse}" if severity else "drifting")]
    if not_judged:
        parts.append(f"{not_judged:,} not judged ({standing.reasons(*presences)})")
    count, whole = drifting + not_judged, standing.judged + not_judged
    result = _check_max(limits.max_nonconforming, count, whole, "devices do not conform")
    detail = f": {' and '.join(parts)}" if count else ""
    detail += f"; {in_grace:,} more within the grace period" if in_grace else ""
    return replace(result, text=result.text + detail)


def _count_drifting(
    reader: DateReader, severity: Severity | None, grace: int | None
) -> tuple[int, int]:
    """Returns how many drifting devices count, and how many have grace for all their drift."""
    if not (severity or grace):
        return reader.standing.drifting, 0
    (row,) = reader.fetch_rows(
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


def _check_rejects(reader: DateReader, limit: Limit) -> LimitResult:
    ((rejects,),) = reader.db.execute("SELECT count(*) FROM rejects").fetchall()
    # The report does not say how many records each device sent, so assume that all sent as many.
    fleet = reader.manifest.counts
    good_records = (fleet.records - fleet.rejects) * reader.standing.documents // fleet.documents
    return _check_max(limit, rejects, good_records + rejects, "records were rejected")


def _check_min_documents(minimum: int, standing: Standing) -> LimitResult:
    seen = standing.seen
    silent = f" beside {standing.silent:,} silent" if standing.silent else ""
    shortfall = f", {minimum - seen:,} too few" if seen < minimum else ""
    text = f"{seen:,} documents{silent}{shortfall}"
    return LimitResult("--min-documents", str(minimum), seen, seen >= minimum, text)


def _check_absent(reader: DateReader, limit: Limit, known: int) -> LimitResult:
    """Counts the silent and absent devices, and two more kinds that used to report.

    Rejected: where each device sends many records, all could be stale within `--max-rejects 1%`.
    Gone: it was in the previous run, but so long ago that `sightings` has dropped it.
    """
    (more,) = reader.fetch_rows(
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
    result = _check_max(limit, count, known + gone, "devices were missed")
    parts = [missed.reasons("silent", "absent", "rejected"), gone and f"{gone:,} long absent"]
    detail = f": {', '.join(filter(None, parts))}" if count else ""
    return replace(result, text=result.text + detail)


def _check_max(limit: Limit, count: int, whole: int, what: str) -> LimitResult:
    excess = count - limit.max_count(whole)
    over = f", {excess:,} more than the {limit.max_count(whole):,} allowed" if excess > 0 else ""
    needs_more_digits = 0 < min(count, whole - count) < whole / 10_000  # Nearly 0% or 100%.
    share = (
        format_percent(count, whole) if needs_more_digits or not whole else f"{count / whole:.2%}"
    )
    text = f"{count:,} of {whole:,} {what} ({share}){over}"
    return LimitResult(limit.flag, limit.text, count, excess <= 0, text)
