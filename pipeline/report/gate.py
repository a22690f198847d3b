"""The gate: is a night's report good enough?"""

import math
import re
from dataclasses import dataclass
from datetime import date
from fractions import Fraction

from pipeline.base.errors import TransientError, UsageError
from pipeline.base.report_format import choose_date, read_manifest
from pipeline.base.storage import Location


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


@dataclass(frozen=True)
class Finding:
    passed: bool
    text: str


def check(report: Location, wanted: date | None, limits: Limits) -> tuple[date, list[Finding]]:
    """Holds one date to each limit. None is the newest."""
    run_date = choose_date(report, wanted)
    manifest = read_manifest(report, run_date)
    if manifest is None:
        raise TransientError(f"the run of {run_date} was removed from {report} just now")
    counts = manifest["counts"]
    documents = counts["documents"]
    findings = [
        _at_most(
            limits.max_nonconforming, counts["nonconforming"], documents, "documents do not conform"
        ),
        _at_most(limits.max_rejects, counts["rejects"], counts["records"], "records were rejected"),
    ]
    if limits.min_documents is not None:
        short = limits.min_documents - documents
        by = f", {short:,} too few" if short > 0 else ""
        findings.append(
            Finding(
                short <= 0, f"--min-documents {limits.min_documents}: {documents:,} documents{by}"
            )
        )
    if limits.max_absent is not None:
        findings.append(_absent(report, run_date, limits.max_absent))
    return run_date, findings


def _absent(report: Location, run_date: date, limit: Limit) -> Finding:
    from pipeline.report.views import connect

    with connect(report) as db:
        previous = db.execute(
            "SELECT run_date, documents FROM runs WHERE run_date < ? ORDER BY 1 DESC LIMIT 1",
            [run_date],
        ).fetchall()
        if not previous:
            return Finding(True, f"{limit.flag} {limit.text}: there is no earlier run")
        ((absent,),) = db.execute(
            "SELECT count(*) FROM absent_documents WHERE run_date = ?", [run_date]
        ).fetchall()
    previous_date, documents = previous[0]
    return _at_most(limit, absent, documents, f"documents of {previous_date} are absent")


def _at_most(limit: Limit, count: int, whole: int, what: str) -> Finding:
    excess = count - limit.of(whole)
    by = f", {excess:,} more than the {limit.of(whole):,} allowed" if excess > 0 else ""
    found = f"{count:,} of {whole:,} {what} ({count / whole:.2%})"
    return Finding(excess <= 0, f"{limit.flag} {limit.text}: {found}{by}")
