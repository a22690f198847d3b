"""Numbers the distinct paths of some nodes, level by level, and spells each once."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays.codes import Ints, factorize, factorize_arrow, factorize_pairs
from pipeline.base.arrays.columns import TEXT, concat
from pipeline.base.vocabulary import MAX_PATH_BYTES
from pipeline.engine.explode.naming import ElementNamer
from pipeline.engine.explode.nodes import Nodes


class PathsTooLargeError(Exception):
    """A long key above many leaves makes paths that are far larger than the documents."""


@dataclass(frozen=True)
class Paths:
    of_node: Ints
    text: pa.Array
    """Null for a path that is over the limit."""


def number_paths(nodes: Nodes, namer: ElementNamer, max_bytes: int) -> Paths:
    keys = _escaped(nodes.keys)
    # Within the loop a path's number counts from the start of its level.
    of_node = np.zeros(len(nodes.type), np.int32)
    spelled = [pa.array([""], TEXT)]
    for depth, level in enumerate(nodes.levels[1:], start=1):
        step, names = _steps(nodes.step.take(level), keys)
        if named := namer.names(depth, of_node, spelled[-1]):
            step[named.rows] = len(names) + named.codes
            names = pa.concat_arrays([names, concat(_escaped(named.names), named.suffixes)])
        path, above, name = factorize_pairs(of_node.take(nodes.parent.take(level)), step)
        sizes = _sizes(spelled[-1]).take(above) + 1 + _sizes(names).take(name)
        is_too_long = sizes > MAX_PATH_BYTES
        max_bytes -= int(sizes[~is_too_long].sum())
        if max_bytes < 0:
            raise PathsTooLargeError
        halves = (
            spelled[-1].take(pa.array(above, mask=is_too_long)),
            names.take(pa.array(name, mask=is_too_long)),
        )
        # The key "0" and the index 0 are different steps to one path.
        same, distinct = factorize_arrow(concat(halves[0], "/", halves[1]))
        of_node[level] = same.take(path)
        spelled.append(distinct)
    first_of_level = np.cumsum([0, *map(len, spelled)], dtype=np.int32)
    return Paths(of_node + first_of_level.take(nodes.depth), pa.concat_arrays(spelled))


def _steps(step: Ints, keys: pa.Array) -> tuple[Ints, pa.Array]:
    """Keys and indexes as codes into one list of names, which holds only those in use."""
    elements = max(-int(step.min()), 0)
    codes, used = factorize(step + elements)
    is_index = used < elements
    indexes = pa.array(elements - 1 - used, mask=~is_index).cast(TEXT)
    return np.array(codes), pc.coalesce(
        indexes, keys.take(pa.array(used - elements, mask=is_index))
    )


def _sizes(texts: pa.Array) -> Ints:
    sizes: Ints = pc.binary_length(texts).fill_null(MAX_PATH_BYTES).to_numpy()
    return sizes


def _escaped(keys: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.replace_substring(keys, "~", "~0"), "/", "~1")
