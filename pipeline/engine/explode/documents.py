"""A document is a shape plus values.

The shape is its JSON with every scalar replaced by a letter for its type:

    {"rpm": 900, "tags": ["a", null]}   is   {"rpm": n, "tags": [s, z]}   plus   900, a, null

Fleets repeat their shapes, so paths, rules and the join are worked out once a shape. A value is
found by its slot: the scalars of a document have the slots 0, 1, 2 and so on.

>>> documents = Documents(
...     shape=np.array([0, 0]),
...     shapes=pa.array([b'{"rpm": n, "tags": []}']),
...     pool=pa.array([*EMPTY_CONTAINERS, b"880", b"900"], pa.large_binary()),
...     scalars=np.array([3, 2]),
...     first_scalar=np.array([0, 1, 2]),
... )
>>> documents.values(np.array([0, 1, 1, 1]), np.array([0, 0, EMPTY_ARRAY, NO_VALUE])).to_pylist()
['900', '880', '[]', None]
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import (
    Ints,
    bytes_and_offsets,
    encode_arrow,
    encode_runs,
    encode_together,
    encode_with_examples,
    join_indices,
    take_unchecked,
)
from pipeline.engine.frames import MAX_BATCH_ROWS, MAX_SHAPE_BYTES, check_size
from pipeline.report.tables import SIDES

LETTERS = b"nsbz{["
"""The letter or bracket that stands for each `JsonType` in a shape."""

EMPTY_CONTAINERS = (b"{}", b"[]")
EMPTY_OBJECT, EMPTY_ARRAY, NO_VALUE = -1, -2, -3
"""The slots of containers. A container with content has `NO_VALUE`."""
ANY_LEAF, UNDECIDED = -4, -5
"""The slots of a target from peers that agree only that a path is there, or agree on nothing."""
REORDERED = -6
"""The slot of an `ordered` array, on both sides, if its elements stand in another order."""

_MAX_NAME_VALUES = 4 * MAX_BATCH_ROWS
"""The limit on the values that are read at once to split templates."""


@dataclass(frozen=True)
class Documents:
    """The targets of a batch of pairs, then its observed documents in the same order."""

    shape: Ints
    """For each document, a position in `shapes`."""
    shapes: pa.Array
    pool: pa.Array
    """The text of every value, in any order, after the `EMPTY_CONTAINERS`."""
    scalars: Ints
    """The position in `pool` of each document's scalars, slot by slot. Never empty."""
    first_scalar: Ints
    """Where each document starts in `scalars`."""

    @property
    def pairs(self) -> int:
        return len(self.shape) // 2

    def with_target_values(self, values: pa.Array, first_of_pair: Ints) -> "Documents":
        """Replaces the targets' scalars. Those of a pair start at `first_of_pair` in `values`."""
        first_scalar = self.first_scalar.copy()
        first_scalar[: self.pairs] = len(self.scalars) + first_of_pair
        added = len(self.pool) + np.arange(len(values), dtype=self.scalars.dtype)
        return replace(
            self,
            pool=pa.concat_arrays([self.pool, values.cast(self.pool.type)]),
            scalars=np.concatenate([self.scalars, added]),
            first_scalar=first_scalar,
        )

    def values_of(self, side: str, pair: Ints, slot: Ints) -> pl.Series:
        return pl.Series(self.values(pair + SIDES.index(side) * self.pairs, slot))

    def values(self, document: Ints, slot: Ints) -> pa.Array:
        in_pool = self.scalars.take(self.first_scalar.take(document) + slot, mode="clip")
        not_scalars = np.flatnonzero(slot < 0)
        in_pool[not_scalars] = -1 - slot[not_scalars]
        positions = pa.array(in_pool, mask=slot <= NO_VALUE)
        return take_unchecked(self.pool, positions).view(pa.large_string())


class Templates:
    """Groups the pairs that have the same paths and types, to explode and join each group once.

    With `count` templates, template `t` has the documents `t` and `count + t`: its two sides.
    Below, the first two of three pairs share a template. It is split if the value in slot 0 of
    their targets matters, as when that value names an array's element.

    >>> from pipeline.engine.explode.cutting import cut_documents
    >>> side = pa.array([b'{"id": "a"}', b'{"id": "b"}', b"{}"], pa.large_binary())
    >>> templates = Templates.by_shape(cut_documents(side, side), np.zeros(3, int))
    >>> templates.of_pair.tolist()
    [0, 0, 1]
    >>> templates.split_by_values(document=np.array([0]), slot=np.array([0])).of_pair.tolist()
    [0, 1, 2]
    """

    def __init__(self, documents: Documents, codes: Ints) -> None:
        """Pairs with equal `codes` share a template."""
        self.documents = documents
        self.of_pair, examples = encode_with_examples(codes)
        self.count = len(examples)
        self.pair_of_document = np.tile(examples, 2)
        """For each document, the pair that stands for its template."""
        self._in_batch = np.concatenate([examples, examples + documents.pairs])
        sizes = np.diff(bytes_and_offsets(documents.shapes)[1]).take(
            documents.shape[self._in_batch]
        )
        check_size(sizes.sum(), MAX_SHAPE_BYTES, self.count)

    @classmethod
    def by_shape(cls, documents: Documents, options: Ints) -> Self:
        """Groups by shape and by `options`: a code for how each pair's rules name its paths."""
        target_shape, observed_shape = np.split(documents.shape, 2)
        shapes, _, _ = encode_together(target_shape, observed_shape)
        return cls(documents, encode_together(shapes, options)[0])

    def shapes(self) -> pa.Array:
        return self.documents.shapes.take(self.documents.shape[self._in_batch])

    def values(self, document: Ints, slot: Ints) -> pa.Array:
        return self.documents.values(self._in_batch.take(document), slot)

    def documents_in(self, coarser: "Templates") -> Ints:
        """Returns for each document the document of `coarser` that it was split from."""
        template = coarser.of_pair.take(self.pair_of_document)
        return np.concatenate([template[: self.count], template[self.count :] + coarser.count])

    def count_pairs(self, document: Ints) -> Ints:
        """Returns how many pairs each of these documents stands for."""
        return np.bincount(self.of_pair).take(document % self.count)

    def split_by_values(self, document: Ints, slot: Ints) -> "Templates":
        """Returns finer templates, whose pairs also agree on the values in these slots."""
        if not len(slot) or self.count == self.documents.pairs:
            return self
        side, template = np.divmod(document, self.count)
        slot_counts = np.bincount(template, minlength=self.count)
        check_size(slot_counts.take(self.of_pair).sum(), _MAX_NAME_VALUES, len(self.of_pair))
        # Every pair is asked for its values in all the slots of its template.
        pair, position = join_indices(slot_counts, self.of_pair)
        asked = np.argsort(template, kind="stable").take(position)
        values = self.documents.values(pair + side[asked] * self.documents.pairs, slot[asked])
        signature = encode_runs(encode_arrow(values)[0], slot_counts.take(self.of_pair))
        return Templates(self.documents, encode_together(self.of_pair, signature)[0])
