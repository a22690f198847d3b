"""Finds the groups of peers, and the rules that hold for each as a whole."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays.codes import Ints, encode_objects
from pipeline.engine.batch_rules import overrides_of
from pipeline.read.outcomes import FeedTally
from pipeline.read.pairing.shard import Shard, open_shard
from pipeline.rules.book import Overrides
from pipeline.rules.files import rulebook_of
from pipeline.workers.pools import Workers

Key = tuple[str, ...]
"""The values of the labels that make a group."""
_Members = tuple[int, Overrides]
"""How many devices of a group have been found, and the overrides that they have in common."""


class Group(NamedTuple):
    number: int
    devices: int
    """Those that reported. The engine may yet reject some."""
    overrides: Overrides
    """Those that apply to all of its devices, by which it votes."""


NO_GROUP = Group(-1, 0, 0)


@dataclass(frozen=True)
class Groups:
    """Those of one shard."""

    labels: tuple[str, ...]
    by_key: dict[Key, Group]

    def of(self, batch: pa.Table) -> tuple[Ints, list[Group]]:
        """Returns a code for each device's group, and the groups."""
        codes, keys = encode_objects(_keys(batch, self.labels))
        return codes, [NO_GROUP if key is None else self.by_key[key] for key in keys]


@dataclass(frozen=True)
class _Task:
    shard: Shard
    labels: tuple[str, ...]
    rules: str


def find_groups(
    shards: Sequence[Shard], labels: tuple[str, ...], rules: str, workers: Workers
) -> tuple[list[Key], list[Groups]]:
    """Returns the key of each group by its number, and the groups of each shard."""
    found = workers.map("finding peers", _find, [_Task(shard, labels, rules) for shard in shards])
    everywhere = dict[Key, _Members]()
    for key, members in chain.from_iterable(of_shard.items() for of_shard in found):
        _add(everywhere, key, members)
    keys = sorted(everywhere)
    groups = {key: Group(number, *everywhere[key]) for number, key in enumerate(keys)}
    return keys, [Groups(labels, {key: groups[key] for key in of_shard}) for of_shard in found]


def _find(task: _Task) -> dict[Key, _Members]:
    book, groups = rulebook_of(task.rules), dict[Key, _Members]()
    for batch, _ in open_shard(task.shard, FeedTally()):
        alike = Counter(zip(_keys(batch, task.labels), overrides_of(batch, book), strict=True))
        for (key, overrides), devices in alike.items():
            if key is not None:
                _add(groups, key, (devices, overrides))
    return groups


def _add(groups: dict[Key, _Members], key: Key, more: _Members) -> None:
    devices, overrides = groups.get(key, (0, more[1]))
    groups[key] = devices + more[0], overrides & more[1]


def label_of(batch: pa.Table, name: str) -> pa.ChunkedArray:
    return pc.map_lookup(batch["labels"], pa.scalar(name), "first")


def _keys(batch: pa.Table, labels: tuple[str, ...]) -> Iterator[Key | None]:
    """A device that is silent, or lacks one of the labels, is in no group."""
    columns = (label_of(batch, name).to_pylist() for name in labels)
    for is_silent, *values in zip(batch["is_silent"].to_pylist(), *columns, strict=True):
        yield None if is_silent or None in values else tuple(values)
