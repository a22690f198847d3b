"""Numbers the distinct paths of some nodes, level by level, and spells each once.

>>> from pipeline.engine.batch_rules import BatchRules
>>> from pipeline.engine.explode.cutting import cut_documents
>>> from pipeline.engine.explode.nodes import nodes_of
>>> from pipeline.engine.explode.templates import Templates
>>> sides = pa.array([b'{"a/b": [1]}', b'{"a/b": {"0": 1}}'], pa.large_binary())
>>> templates = Templates(cut_documents(sides[:1], sides[1:]), codes=np.array([0]))
>>> namer = ElementNamer(nodes_of(templates.shapes()), templates, BatchRules.of_options({}, 1))
>>> paths = number_paths(namer, max_bytes=100)
>>> paths.of_node.tolist(), paths.text.to_pylist()
([0, 1, 2, 0, 1, 2], ['', '/a~1b', '/a~1b/0'])
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays.codes import Ints, encode, encode_arrow, encode_together, unpack
from pipeline.base.arrays.columns import TEXT, concat
from pipeline.base.vocabulary import MAX_PATH_BYTES
from pipeline.engine.batch_size import NoRoomError
from pipeline.engine.explode.naming import ElementNamer

TOO_LONG = -1


@dataclass(frozen=True)
class Paths:
    of_node: Ints
    """A position in `text`, or `TOO_LONG`."""
    text: pa.Array


def number_paths(namer: ElementNamer, max_bytes: int) -> Paths:
    """Returns the paths of the namer's nodes, as it leaves them. All may take `max_bytes`."""
    keys = _escaped(namer.nodes.keys)
    # Within the loop, a path's number counts from the start of its level. A null is too long.
    by_level = [pa.array([""], TEXT)]
    for depth in range(1, len(namer.nodes.levels)):
        named = namer.name_level(depth, paths_above=by_level[-1])
        nodes, of_node, level = namer.nodes, namer.path, namer.nodes.levels[depth]
        segment, segments = _segments(nodes.step.take(level), keys)
        if named:
            segment[named.rows] = len(segments) + named.codes
            segments = pa.concat_arrays([segments, concat(_escaped(named.names), named.suffixes)])
        path, above, segment = encode_together(of_node.take(nodes.parent.take(level)), segment)
        sizes = _sizes(by_level[-1]).take(above) + len("/") + _sizes(segments).take(segment)
        is_too_long = sizes > MAX_PATH_BYTES
        max_bytes -= int(sizes[~is_too_long].sum())
        if max_bytes < 0:
            raise NoRoomError
        head = by_level[-1].take(pa.array(above, mask=is_too_long))
        tail = segments.take(pa.array(segment, mask=is_too_long))
        # The key "0" and the index 0 are different steps to one path.
        same, distinct = encode_arrow(concat(head, "/", tail))
        of_node[level] = same.take(path)
        by_level.append(distinct)
    first_of_level = np.cumsum([0, *map(len, by_level)], dtype=np.int32)
    of_node = namer.path + first_of_level.take(namer.nodes.depth)
    return _without_nulls(of_node, pa.concat_arrays(by_level))


def _segments(step: Ints, keys: pa.Array) -> tuple[Ints, pa.Array]:
    """Returns a code for each step, and the text of the distinct keys and indexes."""
    shift = max(-int(step.min()), 0)
    codes, shifted = encode(step + shift)
    distinct = shifted - shift
    is_index = distinct < 0
    indexes = pa.array(-1 - distinct, mask=~is_index).cast(TEXT)
    return np.array(codes), pc.coalesce(indexes, keys.take(pa.array(distinct, mask=is_index)))


def _without_nulls(of_node: Ints, text: pa.Array) -> Paths:
    if not text.null_count:
        return Paths(of_node, text)
    fits = text.is_valid().to_numpy(zero_copy_only=False)
    renumbered = np.where(fits, np.cumsum(fits, dtype=np.int32) - 1, TOO_LONG)
    return Paths(renumbered.take(of_node), text.drop_null())


def _sizes(texts: pa.Array) -> Ints:
    sizes: Ints = np.diff(unpack(texts)[1])
    return np.where(texts.is_null(), MAX_PATH_BYTES, sizes) if texts.null_count else sizes


def _escaped(keys: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.replace_substring(keys, "~", "~0"), "/", "~1")
