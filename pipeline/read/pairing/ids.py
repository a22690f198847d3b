"""Settles the ids of a whole run: which record of an id counts, and which target it meets.

Only keys pass through here, in DuckDB, which spills them to disk if it must.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.base.scratch_db import load, scratch_db
from pipeline.base.storage import Location
from pipeline.read.layout import Layout, oldest_allowed
from pipeline.read.pairing.spill import Part

_STANDINGS = """
CREATE TABLE standings AS
WITH contested AS (
    SELECT feed, doc_id, min(kind) <> max(kind) AS has_two_kinds, max(rank) AS latest,
        arg_max((part, row), (rank, -part, -row)) AS head
    FROM (SELECT *, nullif(left(rank, 1), '') AS kind FROM keys)
    SEMI JOIN (SELECT feed, doc_id FROM keys GROUP BY ALL HAVING count(*) > 1) USING (feed, doc_id)
    GROUP BY ALL
)
SELECT feed, part, row, doc_id, target_id, size,
    coalesce((part, row) = head, true) AS is_head,
    CASE
        WHEN is_bad THEN 'rejected'
        WHEN has_two_kinds THEN 'unordered'
        WHEN rank < latest THEN 'superseded'
        WHEN NOT is_head THEN if(rank = '', 'repeated', 'tied')
        WHEN feed <> 'target' AND rank < $oldest THEN 'too_old'
        ELSE 'compared'
    END AS standing
FROM keys LEFT JOIN contested USING (feed, doc_id)
WHERE feed <> 'pairs' OR standing <> 'compared'
"""

_PAIRS = "SELECT part, row, standing AS outcome FROM standings"

_FEEDS = """
WITH targets AS (FROM standings WHERE feed = 'target'),
observed AS (
    SELECT *, if($golden, target_id, doc_id) AS wants FROM standings WHERE feed = 'observed'
),
demand AS (
    SELECT wants AS doc_id, bool_or(standing = 'compared') AS is_met FROM observed GROUP BY ALL
)
SELECT o.part, o.row,
    CASE
        WHEN o.standing <> 'compared' THEN o.standing
        WHEN t.standing = 'compared' THEN 'compared'
        WHEN $golden THEN if(o.wants IS NULL, 'no_key', 'no_target')
        WHEN t.standing IS NULL THEN 'compared'
        ELSE 'other_side_rejected'
    END AS outcome,
    if(outcome = 'compared', t.part, NULL) AS target_part,
    t.row AS target_row,
    t.size AS target_size
FROM observed o LEFT JOIN (FROM targets WHERE is_head) t ON o.wants = t.doc_id
UNION ALL
SELECT part, row,
    CASE
        WHEN standing <> 'compared' THEN standing
        WHEN is_met THEN 'delivered'
        WHEN $golden THEN 'unused'
        WHEN is_met IS NULL THEN 'compared'
        ELSE 'other_side_rejected'
    END,
    NULL, NULL, NULL
FROM targets LEFT JOIN demand USING (doc_id)
"""


def settle_ids(parts: Sequence[Part], layout: Layout, scratch: Location) -> pl.DataFrame:
    """The `outcome` of records by `part` and `row`, and in feeds where their targets lie.

    A good record that is not listed is simply compared.
    """
    if not parts or (parts[0].feed == "pairs" and not layout.not_before and _are_distinct(parts)):
        return pl.DataFrame(schema={"part": pl.Int32, "row": pl.Int32, "outcome": pl.String})
    with scratch_db(scratch) as db:
        load(db, "keys", _keys(parts))
        db.execute(_STANDINGS, {"oldest": oldest_allowed(layout) or ""})
        if parts[0].feed == "pairs":
            outcomes = db.sql(_PAIRS)
        else:
            outcomes = db.sql(_FEEDS, params={"golden": layout.target_key is not None})
        return pl.DataFrame(outcomes.to_arrow_table()).sort("part", "row")


def _are_distinct(parts: Sequence[Part]) -> bool:
    """On most nights no id repeats, which hashes can prove at eight bytes a record."""
    ids = (pl.Series(part.keys()["doc_id"]).drop_nulls() for part in parts)
    hashes = np.concatenate([one.hash().to_numpy() for one in ids])
    hashes.sort()
    return not (hashes[1:] == hashes[:-1]).any()


def _keys(parts: Sequence[Part]) -> Iterator[pa.Table]:
    for number, part in enumerate(parts):
        keys = part.keys()
        yield pa.table(
            {
                "feed": pa.repeat(part.feed, len(keys)),
                "part": np.full(len(keys), number, np.int32),
                "row": np.arange(len(keys), dtype=np.int32),
                "is_bad": keys["reason"].is_valid(),
                **{name: keys[name] for name in ("doc_id", "rank", "target_id", "size")},
            }
        ).filter(keys["doc_id"].is_valid())
