"""Packs the devices and their deviations into the page, for its script to search.

Each pack is JSON by columns, gzipped, in base64. Text goes in as it is, so that it can be searched
and copied, and the script spells out what cannot be seen. Where the rows do not fit, every problem
keeps its worst ones, and the page says how many there are in all.
"""

import base64
import gzip
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec

from pipeline.base.figures import excerpts, rounded, typed_sides
from pipeline.report.date_reader import DateReader

_MOST_ROWS = 400_000
_SAMPLE = 8000
_MOST_LABELS = 20

ENDING = "if(change = 'fixed' AND cause = 'target', 'retargeted', change)"
"""How a deviation ended. The page keeps a target that moved to meet the device apart from a fix."""

_ROWS = f"""
WITH drift AS (
    SELECT *, presence = 'compared' AS compared, _history.source_of(leaf, false) AS source
    FROM _history.latest_drift AS leaf JOIN _history.latest_devices USING (doc_id)
),
found AS (
    SELECT *, true AS is_open, CASE WHEN is_undecided THEN 'undecided'
        WHEN compared THEN change ELSE 'unseen' END AS state
    FROM drift WHERE deviates
    UNION ALL BY NAME
    SELECT * EXCLUDE (problem_id, since, opened_by), false AS is_open, 'waived' AS state
    FROM drift WHERE compared AND waiver IS NOT NULL
    UNION ALL BY NAME
    SELECT doc_id, path, problem_id, since, may_be_older, false AS is_open, {ENDING} AS state
    FROM drift WHERE compared AND change IN ('fixed', 'excused', 'unknown') AND deviates IS NOT TRUE
)
SELECT doc_id, is_open, problem_id, path, status, severity, unit, waiver, waiver_place, expected,
    if(is_open AND presence = 'gone', 'gone', state) AS state, since, may_be_older, opened_by,
    target_type, target_value, observed_type, observed_value, delta, allowed, size,
    if(is_undecided, NULL, source) AS source
FROM found
"""
_RANKED = f"""
SELECT *, count(*) OVER alike AS of_its_problem, row_number() OVER (
    alike ORDER BY _history.severity_rank(severity) DESC, size DESC, doc_id, path
) AS turn
FROM ({_ROWS})
WINDOW alike AS (PARTITION BY if(is_open, problem_id, state), state = 'gone')"""
_ORDER = "ORDER BY (state = 'gone' OR NOT is_open) AND turn > 200, turn, problem_id, state"
"""Each problem and each kind of ending has some rows, before the open drift takes what is left."""
_DEVICES = """(
SELECT doc_id, presence, if(presence = 'compared', NULL, last_seen::VARCHAR) AS last_seen, labels,
    deviations
FROM _history.latest_devices
)"""
_KIND = (
    "problem_id, of_its_problem, state, path, status, coalesce(severity, 'major'), unit, waiver,"
    " waiver_place, since::VARCHAR || if(may_be_older, ' or earlier', ''), opened_by, source"
)
"""What many rows share. `data.js` takes it in this order."""


class Packs(NamedTuple):
    rows: str
    devices: str
    """Empty if they do not fit. The rows then bring their own, and those that were not judged."""
    rows_packed: int
    rows_in_all: int


def packs_of(reader: DateReader, room: int) -> Packs:
    """`room` is the bytes that are left on the page."""
    # They are ranked once, into a table of this connection, as it takes several tries to fit them.
    reader.db.execute(
        f"""CREATE TEMP TABLE page_rows AS SELECT *, row_number() OVER ({_ORDER}) AS place
        FROM (FROM ({_RANKED}) {_ORDER} LIMIT {_MOST_ROWS})"""
    )
    totals = {
        name: dict(reader.db.sql(f"SELECT {name}, count(*) FROM ({rows}) GROUP BY 1").fetchall())
        for name, rows in {"state": _ROWS, "presence": _DEVICES}.items()
    }
    in_all, fleet = (sum(counts.values()) for counts in totals.values())
    devices = _packed(_devices(reader, _DEVICES)) if fleet <= _MOST_ROWS else ""
    devices = devices if len(devices) <= room / 2 else ""
    room -= len(devices)

    def pack(count: int) -> str:
        return _packed(_rows(reader, count, has_all_devices=bool(devices)) | {"totals": totals})

    # A sample tells how many rows may fit, and each try that is too large tells it better.
    rows = pack(count := _SAMPLE)
    if count < in_all and len(rows) < room:
        rows = pack(count := min(in_all, _MOST_ROWS, 3 * count * room // len(rows)))
    while len(rows) > room and count:
        rows = pack(count := int(0.95 * min(count, in_all + fleet) * room / len(rows)))
    return Packs(rows, devices, min(count, in_all), in_all)


def _devices(reader: DateReader, table: str) -> dict[str, Any]:
    """In the order of their ids."""
    keys = f"SELECT DISTINCT unnest(map_keys(labels)) AS name FROM {table} ORDER BY name"
    found = [row["name"] for row in reader.rows(keys)]
    names = found[:_MOST_LABELS]
    labels = ", map_extract(labels, ?)[1]" * len(names)
    rows = reader.db.execute(
        f"SELECT doc_id, presence, last_seen, deviations{labels} FROM {table} ORDER BY doc_id",
        names,
    ).fetchall()
    ids, presence, last_seen, deviations, *values = zip(*rows, strict=True) if rows else [()] * 4
    return {
        "id": ids,
        "presence": presence,
        "lastSeen": last_seen,
        "deviations": deviations,
        "labels": list(zip(names, map(_encoded, values), strict=True)),
        "labelsLeftOut": len(found) - len(names),
    }


def _encoded(values: Sequence[str | None]) -> dict[str, object]:
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return {
        "values": list(numbers),
        "ofDevice": list(map(numbers.__getitem__, values)),
    }


def _rows(reader: DateReader, count: int, *, has_all_devices: bool) -> dict[str, Any]:
    """Rows that are alike stand together, and each `step` leads to the next one's device."""
    some, devices = f"(FROM page_rows WHERE place <= {count})", _DEVICES
    if not has_all_devices:
        unjudged = f"""SELECT doc_id FROM {_DEVICES} WHERE presence <> 'compared'
            ORDER BY presence = 'gone', deviations DESC, doc_id LIMIT {count}"""
        wanted = f"SELECT doc_id FROM {some} UNION ({unjudged})"
        devices = f"(FROM {_DEVICES} SEMI JOIN ({wanted}) USING (doc_id))"
    found = reader.db.execute(
        f"""SELECT number, {_KIND}, status,
            expected, target_type, target_value, observed_type, observed_value, delta, allowed
        FROM {some}
        JOIN (SELECT doc_id, row_number() OVER (ORDER BY doc_id) - 1 AS number FROM {devices})
            USING (doc_id)
        ORDER BY problem_id, state, path, number"""
    ).fetchall()
    kinds: dict[tuple[Any, ...], int] = {}
    return {
        "step": [after - before for before, after in pairwise([0, *(row[0] for row in found)])],
        "kind": [kinds.setdefault(row[1:-8], len(kinds)) for row in found],
        "kinds": list(kinds),
        "details": list(zip(*(_details(*row[-8:]) for row in found), strict=True)),
        "devices": None if has_all_devices else _devices(reader, devices),
    }


def _details(
    status: str | None,
    expected: str | None,
    target_type: str | None,
    target: str | None,
    observed_type: str | None,
    observed: str | None,
    delta: float | None,
    allowed: float | None,
) -> tuple[object, ...]:
    """Returns what is wanted, what was observed, the delta and the allowance."""
    if status is None:
        return "", "", None, None
    target, observed = excerpts(target, observed)
    sides = (target_type, target), (observed_type, observed)
    return *typed_sides(*sides, excerpts(expected, None)[0]), *rounded(delta, allowed)


def _packed(columns: object) -> str:
    return base64.b64encode(gzip.compress(msgspec.json.encode(columns), 4, mtime=0)).decode()
