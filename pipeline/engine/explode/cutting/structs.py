"""Arrow structs and maps to shapes and values, without a detour through JSON text."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.base.arrays import columns
from pipeline.base.arrays.codes import (
    Flags,
    Ints,
    examples,
    factorize_arrow,
    factorize_pairs,
    factorize_runs,
    starts_of,
)
from pipeline.base.vocabulary import JsonType
from pipeline.engine.explode.documents import EMPTY_CONTAINERS, LETTERS, Documents

_NULL = chr(LETTERS[JsonType.NULL])


class _Column(NamedTuple):
    shape: Ints
    """For each row, a position in `shapes`."""
    shapes: list[str]
    """Empty text for a null."""
    counts: Ints
    """How many scalars each row holds."""
    place: Callable[[Ints], None]
    """Notes where the column's values are, given where each row's slots begin."""


def split_structs(sides: list[pa.Array]) -> Documents:
    pool = _Pool()
    target, observed = map(pool.collect, sides)
    first_scalar = starts_of(np.concatenate([target.counts, observed.counts]))
    # What no column claims is a null in a list or a map.
    pool.scalars = np.full(first_scalar[-1] + 1, len(EMPTY_CONTAINERS), np.int32)
    target.place(first_scalar[: len(target.counts)])
    observed.place(first_scalar[len(target.counts) : -1])
    return Documents(
        shape=np.concatenate([target.shape, observed.shape + np.int32(len(target.shapes))]),
        shapes=pa.array(target.shapes + observed.shapes, pa.large_binary()),
        pool=pa.concat_arrays(pool.texts),
        scalars=pool.scalars,
        first_scalar=first_scalar,
    )


def _validity(array: pa.Array) -> Flags:
    if not array.null_count:
        return np.ones(len(array), np.bool_)
    is_valid: Flags = array.is_valid().to_numpy(zero_copy_only=False)
    return is_valid


class _Pool:
    """Gathers values column by column, and spells each distinct shape once."""

    def __init__(self) -> None:
        self.texts = [pa.array([*EMPTY_CONTAINERS, "null"], columns.TEXT)]
        self.scalars: Ints = np.empty(0, np.int32)
        self._size = len(self.texts[0])

    def collect(self, array: pa.Array) -> _Column:
        array = columns.plain(array)
        is_valid = _validity(array)
        if pa.types.is_struct(array.type):
            return self._struct(array, is_valid)
        return (self._list if columns.is_list(array.type) else self._scalars)(array, is_valid)

    def _scalars(self, array: pa.Array, is_valid: Flags) -> _Column:
        rows = np.flatnonzero(is_valid) if array.null_count else slice(None)
        if pa.types.is_floating(array.type) or not pa.types.is_primitive(array.type):
            code: Ints = np.arange(len(array), dtype=np.int32)
        else:
            # These repeat, and looking one up costs less than writing it as text.
            code, array = factorize_arrow(array)
        in_pool = code[rows] + np.int32(self._size)
        self.texts.append(columns.scalar_text(array))
        self._size += len(array)

        def place(starts: Ints) -> None:
            self.scalars[starts[rows]] = in_pool

        letter = chr(LETTERS[columns.scalar_type(array.type)])
        return _Column(is_valid.view(np.int8), ["", letter], is_valid.view(np.int8), place)

    def _struct(self, array: pa.Array, is_valid: Flags) -> _Column:
        fields = [self.collect(child) for child in array.flatten()]
        shape: Ints = is_valid.view(np.int8)
        for field in fields:
            if (field.shape != field.shape[:1]).any():
                shape = factorize_pairs(shape, field.shape)[0]
        shape, rows = examples(shape)
        members = [
            [
                text and f"{key}:{text}"
                for text in map(field.shapes.__getitem__, field.shape[rows].tolist())
            ]
            for key, field in zip(map(columns.quote, array.type.names), fields, strict=True)
        ]
        shapes = [
            "{" + ",".join(filter(None, texts)) + "}" if is_there else ""
            for is_there, *texts in zip(is_valid[rows], *members, strict=True)
        ]

        def place(starts: Ints) -> None:
            for field in fields:
                field.place(starts)
                starts = starts + field.counts

        counts = sum((field.counts for field in fields), np.zeros(len(array), np.int64))
        return _Column(shape, shapes, counts, place)

    def _list(self, array: pa.Array, is_valid: Flags) -> _Column:
        values, lengths = columns.children(array)
        is_map = pa.types.is_map(array.type)
        keys, values = values.flatten() if is_map else (None, values)
        items = self.collect(values)
        item, texts = items.shape, [text or _NULL for text in items.shapes]
        if is_map:
            key, distinct = factorize_arrow(columns.scalar_text(columns.plain(keys)))
            item, key, value = factorize_pairs(key, item)
            quoted = map(columns.quote, distinct.take(key).to_pylist())
            texts = [f"{one}:{texts[other]}" for one, other in zip(quoted, value, strict=True)]
        first_item = starts_of(lengths)
        shape, rows = examples(factorize_runs(item, lengths) * 2 + is_valid)
        opening, closing = "{}" if is_map else "[]"
        runs = (item[first_item[row] : first_item[row + 1]].tolist() for row in rows)
        shapes = [
            opening + ",".join(map(texts.__getitem__, run)) + closing if is_there else ""
            for is_there, run in zip(is_valid[rows], runs, strict=True)
        ]
        before_item = starts_of(items.counts + ~_validity(values))
        before_row = before_item.take(first_item)

        def place(starts: Ints) -> None:
            items.place(np.repeat(starts - before_row[:-1], lengths) + before_item[:-1])

        return _Column(shape, shapes, np.diff(before_row), place)
