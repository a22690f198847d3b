"""Shapes as flat columns, with one position for every value in them, in document order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays import lexer
from pipeline.base.arrays.codes import Bytes, Flags, Ints, factorize_arrow, pieces, take, unpack
from pipeline.base.vocabulary import JsonType
from pipeline.engine.explode.documents import LETTERS

_OBJECT = JsonType.OBJECT.value
_CLOSE = len(JsonType)
_KIND_OF_BYTE = bytes(LETTERS.index(byte) if byte in LETTERS else _CLOSE for byte in range(256))


@dataclass(frozen=True)
class Nodes:
    document: Ints
    depth: Ints
    type: Ints
    slot: Ints
    """A scalar's number among its document's scalars."""
    parent: Ints
    """The position of the container. A root's is its own."""
    step: Ints
    """For a member, the position of its key in `keys`; for element `i`, `~i`."""
    keys: pa.Array
    levels: list[Ints]
    """The positions at each depth, roots first."""

    @cached_property
    def is_leaf(self) -> Flags:
        return (np.diff(self.depth, append=0) <= 0) & (self.depth > 0)

    def keep(self, wanted: Flags) -> "Nodes":
        """Without the unwanted nodes and all that lies below them."""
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
        )

    def without_shadowed(self) -> "Nodes":
        """Of a key that is repeated in an object, the last value counts."""
        members = np.flatnonzero(self.step >= 0)
        places = self.parent.take(members) * np.int64(len(self.keys)) + self.step.take(members)
        ordered = np.sort(places)
        if not (ordered[1:] == ordered[:-1]).any():
            return self
        wanted = np.ones(len(self.type), np.bool_)
        wanted[members] = pl.Series(places).is_last_distinct().to_numpy()
        return self.keep(wanted)

    def without_null_members(self, in_documents: Flags) -> "Nodes":
        if not in_documents.any():
            return self
        is_null_member = (self.type == JsonType.NULL.value) & (self.step >= 0)
        return self.keep(~(is_null_member & in_documents[self.document]))


def nodes_of(shapes: pa.Array) -> Nodes:
    text, _ = unpack(shapes)
    # Outside its keys, a shape has nothing past the colon but letters and brackets.
    quotes, backslash, is_token = lexer.masks(
        text, lexer.is_quote, lexer.is_backslash, lambda part: part > ord(":")
    )
    in_key = lexer.strings(quotes, lexer.positions(backslash))
    tokens = text.take(lexer.positions(is_token & ~in_key))
    kind = np.frombuffer(tokens.tobytes().translate(_KIND_OF_BYTE), np.uint8)
    closes = kind == _CLOSE
    opens = (kind >= _OBJECT) ^ closes
    at = np.flatnonzero(~closes)
    depth = (np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32) - opens).take(at)
    type_ = kind.take(at)
    levels = _levels(depth)
    parent, step = _family(levels, depth)
    key_codes, keys = _keys(text, in_key)
    step[(type_.take(parent) == _OBJECT) & (depth > 0)] = key_codes
    sizes = np.diff(levels[0], append=len(at))
    scalars_so_far = np.cumsum(type_ < _OBJECT, dtype=np.int32)
    return Nodes(
        document=np.repeat(np.arange(len(sizes), dtype=np.int32), sizes),
        depth=depth,
        type=type_,
        slot=scalars_so_far - np.repeat(scalars_so_far[levels[0]] + 1, sizes),
        parent=parent,
        step=step,
        keys=keys,
        levels=levels,
    )


def _levels(depth: Ints) -> list[Ints]:
    deepest = int(depth.max(initial=0))
    # NumPy sorts narrow integers in linear time.
    narrow = depth.astype(np.min_scalar_type(deepest))
    order = np.argsort(narrow, kind="stable")
    below = np.arange(1, deepest + 1, dtype=narrow.dtype)
    return np.split(order, np.searchsorted(narrow, below, sorter=order))


def _family(levels: list[Ints], depth: Ints) -> tuple[Ints, Ints]:
    """Each node's parent, and its place among its siblings as `~index`.

    A first child directly follows its parent, and within a level siblings stand together.
    """
    is_eldest = np.diff(depth, prepend=0) > 0
    parent = np.empty(len(depth), np.int32)
    step = np.full(len(depth), ~0, np.int32)
    parent[levels[0]] = levels[0]
    for level in levels[1:]:
        eldest = np.flatnonzero(is_eldest.take(level))
        siblings = np.diff(eldest, append=len(level))
        parent[level] = np.repeat(level.take(eldest) - 1, siblings)
        step[level] = np.repeat(eldest, siblings) - np.arange(1, len(level) + 1)
    return parent, step


def _keys(text: Bytes, in_key: Bytes) -> tuple[Ints, pa.Array]:
    cuts = np.append(lexer.positions(lexer.edges(in_key)), len(text))
    cuts[:-1:2] += 1
    written = take(pieces(text, cuts), np.arange(0, len(cuts) - 1, 2, dtype=np.int32))
    spelling, spellings = factorize_arrow(written)
    if not pc.any(pc.match_substring(spellings, "\\")).as_py():
        return spelling, spellings.view(pa.large_string())
    key, keys = factorize_arrow(lexer.unescape(spellings))
    return key.take(spelling), keys
