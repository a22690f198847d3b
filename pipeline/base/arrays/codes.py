"""Repeated things as small numbers, so that work is done once for each and then spread."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]
Bytes = NDArray[np.uint8]

_DENSE_SLOTS_PER_ROW = 4


def factorize(numbers: Ints) -> tuple[Ints, Ints]:
    """A code for each of some natural numbers, and the distinct numbers that the codes index."""
    slots = int(numbers.max(initial=0)) + 1
    if slots > _DENSE_SLOTS_PER_ROW * len(numbers):
        codes, distinct = factorize_arrow(pa.array(numbers))
        return codes, distinct.to_numpy()
    seen = np.zeros(slots, np.bool_)
    seen[numbers] = True
    present = np.flatnonzero(seen)
    code_of = np.empty(slots, np.int32)
    code_of[present] = np.arange(len(present))
    return code_of.take(numbers), present


def factorize_pairs(first: Ints, second: Ints) -> tuple[Ints, Ints, Ints]:
    """A code for each pair of natural numbers, and the two halves of the distinct pairs."""
    width = int(second.max(initial=0)) + 1
    codes, distinct = factorize(first * np.int64(width) + second)
    return codes, distinct // width, distinct % width


def factorize_arrow(array: pa.Array) -> tuple[Ints, pa.Array]:
    """A code for each value, and the distinct values, null among them."""
    encoded = array.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy(), encoded.dictionary


def factorize_runs(numbers: Ints, lengths: Ints) -> Ints:
    """A code for each run of numbers, where the runs lie end to end with these lengths."""
    cuts = starts_of(lengths) * numbers.itemsize
    return factorize_arrow(pieces(np.ascontiguousarray(numbers).view(np.uint8), cuts))[0]


def examples(numbers: Ints) -> tuple[Ints, Ints]:
    """A code for each of some natural numbers, and for each code one position that has it."""
    codes, distinct = factorize(numbers)
    position = np.empty(len(distinct), np.intp)
    position[codes] = np.arange(len(codes))
    return codes, position


def starts_of(lengths: Ints) -> Ints:
    """Where runs of these lengths start when laid end to end, and where the last one ends."""
    return np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`range(start, start + length)` for each, end to end."""
    laid = starts_of(lengths)
    found = np.repeat((starts - laid[:-1]).astype(np.int32), lengths)
    found += np.arange(laid[-1], dtype=np.int32)
    return found


def spread(sizes: Ints, group_of_member: Ints) -> tuple[Ints, Ints]:
    """Gives every member all the rows of its group, which lie end to end with these sizes.

    Returns the member and the row, for each row of each member.
    """
    lengths = sizes.take(group_of_member)
    members = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return members, ranges(starts_of(sizes).take(group_of_member), lengths)


def pieces(data: Bytes, cuts: Ints) -> pa.Array:
    """The bytes between neighbouring cuts, as an Arrow array that shares their memory."""
    buffers = [None, pa.py_buffer(cuts.astype(np.int64, copy=False)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(cuts) - 1, buffers)


def take(array: pa.Array, positions: Ints | pa.Array) -> pa.Array:
    """For positions that are known to be in range."""
    return pc.take(array, positions, boundscheck=False)


def unpack(array: pa.Array) -> tuple[Bytes, Ints]:
    """The reverse of `pieces`, for large strings too."""
    _, offsets, data = array.buffers()
    cuts = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    data = np.frombuffer(data or b"", np.uint8)[cuts[0] : cuts[-1]]
    return data, cuts - cuts[0] if cuts[0] else cuts
