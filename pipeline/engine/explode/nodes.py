"""Turns shapes into trees in flat columns, and rejects the pairs that are too deep or too large.

Every scalar and container is a node, in document order.

>>> nodes = build_nodes(pa.array([b'{"rpm": n, "tags": [s, s]}'], pa.large_binary()))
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

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import Bools, Ints, join_indices
from pipeline.engine.explode.cutting import CLOSING_BRACKET, cut_shapes
from pipeline.report.tables import SIDES
from pipeline.rules.options import MAX_FILE_FIELDS
from pipeline.support.errors import RecordError
from pipeline.syntax.values import MAX_DEPTH, MAX_PATH_BYTES, JsonType

_OBJECT = JsonType.OBJECT.value

_Errors = dict[int, RecordError]
"""An error for each rejected template."""


@dataclass(frozen=True)
class Nodes:
    document: Ints
    """The index of the shape that the node is in."""
    depth: Ints
    type: Ints
    slot: Ints
    """A scalar's number among its document's scalars. It means nothing for a container."""
    parent: Ints
    """The position of the node's container. A root is its own parent."""
    step: Ints
    """The step from the parent: a key as an index into `keys`, or `-1 - index` in an array."""
    keys: pa.Array
    levels: list[Ints]
    """The positions at each depth, roots first."""
    is_gap: Bools

    @cached_property
    def is_container(self) -> Bools:
        return self.type >= _OBJECT

    @cached_property
    def is_leaf(self) -> Bools:
        """Whether each node is a leaf. A root is not, nor is a node that a deeper one follows."""
        return (np.diff(self.depth, append=0) <= 0) & (self.depth > 0)

    @property
    def sizes(self) -> Ints:
        """How many nodes each document has, leaving out the documents that were dropped."""
        return np.diff(self.levels[0], append=len(self.type))

    def numbers(self) -> Ints:
        """Numbers each document's nodes from 0."""
        return np.arange(len(self.type)) - self.levels[0].repeat(self.sizes)

    def keep(self, wanted: Bools) -> "Nodes":
        """Drops the unwanted nodes, and all that lies below them."""
        wanted = wanted.copy()
        for level in self.levels[1:]:
            wanted[level] &= wanted[self.parent[level]]
        kept, new_position = np.flatnonzero(wanted), np.cumsum(wanted, dtype=np.int32) - 1
        return self._take(kept, self.document[kept], new_position[self.parent[kept]])

    def copy_documents(self, documents: Ints) -> tuple["Nodes", Ints]:
        """Returns the nodes of each of these documents in turn, and the original of each node."""
        sizes = np.bincount(self.document, minlength=documents.max() + 1)
        document, original = join_indices(sizes, documents)
        parent = self.parent.take(original) + (np.arange(len(original)) - original).astype(np.int32)
        return self._take(original, document.astype(np.int32), parent), original

    def _take(self, node: Ints, document: Ints, parent: Ints) -> "Nodes":
        depth = self.depth.take(node)
        return Nodes(
            document=document,
            depth=depth,
            type=self.type.take(node),
            slot=self.slot.take(node),
            parent=parent,
            step=self.step.take(node),
            keys=self.keys,
            levels=_split_into_levels(depth),
            is_gap=self.is_gap.take(node),
        )

    def without_repeated_keys(self) -> "Nodes":
        """Keeps only the last value of a key that is repeated in an object."""
        members = np.flatnonzero(self.step >= 0)
        parent_and_key = self.parent.take(members) * np.int64(len(self.keys))
        parent_and_key += self.step.take(members)
        # The keys are nearly in order already, which only the stable sort makes use of.
        ordered = np.sort(parent_and_key, kind="stable")
        if not (ordered[1:] == ordered[:-1]).any():
            return self
        wanted = np.ones(len(self.type), np.bool_)
        wanted[members] = pl.Series(parent_and_key).is_last_distinct().to_numpy()
        return self.keep(wanted)


def build_nodes(shapes: pa.Array) -> Nodes:
    tokens = cut_shapes(shapes)
    closes = tokens.kinds == CLOSING_BRACKET
    opens = (tokens.kinds >= _OBJECT) & ~closes
    depth = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32) - opens
    # Every token but a closing bracket is a node.
    token = np.flatnonzero(~closes)
    depth, type_ = depth.take(token), tokens.kinds.take(token)

    levels = _split_into_levels(depth)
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


def _split_into_levels(depth: Ints) -> list[Ints]:
    deepest = int(depth.max(initial=0))
    # NumPy sorts narrow integers in linear time.
    narrow = depth.astype(np.min_scalar_type(deepest))
    order = np.argsort(narrow, kind="stable")
    below = np.arange(1, deepest + 1, dtype=narrow.dtype)
    return np.split(order, np.searchsorted(narrow, below, sorter=order))


def _parents_and_indexes(levels: list[Ints], depth: Ints) -> tuple[Ints, Ints]:
    """Returns each node's parent, and its position among its siblings as `-1 - index`.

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


def enforce_limits(nodes: Nodes, max_fields: Ints) -> tuple[Nodes, _Errors]:
    """Drops the templates that are too deep, or have more leaves than their `max_fields`."""
    count = len(max_fields)
    is_too_deep = (nodes.depth >= MAX_DEPTH) & nodes.is_container
    cause = f"is nested deeper than {MAX_DEPTH}"
    errors = _too_large_errors(nodes.document[is_too_deep], count, cause)
    nodes = _drop_templates(nodes, errors, count).without_repeated_keys()

    in_document, roots = np.zeros(2 * count, np.int64), nodes.levels[0]
    is_leaf = nodes.is_leaf & ~nodes.is_gap
    in_document[nodes.document[roots]] = np.add.reduceat(is_leaf, roots, dtype=np.int64)
    leaves = in_document[:count] + in_document[count:]
    too_many = {
        template: RecordError(
            "too_many_fields",
            f"more leaves than max_fields, which a rules file can raise to {MAX_FILE_FIELDS}",
            f"the pair has {leaves[template]}, the limit is {max_fields[template]}",
        )
        for template in np.flatnonzero(leaves > max_fields).tolist()
    }
    return _drop_templates(nodes, too_many, count), errors | too_many


def long_path_errors(nodes: Nodes, is_too_long: Bools, count: int) -> _Errors:
    cause = f"has a path over {MAX_PATH_BYTES >> 10} KiB"
    return _too_large_errors(nodes.document[is_too_long], count, cause)


def _too_large_errors(documents: Ints, count: int, cause: str) -> _Errors:
    """Returns an error for each document's template. If both sides fail, it names the target."""
    return {
        document % count: RecordError(
            "too_large", f"the {SIDES[document // count]} document {cause}"
        )
        for document in np.unique(documents)[::-1].tolist()
    }


def _drop_templates(nodes: Nodes, errors: _Errors, count: int) -> Nodes:
    return nodes.keep(~np.isin(nodes.document % count, list(errors))) if errors else nodes
