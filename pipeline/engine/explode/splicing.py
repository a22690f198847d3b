"""Changes documents that are already cut, by splicing their shapes and their lists of scalars.

An edit puts one value in the place of a node: a node of the same document, or a whole new
document. Text around that value can wrap it, or mark it.

>>> from pipeline.engine.explode.cutting import cut_documents
>>> side = pa.array([b'{"a": 1, "b": [2]}'], pa.large_binary())
>>> documents = cut_documents(side, side)
>>> splicer = Splicer(documents, documents.shapes, np.array([0, 0]))
>>> splicer.put(np.array([1]), at=np.array([1]), node=np.array([2]), before=b"[", after=b"]")
>>> changed = splicer.spliced()
>>> changed.shapes.take(changed.shape).to_pylist()
[b'{"a": n, "b": [n]}', b'{"a": [[n]], "b": [n]}']
>>> changed.values(np.array([1, 1]), np.array([0, 1])).to_pylist()
['2', '2']
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.base.arrays.codes import Ints, encode_arrow, pieces, ranges, starts_of, unpack
from pipeline.engine.batch_size import MOST_SHAPE_BYTES, require_room
from pipeline.engine.explode.documents import Documents
from pipeline.engine.explode.nodes import spans_of

Spans = Ints
"""A row for each span: its start and its end."""


class _Tape:
    """Bytes or scalars, in which each document is a span, and the edits to those."""

    def __init__(self, items: NDArray[Any], documents: Spans) -> None:
        self._items, self._documents = [items], documents
        self._edits: list[tuple[Ints, Spans]] = []

    def append(self, items: NDArray[Any]) -> int:
        """Returns where they start."""
        self._items.append(items)
        return sum(map(len, self._items[:-1]))

    def replace(self, document: Ints, old: Spans, *new: Spans) -> None:
        """All edits need the same number of `new` spans, which are joined."""
        self._edits.append((document, np.hstack([old, *new])))

    def spliced(self) -> tuple[NDArray[Any], Ints]:
        """Returns the documents end to end, and the cuts between them."""
        # An edit that changes nothing ends each document, so all that stays lies before an edit.
        count, width = len(self._documents), self._edits[0][1].shape[1]
        last = np.arange(count), self._documents[:, [1] * width]
        document, spans = map(np.concatenate, zip(*self._edits, last, strict=True))
        order = np.lexsort((spans[:, 0], document))
        document, spans = document[order], spans[order]
        first = np.searchsorted(document, np.arange(count + 1))
        # The span that was replaced makes way for the one that stays before it.
        spans[:, :2] = np.column_stack([np.roll(spans[:, 1], 1), spans[:, 0]])
        spans[first[:-1], 0] = self._documents[:, 0]
        starts, ends = spans.reshape(-1, 2).T
        cuts = starts_of(ends - starts)[first * (width // 2)]
        require_room(int(cuts[-1]), MOST_SHAPE_BYTES, count // 2)
        return np.concatenate(self._items).take(ranges(starts, ends - starts)), cuts


class Splicer:
    """A node is known by its position among all those of `shapes`. Edits may not overlap."""

    def __init__(self, documents: Documents, shapes: pa.Array, shape_of_document: Ints) -> None:
        self._bytes, self._slots, roots = spans_of(shapes)
        root = roots.take(shape_of_document)
        self._first_scalar = documents.first_scalar[: len(root), None]
        self._pool = [documents.pool.cast(pa.large_binary())]
        self._text = _Tape(unpack(shapes)[0], self._bytes[root])
        self._scalars = _Tape(documents.scalars, self._first_scalar + self._slots[root])

    def put(
        self,
        document: Ints,
        at: Ints,
        node: Ints,
        before: bytes,
        after: bytes = b"",
        times: Ints | int = 1,
    ) -> None:
        """Puts a node in the place of another, with `before` repeated so many `times`."""
        around = self._literal(before, times, len(at)), self._literal(after, 1, len(at))
        self._text.replace(document, self._bytes[at], around[0], self._bytes[node], around[1])
        first = self._first_scalar[document]
        self._scalars.replace(document, first + self._slots[at], first + self._slots[node])

    def graft(self, document: Ints, at: Ints, new: Documents, which: Ints, before: bytes) -> None:
        """Puts one of some `new` documents, which were cut from text, in the place of each node."""
        text, cuts = unpack(new.shapes)
        shape = self._text.append(text) + _between(cuts, new.shape.take(which))
        around = self._literal(before, 1, len(at)), self._literal(b"", 1, len(at))
        self._text.replace(document, self._bytes[at], around[0], shape, around[1])
        start = self._scalars.append(new.scalars + sum(map(len, self._pool)))
        self._pool.append(new.pool)
        old = self._first_scalar[document] + self._slots[at]
        self._scalars.replace(document, old, start + _between(new.first_scalar, which))

    def spliced(self) -> Documents:
        shape, shapes = encode_arrow(pieces(*self._text.spliced()))
        scalars, first_scalar = self._scalars.spliced()
        pool = pa.concat_arrays(self._pool) if len(self._pool) > 1 else self._pool[0]
        return Documents(shape, shapes, pool, np.append(scalars, np.int32(0)), first_scalar)

    def _literal(self, text: bytes, times: Ints | int, edits: int) -> Spans:
        start = self._text.append(np.frombuffer(text * int(np.max(times)), np.uint8))
        return np.column_stack([np.full(edits, start), np.full(edits, start + len(text) * times)])


def _between(cuts: Ints, piece: Ints) -> Spans:
    return np.column_stack([cuts.take(piece), cuts.take(piece + 1)]).astype(np.int64)
