"""A document is a shape plus values.

The shape is its JSON with every scalar replaced by a letter for its type:

    {"rpm": 900, "tags": ["a", null]}   is   {"rpm": n, "tags": [s, z]}   plus   900, a, null

Fleets repeat their shapes, so paths, rules and the join are worked out once a shape.
A value is found by its slot: a scalar's number within its document, or one of those below.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from pipeline.base.arrays.codes import Ints, take

LETTERS = b"nsbz{["
"""What stands for each `JsonType` in a shape."""

EMPTY_CONTAINERS = (b"{}", b"[]")
EMPTY_OBJECT, EMPTY_ARRAY, NO_VALUE = ~0, ~1, ~2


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

    def values(self, document: Ints, slot: Ints) -> pa.Array:
        in_pool = self.scalars.take(self.first_scalar.take(document) + slot, mode="clip")
        special = np.flatnonzero(slot < 0)
        in_pool[special] = ~slot[special]
        present = pa.py_buffer(np.packbits(slot != NO_VALUE, bitorder="little"))
        indices = pa.Array.from_buffers(
            pa.from_numpy_dtype(in_pool.dtype), len(slot), [present, pa.py_buffer(in_pool)]
        )
        return take(self.pool, indices).view(pa.large_string())
