"""A shard: some rows of a spill file, with all that they need to be compared by themselves."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays.codes import starts_of
from pipeline.base.arrays.columns import children
from pipeline.base.arrays.json_columns import as_json
from pipeline.base.scratch_db import read_batches
from pipeline.base.storage import Location
from pipeline.base.vocabulary import EMPTY_DOCUMENT
from pipeline.read.files.units import BATCH_BYTES
from pipeline.read.outcomes import REJECTIONS, FeedTally, Outcome
from pipeline.read.pairing.batch import FAULT_COLUMNS, LABELS
from pipeline.read.pairing.spill import SpillFile

_REJECTIONS = pl.DataFrame(
    {"outcome": outcome.value} | {name: getattr(error, name) for name in FAULT_COLUMNS}
    for outcome, error in REJECTIONS.items()
)


class Piece(NamedTuple):
    """Some targets that the shuffle wrote: an Arrow file, and a batch in it."""

    file: Location
    batch: int
    size: int


@dataclass(frozen=True)
class Shard:
    number: int
    file: SpillFile
    rows: range
    outcomes: pl.DataFrame
    """The `outcome` of each `row`, and with pieces, the position of its `target` in them."""
    pieces: Sequence[Piece] = ()


def open_shard(shard: Shard, tally: FeedTally) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Yields batches of pairs, each with some rejects, and counts what becomes of the others.

    A pair says whether it `has_both` a target record and an observed one.
    """
    targets = read_pieces(shard.pieces) if shard.pieces else None
    listed = shard.outcomes.cast({"outcome": pl.String}).join(_REJECTIONS, "outcome", "left")
    for first_row, records in _records(shard):
        outcomes = _outcomes(listed, first_row, records)
        if shard.file.listed_labels is not None:
            above = _listed_labels(shard.file, first_row, len(records))
            labels = laid_over(records["labels"].combine_chunks(), above, shard.file.listed_labels)
            records = records.drop_columns("labels").append_column("labels", labels)
            outcomes = _with_leavers(outcomes, records, is_listed=above.is_valid())
        is_reject, outcome = outcomes["reason"].is_not_null(), outcomes["outcome"]
        for name, count in outcome.filter(~is_reject).value_counts().iter_rows():
            tally.outcomes[Outcome(name)] += count
        unused = records["doc_id"].filter((outcome == Outcome.UNUSED).to_arrow())
        tally.unused_targets += (doc_id.as_py() for doc_id in unused)

        rejects = records.select(["source", "record", "doc_id", "labels"])
        rejects = rejects.filter(is_reject.to_arrow())
        for name in FAULT_COLUMNS:
            rejects = rejects.append_column(name, outcomes[name].filter(is_reject).to_arrow())
        is_pair = outcome == Outcome.COMPARED
        pairs = records if is_pair.all() else records.filter(is_pair.to_arrow())
        if shard.file.feed == "target":
            # A target is compared in its own shard only if no observed record has its id.
            pairs = pairs.drop_columns("is_silent")
            pairs = pairs.append_column("is_silent", pa.repeat(True, len(pairs)))
        if targets is None:
            yield pairs.append_column("has_both", pa.repeat(False, len(pairs))), rejects
            continue
        for batch in _with_targets(pairs, outcomes["target"].filter(is_pair), targets):
            yield batch, rejects
            rejects = rejects[:0]


def read_pieces(pieces: Sequence[Piece]) -> pa.Table:
    batches = []
    for piece in pieces:
        with piece.file.open(read_ahead=False) as stream:
            batches.append(pa.ipc.open_file(stream).get_batch(piece.batch))
    return pa.Table.from_batches(batches).combine_chunks()


def _records(shard: Shard) -> Iterator[tuple[int, pa.Table]]:
    """Yields the shard's part of each batch, with the row of the spill file where it starts."""
    first_row = 0
    for records in shard.file.batches():
        start = max(shard.rows.start, first_row)
        stop = min(shard.rows.stop, first_row + len(records))
        if start < stop:
            yield start, records[start - first_row : stop - first_row]
        first_row += len(records)


def _listed_labels(file: SpillFile, first_row: int, count: int) -> pa.Array:
    """Returns the inventory's labels for some rows, and null for those that it does not list."""
    with suppress(FileNotFoundError):
        listed = pa.Table.from_batches(read_batches(file.inventory_rows)).combine_chunks()
        rows = pa.arange(first_row, first_row + count).cast(pa.int32())
        return listed["labels"].chunk(0).take(pc.index_in(rows, listed["row"].chunk(0)))
    return pa.nulls(count, LABELS)


def _with_leavers(outcomes: pl.DataFrame, records: pa.Table, is_listed: pa.Array) -> pl.DataFrame:
    """An unlisted device that reports nothing has left the fleet, and gets no document."""
    unlisted = ((outcomes["outcome"] == Outcome.COMPARED) & ~pl.Series(is_listed)).arg_true()
    observed = as_json(records["observed"].take(unlisted.to_arrow()))
    leavers = unlisted.filter(pl.Series(pc.match_substring_regex(observed, EMPTY_DOCUMENT)))
    return outcomes.with_columns(outcomes["outcome"].clone().scatter(leavers, Outcome.LEFT.value))


def _outcomes(listed: pl.DataFrame, first_row: int, records: pa.Table) -> pl.DataFrame:
    """Returns each record's outcome, and if it is a reject, its `FAULT_COLUMNS`."""
    own = pl.DataFrame(records.select(FAULT_COLUMNS))
    rows = pl.int_range(first_row, first_row + len(own), dtype=pl.Int32, eager=True).to_frame("row")
    settled = rows.join(listed, "row", "left", maintain_order="left")
    return settled.with_columns(
        *(own[name].fill_null(settled[name]) for name in FAULT_COLUMNS),
        outcome=pl.when(own["reason"].is_null())
        .then(pl.col("outcome").fill_null(Outcome.COMPARED.value))
        .otherwise(pl.lit(Outcome.REJECTED.value)),
    )


def _with_targets(pairs: pa.Table, position: pl.Series, targets: pa.Table) -> Iterator[pa.Table]:
    """Yields batches of the usual size. A target that several of its pairs share counts once."""
    if is_shared := position.drop_nulls().is_duplicated().any():
        order = position.arg_sort()
        pairs, position = pairs.take(order.to_arrow()), position[order]
    target_size = pl.Series(targets["size"])[position].fill_null(0) * position.is_first_distinct()
    sizes = pl.Series(pairs["size"]) + target_size
    cuts = (sizes.cum_sum() // BATCH_BYTES).diff().gt(0).arg_true()
    for start, stop in pairwise([0, *cuts, len(pairs)]):
        batch, wanted = pairs[start:stop], position[start:stop].to_arrow()
        if is_shared:
            target = pa.DictionaryArray.from_arrays(wanted, targets["target"].chunk(0))
        else:
            target = targets["target"].take(wanted).fill_null(b"{}")
        labels = (
            column.combine_chunks() for column in (targets["labels"].take(wanted), batch["labels"])
        )
        yield (
            batch.drop_columns(["target", "target_cells", "labels"])
            .append_column("target", target)
            .append_column("target_cells", targets["target_cells"].take(wanted))
            .append_column("labels", laid_over(*labels))
            .append_column("has_both", wanted.is_valid())
        )


def laid_over(below: pa.Array, above: pa.Array, owned: Collection[str] = ()) -> pa.Array:
    """Takes two columns of labels. Where `above` is not null, it alone gives the `owned` names.

    >>> below = pa.array([{"site": "lab", "model": "a"}] * 2, LABELS)
    >>> laid_over(below, pa.array([{"hall": "2"}, None], LABELS), owned=["site"]).to_pylist()
    [[('hall', '2'), ('model', 'a')], [('model', 'a'), ('site', 'lab')]]
    """
    if not (len(below.values) or owned or above.null_count):
        return above
    lower = _long(below)
    is_covered = pl.Series(above.is_valid())[lower["row"]]
    lower = lower.filter(~(pl.col("name").is_in(list(owned)) & is_covered))
    labels = pl.concat([lower, _long(above)]).unique(["row", "name"], keep="last")
    labels = labels.sort("row", "name")
    starts = starts_of(np.bincount(labels["row"], minlength=len(below)))
    names, values = (labels[name].to_arrow().cast(pa.string()) for name in ("name", "value"))
    return pa.MapArray.from_arrays(starts.astype(np.int32), names, values, LABELS)


def _long(labels: pa.Array) -> pl.DataFrame:
    entries, lengths = children(labels)
    name, value = entries.flatten()
    row = np.repeat(np.arange(len(labels)), lengths)
    return pl.DataFrame({"row": row, "name": name, "value": value})
