"""Opens a shard as batches of pairs and rejects, and accounts for every other record."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.tally import Tally
from pipeline.read.pairing.outcomes import REJECTIONS
from pipeline.read.pairing.shuffle import Shard
from pipeline.read.pairing.spill import BATCH_BYTES, LABELS

_PLACE = ["source", "record", "doc_id"]
_REASONS = {outcome: error.reason for outcome, error in REJECTIONS.items()}
_MESSAGES = {outcome: error.message for outcome, error in REJECTIONS.items()}


def open_shard(shard: Shard, tally: Tally) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Batches of pairs, each with some rejects. A pair says whether it `has_both` sides."""
    targets = shard.targets() if shard.parcels else None
    for first_row, records in _records(shard):
        fates = _fates(shard, first_row, records)
        for outcome, count in fates["outcome"].value_counts().iter_rows():
            if outcome not in ("rejected", *REJECTIONS):
                tally.outcomes[shard.part.feed, outcome] += count
        unused = records["doc_id"].filter((fates["outcome"] == "unused").to_arrow())
        tally.note("unused", (doc_id.as_py() for doc_id in unused))
        is_reject = fates["reason"].is_not_null()
        rejects = records.select(_PLACE).filter(is_reject.to_arrow())
        for name in ("reason", "message"):
            rejects = rejects.append_column(name, fates[name].filter(is_reject).to_arrow())
        is_pair = fates["outcome"] == "compared"
        pairs = records if is_pair.all() else records.filter(is_pair.to_arrow())
        if targets is None:
            yield pairs.append_column("has_both", pa.repeat(False, len(pairs))), rejects
            continue
        for batch in _with_targets(pairs, fates["target"].filter(is_pair).to_arrow(), targets):
            yield batch, rejects
            rejects = rejects[:0]


def _records(shard: Shard) -> Iterator[tuple[int, pa.Table]]:
    first_row = 0
    for records in shard.part.batches():
        start, stop = (
            max(shard.rows.start, first_row),
            min(shard.rows.stop, first_row + len(records)),
        )
        if start < stop:
            yield start, records[start - first_row : stop - first_row]
        first_row += len(records)


def _fates(shard: Shard, first_row: int, records: pa.Table) -> pl.DataFrame:
    """Each record's outcome, and its reason and message if it is a reject."""
    own = pl.DataFrame(records.select(["reason", "message"]))
    rows = own.with_columns(row=np.arange(len(own), dtype=np.int32) + first_row)
    outcome = pl.col("outcome")
    return rows.join(shard.roster, "row", "left", maintain_order="left").with_columns(
        outcome=pl.when(pl.col("reason").is_null())
        .then(outcome.fill_null("compared"))
        .otherwise(pl.lit("rejected")),
        reason=pl.col("reason").fill_null(outcome.replace_strict(_REASONS, default=None)),
        message=pl.col("message").fill_null(outcome.replace_strict(_MESSAGES, default=None)),
    )


def _with_targets(pairs: pa.Table, position: pa.Array, targets: pa.Table) -> Iterator[pa.Table]:
    """In batches of the usual size, as many small records may share a large golden target."""
    sizes = pc.add(pairs["size"], targets["size"].take(position).fill_null(0)).to_numpy()
    batch_of_pair = np.cumsum(sizes) // BATCH_BYTES
    cuts = np.flatnonzero(np.diff(batch_of_pair)) + 1
    for start, stop in pairwise([0, *cuts.tolist(), len(pairs)]):
        batch, found = pairs[start:stop], targets.take(position[start:stop])
        yield (
            batch.drop_columns(["target", "labels"])
            .append_column("target", found["target"].fill_null(b"{}"))
            .append_column("labels", _merged(found["labels"], batch["labels"]))
            .append_column("has_both", found["target"].is_valid())
        )


def _merged(target: pa.ChunkedArray, observed: pa.ChunkedArray) -> pa.Array:
    """Each label is the observed record's, else the target's."""
    if not any(len(chunk.values) for chunk in target.chunks):
        return observed
    both = zip(target.to_pylist(), observed.to_pylist(), strict=True)
    return pa.array(
        [sorted((dict(below or ()) | dict(above)).items()) for below, above in both], LABELS
    )
