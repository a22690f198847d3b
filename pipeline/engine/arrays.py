"""Dictionary encoding and run-length helpers.

To encode an array is to number its distinct values. Work is then done once for each distinct value,
and `take` hands the results back to the rows:

>>> codes, distinct = encode(np.array([70, 30, 70]))
>>> codes.tolist(), distinct.take(codes).tolist()
([0, 1, 0], [70, 30, 70])
"""

from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
_Item = TypeVar("_Item", bound=Hashable)

_MAX_TABLE_SIZE_PER_ROW = 4


def encode(numbers: Ints) -> tuple[Ints, Ints]:
    """Returns a code for each non-negative integer, and the distinct integers by their code."""
    table_size = int(numbers.max(initial=0)) + 1
    if table_size > _MAX_TABLE_SIZE_PER_ROW * len(numbers):
        codes, distinct = encode_arrow(pa.array(numbers))
        return codes, distinct.to_numpy()
    # Small numbers need no hashing: each is an index into a table.
    seen = np.zeros(table_size, np.bool_)
    seen[numbers] = True
    present = np.flatnonzero(seen)
    code_of = np.empty(table_size, np.int32)
    code_of[present] = np.arange(len(present))
    return code_of.take(numbers), present


def encode_together(first: Ints, second: Ints) -> tuple[Ints, Ints, Ints]:
    """Encodes two columns as one. Returns the codes, and the two columns of the distinct rows.

    >>> [array.tolist() for array in encode_together(np.array([0, 1, 0]), np.array([2, 2, 2]))]
    [[0, 1, 0], [0, 1], [2, 2]]
    """
    width = int(second.max(initial=0)) + 1
    codes, distinct = encode(first * np.int64(width) + second)
    return codes, distinct // width, distinct % width


def encode_arrow(array: pa.Array) -> tuple[Ints, pa.Array]:
    """Returns a code for each value, and the distinct values, null among them."""
    encoded = array.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy(), encoded.dictionary


def encode_objects(items: Iterable[_Item]) -> tuple[Ints, list[_Item]]:
    """Returns a code for each Python object, and the distinct objects in order of appearance."""
    distinct: dict[_Item, int] = {}
    codes = [distinct.setdefault(item, len(distinct)) for item in items]
    return np.array(codes, np.int32), list(distinct)


def encode_runs(numbers: Ints, lengths: Ints) -> Ints:
    """Returns a code for each run of numbers. The runs are concatenated, and have these lengths.

    >>> encode_runs(np.array([4, 5, 9, 4, 5]), np.array([2, 1, 2])).tolist()
    [0, 1, 0]
    """
    offsets = offsets_of(lengths) * numbers.itemsize
    return encode_arrow(slice_bytes(np.ascontiguousarray(numbers).view(np.uint8), offsets))[0]


def encode_with_examples(numbers: Ints) -> tuple[Ints, Ints]:
    """Returns a code for each non-negative integer, and for each code one position that has it.

    >>> [array.tolist() for array in encode_with_examples(np.array([3, 1, 3]))]
    [[1, 0, 1], [1, 2]]
    """
    codes, distinct = encode(numbers)
    position = np.empty(len(distinct), np.intp)
    position[codes] = np.arange(len(codes))
    return codes, position


def encode_rows(first: Ints, *others: Ints) -> tuple[Ints, Ints]:
    """Returns a code for each row of several columns, and for each code one row that has it."""
    for other in others:
        first, _, _ = encode_together(first, other)
    return encode_with_examples(first)


def count_earlier_uses(numbers: Ints) -> Ints:
    """Counts how often each number has occurred before.

    >>> count_earlier_uses(np.array([7, 3, 7, 7])).tolist()
    [0, 0, 1, 2]
    """
    order = np.argsort(numbers, kind="stable")
    position = np.arange(len(order))
    starts_run = np.diff(numbers.take(order), prepend=-1) != 0
    uses = np.empty(len(order), np.int64)
    uses[order] = position - np.maximum.accumulate(np.where(starts_run, position, 0))
    return uses


def offsets_of(lengths: Ints) -> Ints:
    """Returns the offsets of concatenated runs: where each starts, and where the last one ends.

    >>> offsets_of(np.array([2, 3])).tolist()
    [0, 2, 5]
    """
    return np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))


def concat_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Returns `range(start, start + length)` for each start, concatenated.

    >>> concat_ranges(np.array([10, 4]), np.array([3, 1])).tolist()
    [10, 11, 12, 4]
    """
    offsets = offsets_of(lengths)
    numbers = np.repeat((starts - offsets[:-1]).astype(np.int32), lengths)
    numbers += np.arange(offsets[-1], dtype=np.int32)
    return numbers


def join_indices(sizes: Ints, group_of_member: Ints) -> tuple[Ints, Ints]:
    """Returns the indices of a one-to-many join: each member with each row of its group.

    The groups' rows are concatenated, with these sizes. Below, group 0 has the rows 0 and 1, and
    group 1 has row 2. Member 0 is in group 1, and member 1 in group 0.

    >>> members, rows = join_indices(np.array([2, 1]), np.array([1, 0]))
    >>> members.tolist(), rows.tolist()
    ([0, 1, 1], [2, 0, 1])
    """
    lengths = sizes.take(group_of_member)
    members = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return members, concat_ranges(offsets_of(sizes).take(group_of_member), lengths)


def slice_bytes(data: Bytes, offsets: Ints) -> pa.Array:
    """Returns the bytes between neighbouring offsets, as an Arrow array that shares their memory.

    >>> slice_bytes(np.frombuffer(b"abcde", np.uint8), np.array([0, 2, 5])).to_pylist()
    [b'ab', b'cde']
    """
    buffers = [None, pa.py_buffer(offsets.astype(np.int64, copy=False)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def bytes_and_offsets(array: pa.Array) -> tuple[Bytes, Ints]:
    """Returns the bytes and offsets of large binaries or strings. It reverses `slice_bytes`."""
    _, buffer, data = array.buffers()
    offsets = np.frombuffer(buffer, np.int64)[array.offset : array.offset + len(array) + 1]
    data = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return data, offsets - offsets[0] if offsets[0] else offsets


def take_unchecked(array: pa.Array, positions: Ints | pa.Array) -> pa.Array:
    """Arrow's `take` without its check that the positions are in range."""
    return pc.take(array, positions, boundscheck=False)
