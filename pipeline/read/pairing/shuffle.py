"""Cuts the spill files into shards and, with two feeds, moves each target to where it is needed.

A target is needed by the shard that has its observed record. So each spill file of targets is
written once more, as one piece for each shard that needs any of them. The documents cross the disk
a file at a time, and are never in memory together.

Below, a shard's three records need targets from the spill files 7 and 4. Its pieces, read in turn,
hold them in the order (4, 2), (7, 0), (7, 5), and `target` is each record's place in that order.

>>> outcomes = pl.DataFrame({"target_file": [7, 4, 7], "target_row": [5, 2, 0]})
>>> outcomes, needs = _needs(outcomes)
>>> {file: rows.to_list() for file, rows in needs.items()}, outcomes["target"].to_list()
({4: [2], 7: [0, 5]}, [2, 0, 1])
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import polars as pl
import pyarrow as pa

from pipeline.base.storage import Location
from pipeline.read.pairing.shard import Piece, Shard
from pipeline.read.pairing.spill import SpillFile
from pipeline.workers.pools import Workers

_TARGET_BYTES = 64 << 20
"""A spill file whose records need more than this of targets is cut into several shards."""


@dataclass(frozen=True)
class _ShuffleTask:
    targets: SpillFile
    pieces: list[pl.Series]
    """The rows that go into each piece."""


def make_shards(
    files: Sequence[SpillFile], outcomes: pl.DataFrame, workers: Workers
) -> list[Shard]:
    """`outcomes` is what `settle_ids` returns."""
    by_file = outcomes.partition_by("file", as_dict=True)
    shards: list[Shard] = []
    pieces_of_file: defaultdict[int, list[pl.Series]] = defaultdict(list)
    for number, file in enumerate(files):
        of_file = by_file.get((number,), outcomes.clear())
        if file.feed != "observed":
            shards.append(Shard(len(shards), file, range(file.length), of_file))
            continue
        for rows in _row_ranges(file.length, of_file):
            is_in_shard = pl.col("row").is_between(rows.start, rows.stop, closed="left")
            of_shard, needs = _needs(of_file.filter(is_in_shard))
            pieces = []
            for target_file, target_rows in needs.items():
                pieces.append(
                    Piece(_shuffled(files[target_file]), len(pieces_of_file[target_file]))
                )
                pieces_of_file[target_file].append(target_rows)
            shards.append(Shard(len(shards), file, rows, of_shard, pieces))
    tasks = [
        _ShuffleTask(files[target_file], pieces) for target_file, pieces in pieces_of_file.items()
    ]
    workers.map("joining the feeds", _write_pieces, tasks)
    return shards


def _row_ranges(length: int, outcomes: pl.DataFrame) -> list[range]:
    """Starts a new range each time that the targets so far pass a multiple of `_TARGET_BYTES`."""
    multiple = pl.col("target_size").cum_sum() // _TARGET_BYTES
    # The first row has none before it, so it compares as null and is not kept.
    starts = outcomes.drop_nulls("target_file").filter(multiple != multiple.shift())["row"]
    return [range(start, stop) for start, stop in pairwise([0, *starts, length])]


def _needs(outcomes: pl.DataFrame) -> tuple[pl.DataFrame, dict[int, pl.Series]]:
    """Returns the outcomes with `target`, and for each spill file the rows needed from it."""
    place = ["target_file", "target_row"]
    needed = outcomes.select(place).drop_nulls().unique().sort(place).with_row_index("target")
    outcomes = outcomes.join(needed, place, "left", maintain_order="left")
    by_file = needed.partition_by("target_file", as_dict=True)
    needs = {file: rows["target_row"] for (file,), rows in by_file.items()}
    return outcomes.drop("file", "target_size", *place, strict=False), needs


def _shuffled(targets: SpillFile) -> Location:
    return targets.location.suffixed(".shuffled")


def _write_pieces(task: _ShuffleTask) -> None:
    batches = (batch.select(["target", "labels", "size"]) for batch in task.targets.batches())
    targets = pa.concat_tables(batches).combine_chunks().to_batches()[0]
    with (
        _shuffled(task.targets).create() as stream,
        pa.ipc.new_file(stream, targets.schema) as file,
    ):
        for rows in task.pieces:
            file.write_batch(targets.take(rows.to_numpy()))
