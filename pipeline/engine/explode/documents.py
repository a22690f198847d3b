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

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Ints, take
from pipeline.base.vocabulary import SIDES

LETTERS = b"nsbz{["
"""What stands for each `JsonType` in a shape."""

EMPTY_CONTAINERS = (b"{}", b"[]")
EMPTY_OBJECT, EMPTY_ARRAY, NO_VALUE = -1, -2, -3
"""The slots of what is no scalar. A container with content has `NO_VALUE`."""
ANY_LEAF, UNASKED = -4, -5
"""Those of a target from peers, where it asks only that a path is there, or says nothing."""
REORDERED = -6
"""That of an `ordered` array, on both sides, if its elements stand in another order."""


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
        """Gives the targets other scalars: each pair's start at a position in `values`."""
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
        return take(self.pool, pa.array(in_pool, mask=slot <= NO_VALUE)).view(pa.large_string())
