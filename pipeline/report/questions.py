"""What `summary`, `show`, the page and the gate ask about one date: cut at damage, and masked."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from pipeline.base.errors import UsageError
from pipeline.base.report_format import DAYS_OF_NOTICE, DamagedDateError, Secrets
from pipeline.base.storage import Location
from pipeline.base.tables import DOCUMENTS, REJECTS
from pipeline.history.database import list_literal, literal
from pipeline.history.masking import masked
from pipeline.history.snapshot import Snapshot, read_report
from pipeline.history.step import Notes
from pipeline.report.connection import Reader, Warn

Result = TypeVar("Result")
Row = dict[str, Any]
Where = Mapping[str, Sequence[str]]
"""A device is chosen if each of these labels has one of its values."""

_MOST_FINDINGS = 1000
_VALUES_SHOWN = 10
_LEAF = (
    "path, status, target_type, target_value, observed_type, observed_value,"
    " delta, allowed, unit, expected, coalesce(severity, 'major') AS severity"
)


class DateReader(Reader):
    """The views over a snapshot's last date alone, and over the devices that `where` chooses."""

    def __init__(
        self, snapshot: Snapshot, where: Where, warn: Warn, damage: DamagedDateError | None = None
    ) -> None:
        """`damage` is why the history starts later than the report does, if it does."""
        self.run_date, self.manifest = snapshot.runs[-1].run_date, snapshot.runs[-1].require_whole()
        self.where, self.damage = where, damage
        self.damaged_date = damage.run_date if damage else None
        super().__init__(snapshot, warn)
        self.db.execute(f"CREATE MACRO tonight() AS DATE '{self.run_date}'")

    @cached_property
    def notes(self) -> Notes:
        return Notes.read(self.db, self.history.file(self.steps[-1], "notes"))

    def rows(self, query: str, **parameters: object) -> list[Row]:
        result = self.db.execute(query, parameters)
        names = [column[0] for column in result.description]
        return [dict(zip(names, row, strict=True)) for row in result.fetchall()]

    def chosen(self, rows: str) -> str:
        """Takes and returns something to select from, which has a `doc_id`."""
        return f"(FROM {rows} SEMI JOIN sightings USING (doc_id))" if self.where else rows

    def _tables(self) -> dict[str, str]:
        runs = self.snapshot.runs
        return {
            "documents": self._table("documents", DOCUMENTS.sql_types, runs[-2:]),
            "rejects": self._table("rejects", REJECTS.sql_types, runs[-1:]),
        }

    def _states(self) -> Mapping[str, str]:
        states = dict(super()._states())
        devices, drift = states["latest_devices"], states["latest_drift"]
        if self.snapshot.secrets.fields_open_in(self.manifest.secrets):
            terms = self.notes.exposure, self.snapshot.secrets
            devices, drift = masked(self.db, devices, *terms), masked(self.db, drift, *terms)
        if self.where:
            devices = self._choose(devices)
        for which in ("all", "latest"):
            states |= {f"{which}_devices": devices, f"{which}_drift": drift}
        return states

    def _choose(self, devices: str) -> str:
        known = f"FROM ({devices}) WHERE presence <> 'gone'"
        chosen = known + "".join(
            f" AND list_has_any({list_literal(values)}, map_extract(labels, {literal(name)}))"
            for name, values in self.where.items()
        )
        if self.db.execute(f"{chosen} LIMIT 1").fetchall():
            return chosen
        found = self.db.execute(
            f"""SELECT entry.key, list(DISTINCT entry.value ORDER BY entry.value)[:{_VALUES_SHOWN}]
            FROM (SELECT unnest(map_entries(labels)) AS entry {known}) GROUP BY 1 ORDER BY 1"""
        ).fetchall()
        labels = {name: ", ".join(values) for name, values in found}
        if labels.keys() >= self.where.keys():
            hint = "; ".join(f"{name} has values such as {labels[name]}" for name in self.where)
        else:
            hint = f"its labels are {', '.join(labels)}" if labels else "none has a label"
        raise UsageError(f"no device of {self.run_date} matches --where; {hint}")


def ask(
    report: Location,
    wanted: date | None,
    where: Where,
    question: Callable[[DateReader], Result],
    warn: Warn,
) -> Result:
    """Asks about one date; for None, the newest. The history is cut at a damaged older date."""

    def answer(snapshot: Snapshot, damage: DamagedDateError | None = None) -> Result:
        # Nothing can store a history that is cut, so that is not advised.
        reader = DateReader(snapshot, where, (lambda _: None) if damage else warn, damage)
        try:
            with reader.opened():
                result = question(reader)
        except DamagedDateError as error:
            if error.run_date >= reader.run_date or snapshot.is_outdated():
                raise
            return answer(snapshot.after(error.run_date), error)
        if damage:
            warn(f"the history is cut, as {damage}")
        return result

    return read_report(report, lambda snapshot: answer(snapshot.until(wanted)))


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


def digest_of(reader: DateReader) -> Digest:
    start = reader.notes.start
    (counts,) = reader.rows(
        f"""FROM (SELECT * EXCLUDE (run_date) FROM previous_runs WHERE run_date = tonight()),
        (SELECT count(*) AS rejects FROM {reader.chosen("rejects")}),
        (SELECT
            count(conforms) AS documents,
            count(*) FILTER (seen) AS seen,
            count(*) FILTER (seen AND conforms) AS conforming,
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
        waived=waived.total(),
        waivers=[
            EndingWaiver(reason, until, waived[reason])
            for until, reason in terms
            if 0 <= (until - reader.run_date).days <= DAYS_OF_NOTICE
            and (waived[reason] or not reader.where)
        ],
        all_findings=max((finding.pop("total") for finding in findings), default=0),
        findings=findings,
        warnings=reader.manifest.warnings,
        **counts,
    )


WAIVED_BY_REASON = """
SELECT waiver, count(*) AS leaves, count(DISTINCT doc_id) AS devices
FROM _history.latest_drift JOIN _history.latest_devices USING (doc_id)
WHERE seen AND waiver IS NOT NULL GROUP BY waiver"""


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
    exposure = msgspec.structs.replace(notes.exposure, hidden=Secrets())
    episodes = masked(reader.db, episodes, exposure, reader.snapshot.secrets)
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
