"""Settles the ids of a whole run: which record of an id counts, and which target it meets.

Only keys pass through here, in DuckDB, which spills them to disk if it must.
"""

from collections.abc import Iterator, Sequence
from itertools import chain

import polars as pl
import pyarrow as pa

from pipeline.base.scratch_db import load, scratch_db
from pipeline.base.storage import Location
from pipeline.read.layout import Layout, oldest_allowed
from pipeline.read.outcomes import Outcome
from pipeline.read.pairing.spill import SpillFile

_ROWS_AT_ONCE = 1 << 18

_WITHIN_FEEDS = """
CREATE TABLE within_feeds AS
WITH contested AS (
    SELECT feed, doc_id, min(kind) <> max(kind) AS has_two_kinds, max(rank) AS latest,
        arg_max((file, row), (rank, -file, -row)) AS head
    FROM (SELECT *, nullif(left(rank, 1), '') AS kind FROM keys)
    SEMI JOIN (SELECT feed, doc_id FROM keys GROUP BY ALL HAVING count(*) > 1) USING (feed, doc_id)
    GROUP BY ALL
)
SELECT feed, file, row, doc_id, target_id, size,
    coalesce((file, row) = head, true) AS is_head,
    CASE
        WHEN is_bad THEN 'rejected'
        WHEN has_two_kinds THEN 'unordered'
        WHEN rank < latest THEN 'superseded'
        WHEN NOT is_head THEN if(rank = '', 'repeated', 'tied')
        WHEN feed <> 'target' AND rank < $oldest THEN 'too_old'
        ELSE 'compared'
    END AS outcome
FROM keys LEFT JOIN contested USING (feed, doc_id)
WHERE feed <> 'pairs' OR outcome <> 'compared'
"""

_PAIRS = "SELECT file, row, outcome FROM within_feeds"

_FEEDS = """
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
    if not files or (has_one_feed and not layout.not_before and _are_distinct(files)):
        return pl.DataFrame(schema={"file": pl.Int32, "row": pl.Int32, "outcome": pl.String})
    with scratch_db(scratch) as db:
        load(db, "keys", keys_of(files))
        db.execute(_WITHIN_FEEDS, {"oldest": oldest_allowed(layout) or ""})
        if files[0].feed == "pairs":
            outcomes = db.sql(_PAIRS)
        else:
            outcomes = db.sql(_FEEDS, params={"golden": layout.target_key is not None})
        # As text, the outcomes would take more memory than all the rest.
        found = outcomes.order("file, row").to_arrow_reader(_ROWS_AT_ONCE)
        tables = chain([found.schema.empty_table()], found)
        return pl.concat(
            pl.DataFrame(table).cast({"outcome": pl.Enum(Outcome)}) for table in tables
        )


def _are_distinct(files: Sequence[SpillFile]) -> bool:
    """On most nights no id repeats, which hashes can prove at eight bytes a record."""
    ids = (pl.Series(file.keys()["doc_id"]).drop_nulls() for file in files)
    hashes = pl.concat([column.hash() for column in ids]).sort()
    return not (hashes[1:] == hashes[:-1]).any()


def keys_of(files: Sequence[SpillFile]) -> Iterator[pa.Table]:
    """Yields a table for each file, with the records that have an id."""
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
