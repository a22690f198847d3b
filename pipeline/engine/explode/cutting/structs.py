"""Cuts Arrow structs and maps into shapes and values, without a detour through JSON text.

It walks the columns twice. Going up from the scalars, each column works out its rows' shapes and
how many scalars each row holds. Coming down, each is told at which slot its rows start.

>>> side = pa.array([{"rpm": 900, "tags": ["a", None]}, {"rpm": None, "tags": []}])
>>> documents = cut_structs(side, side)
>>> documents.shapes.take(documents.shape[:2]).to_pylist()
[b'{"rpm":n,"tags":[s,z]}', b'{"tags":[]}']
>>> documents.values(document=np.array([0, 0, 0]), slot=np.array([0, 1, 2])).to_pylist()
['900', 'a', 'null']
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.base.arrays import columns
from pipeline.base.arrays.codes import (
    Flags,
    Ints,
    encode_arrow,
    encode_runs,
    encode_together,
    encode_with_examples,
    starts_of,
)
from pipeline.base.vocabulary import JsonType
from pipeline.engine.explode.documents import EMPTY_CONTAINERS, LETTERS, Documents

_ABSENT = ""
"""The shape of a null row. A struct leaves such a field out, and a list or a map has a null."""
_NULL = chr(LETTERS[JsonType.NULL])
_NULL_IN_POOL = len(EMPTY_CONTAINERS)


class _Column(NamedTuple):
    """A column, or a field or the elements of one, after the way up."""

    shape: Ints
    """For each row, a position in `shapes`."""
    shapes: list[str]
    scalar_counts: Ints
    """How many scalars each row holds."""
    fill: Callable[[Ints, Ints], None]
    """The way down. It takes `Documents.scalars`, to fill in, and where each row starts in it."""


class _Pool:
    """Collects the text of every value."""

    def __init__(self) -> None:
        self.texts = [pa.array([*EMPTY_CONTAINERS, "null"], columns.TEXT)]
        self._size = len(self.texts[0])

    def add(self, texts: pa.Array) -> np.int32:
        """Returns the position of the first."""
        self.texts.append(texts)
        self._size += len(texts)
        return np.int32(self._size - len(texts))


def cut_structs(target_side: pa.Array, observed_side: pa.Array) -> Documents:
    pool, pairs = _Pool(), len(target_side)
    target, observed = _column(target_side, pool), _column(observed_side, pool)
    first_scalar = starts_of(np.concatenate([target.scalar_counts, observed.scalar_counts]))
    # A slot that no column fills is a null in a list or a map.
    scalars = np.full(first_scalar[-1] + 1, _NULL_IN_POOL, np.int32)
    target.fill(scalars, first_scalar[:pairs])
    observed.fill(scalars, first_scalar[pairs:-1])
    return Documents(
        shape=np.concatenate([target.shape, observed.shape + np.int32(len(target.shapes))]),
        shapes=pa.array(target.shapes + observed.shapes, pa.large_binary()),
        pool=pa.concat_arrays(pool.texts),
        scalars=scalars,
        first_scalar=first_scalar,
    )


def _column(array: pa.Array, pool: _Pool) -> _Column:
    array = columns.plain(array)
    if pa.types.is_struct(array.type):
        return _structs(array, pool)
    return _lists(array, pool) if columns.is_list(array.type) else _scalars(array, pool)


def _scalars(array: pa.Array, pool: _Pool) -> _Column:
    is_valid = _validity(array)
    valid_rows = np.flatnonzero(is_valid) if array.null_count else slice(None)
    if pa.types.is_floating(array.type) or not pa.types.is_primitive(array.type):
        code: Ints = np.arange(len(array), dtype=np.int32)
    else:
        # These repeat, and looking one up costs less than writing it as text.
        code, array = encode_arrow(array)
    in_pool = code[valid_rows] + pool.add(columns.scalar_text(array))

    def fill(scalars: Ints, starts: Ints) -> None:
        scalars[starts[valid_rows]] = in_pool

    letter = chr(LETTERS[columns.scalar_type(array.type)])
    one_if_valid = is_valid.view(np.int8)
    return _Column(one_if_valid, [_ABSENT, letter], one_if_valid, fill)


def _structs(array: pa.Array, pool: _Pool) -> _Column:
    is_valid, fields = _validity(array), [_column(child, pool) for child in array.flatten()]
    # Rows have one shape if all their fields do. One example of each shape is spelled out.
    shape: Ints = is_valid.view(np.int8)
    for field in fields:
        if (field.shape != field.shape[:1]).any():
            shape, _, _ = encode_together(shape, field.shape)
    shape, examples = encode_with_examples(shape)

    def members(name: str, field: _Column) -> list[str]:
        key, values = columns.quote(name), (field.shapes[n] for n in field.shape[examples].tolist())
        return [_ABSENT if value == _ABSENT else f"{key}:{value}" for value in values]

    by_example = zip(is_valid[examples], *map(members, array.type.names, fields), strict=True)
    shapes = [
        "{" + ",".join(filter(None, texts)) + "}" if is_there else _ABSENT
        for is_there, *texts in by_example
    ]

    def fill(scalars: Ints, starts: Ints) -> None:
        for field in fields:
            field.fill(scalars, starts)
            starts = starts + field.scalar_counts

    counts = sum((field.scalar_counts for field in fields), np.zeros(len(array), np.int64))
    return _Column(shape, shapes, counts, fill)


def _lists(array: pa.Array, pool: _Pool) -> _Column:
    """A map is a list whose items have keys."""
    is_valid, is_map = _validity(array), pa.types.is_map(array.type)
    values, lengths = columns.children(array)
    keys, values = values.flatten() if is_map else (None, values)
    items = _column(values, pool)
    item_shape, item_shapes = items.shape, [text or _NULL for text in items.shapes]
    if is_map:
        item_shape, item_shapes = _with_keys(keys, item_shape, item_shapes)

    # Rows have one shape if their runs of items do. The factor 2 keeps a null apart from `[]`.
    shape, examples = encode_with_examples(encode_runs(item_shape, lengths) * 2 + is_valid)
    first_item = starts_of(lengths)
    opening, closing = "{}" if is_map else "[]"

    def spell(row: int) -> str:
        run = item_shape[first_item[row] : first_item[row + 1]].tolist()
        return opening + ",".join(map(item_shapes.__getitem__, run)) + closing

    shapes = [spell(row) if is_valid[row] else _ABSENT for row in examples.tolist()]
    # Unlike a null field, a null item is a scalar, and so takes a slot.
    is_null_item = ~_validity(values)
    scalars_before_item = starts_of(items.scalar_counts + is_null_item)
    scalars_before_row = scalars_before_item.take(first_item)

    def fill(scalars: Ints, starts: Ints) -> None:
        shift = np.repeat(starts - scalars_before_row[:-1], lengths)
        items.fill(scalars, scalars_before_item[:-1] + shift)

    return _Column(shape, shapes, np.diff(scalars_before_row), fill)


def _with_keys(keys: pa.Array, shape: Ints, shapes: list[str]) -> tuple[Ints, list[str]]:
    """Turns the shapes of a map's values into those of its members, as `n` into `"rpm":n`."""
    key, distinct_keys = encode_arrow(columns.scalar_text(columns.plain(keys)))
    member, key, shape = encode_together(key, shape)
    quoted = map(columns.quote, distinct_keys.take(key).to_pylist())
    return member, [f"{text}:{shapes[n]}" for text, n in zip(quoted, shape, strict=True)]


def _validity(array: pa.Array) -> Flags:
    if not array.null_count:
        return np.ones(len(array), np.bool_)
    is_valid: Flags = array.is_valid().to_numpy(zero_copy_only=False)
    return is_valid
