"""Settles the ids of a whole run: which record of an id counts, and which target it meets.

Only keys pass through DuckDB, which spills them to disk if it must. Records themselves are read
only where several are the latest of one id, to see whether they differ.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import chain
from typing import TYPE_CHECKING

import msgspec
import polars as pl
import pyarrow as pa

from pipeline.engine.columns import side_to_json
from pipeline.read.layout import NO_RANK, Layout, days_before, oldest_allowed
from pipeline.read.outcomes import DAYS_TO_GO_STALE, Outcome
from pipeline.read.pairing.batch import SpillFile
from pipeline.read.records.presets import has_manifests
from pipeline.report.tables import SIDES
from pipeline.support.sql import load_tables, scratch_db
from pipeline.support.storage import Location
from pipeline.syntax.values import EXACT

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_ROWS_PER_FETCH = 1 << 18

_MATCH_LIVE_OBJECTS = """
CREATE TABLE live AS
SELECT DISTINCT doc_id, regexp_replace(doc_id, '/[^/]*/', '//') AS bare
FROM keys WHERE feed = 'observed';

CREATE TABLE meetings AS
SELECT file, row, min(live.doc_id) AS doc_id, count(*) > 1 AS is_ambiguous
FROM (FROM keys ANTI JOIN live USING (doc_id) WHERE feed = 'target') manifest
JOIN live ON live.bare = regexp_replace(manifest.doc_id, '/[^/]*/', '//')
WHERE live.bare IN (manifest.doc_id, live.doc_id)
GROUP BY ALL;

UPDATE keys SET doc_id = meetings.doc_id FROM meetings
WHERE keys.file = meetings.file AND keys.row = meetings.row AND NOT is_ambiguous
"""
"""Gives a manifest `KIND//NAME` the id of the one live object of its kind and name. The same goes
for a manifest that names a namespace for a cluster-wide object, as the server drops that."""

_MARK_AMBIGUOUS_AND_UNMANAGED = """
UPDATE within_feeds SET outcome = 'ambiguous'
WHERE outcome = 'compared' AND (file, row) IN (SELECT (file, row) FROM meetings WHERE is_ambiguous);

UPDATE within_feeds SET outcome = 'unmanaged'
WHERE feed = 'observed' AND outcome <> 'rejected'
    AND doc_id NOT IN (SELECT doc_id FROM within_feeds WHERE feed = 'target')
"""

_FIND_REPEATED_IDS = """
CREATE TABLE contested AS
SELECT feed, doc_id, min(kind) <> max(kind) AS has_two_kinds, max(rank) AS latest,
    arg_max((file, row), (rank, -file, -row)) AS head
FROM (SELECT *, nullif(left(rank, 1), '') AS kind FROM keys)
SEMI JOIN (SELECT feed, doc_id FROM keys GROUP BY ALL HAVING count(*) > 1) USING (feed, doc_id)
GROUP BY ALL;

CREATE TABLE rivals AS
SELECT feed, doc_id, file, row, is_bad FROM keys JOIN contested USING (feed, doc_id)
WHERE rank = latest
QUALIFY count(*) OVER (PARTITION BY feed, doc_id) > 1
"""
"""`contested` has the ids with several records, and `rivals` the records that tie for latest."""

_DROP_EXACT_COPIES = """
CREATE OR REPLACE TABLE rivals AS
SELECT feed, doc_id, file, row, is_bad FROM rivals JOIN digests USING (file, row)
WINDOW device AS (PARTITION BY feed, doc_id)
QUALIFY min(digest) OVER device <> max(digest) OVER device OR bool_or(is_bad) OVER device;

DROP TABLE digests
"""

_MEDIAN_TIME = """
WITH latest AS (
    SELECT max(rank) AS rank FROM keys WHERE feed <> 'target' AND rank LIKE 't%' GROUP BY doc_id
)
SELECT rank FROM latest ORDER BY rank LIMIT 1 OFFSET (SELECT count(*) // 2 FROM latest)
"""

_SETTLE_WITHIN_FEEDS = """
CREATE TABLE within_feeds AS
SELECT feed, file, row, doc_id, target_id, size,
    coalesce((file, row) = head, true) AS is_head,
    CASE
        WHEN is_bad THEN 'rejected'
        WHEN has_two_kinds THEN 'unordered'
        WHEN is_rival THEN if(rank = '', 'conflicting', 'tied')
        WHEN NOT is_head THEN 'superseded'
        WHEN feed <> 'target' AND rank < $oldest THEN 'too_old'
        WHEN rank LIKE 't%' AND rank < $oldest_time THEN 'far_behind'
        ELSE 'compared'
    END AS outcome
FROM keys
LEFT JOIN contested USING (feed, doc_id)
LEFT JOIN (SELECT file, row, true AS is_rival FROM rivals) USING (file, row)
WHERE feed <> 'pairs' OR outcome <> 'compared'
"""

_PAIR_OUTCOMES = "SELECT file, row, outcome FROM within_feeds"

_TWO_FEED_OUTCOMES = """
WITH targets AS (FROM within_feeds WHERE feed = 'target'),
observed AS (
    SELECT *, if($golden, target_id, doc_id) AS wants FROM within_feeds WHERE feed = 'observed'
),
demand AS (
    SELECT wants AS doc_id, bool_or(outcome = 'compared') AS is_met FROM observed GROUP BY ALL
)
SELECT o.file, o.row,
    CASE
        WHEN o.outcome <> 'compared' THEN o.outcome
        WHEN t.outcome = 'compared' THEN 'compared'
        WHEN $golden THEN if(o.wants IS NULL, 'no_key', 'no_target')
        WHEN t.outcome IS NULL THEN 'compared'
        ELSE 'other_side_rejected'
    END AS outcome,
    if(o.outcome = 'compared' AND t.outcome = 'compared', t.file, NULL) AS target_file,
    t.row AS target_row,
    t.size::INT AS target_size
FROM observed o LEFT JOIN (FROM targets WHERE is_head) t ON o.wants = t.doc_id
UNION ALL
SELECT file, row,
    CASE
        WHEN outcome <> 'compared' THEN outcome
        WHEN is_met THEN 'delivered'
        WHEN $golden THEN 'unused'
        WHEN is_met IS NULL THEN 'compared'
        ELSE 'other_side_rejected'
    END,
    NULL, NULL, NULL
FROM targets LEFT JOIN demand USING (doc_id)
"""


def settle_ids(files: Sequence[SpillFile], layout: Layout, scratch: Location) -> pl.DataFrame:
    """Returns the `Outcome` of records by spill `file` and `row`, and where their targets lie.

    A good record that is not listed is simply compared.
    """
    has_one_feed = all(file.feed != "target" for file in files) and layout.target_key is None
    if not files or (has_one_feed and layout.latest_by is None and _are_distinct(files)):
        return pl.DataFrame(schema={"file": pl.Int32, "row": pl.Int32, "outcome": pl.String})
    with scratch_db(scratch) as db:
        load_tables(db, "keys", keys_of(files))
        matches_manifests = has_manifests(layout) and not has_one_feed and not layout.target_key
        if matches_manifests:
            db.execute(_MATCH_LIVE_OBJECTS)
        db.execute(_FIND_REPEATED_IDS)
        _drop_copies(db, files)
        limits = {"oldest": oldest_allowed(layout) or NO_RANK, "oldest_time": NO_RANK}
        if layout.latest_by is not None and layout.not_before is None:
            for (median,) in db.execute(_MEDIAN_TIME).fetchall():
                limits["oldest_time"] = days_before(median, DAYS_TO_GO_STALE)
        db.execute(_SETTLE_WITHIN_FEEDS, limits)
        if matches_manifests:
            db.execute(_MARK_AMBIGUOUS_AND_UNMANAGED)
        if files[0].feed == "pairs":
            outcomes = db.sql(_PAIR_OUTCOMES)
        else:
            outcomes = db.sql(_TWO_FEED_OUTCOMES, params={"golden": layout.target_key is not None})
        # As text, the outcomes would take more memory than all the rest.
        found = outcomes.order("file, row").to_arrow_reader(_ROWS_PER_FETCH)
        tables = chain([found.schema.empty_table()], found)
        return pl.concat(
            pl.DataFrame(table).cast({"outcome": pl.Enum(Outcome)}) for table in tables
        )


def _are_distinct(files: Sequence[SpillFile]) -> bool:
    """Whether no id repeats, as on most nights. Hashes prove that at eight bytes a record."""
    ids = (pl.Series(file.keys()["doc_id"]).drop_nulls() for file in files)
    hashes = pl.concat([column.hash() for column in ids]).sort()
    return not (hashes[1:] == hashes[:-1]).any()


def keys_of(files: Sequence[SpillFile]) -> Iterator[pa.Table]:
    """Yields a table for each spill file, with the keys of the records that have an id."""
    for number, file in enumerate(files):
        keys = file.keys()
        yield pa.table(
            {
                "feed": pa.repeat(file.feed, len(keys)),
                "file": pa.repeat(pa.scalar(number, pa.int32()), len(keys)),
                "row": pa.arange(0, len(keys)).cast(pa.int32()),
                "is_bad": keys["reason"].is_valid(),
                **{name: keys[name] for name in ("doc_id", "rank", "target_id", "size")},
            }
        ).filter(keys["doc_id"].is_valid())


def _drop_copies(db: "DuckDBPyConnection", files: Sequence[SpillFile]) -> None:
    """Leaves in `rivals` only the ids whose records differ.

    Most copies are equal byte for byte, so only the rest are parsed.
    """
    for normalize in (bytes, _canonical_json):
        rivals = pl.DataFrame(db.sql("SELECT file, row FROM rivals ORDER BY ALL").to_arrow_table())
        if len(rivals):
            by_file = rivals.partition_by("file")
            load_tables(
                db,
                "digests",
                (_add_digests(files[rows["file"][0]], rows, normalize) for rows in by_file),
            )
            db.execute(_DROP_EXACT_COPIES)


def _add_digests(
    file: SpillFile, wanted: pl.DataFrame, normalize: Callable[[bytes], bytes]
) -> pa.Table:
    """Adds to each wanted `row` of a file a `digest` of all that its verdict depends on."""
    records = pa.concat_tables(file.batches()).take(wanted["row"].to_arrow())
    texts = [side_to_json(records[side]) for side in SIDES] + [records["options"].fill_null(b"{}")]
    columns = [map(normalize, column.to_pylist()) for column in texts]
    columns += [records[name].to_pylist() for name in ("labels", "target_id", "refusals")]
    contents = map(msgspec.msgpack.encode, zip(*columns, strict=True))
    digests = pl.Series("digest", [hashlib.sha256(content).digest() for content in contents])
    return wanted.with_columns(digests).to_arrow()


def _number(text: str) -> msgspec.Raw:
    return msgspec.Raw(str(EXACT.normalize(Decimal(text))))


_DECODER = json.JSONDecoder(parse_int=_number, parse_float=_number, parse_constant=msgspec.Raw)


def _canonical_json(text: bytes) -> bytes:
    """Normalizes white space, escapes, the order of keys and the way numbers are written.

    >>> _canonical_json(b'{"b": 4.0, "a": "1"}') == _canonical_json(b'{"a":"1","b":4}')
    True
    """
    try:
        return msgspec.json.encode(_DECODER.decode(text.decode()), order="sorted")
    except (ValueError, ArithmeticError, RecursionError):
        # The engine rejects such a record anyway.
        return text
