"""The facts of one date that an owner reads first, in `summary` and on the page."""

from collections import Counter
from dataclasses import dataclass
from datetime import date

from pipeline.base.report_format import DAYS_OF_NOTICE
from pipeline.report.history import History, Row
from pipeline.report.night import Where, narrow_to_devices, narrow_to_drift

_MOST_FINDINGS = 1000


@dataclass(frozen=True)
class EndingWaiver:
    reason: str
    until: date
    leaves: int
    """The rows that are waived for this reason."""


@dataclass(frozen=True)
class Digest:
    run_date: date
    where: Where
    history_start: date
    """Anything older was pruned, is cut off by damage, or was never run."""
    damaged_date: date | None
    previous_run_date: date | None
    rules_changed: bool

    # These count devices.
    documents: int
    seen: int
    conforming: int
    """Of those that were seen."""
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
    """Records. Under `where`, only those that are known to be of the chosen devices."""
    waivers: list[EndingWaiver]
    all_findings: int
    findings: list[Row]
    warnings: list[str]

    @property
    def missed(self) -> int:
        return self.silent + self.rejected + self.absent


def digest_of(history: History, where: Where) -> Digest:
    """Narrows the history to its last date on the way."""
    narrow_to_devices(history, where)
    narrow_to_drift(history)
    presence = _counts(history, "presence", "devices")
    changes = _counts(history, "change", "changes")
    waived = _counts(history, "waiver", "leaves WHERE run_date = $date AND waiver IS NOT NULL")
    own_rejects = "rejects SEMI JOIN devices USING (doc_id)" if where else "rejects"
    (counts,) = history.rows(
        f"""SELECT previous_run_date, rules_changed, warnings,
            (SELECT count(*) FROM documents WHERE run_date = $date) AS documents,
            (SELECT count(*) FROM documents
                WHERE run_date = $date AND conforms AND presence IS DISTINCT FROM 'silent'
            ) AS conforming,
            (SELECT count(*) FROM drifted WHERE NOT seen) AS missed_with_drift,
            (SELECT count(*) FROM {own_rejects}) AS rejects,
            (SELECT count(*) FROM causes) AS all_findings
        FROM previous_runs JOIN manifests USING (run_date) WHERE run_date = $date"""
    )
    counts |= {name: presence[name] for name in ("untargeted", "silent", "rejected", "absent")}
    counts |= {name: changes[name] for name in ("new", "persisting", "fixed", "excused", "unknown")}
    return Digest(
        run_date=history.run_date,
        where=where,
        history_start=history.start,
        damaged_date=history.damaged_date,
        seen=presence["compared"] + presence["untargeted"],
        waived=waived.total(),
        waivers=[one for one in _ending(history, waived) if one.leaves or not where],
        findings=history.rows(f"FROM causes ORDER BY urgency LIMIT {_MOST_FINDINGS}"),
        **counts,
    )


def _counts(history: History, column: str, rows: str) -> Counter[str]:
    found = history.rows(f"SELECT {column} AS name, count(*) AS count FROM {rows} GROUP BY ALL")
    return Counter({row["name"]: row["count"] for row in found})


def _ending(history: History, waived: Counter[str]) -> list[EndingWaiver]:
    manifest = history.snapshot.runs[-1].manifest
    layers = manifest.rules.layers if manifest else []
    terms = sorted({(one.until, one.reason) for rules in layers for one in rules.waivers})
    return [
        EndingWaiver(reason, until, waived[reason])
        for until, reason in terms
        if 0 <= (until - history.run_date).days <= DAYS_OF_NOTICE
    ]
