"""What an owner asks about one date: how the fleet stands, and how one device does."""

from collections import Counter
from dataclasses import dataclass
from datetime import date

from pipeline.base.errors import UsageError
from pipeline.base.figures import counted
from pipeline.base.report_format import DAYS_OF_NOTICE
from pipeline.history.database import literal
from pipeline.history.masking import masked
from pipeline.report.date_reader import DateReader, Row, Where

_MOST_FINDINGS = 1000
_LEAF = (
    "path, status, target_type, target_value, observed_type, observed_value,"
    " delta, allowed, unit, expected, coalesce(severity, 'major') AS severity"
)


@dataclass(frozen=True)
class EndingWaiver:
    reason: str
    until: date
    leaves: int
    """The rows that are waived for this reason."""


@dataclass(frozen=True)
class Digest:
    """The facts of one date that an owner reads first, in `summary` and on the page."""

    run_date: date
    where: Where
    history_start: date
    damaged_date: date | None
    previous_run_date: date | None
    rules_changed: bool

    # These count devices.
    documents: int
    seen: int
    conforming: int
    """Of those that were seen."""
    seen_conforming_share: float | None
    untargeted: int
    silent: int
    rejected: int
    absent: int
    missed_with_drift: int

    # These count leaves.
    new: int
    persisting: int
    fixed: int
    excused: int
    unknown: int
    waived: int

    rejects: int
    """Records. Under `where`, those that may be of the chosen devices."""
    waivers: list[EndingWaiver]
    all_findings: int
    findings: list[Row]
    warnings: list[str]

    @property
    def missed(self) -> int:
        return self.silent + self.rejected + self.absent


def digest_of(reader: DateReader) -> Digest:
    start = reader.notes.start
    (counts,) = reader.rows(
        f"""FROM (SELECT * EXCLUDE (run_date) FROM previous_runs WHERE run_date = tonight()),
        (SELECT count(*) AS rejects FROM rejects),
        (SELECT coalesce(sum(waived), 0)::BIGINT AS waived FROM {reader.chosen("documents")}
        WHERE run_date = tonight()),
        (SELECT
            count(conforms) AS documents,
            count(*) FILTER (seen) AS seen,
            count(*) FILTER (seen AND conforms) AS conforming,
            avg(conforms::INT) FILTER (seen) AS seen_conforming_share,
            count(*) FILTER (NOT seen AND deviations > 0) AS missed_with_drift,
            {_count_each("presence", "untargeted", "silent", "rejected", "absent")}
        FROM _history.latest_devices WHERE presence <> 'gone'),
        (SELECT {_count_each("change", "new", "persisting", "fixed", "excused", "unknown")}
        FROM {reader.chosen("_history.latest_drift")})"""
    )
    waived = Counter({row["waiver"]: row["leaves"] for row in reader.rows(WAIVED_BY_REASON)})
    findings = reader.rows(
        f"SELECT *, count(*) OVER () AS total FROM findings ORDER BY urgency LIMIT {_MOST_FINDINGS}"
    )
    layers = reader.manifest.rule_layers()
    terms = sorted({(waiver.until, waiver.reason) for rules in layers for waiver in rules.waivers})
    return Digest(
        run_date=reader.run_date,
        where=reader.where,
        history_start=start,
        damaged_date=reader.damaged_date,
        waivers=[
            EndingWaiver(reason, until, waived[reason])
            for until, reason in terms
            if 0 <= (until - reader.run_date).days <= DAYS_OF_NOTICE
            and (waived[reason] or not reader.where)
        ],
        all_findings=max((finding.pop("total") for finding in findings), default=0),
        findings=findings,
        warnings=_warnings(reader),
        **counts,
    )


def _warnings(reader: DateReader) -> list[str]:
    """A run's warnings may name any device, so `where` shows only that there are some."""
    if not ((warnings := reader.manifest.warnings) and reader.where):
        return warnings
    count = counted(len(warnings), "warning")
    return [f"the run gave {count} about the whole fleet, shown only without --where"]


WAIVED_BY_REASON = """
SELECT waiver, count(*) AS leaves, count(DISTINCT doc_id) AS devices
FROM _history.latest_drift JOIN _history.latest_devices USING (doc_id)
WHERE presence = 'compared' AND waiver IS NOT NULL GROUP BY waiver"""


def _count_each(column: str, *values: str) -> str:
    return ", ".join(f"count(*) FILTER ({column} = '{value}') AS \"{value}\"" for value in values)


@dataclass(frozen=True)
class Device:
    """One device, as it stood on a date."""

    doc_id: str
    run_date: date
    history_start: date
    damaged_date: date | None
    presence: str
    """On that date, as in `sightings`."""
    labels: dict[str, str]
    last_seen: date | None
    deviations: list[Row]
    """Those that it had when last seen, each `since` some date."""
    waived: list[Row]
    episodes: list[Row]
    """Those that have closed, the latest first."""
    rejects: list[Row]


def device_of(reader: DateReader, doc_id: str) -> Device:
    def rows(columns: str, source: str, condition: str = "true", order: str = "ALL") -> list[Row]:
        query = f"SELECT {columns} FROM {source} WHERE doc_id = $id AND {condition}"
        return reader.rows(f"{query} ORDER BY {order}", id=doc_id)

    notes, drift = reader.notes, "_history.latest_drift"
    presence = "if(presence = 'gone', 'absent', presence) AS presence"
    if not (found := rows(f"{presence}, labels, last_seen", "_history.latest_devices")):
        raise UsageError(f"no date from {notes.start} on has a device with the id {doc_id}")
    # Episodes may be from before any of the secrets, whatever this date hides.
    episodes = f"FROM episodes WHERE doc_id = {literal(doc_id)} AND closed IS NOT NULL"
    episodes = masked(reader.db, episodes, notes.exposure.in_clear(), reader.snapshot.secrets)
    return Device(
        doc_id=doc_id,
        run_date=reader.run_date,
        history_start=notes.start,
        damaged_date=reader.damaged_date,
        **found[0],
        deviations=rows(f"{_LEAF}, since, runs, may_be_older", drift, "deviates"),
        waived=rows(f"{_LEAF}, waiver", drift, "waiver IS NOT NULL"),
        episodes=rows("* EXCLUDE (doc_id)", f"({episodes})", order="closed DESC, path"),
        rejects=rows("source, record, reason, message", "rejects"),
    )
