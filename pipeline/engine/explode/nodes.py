"""Shapes as trees in flat columns. Every scalar and container is a node, in document order.

>>> nodes = nodes_of(pa.array([b'{"rpm": n, "tags": [s, s]}'], pa.large_binary()))
>>> nodes.depth.tolist()  # the root, rpm, tags, and the two elements of tags
[0, 1, 1, 2, 2]
>>> nodes.parent.tolist()
[0, 0, 0, 2, 2]
>>> nodes.step[1:].tolist(), nodes.keys.to_pylist()
([0, 1, -1, -2], ['rpm', 'tags'])
>>> nodes.slot[nodes.is_leaf].tolist()
[0, 1, 2]
>>> [level.tolist() for level in nodes.levels]
[[0], [1, 2], [3, 4]]

Holds pairs to the limits on depth, leaves and paths. Those over one become rejects.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import Flags, Ints, spread
from pipeline.engine.explode.cutting import CLOSING_BRACKET, cut_shapes
from pipeline.report.tables import SIDES
from pipeline.rules.options import FILE_FIELDS
from pipeline.support.errors import RecordError
from pipeline.syntax.values import MAX_DEPTH, MAX_PATH_BYTES, JsonType

_OBJECT = JsonType.OBJECT.value


@dataclass(frozen=True)
class Nodes:
    document: Ints
    """Which of the shapes the node is in."""
    depth: Ints
    type: Ints
    slot: Ints
    """A scalar's number among its document's scalars. It means nothing for a container."""
    parent: Ints
    """The position of the container. A root's is its own."""
    step: Ints
    """From the parent: a member's key as a position in `keys`, or `-1 - index` for an element."""
    keys: pa.Array
    levels: list[Ints]
    """The positions at each depth, roots first."""
    is_gap: Flags

    @cached_property
    def is_container(self) -> Flags:
        return self.type >= _OBJECT

    @cached_property
    def is_leaf(self) -> Flags:
        """A node has children if the next one is deeper. A root is never a leaf."""
        return (np.diff(self.depth, append=0) <= 0) & (self.depth > 0)

    @property
    def sizes(self) -> Ints:
        """How many nodes each document has, of those that have any."""
        return np.diff(self.levels[0], append=len(self.type))

    def numbers(self) -> Ints:
        """Numbers each document's nodes from 0."""
        return np.arange(len(self.type)) - self.levels[0].repeat(self.sizes)

    def keep(self, wanted: Flags) -> "Nodes":
        """Drops the unwanted nodes, and all that lies below them."""
        wanted = wanted.copy()
        for level in self.levels[1:]:
            wanted[level] &= wanted[self.parent[level]]
        kept, new_position = np.flatnonzero(wanted), np.cumsum(wanted, dtype=np.int32) - 1
        return self._taken(kept, self.document[kept], new_position[self.parent[kept]])

    def copies(self, documents: Ints) -> tuple["Nodes", Ints]:
        """Returns the nodes of each of these documents in turn, and the origin of each node."""
        sizes = np.bincount(self.document, minlength=documents.max() + 1)
        document, origin = spread(sizes, documents)
        parent = self.parent.take(origin) + (np.arange(len(origin)) - origin).astype(np.int32)
        return self._taken(origin, document.astype(np.int32), parent), origin

    def _taken(self, node: Ints, document: Ints, parent: Ints) -> "Nodes":
        depth = self.depth.take(node)
        return Nodes(
            document=document,
            depth=depth,
            type=self.type.take(node),
            slot=self.slot.take(node),
            parent=parent,
            step=self.step.take(node),
            keys=self.keys,
            levels=_levels(depth),
            is_gap=self.is_gap.take(node),
        )

    def without_repeated_keys(self) -> "Nodes":
        """Of a key that is repeated in an object, the last value counts."""
        members = np.flatnonzero(self.step >= 0)
        parent_and_key = self.parent.take(members) * np.int64(len(self.keys))
        parent_and_key += self.step.take(members)
        # They are nearly in order already, which only the stable sort makes use of.
        ordered = np.sort(parent_and_key, kind="stable")
        if not (ordered[1:] == ordered[:-1]).any():
            return self
        wanted = np.ones(len(self.type), np.bool_)
        wanted[members] = pl.Series(parent_and_key).is_last_distinct().to_numpy()
        return self.keep(wanted)


def nodes_of(shapes: pa.Array) -> Nodes:
    tokens = cut_shapes(shapes)
    closes = tokens.kinds == CLOSING_BRACKET
    opens = (tokens.kinds >= _OBJECT) & ~closes
    depth = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32) - opens
    # Every token but a closing bracket is a node.
    token = np.flatnonzero(~closes)
    depth, type_ = depth.take(token), tokens.kinds.take(token)

    levels = _levels(depth)
    parent, step = _parents_and_indexes(levels, depth)
    is_member = (type_.take(parent) == _OBJECT) & (depth > 0)
    step[is_member] = tokens.key_codes

    roots = levels[0]
    sizes = np.diff(roots, append=len(token))
    scalars_so_far = np.cumsum(type_ < _OBJECT, dtype=np.int32)
    return Nodes(
        document=np.repeat(np.arange(len(roots), dtype=np.int32), sizes),
        depth=depth,
        type=type_,
        slot=scalars_so_far - np.repeat(scalars_so_far[roots] + 1, sizes),
        parent=parent,
        step=step,
        keys=tokens.keys,
        levels=levels,
        is_gap=tokens.is_gap.take(token),
    )


def _levels(depth: Ints) -> list[Ints]:
    deepest = int(depth.max(initial=0))
    # NumPy sorts narrow integers in linear time.
    narrow = depth.astype(np.min_scalar_type(deepest))
    order = np.argsort(narrow, kind="stable")
    below = np.arange(1, deepest + 1, dtype=narrow.dtype)
    return np.split(order, np.searchsorted(narrow, below, sorter=order))


def _parents_and_indexes(levels: list[Ints], depth: Ints) -> tuple[Ints, Ints]:
    """Returns each node's parent, and its place among its siblings as `-1 - index`.

    A first child directly follows its parent, and within a level siblings stand together.
    """
    is_first_child = np.diff(depth, prepend=0) > 0
    parent = np.empty(len(depth), np.int32)
    step = np.full(len(depth), -1, np.int32)
    parent[levels[0]] = levels[0]
    for level in levels[1:]:
        first_child = np.flatnonzero(is_first_child.take(level))
        siblings = np.diff(first_child, append=len(level))
        parent[level] = np.repeat(level.take(first_child) - 1, siblings)
        step[level] = np.repeat(first_child - 1, siblings) - np.arange(len(level))
    return parent, step


BATCH_PATH_BYTES = 16 << 20
PAIR_PATH_BYTES = 128 << 20
TOO_MANY_PATH_BYTES = RecordError(
    "too_large", f"the pair's paths add up to more than {PAIR_PATH_BYTES >> 20} MiB"
)

Faults = dict[int, RecordError]
"""By template."""


def within_limits(nodes: Nodes, max_fields: Ints) -> tuple[Nodes, Faults]:
    """Takes a limit for each template. Drops the documents of those that are too deep or large."""
    count = len(max_fields)
    is_too_deep = (nodes.depth >= MAX_DEPTH) & nodes.is_container
    faults = _too_large(nodes.document[is_too_deep], count, f"is nested deeper than {MAX_DEPTH}")
    nodes = _without(nodes, faults, count).without_repeated_keys()

    in_document, roots = np.zeros(2 * count, np.int64), nodes.levels[0]
    is_leaf = nodes.is_leaf & ~nodes.is_gap
    in_document[nodes.document[roots]] = np.add.reduceat(is_leaf, roots, dtype=np.int64)
    leaves = in_document[:count] + in_document[count:]
    too_many = {
        template: RecordError(
            "too_many_fields",
            f"more leaves than max_fields, which a rules file can raise to {FILE_FIELDS}",
            f"the pair has {leaves[template]}, the limit is {max_fields[template]}",
        )
        for template in np.flatnonzero(leaves > max_fields).tolist()
    }
    return _without(nodes, too_many, count), faults | too_many


def with_too_long_a_path(nodes: Nodes, is_too_long: Flags, count: int) -> Faults:
    fault = f"has a path over {MAX_PATH_BYTES >> 10} KiB"
    return _too_large(nodes.document[is_too_long], count, fault)


def _too_large(documents: Ints, count: int, fault: str) -> Faults:
    """Of two faulty sides, the target is named."""
    return {
        document % count: RecordError(
            "too_large", f"the {SIDES[document // count]} document {fault}"
        )
        for document in np.unique(documents)[::-1].tolist()
    }


def _without(nodes: Nodes, faults: Faults, count: int) -> Nodes:
    return nodes.keep(~np.isin(nodes.document % count, list(faults))) if faults else nodes
