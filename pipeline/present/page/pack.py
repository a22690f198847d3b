"""Packs the devices and their deviations into the page, for its script to search.

Each pack is JSON by columns, gzipped, in base64. Where the rows do not fit, every finding keeps
its worst ones, and the page says how many there are in all.
"""

import base64
import gzip
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from pipeline.present.figures import contrasted, rounded, spelled, typed
from pipeline.report.history import History

_MOST_ROWS = 400_000
_SAMPLE = 8000
_MOST_LABELS = 20
_LONGEST_NAME = 400

_ROWS = """
WITH open AS (
    SELECT leaves.*, if(change = 'unknown', 'unseen', change) AS state FROM changes
    JOIN devices USING (doc_id)
    JOIN leaves ON leaves.doc_id = changes.doc_id AND leaves.path = changes.path
        AND leaves.run_date = if(seen, $date, devices.last_seen)
    WHERE deviates
),
others AS (
    SELECT *, 'waived' AS state FROM leaves WHERE run_date = $date AND waiver IS NOT NULL
    UNION ALL BY NAME
    SELECT doc_id, path, change AS state FROM changes
    SEMI JOIN (FROM devices WHERE seen) USING (doc_id)
    WHERE change IN ('fixed', 'excused', 'unknown')
),
found AS (
    SELECT open.*, true AS is_open,
        if(state = 'unseen', 0, coalesce(shared.urgency, rest.urgency)) AS finding
    FROM open
    LEFT JOIN causes AS shared USING (path, status, observed_value)
    LEFT JOIN (FROM causes WHERE observed_value IS NULL) AS rest USING (path, status)
    UNION ALL BY NAME SELECT *, false AS is_open, 0 AS finding FROM others
)
SELECT *, row_number() OVER (
    PARTITION BY is_open, finding
    ORDER BY abs(delta) / nullif(allowed, 0) DESC, abs(delta) DESC, doc_id
) AS turn
FROM found
"""
_DEVICES = """
SELECT devices.doc_id, devices.presence, if(seen, NULL, last_seen::VARCHAR) AS last_seen,
    devices.labels, coalesce(deviations, 0) AS deviations
FROM devices LEFT JOIN documents
    ON documents.doc_id = devices.doc_id AND documents.run_date = if(seen, $date, last_seen)
"""


class Packs(NamedTuple):
    rows: str
    devices: str
    """Empty if they do not fit. The rows then bring their own devices."""
    open_rows: int
    open_rows_packed: int
    rows_left_out: int


def packs_of(history: History, room: int) -> Packs:
    """Takes a history that `digest_of` has narrowed, and the bytes that are left on the page."""
    place = "row_number() OVER (ORDER BY NOT is_open, turn, finding) AS place"
    history.keep("page_rows", f"SELECT *, {place} FROM ({_ROWS})")
    history.keep("page_devices", _DEVICES)
    (counts,) = history.rows(
        """SELECT count(*) AS rows, count(*) FILTER (is_open) AS open,
        (SELECT count(*) FROM page_devices) AS devices FROM page_rows"""
    )
    devices = _packed(_devices(history, "page_devices")) if counts["devices"] <= _MOST_ROWS else ""
    devices = devices if len(devices) <= room / 2 else ""
    room -= len(devices)

    # A sample tells how many rows may fit, and each try that is too large tells it better.
    count = min(counts["rows"], _SAMPLE)
    rows = _rows(history, count, has_all_devices=bool(devices))
    if count < counts["rows"] and len(rows) < room:
        count = min(counts["rows"], _MOST_ROWS, 3 * count * room // len(rows))
        rows = _rows(history, count, has_all_devices=bool(devices))
    while len(rows) > room and count:
        count = int(0.95 * count * room / len(rows))
        rows = _rows(history, count, has_all_devices=bool(devices))
    return Packs(rows, devices, counts["open"], min(count, counts["open"]), counts["rows"] - count)


def _devices(history: History, table: str) -> dict[str, Any]:
    """In the order of their ids."""
    keys = f"SELECT DISTINCT unnest(map_keys(labels)) AS name FROM {table} ORDER BY name"
    names = [row["name"] for row in history.rows(f"{keys} LIMIT {_MOST_LABELS}")]
    labels = ", map_extract(labels, ?)[1]" * len(names)
    rows = history.db.execute(
        f"SELECT doc_id, presence, last_seen, deviations{labels} FROM {table} ORDER BY doc_id",
        names,
    ).fetchall()
    ids, presence, last_seen, deviations, *values = zip(*rows, strict=True) if rows else [()] * 4
    return {
        "id": list(map(_name, ids)),
        "presence": presence,
        "lastSeen": last_seen,
        "deviations": deviations,
        "labels": dict(zip(map(_name, names), map(_encoded, values), strict=True)),
    }


def _encoded(values: Sequence[str | None]) -> dict[str, object]:
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return {
        "values": [value and _name(value) for value in numbers],
        "ofDevice": list(map(numbers.__getitem__, values)),
    }


def _rows(history: History, count: int, *, has_all_devices: bool) -> str:
    """Rows that are alike stand together, and each `step` leads to the next one's device."""
    some = f"(FROM page_rows WHERE place <= {count})"
    devices = (
        "page_devices"
        if has_all_devices
        else f"(FROM page_devices SEMI JOIN {some} USING (doc_id))"
    )
    found = history.db.execute(
        f"""SELECT number, finding, state, path, status, coalesce(severity, 'major'), unit, waiver,
            expected, target_type, target_value, observed_type, observed_value, delta, allowed
        FROM {some}
        JOIN (SELECT doc_id, row_number() OVER (ORDER BY doc_id) - 1 AS number FROM {devices})
            USING (doc_id)
        ORDER BY finding, state, path, number"""
    ).fetchall()
    kinds: dict[tuple[Any, ...], int] = {}
    details = [_details(*row[8:]) for row in found]
    columns = {
        "step": [after - before for before, after in pairwise([0, *(row[0] for row in found)])],
        "kind": [kinds.setdefault(row[1:8], len(kinds)) for row in found],
        "kinds": [[_name(one) if isinstance(one, str) else one for one in kind] for kind in kinds],
        "details": list(zip(*details, strict=True)),
        "devices": None if has_all_devices else _devices(history, devices),
    }
    return _packed(columns)


def _details(
    expected: str | None,
    target_type: str | None,
    target: str | None,
    observed_type: str | None,
    observed: str | None,
    delta: float | None,
    allowed: float | None,
) -> tuple[object, ...]:
    """Returns what is wanted, what was observed, the delta and the allowance."""
    if not (expected or target_type or observed_type):
        return "", "", None, None
    target, observed = contrasted(target, observed)
    wanted = spelled(expected) if expected else typed(target_type, target)
    return wanted, typed(observed_type, observed), *rounded(delta, allowed)


def _name(text: str) -> str:
    return spelled(text, _LONGEST_NAME)


def _packed(columns: object) -> str:
    return base64.b64encode(gzip.compress(msgspec.json.encode(columns), 4, mtime=0)).decode()
