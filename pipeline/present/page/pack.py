"""Packs the devices and their deviations into the page, for its script to search.

Each pack is JSON by columns, gzipped, in base64. Text goes in as it is, so that it can be searched
and copied, and the script spells out what cannot be seen. Where the rows do not fit, each path of
each problem keeps its worst ones, and the page is told how many there are in all.
"""

import base64
import gzip
import math
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import msgspec

from pipeline.history.titles import source_of
from pipeline.present.sentences import sentence_of
from pipeline.query.date_reader import DateReader
from pipeline.query.questions import closed_problems
from pipeline.support.formatting import excerpts, rounded, typed_sides

_MOST_ROWS = 400_000
_LIKELY_TO_FIT = 150_000
"""Up to so many rows are first tried whole, which spares ranking them."""
_SAMPLE = 6000
_MOST_LABELS = 20
_MOST_GROUPS = 50_000
_MOST_CLOSED, _MOST_IDS = 2000, 2000

Item = TypeVar("Item")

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
    SELECT doc_id, path, problem_id, since, may_be_older, false AS is_open, {ENDING} AS state,
        'major' AS severity  -- The page marks the other severities, and only on what is open.
    FROM drift WHERE compared AND change IN ('fixed', 'excused', 'unknown') AND deviates IS NOT TRUE
)
SELECT doc_id, is_open, problem_id, path, status, severity, unit,
    waiver, waiver_place, expected,
    if(is_open AND presence = 'gone', 'gone', state) AS state, since, may_be_older, opened_by,
    target_type, target_value, observed_type, observed_value, delta, allowed, size,
    target_source, peers, agreeing, last_agreed
FROM found
"""
_GROUP = "problem_id, state, path, status, severity, waiver_place"
"""Rows are counted by all that a filter can ask of them. `data.js` takes it in this order."""
_GROUPS = f"""
CREATE TEMP TABLE page_groups AS
SELECT *, row_number() OVER (PARTITION BY problem_id ORDER BY size DESC, path, state, status) AS nth
FROM (
    SELECT hash({_GROUP}) AS row_group, {_GROUP}, count(*) AS size,
        state = 'gone' OR NOT is_open AS is_spare
    FROM ({_ROWS}) GROUP BY ALL
)"""
_SPARE_ROWS = 100
_ORDER = f"ORDER BY is_spare AND turn > {_SPARE_ROWS}, turn, is_spare, nth, problem_id"
"""The groups take turns. Those of ended drift give only some rows, while open drift has more."""
_WORST_ROWS = f"""
CREATE TEMP TABLE page_rows AS
WITH grouped AS NOT MATERIALIZED (SELECT *, hash({_GROUP}) AS row_group FROM ({_ROWS})),
worst AS (
    SELECT row_group, is_spare, nth,
        min({{size: -coalesce(size, 0), doc_id: doc_id}}, quota) AS rows
    FROM grouped JOIN (
        SELECT row_group, is_spare, nth, least(size, if(is_spare, $spare_turns, $turns)) AS quota
        FROM page_groups
    ) USING (row_group)
    GROUP BY ALL
),
chosen AS (
    SELECT * EXCLUDE (rows), unnest(rows).doc_id AS doc_id, generate_subscripts(rows, 1) AS turn
    FROM worst
)
SELECT *, row_number() OVER ({_ORDER}) AS place
FROM grouped JOIN chosen USING (doc_id, row_group)"""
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
    f"{_GROUP}, unit, waiver, size IS NOT NULL,"
    f" since::VARCHAR || if(may_be_older, ' or earlier', ''), opened_by, {_SOURCE}"
)
"""What many rows share. `data.js` takes it in this order."""
_DETAILS = (
    "expected, target_type, target_value, observed_type, observed_value,"
    " if(isfinite(delta), delta, NULL), if(isfinite(allowed), allowed, NULL),"
    " if(allowed IS NULL, round(size, 2), NULL)"
)
_NO_DETAILS = ("", "", None, None, None)
"""Those of a deviation that has ended."""


class Packs(NamedTuple):
    rows: str = ""
    devices: str = ""
    """Empty if they do not fit. The rows then bring their own, and those that were not judged."""
    closed: str = ""
    """The problems that have closed lately, which a ticket may still name."""
    totals: str = ""
    """The size of each group of rows. Empty if all the rows fit."""
    rows_packed: int = 0
    rows_in_all: int = 0


def packs_of(reader: DateReader, room: int) -> Packs:
    """`room` is the bytes that are left on the page."""
    closed = _closed(reader, room // 10)
    reader.db.execute(_GROUPS)
    sizes = _counts(reader, "FROM page_groups", "size, is_spare")
    presences = dict(_counts(reader, _DEVICES, "presence"))
    in_all, fleet = sum(size * groups for size, _, groups in sizes), sum(presences.values())
    devices = _packed(_devices(reader, _DEVICES)) if fleet <= _MOST_ROWS else ""
    devices = devices if len(devices) <= room / 2 else ""
    room -= len(closed) + len(devices)
    details_of = cache(_details)

    def pack(some: str, count: int) -> str:
        listed = _DEVICES if devices else _devices_of(some, count)
        own_devices = None if devices else _devices(reader, listed)
        return _packed(
            _rows(reader, some, listed, details_of)
            | {"devices": own_devices, "presences": presences}
        )

    if in_all <= _LIKELY_TO_FIT and len(rows := pack(f"({_ROWS})", _MOST_ROWS)) <= room:
        return Packs(rows, devices, closed)

    # The worst are found once, into a table of this connection, as it takes tries to fit them.
    open_sizes, spare_sizes = (
        [size for size, is_spare, groups in sizes if is_spare == which for _ in range(groups)]
        for which in (False, True)
    )
    spare_turns = max(_turns(spare_sizes, _MOST_ROWS - sum(open_sizes)), _SPARE_ROWS)
    turns = {"turns": _turns(open_sizes, _MOST_ROWS), "spare_turns": spare_turns}
    reader.db.execute(_WORST_ROWS, turns)
    largest = (
        f"SELECT {_GROUP}, size FROM page_groups ORDER BY size DESC, {_GROUP} LIMIT {_MOST_GROUPS}"
    )
    groups = reader.db.execute(largest).fetchall()
    totals = _within(room // 4, groups, lambda some: {"groups": some, "rows": in_all})
    room, most = room - len(totals), min(in_all, _MOST_ROWS)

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
    return Packs(rows, devices, closed, totals if count < in_all else "", count, in_all)


def _within(room: int, items: list[Item], content: Callable[[list[Item]], object]) -> str:
    """Packs as many of the first items as fit."""
    while len(packed := _packed(content(items))) > room and items:
        items = items[: int(0.9 * len(items) * room / len(packed))]
    return packed


def _closed(reader: DateReader, room: int) -> str:
    """Where they do not fit, each first gives up some of its devices."""
    problems = [
        problem | {"title_parts": list(map(str, sentence_of(problem)))}
        for problem in closed_problems(reader, _MOST_CLOSED, _MOST_IDS)
    ]
    for most in (_MOST_IDS, _MOST_IDS // 10, _MOST_IDS // 100):
        problems = [problem | {"ids": problem["ids"][:most]} for problem in problems]
        if len(packed := _packed(problems)) <= room:
            return packed
    return _within(room, problems, list)


def _turns(sizes: Collection[int], rows: int) -> int:
    """Returns how many rows each group has to give, at most, for so many in all.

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


def _rows(
    reader: DateReader, rows: str, devices: str, details_of: Callable[..., tuple[object, ...]]
) -> dict[str, Any]:
    """Rows that are alike stand together, and each `step` leads to the next one's device."""
    # So many values reach Python faster as JSON than as rows.
    found = reader.db.execute(
        f"""SELECT {_KIND}, to_json(list((number, if(status IS NULL, NULL, ({_DETAILS})))))
        FROM {rows}
        JOIN (SELECT doc_id, row_number() OVER (ORDER BY doc_id) - 1 AS number FROM {devices})
            USING (doc_id)
        GROUP BY ALL ORDER BY {_KIND}"""
    ).fetchall()
    kinds: list[list[object]] = []
    kind_of_row: list[int] = []
    details: list[tuple[object, ...]] = []
    numbers = [0]
    for *kind, leaf, text in found:
        members = sorted(msgspec.json.decode(text), key=itemgetter(0))
        kind_of_row += [len(kinds)] * len(members)
        kinds.append([*kind, source_of(leaf, reader.run_date)])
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
    size: float | None,
) -> tuple[object, ...]:
    """Returns what is wanted and observed, the delta, and the allowance or else the size."""
    target, observed = excerpts(target, observed)
    sides = (target_type, target), (observed_type, observed)
    return *typed_sides(*sides, excerpts(expected, None)[0]), *rounded(delta, allowed), size


def _packed(columns: object) -> str:
    return base64.b64encode(gzip.compress(msgspec.json.encode(columns), 4, mtime=0)).decode()
