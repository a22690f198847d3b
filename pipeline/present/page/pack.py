"""Packs the devices and their deviations into the page, for its script to search.

Each pack is JSON by columns, gzipped, in base64. Text goes in as it is, so that it can be searched
and copied, and the script spells out what cannot be seen. Where the rows do not fit, every problem
keeps its worst ones, and the page says how many there are in all.
"""

import base64
import gzip
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from pipeline.base.figures import excerpts, rounded, typed_sides
from pipeline.history.titles import source_of
from pipeline.report.date_reader import DateReader

_MOST_ROWS = 400_000
_LIKELY_TO_FIT = 150_000
"""Up to so many rows are first tried whole, which spares ranking them."""
_SAMPLE = 6000
_MOST_LABELS = 20

ENDING = "if(change = 'fixed' AND cause = 'target', 'retargeted', change)"
"""How a deviation ended. The page keeps a target that moved to meet the device apart from a fix."""

_ROWS = f"""
WITH drift AS NOT MATERIALIZED (
    SELECT *, presence = 'compared' AS compared
    FROM _history.latest_drift JOIN _history.latest_devices USING (doc_id)
),
found AS (
    SELECT *, true AS is_open, if(change <> 'unknown', change, 'unseen') AS state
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
    target_source, peers, agreeing, last_agreed,
    concat(if(is_open, problem_id, state), if(is_open AND presence = 'gone', ' gone', '')) AS lot
FROM found
"""
"""A `lot` is the open rows of one problem, or all those that ended in one way."""
_IS_SPARE = "(state = 'gone' OR NOT is_open)"
_SPARE_ROWS = 200
_ORDER = f"ORDER BY {_IS_SPARE} AND turn > {_SPARE_ROWS}, turn, problem_id, state"
"""Each problem and each kind of ending has some rows, before the open drift takes what is left."""
_WORST_ROWS = f"""
WITH quotas AS (SELECT unnest($lots) AS lot, unnest($quotas) AS quota),
lots AS (
    SELECT lot, min(
        {{rank: -severity_rank(severity), size: -coalesce(size, 0), doc_id: doc_id, path: path}},
        quota
    ) AS worst
    FROM ({_ROWS}) JOIN quotas USING (lot) GROUP BY lot
),
chosen AS (
    SELECT lot, leaf.doc_id, leaf.path, turn
    FROM (SELECT lot, unnest(worst) AS leaf, generate_subscripts(worst, 1) AS turn FROM lots)
)
SELECT *, row_number() OVER ({_ORDER}) AS place
FROM ({_ROWS}) JOIN chosen USING (doc_id, path, lot)"""
_DEVICES = """(
SELECT doc_id, presence, if(presence = 'compared', NULL, last_seen::VARCHAR) AS last_seen, labels,
    deviations
FROM _history.latest_devices
)"""
_SOURCE = """if(agreeing IS NULL AND last_agreed IS NULL, {target_source: target_source}, {
    target_source: target_source, peers: peers, agreeing: agreeing, last_agreed: last_agreed,
    target_type: target_type, target_value: left(target_value, 100), observed_type: observed_type,
    allowed: allowed > 0
})"""
"""What `source_of` needs, and no more, so that rows with one source stay of one kind."""
_KIND = (
    "problem_id, state, path, status, coalesce(severity, 'major'), unit, waiver, waiver_place,"
    f" since::VARCHAR || if(may_be_older, ' or earlier', ''), opened_by, {_SOURCE}"
)
"""What many rows share. `data.js` takes it in this order, after the size of their lot."""
_DETAILS = (
    "expected, target_type, target_value, observed_type, observed_value,"
    " if(isfinite(delta), delta, NULL), if(isfinite(allowed), allowed, NULL)"
)
_NO_DETAILS = ("", "", None, None)
"""Those of a deviation that has ended."""


class Packs(NamedTuple):
    rows: str
    devices: str
    """Empty if they do not fit. The rows then bring their own, and those that were not judged."""
    rows_packed: int
    rows_in_all: int


def packs_of(reader: DateReader, room: int) -> Packs:
    """`room` is the bytes that are left on the page."""
    states, lots, spare = Counter[str](), Counter[str](), Counter[str]()
    for state, lot, is_spare, count in _counts(reader, _ROWS, f"state, lot, {_IS_SPARE}"):
        states[state] += count
        lots[lot] += count
        spare[lot] += count * is_spare
    totals = {"state": states, "presence": dict(_counts(reader, _DEVICES, "presence"))}
    in_all, fleet = (sum(counts.values()) for counts in totals.values())
    devices = _packed(_devices(reader, _DEVICES)) if fleet <= _MOST_ROWS else ""
    devices = devices if len(devices) <= room / 2 else ""
    room -= len(devices)

    def pack(some: str, count: int) -> str:
        listed = _DEVICES if devices else _devices_of(some, count)
        own_devices = None if devices else _devices(reader, listed)
        columns = _rows(reader, some, listed, lots)
        return _packed(columns | {"devices": own_devices, "totals": totals})

    if in_all <= _LIKELY_TO_FIT and len(rows := pack(f"({_ROWS})", _MOST_ROWS)) <= room:
        return Packs(rows, devices, in_all, in_all)

    # The worst are found once, into a table of this connection, as it takes tries to fit them.
    of_problems, most = lots - spare, min(in_all, _MOST_ROWS)
    turns = _turns(of_problems.values(), _MOST_ROWS)
    spare_turns = max(_turns(spare.values(), _MOST_ROWS - of_problems.total()), _SPARE_ROWS)
    quotas = [min(size, spare_turns if spare[lot] else turns) for lot, size in lots.items()]
    reader.db.execute(
        f"CREATE TEMP TABLE page_rows AS {_WORST_ROWS}", {"lots": list(lots), "quotas": quotas}
    )

    def worst(count: int) -> str:
        return pack(f"(FROM page_rows WHERE place <= {count})", count)

    # Two tries that fit tell what one more row takes. One that is too large is scaled down.
    tries = [(count, len(rows := worst(count))) for count in (_SAMPLE, 4 * _SAMPLE)]
    while len(tries) < 4 and (count := tries[-1][0]) < most and len(rows) < 0.9 * room:
        (fewer, smaller), _ = tries[-2:]
        more = 0.97 * (room - len(rows)) * (count - fewer) / max(len(rows) - smaller, 1)
        rows = worst(count := min(most, count + int(more) + 1))
        tries.append((count, len(rows)))
    count = tries[-1][0]
    while len(rows) > room and count:
        rows = worst(count := int(0.95 * min(count, in_all + fleet) * room / len(rows)))
    return Packs(rows, devices, min(count, in_all), in_all)


def _turns(sizes: Collection[int], rows: int) -> int:
    """Returns how many rows each lot has to give, at most, for so many in all.

    >>> _turns([2, 50, 900], rows=100)
    49
    """
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) >= rows:
            return max(math.ceil(rows / (len(sizes) - done)), 1)
        rows -= size
    return max(sizes, default=1)


def _counts(reader: DateReader, rows: str, columns: str) -> list[Any]:
    return reader.db.sql(f"SELECT {columns}, count(*) FROM ({rows}) GROUP BY ALL").fetchall()


def _devices_of(rows: str, most_unjudged: int) -> str:
    """Where not all devices fit: those of some rows, and some that were not judged."""
    unjudged = f"""SELECT doc_id FROM {_DEVICES} WHERE presence <> 'compared'
        ORDER BY presence = 'gone', deviations DESC, doc_id LIMIT {most_unjudged}"""
    wanted = f"SELECT doc_id FROM {rows} UNION ({unjudged})"
    return f"(FROM {_DEVICES} SEMI JOIN ({wanted}) USING (doc_id))"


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


def _rows(reader: DateReader, rows: str, devices: str, lots: Mapping[str, int]) -> dict[str, Any]:
    """Rows that are alike stand together, and each `step` leads to the next one's device."""
    # So many values reach Python faster as JSON than as rows.
    found = reader.db.execute(
        f"""SELECT lot, {_KIND}, to_json(list((number, if(status IS NULL, NULL, ({_DETAILS})))))
        FROM {rows}
        JOIN (SELECT doc_id, row_number() OVER (ORDER BY doc_id) - 1 AS number FROM {devices})
            USING (doc_id)
        GROUP BY ALL ORDER BY lot, {_KIND}"""
    ).fetchall()
    kinds: list[list[object]] = []
    kind_of_row: list[int] = []
    details: list[tuple[object, ...]] = []
    numbers, details_of = [0], cache(_details)
    for lot, *kind, leaf, text in found:
        members = sorted(msgspec.json.decode(text), key=itemgetter(0))
        kind_of_row += [len(kinds)] * len(members)
        kinds.append([lots[lot], *kind, source_of(leaf, reader.run_date)])
        numbers += map(itemgetter(0), members)
        details += (details_of(*values) if values else _NO_DETAILS for _, values in members)
    return {
        "step": [after - before for before, after in pairwise(numbers)],
        "kind": kind_of_row,
        "kinds": kinds,
        "details": list(zip(*details, strict=True)),
    }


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
    target, observed = excerpts(target, observed)
    sides = (target_type, target), (observed_type, observed)
    return *typed_sides(*sides, excerpts(expected, None)[0]), *rounded(delta, allowed)


def _packed(columns: object) -> str:
    return base64.b64encode(gzip.compress(msgspec.json.encode(columns), 4, mtime=0)).decode()
