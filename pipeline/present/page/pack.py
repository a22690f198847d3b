"""Packs the devices and their deviations into the page, for its script to search.

Each pack is JSON by columns, gzipped, in base64. Text goes in as it is, so that it can be searched
and copied, and the script escapes invisible characters. If not all rows fit, each path of each
problem keeps its worst rows, and the page is told the total.
"""

import base64
import gzip
import math
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import msgspec

from pipeline.history.titles import describe_target_source
from pipeline.present.sentences import problem_title
from pipeline.query.date_reader import DateReader
from pipeline.query.questions import list_closed_problems
from pipeline.support.formatting import format_sides, round_delta, shorten_values

_MAX_ROWS = 400_000
_LIKELY_TO_FIT = 150_000
"""Up to this many rows, packing them all is tried first, which saves ranking them."""
_SAMPLE_ROWS = 6000
"""The size of the first trial pack, from which the bytes per row are estimated."""
_MAX_TRIALS = 4
_FULL = 0.9
"""The share of its budget from which a pack is not worth another trial."""
_MIN_ENDED_ROWS = 100
"""The rows that a group of ended drift keeps. Further ones come after all open drift."""
_MAX_LABELS = 20
_MAX_GROUPS = 50_000
_MAX_CLOSED_PROBLEMS, _MAX_IDS = 2000, 2000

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
_GROUP_COLUMNS = "problem_id, state, path, status, severity, waiver_place"
"""The columns that the page can filter rows on. `data.js` expects this order."""
_CREATE_GROUPS = f"""
CREATE TEMP TABLE page_groups AS
SELECT *, row_number() OVER (PARTITION BY problem_id ORDER BY size DESC, path, state, status)
    AS group_rank
FROM (
    SELECT hash({_GROUP_COLUMNS}) AS row_group, {_GROUP_COLUMNS}, count(*) AS size,
        state = 'gone' OR NOT is_open AS is_ended
    FROM ({_ROWS}) GROUP BY ALL
)"""
_CREATE_WORST_ROWS = f"""
CREATE TEMP TABLE page_rows AS
WITH grouped AS NOT MATERIALIZED (SELECT *, hash({_GROUP_COLUMNS}) AS row_group FROM ({_ROWS})),
worst AS (
    SELECT row_group, is_ended, group_rank,
        min({{size: -coalesce(size, 0), doc_id: doc_id}}, quota) AS rows
    FROM grouped JOIN (
        SELECT row_group, is_ended, group_rank,
            least(size, if(is_ended, $ended_quota, $open_quota)) AS quota
        FROM page_groups
    ) USING (row_group)
    GROUP BY ALL
),
chosen AS (
    SELECT * EXCLUDE (rows), unnest(rows).doc_id AS doc_id,
        generate_subscripts(rows, 1) AS rank_in_group
    FROM worst
)
SELECT *, row_number() OVER (ORDER BY is_ended AND rank_in_group > {_MIN_ENDED_ROWS},
    rank_in_group, is_ended, group_rank, problem_id) AS priority
FROM grouped JOIN chosen USING (doc_id, row_group)"""
"""`priority` is round robin: the worst row of each group, then the second worst, and so on."""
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
"""Only what `describe_target_source` needs, so that rows with one source share an entry."""
_SHARED_COLUMNS = (
    f"{_GROUP_COLUMNS}, unit, waiver, size IS NOT NULL,"
    f" since::VARCHAR || if(may_be_older, ' or earlier', ''), opened_by, {_SOURCE}"
)
"""The columns that many rows share, packed once as a `kind`. `data.js` expects this order."""
_DETAIL_COLUMNS = (
    "expected, target_type, target_value, observed_type, observed_value,"
    " if(isfinite(delta), delta, NULL), if(isfinite(allowed), allowed, NULL),"
    " if(allowed IS NULL, round(size, 2), NULL)"
)
_NO_DETAILS = ("", "", None, None, None)
"""The details of a deviation that has ended."""


class Packs(NamedTuple):
    rows: str = ""
    devices: str = ""
    """Empty if too large. `rows` then holds its own devices, and some that were not judged."""
    closed: str = ""
    """The problems that have closed lately, which a ticket may still name."""
    totals: str = ""
    """The size of each group of rows. Empty if all the rows fit."""
    packed_rows: int = 0
    total_rows: int = 0


def build_packs(reader: DateReader, budget: int) -> Packs:
    """Of the `budget` of bytes, closed problems may take a tenth, devices half, rows the rest."""
    closed = _pack_closed_problems(reader, budget // 10)
    reader.db.execute(_CREATE_GROUPS)
    sizes = _count_by(reader, "FROM page_groups", "size, is_ended")
    presences = dict(_count_by(reader, _DEVICES, "presence"))
    total_rows, fleet = sum(size * groups for size, _, groups in sizes), sum(presences.values())
    devices = _pack(_device_columns(reader, _DEVICES)) if fleet <= _MAX_ROWS else ""
    devices = devices if len(devices) <= budget / 2 else ""
    budget -= len(closed) + len(devices)
    format_details = cache(_format_details)

    def pack(query: str, count: int) -> str:
        listed = _DEVICES if devices else _needed_devices_sql(query, count)
        own_devices = None if devices else _device_columns(reader, listed)
        return _pack(
            _row_columns(reader, query, listed, format_details)
            | {"devices": own_devices, "presences": presences}
        )

    if total_rows <= _LIKELY_TO_FIT and len(rows := pack(f"({_ROWS})", _MAX_ROWS)) <= budget:
        return Packs(rows, devices, closed)

    # The worst rows go into a temporary table, as it takes several trials to see how many fit.
    open_sizes, ended_sizes = (
        [size for size, is_ended, groups in sizes if is_ended == which for _ in range(groups)]
        for which in (False, True)
    )
    ended_quota = max(_quota_per_group(ended_sizes, _MAX_ROWS - sum(open_sizes)), _MIN_ENDED_ROWS)
    quotas = {"open_quota": _quota_per_group(open_sizes, _MAX_ROWS), "ended_quota": ended_quota}
    reader.db.execute(_CREATE_WORST_ROWS, quotas)
    largest = f"""SELECT {_GROUP_COLUMNS}, size FROM page_groups
        ORDER BY size DESC, {_GROUP_COLUMNS} LIMIT {_MAX_GROUPS}"""
    groups = reader.db.execute(largest).fetchall()
    totals = _pack_what_fits(budget // 4, groups, lambda some: {"groups": some, "rows": total_rows})
    budget, max_rows = budget - len(totals), min(total_rows, _MAX_ROWS)

    def pack_worst(count: int) -> str:
        return pack(f"(FROM page_rows WHERE priority <= {count})", count)

    # The last two trials give the bytes per row, and so the next count. A pack that is too large is
    # scaled down. Both estimates aim a little low, so that the next pack is likely to fit.
    trials = [(count, len(rows := pack_worst(count))) for count in (_SAMPLE_ROWS, 4 * _SAMPLE_ROWS)]
    while len(trials) < _MAX_TRIALS and trials[-1][0] < max_rows and len(rows) < _FULL * budget:
        (last_count, last_size), (count, size) = trials[-2:]
        more = 0.97 * (budget - size) * (count - last_count) / max(size - last_size, 1)
        rows = pack_worst(count := min(max_rows, count + int(more) + 1))
        trials.append((count, len(rows)))
    count = trials[-1][0]
    while len(rows) > budget and count:
        rows = pack_worst(count := int(0.95 * min(count, total_rows + fleet) * budget / len(rows)))
    return Packs(rows, devices, closed, totals if count < total_rows else "", count, total_rows)


def _pack_what_fits(budget: int, items: list[Any], content: Callable[[list[Any]], object]) -> str:
    """Packs as many of the first items as fit."""
    while len(packed := _pack(content(items))) > budget and items:
        items = items[: int(0.9 * len(items) * budget / len(packed))]
    return packed


def _pack_closed_problems(reader: DateReader, budget: int) -> str:
    """Packs the closed problems. If they do not fit, ids are dropped first, and then problems."""
    problems = [
        problem | {"title_parts": list(map(str, problem_title(problem)))}
        for problem in list_closed_problems(reader, _MAX_CLOSED_PROBLEMS, _MAX_IDS)
    ]
    for max_ids in (_MAX_IDS, _MAX_IDS // 10, _MAX_IDS // 100):
        problems = [problem | {"ids": problem["ids"][:max_ids]} for problem in problems]
        if len(packed := _pack(problems)) <= budget:
            return packed
    return _pack_what_fits(budget, problems, list)


def _quota_per_group(sizes: Collection[int], rows: int) -> int:
    """Returns the lowest cap on each group's rows that still gives `rows` rows in all.

    >>> _quota_per_group([2, 50, 900], rows=100)
    49
    """
    for done, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - done) >= rows:
            return max(math.ceil(rows / (len(sizes) - done)), 1)
        rows -= size
    return max(sizes, default=1)


def _count_by(reader: DateReader, rows: str, columns: str) -> list[Any]:
    return reader.db.sql(f"SELECT {columns}, count(*) FROM ({rows}) GROUP BY ALL").fetchall()


def _needed_devices_sql(rows: str, max_unjudged: int) -> str:
    """Returns a query for the devices of some rows, plus some devices that were not judged."""
    unjudged = f"""SELECT doc_id FROM {_DEVICES} WHERE presence <> 'compared'
        ORDER BY presence = 'gone', deviations DESC, doc_id LIMIT {max_unjudged}"""
    wanted = f"SELECT doc_id FROM {rows} UNION ({unjudged})"
    return f"(FROM {_DEVICES} SEMI JOIN ({wanted}) USING (doc_id))"


def _device_columns(reader: DateReader, table: str) -> dict[str, Any]:
    """Returns the devices as columns, in the order of their ids."""
    keys = f"SELECT DISTINCT unnest(map_keys(labels)) AS name FROM {table} ORDER BY name"
    found = [row["name"] for row in reader.fetch_rows(keys)]
    names = found[:_MAX_LABELS]
    labels = ", map_extract(labels, ?)[1]" * len(names)
    query = f"SELECT doc_id, presence, last_seen, deviations{labels} FROM {table} ORDER BY doc_id"
    rows = reader.db.execute(query, names).fetchall()
    ids, presence, last_seen, deviations, *values = zip(*rows, strict=True) if rows else [()] * 4
    return {
        "id": ids,
        "presence": presence,
        "lastSeen": last_seen,
        "deviations": deviations,
        "labels": list(zip(names, map(_dictionary_encode, values), strict=True)),
        "labelsLeftOut": len(found) - len(names),
    }


def _dictionary_encode(values: Sequence[str | None]) -> dict[str, object]:
    numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
    return {"values": list(numbers), "ofDevice": list(map(numbers.__getitem__, values))}


def _row_columns(
    reader: DateReader, rows: str, devices: str, format_details: Callable[..., tuple[object, ...]]
) -> dict[str, Any]:
    """Returns the rows as columns, by `kind`. `step` is the device's number, delta-encoded."""
    # This many values reach Python faster as JSON than as rows.
    found = reader.db.execute(
        f"""SELECT {_SHARED_COLUMNS},
            to_json(list((number, if(status IS NULL, NULL, ({_DETAIL_COLUMNS})))))
        FROM {rows}
        JOIN (SELECT doc_id, row_number() OVER (ORDER BY doc_id) - 1 AS number FROM {devices})
            USING (doc_id)
        GROUP BY ALL ORDER BY {_SHARED_COLUMNS}"""
    ).fetchall()
    kinds: list[list[object]] = []
    kind_of_row: list[int] = []
    details: list[tuple[object, ...]] = []
    numbers = [0]
    for *kind, leaf, text in found:
        members = sorted(msgspec.json.decode(text), key=itemgetter(0))
        kind_of_row += [len(kinds)] * len(members)
        kinds.append([*kind, describe_target_source(leaf, reader.run_date)])
        numbers += map(itemgetter(0), members)
        details += (format_details(*values) if values else _NO_DETAILS for _, values in members)
    return {
        "step": [after - before for before, after in pairwise(numbers)],
        "kind": kind_of_row,
        "kinds": kinds,
        "details": list(zip(*details, strict=True)),
    }


def _format_details(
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
    target, observed = shorten_values(target, observed)
    sides = (target_type, target), (observed_type, observed)
    return (
        *format_sides(*sides, shorten_values(expected, None)[0]),
        *round_delta(delta, allowed),
        size,
    )


def _pack(columns: object) -> str:
    return base64.b64encode(gzip.compress(msgspec.json.encode(columns), 4, mtime=0)).decode()
