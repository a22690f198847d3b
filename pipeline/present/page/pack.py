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

from pipeline.base.figures import contrasted, rounded, spelled, typed
from pipeline.report.date_reader import DateReader
from pipeline.report.questions import Digest

_MOST_ROWS = 400_000
_SAMPLE = 8000
_MOST_LABELS = 20
_LONGEST_NAME = 400

_ROWS = """
WITH drift AS (
    SELECT *, presence = 'compared' AS compared
    FROM _history.latest_drift JOIN _history.latest_devices USING (doc_id)
    WHERE presence <> 'gone'
),
groups AS (SELECT path, status, observed_value, urgency FROM findings),
found AS (
    SELECT drift.*, true AS is_open, if(compared, change, 'unseen') AS state,
        if(compared, coalesce(shared.urgency, rest.urgency), 0) AS finding
    FROM drift
    LEFT JOIN groups AS shared USING (path, status, observed_value)
    LEFT JOIN (FROM groups WHERE observed_value IS NULL) AS rest USING (path, status)
    WHERE deviates
    UNION ALL BY NAME
    SELECT *, false AS is_open, 'waived' AS state, 0 AS finding
    FROM drift WHERE compared AND waiver IS NOT NULL
    UNION ALL BY NAME
    SELECT doc_id, path, false AS is_open, change AS state, 0 AS finding
    FROM drift WHERE compared AND change IN ('fixed', 'excused', 'unknown')
)
SELECT doc_id, is_open, finding, state, path, status, severity, unit, waiver, expected,
    target_type, target_value, observed_type, observed_value, delta, allowed,
    row_number() OVER (
        PARTITION BY is_open, finding
        ORDER BY abs(delta) / nullif(allowed, 0) DESC, abs(delta) DESC, doc_id
    ) AS turn
FROM found
"""
_DEVICES = """(
SELECT doc_id, presence, if(presence = 'compared', NULL, last_seen::VARCHAR) AS last_seen, labels,
    deviations
FROM _history.latest_devices WHERE presence <> 'gone'
)"""


class Packs(NamedTuple):
    rows: str
    devices: str
    """Empty if they do not fit. The rows then bring their own devices."""
    open_rows: int
    open_rows_packed: int
    rows_left_out: int


def packs_of(reader: DateReader, digest: Digest, room: int) -> Packs:
    """`room` is the bytes that are left on the page."""
    # They are ranked once, into a table of this connection, as it takes several tries to fit them.
    order = "ORDER BY NOT is_open, turn, finding"
    reader.db.execute(
        f"""CREATE TEMP TABLE page_rows AS SELECT *, row_number() OVER ({order}) AS place
        FROM (FROM ({_ROWS}) {order} LIMIT {_MOST_ROWS})"""
    )
    (counts,) = reader.rows(
        """SELECT count(*) FILTER (deviates AND change IS NOT NULL) AS open,
            count(change) + count(waiver) FILTER (presence = 'compared') AS rows
        FROM _history.latest_drift JOIN _history.latest_devices USING (doc_id)"""
    )
    fit = digest.seen + digest.missed <= _MOST_ROWS
    devices = _packed(_devices(reader, _DEVICES)) if fit else ""
    devices = devices if len(devices) <= room / 2 else ""
    room -= len(devices)

    # A sample tells how many rows may fit, and each try that is too large tells it better.
    count = min(counts["rows"], _SAMPLE)
    rows = _rows(reader, count, has_all_devices=bool(devices))
    if count < counts["rows"] and len(rows) < room:
        count = min(counts["rows"], _MOST_ROWS, 3 * count * room // len(rows))
        rows = _rows(reader, count, has_all_devices=bool(devices))
    while len(rows) > room and count:
        count = int(0.95 * count * room / len(rows))
        rows = _rows(reader, count, has_all_devices=bool(devices))
    return Packs(rows, devices, counts["open"], min(count, counts["open"]), counts["rows"] - count)


def _devices(reader: DateReader, table: str) -> dict[str, Any]:
    """In the order of their ids."""
    keys = f"SELECT DISTINCT unnest(map_keys(labels)) AS name FROM {table} ORDER BY name"
    names = [row["name"] for row in reader.rows(f"{keys} LIMIT {_MOST_LABELS}")]
    labels = ", map_extract(labels, ?)[1]" * len(names)
    rows = reader.db.execute(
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


def _rows(reader: DateReader, count: int, *, has_all_devices: bool) -> str:
    """Rows that are alike stand together, and each `step` leads to the next one's device."""
    some = f"(FROM page_rows WHERE place <= {count})"
    devices = _DEVICES if has_all_devices else f"(FROM {_DEVICES} SEMI JOIN {some} USING (doc_id))"
    found = reader.db.execute(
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
        "kinds": [[_name(x) if isinstance(x, str) else x for x in kind] for kind in kinds],
        "details": list(zip(*details, strict=True)),
        "devices": None if has_all_devices else _devices(reader, devices),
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
