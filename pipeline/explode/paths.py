"""Numbers the distinct paths of some nodes, level by level, and spells each once."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from pipeline.codes import Flags, Ints, factorize, factorize_arrow, factorize_pairs
from pipeline.explode.naming import ElementNamer
from pipeline.explode.nodes import Nodes
from pipeline.vocabulary import MAX_PATH_BYTES


class PathsTooLargeError(Exception):
    """A long key above many leaves makes paths that are far larger than the documents."""


@dataclass(frozen=True)
class Paths:
    of_node: Ints
    text: pl.Series
    """Null for a path that is over the limit."""

    @property
    def is_too_long(self) -> Flags:
        return self.text.is_null().to_numpy()


def number_paths(nodes: Nodes, namer: ElementNamer, max_bytes: int) -> Paths:
    keys = _escaped(nodes.keys)
    # Within the loop a path's number counts from the start of its level.
    of_node = np.zeros(len(nodes.type), np.int32)
    spelled = [pl.Series([""])]
    for depth, level in enumerate(nodes.levels[1:], start=1):
        step, names = _steps(nodes.step.take(level), keys)
        if named := namer.names(depth, of_node, spelled[-1]):
            step[named.rows] = len(names) + named.codes
            names = pl.concat([names, _escaped(named.names) + named.suffixes])
        path, above, name = factorize_pairs(of_node.take(nodes.parent.take(level)), step)
        halves = pl.DataFrame({"above": spelled[-1].gather(above), "name": names.gather(name)})
        size = pl.col("above").str.len_bytes() + 1 + pl.col("name").str.len_bytes()
        max_bytes -= halves.select(size.filter(size <= MAX_PATH_BYTES).cast(pl.Int64).sum()).item()
        if max_bytes < 0:
            raise PathsTooLargeError
        fitting = (pl.when(size <= MAX_PATH_BYTES).then(half) for half in halves.columns)
        text = halves.select(pl.concat_str(fitting, separator="/")).to_series()
        # The key "0" and the index 0 are different steps to one path.
        same, distinct = factorize_arrow(text.rechunk().to_arrow())
        of_node[level] = same.take(path)
        spelled.append(pl.Series(distinct))
    first_of_level = np.cumsum([0, *map(len, spelled)], dtype=np.int32)
    return Paths(of_node + first_of_level.take(nodes.depth), pl.concat(spelled, rechunk=True))


def _steps(step: Ints, keys: pl.Series) -> tuple[Ints, pl.Series]:
    """Keys and indexes as codes into one list of names, which holds only those in use."""
    elements = max(-int(step.min()), 0)
    codes, used = factorize(step + elements)
    order = np.argsort(used)
    codes, used = np.argsort(order).take(codes), used.take(order)
    is_index = used < elements
    names = pl.concat(
        [
            pl.Series(elements - 1 - used[is_index]).cast(pl.String),
            keys.gather(used[~is_index] - elements),
        ]
    )
    return codes, names


def _escaped(keys: pl.Series) -> pl.Series:
    return keys.str.replace_many(["~", "/"], ["~0", "~1"])
