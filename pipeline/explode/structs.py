"""Arrow structs and maps to shapes and values, without a detour through JSON text."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline import columns
from pipeline.codes import Ints, starts_of
from pipeline.explode.documents import EMPTY_CONTAINERS, LETTERS, Documents
from pipeline.vocabulary import JsonType

_NULL_LETTER = chr(LETTERS[JsonType.NULL])

Place = Callable[[Ints], None]


def split_structs(sides: list[pa.Array]) -> Documents:
    pool = _Pool()
    counts, places = zip(*(pool.collect(side) for side in sides), strict=True)
    first_scalar = starts_of(np.concatenate(counts))
    # What no column claims is a null in a list or a map.
    pool.scalars = np.full(first_scalar[-1] + 1, len(EMPTY_CONTAINERS), np.int32)
    for place, starts in zip(places, np.split(first_scalar[:-1], len(sides)), strict=True):
        place(starts)
    shapes = pa.concat_arrays([columns.render(side, _letters, _NULL_LETTER) for side in sides])
    return Documents(shapes, pa.concat_arrays(pool.texts), pool.scalars, first_scalar)


def _letters(array: pa.Array) -> pa.Array:
    letter = chr(LETTERS[columns.scalar_type(array.type)])
    return pc.if_else(array.is_valid(), pa.scalar(letter, columns.TEXT), None)


class _Pool:
    """Gathers values column by column, and finds each one's slot in its document."""

    def __init__(self) -> None:
        self.texts = [pa.array([*EMPTY_CONTAINERS, "null"], columns.TEXT)]
        self.scalars: Ints = np.empty(0, np.int32)
        self._size = len(self.texts[0])

    def collect(self, array: pa.Array) -> tuple[Ints, Place]:
        """How many scalars each row holds, and what to call with where each row's begin."""
        array = columns.plain(array)
        if pa.types.is_struct(array.type):
            return self._struct(array)
        return self._list(array) if columns.is_list(array.type) else self._scalars(array)

    def _scalars(self, array: pa.Array) -> tuple[Ints, Place]:
        is_valid = array.is_valid().to_numpy(zero_copy_only=False)
        rows = np.flatnonzero(is_valid)
        in_pool = self._size + rows
        self.texts.append(columns.scalar_text(array))
        self._size += len(array)

        def place(starts: Ints) -> None:
            self.scalars[starts.take(rows)] = in_pool

        return is_valid.view(np.int8), place

    def _struct(self, array: pa.Array) -> tuple[Ints, Place]:
        fields = [self.collect(child) for child in array.flatten()]

        def place(starts: Ints) -> None:
            for counts, place_field in fields:
                place_field(starts)
                starts = starts + counts

        return sum((counts for counts, _ in fields), np.zeros(len(array), np.int64)), place

    def _list(self, array: pa.Array) -> tuple[Ints, Place]:
        items, counts = columns.children(array)
        if pa.types.is_map(array.type):
            items = items.flatten()[1]
        item_counts, place_items = self.collect(items)
        lengths = counts.to_numpy()
        before_item = starts_of(item_counts + items.is_null().to_numpy(zero_copy_only=False))
        before_row = before_item.take(starts_of(lengths))

        def place(starts: Ints) -> None:
            place_items(np.repeat(starts - before_row[:-1], lengths) + before_item[:-1])

        return np.diff(before_row), place
