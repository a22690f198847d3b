"""Finds the groups of peers and their rules. Also has the scratch files of the later passes."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.engine.arrays import Ints, encode_objects
from pipeline.engine.batch_rules import overrides_of
from pipeline.engine.columns import side_to_json
from pipeline.engine.explode.cutting import count_leaves
from pipeline.read.outcomes import FeedTally
from pipeline.read.pairing.shards import Shard, open_shard
from pipeline.rules.book import OverrideBits
from pipeline.rules.files import unpack_rulebook
from pipeline.support.storage import Location
from pipeline.support.workers import Workers

_GroupKey = tuple[str, ...]
"""The values of the `--peers-by` labels."""
_Members = tuple[list[int], OverrideBits]
"""The leaf count of each device found so far in a group, and the overrides that they all have."""


class PeerGroup(NamedTuple):
    number: int
    voters: int
    """The devices that may vote. The engine may still reject some."""
    stubs: int
    """The devices with too few leaves to vote, as where an export only says "unreachable"."""
    min_leaves: int
    overrides: OverrideBits
    """The overrides that apply to every device of the group. Votes are counted under these."""

    @classmethod
    def of(cls, number: int, leaves: Sequence[int], overrides: OverrideBits) -> "PeerGroup":
        """Counts voters and stubs. Among 3 or more, a stub has under half the median of leaves."""
        leaves = [count for count in leaves if count]
        min_leaves = math.ceil(statistics.median(leaves) / 2) if len(leaves) > 2 else 1
        voters = sum(count >= min_leaves for count in leaves)
        return cls(number, voters, len(leaves) - voters, min_leaves, overrides)


NO_GROUP = PeerGroup(-1, 0, 0, 0, 0)


@dataclass(frozen=True)
class ShardGroups:
    labels: tuple[str, ...]
    by_key: dict[_GroupKey, PeerGroup]

    def encode(self, batch: pa.Table) -> tuple[Ints, list[PeerGroup]]:
        """Returns a code for each device's group, and the groups."""
        codes, keys = encode_objects(_group_keys(batch, self.labels))
        return codes, [NO_GROUP if key is None else self.by_key[key] for key in keys]


class FleetGroups(NamedTuple):
    by_key: dict[_GroupKey, PeerGroup]
    """The groups, in the order of their numbers."""
    of_shards: list[ShardGroups]
    key_of_device: dict[str, _GroupKey]
    """The group of each of the `devices` given to `find_groups`."""


@dataclass(frozen=True)
class _FindTask:
    shard: Shard
    labels: tuple[str, ...]
    rules: bytes
    devices: frozenset[str]


def find_groups(
    shards: Sequence[Shard],
    labels: tuple[str, ...],
    rules: bytes,
    devices: frozenset[str],
    workers: Workers,
) -> FleetGroups:
    """Finds and numbers the groups of the fleet, and looks up the group of each of `devices`."""
    tasks = [_FindTask(shard, labels, rules, devices) for shard in shards]
    found = workers.map("finding peers", _find_in_shard, tasks)
    in_fleet = dict[_GroupKey, _Members]()
    for key, members in chain.from_iterable(of_shard.items() for of_shard, _ in found):
        _add_members(in_fleet, key, members)
    groups = {key: PeerGroup.of(n, *in_fleet[key]) for n, key in enumerate(sorted(in_fleet))}
    return FleetGroups(
        groups,
        [ShardGroups(labels, {key: groups[key] for key in of_shard}) for of_shard, _ in found],
        dict(chain.from_iterable(keys.items() for _, keys in found)),
    )


def _find_in_shard(task: _FindTask) -> tuple[dict[_GroupKey, _Members], dict[str, _GroupKey]]:
    book = unpack_rulebook(task.rules)
    groups, key_of_device = dict[_GroupKey, _Members](), dict[str, _GroupKey]()
    for batch, _ in open_shard(task.shard, FeedTally()):
        keys, ids = _group_keys(batch, task.labels), batch["doc_id"].to_pylist()
        columns = count_observed_leaves(batch).tolist(), overrides_of(batch, book)
        for key, doc_id, leaves, overrides in zip(keys, ids, *columns, strict=True):
            if key is not None:
                _add_members(groups, key, ([leaves], overrides))
                if doc_id in task.devices:
                    key_of_device[doc_id] = key
    return groups, key_of_device


def _add_members(groups: dict[_GroupKey, _Members], key: _GroupKey, more: _Members) -> None:
    leaves, overrides = groups.get(key, ([], more[1]))
    leaves += more[0]
    groups[key] = leaves, overrides & more[1]


def count_observed_leaves(batch: pa.Table) -> Ints:
    return count_leaves(side_to_json(batch["observed"]))


def label_values(batch: pa.Table, name: str) -> pa.ChunkedArray:
    return pc.map_lookup(batch["labels"], pa.scalar(name), "first")


def _group_keys(batch: pa.Table, labels: tuple[str, ...]) -> Iterator[_GroupKey | None]:
    """Yields each device's group key, or None if the device is silent or lacks a label."""
    columns = (label_values(batch, name).to_pylist() for name in labels)
    for is_silent, *values in zip(batch["is_silent"].to_pylist(), *columns, strict=True):
        yield None if is_silent or None in values else tuple(values)


_BUFFER_BYTES = 16 << 20
"""Rows are buffered up to this size, so that a partition is not many small reads from a bucket."""
_IPC_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class ScratchPartition(NamedTuple):
    file: Location
    batches: list[int]

    def read(self) -> Iterator[pa.RecordBatch]:
        with self.file.open(read_ahead=False) as stream:
            yield from map(pa.ipc.open_file(stream).get_batch, self.batches)


class PartitionWriter(ExitStack):
    """Writes one scratch file in numbered partitions, each of which can be read by itself."""

    def __init__(self, file: Location, schema: pa.Schema) -> None:
        super().__init__()
        self._batches = defaultdict[int, list[int]](list)
        self._file, self._schema = file, schema
        self._pending, self._size = defaultdict[int, list[pa.Table]](list), 0
        self._writer = self.enter_context(
            pa.ipc.new_file(self.enter_context(file.create()), schema, options=_IPC_OPTIONS)
        )

    def write(self, rows: pl.DataFrame) -> None:
        """Writes rows that have the schema's columns and a `partition` number."""
        rows = rows.select(*self._schema.names, "partition").sort("partition")
        table = rows.drop("partition").cast({pl.Enum: pl.String}).to_arrow().cast(self._schema)
        start = 0
        for length, partition in rows["partition"].rle().struct.unnest().rows():
            self._pending[partition].append(table.slice(start, length))
            start += length
        self._size += table.nbytes
        if self._size >= _BUFFER_BYTES:
            self._flush()

    def finish(self) -> dict[int, ScratchPartition]:
        self._flush()
        return {n: ScratchPartition(self._file, batches) for n, batches in self._batches.items()}

    def _flush(self) -> None:
        for partition, tables in self._pending.items():
            self._batches[partition].append(self._writer.stats.num_record_batches)
            self._writer.write_table(pa.concat_tables(tables).combine_chunks())
        self._pending.clear()
        self._size = 0
