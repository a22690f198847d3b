"""All that a report knows of one device."""

from dataclasses import dataclass
from datetime import date

from pipeline.base.errors import UsageError
from pipeline.report.history import History, Row

_LEAF = (
    "path, status, target_type, target_value, observed_type, observed_value,"
    " delta, allowed, unit, expected, coalesce(severity, 'major') AS severity"
)


@dataclass(frozen=True)
class Device:
    doc_id: str
    run_date: date
    """The report's latest."""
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
    """Of the latest date."""


def device_of(history: History, doc_id: str) -> Device:
    for table in ("documents", "rejects"):
        history.narrow(table, f"FROM {table} WHERE doc_id = $id", id=doc_id)
    history.use("runs", "previous_runs", "sightings")
    sightings = history.rows("FROM sightings ORDER BY run_date")
    if not sightings:
        raise UsageError(f"no date from {history.start} on has a device with the id {doc_id}")
    latest = sightings[-1]
    last_seen = latest["run_date"] if latest["seen"] else latest["last_seen"]
    # Values are most of a report's bytes, so they are read for one date alone.
    history.keep(
        "last_rows",
        f"SELECT {_LEAF}, deviates, waiver FROM leaves WHERE run_date = $day AND doc_id = $id",
        day=last_seen or date.min,
        id=doc_id,
    )
    history.narrow(
        "leaves",
        "SELECT run_date, doc_id, path, deviates FROM leaves WHERE deviates AND doc_id = $id",
        id=doc_id,
    )
    history.use("episodes")
    return Device(
        doc_id=doc_id,
        run_date=history.run_date,
        history_start=history.start,
        damaged_date=history.damaged_date,
        presence=latest["presence"] if latest["run_date"] == history.run_date else "absent",
        labels=latest["labels"],
        last_seen=last_seen,
        deviations=history.rows(
            f"""SELECT {_LEAF}, opened AS since, runs, may_be_older
            FROM last_rows JOIN episodes USING (path) WHERE deviates AND closed IS NULL
            ORDER BY path"""
        ),
        waived=history.rows(
            f"SELECT {_LEAF}, waiver FROM last_rows WHERE waiver IS NOT NULL ORDER BY path"
        ),
        episodes=history.rows(
            "SELECT * EXCLUDE (doc_id) FROM episodes WHERE closed IS NOT NULL"
            " ORDER BY closed DESC, path"
        ),
        rejects=history.rows(
            "SELECT source, record, reason, message FROM rejects WHERE run_date = $date"
            " ORDER BY ALL"
        ),
    )
