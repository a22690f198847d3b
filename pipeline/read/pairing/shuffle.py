"""Shards: ranges of a part, each with all that it needs to be compared by itself.

With two feeds, every target is delivered to the shard that has its observed record. So the
documents cross the disk once more, a part at a time, and are never in memory together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import polars as pl
import pyarrow as pa

from pipeline.base.storage import Location
from pipeline.read.pairing.spill import Part
from pipeline.workers.pools import Workers

_TARGET_BYTES = 64 << 20
"""A part whose records need more than this of targets is cut into several shards."""


@dataclass(frozen=True)
class Shard:
    number: int
    part: Part
    rows: range
    roster: pl.DataFrame
    """The `outcome` of rows as the ledger has it, and in feeds the position of their `target`."""
    parcels: Sequence[tuple[Location, int]] = ()
    """The files and batches that hold its targets, in order."""

    def targets(self) -> pa.Table:
        batches = []
        for location, index in self.parcels:
            with location.open(read_ahead=False) as stream:
                batches.append(pa.ipc.open_file(stream).get_batch(index))
        return pa.Table.from_batches(batches).combine_chunks()


@dataclass(frozen=True)
class _Delivery:
    part: Part
    parcels: list[pl.Series]
    location: Location


def make_shards(parts: Sequence[Part], ledger: pl.DataFrame, workers: Workers) -> list[Shard]:
    rosters = ledger.partition_by("part", as_dict=True)
    shards: list[Shard] = []
    deliveries: dict[int, _Delivery] = {}
    for number, part in enumerate(parts):
        roster = rosters.get((number,), ledger.clear())
        for rows in _ranges(part, roster):
            own = roster.filter(pl.col("row").is_between(rows.start, rows.stop, closed="left"))
            shard = Shard(len(shards), part, rows, own)
            shards.append(
                _with_orders(shard, parts, deliveries) if part.feed == "observed" else shard
            )
    workers.map("joining the feeds", _deliver, list(deliveries.values()))
    return shards


def _ranges(part: Part, roster: pl.DataFrame) -> list[range]:
    starts = [0]
    if part.feed == "observed":
        load = pl.col("target_size").cum_sum() // _TARGET_BYTES
        met = roster.drop_nulls("target_part")
        starts += met.filter(load != load.shift())["row"].to_list()
    return [range(start, stop) for start, stop in pairwise([*starts, part.length])]


def _with_orders(shard: Shard, parts: Sequence[Part], deliveries: dict[int, _Delivery]) -> Shard:
    """Adds a parcel to the delivery of each part that has targets for this shard."""
    where = ["target_part", "target_row"]
    wanted = shard.roster.select(where).drop_nulls().unique().sort(where).with_row_index("target")
    parcels = []
    for order in wanted.partition_by("target_part"):
        number = order["target_part"][0]
        if number not in deliveries:
            deliveries[number] = _Delivery(
                parts[number], [], parts[number].location.suffixed(".out")
            )
        delivery = deliveries[number]
        parcels.append((delivery.location, len(delivery.parcels)))
        delivery.parcels.append(order["target_row"])
    roster = shard.roster.join(wanted, where, "left", maintain_order="left")
    return replace(shard, roster=roster.select("row", "outcome", "target"), parcels=parcels)


def _deliver(delivery: _Delivery) -> None:
    batches = (batch.select(["target", "labels", "size"]) for batch in delivery.part.batches())
    targets = pa.concat_tables(batches).combine_chunks().to_batches()[0]
    with delivery.location.create() as stream, pa.ipc.new_file(stream, targets.schema) as file:
        for rows in delivery.parcels:
            file.write_batch(targets.take(rows.to_numpy()))
