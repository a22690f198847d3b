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
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Bytes, Flags, Ints, starts_of
from pipeline.base.vocabulary import JsonType
from pipeline.engine.explode.cutting import CLOSING_BRACKET, cut_shapes
from pipeline.engine.explode.documents import Mark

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
    is_guarded: Flags | None = None
    """Where the file's options hold in place of the record's own, if anywhere: see `guards`."""
    first_position: Ints | None = None
    """Once some nodes have been dropped: where each stood before."""
    marks: Bytes | None = None
    """If any node has one: the `Mark` of each, or 0."""
    as_written: Ints | None = None
    """With marks: for each of all `positions`, that of the node which the document had there."""

    @cached_property
    def positions(self) -> Ints:
        """Where each node stands among all those of the shapes, dropped ones included."""
        return np.arange(len(self.type)) if self.first_position is None else self.first_position

    @cached_property
    def is_container(self) -> Flags:
        return self.type >= _OBJECT

    @cached_property
    def is_leaf(self) -> Flags:
        """A node has children if the next one is deeper. A root is never a leaf."""
        return (np.diff(self.depth, append=0) <= 0) & (self.depth > 0)

    def are_marked(self, mark: Mark) -> Flags:
        return np.zeros(len(self.type), np.bool_) if self.marks is None else self.marks == mark

    def lie_below(self, flags: Flags) -> Flags:
        """Returns whether each node lies in one of the flagged containers."""
        below = np.zeros_like(flags)
        for level in self.levels[1:]:
            parent = self.parent.take(level)
            below[level] = below.take(parent) | flags.take(parent)
        return below

    def numbers(self) -> Ints:
        """Numbers each document's nodes from 0, as it was written. Dropped ones count too."""
        position = self.positions if self.as_written is None else self.as_written[self.positions]
        roots = self.levels[0]
        return np.subtract(position, position[roots].repeat(np.diff(roots, append=len(position))))

    def keep(self, wanted: Flags) -> "Nodes":
        """Drops the unwanted nodes, and all that lies below them."""
        if wanted.all():
            return self
        wanted = wanted.copy()
        for level in self.levels[1:]:
            wanted[level] &= wanted[self.parent[level]]
        kept = np.flatnonzero(wanted)
        new_position = np.cumsum(wanted, dtype=np.int32) - 1
        return Nodes(
            document=self.document[kept],
            depth=self.depth[kept],
            type=self.type[kept],
            slot=self.slot[kept],
            parent=new_position[self.parent[kept]],
            step=self.step[kept],
            keys=self.keys,
            levels=_levels(self.depth[kept]),
            is_guarded=None if self.is_guarded is None else self.is_guarded[kept],
            first_position=self.positions[kept],
            marks=None if self.marks is None else self.marks[kept],
            as_written=self.as_written,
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

    def without_null_members(self, where: Flags) -> "Nodes":
        is_null_member = (self.type == JsonType.NULL.value) & (self.step >= 0)
        return self.keep(~(is_null_member & where))


def nodes_of(shapes: pa.Array) -> Nodes:
    tokens = cut_shapes(shapes)
    _, closes, depth = _brackets(tokens.kinds)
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
    nodes = Nodes(
        document=np.repeat(np.arange(len(roots), dtype=np.int32), sizes),
        depth=depth,
        type=type_,
        slot=scalars_so_far - np.repeat(scalars_so_far[roots] + 1, sizes),
        parent=parent,
        step=step,
        keys=tokens.keys,
        levels=levels,
        marks=None if tokens.marks is None else tokens.marks.take(token),
    )
    if nodes.marks is None:
        return nodes
    is_added = nodes.are_marked(Mark.WRAPPER) | nodes.lie_below(nodes.are_marked(Mark.OPENED))
    return replace(nodes, as_written=np.cumsum(~is_added) - 1)


def spans_of(shapes: pa.Array) -> tuple[Ints, Ints, Ints]:
    """Returns each node's start and end, in the text and in its document's slots, and the roots.

    >>> [one.tolist() for one in spans_of(pa.array([b'{"a": [n, s]}'], pa.large_binary()))]
    [[[0, 13], [6, 12], [7, 8], [10, 11]], [[0, 2], [0, 2], [0, 1], [1, 2]], [0]]
    """
    tokens = cut_shapes(shapes)
    opens, closes, depth = _brackets(tokens.kinds)
    # Within a level, the n-th closing bracket belongs to the n-th opening one.
    last = np.arange(len(depth))
    opening, closing = (
        at[np.concatenate(_levels(depth[at]))] for at in map(np.flatnonzero, (opens, closes))
    )
    last[opening] = closing
    first = np.flatnonzero(~closes)
    last, roots = last[first], np.flatnonzero(depth[first] == 0)
    slots = starts_of((tokens.kinds < _OBJECT).view(np.int8))[np.column_stack([first, last + 1])]
    slots -= slots[roots, :1].repeat(np.diff(roots, append=len(first)), axis=0)
    return (
        np.column_stack([tokens.cuts[first], tokens.cuts[last] + 1]).astype(np.int64),
        slots,
        roots,
    )


def _brackets(kinds: Ints) -> tuple[Flags, Flags, Ints]:
    """Returns which tokens open and close, and how many containers lie around each."""
    closes = kinds == CLOSING_BRACKET
    opens = (kinds >= _OBJECT) & ~closes
    return (
        opens,
        closes,
        np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32) - opens,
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
