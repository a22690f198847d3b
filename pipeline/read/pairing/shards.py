"""Cuts the spill files into shards and, with two feeds, shuffles each target to its shard.

A shard is some rows of a spill file, with all that they need to be compared by themselves. A target
is needed by the shard that has its observed record. So each spill file of targets is written once
more, in pieces by shard. The documents cross the disk a file at a time, and are never in memory
together.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.engine.arrays import offsets_of
from pipeline.engine.columns import flatten_lists, side_to_json
from pipeline.read.files.units import BATCH_BYTES
from pipeline.read.outcomes import REJECTIONS, FeedTally, Outcome
from pipeline.read.pairing.batch import ERROR_COLUMNS, LABELS, SpillFile, read_batches
from pipeline.support.storage import Location
from pipeline.support.workers import Workers
from pipeline.syntax.values import EMPTY_DOCUMENT

TARGET_BYTES = 64 << 20
"""About the most bytes of targets that a shard needs, a piece holds, or a task reads."""
MAX_FAN_OUT = 128
"""Into how many spans of shards one pass of the shuffle may split its targets."""
_TARGET_ROW_ID = ["target_file", "target_row"]
_REJECTIONS = pl.DataFrame(
    {"outcome": outcome.value} | {name: getattr(error, name) for name in ERROR_COLUMNS}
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


def make_shards(
    files: Sequence[SpillFile], outcomes: pl.DataFrame, scratch: Location, workers: Workers
) -> list[Shard]:
    """Returns the shards, each with its targets. `outcomes` is what `settle_ids` returns."""
    by_file = outcomes.partition_by("file", as_dict=True)
    has_targets = any(file.feed == "target" for file in files)
    standalone: list[Shard] = []
    joined: list[Shard] = []
    routes: list[pl.DataFrame] = []
    for number, file in enumerate(files):
        of_file = by_file.pop((number,), outcomes.clear())
        if file.feed != "observed" or not has_targets:
            rows, of_shard = range(file.length), of_file["row", "outcome"]
            standalone.append(Shard(len(standalone) + len(joined), file, rows, of_shard))
            continue
        for rows in _row_ranges(file.length, of_file):
            is_in_shard = pl.col("row").is_between(rows.start, rows.stop, closed="left")
            of_shard, needs = _needed_targets(of_file.filter(is_in_shard))
            routes.append(needs.with_columns(shard=pl.lit(len(joined), pl.Int32)))
            joined.append(Shard(len(standalone) + len(joined), file, rows, of_shard))
    pieces = _shuffle_targets(files, routes, scratch, workers) if routes else {}
    joined = [replace(shard, pieces=pieces.get(n, ())) for n, shard in enumerate(joined)]
    return sorted(standalone + joined, key=lambda shard: shard.number)


def _row_ranges(length: int, outcomes: pl.DataFrame) -> list[range]:
    """Starts a new range each time that the targets so far pass a multiple of `TARGET_BYTES`."""
    size = pl.col("target_size").cast(pl.Int64)
    if outcomes.unique(_TARGET_ROW_ID).select(size.sum()).item() <= TARGET_BYTES:
        return [range(length)]
    multiple = size.cum_sum() // TARGET_BYTES
    # The first row has none before it, so it compares as null and is not kept.
    starts = outcomes.drop_nulls("target_file").filter(multiple != multiple.shift())["row"]
    return [range(start, stop) for start, stop in pairwise([0, *starts, length])]


def _needed_targets(outcomes: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the outcomes with `target`, and the file and row of each target that a shard needs.

    The shard's pieces hold the targets in that order, and `target` is a position in it.

    >>> routes = pl.DataFrame({"target_file": [7, 4, 7], "target_row": [5, 2, 0]})
    >>> outcomes, needed = _needed_targets(routes)
    >>> needed.rows(), outcomes["target"].to_list()
    ([(4, 2), (7, 0), (7, 5)], [2, 0, 1])
    """
    needed = outcomes.select(_TARGET_ROW_ID).drop_nulls().unique().sort(_TARGET_ROW_ID)
    outcomes = outcomes.join(
        needed.with_row_index("target"), _TARGET_ROW_ID, "left", maintain_order="left"
    )
    return outcomes.drop("file", "target_size", *_TARGET_ROW_ID, strict=False), needed


@dataclass(frozen=True)
class _ShuffleTask:
    """One task of a pass. The first pass reads spill files, and any later one reads pieces."""

    source: tuple[SpillFile, pl.DataFrame] | Sequence[Piece]
    """With a spill file, each `target_row` and the `shard` that needs it."""
    span: int
    out: Location


def _shuffle_targets(
    files: Sequence[SpillFile], routes: list[pl.DataFrame], scratch: Location, workers: Workers
) -> dict[int, list[Piece]]:
    """Shuffles the targets by `routes`, one table for each shard. Returns each shard's pieces."""
    by_file = pl.concat(routes).partition_by("target_file", as_dict=True, include_key=False)
    sources: list[tuple[SpillFile, pl.DataFrame] | Sequence[Piece]]
    sources = [(files[file], by_file[file,]) for (file,) in sorted(by_file)]
    for span in _spans(len(routes)):
        tasks = [
            _ShuffleTask(source, span, scratch / f"shuffled-{span}-{n}")
            for n, source in enumerate(sources)
        ]
        pieces: defaultdict[int, list[Piece]] = defaultdict(list)
        for written in workers.map("joining the feeds", _write_pieces, tasks):
            for group, piece in written:
                pieces[group].append(piece)
        sources = [bundle for of_group in pieces.values() for bundle in _bundle_pieces(of_group)]
    return pieces


def _spans(shards: int) -> list[int]:
    """Returns for each pass of the shuffle how many neighbouring shards share a piece.

    With many shards, a piece for each from every file would be countless and tiny. The targets then
    go in several passes, as in a radix sort: first to a span of shards, and then to a narrower one.

    >>> _spans(100), _spans(10_000)
    ([1], [100, 1])
    """
    passes = next(levels for levels in count(1) if MAX_FAN_OUT**levels >= shards)
    fan_out = math.ceil(shards ** (1 / passes))
    return [fan_out**power for power in reversed(range(passes))]


def _bundle_pieces(pieces: list[Piece]) -> Iterator[list[Piece]]:
    start = size = 0
    for stop, piece in enumerate(pieces, start=1):
        if (size := size + piece.size) >= TARGET_BYTES or stop == len(pieces):
            yield pieces[start:stop]
            start, size = stop, 0


def _write_pieces(task: _ShuffleTask) -> list[tuple[int, Piece]]:
    """Returns each piece with the number of its span. The targets of a shard stay in order."""
    if isinstance(task.source, tuple):
        spill, routes = task.source
        names = ["target", "target_cells", "labels", "size"]
        targets = pa.concat_tables(one.select(names) for one in spill.batches()).combine_chunks()
    else:
        targets = _read_pieces(task.source)
        routes = pl.DataFrame(targets.select(["shard"])).with_row_index("target_row")
        targets = targets.drop_columns("shard")
    routes = routes.with_columns(size=pl.Series(targets["size"])[routes["target_row"]])
    routes = routes.sort("shard", maintain_order=True).with_columns(
        group=pl.col("shard") // task.span, multiple=pl.col("size").cum_sum() // TARGET_BYTES
    )
    written: list[tuple[int, Piece]] = []
    schema = targets.schema.append(pa.field("shard", pa.int32()))
    with task.out.create() as stream, pa.ipc.new_file(stream, schema) as file:
        for partition in routes.partition_by("group", "multiple"):
            rows = targets.take(partition["target_row"].to_arrow())
            file.write_table(rows.append_column("shard", partition["shard"].to_arrow()))
            piece = Piece(task.out, len(written), int(partition["size"].sum()))
            written.append((partition["group"][0], piece))
    return written


def open_shard(shard: Shard, tally: FeedTally) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Yields batches of pairs, each with some rejects, and counts what becomes of the others.

    A pair says whether it `has_both` a target record and an observed one.
    """
    targets = _read_pieces(shard.pieces) if shard.pieces else None
    settled = shard.outcomes.cast({"outcome": pl.String}).join(_REJECTIONS, "outcome", "left")
    for first_row, records in _read_records(shard):
        outcomes = _record_outcomes(settled, first_row, records)
        if shard.file.listed_labels is not None:
            above = _listed_labels(shard.file, first_row, len(records))
            labels = _merge_labels(
                records["labels"].combine_chunks(), above, shard.file.listed_labels
            )
            records = records.drop_columns("labels").append_column("labels", labels)
            outcomes = _mark_leavers(outcomes, records, is_listed=above.is_valid())
        is_reject, outcome = outcomes["reason"].is_not_null(), outcomes["outcome"]
        for name, number in outcome.filter(~is_reject).value_counts().iter_rows():
            tally.outcomes[Outcome(name)] += number
        unused = records["doc_id"].filter((outcome == Outcome.UNUSED).to_arrow())
        tally.unused_targets += (doc_id.as_py() for doc_id in unused)

        rejects = records.select(["source", "record", "doc_id", "labels"])
        rejects = rejects.filter(is_reject.to_arrow())
        for name in ERROR_COLUMNS:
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


def _read_pieces(pieces: Sequence[Piece]) -> pa.Table:
    batches = []
    for piece in pieces:
        with piece.file.open(read_ahead=False) as stream:
            batches.append(pa.ipc.open_file(stream).get_batch(piece.batch))
    return pa.Table.from_batches(batches).combine_chunks()


def _read_records(shard: Shard) -> Iterator[tuple[int, pa.Table]]:
    """Yields the shard's rows of each batch, with the row of the spill file where they start."""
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


def _mark_leavers(outcomes: pl.DataFrame, records: pa.Table, is_listed: pa.Array) -> pl.DataFrame:
    """Marks as `LEFT` each unlisted device that reports nothing, so that it gets no document."""
    unlisted = ((outcomes["outcome"] == Outcome.COMPARED) & ~pl.Series(is_listed)).arg_true()
    observed = side_to_json(records["observed"].take(unlisted.to_arrow()))
    leavers = unlisted.filter(pl.Series(pc.match_substring_regex(observed, EMPTY_DOCUMENT)))
    return outcomes.with_columns(outcomes["outcome"].clone().scatter(leavers, Outcome.LEFT.value))


def _record_outcomes(settled: pl.DataFrame, first_row: int, records: pa.Table) -> pl.DataFrame:
    """Returns each record's outcome, and if it is a reject, its `ERROR_COLUMNS`."""
    own = pl.DataFrame(records.select(ERROR_COLUMNS))
    rows = pl.int_range(first_row, first_row + len(own), dtype=pl.Int32, eager=True).to_frame("row")
    joined = rows.join(settled, "row", "left", maintain_order="left")
    return joined.with_columns(
        *(own[name].fill_null(joined[name]) for name in ERROR_COLUMNS),
        outcome=pl.when(own["reason"].is_null())
        .then(pl.col("outcome").fill_null(Outcome.COMPARED.value))
        .otherwise(pl.lit(Outcome.REJECTED.value)),
    )


def _with_targets(pairs: pa.Table, position: pl.Series, targets: pa.Table) -> Iterator[pa.Table]:
    """Adds targets to pairs, and yields batches of the usual size. A shared target counts once."""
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
        target_labels = targets["labels"].take(wanted).combine_chunks()
        yield (
            batch.drop_columns(["target", "target_cells", "labels"])
            .append_column("target", target)
            .append_column("target_cells", targets["target_cells"].take(wanted))
            .append_column("labels", _merge_labels(target_labels, batch["labels"].combine_chunks()))
            .append_column("has_both", wanted.is_valid())
        )


def _merge_labels(below: pa.Array, above: pa.Array, owned: Collection[str] = ()) -> pa.Array:
    """Merges two columns of labels. Where `above` is not null, it alone gives the `owned` names.

    >>> below = pa.array([{"site": "lab", "model": "a"}] * 2, LABELS)
    >>> _merge_labels(below, pa.array([{"hall": "2"}, None], LABELS), owned=["site"]).to_pylist()
    [[('hall', '2'), ('model', 'a')], [('model', 'a'), ('site', 'lab')]]
    """
    if not (len(below.values) or owned or above.null_count):
        return above
    lower = _explode_labels(below)
    is_covered = pl.Series(above.is_valid())[lower["row"]]
    lower = lower.filter(~(pl.col("name").is_in(list(owned)) & is_covered))
    labels = pl.concat([lower, _explode_labels(above)]).unique(["row", "name"], keep="last")
    labels = labels.sort("row", "name")
    starts = offsets_of(np.bincount(labels["row"], minlength=len(below)))
    names, values = (labels[name].to_arrow().cast(pa.string()) for name in ("name", "value"))
    return pa.MapArray.from_arrays(starts.astype(np.int32), names, values, LABELS)


def _explode_labels(labels: pa.Array) -> pl.DataFrame:
    entries, lengths = flatten_lists(labels)
    name, value = entries.flatten()
    row = np.repeat(np.arange(len(labels)), lengths)
    return pl.DataFrame({"row": row, "name": name, "value": value})
