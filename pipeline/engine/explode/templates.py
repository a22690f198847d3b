"""Templates: pairs with the same paths and types are exploded and joined once, as one pair.

Below, the first two of three pairs have the same shapes, and so share a template. They part if the
value in slot 0 of their targets matters, as it does when it names an array's element.

>>> from pipeline.engine.explode.cutting import cut_documents
>>> side = pa.array([b'{"id": "a"}', b'{"id": "b"}', b"{}"], pa.large_binary())
>>> templates = Templates.by_shape(cut_documents(side, side), np.zeros(3, int))
>>> templates.of_pair.tolist()
[0, 0, 1]
>>> templates.split_by_values(document=np.array([0]), slot=np.array([0])).of_pair.tolist()
[0, 1, 2]
"""

from typing import Self

import numpy as np
import pyarrow as pa

from pipeline.base.arrays.codes import (
    Ints,
    encode_arrow,
    encode_runs,
    encode_together,
    encode_with_examples,
    spread,
    unpack,
)
from pipeline.engine.batch_size import MOST_ROWS, MOST_SHAPE_BYTES, require_room
from pipeline.engine.explode.documents import Documents


class Templates:
    """With `count` templates, template `t` has the documents `t` and `count + t`: its two sides."""

    def __init__(self, documents: Documents, codes: Ints) -> None:
        """Pairs with equal `codes` share a template."""
        self.documents = documents
        self.of_pair, examples = encode_with_examples(codes)
        self.count = len(examples)
        self.pair_of_document = np.tile(examples, 2)
        """The pair that stands for the document's template."""
        self._in_batch = np.concatenate([examples, examples + documents.pairs])
        sizes = np.diff(unpack(documents.shapes)[1]).take(documents.shape[self._in_batch])
        require_room(sizes.sum(), MOST_SHAPE_BYTES, self.count)

    @classmethod
    def by_shape(cls, documents: Documents, options: Ints) -> Self:
        """`options` is equal for the pairs whose rules give equal documents the same paths."""
        target_shape, observed_shape = np.split(documents.shape, 2)
        shapes, _, _ = encode_together(target_shape, observed_shape)
        return cls(documents, encode_together(shapes, options)[0])

    def shapes(self) -> pa.Array:
        return self.documents.shapes.take(self.documents.shape[self._in_batch])

    def values(self, document: Ints, slot: Ints) -> pa.Array:
        return self.documents.values(self._in_batch.take(document), slot)

    def documents_in(self, coarser: "Templates") -> Ints:
        """Returns for each document the one that it was split from."""
        template = coarser.of_pair.take(self.pair_of_document)
        return np.concatenate([template[: self.count], template[self.count :] + coarser.count])

    def pairs_with(self, document: Ints) -> Ints:
        """Returns how many pairs each of these documents stands for."""
        return np.bincount(self.of_pair).take(document % self.count)

    def split_by_values(self, document: Ints, slot: Ints) -> "Templates":
        """Returns finer templates, whose pairs also agree on the values in these slots."""
        if not len(slot) or self.count == self.documents.pairs:
            return self
        side, template = np.divmod(document, self.count)
        slots_of_template = np.bincount(template, minlength=self.count)
        require_room(slots_of_template.take(self.of_pair).sum(), 4 * MOST_ROWS, len(self.of_pair))
        # Every pair is asked for its values in all the slots of its template.
        pair, place = spread(slots_of_template, self.of_pair)
        asked = np.argsort(template, kind="stable").take(place)
        values = self.documents.values(pair + side[asked] * self.documents.pairs, slot[asked])
        signature = encode_runs(encode_arrow(values)[0], slots_of_template.take(self.of_pair))
        return Templates(self.documents, encode_together(self.of_pair, signature)[0])
