"""What the page shows beside the digest: the worst of each kind, and how many there are in all."""

from typing import Any, NamedTuple

from pipeline.report.digest import Digest
from pipeline.report.history import History, Row

_DATES_IN_THE_TREND = 90
_SEEN = "presence IS DISTINCT FROM 'silent'"

_SECTIONS = {
    "missed": (
        """SELECT doc_id, devices.presence, last_seen, coalesce(deviations, 0) AS deviations
        FROM devices LEFT JOIN drifted USING (doc_id) WHERE NOT devices.seen""",
        "deviations DESC, last_seen DESC, doc_id",
        10,
    ),
    "waivers": (
        """SELECT waiver, count(*) AS leaves, count(DISTINCT doc_id) AS devices FROM leaves
        WHERE run_date = $date AND waiver IS NOT NULL GROUP BY waiver""",
        "leaves DESC, waiver",
        10,
    ),
    "ended": (
        """SELECT path, change, count(*) AS devices FROM changes
        SEMI JOIN (FROM devices WHERE seen) USING (doc_id)
        WHERE change NOT IN ('new', 'persisting') GROUP BY ALL""",
        "devices DESC, path, change",
        10,
    ),
    # By how many standard deviations more of a value's devices fail than of the whole fleet's.
    "labels": (
        f"""WITH seen AS (FROM documents WHERE run_date = $date AND {_SEEN}),
        fleet AS (SELECT avg((NOT conforms)::INT) AS rate FROM seen)
        SELECT label, value, count(*) AS devices, count(*) FILTER (NOT conforms) AS failing,
            (failing - devices * rate) / nullif(sqrt(devices * rate * (1 - rate)), 0) AS excess
        FROM fleet, (
            SELECT conforms, unnest(map_keys(labels)) AS label, unnest(map_values(labels)) AS value
            FROM seen
        )
        GROUP BY label, value, rate HAVING excess >= 3.5 AND failing >= 5""",
        "excess DESC, label, value",
        10,
    ),
    "rejects": ("FROM rejects", "source, record", 20),
}


class Section(NamedTuple):
    rows: list[Row]
    total: int


def content_of(history: History, digest: Digest) -> dict[str, Any]:
    """Takes a history that `digest_of` has narrowed."""
    if digest.where:
        history.db.execute(
            "DELETE FROM some_rejects WHERE (doc_id IN (SELECT doc_id FROM devices)) IS NOT TRUE"
        )
    chosen = "SEMI JOIN devices USING (doc_id)" if digest.where else ""
    first = history.snapshot.last(_DATES_IN_THE_TREND).runs[0].run_date
    trend = history.rows(
        f"""SELECT *, conforming / seen AS conforming_share FROM (
            SELECT run_date, count(*) AS seen, count(*) FILTER (conforms) AS conforming
            FROM all_documents {chosen} WHERE run_date >= '{first}' AND {_SEEN} GROUP BY run_date
        ) JOIN previous_runs USING (run_date) ORDER BY run_date"""
    )
    (run,) = history.rows("SELECT run_id, rules_hash FROM manifests WHERE run_date = $date")
    sections = {name: _section(history, *section) for name, section in _SECTIONS.items()}
    return {**sections, "trend": trend, "run": run}


def _section(history: History, query: str, order: str, limit: int) -> Section:
    rows = history.rows(
        f"SELECT *, count(*) OVER () AS total FROM ({query}) ORDER BY {order} LIMIT {limit}"
    )
    return Section(rows, rows[0]["total"] if rows else 0)
