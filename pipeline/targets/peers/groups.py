"""A scratch file whose rows are in numbered parts, each of which can be read by itself.

Finds the groups of peers, and the rules that hold for each as a whole.
"""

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
from pipeline.engine.columns import as_json
from pipeline.engine.explode.cutting import count_leaves
from pipeline.read.outcomes import FeedTally
from pipeline.read.pairing.shards import Shard, open_shard
from pipeline.rules.book import Overrides, rulebook_of
from pipeline.support.storage import Location
from pipeline.support.workers import Workers

_BYTES_AT_ONCE = 16 << 20
"""Rows wait until they take so many, so that a part is not countless small reads from a bucket."""
_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


class Part(NamedTuple):
    file: Location
    batches: list[int]

    def read(self) -> Iterator[pa.RecordBatch]:
        with self.file.open(read_ahead=False) as stream:
            yield from map(pa.ipc.open_file(stream).get_batch, self.batches)


class PartWriter(ExitStack):
    def __init__(self, file: Location, schema: pa.Schema) -> None:
        super().__init__()
        self._batches = defaultdict[int, list[int]](list)
        self._file, self._schema = file, schema
        self._pending, self._size = defaultdict[int, list[pa.Table]](list), 0
        self._writer = self.enter_context(
            pa.ipc.new_file(self.enter_context(file.create()), schema, options=_OPTIONS)
        )

    def write(self, rows: pl.DataFrame) -> None:
        """Takes the columns of the schema, and each row's `part`."""
        rows = rows.select(*self._schema.names, "part").sort("part").cast({pl.Enum: pl.String})
        table, start = rows.drop("part").to_arrow().cast(self._schema), 0
        for length, part in rows["part"].rle().struct.unnest().rows():
            self._pending[part].append(table.slice(start, length))
            start += length
        self._size += table.nbytes
        if self._size >= _BYTES_AT_ONCE:
            self._flush()

    def finish(self) -> dict[int, Part]:
        self._flush()
        return {number: Part(self._file, batches) for number, batches in self._batches.items()}

    def _flush(self) -> None:
        for part, tables in self._pending.items():
            self._batches[part].append(self._writer.stats.num_record_batches)
            self._writer.write_table(pa.concat_tables(tables).combine_chunks())
        self._pending.clear()
        self._size = 0


Key = tuple[str, ...]
"""The values of the labels that make a group."""
_Members = tuple[list[int], Overrides]
"""The leaves of each device that has been found of a group, and the overrides that all have."""


class Group(NamedTuple):
    number: int
    voters: int
    """The engine may yet reject some."""
    stubs: int
    """The devices with too few leaves to vote, as where an export only says "unreachable"."""
    fewest_leaves: int
    overrides: Overrides
    """Those that apply to all of its devices, by which it votes."""

    @classmethod
    def of(cls, number: int, leaves: Sequence[int], overrides: Overrides) -> "Group":
        """A stub has under half the median's leaves. Of two devices, neither is taken for one."""
        leaves = [count for count in leaves if count]
        fewest = math.ceil(statistics.median(leaves) / 2) if len(leaves) > 2 else 1
        voters = sum(count >= fewest for count in leaves)
        return cls(number, voters, len(leaves) - voters, fewest, overrides)


NO_GROUP = Group(-1, 0, 0, 0, 0)


@dataclass(frozen=True)
class Groups:
    """Those of one shard."""

    labels: tuple[str, ...]
    by_key: dict[Key, Group]

    def of(self, batch: pa.Table) -> tuple[Ints, list[Group]]:
        """Returns a code for each device's group, and the groups."""
        codes, keys = encode_objects(_keys(batch, self.labels))
        return codes, [NO_GROUP if key is None else self.by_key[key] for key in keys]


class AllGroups(NamedTuple):
    by_key: dict[Key, Group]
    """In the order of their numbers."""
    of_shards: list[Groups]
    key_of_device: dict[str, Key]
    """For the devices that were asked about."""


@dataclass(frozen=True)
class _Task:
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
) -> AllGroups:
    """Also finds the groups of some `devices`."""
    tasks = [_Task(shard, labels, rules, devices) for shard in shards]
    found = workers.map("finding peers", _find, tasks)
    everywhere = dict[Key, _Members]()
    for key, members in chain.from_iterable(of_shard.items() for of_shard, _ in found):
        _add(everywhere, key, members)
    groups = {key: Group.of(n, *everywhere[key]) for n, key in enumerate(sorted(everywhere))}
    return AllGroups(
        groups,
        [Groups(labels, {key: groups[key] for key in of_shard}) for of_shard, _ in found],
        dict(chain.from_iterable(keys.items() for _, keys in found)),
    )


def _find(task: _Task) -> tuple[dict[Key, _Members], dict[str, Key]]:
    book, groups, key_of_device = rulebook_of(task.rules), dict[Key, _Members](), dict[str, Key]()
    for batch, _ in open_shard(task.shard, FeedTally()):
        columns = batch["doc_id"].to_pylist(), leaves_of(batch).tolist(), overrides_of(batch, book)
        for key, doc_id, leaves, overrides in zip(_keys(batch, task.labels), *columns, strict=True):
            if key is not None:
                _add(groups, key, ([leaves], overrides))
                if doc_id in task.devices:
                    key_of_device[doc_id] = key
    return groups, key_of_device


def _add(groups: dict[Key, _Members], key: Key, more: _Members) -> None:
    leaves, overrides = groups.get(key, ([], more[1]))
    leaves += more[0]
    groups[key] = leaves, overrides & more[1]


def leaves_of(batch: pa.Table) -> Ints:
    return count_leaves(as_json(batch["observed"]))


def label_of(batch: pa.Table, name: str) -> pa.ChunkedArray:
    return pc.map_lookup(batch["labels"], pa.scalar(name), "first")


def _keys(batch: pa.Table, labels: tuple[str, ...]) -> Iterator[Key | None]:
    """A device that is silent, or lacks one of the labels, is in no group."""
    columns = (label_of(batch, name).to_pylist() for name in labels)
    for is_silent, *values in zip(batch["is_silent"].to_pylist(), *columns, strict=True):
        yield None if is_silent or None in values else tuple(values)
